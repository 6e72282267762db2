import io
import shutil
import tarfile

import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline.formats.tfds_files import tfds_order
from tests.helpers import write_files
from tests.photos import encoded, scene, write_classes, write_photos


def labelled(source, root):
    names = [source.info.class_names[label] for label in source.column("label")]
    return {
        path.removeprefix(f"{root}/"): name
        for path, name in zip(source.paths(slice(None)), names, strict=True)
    }


@pytest.fixture
def root(tmp_path):
    return tmp_path / "photos"


@pytest.mark.parametrize("name", ["val", "valid", "Validation"])
def test_split_folders_keep_trains_numbering(root, name):
    write_photos(root, ["Train/ant/a.jpg", "Train/bee/deep/er/b.jpg", f"{name}/bee/c.jpg"])
    assert labelled(ip.load(root, "train"), root) == {
        "Train/ant/a.jpg": "ant",
        "Train/bee/deep/er/b.jpg": "bee",
    }
    for split in ("validation", name):
        assert ip.load(str(root), split).column("label").tolist() == [1]
    assert len(ip.load(root, "train+val")[:]["image"]) == 3


def test_a_class_found_only_in_validation_is_named(root):
    write_photos(root, ["train/ant/a.jpg", "val/egret/b.jpg"])
    with pytest.raises(ip.DataError, match=r"val/egret/b.jpg, is not a class of the train split"):
        ip.load(root, "val")
    assert ip.load(root, "val", class_names=["egret", "ant"]).column("label").tolist() == [0]


def test_litter_is_ignored_and_links_are_followed_once(root, tmp_path):
    kept = ["café/é 1.JPG", "café/b.jpeg", "tent/c.jpg"]
    write_photos(
        root, [*kept, ".ipynb_checkpoints/x.jpg", "café/.ipynb_checkpoints/x.jpg", "__MACOSX/café/x.jpg"]
    )
    write_files(
        root,
        dict.fromkeys(["README", "docs/a.txt", "café/._b.jpeg", "café/.DS_Store", "tent/Thumbs.db"], b"x"),
    )
    write_photos(tmp_path / "elsewhere", ["d.jpg"])
    links = {
        "tent/more": tmp_path / "elsewhere",
        "tent/again": "more",
        "café/loop": root,
        "loop": ".",
        "tent/me": "me",
    }
    for name, target in links.items():
        (root / name).symlink_to(target)
    source = ip.load(root)
    assert sorted(labelled(source, root)) == sorted([*kept, "tent/again/d.jpg"]) and len(source) == 4
    assert source.info.class_names == ["café", "tent"]


def test_an_unlabelled_folder(root):
    write_photos(root, [f"{n}.jpg" for n in range(10)])
    assert set(ip.recipes.denoising(root, 8, batch_size=8).train[0]) == {"image", "noisy", "id"}
    with pytest.raises(ValueError, match="needs labels"):
        ip.recipes.classification(root)


def test_percent_slices_mix_the_classes(root):
    labels = ip.load(write_classes(root, 20), "train[:25%]").column("label")
    assert len(labels) == 10 and 2 <= labels.sum() <= 8


@pytest.mark.parametrize("change", ["added", "changed", "removed"])
def test_a_changed_folder_is_rebuilt_and_a_moved_one_resumes(root, tmp_path, change):
    def batches(folder):
        return ip.Loader(ip.load(folder), 8, transform=ip.resize(8)).iterate()

    state = batches(write_classes(root)).get_state()
    batches(shutil.copytree(root, tmp_path / "copy")).set_state(state)
    if change == "removed":
        (root / "cat/0.jpg").unlink()
    else:
        write_files(root, {"cat/new.jpg" if change == "added" else "cat/0.jpg": encoded(scene(seed=99))})
    with pytest.raises(ValueError, match="digest"):
        batches(root).set_state(state)


def test_a_folder_without_a_test_split_holds_out_part_of_each_class(root):
    write_photos(root, [*(f"cat/{n}.jpg" for n in range(10)), "dog/a.jpg", "dog/b.jpg"])
    data = ip.recipes.classification(root, batch_size=8, image_size=16)
    train, test = data.train.source, data.eval("test").source
    assert np.bincount(test.column("label")).tolist() == [2, 1] and len(train) == 9
    assert not set(train.paths(slice(None))) & set(test.paths(slice(None)))


def tar_bytes(files):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def test_imagenet_from_its_tar_files_or_unpacked(tmp_path):
    wnids = {"n01440764": 0, "n15075141": 999}
    train = {
        w: {f"{w}_{n}.JPEG": encoded(scene(30 + n, 40, label)) for n in range(3)}
        for w, label in wnids.items()
    }
    flat = {f"ILSVRC2012_val_0000000{n}.JPEG": encoded(scene(seed=n)) for n in (1, 2, 3)}
    outer = tar_bytes({f"{wnid}.tar": tar_bytes(files) for wnid, files in train.items()})
    write_files(
        tmp_path / "packed", {"ILSVRC2012_img_train.tar": outer, "ILSVRC2012_img_val.tar": tar_bytes(flat)}
    )
    write_files(tmp_path / "loose/imagenet/val", flat)
    for wnid, files in train.items():
        write_files(tmp_path / "loose/imagenet/train" / wnid, files)
    for split, names, labels in (
        ("train", [name for files in train.values() for name in files], [0, 0, 0, 999, 999, 999]),
        ("validation", list(flat), [65, 970, 230]),
    ):
        packed, loose = (
            ip.load("imagenet2012", split, data_dir=tmp_path / each) for each in ("packed", "loose")
        )
        assert packed.digest == loose.digest and packed.info.num_classes == 1000
        assert packed.column("label").tolist() == [labels[row] for row in tfds_order(split, names)]
    write_files(tmp_path / "packed", {"ILSVRC2012_img_train.tar": outer[: 512 + 10240]})
    with pytest.raises(ip.DataError, match="not a whole tar"):
        ip.load("imagenet2012", data_dir=tmp_path / "packed")


def test_missing_imagenet_says_where_to_get_it():
    with pytest.raises(ip.DataError, match=r"image-net\.org.*ILSVRC2012_img_val\.tar"):
        ip.load("imagenet2012", "validation")


def test_real_photos_decode(real_data):
    source = ip.load("imagenet2012", data_dir=real_data)
    assert len(source) == 147 and all(image.shape[2] == 3 for image in source.column("image"))
