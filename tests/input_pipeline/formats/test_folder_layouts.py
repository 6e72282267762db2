"""Tests split and class folders, laid out as downloaded data sets usually are."""

import pytest

import input_pipeline as ip
from input_pipeline.formats.load import OpenDataset
from tests.helpers import write_files
from tests.photos import encoded, scene, write_classes, write_photos


def classes_in(root, split):
    source = ip.load(root, split)
    return (
        "".join(sorted(source.info.class_names[n][0] for n in source.column("label")))
        if source.info.num_classes
        else ""
    )


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("zip/zip/a zip/zip/b", {"train": "ab"}),
        ("my_test_data/a my_test_data/b", {"train": "ab"}),
        ("zip/train/a zip/train/b zip/test/b", {"train": "ab", "test": "b"}),
        ("training_set/a training_set/b test_set/b", {"train": "ab", "test": "b"}),
        ("TrainData/a TrainData/b val_images/b/x val_images/b/y", {"train": "ab", "validation": "bb"}),
        ("s_train/s_train/a s_train/s_train/b s_test/s_test/b", {"train": "ab", "test": "b"}),
        ("train/a train/b eval/a", {"train": "ab", "validation": "a"}),
        ("train/a train/b val/a validation/b", {"train": "ab", "val": "a", "validation": "b"}),
        ("train/a train/b val/a eval/b", {"train": "ab", "validation": "a", "eval": "b"}),
        ("train/a train/b test/unknown", {"train": "ab", "test": ""}),
        ("train2017 val2017", {"train": "", "validation": ""}),
        ("bus train", {"train": "bt"}),
        ("bus car train", {"train": "bct"}),
        ("mask no_mask other", {"train": "mno"}),
        ("zip/images", {"train": ""}),
        ("bus/x car/x train/x", {"train": "bct"}),
        ("train_station test_tube", {"train": "tt"}),
        ("bullet_train freight_train", {"train": "bf"}),
        ("caf\u00e9 cafe\u0301 dog", {"train": "ccd"}),
    ],
)
def test_a_layout(tmp_path, folders, expected):
    write_photos(root := tmp_path / "set", [f"{folder}/1.jpg" for folder in folders.split()])
    assert {split: classes_in(root, split) for split in OpenDataset(root).splits} == expected


def test_a_split_answers_to_its_folders_name(tmp_path):
    write_photos(root := tmp_path / "set", ["train/a/1.jpg", "train/b/1.jpg", "eval/b/1.jpg"])
    assert classes_in(root, "eval") == classes_in(root, "val") == "b"


def test_a_wrapper_gives_what_its_folder_does(tmp_path):
    assert ip.load(write_classes(tmp_path / "set/pets")).digest == ip.load(tmp_path / "set").digest


@pytest.mark.parametrize(
    ("folders", "labels"),
    [(range(12), range(12)), ([1, 2, 5], [1, 2, 5]), (["00", "01", "10"], [0, 1, 10]), ([2019, 900], [1, 0])],
)
def test_numbered_classes_keep_their_numbers_unless_those_are_ids(tmp_path, folders, labels):
    source = ip.load(write_classes(tmp_path / "set", 2, folders))
    found = {
        path.split("/")[-2]: int(x)
        for path, x in zip(source.paths(slice(None)), source.column("label"), strict=True)
    }
    assert found == dict(zip(map(str, folders), labels, strict=True))
    assert all(source.info.class_names[label] == name for name, label in found.items())


def test_photos_with_no_suffix_are_told_from_other_files(tmp_path):
    write_photos(root := tmp_path / "set", ["a/1", "a/IMG.2024.01", "b/2.jpg"])
    write_files(root, {"a/README": b"BM is not a bitmap", "LICENSE": b"P1"})
    assert classes_in(root, "train") == "aab"


def test_tiny_imagenets_annotations(tmp_path):
    names = ["train/a/images/1.jpg", "train/b/images/1.jpg", "val/images/x.jpg", "val/images/y.jpg"]
    write_photos(root := tmp_path / "set", names)
    for first in "ab":
        write_files(root, {"val/val_annotations.txt": f"x.jpg\t{first}\t0\t0\r\ny.jpg\tb\t0\t0\r\n".encode()})
        assert classes_in(root, "val") == f"{first}b"


def test_imagenet_from_kaggle_and_from_hugging_face(tmp_path):
    photo, wnids = encoded(scene()), ["n01751748", "n09193705"]
    files = {f"Data/CLS-LOC/train/{wnid}/{wnid}_1.JPEG": photo for wnid in wnids}
    files |= {"Data/CLS-LOC/val/ILSVRC2012_val_00000002.JPEG": photo, "Annotations/CLS-LOC/val/a.xml": b""}
    write_files(tmp_path / "kaggle/ILSVRC", files)
    write_files(tmp_path / "kaggle", {"LOC_val_solution.csv": b"ImageId,PredictionString\n"})
    assert ip.load(tmp_path / "kaggle", "val").column("label").tolist() == [1]

    files = {f"train_images_{n}/{wnid}_1_{wnid}.JPEG": photo for n, wnid in enumerate(wnids)}
    files |= {f"val_images/ILSVRC2012_val_0000000{n}_{wnid}.JPEG": photo for n, wnid in enumerate(wnids, 1)}
    write_files(root := tmp_path / "hub", files)
    for split in ("train", "validation"):
        assert sorted(ip.load("imagenet2012", split, data_dir=root).column("label")) == [65, 970]
    assert ip.load(root / "val_images").info.class_names == wnids
    write_files(
        root := tmp_path / "flat", {k.replace("_images_0", "").replace("_images_1", ""): photo for k in files}
    )
    (root / "val_images/ILSVRC2012_val_00000001_n01751748.JPEG").unlink()
    (root / "val_images").rename(root / "val")
    assert ip.load(root, "val").column("label").tolist() == [1]
