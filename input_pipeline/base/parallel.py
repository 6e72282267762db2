"""Preparing data on every core, in order and in bounded memory."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from input_pipeline.base.prefetch import THREAD_NAME

T = TypeVar("T")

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
