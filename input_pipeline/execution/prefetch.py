"""Computing a function of the step ahead of time, in threads, in order."""

import collections
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from input_pipeline.io import resources as forking
from input_pipeline.io.resources import THREAD_NAME, Pipe

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """Serves one step while threads work on the steps that follow, up to `stop`.

    `plan(steps)` is called in turn, by whoever asks for a step. It gives the job that fetches those steps.

    The threads hold no reference to this object, so dropping it ends them. Only `depth` bursts are
    ever queued, so a program can exit while one is alive. `closers` are called once the threads have ended.

    Steps are fetched `burst` at a time: waking a thread, and each call into NumPy, costs more than
    the work on a small batch does.
    """

    def __init__(
        self,
        plan: Callable[[range], Callable[[], Sequence[T]]],
        *,
        num_threads: int,
        depth: int,
        burst: int,
        stop: int | None,
        closers: Sequence[Callable[[], None]] = (),
    ) -> None:
        self._plan, self._burst, self._stop, self._depth = plan, burst, stop, depth
        self._queue: collections.deque[tuple[range, Future[Sequence[T]]]] = collections.deque()
        self._ready: dict[int, T] = {}
        self._pool = ThreadPoolExecutor(num_threads, thread_name_prefix=THREAD_NAME)
        self._process, self._bell = forking.process_id, Pipe()
        self.close = weakref.finalize(self, _shut_down, self._pool, self._process, closers)

    def get(self, step: int) -> T:
        """Raises whatever fetching `step` raised; asking again tries again."""
        if forking.process_id != self._process:
            raise RuntimeError(
                f"This iterator's threads stayed in the process that forked. {forking.SPAWN_INSTEAD}"
            )
        if step not in self._ready:
            while self._queue and self._queue[0][0].start != step:
                self._queue.pop()[1].cancel()
            self._top_up(step)
            steps, future = self._queue.popleft()
            _wait_for(future, self._bell)
            if len(steps) > 1 and future.exception():  # the fault may be a later step's
                return self._plan(steps[:1])()[0]
            self._ready = dict(zip(steps, future.result(), strict=True))
            self._top_up(steps.stop)
        return self._ready.pop(step)

    def _top_up(self, start: int) -> None:
        while len(self._queue) < self._depth:
            start = self._queue[-1][0].stop if self._queue else start
            steps = range(
                start, start + self._burst if self._stop is None else min(start + self._burst, self._stop)
            )
            if not steps:
                return
            self._queue.append((steps, self._pool.submit(self._plan(steps))))


def _wait_for(future: Future[Any], bell: Pipe) -> None:
    """Has the worker wake us through a pipe, and so with Python's lock released.

    A future does it holding the lock. Where every core is busy, the woken thread then takes the waker's core,
    and the lock stays held for milliseconds by a thread that is not running.
    """
    if not future.done():
        future.add_done_callback(lambda _: os.write(bell.entrance, b"!"))
    while not future.done():
        os.read(bell.exit, 64)


def _shut_down(pool: ThreadPoolExecutor, process: int, closers: Sequence[Callable[[], None]]) -> None:
    if forking.process_id != process:  # a fork has none of its threads, and its locks may be held for ever
        return
    # The garbage collector may call this on one of the pool's threads, which cannot join itself.
    on_worker = threading.current_thread().name.startswith(THREAD_NAME)
    pool.shutdown(wait=not on_worker, cancel_futures=True)
    for close in () if on_worker else closers:  # a fetch may still be using what they close
        close()
