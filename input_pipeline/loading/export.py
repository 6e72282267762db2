"""A function of the step as a `tf.data.Dataset`."""

import atexit
import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from input_pipeline.io.packages import import_tensorflow
from input_pipeline.schema import whole_number

# Batches in the forms that other code takes: NumPy, and the layout of `pmap`.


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


# A function of the step as a `tf.data.Dataset`.


_QUIET_SECONDS = 0.1


def tf_dataset(make: Callable[[int], Any], start: int, stop: int | None) -> Any:
    """`make(step)`, a tree of NumPy arrays, for each step.

    It maps over a range, not a generator, so it knows its length and leaves no thread behind.
    """
    tf, gate = import_tensorflow(always_hide_gpus=False), _gate()
    start, stop = whole_number("start", start), None if stop is None else whole_number("stop", stop)
    like, structure = jax.tree.flatten(make(0))

    def element(step: Any) -> Any:
        tensors = gate.call(
            lambda step: jax.tree.leaves(make(int(step))), step, [array.dtype for array in like]
        )
        return jax.tree.unflatten(
            structure, [tf.ensure_shape(*pair) for pair in zip(tensors, (x.shape for x in like), strict=True)]
        )

    steps = tf.data.Dataset.counter(start) if stop is None else tf.data.Dataset.range(start, stop)
    return steps.map(tf.autograph.experimental.do_not_convert(element)).prefetch(2)


class _Gate:
    """Keeps tf.data's threads out of Python once it starts to exit, when they would abort or hang it."""

    def __init__(self) -> None:
        self._tf, self._inside = import_tensorflow(always_hide_gpus=False), set[object]()
        with self._tf.init_scope(), self._tf.device("CPU"):
            self._open = self._tf.Variable(True, trainable=False)
        atexit.register(self._close)

    def call(self, function: Callable[[Any], Any], argument: Any, dtypes: list[Any]) -> Any:
        def counted(value: Any) -> Any:
            self._inside.add(token := object())
            try:
                return function(value)
            finally:
                self._inside.remove(token)

        with self._tf.control_dependencies(
            [self._tf.raw_ops.Assert(condition=self._open, data=["Python is exiting"])]
        ):
            return self._tf.numpy_function(counted, [argument], list(map(self._tf.as_dtype, dtypes)))

    def _close(self) -> None:
        self._open.assign(False)
        busy = True
        while busy:  # a call may be past the gate and not yet inside, or on its way out
            busy = bool(self._inside)
            time.sleep(_QUIET_SECONDS)
            busy |= bool(self._inside)


_gate = functools.cache(_Gate)
