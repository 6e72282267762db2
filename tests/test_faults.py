"""Kills, full disks and tight limits."""

import errno
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline.hashing import digest_of
from input_pipeline.store.columns import checksum
from tests.helpers import ROOT, python, write_idx
from tests.photos import write_classes
from train.checkpoints import Checkpoints
from train.errors import RunError
from train.state import State


@pytest.mark.slow
@pytest.mark.parametrize("job", ["preparing", "checkpointing"])
def test_every_run_after_a_kill_has_the_right_data(tmp_path, job):
    write_idx(tmp_path / "data")
    result = python("-m", "tests.programs.kills", job, tmp_path / "data")
    assert result.returncode == 0 and len(result.stdout.split()) == 50, result.stderr[-3000:]


def test_a_full_disk_while_checkpointing_keeps_the_checkpoint_before(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    state, checkpoints = State(*(np.full(3, n) for n in range(4))), Checkpoints(tmp_path)
    checkpoints.save(1, state, {})
    checkpoints.wait()
    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"No space.*free some space"):
        patch.setattr(os, "rename", full)
        checkpoints.save(2, state, {})
        checkpoints.wait()
    again = Checkpoints(tmp_path)
    assert again.latest_step == 1 and again.restore(like=state)[0].optimizer.tolist() == [3] * 3
    again.save(2, state, {})
    again.close()


@pytest.mark.slow
def test_many_photos_and_loaders_need_few_open_files(tmp_path):
    write_classes(tmp_path / "photos", 1, classes=["a"])
    for number in range(600):
        (folder := tmp_path / f"photos/{number // 2}").mkdir(exist_ok=True)  # more than may be open, too
        os.link(tmp_path / "photos/a/0.jpg", folder / f"{number}.jpg")
    program = """
import resource, sys, input_pipeline as ip
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
source = ip.load(sys.argv[1])
for _ in range(100):
    ip.load(sys.argv[1], check_input=False)[0]
    for batch in ip.Loader(source, 8, transform=ip.chain(ip.resize(8), ip.normalize())):
        break
print(len(source))
"""
    assert python("-c", program, tmp_path / "photos").stdout == "601\n"


def test_a_store_larger_than_memory(tmp_path):
    image, rows = np.zeros((1, 1024, 1024, 1), np.uint8), 2**20
    ip.from_arrays({"image": image}).save(folder := tmp_path / "huge")
    manifest = json.loads((folder / "manifest.json").read_text()) | {"size": rows}
    del manifest["checksum"]
    (shard,), length = manifest["shards"], rows * image.nbytes
    table = np.full(rows, checksum(image), "<u4")
    shard |= {"rows": rows, "bytes": length + table.nbytes, "sections": [[0, length, 1]]}
    shard["checks"] = [length, table.nbytes, checksum(table)]
    (folder / "manifest.json").write_text(json.dumps(manifest | {"checksum": digest_of(manifest)}))
    with (folder / shard["file"]).open("wb") as file:  # a terabyte of zeros, as a sparse file
        file.seek(length)
        file.write(table.tobytes())
    assert ip.Loader(ip.load(folder), 8)[10**6]["image"].shape == (8, 1024, 1024, 1)


@pytest.mark.slow
def test_ctrl_c_ends_a_loop_over_photos(tmp_path):
    program = """
import signal, sys, input_pipeline as ip
signal.signal(signal.SIGINT, signal.default_int_handler)
for step, batch in enumerate(ip.Loader(ip.load(sys.argv[1]), 64, transform=ip.resize(64))):
    if step == 3:
        print(flush=True)
"""
    command = [sys.executable, "-c", program, write_classes(tmp_path / "photos")]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[1].endswith(b"KeyboardInterrupt\n")
