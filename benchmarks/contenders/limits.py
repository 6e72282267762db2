"""Only the part of the work that no loader can skip, done plainly. Its output is not a batch."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import simplejpeg

from benchmarks.contenders import numpy_work
from benchmarks.workloads import Job
from input_pipeline.io.resources import usable_cores


def batches(job: Job) -> Iterator[Any]:
    return _decode(job) if job.is_photos else _gather_and_convert(job)


def _gather_and_convert(job: Job) -> Iterator[Any]:
    """Gathers rows and converts them to float32, in NumPy on one thread."""
    images = numpy_work.arrays(job)[0] if job.name == "lra" else job.source().column("image")
    order = np.random.default_rng(0).integers(len(images), size=(1000, job.batch_size))
    return (images.take(ids, axis=0).astype(np.float32) for ids in itertools.cycle(order))


def _decode(job: Job) -> Iterator[Any]:
    """Decodes whole photos, on every core."""
    files, pool = itertools.cycle(numpy_work.arrays(job)[0]), ThreadPoolExecutor(usable_cores())
    while True:
        batch = itertools.islice(files, job.batch_size)
        yield sum(pool.map(lambda data: len(simplejpeg.decode_jpeg(data, strict=False)), batch))
