"""Preparing data on every core, in order and in bounded memory."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from input_pipeline.base.prefetch import THREAD_NAME
from input_pipeline.sources.source import Rows

Piece = TypeVar("Piece")

_MOST_THREADS = 16  # each holds a chunk in memory


def usable_cores() -> int:
    """Those that this process may run on, which under Slurm or taskset are not all."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ranges(size: int, per_chunk: int) -> Iterator[range]:
    return (range(size)[start : start + per_chunk] for start in range(0, size, per_chunk))


def chunks_in_parallel(
    make: Callable[[Piece], Rows], pieces: Iterable[Piece], *, size: int, title: str
) -> Iterator[Rows]:
    """Yields `make` of each piece in order, with a progress bar over all `size` rows."""
    import tqdm

    threads = min(usable_cores(), _MOST_THREADS)
    pool = ThreadPoolExecutor(threads, thread_name_prefix=THREAD_NAME)
    started: collections.deque[Future[Rows]] = collections.deque()

    def finished(leave: int) -> Iterator[Rows]:
        while len(started) > leave:
            chunk = started.popleft().result()
            bar.update(len(next(iter(chunk.values()))))
            yield chunk

    try:
        with tqdm.tqdm(total=size, desc=title, unit=" images", delay=1, mininterval=0.5) as bar:
            for piece in pieces:
                started.append(pool.submit(make, piece))
                yield from finished(leave=threads + 1)
            yield from finished(leave=0)
    finally:
        pool.shutdown(cancel_futures=True)
