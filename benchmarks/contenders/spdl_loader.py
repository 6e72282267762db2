"""Meta's SPDL, with a thread for each core, each on a whole batch."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from spdl.pipeline import PipelineBuilder

from benchmarks.contenders import numpy_work
from benchmarks.workloads import Job
from input_pipeline.io.resources import usable_cores


def batches(job: Job) -> Iterator[Any]:
    (images, labels), cores = numpy_work.arrays(job), usable_cores()

    def batch(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return numpy_work.whole_batch(job.name, images, labels, ids, numpy_work.generator(job.name))

    builder = PipelineBuilder().add_source(numpy_work.shuffled_ids(len(labels), job.batch_size))
    builder = builder.pipe(batch, concurrency=cores).add_sink(2 * cores)
    pipeline = builder.build(num_threads=cores, use_thread_output_queue=True)
    with pipeline.auto_stop():
        yield from map(numpy_work.finisher(job), pipeline)
