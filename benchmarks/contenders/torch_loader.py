"""PyTorch's DataLoader, handed whole batches of ids. It has workers only where they repay their cost."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmarks.contenders import numpy_work
from benchmarks.workloads import Job
from input_pipeline.base.parallel import usable_cores


class _Batches(torch.utils.data.Dataset):
    def __init__(self, job: Job) -> None:
        self.name, (self.images, self.labels) = job.name, numpy_work.arrays(job)

    def __getitem__(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rng: Any = np.random.default_rng() if self.name not in ("mnist", "lra") else None
        return numpy_work.whole_batch(self.name, self.images, ids, rng), self.labels[ids]


def batches(job: Job) -> Iterator[Any]:
    data, size, rng = _Batches(job), job.batch_size, np.random.default_rng(0)
    count = len(data.labels)
    epochs = (rng.permutation(count)[: count - count % size].reshape(-1, size) for _ in itertools.count())
    heavy = job.is_photos or job.name == "bit"
    workers: Any = {"num_workers": usable_cores(), "multiprocessing_context": "fork"} if heavy else {}
    loader: Any = torch.utils.data.DataLoader(
        data, None, sampler=itertools.chain.from_iterable(epochs), **workers
    )
    return map(
        numpy_work.finisher(job), ((images.numpy(), labels.numpy()) for images, labels in iter(loader))
    )
