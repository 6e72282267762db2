"""CIFAR as whole arrays."""

import numpy as np

from input_pipeline.formats.load import load
from input_pipeline.io.files import StrPath
from input_pipeline.schema import Rows

__all__ = ["load_cifar10", "load_cifar100"]


def load_cifar10(data_dir: StrPath | None = None) -> tuple[Rows, Rows]:
    """Reads all of CIFAR-10 into memory, in TFDS's order.

    Args:
        data_dir: As for `load`.

    Returns:
        The train and test splits. Each is a dict of "images_u8", of shape (N, 32, 32, 3), and int64 "labels".
    """
    return _arrays("cifar10", "train", data_dir), _arrays("cifar10", "test", data_dir)


def load_cifar100(data_dir: StrPath | None = None) -> tuple[Rows, Rows]:
    """Reads all of CIFAR-100 with its fine labels, in the form that `load_cifar10` gives."""
    return _arrays("cifar100", "train", data_dir), _arrays("cifar100", "test", data_dir)


def _arrays(name: str, split: str, data_dir: StrPath | None) -> Rows:
    rows = load(name, split, data_dir=data_dir)[:]
    return {"images_u8": rows["image"], "labels": rows["label"].astype(np.int64)}
