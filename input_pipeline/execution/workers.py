"""Stages whose examples are shared among the cores."""

import abc
import contextlib
import copy
from typing import Self

import numpy as np

from input_pipeline.execution.photo_workers import PhotoWorkers
from input_pipeline.execution.stage import Stage
from input_pipeline.io.resources import usable_cores
from input_pipeline.schema import Rows

_CORES_PER_BATCH = 16


class WithWorkers(Stage):
    """Its `work` may be done inside another such stage, by that one's workers."""

    def __init__(self, num_threads: int | None) -> None:
        self._cores = num_threads or usable_cores()
        self._workers: PhotoWorkers | None = None
        # The cores share each batch's examples. Other batches keep them busy while one is read or sent.
        self.threads = min(self._cores, 2 + self._cores // _CORES_PER_BATCH)

    @abc.abstractmethod
    def work(self, workers: PhotoWorkers, rows: Rows, keys: np.ndarray) -> Rows:
        """Only "id" and `keys` have rows for padding."""

    def shared_by(self, threads: int) -> Self:
        shared = copy.copy(self)
        vars(shared).update(_workers=PhotoWorkers(self._cores))
        return shared

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def __call__(self, rows: Rows, keys: np.ndarray) -> Rows:
        if self._workers:
            return self.work(self._workers, rows, keys)
        with contextlib.closing(PhotoWorkers(min(self._cores, len(keys)))) as workers:
            return self.work(workers, rows, keys)
