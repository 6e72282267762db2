"""Coordinates the processes of a run: their messages, their device mesh, and stopping on a signal.

Every process must make the same calls in the same order.

A run has one mesh, for its loaders and its model. Batches are sharded along it, and with `fsdp` weights too.
"""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NoReturn, Self

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from input_pipeline import DataError
from input_pipeline.support import coordinator, exchange
from train.errors import RunError

_FAILURE_TIMEOUT_MS = 15_000
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

DATA_LOST = 255  # The stop flag for data that cannot be read. No signal has this number.
CTRL_C_EXIT_CODE = 128 + signal.SIGINT.value


def is_first() -> bool:
    """Returns whether this is process 0, the only one that writes logs, pictures and results."""
    return jax.process_index() == 0


def gather(value: Any = None) -> list[Any]:
    """Waits for all processes, and returns the `value` of each. The value must be serializable as JSON."""
    return exchange(value)


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Makes all processes leave the block at once. If one of them raises, the others raise RunError."""
    try:
        yield
    except Exception as error:
        gather(str(error) or repr(error))
        raise
    for index, message in enumerate(gather()):
        if message:
            raise RunError(f"Process {index} stopped: {message}")


def from_first(compute: Callable[[], Any]) -> Any:
    """Calls `compute` on process 0, and returns its result on every process."""
    with together():
        value = compute() if is_first() else None
    return gather(value)[0]


def agree(fingerprint: Mapping[str, Any]) -> None:
    """Raises RunError on every process unless all have the same `fingerprint`."""
    first, *others = gather(fingerprint)
    for index, other in enumerate(others, 1):
        differences = [
            f"{name} is {first.get(name)!r} on process 0 and {other.get(name)!r} on process {index}"
            for name in {**first, **other}
            if first.get(name) != other.get(name)
        ]
        if differences:
            raise RunError(
                f"The processes disagree: {'; '.join(differences)}. Give each the same command and data."
            )


def all_have_failed() -> bool:
    """Reports that this process has failed, and returns whether all others do so within a few seconds."""
    if jax.distributed.is_initialized():
        try:
            coordinator().wait_at_barrier("train/failed", _FAILURE_TIMEOUT_MS)
        except (RuntimeError, DataError):
            return False
    return True


def replicated() -> NamedSharding:
    """Returns the sharding that puts a whole array on every device of the run's mesh."""
    return NamedSharding(Mesh(jax.devices(), ("batch",)), PartitionSpec())


def by_rows() -> NamedSharding:
    """Returns the sharding of a batch, whose first axis is split among the devices."""
    return replicated().update(spec=PartitionSpec("batch"))


def fsdp_sharding(array: Any) -> NamedSharding:
    """Returns a sharding along the longest axis that the device count divides, or else a replicated one."""
    sharding = replicated()
    lengths = [length if length % sharding.mesh.size == 0 else 0 for length in array.shape]
    if not any(lengths):
        return sharding
    earlier_axes = [None] * lengths.index(max(lengths))
    return sharding.update(spec=PartitionSpec(*earlier_axes, "batch"))


def split(rows: Any) -> Any:
    """Shards arrays by rows under `jit`, so that each device works on its share."""
    return jax.lax.with_sharding_constraint(rows, by_rows())


def whole(tree: Any) -> Any:
    """Replicates arrays under `jit`, so that every device has all of a result."""
    return jax.lax.with_sharding_constraint(tree, replicated())


def to_host(tree: Any) -> Any:
    """Returns a tree's arrays as whole NumPy arrays. Every process must call it, as each may hold shards."""

    def fetch(array: Any) -> Any:
        if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
            return multihost_utils.process_allgather(array, tiled=True)
        return jax.device_get(array)

    return jax.tree.map(fetch, tree)


class Stopped(Exception):
    """The run was asked to stop, and has saved a checkpoint."""

    def __init__(self, signal_number: int, step: int) -> None:
        name = signal.Signals(signal_number).name
        super().__init__(f"Stopped by {name}, with a checkpoint at step {step}.")
        self.exit_code = 128 + signal_number


class _Interrupted(BaseException):
    """A signal has ended a call that `StopRequests.unless_signalled` made."""


class StopRequests:
    """Lets every process stop at the same step when any of them gets SIGTERM or Ctrl-C.

    Inside `with`, a signal is recorded instead of ending the process. A second Ctrl-C does end it.

    Attributes:
        received: The number of the signal that this process has received, or 0.
        on_second_ctrl_c: A command sets this on the class, to exit without waiting for a save that has
            begun. If it is None, KeyboardInterrupt is raised.
    """

    on_second_ctrl_c: ClassVar[Callable[[], NoReturn] | None] = None

    def __init__(self) -> None:
        self.received = 0
        self._may_interrupt = False
        self._old_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._old_handlers = {number: signal.signal(number, self._record) for number in _STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._old_handlers.items():
            signal.signal(number, handler)

    def _record(self, number: int, _: object) -> None:
        if number == self.received == signal.SIGINT:
            if StopRequests.on_second_ctrl_c:
                StopRequests.on_second_ctrl_c()
            raise KeyboardInterrupt
        self.received = number
        if self._may_interrupt:
            self._may_interrupt = False
            raise _Interrupted

    def unless_signalled(self, call: Callable[[], object]) -> None:
        """Makes a blocking call that a signal can interrupt. It is skipped if one has already arrived."""
        with contextlib.suppress(_Interrupted):
            self._may_interrupt = True
            try:
                if not self.received:
                    call()
            finally:
                self._may_interrupt = False

    def stop_flags(self, *, has_lost_data: bool = False) -> jax.Array:
        """Returns a global array in which this process's devices hold the number of its signal, or 0.

        The train step takes the maximum, so that every process learns of a signal at the same step. With
        `has_lost_data`, they hold `DATA_LOST`.
        """
        return _one_per_device(DATA_LOST if has_lost_data else self.received, by_rows())


@functools.cache
def _one_per_device(value: int, sharding: NamedSharding) -> jax.Array:
    shard = np.array([value], np.int32)
    return jax.make_array_from_callback((sharding.mesh.size,), sharding, lambda _: shard)
