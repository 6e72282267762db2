"""Converts batches for other code: to NumPy, to the layout of `pmap`, and to a `tf.data.Dataset`."""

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

_QUIET_SECONDS = 0.1


def to_numpy(batch: Any) -> Any:
    """Returns this process's rows of each array, in order, as writable copies."""
    return jax.tree.map(_own_rows, batch)


def _own_rows(array: Any) -> np.ndarray:
    if getattr(array, "is_fully_addressable", True):
        return np.array(array)
    shards = {shard.index[0].start or 0: shard.data for shard in array.addressable_shards}
    return np.concatenate([shards[start] for start in sorted(shards)])


def numpy_batches(batches: Any) -> Iterator[Any]:
    """Yields each batch as NumPy arrays, and closes the iterator at the end."""
    with contextlib.closing(batches):
        yield from map(to_numpy, batches)


def for_pmap(batch: Any, num_devices: int | None = None) -> Any:
    """Reshapes this process's rows of a batch for `jax.pmap`.

    Args:
        batch: A pytree of arrays or tensors whose first axis is the batch axis.
        num_devices: The number of devices to split the rows over. The default is `jax.local_device_count()`.

    Returns:
        The same pytree, with NumPy arrays of shape `(num_devices, rows_per_device, ...)`.

    Raises:
        ValueError: If the rows do not divide evenly among the devices.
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


def tf_dataset(
    make: Callable[[int], Any],
    start: int,
    stop: int | None,
    *,
    steps_at_once: int | None = None,
    prefetch: int = 2,
) -> Any:
    """Returns a data set of `make(step)`, which is a tree of NumPy arrays, for each step.

    It maps over a range, not a generator, so it knows its length and leaves no thread behind.

    Args:
        make: Makes one step's element.
        start: The first step.
        stop: The step at which to stop, or None for an endless data set.
        steps_at_once: How many threads may call `make` at once. The elements stay in order.
        prefetch: How many finished elements to hold.
    """
    tf, gate = import_tensorflow(always_hide_gpus=False), _gate()
    start, stop = whole_number("start", start), None if stop is None else whole_number("stop", stop)
    examples, structure = jax.tree.flatten(make(0))

    def element(step: Any) -> Any:
        dtypes = [example.dtype for example in examples]
        tensors = gate.call(lambda step: jax.tree.leaves(make(int(step))), step, dtypes)
        shaped = [
            tf.ensure_shape(tensor, example.shape) for tensor, example in zip(tensors, examples, strict=True)
        ]
        return jax.tree.unflatten(structure, shaped)

    steps = tf.data.Dataset.counter(start) if stop is None else tf.data.Dataset.range(start, stop)
    return steps.map(tf.autograph.experimental.do_not_convert(element), steps_at_once).prefetch(prefetch)


class _Gate:
    """Keeps tf.data's threads out of Python once it starts to exit, when they would abort or hang it."""

    def __init__(self) -> None:
        self._tf, self._inside = import_tensorflow(always_hide_gpus=False), set[object]()
        with self._tf.init_scope(), self._tf.device("CPU"):
            self._open = self._tf.Variable(True, trainable=False)
        atexit.register(self._close)

    def call(self, function: Callable[[Any], Any], argument: Any, dtypes: list[Any]) -> Any:
        def counted(value: Any) -> Any:
            token = object()
            self._inside.add(token)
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
        while busy:  # A call may be past the gate and not yet inside, or on its way out.
            busy = bool(self._inside)
            time.sleep(_QUIET_SECONDS)
            busy |= bool(self._inside)


_gate = functools.cache(_Gate)
