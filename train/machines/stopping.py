"""Stopping every process at the same step when any gets SIGTERM or Ctrl-C."""

import functools
import signal
import threading
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import NamedSharding

from train.machines import mesh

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
        return _ballots(self._received, mesh.by_rows())


@functools.cache
def _ballots(vote: int, by_rows: NamedSharding) -> jax.Array:
    return jax.make_array_from_callback((by_rows.mesh.size,), by_rows, lambda _: np.array([vote], np.int32))
