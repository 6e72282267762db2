"""Workdirs in an emulated bucket, which Orbax reaches with its own clients."""

import contextlib
import json
import os
import shutil
import signal

import numpy as np
import pytest

import input_pipeline as ip
from tests import buckets, clusters
from tests.helpers import small_source
from tests.training import in_tensorboard, logged, saved_bytes, small_command, small_config, write_all_data
from train.checkpoints import Checkpoints
from train.evaluate import evaluate
from train.hosts import Stopped
from train.learner import State
from train.reports import Reports
from train.run import run_training


def copied(bucket, tmp_path):
    bucket.get("bucket/run/", f"{tmp_path}/copy/", recursive=True)
    return tmp_path / "copy"


@pytest.mark.slow
def test_two_hosts_that_are_killed_as_they_save_end_bit_for_bit(bucket, tmp_path, monkeypatch):
    for split, count in (("train", 100), ("test", 21)):
        small_source(count, (28, 28, 1)).save(f"gs://bucket/set/{split}")

    def command(workdir, cache):
        monkeypatch.setenv("INPUT_PIPELINE_CACHE", str(tmp_path / cache))  # as on new hosts
        changes = {"dataset": "gs://bucket/set", "num_steps": 50, "checkpoint_every": 10, "log_every": 5}
        return small_command("mnist", tmp_path, workdir, **changes)

    last_file = buckets.holding_up("run/checkpoints/30/commit_success.txt")
    with last_file as tried, clusters.started(command("gs://bucket/run", "first"), 2) as running:
        while not tried.wait(0.1):
            assert all(each.is_alive() for each in running), clusters.ended(running)
    assert bucket.find("bucket/run/checkpoints/30/state")
    resumed = clusters.run(command("gs://bucket/run", "second"), 2)
    assert [code for code, _, _ in resumed] == [0, 0] and "Resuming at step 20" in resumed[0][2], resumed
    assert [code for code, _, _ in clusters.run(command(tmp_path / "alone", "second"), 2)] == [0, 0]

    run, alone = copied(bucket, tmp_path), tmp_path / "alone"
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["30", "40", "50"]
    assert saved_bytes(run, 50) == saved_bytes(alone, 50)
    assert [x["train/loss"] for x in logged(run)] == [x["train/loss"] for x in logged(alone)]
    assert in_tensorboard(run)["train/loss"] == in_tensorboard(alone)["train/loss"]


@pytest.mark.slow
def test_ctrl_c_saves_to_a_bucket_and_a_new_host_resumes(bucket, tmp_path, monkeypatch):
    def scalars(self, step, values):
        write(self, step, values)
        if step == 2:
            os.kill(os.getpid(), signal.SIGINT)

    write = Reports.write_scalars
    monkeypatch.setattr(Reports, "write_scalars", scalars)
    config = small_config("mnist", write_all_data(tmp_path / "data"), num_steps=5, log_every=1)
    with pytest.raises(Stopped, match="SIGINT, with a checkpoint at step 3"):
        run_training(config, "gs://bucket/run")
    shutil.rmtree(tmp_path / "cache")
    results = run_training(config, "gs://bucket/run")
    assert evaluate("gs://bucket/run")["eval"] == results["eval"]
    run = copied(bucket, tmp_path)
    assert results == json.loads((run / "results.json").read_text())
    assert (
        [line["step"] for line in logged(run)]
        == list(in_tensorboard(run)["train/loss"][1])
        == [1, 2, 3, 4, 5]
    )
    assert (run / "predictions.png").exists() and (run / "eval.json").exists()


def test_a_process_sees_the_checkpoints_that_another_has_saved_since_it_last_looked(bucket):
    folder, state = ip.support.local_path("gs://bucket/run"), State(*(np.full(3, n) for n in range(4)))
    with contextlib.closing(Checkpoints(folder)) as checkpoints:
        checkpoints.save(1, state, {})
    assert Checkpoints(folder, read_only=True).latest_step == 1
    for name, content in bucket.cat("bucket/run/checkpoints/1", recursive=True, on_error="omit").items():
        bucket.pipe(name.replace("/1/", "/2/"), content)
    assert Checkpoints(folder, read_only=True).latest_step == 2


def test_a_deleted_runs_events_do_not_come_back_from_the_cache(bucket):
    for step in (1, 2):
        (folder := ip.support.local_path("gs://bucket/run")).mkdir(parents=True, exist_ok=True)
        (reports := Reports(folder, 0)).write_scalars(step, {"loss": 1.0})
        reports.close()
        assert len(bucket.glob("bucket/run/events.out.*")) == 1
        assert json.loads(bucket.cat("bucket/run/metrics.jsonl"))["step"] == step
        for name in bucket.find("bucket"):
            bucket.rm_file(name)


def test_a_bucket_that_does_not_exist_is_named_and_not_made(bucket, tmp_path):
    with pytest.raises(ip.DataError, match=r"gs://buckte/run.*Check the address"):
        run_training(small_config("mnist", write_all_data(tmp_path / "data")), "gs://buckte/run")
    assert not bucket.exists("buckte")
