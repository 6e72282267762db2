"""Two environment variables limit the memory that loading uses. Neither changes the content of a batch.

| Variable | Default | Limits |
|---|---|---|
| `INPUT_PIPELINE_DECODING_BYTES` | 512 MiB | The working memory of the images that a process is decoding |
| `INPUT_PIPELINE_PREFETCH_BYTES` | 1 GiB | The batches that one iterator has made ahead or is making |

Each value is a whole number of bytes. Threads wait until their work fits the budget, so raise the budgets to
use many cores on very large images or batches.

**The decoding budget** is shared by all the threads of a process, and also applies while a store is being
prepared. An image that needs more than the whole budget is decoded alone. An image that needs less than 4 MiB
is not counted. The examples of an `as_source` object can take up to a quarter of the budget in addition,
while they wait to be cropped.

**The prefetch budget** counts batches both on the host and on devices. One batch is always made ahead,
whatever its size. An iterator that streams from a bucket can use the same amount again for the rows that it
fetches ahead.
"""

# This module also manages the process's threads, and the buffers that batches reuse.

import collections
import concurrent.futures
import contextlib
import functools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from input_pipeline.schema import whole_number

T = TypeVar("T")

THREAD_NAME = "input_pipeline"
SPAWN_INSTEAD = "Start processes with multiprocessing's 'spawn', and pass them the loader."
LEAST_COUNTED = 4 << 20  # The decoding budget ignores smaller jobs, as queueing them would cost too much.

_MAX_THREADS = 16  # Each thread that prepares data holds a chunk in memory.
_ALIGNMENT = 64  # XLA's CPU client adopts a buffer with this alignment instead of copying it.
_MAX_BUFFERS_KEPT = 4
_SECONDS_BETWEEN_CHECKS = 0.2

# A forked process has its parent's objects but none of their threads. Objects detect a fork by comparing this
# with the id that they were made under. It is cheaper than `os.getpid`, which matters for small batches.
process_id = os.getpid()

_this_thread = threading.local()


def usable_cores() -> int:
    """Returns how many cores this process may run on, which under Slurm or taskset are not all."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ranges(size: int, per_chunk: int) -> Iterator[range]:
    """Divides `range(size)` into consecutive chunks."""
    return (range(size)[start : start + per_chunk] for start in range(0, size, per_chunk))


class ThreadPool(ThreadPoolExecutor):
    """Threads that stop waiting, in `wait_until`, once the pool is shut down or Python is exiting.

    Otherwise Ctrl-C would have to wait for a bucket that is down, until the retry policy gave up on it.
    """

    def __init__(self, threads: int) -> None:
        self._is_closed = threading.Event()
        mark_thread = functools.partial(setattr, _this_thread, "is_closed", self._is_closed)
        super().__init__(threads, THREAD_NAME, mark_thread)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_closed.set()
        super().shutdown(wait, cancel_futures=cancel_futures)


def wait_until(wait: Callable[[float], object]) -> None:
    """Calls `wait` with a timeout until it is true. In a `ThreadPool` that closes, raises CancelledError."""
    while not wait(_SECONDS_BETWEEN_CHECKS):
        is_closed = getattr(_this_thread, "is_closed", None)
        if is_closed and (is_closed.is_set() or getattr(threading, "_SHUTTING_DOWN", False)):
            raise CancelledError


def wait_for(future: Future[T]) -> Future[T]:
    """Waits for a future that may take minutes, as `wait_until` does, and returns it.

    A wait without a timeout misses a signal that arrives just as it starts, so Ctrl-C would do nothing.
    """
    if not future.done():
        wait_until(lambda seconds: concurrent.futures.wait([future], seconds).done or future.cancelled())
    return future


def sleep(seconds: float) -> None:
    """Sleeps, and can be cancelled as `wait_until` can."""
    end = time.monotonic() + seconds

    def sleep_up_to(longest: float) -> bool:
        time.sleep(max(min(end - time.monotonic(), longest), 0))
        return time.monotonic() >= end

    wait_until(sleep_up_to)


def in_threads(jobs: Iterable[Callable[[], T]]) -> Iterator[T]:
    """Runs the jobs on every core, and yields their results in order. Only a few jobs are taken ahead."""
    threads = min(usable_cores(), _MAX_THREADS)
    pool = ThreadPool(threads)
    started: collections.deque[Future[T]] = collections.deque()
    try:
        for job in jobs:
            started.append(pool.submit(job))
            if len(started) > threads + 1:
                yield wait_for(started.popleft()).result()
        while started:
            yield wait_for(started.popleft()).result()
    finally:
        pool.shutdown(cancel_futures=True)


def progress_bar(title: str, total: int | None, *, unit: str = " images", **options: Any) -> Any:
    """Returns a tqdm bar that appears only if the work takes more than a second."""
    import tqdm

    return tqdm.tqdm(total=total, desc=title, unit=unit, delay=1, mininterval=0.5, **options)


class Pipe:
    """An operating system's pipe, which can wake a thread without the GIL.

    It closes only when it is dropped, so its descriptors never pass to another file while a thread holds it.
    """

    def __init__(self) -> None:
        self.read_end, self.write_end = os.pipe()
        for end in (self.read_end, self.write_end):
            weakref.finalize(self, os.close, end).atexit = False


def decoding_budget() -> int:
    """Returns how many bytes all the threads of this process together may use to decode images."""
    return _budget("INPUT_PIPELINE_DECODING_BYTES", 512 << 20)


def prefetch_budget() -> int:
    """Returns how many bytes each iterator may hold in the batches that it makes ahead."""
    return _budget("INPUT_PIPELINE_PREFETCH_BYTES", 1 << 30)


def _budget(variable: str, default: int) -> int:
    text = os.environ.get(variable) or str(default)
    return whole_number(variable, int(text) if text.isdecimal() else text, least=1)


class _DecodingMemory:
    """Admits jobs in the order that they came, so that small ones cannot starve a large one."""

    def __init__(self) -> None:
        self._queue, self._changed, self._used = threading.Lock(), threading.Condition(), 0

    @contextlib.contextmanager
    def reserve(self, size: int) -> Iterator[None]:
        budget = decoding_budget()
        with self._queue, self._changed:
            self._changed.wait_for(lambda: not self._used or self._used + size <= budget)
            self._used += size
        try:
            yield
        finally:
            with self._changed:
                self._used -= size
                self._changed.notify()


_decoding_memory = _DecodingMemory()


def room_to_decode(size: int) -> contextlib.AbstractContextManager[None]:
    """Waits until `size` bytes fit the budget. A job larger than the budget runs alone. Never nest it."""
    return _decoding_memory.reserve(size) if size >= LEAST_COUNTED else contextlib.nullcontext()


def _after_fork() -> None:
    global process_id, _decoding_memory
    process_id = os.getpid()
    _decoding_memory = _DecodingMemory()  # The child has none of the threads that would give memory back.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Returns an uninitialized array that JAX can put on a CPU device without copying it."""
    size = math.prod(shape) * dtype.itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)


class Buffers:
    """Reuses the memory of large arrays, which the system would otherwise map and zero for every batch.

    Memory comes back here when the last array over it, NumPy's or JAX's, is dropped.
    """

    def __init__(self) -> None:
        self._free: collections.deque[np.ndarray] = collections.deque(maxlen=_MAX_BUFFERS_KEPT)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Buffers, ()

    def take(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Returns an uninitialized array."""
        size, memory = math.prod(shape) * np.dtype(dtype).itemsize, None
        with contextlib.suppress(IndexError):
            memory = self._free.pop()  # The latest is the likeliest to be in the processor's cache.
        if memory is None or len(memory) != size:
            memory = aligned_empty((size,), np.dtype(np.uint8))
        # The memoryview makes every later view hold on to `lease` and not to `memory`.
        lease = np.frombuffer(memory.data, dtype)
        weakref.finalize(lease, self._free.append, memory).atexit = False
        return lease.reshape(shape)
