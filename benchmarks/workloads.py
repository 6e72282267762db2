"""The workloads of `benchmarks.throughput`, and the loaders that contend on each."""

from pathlib import Path
from typing import NamedTuple

import input_pipeline as ip

OURS = "input_pipeline"
# A contender's function, in benchmarks.contenders, and the package that it needs.
CONTENDERS = {
    OURS: ("ours.recipe", "jax"),
    "ours, ten times the data": ("ours.tenfold", "jax"),
    "ours, one thread": ("ours.one_thread", "jax"),
    "ours, crop and flip only": ("ours.plain", "jax"),
    "ours, raw=True": ("ours.raw", "jax"),
    "limit": ("limits.batches", "jax"),
    "tf.data": ("tf_usual.batches", "tensorflow"),
    "tf.data by hand": ("tf_by_hand.batches", "tensorflow"),
    "Grain by element": ("grain_loader.by_element", "grain"),
    "Grain by batch": ("grain_loader.by_batch", "grain"),
    "PyTorch": ("torch_loader.batches", "torch"),
    "FFCV": ("ffcv_loader.batches", "ffcv"),
    "SPDL": ("spdl_loader.batches", "spdl"),
    "timm": ("vision_loader.batches", "timm"),
    "torchvision": ("vision_loader.batches", "torchvision"),
    "datasets": ("their_formats.from_datasets", "torch"),
    "webdataset": ("their_formats.from_webdataset", "torch"),
}
_PLAIN_PEERS = ("tf.data", "tf.data by hand", "Grain by element", "Grain by batch", "PyTorch", "FFCV", "SPDL")
_AUGMENTING_PEERS = ("tf.data", "Grain by batch", "PyTorch", "SPDL")  # FFCV has none of these steps
_ANTIALIASING_PEERS = ("tf.data", "Grain by batch", "PyTorch", "SPDL", "torchvision")  # FFCV cannot choose
PEERS = (*_PLAIN_PEERS, "timm", "torchvision")


class Workload(NamedTuple):
    title: str
    dataset: str | None  # None for the folder of photos, or of images and masks
    batch_size: int
    others: tuple[str, ...] = (*_PLAIN_PEERS, "limit")
    store_size: int | None = None
    antialias: bool = False


# The chart has these in this order.
WORKLOADS = {
    "antialiased": Workload(
        "JPEGs: random resized crop", None, 64, (*_ANTIALIASING_PEERS, "ours, raw=True"), antialias=True
    ),
    "photos": Workload(
        "JPEGs: crop without antialiasing", None, 64, (*_PLAIN_PEERS, "limit", "ours, one thread")
    ),
    "photos_256": Workload(
        "JPEGs stored at 256 px: crop", None, 64, (*_PLAIN_PEERS, "limit", "ours, raw=True"), store_size=256
    ),
    "rand_augment": Workload(
        "JPEGs: crop and RandAugment",
        None,
        64,
        (*_AUGMENTING_PEERS, "timm", "ours, crop and flip only", "ours, raw=True"),
    ),
    "views": Workload(
        "JPEGs: SimCLR's two views", None, 64, (*_AUGMENTING_PEERS, "torchvision", "ours, raw=True")
    ),
    "label_map": Workload("JPEGs with masks: scale, crop", None, 64, (*_AUGMENTING_PEERS, "torchvision")),
    "augment": Workload(
        "CIFAR-10: pad, crop, flip",
        "cifar10",
        256,
        (*_PLAIN_PEERS, "limit", "ours, ten times the data", "ours, raw=True"),
    ),
    "bit": Workload("CIFAR-10: enlarge, crop, mixup", "cifar10", 128, _PLAIN_PEERS),
    "lra": Workload("CIFAR-10: gray pixel sequences", "cifar10", 256),
    "mnist": Workload("MNIST: normalize", "mnist", 32),
}
# The same work as "photos", from these forms of them.
FROM_FORMS = {
    "Parquet": Workload("Random resized crop, original JPEGs in Parquet", None, 64, ("datasets",)),
    "WebDataset": Workload("Random resized crop, original JPEGs in tar shards", None, 64, ("webdataset",)),
}


class Job(NamedTuple):
    """Tells a contender's process which workload to run, and where the data is."""

    name: str
    data_dir: str | None
    tfds_dir: str | None
    photos: str | None
    scratch: Path  # for a contender's own prepared files

    @property
    def workload(self) -> Workload:
        return (WORKLOADS | FROM_FORMS)[self.name]

    @property
    def batch_size(self) -> int:
        return self.workload.batch_size

    @property
    def is_photos(self) -> bool:
        return self.workload.dataset is None

    def source(self) -> ip.Source:
        name = self.workload.dataset or str(self.photos)
        return ip.load(name, data_dir=self.data_dir, store_size=self.workload.store_size)
