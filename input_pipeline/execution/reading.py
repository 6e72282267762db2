"""From a plan to this process's untransformed rows, as NumPy arrays."""

import math
from typing import Any

import numpy as np

from input_pipeline.orders.sampler import Plan
from input_pipeline.photos.decode import FORM
from input_pipeline.sources import fields
from input_pipeline.sources.source import Picked, Rows, Source
from input_pipeline.transforms.base import Transform


class Reader:
    """Safe on any thread. Photos are decoded here, through the chain's first `steps_done` steps."""

    def __init__(self, source: Source, transform: Transform, *, padded: bool) -> None:
        self._source, self._padded, self._cropper = source, padded, None
        kept = {name: field for name, field in source.info.fields.items() if fields.is_numeric(field.dtype)}
        if source.info.encoded:
            from input_pipeline.execution.decoding import PhotoCropper  # OpenCV is slow to import

            self._cropper = PhotoCropper(source, transform)
            kept["image"] = self._cropper.field
        self._fields = [*kept, *[FORM] * source.info.encoded]
        self.steps_done = self._cropper.steps_done if self._cropper else 0
        self.row_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in kept.values())
        nothing = {name: np.empty((0, *shape), dtype) for name, (shape, dtype) in kept.items()}
        # What `decode` gives, with no rows.
        self.layout = self._finished(nothing, np.empty(0, np.int32))

    def gather(self, plan: Plan, *, leave_images: bool = False) -> dict[str, Any]:
        """With `leave_images`, "image" may be `Picked`, for a loop that reads it where it lies."""
        ids, info = plan.ids[self._real(plan)], self._source.info
        if not leave_images or len(ids) < len(plan.ids) or info.encoded or info.in_place:
            return self._source._read(ids, self._fields)
        others = self._source._read(ids, [name for name in self._fields if name != "image"])
        return {"image": self._source._unread("image", ids), **others}

    def decode(self, rows: Rows, plan: Plan, threads: int) -> Rows:
        """Makes what `gather` gave into a batch's rows."""
        if self._cropper:
            rows["image"] = self._cropper(
                rows["image"], rows.pop(FORM), plan.draws[self._real(plan)], threads
            )
        return self._finished(rows, plan.ids)

    def _real(self, plan: Plan) -> np.ndarray | slice:
        return plan.ids >= 0 if self._padded else slice(None)

    def _finished(self, rows: dict[str, Any], ids: np.ndarray) -> Rows:
        rows = {k: v if isinstance(v, Picked) else fields.for_batch(k, v) for k, v in rows.items()}
        if not self._padded:
            return {**rows, "id": ids}
        if missing := int((ids < 0).sum()):  # padding only ever comes last
            rows = {k: np.pad(v, [(0, missing)] + [(0, 0)] * (v.ndim - 1)) for k, v in rows.items()}
        return {**rows, "id": ids, "mask": ids >= 0}
