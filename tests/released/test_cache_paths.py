"""A store of a published data set is found again only if its path and its input's stamp stay the same.

Both hash a machine's paths and times, so the released formulas are spelt out here.
"""

import hashlib
import json

import pytest
from PIL import Image

import input_pipeline as ip
from tests.helpers import write_files
from tests.photos import encoded, scene
from tests.released.pins import write_inputs

DEFAULTS = [None, False, None]  # store_size, skip_bad_files, use_exif


@pytest.fixture
def data(tmp_path):
    return write_inputs(tmp_path / "data")


def hashed(*parts):
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def stats(file):
    return [file.stat().st_size, file.stat().st_mtime_ns]


def photo_stamps(files):
    return [[str(file), *stats(file), None, 0, None] for file in files]


def assert_stored(source, name, split, identity, stamp):
    assert source.info.store.parts[-4:] == ("cache", "stores", name, f"{split}-{hashed(identity)[:16]}")
    assert json.loads((source.info.store / "manifest.json").read_text())["input_stamp"] == stamp


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("mnist", ["t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"]),
        ("cifar10", ["test_batch.bin", "batches.meta.txt"]),
    ],
)
def test_a_named_data_set(data, name, files):
    stamp = hashed([[file, *stats(data / name / file)] for file in files])
    assert_stored(ip.load(name, "test", data_dir=data), name, "test", [str(data), None], stamp)


def test_a_store_that_an_older_reader_cached_is_not_used(data, monkeypatch):
    for load in (lambda: ip.load(data / "photos"), lambda: ip.from_files(sorted(data.glob("photos/*/*")))):
        with monkeypatch.context() as patch:
            for module in ("tables.tables", "file_list"):
                patch.setattr(f"input_pipeline.formats.{module}.READER_VERSION", 1)
            older = load()
        assert load().info.store != older.info.store and load().digest == older.digest


def test_imagenet(data):
    write_files(data / "val", {"ILSVRC2012_val_00000001.JPEG": encoded(scene())})
    source, stamp = (
        ip.load("imagenet2012", "validation", data_dir=data),
        hashed(photo_stamps(data.glob("val/*"))),
    )
    assert_stored(source, "imagenet2012", "validation", [str(data), [None, False, False]], stamp)


def test_pathfinder(tmp_path):
    generated = ip.pathfinder(32, level="easy", size=4, seed=7)
    assert_stored(generated, "generated_pathfinder32", "easy", [4, 7], "generated: level easy, seed 7")
    files = {
        "imgs/0/a.png": encoded(Image.new("L", (32, 32)), "PNG"),
        "metadata/0.npy": b"imgs/0 a.png 0 1\n",
    }
    write_files(level := tmp_path / "pathfinder32/curv_baseline", files)
    stamp = hashed({name: stats(level / name) for name in files})
    source = ip.load("pathfinder32", "easy", data_dir=tmp_path)
    assert_stored(source, "pathfinder32", "easy", [str(tmp_path), None], stamp)


def test_a_tfds_folder(tfds_dir):
    folder = tfds_dir / "pets/1.0.0"
    stamp = hashlib.sha256((folder / "dataset_info.json").read_bytes()).hexdigest()
    assert_stored(ip.load("pets", "test", data_dir=tfds_dir), "pets", "test", [str(folder), DEFAULTS], stamp)
