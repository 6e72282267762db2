"""This library, through its public interface with its defaults.

Where the peers' resizes do not antialias, ours are given `antialias=False` to do the same work.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

import input_pipeline as ip
from benchmarks.workloads import Job


def _loader(job: Job, source: ip.Source) -> ip.Loader:
    data, size = {"train": source}, job.batch_size
    if job.name == "label_map":  # the recipe would crop no more than the images' short side
        steps = (
            ip.random_scale(0.5, 2.0, antialias=False),
            ip.random_flip(),
            ip.random_crop(224, pad_if_needed=True),
        )
        return ip.Loader(source, size, transform=ip.chain(*steps, ip.normalize()))
    resizing: dict[str, Any] = {"batch_size": size, "antialias": job.workload.antialias}
    return {
        "rand_augment": lambda: ip.recipes.classification(data, **resizing, policy=ip.rand_augment()),
        "views": lambda: ip.recipes.contrastive(data, **resizing),
        "mnist": lambda: ip.recipes.classification(data, batch_size=size, augment=ip.chain()),
        "lra": lambda: ip.recipes.lra(data, batch_size=size),
        "bit": lambda: ip.recipes.transfer(data, **resizing),
    }.get(job.name, lambda: ip.recipes.classification(data, **resizing))().train


def recipe(job: Job) -> Iterator[Any]:
    return iter(_loader(job, job.source()))


def raw(job: Job) -> Iterator[Any]:
    """Does only the host's part, and leaves the rest of the chain to an accelerator."""
    return (batch for batch, _ in _loader(job, job.source()).iterate(raw=True))


def plain(job: Job) -> Iterator[Any]:
    return recipe(job._replace(name="photos"))


def tenfold(job: Job) -> Iterator[Any]:
    """Reads a store of ten copies of the data, which is far larger than any CPU cache."""
    if not (job.scratch / "tenfold").exists():
        job.source().select(np.tile(np.arange(len(job.source())), 10)).save(job.scratch / "tenfold")
    return iter(_loader(job, ip.load(job.scratch / "tenfold")))


def one_thread(job: Job) -> Iterator[Any]:
    usual = _loader(job, job.source())
    return iter(ip.Loader(usual.source, job.batch_size, transform=usual.transform, num_threads=1))
