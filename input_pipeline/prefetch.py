"""Computing a function of the step ahead of time, in threads, in order."""

import collections
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")

THREAD_NAME = "input_pipeline"


class Prefetcher(Generic[T]):
    """Serves `fetch(step)` while threads work on the steps that follow, up to `stop`.

    The threads hold no reference to this object, so dropping it ends them. Only a few steps are
    ever queued, so a program can exit while one is alive.

    Steps are queued `burst` at a time: on a busy machine, waking a thread costs the consumer more
    than a small batch does.
    """

    def __init__(self, fetch: Callable[[int], T], *, num_threads: int, burst: int, stop: int | None) -> None:
        self._fetch, self._stop = fetch, stop
        self._low_water, self._depth = num_threads + burst, num_threads + 2 * burst
        self._queue: collections.deque[tuple[int, Future[T]]] = collections.deque()
        self._pool = ThreadPoolExecutor(num_threads, thread_name_prefix=THREAD_NAME)
        self.close = weakref.finalize(self, _shut_down, self._pool)

    def get(self, step: int) -> T:
        """Raises whatever `fetch(step)` raised; asking again tries again."""
        if self._queue and self._queue[0][0] != step:
            while self._queue:
                self._queue.pop()[1].cancel()
        if len(self._queue) <= self._low_water:
            end = step + self._depth if self._stop is None else min(step + self._depth, self._stop)
            for later in range(step + len(self._queue), end):
                self._queue.append((later, self._pool.submit(self._fetch, later)))
        return self._queue.popleft()[1].result()


def _shut_down(pool: ThreadPoolExecutor) -> None:
    # The garbage collector may call this on one of the pool's threads, which cannot join itself.
    on_worker = threading.current_thread().name.startswith(THREAD_NAME)
    pool.shutdown(wait=not on_worker, cancel_futures=True)
