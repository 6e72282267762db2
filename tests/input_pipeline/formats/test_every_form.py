"""The same photos in every form give the same examples, and every command takes every form."""

import functools
import logging
import pickle
import tempfile
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image

import input_pipeline as ip
from benchmarks.formats import repeated
from benchmarks.forms import FORMS, Photos, parquet
from input_pipeline.__main__ import main
from input_pipeline.formats import dataset
from input_pipeline.store import writing
from tests.helpers import random_images
from tests.photos import encoded, scene

NAMES = ["ant", "bee", "cat"]
SORTED = Photos([encoded(scene(seed=n)) for n in range(15)], [n // 5 for n in range(15)], NAMES)


def pixels(image):
    return image.shape, image.tobytes()


@functools.cache
def decoded(files):
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{row}.jpg") for row in range(len(files))]
        for path, data in zip(paths, files, strict=True):
            path.write_bytes(data)
        return [pixels(each["image"]) for each in ip.from_files(paths)]


def assert_holds(source, photos, *, in_order=True):
    found = [(pixels(each["image"]), int(each["label"])) for each in source]
    wanted = list(zip(decoded(tuple(photos.files)), photos.labels, strict=True))
    assert (found == wanted) if in_order else (sorted(found) == sorted(wanted))
    assert source.info.class_names in (photos.class_names, list(map(str, range(len(photos.class_names)))))


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_its_photos_in_order_and_says_so_once(form, tmp_path, caplog):
    path = FORMS[form](SORTED, tmp_path / "data")
    with caplog.at_level(logging.INFO, "input_pipeline"):
        source = ip.load(path)
    assert_holds(source, SORTED, in_order=form != "Class folders")
    (said,) = (record.message for record in caplog.records if record.message.startswith("Took"))
    assert "splits train; images from" in said and said.endswith("3 classes.")
    assert not [record for record in caplog.records if record.levelno > logging.INFO]
    assert pickle.loads(pickle.dumps(source)).digest == source.digest == ip.load(path).digest
    held_out = ip.recipes.split_sources(str(path))["test"]
    assert sorted(held_out.column("label")) == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_every_command_takes_it(form, tmp_path, capsys):
    path = str(FORMS[form](SORTED, tmp_path / "data"))
    for command in (["prepare"], ["info"], ["check"], ["show", f"--out={tmp_path / 'sheet.png'}"]):
        main([*command, path])
    said = capsys.readouterr().out
    assert said.count("train: 15 examples") == 2 and "No faults in train (15)" in said and "None" not in said
    assert Image.open(tmp_path / "sheet.png").width > 500


@pytest.mark.parametrize("form", ["Parquet", "WebDataset", "CSV", ".npz"])
def test_its_pieces_may_run_in_another_process(form, tmp_path, monkeypatch):
    def write(workshop, pieces, done):
        return writing.by_threads(workshop, map(pickle.loads, list(map(pickle.dumps, pieces))), done)

    elsewhere = writing.Writers(write)
    monkeypatch.setattr(dataset, "write_store", lambda *given: writing.write_store(*given, elsewhere))
    assert_holds(ip.load(FORMS[form](SORTED, tmp_path / "data")), SORTED)


def as_dataset(photos, tmp_path, decode):
    (file,) = parquet(photos, tmp_path / "data").rglob("*.parquet")
    data = datasets.Dataset.from_parquet(str(file), cache_dir=str(tmp_path / "arrow"))
    return data.cast_column("img", datasets.Image(decode=decode))


@pytest.mark.parametrize("decode", [True, False])
def test_a_datasets_object(decode, tmp_path):
    (exif := Image.Exif())[274] = 6
    photos = SORTED._replace(files=[encoded(scene(30, 50), exif=exif), *SORTED.files[1:]])
    source = ip.as_source(as_dataset(photos, tmp_path, decode))
    assert source.info.class_names == NAMES and source[0]["image"].shape == (50, 30, 3)
    assert_holds(source, photos)
    source.save(tmp_path / "saved")
    assert_holds(ip.load(tmp_path / "saved"), photos)


def test_a_datasets_objects_columns_can_be_named_and_its_labels_decode_nothing(tmp_path, monkeypatch):
    data = as_dataset(SORTED, tmp_path, decode=True).rename_column("label", "fine")
    data = data.add_column("coarse", [0, 1, 1] * 5, feature=datasets.ClassLabel(names=["x", "y"]))
    with pytest.raises(ip.DataError, match="fine, coarse could be the label"):
        ip.as_source(data)
    source = ip.as_source(data, label="coarse")
    monkeypatch.delattr(datasets.Image, "decode_example")
    assert (source.info.class_names, source.column("label").tolist()) == (["x", "y"], [0, 1, 1] * 5)


def test_a_datasets_object_keeps_the_positions_of_any_other_object(tmp_path):
    data = as_dataset(SORTED, tmp_path, decode=True).rename_column("label", "labels")
    source, released = ip.as_source(data), ip.as_source(list(data))
    assert source.digest == released.digest and {*source.info.fields} == {"labels", "image", "label"}
    np.testing.assert_array_equal(released.column("img"), source.column("image"))
    assert {*ip.as_source(data, image="IMG", label="").info.fields} == {"image", "labels"}


@pytest.mark.parametrize("decode", [True, False])
def test_a_datasets_object_keeps_its_depth(decode, tmp_path):
    scans = np.arange(2 * 8 * 8, dtype=np.uint16).reshape(2, 8, 8) * 31
    photos = Photos([encoded(scan, "PNG") for scan in scans], [0, 1], NAMES)
    source = ip.as_source(as_dataset(photos, tmp_path, decode), pixel_range=(0, 4095))
    np.testing.assert_array_equal(source.column("image"), scans[..., None], strict=True)
    with pytest.raises(ValueError, match="uint8, which cannot reach 4095"):
        ip.as_source([{"image": SORTED.files[0]}], pixel_range=(0, 4095))
    features = datasets.Features({"z": datasets.Array2D((8, 8), "float16")})
    latents = ip.as_source(datasets.Dataset.from_dict({"z": np.float16(scans)}, features), image="z")
    np.testing.assert_array_equal(latents.column("image"), np.float16(scans)[..., None], strict=True)


@pytest.mark.parametrize("form", [*FORMS, True, False])
def test_real_photos_in_every_form(form, real_data, tmp_path):
    photos = repeated(real_data / "imagenet-sample", 147, side=96 if form in (".npz", ".npy") else None)
    if isinstance(form, bool):
        source = ip.as_source(as_dataset(photos, tmp_path, decode=form))
    else:
        source = ip.load(FORMS[form](photos, tmp_path / "data"))
    assert_holds(source, photos, in_order=form != "Class folders")


def test_multi_hot_rows_that_are_sorted_are_held_out_from_every_class(tmp_path):
    np.savez(tmp_path / "a.npz", images=random_images(15), labels=np.eye(3)[SORTED.labels])
    assert (
        ip.recipes.split_sources(tmp_path / "a.npz")["test"].column("label").sum(axis=0).tolist() == [1] * 3
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.csv", "is not a folder or a file"),
        ("absent/train.parquet", "is not a folder or a file"),
        ("a-*.tar", "No file matches a-"),
        ("a.xlsx", "is not data that load reads"),
        ("{0..9999}{0..9999}.tar", "more than the limit"),
    ],
)
@pytest.mark.usefixtures("no_network")
def test_a_path_to_nothing_that_is_read(name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.xlsx").write_bytes(b"PK")
    with pytest.raises(ip.DataError, match=message):
        ip.load(name)
