"""The stages that turn ids into this process's untransformed rows."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from input_pipeline.base.schema import Picked, Rows
from input_pipeline.execution.stage import Stage
from input_pipeline.sources.fields import for_batch, is_numeric
from input_pipeline.sources.source import Source


class Read(Stage):
    """Adds the numeric fields of the rows that are not padding. `leave` is as for `Source.read`."""

    name = "read"
    advice = "Put the cache on a faster disk. For as_source, raise num_threads or use source.save."

    def __init__(self, source: Source, num_threads: int | None, leave: Collection[str] = ()) -> None:
        self._source, self._leave = source, leave
        self.fields = {name: field for name, field in source.info.fields.items() if is_numeric(field.dtype)}
        sized = (field for field in self.fields.values() if None not in field.shape)
        self.row_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in sized)
        if source.info.in_place:  # a user's own object may not be thread-safe
            self.threads, self.slow = num_threads or 1, True

    def __call__(self, rows: Rows, keys: np.ndarray) -> dict[str, Any]:
        ids, leave = rows["id"], self._leave
        if ids[-1] < 0:  # padding only ever comes last
            ids, leave = ids[ids >= 0], ()
        found = self._source.read(ids, list(self.fields), leave)
        return {k: for_batch(k, v) if _is_numbers(v) else v for k, v in found.items()} | rows


def _is_numbers(values: np.ndarray | Picked) -> bool:
    return isinstance(values, np.ndarray) and not values.dtype.hasobject


class Pad(Stage):
    """Fills an evaluation's last batch with zeros, and adds "mask"."""

    name = "pad"

    def __call__(self, rows: dict[str, Any], keys: np.ndarray) -> dict[str, Any]:
        mask = rows["id"] >= 0
        if not mask[-1]:
            rows = {name: _padded(values, len(mask)) for name, values in rows.items()}
        return {**rows, "mask": mask}


def _padded(values: np.ndarray, count: int) -> np.ndarray:
    return np.pad(values, [(0, count - len(values))] + [(0, 0)] * (values.ndim - 1))
