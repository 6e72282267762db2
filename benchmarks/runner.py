"""Runs one contender in its own process, which starts, describes its output and then takes timed turns.

The process and its workers are suspended between turns. Otherwise a loader would fill its buffers while it
waits, which slows the others and counts as its own speed in its next turn.
"""

import atexit
import importlib
import itertools
import multiprocessing
import os
import resource
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.workloads import CONTENDERS, Job

_WARM_UP_SECONDS = 2.0  # it lets tf.data tune itself
_RESUME_SECONDS = 0.3  # Batches are not counted this soon after a suspension.
_EXAMPLES_TO_DESCRIBE = 8192  # With fewer, RandAugment's noise hides the mean of each photo class.
_DO_LESS = ("limit", "ours, raw=True")  # Their batches cannot be checked against the others'.


class Output(NamedTuple):
    """Summarizes a contender's batches, to tell whether two contenders do the same work."""

    form: dict[str, tuple[tuple[int, ...], str]]
    mean: float
    spread: float
    class_means: np.ndarray  # they match only if labels stay with their images

    def fault_against(self, ours: "Output") -> str | None:
        if self.form != ours.form:
            return f"its batch is {self.form}"
        if max(abs(self.mean - ours.mean), abs(self.spread - ours.spread)) > 0.08 * ours.spread:
            return f"its pixels have mean {self.mean:.3f} and spread {self.spread:.3f}"
        if not np.corrcoef(self.class_means, ours.class_means)[0, 1] > 0.8:
            return "its labels do not fit"
        return None


class Runner:
    """`first_batch` is the seconds from starting Python. `output` is None for one that does less work."""

    def __init__(self, job: Job, contender: str, *, only_start: bool = False) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(job, contender, only_start, theirs))
        start = time.perf_counter()
        self._process.start()
        theirs.close()
        self._pipe.recv()
        self.first_batch = time.perf_counter() - start
        self.output: Output | None = None if only_start else self._pipe.recv()
        self._suspend()

    def turn(self, seconds: float) -> float:
        """Runs the contender for `seconds`, and returns its images a second."""
        rate = self._ask(seconds)
        self._suspend()
        return rate

    def close(self) -> float:
        """Ends the contender, and returns its peak memory in megabytes."""
        peak = self._ask(0)
        self._process.join()
        return peak

    def _ask(self, seconds: float) -> float:
        self._pipe.send(seconds)
        self._resume()
        return self._pipe.recv()

    def _suspend(self) -> None:
        import psutil

        process = psutil.Process(self._process.pid)
        process.suspend()
        workers = process.children(recursive=True)
        for worker in workers:
            worker.suspend()
        self._suspended = [*workers, process]
        atexit.register(self._resume)  # A suspended process could not end if the benchmark fails.

    def _resume(self) -> None:
        atexit.unregister(self._resume)
        for process in self._suspended:
            process.resume()


def read_into_memory(job: Job) -> None:
    """Prepares the store, and has the file cache hold it, so that the disk slows nobody."""
    for file in Path(str(job.source().info.store)).iterdir():
        file.read_bytes()


def started(job: Job, contender: str) -> Iterator[Any]:
    """Starts a contender in this process, and returns its batches after the first."""
    module, function = CONTENDERS[contender][0].split(".")
    batches = getattr(importlib.import_module(f"benchmarks.contenders.{module}"), function)(job)
    jax.block_until_ready(next(batches))
    return batches


def _serve(job: Job, contender: str, only_start: bool, pipe: Connection) -> None:
    try:
        batches = started(job, contender)
    except Exception:
        traceback.print_exc()
        os._exit(1)  # its threads might keep it, and the whole run, waiting
    pipe.send(None)
    if not only_start:
        output = None if contender in _DO_LESS else _describe(batches, job.batch_size)
        if contender == "tf.data":  # It fills its cache in the first epoch.
            rest_of_epoch = max(0, len(job.source()) - _EXAMPLES_TO_DESCRIBE) // job.batch_size + 1
            for batch in itertools.islice(batches, rest_of_epoch):
                jax.block_until_ready(batch)
        batches_a_second(batches, _WARM_UP_SECONDS)
        pipe.send(output)
    while seconds := pipe.recv():
        batches_a_second(batches, _RESUME_SECONDS)
        pipe.send(batches_a_second(batches, seconds) * job.batch_size)
    import psutil

    workers = psutil.Process().children(recursive=True)
    own = peak_bytes()
    pipe.send((own + sum(worker.memory_full_info().uss for worker in workers)) / 1e6)
    for worker in workers:
        worker.kill()
    os._exit(0)  # some loaders' threads never end


def peak_bytes() -> int:
    """Returns this process's peak resident size. On Linux, getrusage would include the parent's peak."""
    if (status := Path("/proc/self/status")).exists():
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def batches_a_second(batches: Iterator[Any], seconds: float) -> float:
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        jax.block_until_ready(next(batches))
        count += 1
    return count / elapsed


def _describe(batches: Iterator[Any], batch_size: int) -> Output:
    means, squares, shades, classes = list[float](), [], [], []
    for batch in itertools.islice(batches, _EXAMPLES_TO_DESCRIBE // batch_size):
        if not all(isinstance(rows, jax.Array) for rows in batch.values()):
            raise TypeError("A contender must deliver jax.Array.")
        images = next(batch[name] for name in ("inputs", "views", "image") if name in batch)
        pixels = np.asarray(images, np.float32).reshape(batch_size, -1)
        means += pixels.mean(axis=1).tolist()
        squares += (np.einsum("ij,ij->i", pixels, pixels) / pixels.shape[1]).tolist()
        if "segmentation" in batch:  # some pixels stand for the examples
            shades += np.asarray(images)[:, ::16, ::16].mean(axis=-1).ravel().tolist()
            classes += np.asarray(batch["segmentation"])[:, ::16, ::16].ravel().tolist()
        else:
            labels = np.array(batch["targets" if "targets" in batch else "label"])
            shades += means[-batch_size:]
            classes += (labels.argmax(axis=1) if labels.ndim == 2 else labels).tolist()
    form = {name: (rows.shape, rows.dtype.name) for name, rows in batch.items() if name != "id"}
    class_means = np.bincount(classes, shades) / np.maximum(np.bincount(classes), 1)
    return Output(
        form, float(np.mean(means)), float(np.sqrt(np.mean(squares) - np.mean(means) ** 2)), class_means
    )
