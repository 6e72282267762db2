"""What a process joins in each environment, and with which devices. Nothing here opens a socket."""

import re
import sys
import types

import jax
import pytest
from jax._src import distributed

from input_pipeline import DataError
from tests.helpers import ROOT
from train import cluster, hosts
from train.errors import RunError

EIGHT = "0,1,2,3,4,5,6,7"


@pytest.fixture
def join(monkeypatch, no_network, tmp_path):
    """Gives `jax.distributed.initialize`'s arguments, or None, on a machine with those files in /dev."""

    def join(environment, device_files=""):
        calls = []
        for name in device_files.split():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).touch()
        libtpu = types.SimpleNamespace(__spec__=object())
        monkeypatch.setitem(sys.modules, "libtpu", libtpu)
        monkeypatch.setattr(cluster, "_DEVICE_FILES", tmp_path)
        monkeypatch.setattr(cluster, "os", types.SimpleNamespace(environ=environment))
        monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
        cluster.join(None, None, None)
        return calls[0] if calls else None

    jax.devices()  # before it could find the libtpu above
    return join


def variables(text):
    return dict(each.split("=") for each in text.split())


TPU_HOSTS = {
    "Kaggle": (False, "TPU_PROCESS_ADDRESSES=local TPU_WORKER_HOSTNAMES=localhost TPU_HOST_BOUNDS=1,1,1"),
    "Kaggle's address alone": (False, "TPU_PROCESS_ADDRESSES=local"),
    "one process of a host": (False, "TPU_PROCESS_BOUNDS=1,1,1 TPU_PROCESS_ADDRESSES=localhost:8476"),
    "one process of a slice": (False, "TPU_PROCESS_BOUNDS=1,1,1 TPU_WORKER_HOSTNAMES=a,b"),
    "one host of a slice": (False, "TPU_HOST_BOUNDS=1,1,1"),
    "Kubernetes, one host": (False, "TPU_HOST_BOUNDS=1,1,1 TPU_WORKER_HOSTNAMES=job-0.svc"),
    "one named host": (False, "TPU_WORKER_HOSTNAMES=localhost"),
    "no metadata server": (False, "TPU_SKIP_MDS_QUERY=1"),
    "on its CPU": (False, "JAX_PLATFORMS=cpu TPU_WORKER_HOSTNAMES=a,b"),
    "one slice": (False, "MEGASCALE_COORDINATOR_ADDRESS=a MEGASCALE_NUM_SLICES=1 TPU_HOST_BOUNDS=1,1,1"),
    "a TPU VM": (True, ""),
    "Kubernetes, a slice": (True, "TPU_HOST_BOUNDS=1,2,1 TPU_WORKER_HOSTNAMES=a,b TPU_SKIP_MDS_QUERY=true"),
    "two processes of a host": (True, "TPU_PROCESS_ADDRESSES=localhost:1,localhost:2 TPU_HOST_BOUNDS=1,1,1"),
    "two slices": (True, "MEGASCALE_COORDINATOR_ADDRESS=a MEGASCALE_NUM_SLICES=2 TPU_HOST_BOUNDS=1,1,1"),
}


@pytest.mark.parametrize("chips", ["accel0", "vfio/1"])
@pytest.mark.parametrize("name", TPU_HOSTS)
def test_a_tpu_host_joins_only_if_it_may_have_peers_and_keeps_all_its_chips(join, name, chips):
    joins, environment = TPU_HOSTS[name]
    options = join(variables(environment), chips)
    assert (options is not None) == joins and "local_device_ids" not in (options or {})


def srun(tasks_per_node, local, more="", *, node=0):
    return variables(
        f"SLURM_JOB_ID=7 SLURM_STEP_NODELIST=node[01-09] SLURM_NTASKS=16 SLURM_PROCID=5 SLURM_NODEID={node} "
        f"SLURM_STEP_TASKS_PER_NODE={tasks_per_node} SLURM_LOCALID={local} {more}"
    )


SLURM_TASKS = {
    "a task a GPU, all in sight": (srun("8(x2)", 5, f"CUDA_VISIBLE_DEVICES={EIGHT}"), [5]),
    "--gpus-per-task=1": (srun("8(x2)", 5, "SLURM_GPUS_PER_TASK=1 CUDA_VISIBLE_DEVICES=5"), [0]),
    "a task a node": (srun("1(x16)", 0, f"CUDA_VISIBLE_DEVICES={EIGHT}", node=5), list(range(8))),
    "--gpus-per-task=a100:2": (
        srun("2(x8)", 1, "SLURM_GPUS_PER_TASK=a100:2 CUDA_VISIBLE_DEVICES=2,3"),
        [0, 1],
    ),
    "--gpu-bind=per_task:2": (srun("2(x8)", 1, "SLURM_GPUS_ON_NODE=4 CUDA_VISIBLE_DEVICES=2,3"), [0, 1]),
    "--gpu-bind=none": (srun("4(x4)", 3, "SLURM_GPUS_PER_TASK=1 CUDA_VISIBLE_DEVICES=0,1,2,3"), [3]),
    "--gpu-bind=single:1": (srun("8(x2)", 5, "CUDA_VISIBLE_DEVICES=GPU-3f1c"), [0]),
    "two tasks share eight": (srun("2(x8)", 1, f"CUDA_VISIBLE_DEVICES={EIGHT}"), [4, 5, 6, 7]),
    "unequal nodes": (srun("4(x3),2(x2)", 1, "CUDA_VISIBLE_DEVICES=4,5,6,7", node=3), [2, 3]),
    "half hidden by the user": (srun("4(x4)", 3, "SLURM_GPUS_ON_NODE=8 CUDA_VISIBLE_DEVICES=0,1,2,3"), [3]),
    "half hidden from one task": (srun("1(x16)", 0, "SLURM_GPUS_ON_NODE=4 CUDA_VISIBLE_DEVICES=0,1"), [0, 1]),
    "bound by a wrapper": (srun("4(x4)", 3, "SLURM_GPUS_ON_NODE=8 CUDA_VISIBLE_DEVICES=3"), [0]),
    "AMD": (srun("1(x16)", 0, "ROCR_VISIBLE_DEVICES=0,1"), [0, 1]),
    "GPUs that Slurm does not manage": (srun("1(x16)", 0), [0, 1]),
    "none handed out": (srun("8(x2)", 5, "CUDA_VISIBLE_DEVICES="), [5]),
    "the user's choice": (
        srun("1(x16)", 0, f"CUDA_VISIBLE_DEVICES={EIGHT} JAX_LOCAL_DEVICE_IDS=2,3"),
        [2, 3],
    ),
}


@pytest.mark.parametrize("name", SLURM_TASKS)
def test_a_slurm_task_joins_its_job_with_its_own_gpus(join, monkeypatch, name):
    """JAX's own code takes it from our options to the point of connecting."""
    (environment, gpus), settings, seen = SLURM_TASKS[name], {}, []
    options = join(environment, "nvidia0 nvidia1 nvidiactl nvidia-uvm")

    def client(address, process_id, **_):
        seen.append((address.partition(":")[0], process_id, state.num_processes))
        raise ConnectionAbortedError

    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    monkeypatch.setattr(distributed._jax, "get_distributed_runtime_client", client)
    monkeypatch.setattr(distributed.config, "update", settings.__setitem__)
    with pytest.raises(ConnectionAbortedError):
        (state := distributed.State()).initialize(**options)
    assert seen == [("node01", 5, 16)] and settings["jax_cuda_visible_devices"] == ",".join(map(str, gpus))


@pytest.mark.parametrize(
    "environment",
    [
        "",
        "SLURM_JOB_ID=7 SLURM_NTASKS=8",  # a batch script's own process
        "SLURM_STEP_NODELIST=node1 SLURM_NTASKS=1",
        "SLURM_STEP_NODELIST=node1 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=1",  # salloc's shell
    ],
)
def test_one_process_on_a_gpu_box_joins_nothing_and_so_has_every_gpu(join, environment):
    assert join(variables(environment), "nvidia0 nvidia1") is None


def test_gpus_whose_owner_is_unclear_are_refused_unless_the_job_runs_on_cpus(join, monkeypatch):
    environment, plugins = srun("4(x4)", 3, "CUDA_VISIBLE_DEVICES=2,3"), []
    monkeypatch.setattr(cluster, "metadata", types.SimpleNamespace(entry_points=lambda group: plugins))
    assert join(environment)["local_device_ids"] is None
    plugins.append("xla_cuda12")
    assert join(environment | {"JAX_PLATFORMS": "cpu"})["local_device_ids"] is None
    with pytest.raises(RunError, match=r"sees 2 GPUs and its node runs 4 tasks.*--gpus-per-node"):
        join(environment)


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


def test_if_jax_moves_its_coordinator_one_process_goes_on_and_several_are_told(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax._src.distributed", None)
    assert hosts.from_first(lambda: 7) == 7 and hosts.all_have_failed()
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    with pytest.raises(DataError, match=r"has moved the coordinator.*pip install"):
        hosts.gather()
    assert not hosts.all_have_failed()


def test_the_manuals_slurm_command_asks_for_cores_and_leaves_a_nodes_gpus_visible():
    (command,) = re.findall(r"^srun .*", (ROOT / "docs/guides/accelerators.md").read_text(), re.MULTILINE)
    assert "--cpus-per-task=" in command and "--gpus-per-node=" in command
    assert "--gpus-per-task" not in command
