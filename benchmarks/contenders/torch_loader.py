"""PyTorch's DataLoader, handed whole batches of ids. It has workers only where they repay their cost."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmarks.contenders import numpy_work
from benchmarks.workloads import Job
from input_pipeline.io.resources import usable_cores


def _antialiased(box: np.ndarray) -> np.ndarray:
    """Uses PyTorch's vectorized resize for uint8, which is faster than OpenCV's area filter."""
    image = torch.from_numpy(np.ascontiguousarray(box))[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(image, (224, 224), mode="bilinear", antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


class _Batches(torch.utils.data.Dataset):
    def __init__(self, job: Job) -> None:
        self.name, (self.images, self.labels) = job.name, numpy_work.arrays(job)

    def __getitem__(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rng = numpy_work.generator(self.name)
        return numpy_work.whole_batch(self.name, self.images, self.labels, ids, rng, _antialiased)


def batches(job: Job) -> Iterator[Any]:
    data = _Batches(job)
    ids = numpy_work.shuffled_ids(len(data.labels), job.batch_size)
    heavy = job.is_photos or job.name == "bit"
    workers: Any = {"num_workers": usable_cores(), "multiprocessing_context": "fork"} if heavy else {}
    loader: Any = torch.utils.data.DataLoader(data, None, sampler=ids, **workers)
    return map(
        numpy_work.finisher(job), ((images.numpy(), labels.numpy()) for images, labels in iter(loader))
    )
