"""What a recipe scores on was never trained on."""

import shutil

import numpy as np
import pytest
from PIL import Image

import input_pipeline as ip
from input_pipeline.recipes import split_sources
from tests.helpers import random_images, write_files, write_idx
from tests.photos import encoded, scene, write_classes, write_photos


def numbered(labels, images=None, **fields):
    images = random_images(len(labels)) if images is None else images
    return ip.from_arrays(
        {"image": images, "label": np.asarray(labels), "row": np.arange(len(labels)), **fields}
    )


def values(sources, field="row"):
    return {split: set(source.column(field).tolist()) for split, source in sources.items()}


def are_apart(sets):
    return sum(map(len, sets.values())) == len(set().union(*sets.values()))


def write_list(root, header, rows):
    write_photos(root, sorted({row.partition(",")[0] for row in rows}))
    write_files(root, {"list.csv": "\n".join([header, *rows]).encode()})
    return root / "list.csv"


@pytest.mark.parametrize("labels", [np.arange(100) // 10, np.eye(10)[np.arange(100) // 10]])
def test_one_sorted_source_gives_every_class_to_each_split(labels):
    for split, source in split_sources(numbered(labels)).items():
        assert np.bincount(source.column("row") // 10).tolist() == [8 if split == "train" else 1] * 10


def test_the_images_decide_and_not_their_order():
    source = numbered(np.arange(200) % 2)
    held = values(split_sources(source))["test"]
    assert values(split_sources(source.select(slice(None, None, -1))))["test"] == held and min(held) < 100
    assert values(split_sources(source, hold_out="last"))["test"] == set(range(180, 200))


def test_each_part_of_a_concat_is_held_out_from():
    joined = ip.concat(numbered([0] * 20), numbered([0] * 20, random_images(20, seed=1)))
    assert np.bincount(split_sources(joined)["test"].column("part")).tolist() == [2, 2]


def test_identical_images_stay_together_and_unlabelled_ones_in_train():
    sources = split_sources(numbered([0, 1] * 40 + [-1] * 4, random_images(42).repeat(2, axis=0)))
    assert are_apart({split: {row // 2 for row in rows} for split, rows in values(sources).items()})
    assert values(sources)["train"] >= {80, 81, 82, 83} and len(sources["test"]) == 8
    with pytest.raises(ip.DataError, match="Nothing can be held out"):
        split_sources(numbered([0, 1] * 5, np.zeros((10, 8, 8), np.uint8)))


def test_the_rows_of_one_photo_stay_together(tmp_path):
    rows = [f"{n}.jpg,{'ab'[(n + k) % 2]}" for k in range(2) for n in range(10)]
    sources = split_sources(write_list(tmp_path / "set", "image,label", rows))
    assert are_apart({k: set(v.paths(slice(None))) for k, v in sources.items()}) and len(sources["test"]) == 4


def test_a_column_that_looks_like_groups_needs_a_decision(tmp_path):
    file = write_list(
        tmp_path / "set", "image,label,Patient_ID", [f"{n}.jpg,{n % 2},P{n % 10}" for n in range(30)]
    )
    with pytest.raises(ip.DataError, match="group='patient_id'"):
        split_sources(file)
    assert not are_apart(values(split_sources(file, group=""), "patient_id"))
    grouped = split_sources(file, group="patient_id")
    assert (
        are_apart(values(grouped, "patient_id"))
        and sorted(grouped["test"].column("label")) == [0] * 3 + [1] * 3
    )
    ip.load(file, group="patient_id").save(tmp_path / "saved")
    assert values(split_sources(tmp_path / "saved"), "patient_id") == values(grouped, "patient_id")


@pytest.mark.parametrize(
    "column", ["StudyInstanceUID", "patient_code", "pid", "Patient Number", "mouse", "car_id"]
)
def test_the_names_that_groups_go_by(tmp_path, column):
    rows = [f"{n}.jpg,{n % 2},P{n // 2}" for n in range(6)]
    with pytest.raises(ip.DataError, match="group="):
        split_sources(write_list(tmp_path / "set", f"file,label,{column}", rows))


def test_folders_that_look_like_groups_need_a_decision(tmp_path):
    write_photos(
        tmp_path / "set", [f"{c}/patient_{c}{p}/{n}.jpg" for c in "ab" for p in range(5) for n in (0, 1)]
    )
    with pytest.raises(ip.DataError, match=r"files='\{label\}/\{group\}/\*', group='group'"):
        split_sources(tmp_path / "set")
    groups = values(split_sources(tmp_path / "set", files="{label}/{group}/*", group="group"), "group")
    assert are_apart(groups) and len(groups["test"]) == 2


def test_groups_are_joined_by_an_image_that_they_share():
    images = random_images(40)
    images[1::4] = images[2::4]
    sources = split_sources(numbered([0] * 40, images, site=np.arange(40) // 2), group="site")
    assert are_apart({split: {row // 4 for row in rows} for split, rows in values(sources).items()})


def test_a_group_in_the_users_own_train_and_test_is_refused(tmp_path):
    rows = ["0.jpg,0,P1,train", "1.jpg,1,P2,train", "2.jpg,1,P1,test"]
    with pytest.raises(ip.DataError, match="'P1' is in both train and test"):
        split_sources(write_list(tmp_path / "set", "image,label,patient,split", rows), group="patient")


def test_test_images_that_train_has_are_not_scored_in_any_format(tmp_path):
    root = tmp_path / "set"
    write_classes(root / "train", 3)
    shutil.copy(root / "train/cat/0.jpg", root / "copy")
    (exif := Image.Exif())[0x010E] = "A description"
    original = (root / "train/cat/1.jpg").read_bytes()
    tagged = original[:2] + b"\xff\xfe\x00\x04hi" + original[2:]
    lossless = encoded(np.asarray(Image.open(root / "train/dog/0.jpg")), "PNG", exif=exif)
    write_files(root / "test", {"cat/tagged.jpg": tagged, "dog/lossless.png": lossless})
    (root / "copy").rename(root / "test/cat/copy.jpg")
    with pytest.raises(ip.DataError, match="Every image in the test split"):
        split_sources(root)
    write_files(root / "test", {"dog/new.jpg": encoded(scene(seed=99))})
    test = ip.recipes.classification(root, batch_size=8).eval("test").source
    assert (test.paths(slice(None)), test.info.duplicates) == ([str(root / "test/dog/new.jpg")], 3)
    assert len(ip.load(root, "test")) == 4
    assert len(split_sources(root, {"train": "train", "test": "test"})["test"]) == 4
    assert len(split_sources({split: ip.load(root, split) for split in ("train", "test")})["test"]) == 4


def test_a_named_benchmark_is_cut_in_order_whatever_it_repeats(tmp_path):
    write_idx(tmp_path / "mnist")  # Its test images are among its training images.
    assert len(split_sources("mnist", data_dir=tmp_path)["test"]) == 21
    source = ip.load("mnist", data_dir=tmp_path)
    assert split_sources(source)["test"].digest == source.select("[90%:]").digest


def test_the_latents_of_identical_images_stay_on_one_side():
    mean = np.random.RandomState(0).randn(40, 2, 2, 2, 4).astype(np.float32).repeat(2, axis=0)
    source = ip.from_arrays({"latent_mean": mean, "latent_std": mean * 0, "photo": np.arange(80) // 2})
    photos = [set(each.column("photo").tolist()) for each in ip.recipes.split_sources(source).values()]
    assert sorted(map(len, photos)) == [4, 4, 32]


def test_an_argument_that_loaded_sources_would_ignore_is_refused():
    source = numbered([0, 1] * 10)
    with pytest.raises(ValueError, match="splits= has no effect on a dict of sources"):
        ip.recipes.classification({"train": source}, splits={"train": "[:50%]", "test": "[50%:]"})
    with pytest.raises(ValueError, match="group= has no effect on a dict of sources"):
        split_sources({"train": source, "test": source}, group="row")
    with pytest.raises(ValueError, match="class_names= has no effect on a source"):
        split_sources(source, class_names=["cat", "dog"])
    assert len(split_sources(source, {"train": "[:50%]"}, label=None)["train"]) == 10


def test_the_call_in_a_recipes_error_keeps_the_real_test_split(tmp_path):
    for split in ("train", "test"):
        write_classes(tmp_path / "pets" / split)
    write_photos(tmp_path / "pets", ["logo.jpg"], seed=7)
    with pytest.raises(ip.DataError) as caught:
        ip.recipes.classification(tmp_path / "pets")
    call = str(caught.value).rpartition(": ip.")[2]
    sources = eval(f"ip.{call}")
    assert call.startswith("recipes.split_sources(")
    assert {split: len(source) for split, source in sources.items()} == {"train": 12, "test": 12}
