"""Replaces the Long Range Arena's input module for its image tasks, and returns `tf.data` data sets.

Change `import input_pipeline` to `from input_pipeline.compat import lra as input_pipeline`.

It differs from the original in these ways:

- The processes divide the training examples among themselves. In the original they overlap.
- Each epoch is a full permutation. The original shuffles with a buffer of 10,000 examples.
- `normalize` gives float32. The original gives float64.
- Pathfinder is read from `data_dir`, which may hold TFDS's files or those of the benchmark's release. Without
  a `data_dir`, it is looked for in `lra_data/pathfinder_tfds/` first. The original has one fixed path.
- Validation and test drop the last examples if they do not fill a batch, as in the original, because callers
  do not expect a mask. This module logs how many are dropped.
"""

import logging
from pathlib import Path
from typing import Any

import jax
import numpy as np

from input_pipeline import recipes
from input_pipeline.compat._streams import batch_function, on_host
from input_pipeline.formats.named.pathfinder_generator import check_resolution
from input_pipeline.io.files import StrPath
from input_pipeline.io.packages import import_tensorflow
from input_pipeline.loading.export import tf_dataset
from input_pipeline.loading.loader import Loader
from input_pipeline.schema import Rows, whole_number

__all__ = ["get_cifar10_datasets", "get_mnist_datasets", "get_pathfinder_base_datasets"]

import_tensorflow()

Datasets = tuple[Any, Any, Any, int, int, tuple[int, ...]]

_VOCABULARY_SIZE = 256
_PATHFINDER_DIR = "lra_data/pathfinder_tfds"

_log = logging.getLogger(__name__)


def get_mnist_datasets(
    n_devices: int,
    batch_size: int = 256,
    normalize: bool = False,
    *,
    data_dir: StrPath | None = None,
    seed: int = 0,
) -> Datasets:
    """Makes the benchmark's data sets for MNIST.

    Args:
        n_devices: The number of devices. It must divide `batch_size`, and has no other effect.
        batch_size: The number of examples in each process's batch.
        normalize: Whether to give float32 pixels from 0 to 1 instead of int32 tokens.
        data_dir: Where to look for the data set, as in `ip.load`.
        seed: The seed of the training order.

    Returns:
        The tuple `(train, validation, test, num_classes, vocabulary_size, batch_shape)`. The first three are
        `tf.data` data sets of dicts with `"inputs"` and `"targets"`. `train` is endless, and each process has
        its own part of it. The other two are one pass of full batches, and are the same in every process.

    Raises:
        ValueError: If `n_devices` does not divide `batch_size`.
    """
    return _datasets("mnist", n_devices, batch_size, normalize=normalize, data_dir=data_dir, seed=seed)


def get_cifar10_datasets(
    n_devices: int,
    batch_size: int = 256,
    normalize: bool = False,
    *,
    data_dir: StrPath | None = None,
    seed: int = 0,
) -> Datasets:
    """Makes the benchmark's data sets for CIFAR-10 in gray.

    Args:
        n_devices: The number of devices. It must divide `batch_size`, and has no other effect.
        batch_size: The number of examples in each process's batch.
        normalize: Whether to give float32 pixels from 0 to 1 instead of int32 tokens.
        data_dir: Where to look for the data set, as in `ip.load`.
        seed: The seed of the training order.

    Returns:
        A tuple like that of `get_mnist_datasets`.

    Raises:
        ValueError: If `n_devices` does not divide `batch_size`.
    """
    return _datasets("cifar10", n_devices, batch_size, normalize=normalize, data_dir=data_dir, seed=seed)


def get_pathfinder_base_datasets(
    n_devices: int,
    batch_size: int = 256,
    resolution: int = 32,
    normalize: bool = False,
    split: str = "easy",
    *,
    data_dir: StrPath | None = None,
    seed: int = 0,
) -> Datasets:
    """Makes the benchmark's data sets for Pathfinder.

    Args:
        n_devices: The number of devices. It must divide `batch_size`, and has no other effect.
        batch_size: The number of examples in each process's batch.
        resolution: The side of the images: 32, 64, 128 or 256.
        normalize: Whether to give float32 pixels from 0 to 1 instead of int32 tokens.
        split: The level: `"easy"`, `"intermediate"` or `"hard"`.
        data_dir: Where to look for the data set, as in `ip.load`. By default, `lra_data/pathfinder_tfds/` is
            tried first.
        seed: The seed of the training order.

    Returns:
        A tuple like that of `get_mnist_datasets`.

    Raises:
        ValueError: If `n_devices` does not divide `batch_size`, or the resolution or level is unknown.
    """
    check_resolution(resolution)
    name = f"pathfinder{resolution}"
    if data_dir is None and Path(_PATHFINDER_DIR, name).is_dir():
        data_dir = _PATHFINDER_DIR
    return _datasets(
        name, n_devices, batch_size, normalize=normalize, level=split, data_dir=data_dir, seed=seed
    )


def _datasets(name: str, n_devices: int, batch_size: int, **options: Any) -> Datasets:
    if whole_number("batch_size", batch_size, least=1) % whole_number("n_devices", n_devices, least=1):
        raise ValueError(f"batch_size={batch_size} is not divisible by n_devices={n_devices}. Change one.")
    data = recipes.lra(name, batch_size=batch_size, sharding=on_host(), **options)
    train = batch_function(data.train, _element)
    index, count = jax.process_index(), jax.process_count()

    def one_pass(split: str) -> Any:
        source = data.eval(split).source
        transform = data.eval(split).transform
        steps, dropped = divmod(len(source), batch_size)
        if dropped:
            message = "%s: the last %d of %d %s examples are dropped. ip.recipes.lra counts them all."
            _log.warning(message, name, dropped, len(source), split)
        in_order = Loader(source, batch_size, transform=transform, sharding=on_host(), shuffle=False)
        return tf_dataset(batch_function(in_order, _element), 0, steps)

    return (
        # Consecutive steps make up one global batch, so the processes take turns.
        tf_dataset(lambda step: train(step * count + index), 0, None),
        one_pass("validation"),
        one_pass("test"),
        data.info.num_classes or 0,
        _VOCABULARY_SIZE,
        (batch_size, *data.info.fields["image"].shape[:2], 1),
    )


def _element(batch: Rows) -> Rows:
    return {"inputs": batch["inputs"], "targets": batch["targets"].astype(np.int64)}
