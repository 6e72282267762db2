"""Tests finding and reading the publishers' files of CIFAR and MNIST."""

import gzip
import hashlib
import pickle
import struct

import numpy as np
import pytest

import input_pipeline as ip
from tests.helpers import cifar10_files, cifar100_files, random_images, write_files, write_idx, write_tar


def tfds_order(split, count):
    return sorted(range(count), key=lambda key: int(hashlib.md5(f"{split}{key}".encode()).hexdigest(), 16))


@pytest.mark.parametrize(
    ("version", "place"),
    [
        ("binary", "cifar-10-binary.tar.gz"),
        ("binary", "cifar10/cifar-10-batches-bin"),
        ("binary", "."),
        ("python", "cifar-10-python.tar.gz"),
        ("python", "cifar-10-batches-py"),
        ("python", "datasets/cifar-10-batches-py.tar.gz"),
        ("python", "datasets/cifar-10-batches-py-target/cifar-10-batches-py"),
    ],
)
def test_every_form_of_cifar_gives_the_same_source(tmp_path, version, place):
    (write_tar if place.endswith(".gz") else write_files)(tmp_path / place, cifar10_files(version))
    source, order = ip.load("cifar10", "train", data_dir=tmp_path), tfds_order("train", 100)
    images = np.concatenate([random_images(20, (32, 32, 3), seed) for seed in range(5)])
    labels = np.concatenate([(np.arange(20, dtype=np.int32) + seed) % 10 for seed in range(5)])
    assert source.digest == ip.from_arrays({"image": images[order], "label": labels[order]}).digest
    assert source.info.class_names[9] == "class9"


def test_cifar100_has_both_labels(tmp_path):
    write_files(tmp_path / "cifar-100-binary", cifar100_files())
    source, order = ip.load("cifar100", "test", data_dir=tmp_path), np.array(tfds_order("test", 10))
    assert (source.column("coarse_label") == order).all() and (source.column("label") == 2 * order).all()
    assert source.info.num_classes == 100 and len(source.info.label_names["coarse_label"]) == 20


def test_a_pickle_that_names_another_callable_is_not_run(tmp_path):
    class Call:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    write_files(tmp_path, cifar10_files("python") | {"test_batch": pickle.dumps(Call())})
    with pytest.raises(ip.DataError, match=r"test_batch.*refused"):
        ip.load("cifar10", "test", data_dir=tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"\0" * 3000, "whole records"), (b"", "whole records"), (b"\x0b" * 3073, "label 11")],
)
def test_damaged_cifar(tmp_path, data, message):
    write_files(tmp_path, cifar10_files("binary") | {"test_batch.bin": data})
    with pytest.raises(ip.DataError, match=message):
        ip.load("cifar10", "test", data_dir=tmp_path)


def test_a_cut_off_archive_is_refused(tmp_path):
    archive = tmp_path / "cifar-10-binary.tar.gz"
    write_tar(archive, cifar10_files("binary"))
    archive.write_bytes(archive.read_bytes()[:-5000])
    with pytest.raises(ip.DataError, match="not a whole tar archive"):
        ip.load("cifar10", data_dir=tmp_path)


def test_an_archives_paths_are_never_written(tmp_path):
    write_tar(tmp_path / "data/cifar-10-binary.tar.gz", cifar10_files("binary"), prefix="../")
    assert len(ip.load("cifar10", data_dir=tmp_path / "data")) == 100
    assert not list(tmp_path.rglob("data_batch*"))


@pytest.mark.parametrize(
    ("place", "options"),
    [(".", {}), ("mnist", {"packed": False, "joint": "."}), ("MNIST/raw", {"packed": False})],
)
def test_every_form_of_idx_gives_the_same_source(tmp_path, place, options):
    images = write_idx(tmp_path / place, **options)
    source = ip.load("mnist", data_dir=tmp_path)
    np.testing.assert_array_equal(source.column("image"), images[tfds_order("train", 100), ..., None])


@pytest.mark.parametrize(
    ("digits", "clothes"), [("MNIST/raw", "FashionMNIST/raw"), (".", "data"), ("data", ".")]
)
def test_mnist_and_fashion_mnist_are_told_apart(tmp_path, digits, clothes):
    write_idx(tmp_path / clothes, count=50, blank=0.5)
    write_idx(tmp_path / "KMNIST/raw", count=70)
    with pytest.raises(ip.DataError, match="mnist is not in"):
        ip.load("mnist", data_dir=tmp_path)
    write_idx(tmp_path / digits, count=60)
    assert [len(ip.load(name, data_dir=tmp_path)) for name in ("mnist", "fashion_mnist")] == [60, 50]


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"<html>Not found</html>",
        struct.pack(">4I", 0x803, *[2**32 - 1] * 3),
        gzip.compress(b"x" * 99, mtime=0)[:-9],
    ],
)
def test_damaged_idx(tmp_path, data):
    write_idx(tmp_path / "mnist")
    (tmp_path / "mnist/train-images-idx3-ubyte.gz").write_bytes(data)
    with pytest.raises(ip.DataError, match=r"train-images.*not a whole IDX file"):
        ip.load("mnist", data_dir=tmp_path)


def test_joined_splits(tmp_path):
    write_idx(tmp_path)
    train, test = (ip.load("mnist", split, data_dir=tmp_path).column("image") for split in ("train", "test"))
    joined = ip.load("mnist", "train[-10%:] + test", data_dir=tmp_path)
    np.testing.assert_array_equal(joined[[12, 0, 9, 10]]["image"], [test[2], train[90], train[99], test[0]])
    assert len(ip.load("mnist", "all", data_dir=tmp_path)) == 121


@pytest.mark.parametrize(
    ("name", "split", "near"), [("cifar-10", "train", "cifar10"), ("mnist", "trian", "train")]
)
def test_a_mistyped_name_gets_the_near_match(name, split, near):
    with pytest.raises(ValueError, match=f"Did you mean '{near}'"):
        ip.load(name, split)


def test_the_classification_recipe(tmp_path):
    write_idx(tmp_path)
    data = ip.recipes.classification("mnist", batch_size=16, data_dir=tmp_path)
    counts = {
        split: sum(int(batch["mask"].sum()) for batch in data.eval(split)) for split in data.eval_splits
    }
    assert counts == {"validation": 10, "test": 21} and len(data.train.source) == 90
    assert (
        repr(data.train.transform) == "chain(random_crop((28, 28), pad=3), normalize())"
    )  # digits are not mirrored
    assert data.train[0]["image"].min() == -1 and data.info.num_classes == 10


def test_real_mnist_is_in_tfds_order(real_data):
    source = ip.load("mnist", data_dir=real_data)
    assert len(source) == 60_000 and source[:5]["label"].tolist() == [4, 1, 0, 7, 8]


def test_real_cifar10_has_the_known_channel_means(real_data):
    source = ip.load("cifar10", data_dir=real_data)
    means = source.column("image").reshape(-1, 3).sum(axis=0, dtype=np.int64) / (50_000 * 1024 * 255)
    np.testing.assert_allclose(means, [0.4914, 0.4822, 0.4465], atol=1e-4)
