"""CIFAR as whole arrays."""

import numpy as np

from input_pipeline.formats.load import load
from input_pipeline.io.files import StrPath
from input_pipeline.schema import Rows

__all__ = ["load_cifar10", "load_cifar100"]


def load_cifar10(data_dir: StrPath | None = None) -> tuple[Rows, Rows]:
    """(train, test): each has "images_u8", (N, 32, 32, 3), and int64 "labels", in TFDS's order."""
    return _arrays("cifar10", "train", data_dir), _arrays("cifar10", "test", data_dir)


def load_cifar100(data_dir: StrPath | None = None) -> tuple[Rows, Rows]:
    """As `load_cifar10`, with the fine labels."""
    return _arrays("cifar100", "train", data_dir), _arrays("cifar100", "test", data_dir)


def _arrays(name: str, split: str, data_dir: StrPath | None) -> Rows:
    rows = load(name, split, data_dir=data_dir)[:]
    return {"images_u8": rows["image"], "labels": rows["label"].astype(np.int64)}
