import shutil

import numpy as np
import pytest

import input_pipeline as ip
from tests.helpers import assert_same, random_images, small_source
from tests.photos import write_classes


def test_a_saved_selection_opens_without_its_originals_and_keeps_positions(tmp_path):
    source = ip.load(write_classes(tmp_path / "photos"), "train[2:9]")
    loader = ip.Loader(source, 8, transform=ip.random_resized_crop(16))
    state, batch = loader.iterate(4).get_state(), loader[4]
    source.save(tmp_path / "saved")
    for folder in ("photos", "cache"):
        shutil.rmtree(tmp_path / folder)
    before = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}
    batches = iter(ip.Loader(ip.load(tmp_path / "saved"), 8, transform=loader.transform))
    batches.set_state(state)
    assert_same(next(batches), batch)
    assert before == {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}  # so read-only is fine


def test_every_kind_of_field_is_kept_and_a_store_may_replace_itself(tmp_path):
    fields = {"label": np.arange(5), "name": ["a", "", "çé", "long" * 9, "e"], "code": [b"x"] * 5}
    source = ip.from_arrays({"image": random_images(5), **fields})
    source.save(tmp_path / "saved")
    assert_same(ip.load(tmp_path / "saved")[:], source[:])
    ip.load(tmp_path / "saved", "train[:2]").save(tmp_path / "saved")
    assert len(saved := ip.load(tmp_path / "saved")) == 2 and saved.info.num_classes == 5


def test_saving_never_replaces_a_users_files(tmp_path):
    (tmp_path / "mine").mkdir()
    for name in ("notes.txt", "manifest.json"):
        (file := tmp_path / "mine" / name).write_text("{}")
        with pytest.raises(ValueError, match="other than a store"):
            small_source().save(tmp_path / "mine")
        file.unlink()


def test_a_store_saved_among_class_folders_does_not_hide_them(tmp_path):
    ip.load(write_classes(tmp_path / "photos"), "train[:3]").save(tmp_path / "photos/saved")
    assert len(ip.load(tmp_path / "photos")) == 12
