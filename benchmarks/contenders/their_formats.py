"""`datasets` and `webdataset` on their own files, each under a DataLoader with a worker for each core.

They decode and crop with the other peers' code, which is faster than their usual Pillow.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.contenders import numpy_work
from benchmarks.workloads import Job
from input_pipeline.io.resources import usable_cores

_SHUFFLE_BUFFER = 1000


def _collated(rows: list[tuple[bytes, int]]) -> tuple[torch.Tensor, torch.Tensor]:
    rng = np.random.default_rng()
    images = np.stack([numpy_work.one_image("photos", data, rng) for data, _ in rows])
    return torch.from_numpy(images), torch.tensor([label for _, label in rows], dtype=torch.int32)


def _batches(job: Job, data: Any, **options: Any) -> Iterator[Any]:
    workers: Any = {
        "num_workers": usable_cores(),
        "multiprocessing_context": "fork",
        "persistent_workers": True,
    }
    loader = torch.utils.data.DataLoader(data, job.batch_size, drop_last=True, **workers, **options)
    pairs = itertools.chain.from_iterable(itertools.repeat(loader))
    return map(numpy_work.finisher(job), ((images.numpy(), labels.numpy()) for images, labels in pairs))


def arrow_copy(job: Job) -> Any:
    """Has `datasets` prepare its Arrow copy of the Parquet files, and returns it."""
    import datasets

    files = [str(file) for file in Path(str(job.photos)).rglob("*.parquet")]
    data = datasets.Dataset.from_parquet(files, cache_dir=str(job.scratch / "arrow"))
    return data.cast_column("img", datasets.Image(decode=False))


def from_datasets(job: Job) -> Iterator[Any]:
    def collate(rows: list[Any]) -> Any:
        return _collated([(row["img"]["bytes"], row["label"]) for row in rows])

    return _batches(job, arrow_copy(job), shuffle=True, collate_fn=collate)


def from_webdataset(job: Job) -> Iterator[Any]:
    import webdataset

    files = sorted(map(str, Path(str(job.photos)).glob("*.tar")))
    samples = webdataset.WebDataset(files, resampled=True, shardshuffle=False).shuffle(_SHUFFLE_BUFFER)
    return _batches(job, samples.map(lambda x: (x["jpg"], int(x["cls"]))), collate_fn=_collated)
