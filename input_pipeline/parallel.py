"""Preparing data on every core, in order and in bounded memory."""

import os
from collections.abc import Callable, Iterator

from input_pipeline.prefetch import Prefetcher
from input_pipeline.source import Rows

_MOST_THREADS = 16  # each holds a chunk in memory


def usable_cores() -> int:
    """Those that this process may run on, which under Slurm or taskset are not all."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def chunks_in_parallel(
    make: Callable[[range], Rows], size: int, *, per_chunk: int, title: str
) -> Iterator[Rows]:
    """Yields `make` of each consecutive range of examples, with a progress bar."""
    import tqdm

    count = -(-size // per_chunk)
    threads = Prefetcher(
        lambda number: make(range(size)[number * per_chunk : (number + 1) * per_chunk]),
        num_threads=min(usable_cores(), _MOST_THREADS),
        burst=1,
        stop=count,
    )
    try:
        with tqdm.tqdm(total=size, desc=title, unit=" images", delay=1, mininterval=0.5) as bar:
            for number in range(count):
                yield threads.get(number)
                bar.update(min(per_chunk, size - number * per_chunk))
    finally:
        threads.close()
