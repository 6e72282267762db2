"""From steps to this process's untransformed rows of them, as NumPy arrays."""

import math

import numpy as np

from input_pipeline import fields
from input_pipeline.photos.decode import FORM
from input_pipeline.sampler import EvalSampler, Plan, TrainSampler
from input_pipeline.source import Rows, Source
from input_pipeline.transforms.base import Transform


class Reader:
    """Safe on any thread. Photos are decoded here, through the chain's first `steps_done` steps."""

    def __init__(self, source: Source, sampler: TrainSampler | EvalSampler, transform: Transform) -> None:
        self._source, self._sampler, self._cropper = source, sampler, None
        kept = {name: field for name, field in source.info.fields.items() if fields.is_numeric(field.dtype)}
        if source.info.encoded:
            from input_pipeline.photos.cropping import PhotoCropper  # OpenCV is slow to import

            self._cropper = PhotoCropper(source, transform)
            kept["image"] = self._cropper.field
        self._fields = [*kept, *[FORM] * source.info.encoded]
        self._padded = isinstance(sampler, EvalSampler)
        self.steps_done = self._cropper.steps_done if self._cropper else 0
        self.row_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in kept.values())
        nothing = {name: np.empty((0, *shape), dtype) for name, (shape, dtype) in kept.items()}
        # What `read` gives, with no rows.
        self.layout = self._finished(nothing, np.empty(0, np.int32))

    def plan(self, steps: range) -> Plan:
        plans = list(map(self._sampler, steps))
        return plans[0] if len(plans) == 1 else Plan(*map(np.concatenate, zip(*plans, strict=True)))

    def read(self, plan: Plan, decoding_threads: int) -> Rows:
        real = plan.ids >= 0 if self._padded else slice(None)
        rows = self._source._read(plan.ids[real], self._fields)
        if self._cropper:
            rows["image"] = self._cropper(rows["image"], rows.pop(FORM), plan.draws[real], decoding_threads)
        return self._finished(rows, plan.ids)

    def _finished(self, rows: Rows, ids: np.ndarray) -> Rows:
        rows = {name: fields.for_batch(name, values) for name, values in rows.items()}
        if not self._padded:
            return {**rows, "id": ids}
        if missing := int((ids < 0).sum()):  # padding only ever comes last
            rows = {k: np.pad(v, [(0, missing)] + [(0, 0)] * (v.ndim - 1)) for k, v in rows.items()}
        return {**rows, "id": ids, "mask": ids >= 0}
