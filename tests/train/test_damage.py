"""A damaged workdir resumes to the same end, or names the file. benchmarks/faults.py draws hundreds."""

import contextlib
import json
import re

import jax
import numpy as np
import pytest

import input_pipeline as ip
from benchmarks import faults
from tests.buckets import refusing
from tests.training import logged, small_config, write_all_data
from train import workdir
from train.checkpoints import Checkpoints, is_damaged_or_lost
from train.errors import RunError
from train.reports import Reports
from train.run import run_training
from train.serialization import arrays_checksum, file_checksum, to_json
from train.state import State


def state_at(step):
    return jax.device_put(
        State(np.int32(step), *({"x": np.random.RandomState(step).rand(999)} for _ in range(3)))
    )


@pytest.fixture
def two_saved(tmp_path):
    with contextlib.closing(Checkpoints(tmp_path)) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, state_at(step), {"input": step, "clock": {}})
    return tmp_path / "checkpoints"


def flip_arrays(step):
    for file in step.glob("state/**/d/*"):
        (content := bytearray(file.read_bytes()))[len(content) // 2] ^= 1
        file.write_bytes(content)


def change_progress(old, new):
    return lambda step: (file := step / "progress/metadata").write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize(
    "damage",
    [
        flip_arrays,
        change_progress('"input": 2', '"input": 3'),
        change_progress('"version": 1', '"version": 3'),
        change_progress("checksum", "checksul"),
        lambda step: (step / "progress/metadata").write_text("{}"),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(two_saved, damage, caplog):
    damage(two_saved / "2")
    assert is_damaged_or_lost(two_saved.parent, 2) and not is_damaged_or_lost(two_saved.parent, 1)
    with contextlib.closing(Checkpoints(two_saved.parent)) as checkpoints:
        state, progress = checkpoints.restore(like=state_at(0))
        assert progress["input"] == 1 and (state.params["x"] == state_at(1).params["x"]).all()
        assert f"{two_saved}/2 is damaged" in caplog.text and checkpoints.latest_step == 1
    flip_arrays(two_saved / "1")
    with pytest.raises(RunError, match="checkpoints/1 is damaged"):
        Checkpoints(two_saved.parent).restore(like=state_at(0))
    assert (two_saved / "1").exists()


@pytest.mark.parametrize(
    "error",
    [
        ValueError("UNAVAILABLE: retries failed"),
        OSError(5, "I/O"),
        ValueError("NOT_FOUND [os_error_code='24']"),
        TypeError("another release of Orbax"),
        KeyError("tree_metadata"),
    ],
)
def test_a_checkpoint_is_not_given_up_without_evidence_of_damage(two_saved, monkeypatch, error):
    def item(self, step, *more, plain=Checkpoints._read_item):
        if step == 2:
            raise error
        return plain(self, step, *more)

    monkeypatch.setattr(Checkpoints, "_read_item", item)
    with pytest.raises(RunError, match=r"Cannot read the checkpoint .*/2") as caught:
        Checkpoints(two_saved.parent).restore(like=state_at(0))
    assert (two_saved / "2").exists() and not re.search("is damaged|delete", str(caught.value))


@pytest.mark.parametrize("change", [lambda x: x.astype("float16"), lambda x: x[:5]], ids=["dtype", "shape"])
def test_a_whole_checkpoint_that_does_not_fit_the_model_is_not_called_damaged(two_saved, change):
    like = state_at(0)._replace(params={"x": change(state_at(0).params["x"])})
    with pytest.raises(RunError, match=r"is intact, but .*x was float32 \(999,\) and is now"):
        Checkpoints(two_saved.parent).restore(like=like)
    assert (two_saved / "2").exists()


def test_checksums_keep_their_meaning():
    assert arrays_checksum([np.arange(3, dtype="<i4"), np.ones(2, "<f4")]) == 2844844598
    assert file_checksum(b"{}\n") == [3, 3718361094]


def test_a_changed_digit_in_the_config_or_the_results_is_noticed(tmp_path):
    workdir.write_with_checksum(
        tmp_path, workdir.CONFIG, config := to_json(small_config("color_mnist", "", num_steps=18).to_dict())
    )
    workdir.write_with_checksum(tmp_path, workdir.RESULTS, {"step": 18})
    assert workdir.read_config(tmp_path) == config and workdir.read_if_intact(tmp_path, "results.json") == {
        "step": 18
    }
    for file in (tmp_path / "config.json", tmp_path / "results.json"):
        file.write_text(file.read_text().replace(": 18", ": 19"))
    assert workdir.read_if_intact(tmp_path, "results.json") is None
    with pytest.raises(RunError, match=r"config\.json does not match its checksum"):
        workdir.read_config(tmp_path)


def test_checkpoints_whose_config_is_lost_go_only_to_that_config(two_saved):
    workdir.write_with_checksum(
        folder := two_saved.parent, workdir.CONFIG, config := {"num_steps": 2, "clip_norm": float("inf")}
    )
    assert json.loads((folder / "config.json").read_text(), parse_constant=pytest.fail) == config
    (folder / "config.json").unlink()
    workdir.check_matches_lost_config(folder, config)
    with pytest.raises(RunError, match=r"config\.json is missing"):
        workdir.check_matches_lost_config(folder, config | {"num_steps": 3})
    assert is_damaged_or_lost(folder, 3)  # a last checkpoint that is lost


def test_the_metrics_are_always_json(tmp_path, caplog):
    with contextlib.closing(Reports(tmp_path, 0)) as reports:
        for step in (1, 2):
            reports.write_scalars(step, {"loss": float("nan")})
        checksum = reports.flush()
    whole = (file := tmp_path / "metrics.jsonl").read_bytes()
    for damaged, steps in ((whole + b'\0\0\0{"step": 3}\n{"st', [1, 2]), (b"\0\xff\0" + whole[9:], [2])):
        file.write_bytes(damaged)
        Reports(tmp_path, 2, checksum).close()
        assert logged(tmp_path) == [{"step": step, "loss": None} for step in steps]
        assert ("metrics.jsonl up to step 2 are lost" in caplog.text) == (steps == [2])


def test_a_bucket_that_refuses_is_not_an_empty_workdir(bucket):
    folder = ip.support.as_path("gs://bucket/run")
    bucket.pipe_file("bucket/run/metrics.jsonl", line := json.dumps({"step": 1}).encode() + b"\n")
    for refused, use in (
        ("metrics", lambda: Reports(folder, 1)),
        ("config", lambda: workdir.read_config(folder)),
    ):
        with (
            refusing(refused),
            pytest.raises(ip.DataError, match=f"Could not reach gs://bucket/run/{refused}"),
        ):
            use()
    with refusing("checkpoints"), pytest.raises(ip.DataError, match="Forbidden"):
        Checkpoints(folder)
    assert bucket.cat_file("bucket/run/metrics.jsonl") == line


@pytest.mark.slow
@pytest.mark.usefixtures("two_devices")
def test_drawn_faults_in_a_run_with_no_held_out_split(tmp_path, caplog):
    changes = {"num_steps": 3, "checkpoint_every": 1, "splits.validation": "", "splits.test": ""}
    config = small_config("mnist", write_all_data(tmp_path / "data"), **changes)
    assert {trial.outcome for trial in faults.trials(config, tmp_path, 2)} <= {faults.SAME, faults.NAMED}
    assert run_training(config, tmp_path / "finished")["eval"] == {} and "no held-out split" in caplog.text
