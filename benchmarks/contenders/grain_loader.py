"""Grain over arrays in memory, with a thread for each core."""

from collections.abc import Iterator
from typing import Any

import grain

from benchmarks.contenders import numpy_work
from benchmarks.workloads import Job
from input_pipeline.io.resources import usable_cores


def _prefetched(job: Job, batches: Any) -> Iterator[Any]:
    options = grain.ReadOptions(num_threads=usable_cores(), prefetch_buffer_size=2 * usable_cores())
    return map(numpy_work.finisher(job), batches.to_iter_dataset(options))


def by_element(job: Job) -> Iterator[Any]:
    examples = (
        grain.MapDataset.source(list(zip(*numpy_work.arrays(job), strict=True))).seed(0).shuffle().repeat()
    )
    if job.name not in ("mnist", "lra"):
        examples = examples.random_map(
            lambda pair, rng: (numpy_work.one_image(job.name, pair[0], rng), pair[1])
        )
    return _prefetched(job, examples.batch(job.batch_size))


def by_batch(job: Job) -> Iterator[Any]:
    images, labels = numpy_work.arrays(job)
    ids = grain.MapDataset.range(len(labels)).seed(0).shuffle().repeat().batch(job.batch_size)
    batches = ids.random_map(lambda ids, rng: numpy_work.whole_batch(job.name, images, labels, ids, rng))
    return _prefetched(job, batches)
