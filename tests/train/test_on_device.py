"""The train loop with its data on the devices, where a dispatch takes many steps."""

import json
import os
import signal
from unittest import mock

import jax.numpy as jnp
import pytest

import input_pipeline as ip
from tests import clusters
from tests.forks import Fork, forked
from tests.training import (
    NET,
    linear_config,
    logged,
    saved_bytes,
    small_command,
    small_config,
    write_all_data,
    write_arrays,
)
from train import stepping
from train.errors import RunError
from train.hosts import Stopped
from train.run import open_task, run_training
from train.stepping import Stepper
from train.tasks.classification import Classification

pytestmark = pytest.mark.usefixtures("light_runs")

ON_DEVICES = "The data is on the devices"
UNSTEADY_NET = NET.replace("rngs=rngs)", "rngs=rngs); self.seen = nnx.BatchStat(jnp.int32(0))").replace(
    "return self", "self.seen.set_value(self.seen[...] + 0.5); return self"
)


@pytest.fixture
def config(tmp_path, monkeypatch, caplog):
    """Returns a function that makes a config. Its dispatches are as long as the loop allows."""
    monkeypatch.setattr(stepping, "_SECONDS_PER_DISPATCH", 1000)
    caplog.set_level("INFO", logger="train")
    data = write_arrays(tmp_path / "a.npz", [0, 1] * 200, validation=1)
    usual = {"num_steps": 40, "log_every": 16, "on_device": True}
    return lambda **changes: linear_config(data, tmp_path, **usual | changes)


def lines_of(workdir):
    timed = "examples_per_second", "input_wait"
    return [{name: value for name, value in line.items() if name not in timed} for line in logged(workdir)]


def stopping_after(step):
    def take_steps(self, most, flags, usual=Stepper.take_steps):
        usual(self, min(most, step - self.step), flags)
        if self.step == step:
            os.kill(os.getpid(), signal.SIGTERM)

    return mock.patch.object(Stepper, "take_steps", take_steps)


@pytest.mark.parametrize("changes", [{}, {"fsdp": True, "accumulation_steps": 2, "ema_decay": 0.9}])
def test_it_logs_validates_and_saves_as_the_host_does(config, tmp_path, changes):
    changes = changes | {"eval_every": 25, "checkpoint_every": 35, "keep_best": True}
    usual = stepping.DeviceFeed.dispatch
    with mock.patch.object(stepping.DeviceFeed, "dispatch", autospec=True, side_effect=usual) as dispatch:
        run_training(config(**changes), tmp_path / "device")
    assert [call.args[2] for call in dispatch.call_args_list] == [1, 15, 9, 7, 3, 5]
    run_training(config(**changes, on_device=False), tmp_path / "host")
    for ours, theirs in zip(lines_of(tmp_path / "device"), lines_of(tmp_path / "host"), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)
    assert (tmp_path / "device/checkpoints/35").exists()


def test_a_stopped_run_ends_bit_for_bit_and_resumes_in_either_mode(config, tmp_path):
    run_training(config(), tmp_path / "whole")
    for name, first, second in (("same", True, True), ("to host", True, False), ("to device", False, True)):
        with stopping_after(11), pytest.raises(Stopped, match="at step 11"):
            run_training(config(on_device=first), tmp_path / name)
        run_training(config(on_device=second), tmp_path / name)
        for ours, theirs in zip(lines_of(tmp_path / name), lines_of(tmp_path / "whole"), strict=True):
            assert ours == (theirs if name == "same" else pytest.approx(theirs, rel=1e-4))
    assert saved_bytes(tmp_path / "same", 40) == saved_bytes(tmp_path / "whole", 40)


def test_a_nan_within_a_dispatch_is_reported_at_its_own_step(config, tmp_path, monkeypatch):
    ids, sound = open_task(config()).data.train[9]["id"].tolist(), Classification.score

    def poisoned(self, model, batch, rngs, training):
        poison = jnp.where(batch["id"] == ids[0], jnp.nan, 1)[:, None, None, None]
        return sound(self, model, {**batch, "image": batch["image"] * poison}, rngs, training=training)

    monkeypatch.setattr(Classification, "score", poisoned)
    with pytest.raises(RunError, match="loss became NaN at step 9,"):
        run_training(config(checkpoint_every=12), tmp_path / "run")
    assert json.loads((tmp_path / "run/nan_step_9.json").read_text())["ids"] == ids
    assert not list((tmp_path / "run").glob("checkpoints/*"))


@pytest.mark.parametrize(
    ("memory", "changes", "is_on_devices"),
    [
        (None, {}, False),
        (10**6, {}, True),
        (7 * 10**5, {}, False),  # The data takes 78,400 bytes.
        (7 * 10**5, {"on_device": True}, True),
        (10**6, {"on_device": False}, False),
        (10**6, {"order": "blocks"}, False),
        (10**6, {"batch_size": 8192}, False),  # The step takes the memory.
    ],
)
def test_an_accelerator_holds_data_that_fits(
    config, tmp_path, monkeypatch, caplog, memory, changes, is_on_devices
):
    monkeypatch.setattr("input_pipeline.support.device_memory", lambda _: memory)
    results = run_training(config(**{"on_device": None, "num_steps": 2} | changes), tmp_path / "run")
    assert results["step"] == 2 and (ON_DEVICES in caplog.text) == is_on_devices


def test_asking_for_what_cannot_work_there_is_refused_before_a_workdir_is_made(config, tmp_path):
    with pytest.raises(RunError, match=r"slow disks.*config\.on_device to False"):
        run_training(config(order="blocks"), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_model_whose_variables_change_their_dtype_stays_with_the_host(
    config, tmp_path, monkeypatch, caplog
):
    (tmp_path / "unsteady.py").write_text(f"import jax.numpy as jnp\n{UNSTEADY_NET}")
    model = f"{tmp_path}/unsteady.py:Net"
    with pytest.raises(RunError, match=r"statistics/seen.* from int32\[\] into float32"):
        run_training(config(model=model), tmp_path / "asked")
    with pytest.raises(RunError, match=r"statistics/seen.*accumulation_steps to 1"):
        run_training(config(model=model, on_device=False, accumulation_steps=2), tmp_path / "in parts")
    monkeypatch.setattr("input_pipeline.support.device_memory", lambda _: 10**9)
    assert run_training(config(model=model, on_device=None), tmp_path / "chosen")["step"] == 40
    assert "The data stays on the host. A step turns" in caplog.text


def test_a_cpu_keeps_convolutions_out_of_the_loop(config, tmp_path):
    usual = stepping.DeviceFeed.dispatch
    with mock.patch.object(stepping.DeviceFeed, "dispatch", autospec=True, side_effect=usual) as dispatch:
        for name, on_device in (("device", True), ("host", False)):
            changes = {"num_steps": 6, "log_every": 3, "on_device": on_device}
            run_training(
                small_config("mnist", tmp_path, dataset=config().dataset, **changes), tmp_path / name
            )
    assert [call.args[2] for call in dispatch.call_args_list] == [1] * 6
    for ours, theirs in zip(lines_of(tmp_path / "device"), lines_of(tmp_path / "host"), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cifar10", "diffusion", "lra_mnist"])
def test_the_loop_that_an_accelerator_takes_gives_the_hosts_losses(name, config, tmp_path, monkeypatch):
    monkeypatch.setattr("train.cpu.is_slow_in_a_loop", lambda *_: False)
    data_dir = write_all_data(tmp_path / "data")
    for mode in (True, False):
        run_training(
            small_config(name, data_dir, num_steps=8, log_every=4, on_device=mode), tmp_path / str(mode)
        )
    for ours, theirs in zip(lines_of(tmp_path / "True"), lines_of(tmp_path / "False"), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3)


def test_a_signal_ends_the_copying_of_the_data_and_compiles_no_step(config, tmp_path, monkeypatch):
    def copy_for_ever(_):
        os.kill(os.getpid(), signal.SIGTERM)
        raise AssertionError("The copying went on.")

    monkeypatch.setattr(ip.Loader, "on_device", copy_for_ever)
    monkeypatch.setattr("train.learner.Learner._train_step", lambda *_: pytest.fail("A step was compiled."))
    with pytest.raises(Stopped, match="at step 0"):
        run_training(config(), tmp_path / "run")


def command(tmp_path, name, **changes):
    (tmp_path / "net.py").write_text(NET)
    usual = {"num_steps": 6000, "checkpoint_every": 1000, "log_every": 200, "on_device": True}
    changes = usual | {"model": f"{tmp_path}/net.py:Net"} | changes
    return small_command("mnist", tmp_path / "data", tmp_path / name, **changes)


@pytest.mark.slow
def test_a_killed_run_ends_bit_for_bit(tmp_path):
    write_all_data(tmp_path / "data")
    (victim := Fork(command(tmp_path, "killed"))).wait_for("step 2200/")
    victim.kill()
    errors = forked(*command(tmp_path, "killed", log_every=70)).stderr
    assert "Resuming at step" in errors and ON_DEVICES in errors
    assert forked(*command(tmp_path, "alone")).returncode == 0
    assert saved_bytes(tmp_path / "killed", 6000) == saved_bytes(tmp_path / "alone", 6000)


@pytest.mark.slow
def test_several_processes_stop_together_and_end_bit_for_bit(tmp_path):
    write_all_data(tmp_path / "data")
    short = {"num_steps": 800, "log_every": 50}
    with clusters.started(command(tmp_path, "broken", **short), 2, 2) as running:
        running[0].wait_for("step 50/")
        running[1].send_signal(signal.SIGTERM)
        assert [code for code, _, _ in clusters.ended(running)] == [143, 143]
    for name in ("broken", "alone"):
        results = clusters.run(command(tmp_path, name, **short), 2, 2)
        assert [code for code, _, _ in results] == [0, 0] and ON_DEVICES in results[0][2], results
    assert lines_of(tmp_path / "broken") == lines_of(tmp_path / "alone")
    assert saved_bytes(tmp_path / "broken", 800) == saved_bytes(tmp_path / "alone", 800)
