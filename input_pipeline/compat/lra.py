"""The Long Range Arena's image pipelines, as tf.data data sets."""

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
        n_devices: A number that must divide `batch_size`.
        batch_size: Rows in each process's batch.
        normalize: Whether to give float32 pixels divided by 255 instead of tokens.
        data_dir: As for `load`.
        seed: Sets the training order.

    Returns:
        (train, validation, test, num_classes, vocabulary size, a batch's shape). Train is endless, and each
        process has its own rows of it. The others are one pass of full batches, the same on every process.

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
    """Makes the benchmark's data sets for CIFAR-10 in gray. See `get_mnist_datasets`."""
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
    """Makes the benchmark's data sets for Pathfinder. See `get_mnist_datasets`.

    `resolution` is the images' side, and `split` is the level. Without a `data_dir`, it looks in lra_data/
    first.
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
