"""Stopping every process at the same step when any gets SIGTERM or Ctrl-C."""

import contextlib
import functools
import importlib
import itertools
import json
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from train.errors import RunError

# What the processes of a run tell one another. Every process must make the same calls in order.
#
# It goes through the coordinator, not the devices, whose collectives time out during a slow download.


_PATIENCE_MS = 48 * 3600 * 1000  # a process that dies is noticed by its heartbeat, long before
_GRACE_MS = 15_000
_ROUNDS = itertools.count()


def is_first() -> bool:
    """Only the first process writes logs, pictures and results."""
    return jax.process_index() == 0


def gather(value: Any = None) -> list[Any]:
    """Every process's `value`, which must suit JSON. It waits for them all."""
    if not jax.distributed.is_initialized():
        return [value]
    client, key = _coordinator(), f"train/{next(_ROUNDS)}"
    client.key_value_set(f"{key}/{jax.process_index()}", json.dumps(value))
    client.wait_at_barrier(key, _PATIENCE_MS)
    values = dict(client.key_value_dir_get(f"{key}/"))
    return [json.loads(values[f"{key}/{index}"]) for index in range(jax.process_count())]


def _coordinator() -> Any:
    """JAX has no public key-value store. Orbax uses this one too."""
    try:
        client: Any = importlib.import_module("jax._src.distributed").global_state.client
        for method in ("key_value_set", "key_value_dir_get", "wait_at_barrier"):
            getattr(client, method)
    except (ImportError, AttributeError) as error:
        raise RunError(
            f"JAX {jax.__version__} has moved the coordinator that several processes need ({error}). "
            "Upgrade flax-input-pipeline, or run: pip install 'jax<=0.12.1'"
        ) from error
    return client


@contextlib.contextmanager
def together() -> Iterator[None]:
    """All leave the block at once. An error in one process is an error in every one."""
    try:
        yield
    except Exception as error:
        gather(str(error) or repr(error))
        raise
    for index, fault in enumerate(gather()):
        if fault:
            raise RunError(f"Process {index} stopped: {fault}")


def all_have_failed() -> bool:
    """For a process that has failed: whether the others say the same within a few seconds."""
    if jax.distributed.is_initialized():
        try:
            _coordinator().wait_at_barrier("train/failed", _GRACE_MS)
        except (RuntimeError, RunError):
            return False
    return True


def from_first(compute: Callable[[], Any]) -> Any:
    with together():
        value = compute() if is_first() else None
    return gather(value)[0]


def agree(fingerprint: Mapping[str, Any]) -> None:
    """Stops every process unless all have the same `fingerprint`."""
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


# The one mesh of a run, for its loaders and its model: rows are split, and with `fsdp` weights too.


def replicated() -> NamedSharding:
    return NamedSharding(Mesh(jax.devices(), ("batch",)), PartitionSpec())


def by_rows() -> NamedSharding:
    return replicated().update(spec=PartitionSpec("batch"))


def sharded(array: Any) -> NamedSharding:
    """Cuts the longest axis that the devices divide. An array that has none stays whole on each."""
    whole = replicated()
    lengths = [length if length % whole.mesh.size == 0 else 0 for length in array.shape]
    if not any(lengths):
        return whole
    return whole.update(spec=PartitionSpec(*[None] * lengths.index(max(lengths)), "batch"))


def split(rows: Any) -> Any:
    """Under `jit`: has each device work on its share of the rows."""
    return jax.lax.with_sharding_constraint(rows, by_rows())


def whole(tree: Any) -> Any:
    """Under `jit`: gives every device all of a result."""
    return jax.lax.with_sharding_constraint(tree, replicated())


def to_host(tree: Any) -> Any:
    """Whole NumPy arrays. Every process must call it, as rows may have to come from the others."""

    def fetch(array: Any) -> Any:
        if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
            return multihost_utils.process_allgather(array, tiled=True)
        return jax.device_get(array)

    return jax.tree.map(fetch, tree)


# Stopping every process at the same step when any gets SIGTERM or Ctrl-C.


_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stopped(Exception):
    """The run was asked to stop, and has saved its step."""

    def __init__(self, signal_number: int, step: int) -> None:
        super().__init__(
            f"Stopped by {signal.Signals(signal_number).name}, with a checkpoint at step {step}."
        )
        self.exit_code = 128 + signal_number


class StopRequests:
    """Inside `with`, a signal is noted instead of ending the process. A second Ctrl-C does end it."""

    def __init__(self) -> None:
        self._received = 0
        self._handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note) for number in _SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        if number == self._received == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = number

    def ballots(self) -> jax.Array:
        """A global array in which this process's devices hold the signal's number, or 0.

        The train step takes the largest, so that every process learns of it at the same step.
        """
        return _ballots(self._received, by_rows())


@functools.cache
def _ballots(vote: int, by_rows: NamedSharding) -> jax.Array:
    return jax.make_array_from_callback((by_rows.mesh.size,), by_rows, lambda _: np.array([vote], np.int32))
