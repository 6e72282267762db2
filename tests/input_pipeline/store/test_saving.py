import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline.io import paths
from tests.helpers import assert_same, random_images, small_source, write_files
from tests.photos import write_classes, write_photos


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


def test_a_saved_store_does_not_hide_photos_that_lie_deep(tmp_path):
    write_photos(tmp_path / "photos", [f"{name}/{'x/' * 8}0.png" for name in "ab"])
    small_source().save(tmp_path / "photos/saved")
    assert len(ip.load(tmp_path / "photos")) == 2


def test_names_beside_a_store_are_the_users(tmp_path):
    write_files(
        tmp_path, {"out.partial/notes.txt": b"mine", "out.lock": b"mine", "p.json.0.partial": b"mine"}
    )
    small_source().save(tmp_path / "out")
    iter(ip.Loader(small_source(), 8)).save(tmp_path / "p.json")
    assert [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()].count(b"mine") == 3


@pytest.mark.parametrize("address", ["{}/out", "memory:/{}/out"])
def test_readers_see_one_whole_store_while_several_writers_replace_it(tmp_path, address):
    sources, path = [small_source(200, seed=seed) for seed in range(4)], address.format(tmp_path)
    by_digest = {source.digest: source for source in sources}
    sources[0].save(path)
    with ThreadPoolExecutor(4) as pool:
        saves = [pool.submit(source.save, path) for source in sources * 3]
        while not all(each.done() for each in saves):
            assert_same((found := ip.load(path))[:], by_digest[found.digest][:])
    assert [each.result() for each in saves] == [None] * 12
    assert len(list(ip.load(path).info.store.glob("*.bin"))) == 1


def test_a_reader_waits_for_a_manifest_that_is_empty_while_it_is_replaced(tmp_path, monkeypatch):
    small_source().save(address := f"memory:/{tmp_path}/out")
    answers, usual = [b"", b""], paths.read_file
    monkeypatch.setattr(paths, "read_file", lambda path: answers.pop() if answers else usual(path))
    assert ip.load(address).digest == small_source().digest and not answers


def test_a_failed_save_keeps_the_store_that_was_there(tmp_path):
    small_source().save(tmp_path / "out")
    examples = [{"x": np.zeros(2 + (n == 150))} for n in range(200)]
    with pytest.raises(ip.DataError, match="example 150"):
        ip.as_source(examples, digest="v1").save(tmp_path / "out")
    assert ip.load(tmp_path / "out").digest == small_source().digest


def test_a_split_that_lost_its_manifest_is_named_and_not_replaced(tmp_path):
    for split in ("train", "test"):
        small_source().save(tmp_path / "set" / split)
    (tmp_path / "set/test/manifest.json").unlink()
    assert len(ip.load(tmp_path / "set")) == 40
    with pytest.raises(ip.DataError, match=r"test/manifest\.json"):
        ip.recipes.classification(tmp_path / "set")
