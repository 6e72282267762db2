"""From a step to a batch: plan the rows, read them, put them on devices, transform them."""

import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from input_pipeline import fields
from input_pipeline.errors import whole_number
from input_pipeline.parallel import usable_cores
from input_pipeline.photos.decode import FORM
from input_pipeline.sampler import EvalSampler, TrainSampler
from input_pipeline.sharding import Placement
from input_pipeline.source import Source
from input_pipeline.transforms.base import Batch, Transform, chain
from input_pipeline.transforms.rng import Draws

RawBatch = tuple[Batch, Draws]

_BYTES_PER_BURST, _STEPS_PER_BURST = 8 << 20, 16


class BatchMaker:
    """The part that training and evaluation share. It keeps no position."""

    def __init__(
        self,
        source: Source,
        batch_size: int,
        seed: int,
        transform: Transform | None,
        sharding: Sharding | None,
        num_threads: int | None,
        *,
        training: bool,
        shuffle: bool,
    ) -> None:
        if not isinstance(source, Source):
            raise ValueError(
                f"Expected a source, not a {type(source).__name__}. Make one with load(name, split=...), "
                "from_arrays(dict) or as_source(object)."
            )
        self.source = source
        self.batch_size = whole_number("batch_size", batch_size, least=1)
        self.seed = whole_number("seed", seed)
        self.transform = chain() if transform is None else chain(transform)
        threads = None if num_threads is None else whole_number("num_threads", num_threads, least=1)
        # One thread outruns any model on arrays, and a user's own object may not be thread-safe.
        self.num_threads, self._cropper = threads or 1, None
        if source.info.encoded:  # threads share each batch's photos, so few batches are held at once
            from input_pipeline.photos.cropping import PhotoCropper  # OpenCV is slow to import

            self._cropper = PhotoCropper(source, self.transform, threads or usable_cores())
            self.num_threads = self.num_threads if source.info.in_place else 1
        self.placement = Placement(sharding, self.batch_size)
        self._training, self.shuffle = training, shuffle
        stream = len(source), self.batch_size, self.seed, self.placement.rows
        self._plan = TrainSampler(*stream, shuffle) if training else EvalSampler(*stream)
        self._fields = [name for name, field in source.info.fields.items() if fields.is_numeric(field.dtype)]
        shapes = {name: field.shape for name, field in source.info.fields.items()}
        shapes |= {"image": self._cropper.shape} if self._cropper else {}
        row_bytes = sum(
            math.prod(shapes[name]) * source.info.fields[name].dtype.itemsize for name in self._fields
        )
        self.burst = min(_STEPS_PER_BURST, 1 + _BYTES_PER_BURST // (1 + row_bytes * len(self.placement.rows)))
        self._apply = jax.jit(self.transform.__call__, out_shardings=self.placement.sharding)

    def make(self, step: int) -> Batch:
        return self.finish(self.fetch_to_finish(step))

    def fetch(self, step: int) -> RawBatch:
        """The untransformed batch and its draws, on the devices. Safe on any thread."""
        return self.placement.put(self._host_rows(step))

    def fetch_to_finish(self, step: int) -> RawBatch:
        """As `fetch`, except that on one CPU device `jit` takes NumPy rows faster than we can put them."""
        return self._host_rows(step) if self.placement.is_one_cpu else self.fetch(step)

    def finish(self, raw: RawBatch) -> Batch:
        """For the consumer's thread: processes must launch computations in the same order."""
        return self._apply(*raw)

    def _host_rows(self, step: int) -> Any:
        ids, keys = self._plan(step)
        rows = self._read(ids, keys) if self._training else self._read_padded(ids, keys)
        return {**rows, "id": ids}, Draws(keys, self._cropper.steps_done if self._cropper else 0)

    def _read(self, ids: np.ndarray, keys: np.ndarray) -> dict[str, np.ndarray]:
        rows = self.source._read(ids, [*self._fields, FORM] if self._cropper else self._fields)
        if self._cropper:
            rows["image"] = self._cropper(rows["image"], rows.pop(FORM), keys)
        return {name: fields.for_batch(name, values) for name, values in rows.items()}

    def _read_padded(self, ids: np.ndarray, keys: np.ndarray) -> dict[str, np.ndarray]:
        mask = ids >= 0
        rows = self._read(ids[mask], keys[mask])
        if missing := int((~mask).sum()):  # padding only ever comes last
            rows = {k: np.pad(v, [(0, missing)] + [(0, 0)] * (v.ndim - 1)) for k, v in rows.items()}
        return {**rows, "mask": mask}
