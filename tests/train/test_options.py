"""Epochs, accumulation, `fsdp`, averaged and best weights, and what a run shows as it goes."""

import contextlib
import io
import logging
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import train
from tests import clusters
from tests.helpers import ROOT, write_idx
from tests.training import logged, saved_bytes, small_command, small_config
from train import workdir
from train.errors import RunError
from train.learner import Learner, goal_of
from train.run import open_task
from train.tasks.classification import Classification


class Net(nnx.Module):
    def __init__(self, input_shape, num_classes, *, rngs):
        self.hidden = nnx.Linear(28 * 28, 12, rngs=rngs)
        self.head = nnx.Linear(12, num_classes, rngs=rngs)
        self.table = jnp.arange(12.0) / 12  # a bare array

    def __call__(self, images):
        self.seen = nnx.Intermediate(images)  # as sow does
        return self.head(nnx.tanh(self.hidden(images.reshape(len(images), -1)) + self.table))


NET = f"{ROOT}/tests/train/test_options.py:Net"


@pytest.fixture
def data_dir(tmp_path):
    write_idx(tmp_path / "data/mnist")
    return tmp_path / "data"


@pytest.fixture
def run(data_dir, tmp_path, light_runs):
    def train_in(name, **changes):
        config = small_config("mnist", data_dir, model=NET, log_every=1, **changes)
        return train.train_and_evaluate(config, tmp_path / name)

    return train_in


def losses(workdir):
    return [line["train/loss"] for line in logged(workdir)]


def test_a_cpu_accumulates_a_conv_net_without_a_loop_and_one_part_at_a_time(data_dir, monkeypatch):
    def take_step(parts):
        task = open_task(small_config("mnist", data_dir, batch_size=64, accumulation_steps=parts))
        learner = Learner(task)
        arguments = learner.initial_state(), *task.data.train.raw(0), jnp.zeros(1, int)
        compiled = learner.train_step.lower(*arguments).compile()
        return compiled, compiled(*arguments)[0]

    def has_looped_convolutions(compiled):
        return " convolution(" in compiled.as_text().partition("\nENTRY ")[0]

    (whole, _), (unrolled, state) = take_step(1), take_step(4)
    monkeypatch.setattr("train.cpu.is_slow_in_a_loop", lambda *_: False)
    looped, expected = take_step(4)
    assert has_looped_convolutions(looped) and not has_looped_convolutions(unrolled)
    assert unrolled.memory_analysis().temp_size_in_bytes < whole.memory_analysis().temp_size_in_bytes / 2
    for ours, theirs in zip(jax.tree.leaves(state), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.slow
def test_accumulation_and_fsdp_give_the_plain_losses_and_may_change_on_resuming(run, data_dir, tmp_path):
    fields = {"num_steps": 20, "checkpoint_every": 10, "batch_size": 16, "ema_decay": 0.9, "keep_best": True}
    plain = run("plain", **fields)["eval"]["test"]
    assert run("parts", accumulation_steps=4, **fields)["eval"]["test"] == pytest.approx(plain, abs=1e-5)
    for name, topology, parts in (("four", (1, 4), 1), ("hosts", (2, 2), 2)):
        flags = {"model": NET, "log_every": 1, "fsdp": True, "accumulation_steps": parts}
        command = small_command("mnist", data_dir, tmp_path / name, **flags, **fields)
        results = clusters.run(command, *topology)
        assert {code for code, _, _ in results} == {0}, results
        assert "compilation cache is now off" in results[0][2]
    for name, source, fsdp in (("turned_on", "plain", True), ("turned_off", "hosts", False)):
        shutil.copytree(
            tmp_path / source, tmp_path / name, ignore=shutil.ignore_patterns("20", "results.json")
        )
        assert run(name, fsdp=fsdp, **fields)["eval"]["test"] == pytest.approx(plain, abs=1e-5)
    for name in ("parts", "four", "hosts", "turned_on", "turned_off"):
        assert losses(tmp_path / name) == pytest.approx(losses(tmp_path / "plain"), abs=1e-5), name
    # Only the process that reads a shard sees that it is lost.
    shards = (tmp_path / "hosts/checkpoints/20/state/ocdbt.process_1/d").iterdir()
    max(shards, key=lambda file: file.stat().st_size).unlink()
    results = clusters.run(command, *topology)
    assert {code for code, _, _ in results} == {0} and "Resuming at step 10" in results[0][2], results
    images = np.zeros((1, 28, 28, 1), np.uint8)
    sharded, whole = (
        train.load(tmp_path / name, trust_code=True).predict(images) for name in ("hosts", "plain")
    )
    np.testing.assert_allclose(sharded, whole, atol=1e-5)


def test_fsdp_leaves_each_device_its_share_after_a_step(data_dir, two_devices):
    config = small_config("mnist", data_dir, model=NET, fsdp=True, ema_decay=0.9, keep_best=True)
    learner = Learner(task := open_task(config))
    start = learner.with_starting_weights(learner.initial_state())
    state, _ = learner.train_step(start, *task.data.train.raw(0), np.zeros(2, np.int32))
    arrays = [
        array
        for array in jax.tree.leaves((state.params, state.optimizer, state.average, state.best["params"]))
        if array.ndim
    ]
    assert len(arrays) == 5 * 4 and all(2 * x.addressable_shards[0].data.size == x.size for x in arrays)


@pytest.mark.slow
def test_epochs_set_the_steps_and_may_grow(run, tmp_path):
    assert run("run", num_epochs=0.5)["step"] == 7  # of 98 examples, 8 at a time
    assert run("run", num_epochs=2)["step"] == len(losses(tmp_path / "run")) == 25
    with pytest.raises(RunError, match="was 25 and is now 13"):
        run("run", num_epochs=1)


@pytest.mark.slow
def test_a_run_whose_config_file_counted_its_own_epochs_keeps_its_steps(run, tmp_path):
    run("run", num_steps=12)
    saved = workdir.read_config(folder := tmp_path / "run")
    workdir.write_with_checksum(folder, workdir.CONFIG, saved | {"num_epochs": 1})
    (folder / "results.json").unlink()
    assert run("run", num_epochs=1)["step"] == 12


def test_half_floats_are_averaged_in_full_and_numpy_summaries_are_written(run, monkeypatch):
    def score(self, model, batch, rngs, training):
        ones = jnp.ones(len(batch["id"]), jnp.bfloat16)
        return {"loss": ones, "odd": ones * 255, "_ids": batch["id"]}

    monkeypatch.setattr(Classification, "score", score)
    monkeypatch.setattr(Classification, "summarize", lambda _, rows: {"last": np.float32(rows["_ids"].max())})
    assert run("run")["eval"]["test"] == {"count": 21, "loss": 1, "odd": 255, "last": 20}


def test_nan_on_padding_rows_reaches_no_score(run, monkeypatch):
    def score(self, model, batch, rngs, training):
        values = jnp.where(batch.get("mask", True), jnp.ones(len(batch["id"])), jnp.nan)
        return {"loss": values, "pair": jnp.stack([values, 3 * values], axis=1), "_values": values}

    monkeypatch.setattr(Classification, "score", score)
    monkeypatch.setattr(Classification, "summarize", lambda _, rows: {"sum": rows["_values"].sum()})
    assert run("run", accumulation_steps=2)["eval"]["test"] == {"count": 21, "loss": 1, "pair": 2, "sum": 21}


@pytest.mark.slow
def test_the_best_weights_are_kept_by_validation_across_a_resume(run, tmp_path):
    fields = {"num_steps": 12, "eval_every": 2, "checkpoint_every": 10, "keep_best": "loss"}
    fields |= {
        "optimizer.learning_rate": 0.1,
        "splits.validation": "train[80%:]",
        "splits.train": "train[:8]",
    }
    results, arrays = run("run", **fields), saved_bytes(folder := tmp_path / "run", 12)
    seen = {x["step"]: x["validation/loss"] for x in logged(folder) if "validation/loss" in x}
    best = min(seen, key=seen.get)
    assert (
        best < 10
        and results["best"] == {"step": best, "metric": "loss"}
        and train.load(folder, trust_code=True).step == best
    )
    assert results["eval"]["validation"]["loss"] == seen[best]
    shutil.rmtree(folder / "checkpoints/12")
    (folder / "results.json").unlink()
    assert run("run", **fields)["eval"] == results["eval"] and saved_bytes(folder, 12) == arrays


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keep_best": True, "splits.validation": ""}, "needs a validation split"),
        ({"keep_best": "acuracy"}, "Did you mean 'accuracy'"),
        ({"keep_best": "test/accuracy"}, "Unknown validation metric"),
        ({"model_args": {"dtype": jnp.bfloat16}}, "model_args.dtype is .* cannot keep"),
        ({"accumulation_steps": 3}, "must divide the batch_size of 8"),
    ],
)
def test_an_option_that_cannot_work_is_refused_and_leaves_the_workdir_free(run, changes, message):
    with pytest.raises((RunError, ValueError), match=message):
        run("run", **changes)
    assert run("run")["step"] == 2


@pytest.mark.parametrize(
    ("wanted", "direction"),
    [("top5_accuracy", "max"), ("mse", "min"), ("min:elbo", "min"), ("negative_elbo", ""), ("l1", "")],
)
def test_which_way_is_better_is_never_a_guess(data_dir, wanted, direction):
    assert goal_of(open_task(small_config("mnist", data_dir, keep_best=wanted))).direction == direction


@pytest.mark.slow
def test_a_run_that_fails_at_its_first_step_leaves_the_workdir_free(run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RunError, match="Take no mean"):
        patch.setattr(Classification, "score", lambda *_, **__: {"loss": jnp.zeros(())})
        run("run")
    assert run("run", seed=1)["step"] == 2


def test_the_average_is_what_a_classifier_is_scored_with(data_dir, two_devices):
    config = small_config("mnist", data_dir, model=NET, ema_decay=0.15, num_steps=5)
    learner = Learner(task := open_task(config))
    state = learner.with_starting_weights(learner.initial_state())
    average = np.array(state.params["head"]["kernel"][...])
    for step, decay in enumerate([0.1, 0.15, 0.15]):
        state, _ = learner.train_step(state, *task.data.train.raw(step), np.zeros(2, np.int32))
        average = decay * average + (1 - decay) * (latest := np.array(state.params["head"]["kernel"][...]))
    np.testing.assert_allclose(learner.model(state).head.kernel[...], average, atol=1e-6)
    assert np.abs(average - latest).max() > 1e-4


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.slow
def test_a_script_sees_progress_and_a_terminal_a_bar(run, tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("train"), "level", logging.NOTSET)
    for name, stream in (("piped", io.StringIO()), ("watched", Terminal())):
        with contextlib.redirect_stderr(stream):
            run(name)
        assert stream.getvalue().count("step 2/2  accuracy") == 1
        assert ("| step 0/2, " in stream.getvalue()) == (name == "watched")
