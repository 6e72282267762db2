"""Replaces a module that loads CIFAR-10 and CIFAR-100 as whole arrays. It needs no TensorFlow.

Change `import input_pipeline` to `from input_pipeline.compat import cifar as input_pipeline`.

It differs from the original in these ways:

- `data_dir=None` works for both data sets. The original crashes for CIFAR-100.
- The cache is a store, which is written completely or not at all. A crash in the original leaves its pickle
  half-written.
"""

import numpy as np

from input_pipeline.formats.load import load
from input_pipeline.io.files import StrPath
from input_pipeline.schema import Rows

__all__ = ["load_cifar10", "load_cifar100"]


def load_cifar10(data_dir: StrPath | None = None) -> tuple[Rows, Rows]:
    """Reads all of CIFAR-10 into memory, in TFDS's order.

    Args:
        data_dir: Where to look for the data set, as in `ip.load`.

    Returns:
        The train and test splits. Each is a dict with the uint8 `"images_u8"`, of shape `(N, 32, 32, 3)`, and
        the int64 `"labels"`.
    """
    return _arrays("cifar10", "train", data_dir), _arrays("cifar10", "test", data_dir)


def load_cifar100(data_dir: StrPath | None = None) -> tuple[Rows, Rows]:
    """Reads all of CIFAR-100 into memory, with its 100 fine labels.

    Args:
        data_dir: Where to look for the data set, as in `ip.load`.

    Returns:
        The train and test splits, in the form that `load_cifar10` gives.
    """
    return _arrays("cifar100", "train", data_dir), _arrays("cifar100", "test", data_dir)


def _arrays(name: str, split: str, data_dir: StrPath | None) -> Rows:
    rows = load(name, split, data_dir=data_dir)[:]
    return {"images_u8": rows["image"], "labels": rows["label"].astype(np.int64)}
