"""The stage that decodes photos in threads, following the chain's leading geometric transforms."""

import contextlib
import copy
import math
from typing import Self

import numpy as np

from input_pipeline.base.buffers import Buffers
from input_pipeline.base.packages import require
from input_pipeline.base.parallel import usable_cores
from input_pipeline.base.schema import Info, Rows
from input_pipeline.execution.photo_plan import AXES, PlanPhotos
from input_pipeline.execution.photo_warp import warp_exactly_into, warp_into
from input_pipeline.execution.photo_workers import PhotoWorkers
from input_pipeline.execution.stage import Stage
from input_pipeline.photos.libjpeg import find_library
from input_pipeline.photos.photo import Photo
from input_pipeline.transforms.pixels import normalize
from input_pipeline.transforms.warp import Axis, Pass

_CORES_PER_BATCH = 16


class Decode(Stage):
    """A compiled loop takes the JPEGs that it can, and Python the rest, to the same pixels.

    A source that is not `encoded`, but is read as photos to save memory, gets the pixels that arrays would.
    """

    name = "decode and crop"
    advice = "Store the photos smaller with store_size=256, or use more cores."
    slow = True

    def __init__(self, info: Info, plan: PlanPhotos, num_threads: int | None) -> None:
        for package in ("cv2", "simplejpeg"):  # now, and not when the first photo needs them
            require(package)
        self._plan, self._names, self._is_encoded = plan, list(info.roles), info.encoded
        # An object's JPEGs are not shrunk as they are decoded, so that they give what their pixels would.
        self._may_shrink = not info.in_place
        self._is_for_loop = info.encoded and plan.field.dtype == np.uint8
        self._dtype, self._scaling, self._buffers = plan.field.dtype, np.empty((2, 0), np.float32), Buffers()
        self._cores = num_threads or usable_cores()
        self._workers: PhotoWorkers | None = None
        self._photos = self._in_python = 0  # for `remark`
        # The cores share each batch's photos. Other batches keep them busy while one is read or transferred.
        self.threads = min(self._cores, 2 + self._cores // _CORES_PER_BATCH)
        self.row_bytes = math.prod(plan.field.shape) * self._dtype.itemsize

    def normalizing(self, step: normalize) -> Self:
        """It also does `step`, while each photo is still in the processor's cache."""
        both, (_, width, channels) = copy.copy(self), self._plan.field.shape
        scaling = np.array([np.resize(each, width * channels) for each in step.centre_and_scale()])
        vars(both).update(_dtype=scaling.dtype, _scaling=scaling, _buffers=Buffers())
        both.name, both.row_bytes = "decode, crop and normalize", self.row_bytes * scaling.itemsize
        return both

    def shared_by(self, threads: int) -> Self:
        shared = copy.copy(self)
        vars(shared).update(_workers=PhotoWorkers(self._cores))
        return shared

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def remark(self) -> str:
        if not self._in_python:
            return "Photos are decoded without Python's lock."
        why = "docs/loading.md lists the kinds, such as PNGs, CMYK and very large photos"
        if isinstance(library := find_library(), str):
            why = f"{library}. Install Pillow's own wheel on Linux or macOS"
        return (
            f"{self._in_python:,} of {self._photos:,} photos were decoded through Python, which scales "
            f"less well with cores: {why}."
        )

    def __call__(self, rows: Rows, keys: np.ndarray) -> Rows:
        if self._workers:
            return self._decoded_rows(self._workers, rows, keys)
        with contextlib.closing(PhotoWorkers(min(self._cores, len(keys)))) as workers:
            return self._decoded_rows(workers, rows, keys)

    def _decoded_rows(self, workers: PhotoWorkers, rows: Rows, keys: np.ndarray) -> Rows:
        axes = (rows := dict(rows)).pop(AXES, None)
        for name in self._names:
            photos = rows[name]
            rows[name] = self._buffers.take((len(photos), *self._plan.field.shape), self._dtype)
            if len(photos):  # else this process has only padding
                own = self._plan.axes(photos, keys[: len(photos)]) if axes is None else axes
                self._decode(workers, photos, own, rows[name])
        return rows

    def _decode(self, workers: PhotoWorkers, photos: np.ndarray, axes: np.ndarray, out: np.ndarray) -> None:
        left = list(range(len(photos)))
        if self._is_for_loop:
            resamplings = self._plan.resamplings
            left = workers.warp_jpegs(photos, axes, resamplings, self._may_shrink, self._scaling, out)
        self._photos, self._in_python = self._photos + len(photos), self._in_python + len(left)
        if left:
            workers.in_python(lambda n: self._decode_one(Photo(*photos[n].item()), axes[n], out[n]), left)

    def _decode_one(self, photo: Photo, axes: np.ndarray, out: np.ndarray) -> None:
        by_pass = zip(axes.tolist(), self._plan.resamplings, strict=True)
        passes = [Pass(Axis(*down), Axis(*across), resampling) for (down, across), resampling in by_pass]
        pixels = np.empty(out.shape, np.uint8) if self._scaling.size else out
        if self._is_encoded:
            warp_into(pixels, photo, passes, may_shrink=self._may_shrink)
        else:
            warp_exactly_into(pixels, photo, passes)
        if self._scaling.size:
            centre, scale = self._scaling.reshape(2, *out.shape[1:])
            np.multiply(np.subtract(pixels, centre, out=out), scale, out=out)
