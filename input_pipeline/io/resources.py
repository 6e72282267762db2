"""Reusing large arrays' memory, which the kernel would otherwise map and zero for every batch."""

import collections
import contextlib
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from input_pipeline.schema import whole_number

# Telling that this process is a fork, which has its parent's objects but none of their threads.


SPAWN_INSTEAD = "Start processes with multiprocessing's 'spawn', and pass them the loader."

# This process's own. Reading it costs a small batch less than asking the system does.
process_id = os.getpid()


def _update() -> None:
    global process_id
    process_id = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_update)


# A way to wake a thread that needs none of Python's locks.


class Pipe:
    """It closes when it is dropped, so its numbers never pass to another file while a thread holds it."""

    def __init__(self) -> None:
        self.exit, self.entrance = os.pipe()
        for end in (self.exit, self.entrance):
            weakref.finalize(self, os.close, end).atexit = False


# Preparing data on every core, in order and in bounded memory.


T = TypeVar("T")

THREAD_NAME = "input_pipeline"
_MOST_THREADS = 16  # each holds a chunk in memory


def usable_cores() -> int:
    """Those that this process may run on, which under Slurm or taskset are not all."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ranges(size: int, per_chunk: int) -> Iterator[range]:
    return (range(size)[start : start + per_chunk] for start in range(0, size, per_chunk))


def in_threads(jobs: Iterable[Callable[[], T]]) -> Iterator[T]:
    """Yields each job's result in order. Only a few jobs are taken ahead."""
    threads = min(usable_cores(), _MOST_THREADS)
    pool = ThreadPoolExecutor(threads, thread_name_prefix=THREAD_NAME)
    started: collections.deque[Future[T]] = collections.deque()
    try:
        for job in jobs:
            started.append(pool.submit(job))
            if len(started) > threads + 1:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def progress_bar(title: str, total: int | None, *, unit: str = " images", **options: Any) -> Any:
    import tqdm

    return tqdm.tqdm(total=total, desc=title, unit=unit, delay=1, mininterval=0.5, **options)


# The two budgets, in bytes: for photos that are being decoded, and for batches that are made ahead.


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


# Reusing large arrays' memory, which the kernel would otherwise map and zero for every batch.


_ALIGNMENT = 64  # XLA's CPU client adopts a buffer with this alignment instead of copying it
_MOST_KEPT = 4


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)


class Buffers:
    """Memory comes back here when the last array over it, NumPy's or JAX's, is dropped."""

    def __init__(self, most_kept: int = _MOST_KEPT) -> None:
        self._free: collections.deque[np.ndarray] = collections.deque(maxlen=most_kept)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Buffers, ()

    def take(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size, memory = math.prod(shape) * np.dtype(dtype).itemsize, None
        with contextlib.suppress(IndexError):
            memory = self._free.pop()  # the latest, which is likeliest to be in cache
        if memory is None or len(memory) != size:
            memory = aligned_empty((size,), np.dtype(np.uint8))
        # Through a memoryview, so that every later view holds on to `lease` and not to `memory`.
        lease = np.frombuffer(memory.data, dtype)
        weakref.finalize(lease, self._free.append, memory).atexit = False
        return lease.reshape(shape)
