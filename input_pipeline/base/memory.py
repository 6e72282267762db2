"""The two budgets, in bytes: for photos that are being decoded, and for batches that are made ahead."""

import contextlib
import os
import threading
from collections.abc import Iterator

from input_pipeline.base.errors import whole_number

LEAST_COUNTED = 4 << 20  # taking turns would cost a smaller job more than it could save


def decoding_budget() -> int:
    """For all of a process's threads together."""
    return _budget("INPUT_PIPELINE_DECODING_BYTES", 512 << 20)


def prefetch_budget() -> int:
    """For each iterator."""
    return _budget("INPUT_PIPELINE_PREFETCH_BYTES", 1 << 30)


def _budget(variable: str, default: int) -> int:
    text = os.environ.get(variable) or str(default)
    return whole_number(variable, int(text) if text.isdecimal() else text, least=1)


class _Room:
    """Jobs enter in the order that they came, so that small ones cannot starve a large one."""

    def __init__(self) -> None:
        self._door, self._changed, self._used = threading.Lock(), threading.Condition(), 0

    @contextlib.contextmanager
    def taken(self, size: int) -> Iterator[None]:
        budget = decoding_budget()
        with self._door, self._changed:
            self._changed.wait_for(lambda: not self._used or self._used + size <= budget)
            self._used += size
        try:
            yield
        finally:
            with self._changed:
                self._used -= size
                self._changed.notify()


_room, _NO_WAIT = _Room(), contextlib.nullcontext()
if hasattr(os, "register_at_fork"):  # a child has none of the threads that would give room back
    os.register_at_fork(after_in_child=lambda: _Room.__init__(_room))


def room_to_decode(size: int) -> contextlib.AbstractContextManager[None]:
    """Waits until `size` bytes fit the budget. A job larger than all of it runs alone. Never nest it."""
    return _room.taken(size) if size >= LEAST_COUNTED else _NO_WAIT
