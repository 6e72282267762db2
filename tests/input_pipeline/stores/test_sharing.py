"""Reading while another process writes. Each race is staged at its worst moment, so none rests on luck."""

import os
import shutil
from pathlib import Path

import pytest

import input_pipeline as ip
from input_pipeline.commands.cache import size_on_disk
from input_pipeline.datasets.tfds.prepared import INFO, Name, find_prepared
from input_pipeline.stores.store import damaged_files
from input_pipeline.stores.writing import WORKSHOP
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


@pytest.mark.parametrize(("store", "gone"), [("set", WORKSHOP), ("set/train", "test")])
def test_a_store_opens_as_a_writer_clears_its_folder_away(tmp_path, just_before, store, gone):
    small_source().save(tmp_path / store)
    (folder := tmp_path / "set" / gone).mkdir()
    just_before(os, "scandir", folder, folder.rmdir)
    assert ip.load(tmp_path / "set").digest == small_source().digest


def test_a_store_opens_as_the_first_save_of_another_split_fails(tmp_path, monkeypatch):
    small_source().save(tmp_path / "set/train")
    folders = {"train": tmp_path / "set/train", "test": tmp_path / "set/test"}
    monkeypatch.setattr("input_pipeline.datasets.formats.saved.subfolders", lambda root: folders)
    assert ip.load(tmp_path / "set").digest == small_source().digest


def test_a_failed_first_save_leaves_the_store_that_came_next(tmp_path, monkeypatch):
    listing = Path.iterdir

    def overtaken(folder):
        monkeypatch.setattr(Path, "iterdir", listing)
        files = list(listing(folder))
        small_source().save(folder)
        return files

    examples = ip.as_source([{"x": [0] * (1 + (n == 150))} for n in range(200)], digest="v1")
    monkeypatch.setattr(Path, "iterdir", overtaken)
    with pytest.raises(ip.DataError, match="example 150"):
        examples.save(tmp_path / "out")
    assert ip.load(tmp_path / "out").digest == small_source().digest


def test_a_store_that_is_replaced_while_it_is_checked_is_not_damaged(tmp_path, just_before):
    small_source().save(store := tmp_path / "out")
    just_before(Path, "open", next(store.glob("0-*.bin")), lambda: small_source(seed=1).save(store))
    assert damaged_files(store) == []


@pytest.mark.parametrize(("call", "at"), [("scandir", WORKSHOP), ("stat", f"{WORKSHOP}/0")])
def test_a_size_leaves_out_what_goes_while_it_is_counted(tmp_path, just_before, call, at):
    write_files(store := tmp_path / "out", {"kept": bytes(2000), f"{WORKSHOP}/0": bytes(5000)})
    just_before(os, call, store / at, lambda: shutil.rmtree(store / WORKSHOP))
    assert size_on_disk(store) == "2.0 kB"


def test_a_tfds_folder_is_found_as_another_version_is_finished(tmp_path, just_before):
    write_files(tmp_path, {f"pets/small/1.0.0/{INFO}": b'{"name": "pets", "splits": []}'})
    (folder := tmp_path / "pets/incomplete.a_2.0.0").mkdir()
    just_before(os, "scandir", folder, folder.rmdir)
    assert find_prepared(Name("pets", None, None), tmp_path).folder == tmp_path / "pets/small/1.0.0"
