"""What can be shown of accelerators and clusters without one."""

import json
import os
import shutil
import signal
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import configs
from tests.photos import write_classes
from tests.training import logged, small_config, write_all_data
from train import finished, shipped_config
from train.errors import RunError
from train.learning.learner import Learner
from train.machines import cluster
from train.machines.stopping import Stopped, StopRequests
from train.records import checkpoints
from train.records.reports import Reports
from train.run import train_and_evaluate
from train.tasks.catalogue import create_task

CONFIGS = sorted(file.stem for file in Path(configs.__file__).parent.glob("[!_]*.py"))
SRUN = {"SLURM_STEP_NODELIST": "node[1-2]", "SLURM_NTASKS": "2"}


@pytest.mark.parametrize("name", CONFIGS)
def test_every_full_config_lowers_for_tpu_and_cuda(name, tmp_path):
    """The models, batches and precision are the real ones. Only the data is small."""
    config = shipped_config(f"{name}:full")
    config.data_dir = str(write_all_data(tmp_path / "data"))
    if name == "imagenet":
        config.dataset = str(write_classes(tmp_path / "photos"))
    config.update_from_flattened_dict(
        {k: v for k, v in {"generator.size": 20, "per_class": 1}.items() if k.split(".")[0] in config}
    )
    config.batch_size += -config.batch_size % jax.device_count()
    task = create_task(config)
    learner = Learner(task, config)
    step = jax.export.export(learner.train_step, platforms=["tpu", "cuda"])
    exported = step(learner.initial_state.eval_shape(), *task.data.train.raw(0), StopRequests().ballots())
    assert exported.platforms == ("tpu", "cuda") and "bf16" in exported.mlir_module()
    assert jnp.bfloat16 not in {each.dtype for each in exported.out_avals}


@pytest.mark.parametrize(
    ("environment", "chips", "kind"),
    [
        ({}, False, None),
        ({}, True, "Cloud TPU"),
        ({"JAX_PLATFORMS": "cpu"}, True, None),
        ({"TPU_PROCESS_BOUNDS": "1,1,1"}, True, None),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, False, "Cloud TPU"),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, False, None),
        (SRUN, False, "Slurm"),
        (SRUN | {"SLURM_NTASKS": "1"}, False, None),
        ({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2"}, False, None),
    ],
)
def test_the_environment_decides_whether_to_join(monkeypatch, no_network, environment, chips, kind):
    joined = []
    monkeypatch.setattr(cluster, "_has_tpu_chips", lambda: chips)
    monkeypatch.setattr(cluster, "os", types.SimpleNamespace(environ=environment))
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: joined.append(options))
    cluster.join(None, None, None)
    assert cluster.detect(environment) == kind and len(joined) == bool(kind)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("127.0.0.1:1", None, 0), "all three"),
        (("127.0.0.1", 2, 0), "HOST:PORT"),
        (("127.0.0.1:1", 2, 2), "0 to 1"),
    ],
)
def test_wrong_cluster_flags(flags, message):
    with pytest.raises(RunError, match=message):
        cluster.join(*flags)


def test_ctrl_c_saves_to_a_bucket_and_a_new_host_resumes(bucket, tmp_path, monkeypatch):
    def location(folder):
        """Orbax has a client of its own, so it is given the folder behind the address."""
        return address_of(folder).replace("gs://bucket", str(bucket))

    def scalars(self, step, values):
        write(self, step, values)
        if step == 2:
            os.kill(os.getpid(), signal.SIGINT)

    address_of, write = checkpoints.location, Reports.scalars
    monkeypatch.setattr(checkpoints, "location", location)
    monkeypatch.setattr(Reports, "scalars", scalars)
    config = small_config("mnist", write_all_data(tmp_path / "data"), num_steps=5, log_every=1)
    with pytest.raises(Stopped, match="SIGINT, with a checkpoint at step 3"):
        train_and_evaluate(config, "gs://bucket/run")
    shutil.rmtree(tmp_path / "cache")
    results = train_and_evaluate(config, "gs://bucket/run")
    assert results == json.loads((bucket / "run/results.json").read_text())
    assert [line["step"] for line in logged(bucket / "run")] == [1, 2, 3, 4, 5]
    assert list(bucket.glob("run/events.out.*")) and (bucket / "run/predictions.png").exists()
    assert (
        finished.evaluate("gs://bucket/run")["eval"] == results["eval"]
        and (bucket / "run/eval.json").exists()
    )
