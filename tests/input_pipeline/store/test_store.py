import concurrent.futures
import errno
import json
import os
import shutil

import pytest

import input_pipeline as ip
from tests.helpers import python, write_idx


@pytest.fixture
def data_dir(tmp_path):
    write_idx(tmp_path / "data")
    return tmp_path / "data"


def store_folder(tmp_path):
    (manifest,) = (tmp_path / "cache").rglob("manifest.json")
    return manifest.parent


def truncate(folder):
    os.truncate(next(folder.glob("*.bin")), 10)


def make_newer(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"version": 99}))


def test_a_store_is_rebuilt_when_its_input_changes(data_dir):
    first = ip.load("mnist", data_dir=data_dir)
    write_idx(data_dir, seed=5)
    assert ip.load("mnist", data_dir=data_dir, check_input=False).digest == first.digest
    assert ip.load("mnist", data_dir=data_dir).digest != first.digest


def test_a_store_outlives_its_input_and_its_digest_ignores_the_path(data_dir, tmp_path):
    digest = ip.load("mnist", data_dir=data_dir).digest
    shutil.move(data_dir, tmp_path / "moved")
    assert (
        ip.load("mnist", data_dir=data_dir).digest
        == ip.load("mnist", data_dir=tmp_path / "moved").digest
        == digest
    )


@pytest.mark.parametrize(("damage", "message"), [(truncate, "damaged"), (make_newer, "format version 99")])
def test_an_unreadable_store_is_rebuilt_or_reported(data_dir, tmp_path, damage, message):
    images = ip.load("mnist", data_dir=data_dir).column("image")
    damage(store_folder(tmp_path))
    assert (ip.load("mnist", data_dir=data_dir).column("image") == images).all()
    damage(store_folder(tmp_path))
    shutil.rmtree(data_dir)
    with pytest.raises(ip.DataError, match=message):
        ip.load("mnist", data_dir=data_dir)


def test_a_full_disk_leaves_nothing_behind(data_dir, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(ip.DataError, match=r"No space.*INPUT_PIPELINE_CACHE"):
        patch.setattr(os, "fsync", full)
        ip.load("mnist", data_dir=data_dir)
    assert not list((tmp_path / "cache").rglob("*.bin"))
    assert len(ip.load("mnist", data_dir=data_dir)) == 100


@pytest.mark.slow
def test_a_kill_while_preparing_does_no_harm(data_dir):
    program = "import os, sys, input_pipeline as ip; os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
    assert python("-c", program + "ip.load('mnist', data_dir=sys.argv[1])", data_dir).returncode == -9
    assert len(ip.load("mnist", data_dir=data_dir)) == 100


@pytest.mark.slow
def test_of_four_processes_one_prepares(data_dir):
    program = "import logging, sys, input_pipeline as ip; logging.basicConfig(level='INFO')\n"
    program += "print(ip.load('mnist', data_dir=sys.argv[1]).digest)"
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: python("-c", program, data_dir), range(4)))
    assert {result.stdout.strip() for result in results} == {ip.load("mnist", data_dir=data_dir).digest}
    assert sum("Preparing" in result.stderr for result in results) == 1
