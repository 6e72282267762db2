"""A run that cannot read its data saves a checkpoint, and resumes from it bit for bit."""

import json
import os
import shutil
import signal
import threading

import pytest

import input_pipeline as ip
from tests import clusters
from tests.helpers import small_source
from tests.training import linear_config, logged, saved_bytes, small_command
from train.checkpoints import Checkpoints
from train.hosts import Stopped
from train.learner import Learner
from train.run import run_training


def write_data(folder, train=400):
    for split, count in (("train", train), ("validation", 20), ("test", 21)):
        small_source(count, (28, 28, 1), seed=count).save(folder / split)
    return folder


def without_timings(folder):
    """Returns each step's values. A step's validation may be on a line of its own."""
    timings = ("examples_per_second", "input_wait")
    return [(x["step"], k, v) for x in logged(folder) for k, v in x.items() if k not in ("step", *timings)]


def failing_after(saves):
    left = iter(range(saves))

    def start_saving(*arguments, usual=Checkpoints._start_saving):
        if next(left, None) is None:
            raise OSError("The disk has failed.")
        usual(*arguments)

    return start_saving


def test_sigterm_does_not_wait_for_data_that_does_not_come(tmp_path, monkeypatch, light_runs):
    def take(self, usual=ip.BatchIterator._take):
        if self._raw and self._stop is None and self._step == 3:
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGTERM)).start()
            assert threading.Event().wait(120), "The signal did not end the wait."
        return usual(self)

    monkeypatch.setattr(ip.BatchIterator, "_take", take)
    with pytest.raises(Stopped, match="SIGTERM, with a checkpoint at step 3"):
        run_training(linear_config(write_data(tmp_path / "set"), tmp_path, num_steps=8), tmp_path / "run")


def test_sigterm_does_not_wait_for_the_batch_that_the_step_is_compiled_for(tmp_path, monkeypatch, light_runs):
    def raw(self, step, usual=ip.Loader.raw):
        if callable(signal.getsignal(signal.SIGTERM)):  # Training has begun.
            os.kill(os.getpid(), signal.SIGTERM)
            raise AssertionError("The reading went on.")
        return usual(self, step)

    monkeypatch.setattr(ip.Loader, "raw", raw)
    with pytest.raises(Stopped, match="SIGTERM, with a checkpoint at step 0"):
        run_training(linear_config(write_data(tmp_path / "set"), tmp_path, num_steps=8), tmp_path / "run")


@pytest.mark.parametrize(("lost", "at"), [("train", 3), ("validation", 4), ("validation", 8)])
def test_one_process_saves_and_resumes(tmp_path, monkeypatch, light_runs, caplog, lost, at):
    changes = {"num_steps": 8, "log_every": 2, "eval_every": 4, "checkpoint_every": 100, "keep_best": True}
    config = linear_config(write_data(tmp_path / "set"), tmp_path, **changes)
    caplog.set_level("INFO", "train")
    expected = run_training(config, tmp_path / "whole")

    def take(self, usual=ip.BatchIterator._take):
        if lost == "train" and self._raw and self._stop is None and self._step == at:
            raise ip.DataError("The bucket is down.")
        return usual(self)

    def evaluate(self, state, splits, usual=Learner.evaluate):
        if lost == "validation" and state.step == at:
            raise ip.DataError("The bucket is down.")
        return usual(self, state, splits)

    with monkeypatch.context() as outage, pytest.raises(ip.DataError, match="The bucket is down"):
        outage.setattr(ip.BatchIterator, "_take", take)
        outage.setattr(Learner, "evaluate", evaluate)
        run_training(config, run := tmp_path / "run")
    assert f"checkpoint at step {at} is saved" in caplog.text
    assert ip.support.names_in(run / "checkpoints") == [str(at)]
    for saves in range(2 if lost == "validation" else 0):  # The step is saved again, and never goes missing.
        with monkeypatch.context() as failing, pytest.raises(OSError, match="disk"):
            failing.setattr(Checkpoints, "_start_saving", failing_after(saves))
            run_training(config, copy := shutil.copytree(run, tmp_path / f"copy{saves}"))
        assert run_training(config, copy)["eval"] == expected["eval"]
        assert f"Resuming at step {at}" in caplog.text.rpartition("Workdir")[2]
    results = run_training(config, run)
    assert ip.support.names_in(run / "checkpoints") == sorted({str(at), "8"})
    assert (results["eval"], results["best"]) == (expected["eval"], expected["best"])
    assert saved_bytes(run, 8) == saved_bytes(tmp_path / "whole", 8)
    assert without_timings(run) == without_timings(tmp_path / "whole")


@pytest.mark.slow
def test_two_processes_save_together_when_one_meets_a_damaged_row(tmp_path):
    data = write_data(tmp_path / "set")
    changes = {"dataset": data, "num_steps": 30, "batch_size": 8, "checkpoint_every": 100, "log_every": 7}

    def train(name):
        return clusters.run(small_command("mnist", tmp_path, tmp_path / name, **changes), 2)

    assert [code for code, _, _ in train("whole")] == [0, 0]
    row = int(ip.Loader(ip.load(data), 8)[17]["id"][-1])  # Only the second process reads it.
    shard = next(data.glob("train/*.bin"))
    content = shard.read_bytes()
    shard.write_bytes(content[: row * 784] + bytes(784) + content[(row + 1) * 784 :])
    stopped = train("run")
    assert all(code == 1 and "do not match their checksum" in errors for code, _, errors in stopped), stopped
    (step,) = ip.support.names_in(tmp_path / "run/checkpoints")
    progress = json.loads((tmp_path / "run/checkpoints" / step / "progress/metadata").read_text())
    assert 14 <= int(step) == progress["input"]["step"] <= 17
    shard.write_bytes(content)
    assert [code for code, _, _ in train("run")] == [0, 0]
    assert saved_bytes(tmp_path / "run", 30) == saved_bytes(tmp_path / "whole", 30)
