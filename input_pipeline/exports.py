"""Batches in the forms that other code takes: NumPy, tf.data, and the layout of `pmap`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from input_pipeline.errors import whole_number
from input_pipeline.quiet_tensorflow import import_tensorflow


def to_numpy(batch: Any) -> Any:
    """This process's rows of each array, in order, as writable copies."""
    return jax.tree.map(_own_rows, batch)


def _own_rows(array: Any) -> np.ndarray:
    if getattr(array, "is_fully_addressable", True):
        return np.array(array)
    shards = {shard.index[0].start or 0: shard.data for shard in array.addressable_shards}
    return np.concatenate([shards[start] for start in sorted(shards)])


def numpy_batches(batches: Any) -> Iterator[Any]:
    with contextlib.closing(batches):
        yield from map(to_numpy, batches)


def for_pmap(batch: Any, num_devices: int | None = None) -> Any:
    """This process's rows as NumPy arrays of shape (num_devices, rows on each, ...).

    Args:
        batch: Any tree of arrays or tensors whose first axis is the batch.
        num_devices: By default, all of this process's.
    """
    count = (
        jax.local_device_count() if num_devices is None else whole_number("num_devices", num_devices, least=1)
    )

    def split(rows: np.ndarray) -> np.ndarray:
        if not rows.ndim or len(rows) % count:
            raise ValueError(
                f"An array of shape {rows.shape} cannot be split over {count} devices. "
                f"Use a batch size that is a multiple of {count}."
            )
        return rows.reshape(count, -1, *rows.shape[1:])

    return jax.tree.map(split, to_numpy(batch))


def tf_dataset(make: Callable[[int], Any], start: int, stop: int | None) -> Any:
    """`make(step)`, a tree of NumPy arrays, for each step.

    It maps over a range, not a generator, so it knows its length and leaves no thread behind.
    """
    tf = import_tensorflow(always_hide_gpus=False)
    start, stop = whole_number("start", start), None if stop is None else whole_number("stop", stop)
    like, structure = jax.tree.flatten(make(0))

    def element(step: Any) -> Any:
        types = [tf.as_dtype(array.dtype) for array in like]
        tensors = tf.numpy_function(
            lambda step: jax.tree.leaves(make(int(step))), [step], types, stateful=False
        )
        return structure.unflatten(
            tf.ensure_shape(tensor, array.shape) for tensor, array in zip(tensors, like, strict=True)
        )

    steps = tf.data.Dataset.counter(start) if stop is None else tf.data.Dataset.range(start, stop)
    return steps.map(element).prefetch(2)
