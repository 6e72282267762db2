"""Real TFDS folders, written by TFDS itself from small inputs."""

import contextlib
import gzip
import io
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow_datasets as tfds

from tests.helpers import cifar10_files, cifar100_files, random_images, write_files, write_idx
from tests.photos import encoded, scene

tfds.core.utils.gcs_utils._is_gcs_disabled = True
IN_ORDER = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)


def _prepare(builder, shards=None):
    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=shards)
    with contextlib.redirect_stdout(io.StringIO()):
        builder.download_and_prepare(download_config=config)
    return Path(builder.data_path)


def write_custom(data_dir, name, features, splits, *, version="1.0.0", config=None, shards=None, **options):
    """`splits` maps each name to (key, example) pairs. The builder class is not kept."""
    supervised_keys = options.pop("supervised_keys", None)
    members = {
        "name": name,
        "VERSION": tfds.core.Version(version),
        "BUILDER_CONFIGS": [tfds.core.BuilderConfig(name=config)] if config else [],
        "_info": lambda self: tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), supervised_keys=supervised_keys
        ),
        "_split_generators": lambda self, _: {split: iter(examples) for split, examples in splits.items()},
        "_generate_examples": lambda self: None,
        "__module__": __name__,
    }
    with tfds.core.registered.skip_registration():
        builder_class = type(name.title(), (tfds.core.GeneratorBasedBuilder,), members)
    return _prepare(builder_class(data_dir=data_dir, **options), shards)


def write_pets(data_dir, name="pets", count=30, **options):
    """Many shards of JPEGs of mixed sizes, with fields of every kind."""
    features = {
        "image": tfds.features.Image(),
        "label": tfds.features.ClassLabel(names=["cat", "dog", "eel"]),
        "file_name": tfds.features.Text(),
        "id": np.int64,
        "traits": {"weight": np.float32},
        "spots": tfds.features.Sequence(np.int32),
    }

    def example(n):
        image = io.BytesIO(encoded(scene(40 + 3 * n, 150 - 2 * n, n)))
        fields = {"file_name": f"pét{n}.jpg", "id": n, "traits": {"weight": n / 2}, "spots": [1] * (n % 3)}
        return n, {"image": image, "label": n % 3, **fields}

    splits = {"train": list(map(example, range(count))), "test": list(map(example, range(count, count + 9)))}
    return write_custom(data_dir, name, features, splits, shards=7, **options)


def write_pathfinder(data_dir, count=40):
    """As the Long Range Arena's builder does, with one empty file."""
    images = random_images(count, (32, 32))
    examples = [
        (n, {"image": io.BytesIO(encoded(image, "PNG") if n != 5 else b""), "label": n % 2})
        for n, image in enumerate(images)
    ]
    features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(num_classes=2)}
    return write_custom(data_dir, "pathfinder32", features, {"easy": examples})


def write_known(files_dir, data_dir):
    """Small MNIST and CIFAR as the publishers' files, and as TFDS's own builders prepare those."""
    write_idx(files_dir / "mnist")
    write_files(files_dir / "cifar-10-batches-bin", cifar10_files("binary"))
    write_files(files_dir / "cifar-100-binary", cifar100_files())
    with tempfile.TemporaryDirectory() as unpacked:
        for file in (files_dir / "mnist").iterdir():
            Path(unpacked, file.stem).write_bytes(gzip.decompress(file.read_bytes()))

        def downloaded(_, urls):
            is_mnist = isinstance(urls, dict)
            return {k: Path(unpacked, Path(url).stem) for k, url in urls.items()} if is_mnist else files_dir

        with (
            mock.patch.object(tfds.download.DownloadManager, "download_and_extract", downloaded),
            mock.patch.multiple(
                "tensorflow_datasets.image_classification.mnist", _TRAIN_EXAMPLES=100, _TEST_EXAMPLES=21
            ),
        ):
            for name in ("mnist", "cifar10", "cifar100"):
                _prepare(tfds.builder_cls(name)(data_dir=data_dir))


def plain(data_dir, name, split, **options):
    """What TFDS itself reads."""
    (folder,) = (file.parent for file in (data_dir / name).rglob("dataset_info.json"))
    return tfds.builder_from_directory(folder).as_dataset(split, read_config=IN_ORDER, **options)
