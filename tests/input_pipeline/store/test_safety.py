"""Safe defaults: a private cache, verified reads, and positions and pickles that notice a change."""

import errno
import json
import os
import pickle
import stat
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline.store import columns
from tests.helpers import assert_same, random_images, small_source
from tests.photos import write_classes


def test_every_part_of_the_cache_is_closed_to_other_users(tmp_path):
    (tmp_path / "cache/stores").mkdir(0o755, parents=True)  # as an earlier release left it
    (tmp_path / "cache").chmod(0o755)
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        for file in write_classes(tmp_path / "photos").glob("*/*"):
            archive.write(file, file.relative_to(tmp_path))
    ip.load(tmp_path / "photos.zip").save(address := f"memory:/{tmp_path}/set")
    ip.load(address)
    modes = {part.name: stat.S_IMODE(part.stat().st_mode) for part in (tmp_path / "cache").iterdir()}
    assert modes == dict.fromkeys(["buckets", "stores", "unpacked"], 0o700)
    assert stat.S_IMODE((tmp_path / "cache").stat().st_mode) == 0o755  # It may be the user's own folder.


def flip_a_bit(folder, shard, offset):
    with (folder / shard["file"]).open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


@pytest.mark.parametrize("sharding", ["one shard", "joined", "separate"])
def test_damage_to_any_section_of_a_local_store_is_never_read(tmp_path, request, monkeypatch, sharding):
    if sharding != "one shard":
        request.getfixturevalue("small_shards")
    monkeypatch.setattr(columns, "_MAX_JOINED_BYTES", 0 if sharding == "separate" else 10**9)
    arrays = ip.from_arrays(
        {"image": random_images(9, (16, 16, 3)), "label": np.arange(9), "name": ["ab"] * 9}
    )
    for source in (arrays, ip.load(write_classes(tmp_path / "photos"))):
        source.save(folder := tmp_path / "saved")
        shard = json.loads((folder / "manifest.json").read_text())["shards"][-1]
        for start, length, _ in (*shard["sections"], shard["checks"]):
            for offset in (start, start + length - 1):
                flip_a_bit(folder, shard, offset)
                with pytest.raises(
                    ip.DataError, match=f"damaged.*{shard['file']} do not match their checksum"
                ):
                    ip.load(folder)[:]
                flip_a_bit(folder, shard, offset)
        assert_same(ip.load(folder)[3], source[3])


@pytest.mark.parametrize("transform", [None, ip.random_crop(16), ip.random_resized_crop(16)], ids=repr)
def test_a_loader_verifies_the_rows_that_its_kernels_read(tmp_path, transform):
    photos = ip.load(write_classes(tmp_path / "photos"))
    source = photos if isinstance(transform, ip.random_resized_crop) else small_source(12, (24, 24, 3))
    source.save(folder := tmp_path / "saved")
    shard = json.loads((folder / "manifest.json").read_text())["shards"][-1]
    flip_a_bit(folder, shard, shard["sections"][0][1] // 2)
    with pytest.raises(ip.DataError, match="checksum"):
        list(ip.Loader(ip.load(folder), 8, transform=transform).iterate(0, 2))


def test_each_range_is_verified_once_and_only_when_it_is_read(tmp_path, monkeypatch):
    ip.from_arrays({"image": random_images(50, (16, 16, 3))}).save(tmp_path / "saved")
    hashed, usual = [], columns.checksum
    monkeypatch.setattr(columns, "checksum", lambda data: hashed.append(data) or usual(data))
    source = ip.load(tmp_path / "saved")
    for ids, count in (([3, 3, 4], 2), ([4, 5], 3), (slice(None), 50), (slice(None), 50)):
        source[ids]
        assert len(hashed) == count


def position_of(source):
    return json.loads(json.dumps(ip.Loader(source, 8).iterate(3).get_state()))


def assert_refused(position, source, cause):
    with pytest.raises(ip.support.OtherStreamError, match=cause):
        iter(ip.Loader(source, 8)).set_state(position)


class Opaque:
    def __init__(self, examples):
        self.examples = examples

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        return self.examples[index]


class WithTargets(Opaque):
    @property
    def targets(self):
        return [example["label"] for example in self.examples]


def labelled(corrected=None):
    return [{"image": np.zeros((4, 4, 3), np.uint8), "label": int(n == corrected)} for n in range(1000)]


@pytest.mark.parametrize("wrap", [list, Opaque, WithTargets])
def test_a_position_notices_one_corrected_label_of_an_object(tmp_path, wrap):
    before, same, after = (ip.as_source(wrap(labelled(corrected))) for corrected in (None, None, 7))
    assert before.digest == after.digest

    def saved(source):
        source.save(tmp_path / "saved")
        return ip.load(tmp_path / "saved")

    for derive in (lambda x: x, lambda x: x.select("[:50%]"), lambda x: ip.concat(x, x), saved):
        position = position_of(derive(before))
        iter(ip.Loader(derive(same), 8)).set_state(position)
        assert_refused(position, derive(after), r"labels .* was .*iterate\(start=3\)")
    assert position_of(saved(before)) == position_of(before)


def test_labels_are_read_sparingly_and_a_bad_example_is_tolerated(monkeypatch):
    class Counting(Opaque):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return self.examples[index] if index != 7 else 1 / 0

    monkeypatch.setattr("input_pipeline.sources.objects._SMALL_EXAMPLES_WITH_LABELS", 200)
    sampled, named = Counting(labelled()), Counting(labelled())
    assert "labels" in position_of(ip.as_source(sampled)) and sampled.reads < 400
    assert "labels" not in position_of(ip.as_source(named, digest="v1")) and named.reads < 50
    assert ip.as_source(Counting(labelled()[:100])).labels_digest


def test_a_position_that_is_saved_during_an_outage_fits_afterwards():
    class Flaky(Opaque):
        def __getitem__(self, index):
            if index == 7:
                raise OSError(errno.EIO, "Input/output error")
            return self.examples[index]

    iter(ip.Loader(ip.as_source(labelled()), 8)).set_state(position_of(ip.as_source(Flaky(labelled()))))


def test_a_position_notices_class_names_and_the_pixel_range_but_an_earlier_releases_still_loads():
    arrays = {"image": random_images(16), "label": np.arange(16) % 2}
    position = position_of(ip.from_arrays(arrays, class_names=["cat", "dog"]))
    swapped = ip.from_arrays(arrays, class_names=["dog", "cat"])
    assert_refused(position, swapped, "class_names")
    dimmer = ip.from_arrays(arrays, class_names=["cat", "dog"], pixel_range=(0, 100))
    assert_refused(position, dimmer, r"pixel_range was None and is now \[0")
    earlier = {key: position[key] for key in ("version", "step", "seed", "batch_size", "size", "digest")}
    iter(ip.Loader(swapped, 8)).set_state(earlier)


@pytest.mark.parametrize("name", ["images.npy", "labels.npy"])
def test_a_pickle_and_a_position_notice_a_replaced_npy(tmp_path, name):
    np.save(tmp_path / "images.npy", random_images(16))
    np.save(tmp_path / "labels.npy", np.arange(16) % 2)
    source = ip.load(tmp_path / "images.npy")
    position, pickled = position_of(source), pickle.dumps(ip.Loader(source, 8))
    assert_same(pickle.loads(pickled)[0], ip.Loader(source, 8)[0])
    np.save(tmp_path / "new.npy", np.load(tmp_path / name)[::-1])
    (tmp_path / "new.npy").replace(tmp_path / name)
    with pytest.raises(ip.DataError, match="has changed since this source was pickled"):
        pickle.loads(pickled)
    assert_refused(position, ip.load(tmp_path / "images.npy"), "digest")


@pytest.mark.parametrize(
    "change", [{"obj": labelled(7)}, {"pixel_range": (0, 9)}, {"class_names": "ba"}], ids=list
)
def test_a_pickle_notices_a_store_that_was_saved_again_with_the_same_digest(tmp_path, change):
    arguments = {"obj": labelled(), "digest": "v1", "class_names": "ab"}

    def save(obj, class_names, **options):
        ip.as_source(obj, class_names=list(class_names), **options).save(tmp_path / "saved")

    save(**arguments)
    pickled = pickle.dumps(ip.load(tmp_path / "saved"))
    save(**arguments)
    assert len(pickle.loads(pickled)) == 1000
    save(**arguments | change)
    with pytest.raises(ip.DataError, match="rebuilt from other data"):
        pickle.loads(pickled)


@pytest.mark.parametrize(
    ("number", "advice"),
    [
        (errno.EROFS, "cannot be written to"),
        (errno.EACCES, "cannot be written to"),
        (errno.ENOSPC, "Free some space"),
    ],
)
def test_a_failure_to_write_gives_its_real_cause(tmp_path, monkeypatch, number, advice):
    small_source().save(address := f"memory:/{tmp_path}/set")
    photos = write_classes(tmp_path / "photos")

    def refuse(self, *_, **__):  # Permissions do not bind root, so they are faked.
        raise OSError(number, os.strerror(number), str(self))

    monkeypatch.setattr(Path, "mkdir", refuse)
    for write, place in (
        (lambda: small_source().save(tmp_path / "out"), "choose"),
        (lambda: ip.load(photos), "INPUT_PIPELINE_CACHE"),
        (lambda: ip.load(address), "INPUT_PIPELINE_CACHE"),
    ):
        with pytest.raises(ip.DataError, match=f"{os.strerror(number)}.*{advice}.*{place}") as caught:
            write()
        assert ("Free some space" in str(caught.value)) == (number == errno.ENOSPC)


def test_saving_large_rows_holds_only_a_few(tmp_path):
    source = ip.from_arrays({"image": np.broadcast_to(np.ones((512, 512, 2), np.uint16), (64, 512, 512, 2))})
    assert source.digest
    tracemalloc.start()
    source.save(tmp_path / "store")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 24 << 20
