"""Reading while another process writes. Each race is staged at its worst moment, so none rests on luck."""

import os
import shutil
from pathlib import Path

import filelock
import pytest

import input_pipeline as ip
from input_pipeline.cli.prepare import size_on_disk
from input_pipeline.formats.listing import files_under
from input_pipeline.formats.tfds_files import INFO, Name, find_prepared
from input_pipeline.store import reading
from input_pipeline.store.columns import MappedFiles
from input_pipeline.store.staging import STAGING
from tests.helpers import small_source, write_files


@pytest.fixture
def just_before(monkeypatch):
    """Does `action`, once, between a reader's finding `path` and its calling `owner.name` on it."""
    pending = []

    def stage(owner, name, path, action):
        usual = getattr(owner, name)

        def preceded(first, *arguments, **keywords):
            if pending and not isinstance(first, int) and Path(first) == path:
                pending.pop()()
            return usual(first, *arguments, **keywords)

        pending.append(action)
        monkeypatch.setattr(owner, name, preceded)

    yield stage
    assert not pending


def test_a_store_opens_as_a_writer_clears_its_folder_away(tmp_path, just_before):
    small_source().save(tmp_path / "set/train")
    (folder := tmp_path / "set/test").mkdir()
    just_before(os, "scandir", folder, folder.rmdir)
    assert ip.load(tmp_path / "set").digest == small_source().digest


def fail_to_save(path):
    with pytest.raises(ip.DataError, match="example 150"):
        ip.as_source([{"x": [0] * (1 + (n == 150))} for n in range(200)], digest="v1").save(path)


def test_a_folder_that_has_gone_since_it_was_listed_holds_no_files(tmp_path, just_before):
    write_files(tmp_path, {"cat/0.png": b"", "out/.lock": b""})
    just_before(os, "scandir", tmp_path / "out", lambda: shutil.rmtree(tmp_path / "out"))
    assert list(files_under(tmp_path)) == [str(tmp_path / "cat/0.png")]


def test_a_failed_first_save_leaves_the_store_that_came_next(tmp_path, just_before):
    just_before(Path, "rmdir", out := tmp_path / "out", lambda: small_source().save(out))
    fail_to_save(out)
    assert ip.load(out).digest == small_source().digest


def test_a_failed_first_save_deletes_no_lock_but_its_own(tmp_path, just_before):
    def is_held():
        with pytest.raises(filelock.Timeout):
            filelock.FileLock(lock).acquire(blocking=False)

    just_before(Path, "unlink", lock := tmp_path / "out/.lock", is_held)
    fail_to_save(tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("owner", "call", "at"), [(Path, "iterdir", "out"), (os, "open", "out/.lock")])
def test_a_save_goes_on_as_a_failed_one_takes_the_folder_away(tmp_path, just_before, owner, call, at):
    (out := tmp_path / "out").mkdir()
    just_before(owner, call, tmp_path / at, out.rmdir)
    small_source().save(out)
    assert ip.load(out).digest == small_source().digest


def test_a_store_opens_as_it_is_replaced_and_brought_back(tmp_path, monkeypatch):
    def overtaken(*arguments):
        monkeypatch.setattr(reading, "MappedFiles", MappedFiles)
        small_source(seed=1).save(tmp_path / "out")
        try:
            return MappedFiles(*arguments)
        finally:
            small_source().save(tmp_path / "out")

    small_source().save(tmp_path / "out")
    os.utime(tmp_path / "out/manifest.json", (0, 0))  # as the clock may not tick between the saves
    monkeypatch.setattr(reading, "MappedFiles", overtaken)
    assert ip.load(tmp_path / "out").digest == small_source().digest


def test_a_store_that_is_replaced_while_it_is_checked_is_not_damaged(tmp_path, just_before):
    small_source().save(store := tmp_path / "out")
    just_before(Path, "open", next(store.glob("0-*.bin")), lambda: small_source(seed=1).save(store))
    assert reading.damaged_files(store) == []
    next(store.glob("0-*.bin")).unlink()
    with pytest.raises(FileNotFoundError):
        reading.damaged_files(store)


@pytest.mark.parametrize(("call", "at"), [("scandir", STAGING), ("stat", f"{STAGING}/0")])
def test_a_size_leaves_out_what_goes_while_it_is_counted(tmp_path, just_before, call, at):
    write_files(store := tmp_path / "out", {"kept": bytes(2000), f"{STAGING}/0": bytes(5000)})
    just_before(os, call, store / at, lambda: shutil.rmtree(store / STAGING))
    assert size_on_disk(store) == "2.0 kB"


def test_a_tfds_folder_is_found_as_another_version_is_finished(tmp_path, just_before):
    write_files(tmp_path, {f"pets/small/1.0.0/{INFO}": b'{"name": "pets", "splits": []}'})
    (tmp_path / "pets/small/2.0.0").mkdir()
    (tmp_path / f"pets/small/2.0.0/{INFO}").symlink_to("gone")
    (folder := tmp_path / "pets/incomplete.a_2.0.0").mkdir()
    just_before(os, "scandir", folder, folder.rmdir)
    assert find_prepared(Name("pets", None, None), tmp_path).folder == tmp_path / "pets/small/1.0.0"
