"""Batches in the forms that other code takes: NumPy, and the layout of `pmap`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from input_pipeline.base.errors import whole_number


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
