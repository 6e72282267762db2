"""Callbacks, which get every metric and may end a run, and `patience`."""

import json

import numpy as np
import pytest

import train
from tests import clusters
from tests.forks import forked
from tests.helpers import write_idx
from tests.training import NET, linear_config, logged, saved_bytes, small_command
from train import RunError

TRACKER = """
import json
from pathlib import Path

def log(step, metrics):
    with Path(__file__).with_name("seen.jsonl").open("a") as file:
        return file.write(json.dumps({"step": step, **metrics}) + "\\n")

def stop_at_4(step, metrics):
    return step >= 4

def no_step(metrics):
    pass
"""
# Each validation of this task gets the next score of a list. Step 0 is scored too, to check the metric.
SCRIPTED = """
import jax.numpy as jnp
from flax import nnx
import train

class Counter(nnx.Module):
    def __init__(self):
        self.weight, self.steps = nnx.Param(jnp.ones(())), nnx.Variable(jnp.zeros((), int))

class Scripted(train.tasks.Classification):
    def create_model(self, rngs):
        return Counter()

    def score(self, model, batch, rngs, *, training):
        model.steps[...] += training
        by_validation = jnp.array([0, 0.3, 0.2, 0.5, 0.4, 0.5, 0.1, 0.6, 0.2, 0.2, 0.2, 0.2, 0.2, 0.9])
        rows = jnp.ones(len(batch["id"]))
        return {"loss": rows * model.weight**2, "accuracy": rows * by_validation[model.steps[...] // 2]}

    def summarize(self, rows):
        return {}

    def pictures(self, model, split, scores):
        return {}
"""


class Killed(BaseException):
    """Ends a run without a save, as SIGKILL does."""


@pytest.fixture
def run(tmp_path, light_runs):
    write_idx(tmp_path / "mnist")
    (tmp_path / "track.py").write_text(TRACKER)
    (tmp_path / "scripted.py").write_text(SCRIPTED)

    def train_in(name, functions=(), **changes):
        config = linear_config("mnist", tmp_path, **{"num_steps": 8, "log_every": 2} | changes)
        return train.train_and_evaluate(config, tmp_path / name, callbacks=functions)

    return train_in


@pytest.fixture
def scripted(run, tmp_path):
    settings = {
        "task": f"{tmp_path}/scripted.py:Scripted",
        "num_steps": 26,
        "eval_every": 2,
        "patience": 3,
        "model": "convnet",
    }
    return lambda name, *functions, **changes: run(name, functions, **settings | changes)


def seen_in(folder):
    return [json.loads(line) for line in (folder / "seen.jsonl").read_text().splitlines()]


def test_callbacks_get_all_that_is_logged_and_the_final_scores(run, tmp_path):
    seen = []
    functions = [
        lambda _, metrics: metrics.clear(),
        lambda step, metrics: seen.append({"step": step, **metrics}),
    ]
    results = run("run", functions, eval_every=3, callbacks=f"{tmp_path}/track.py:log")
    assert results["step"] == 8 and "stopped_by" not in results  # A count of characters is not True.
    assert seen == seen_in(tmp_path) and seen[:-1] == logged(tmp_path / "run")
    assert [line["step"] for line in seen] == [2, 3, 4, 6, 8, 8]
    assert {"train/loss", "learning_rate", "validation/accuracy"} <= seen[3].keys()
    assert seen[-1]["results/test/accuracy"] == results["eval"]["test"]["accuracy"]
    assert seen[-1]["validation/loss"] == results["eval"]["validation"]["loss"]


def test_true_ends_a_run_cleanly_and_without_that_callback_it_goes_on_as_if_unbroken(run, tmp_path, caplog):
    stop = [lambda step, _: np.int32(step) >= 4]
    results = run("run", stop)
    assert (results["step"], results["stopped_by"]) == (4, "callback") and results["eval"]["test"]["count"]
    assert train.load(tmp_path / "run", trust_code=True).step == 4 and "unfinished" not in caplog.text
    assert run("run", stop) == results
    assert run("run")["eval"] == run("whole")["eval"]
    assert saved_bytes(tmp_path / "run", 8) == saved_bytes(tmp_path / "whole", 8)


def test_the_weights_at_which_a_callback_ends_a_run_may_be_the_best(scripted):
    results = scripted("run", lambda step, _: step == 6, eval_every=4)
    assert results["best"]["step"] == 6 and results["eval"]["validation"]["accuracy"] == 0.5


def test_a_callback_that_fails_loses_no_step(run, tmp_path):
    with pytest.raises(ZeroDivisionError):
        run("run", [lambda step, _: 1 / (step - 6)])
    assert saved_bytes(tmp_path / "run", 6) and run("run")["eval"] == run("whole")["eval"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"callbacks": "track.py:lgo"}, "Did you mean 'log'"),
        ({"callbacks": ("track.py:no_step",)}, r"cannot be called with \(step, metrics\)"),
        ({"callbacks": "track.log"}, "must be an import path"),
        ({"callbacks": "track.py:log,track.py:log"}, "as a tuple"),
        ({"callbacks": "track.py:Path"}, "is a class"),
        ({"callbacks": [print]}, "takes import paths"),
        ({"functions": print}, "must be a list of functions"),
        ({"patience": 2}, "patience has no effect, because .* lower eval_every from 1000"),
        ({"patience": 0}, "must be an integer of at least 1"),
    ],
)
def test_a_mistake_is_refused_before_a_workdir_is_made(changes, message, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        run("run", **changes)
    assert not (tmp_path / "run").exists()


def test_a_workdirs_callbacks_run_only_if_it_is_trusted_and_may_be_edited(run, tmp_path):
    run("run", model="convnet", callbacks=(f"{tmp_path}/track.py:stop_at_4", f"{tmp_path}/track.py:log"))
    assert not train.load(tmp_path / "run").config.callbacks
    resume = ["-m", "train.main", f"--workdir={tmp_path}/run"]
    for flags in ([], [f"--config.callbacks[0]={tmp_path}/track.py:log"]):
        assert "add --trust_code" in forked(*resume, *flags).stderr
    (tmp_path / "track.py").write_text(TRACKER.replace(">= 4", ">= 6"))
    assert "ended the run at step 6" in forked(*resume, "--trust_code").stderr


def test_patience_counts_validations_since_the_best_and_keeps_its_weights(scripted, tmp_path):
    results = scripted("run")
    assert (results["step"], results["stopped_by"], results["best"]["step"]) == (12, "patience", 6)
    assert scripted("run", lambda *_: 1 / 0) == results  # It has finished, so nothing is called.
    with pytest.raises(RunError, match=r"Raise config\.patience too"):
        scripted("run", num_steps=30)
    more = scripted("run", patience=4)
    assert (more["step"], more["best"]["step"]) == (22, 14)
    assert "stopped_by" not in scripted("run", patience=None)


@pytest.mark.parametrize("kill_at", [8, 10, 12, "the final scores"])
def test_a_run_with_patience_that_is_killed_stops_at_the_same_step(kill_at, scripted, tmp_path):
    def kill(step, metrics):
        if step == kill_at or "results/test/loss" in metrics:
            raise Killed

    with pytest.raises(Killed):
        scripted("run", kill, checkpoint_every=3)
    assert (tmp_path / "run/results.json").exists() == (kill_at == "the final scores")
    (tmp_path / "run/results.json").unlink(missing_ok=True)
    results = scripted("run", checkpoint_every=3)
    assert (results["step"], results["best"]["step"]) == (12, 6)
    assert [line["step"] for line in logged(tmp_path / "run")] == [2, 4, 6, 8, 10, 12]


def test_results_of_less_patience_are_not_taken_for_those_of_a_run_that_went_on(scripted, tmp_path):
    scripted("run")

    def kill(step, _):
        if step == 14:
            raise Killed

    with pytest.raises(Killed):
        scripted("run", kill, patience=4)
    assert scripted("run", patience=4)["step"] == 22


def test_patience_needs_a_validation_split_and_the_best_weights(run):
    with pytest.raises(RunError, match=r"config\.patience needs a validation split"):
        run("none", patience=1, **{"splits.validation": ""})
    with pytest.raises(RunError, match="keep_best, which is off"):
        run("off", patience=1, eval_every=2, keep_best=False)


@pytest.mark.slow
def test_the_first_process_runs_the_callbacks_and_all_stop_and_start_from_that_run(run, tmp_path):
    (tmp_path / "net.py").write_text(NET)
    callbacks = (f"{tmp_path}/track.py:log", f"{tmp_path}/track.py:stop_at_4")
    settings = {"model": f"{tmp_path}/net.py:Net", "num_steps": 8, "log_every": 2, "fsdp": True}
    first = clusters.run(small_command("mnist", tmp_path, tmp_path / "a", callbacks=callbacks, **settings), 2)
    assert [code for code, _, _ in first] == [0, 0], first
    assert [line["step"] for line in seen_in(tmp_path)] == [2, 4, 4]
    second = clusters.run(
        small_command("mnist", tmp_path, tmp_path / "b", init_from=tmp_path / "a", **settings), 2
    )
    assert [code for code, _, _ in second] == [0, 0] and "at its step 4" in second[0][2], second
