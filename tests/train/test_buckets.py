"""Workdirs in an emulated bucket, which Orbax reaches with its own clients."""

import asyncio
import contextlib
import json
import os
import random
import shutil
import signal
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

import input_pipeline as ip
import train
from tests import buckets, clusters
from tests.helpers import small_source
from tests.training import (
    in_tensorboard,
    linear_config,
    logged,
    saved_bytes,
    small_command,
    small_config,
    write_all_data,
)
from train import claims
from train.checkpoints import Checkpoints
from train.errors import RunError
from train.evaluate import evaluate
from train.hosts import Stopped
from train.reports import Reports
from train.run import run_training
from train.state import State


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
    bucket.pipe_file("bucket/run/.lease/1", json.dumps({"expires": time.time()}).encode())  # A minute passes.
    resumed = clusters.run(command("gs://bucket/run", "second"), 2)
    assert [code for code, _, _ in resumed] == [0, 0] and "Resuming at step 20" in resumed[0][2], resumed
    assert [code for code, _, _ in clusters.run(command(tmp_path / "alone", "second"), 2)] == [0, 0]

    run, alone = copied(bucket, tmp_path), tmp_path / "alone"
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["30", "40", "50"]
    assert saved_bytes(run, 50) == saved_bytes(alone, 50)
    assert [x["train/loss"] for x in logged(run)] == [x["train/loss"] for x in logged(alone)]
    assert in_tensorboard(run)["train/loss"] == in_tensorboard(alone)["train/loss"]


@pytest.mark.slow
def test_a_second_ctrl_c_does_not_wait_for_a_save_to_a_bucket_that_is_down(bucket, tmp_path):
    changes = {"num_steps": 10**6, "checkpoint_every": 10**6, "log_every": 5}
    command = small_command("mnist", write_all_data(tmp_path / "data"), "gs://bucket/run", **changes)
    with buckets.holding_up("commit_success.txt") as tried, clusters.started(command, 1) as (process,):
        process.wait_for("step 5/")
        process.send_signal(signal.SIGINT)
        assert tried.wait(120)
        process.send_signal(signal.SIGINT)
        ended = process.ended()
    assert ended.returncode == 130 and "Interrupted. Run it again" in ended.stderr


@pytest.mark.slow
def test_ctrl_c_saves_to_a_bucket_and_a_new_host_resumes(bucket, tmp_path, monkeypatch):
    def scalars(self, step, values):
        write(self, step, values)
        if step == 2:
            os.kill(os.getpid(), signal.SIGINT)

    write = Reports.write_scalars
    monkeypatch.setattr(Reports, "write_scalars", scalars)
    config = small_config("mnist", write_all_data(tmp_path / "data"), num_steps=5, log_every=1)
    with pytest.raises(Stopped, match="SIGINT, with a checkpoint at step 2"):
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
    folder, state = ip.support.as_path("gs://bucket/run"), State(*(np.full(3, n) for n in range(4)))
    with contextlib.closing(Checkpoints(folder)) as checkpoints:
        checkpoints.save(1, state, {})
    assert Checkpoints(folder, read_only=True).latest_step == 1
    for name, content in bucket.cat("bucket/run/checkpoints/1", recursive=True, on_error="omit").items():
        bucket.pipe(name.replace("/1/", "/2/"), content)
    assert Checkpoints(folder, read_only=True).latest_step == 2


def test_a_deleted_runs_events_do_not_come_back_from_the_cache(bucket):
    for step in (1, 2):
        folder = ip.support.as_path("gs://bucket/run")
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


@pytest.mark.parametrize(
    "address", ["s3://bucket/run", "az://container/run", "memory://run", "gcs://bucket/run"]
)
def test_a_workdir_that_orbax_cannot_use_is_refused_before_any_work(address, no_network, tmp_path):
    with pytest.raises(RunError, match="only on a disk or at a gs:// address"):
        run_training(small_config("mnist", tmp_path / "no data"), address)
    with pytest.raises(RunError, match="cannot be a workdir"):
        train.load(address)
    assert not (tmp_path / "cache").exists()


@pytest.fixture
def short_leases(bucket, monkeypatch):
    """Returns the workdir. A lease outlasts any pause of a busy machine, but is renewed and watched often."""
    for name in ("_SECONDS_BETWEEN_RENEWALS", "_SECONDS_BETWEEN_POLLS"):
        monkeypatch.setattr(claims, name, 0.05)
    return ip.support.as_path("gs://bucket/run")


def test_a_second_machine_cannot_claim_a_workdir_until_the_first_lets_go(short_leases, bucket):
    with claims.claim(short_leases) as check:
        with pytest.raises(RunError, match=rf"Another run \(process {os.getpid()} on .*gs://bucket/run"):
            claims.claim(short_leases).__enter__()
        check()
    with claims.claim(short_leases):
        assert bucket.find("bucket") == ["bucket/run/.lease/2"]


def test_of_two_runs_that_find_a_dead_runs_lease_one_takes_over(short_leases, bucket, monkeypatch):
    bucket.pipe_file("bucket/run/.lease/1", json.dumps({"expires": time.time() + 0.3}).encode())
    both_have_waited, outcomes = threading.Barrier(2, timeout=60), []

    def wait(self, number, usual=claims._Lease._wait_until_expired):
        usual(self, number)
        both_have_waited.wait()

    def claim():
        try:
            claims._Lease(short_leases).close()
            outcomes.append("claimed")
        except RunError:
            outcomes.append("refused")

    monkeypatch.setattr(claims._Lease, "_wait_until_expired", wait)
    (other := threading.Thread(target=claim)).start()
    claim()
    other.join()
    assert sorted(outcomes) == ["claimed", "refused"]


def write_data(folder):
    for split, count in (("train", 100), ("test", 21)):
        small_source(count, (28, 28, 1)).save(folder / split)
    return folder


def test_a_run_whose_lease_was_taken_over_saves_nothing_more(short_leases, bucket, tmp_path, light_runs):
    def take_over(step, scalars):
        if step == 3:
            bucket.pipe_file("bucket/run/.lease/2", b"{}")

    writer = SimpleNamespace(write_scalars=take_over, write_hparams=lambda _: None, flush=lambda: None)
    config = linear_config(
        write_data(tmp_path / "set"), tmp_path, num_steps=6, checkpoint_every=2, log_every=1
    )
    with pytest.raises(RunError, match="Another run took over"):
        run_training(config, "gs://bucket/run", writers=[writer])
    assert ip.support.names_in(short_leases / "checkpoints") == ["2"]
    assert len(bucket.cat("bucket/run/metrics.jsonl").splitlines()) == 2


@pytest.mark.slow
def test_a_run_saves_to_a_bucket_that_throttles_and_loads_with_its_own_copy_of_its_code(
    bucket, tmp_path, monkeypatch, light_runs
):
    monkeypatch.setattr("input_pipeline.io.retry.PATIENCE_SECONDS", 600)
    monkeypatch.setattr("gcsfs.retry.asyncio", SimpleNamespace(sleep=lambda _: asyncio.sleep(0)))
    chance = random.Random(0)
    config = linear_config(write_data(tmp_path / "set"), tmp_path, num_steps=2)
    # TensorStore has its own patient retries, whose pauses cannot be shortened.
    with buckets.throttling(
        lambda headers: "gcsfs" in headers.get("User-Agent", "") and chance.random() < 0.8
    ):
        results = run_training(config, "gs://bucket/run")
    assert results["eval"] == run_training(config, tmp_path / "local")["eval"]
    (tmp_path / "net.py").unlink()
    run = train.load("gs://bucket/run", trust_code=True)
    assert run.step == 2 and str(run.export("gs://bucket/model.jax")) == "gs://bucket/model.jax"
    assert bucket.size("bucket/model.safetensors")
