"""Replaces the autoencoding VAE's iterators over MNIST and ColorMNIST. It needs no TensorFlow.

Change `import input_pipeline` to `from input_pipeline.compat import avae as input_pipeline`.

It differs from the original in these ways:

- In `color + 1`, bit 1 is green and bit 2 is blue. The original swaps them.
- `LabelledData.color` holds the colour, from 0 to 6. The original computes it and then discards it.
- The iterators take `shuffle=True`, and then drop no examples. The original cannot shuffle.
"""

import dataclasses
import enum
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import input_pipeline as ip
from input_pipeline.compat._streams import on_host
from input_pipeline.io.files import StrPath
from input_pipeline.schema import whole_number
from input_pipeline.transforms.base import Batch

__all__ = ["ColorMnistDataIterator", "Dataset", "LabelledData", "MnistDataIterator"]


class Dataset(enum.Enum):
    """The data sets that the autoencoding VAE trains on. The only member is `color_mnist`."""

    color_mnist = enum.auto()


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class LabelledData:
    """A batch of digits. It is a pytree.

    Attributes:
        data: The images.
        label: The digit that each image shows.
        color: The colour of each image, from 0 to 6, or None for gray images. In `color + 1`, bit 0 turns red
            on, bit 1 green and bit 2 blue.
    """

    data: Any
    label: Any
    color: Any = None


class MnistDataIterator(Iterator[LabelledData]):
    """An endless iterator over MNIST.

    Each batch is a `LabelledData` of NumPy arrays: float32 images from 0 to 1, and int64 labels.

    Args:
        subset: A split string, such as `"train"`.
        batch_size: The number of examples in a batch.
        shuffle: Whether each epoch has a new order. Without shuffling, each epoch drops the last examples if
            they do not fill a batch.
        seed: The seed of the order.
        data_dir: Where to look for the data set, as in `ip.load`.
    """

    _transform: ip.Transform = ip.normalize(mean=0, std=1)

    def __init__(
        self,
        subset: str,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        data_dir: StrPath | None = None,
    ) -> None:
        source = ip.load("mnist", subset, data_dir=data_dir)
        if not shuffle:
            batch_size = whole_number("batch_size", batch_size, least=1, below=len(source) + 1)
            source = source.select(slice(len(source) - len(source) % batch_size))
        loader = ip.Loader(
            source, batch_size, seed=seed, transform=self._transform, sharding=on_host(), shuffle=shuffle
        )
        self._batches = iter(loader)

    def __next__(self) -> LabelledData:
        return self._labelled(next(self._batches))

    def _labelled(self, batch: Batch) -> LabelledData:
        return LabelledData(np.array(batch["image"]), np.array(batch["label"], np.int64))


class ColorMnistDataIterator(MnistDataIterator):
    """A `MnistDataIterator` that paints each digit in one of seven colours, drawn again in each epoch.

    In its batches, `data` is a `jax.Array`, and `color` is an int64 NumPy array.

    Args:
        subset: A split string, such as `"train"`.
        batch_size: The number of examples in a batch.
        shuffle: Whether each epoch has a new order, as in `MnistDataIterator`.
        seed: The seed of the order and the colours.
        data_dir: Where to look for the data set, as in `ip.load`.
    """

    _transform = ip.chain(ip.normalize(mean=0, std=1), ip.colorize())

    def _labelled(self, batch: Batch) -> LabelledData:
        # Going through NumPy leaves the array committed to no device, so that it follows the model.
        data = jax.device_put(np.asarray(batch["image"]))
        return LabelledData(data, np.array(batch["label"], np.int64), np.array(batch["color"], np.int64))
