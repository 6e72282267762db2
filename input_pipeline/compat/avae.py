"""MNIST and ColorMNIST for the autoencoding VAE."""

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
    """The data sets that the autoencoding VAE trains on."""

    color_mnist = enum.auto()


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class LabelledData:
    """A batch of digits.

    Attributes:
        data: The images.
        label: Their digits.
        color: Their colours, from 0 to 6. In `color + 1`, bit 0 turns red on, bit 1 green and bit 2 blue.
    """

    data: Any
    label: Any
    color: Any = None


class MnistDataIterator(Iterator[LabelledData]):
    """An endless iterator over NumPy batches of float32 digits on 0 to 1, with int64 labels.

    Args:
        subset: A split string, such as "train".
        batch_size: Rows in a batch.
        shuffle: Without it, each pass is in order and drops its remainder. With it, nothing is dropped.
        seed: Sets the order and any colours.
        data_dir: As for `load`.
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
    """A `MnistDataIterator` that paints each digit in one of seven colours, drawn afresh each pass.

    Its batches' `data` is a `jax.Array`.
    """

    _transform = ip.chain(ip.normalize(mean=0, std=1), ip.colorize())

    def _labelled(self, batch: Batch) -> LabelledData:
        # Going through NumPy leaves the array committed to no device, so that it follows the model.
        data = jax.device_put(np.asarray(batch["image"]))
        return LabelledData(data, np.array(batch["label"], np.int64), np.array(batch["color"], np.int64))
