"""The stage that decodes photos in threads, following the chain's leading geometric transforms."""

import copy
import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from input_pipeline.execution.array_warp import warp_runs
from input_pipeline.execution.photo_plan import PlanPhotos
from input_pipeline.execution.photo_warp import warp_exactly_into, warp_into
from input_pipeline.execution.photo_workers import PhotoWorkers, View
from input_pipeline.execution.workers import WithWorkers
from input_pipeline.images.photo import Photo
from input_pipeline.io.packages import require
from input_pipeline.io.resources import Buffers
from input_pipeline.native.binding import find_library
from input_pipeline.schema import Field, ImageField, Info, LabelMapField, Rows
from input_pipeline.sources.roles import beside_photos
from input_pipeline.transforms.color import normalize
from input_pipeline.transforms.warp import Axis, Pass

_NO_SCALING = np.empty((2, 0), np.float32)


class Decode(WithWorkers):
    """A compiled loop takes the JPEGs that it can, and Python the rest, to the same pixels.

    Each photo is decoded once for all the `plans`, and each plan's fields are named within its scope.
    A source that is not `encoded`, but is read as photos to save memory, gets the pixels that arrays would.
    """

    name = "decode and crop"
    advice = "Store the photos smaller with store_size=256, or use more cores."
    slow = True

    def __init__(self, info: Info, plans: Sequence[PlanPhotos], num_threads: int | None) -> None:
        super().__init__(num_threads)
        for package in ("cv2", "simplejpeg"):  # now, and not when the first photo needs them
            require(package)
        self._plans, self._roles, self._is_encoded = plans, info.kinds, info.encoded
        # An object's JPEGs are not shrunk as they are decoded, so that they give what their pixels would.
        self._may_shrink = not info.is_user_object
        self._is_for_loop = info.encoded and all(plan.field.dtype == np.uint8 for plan in plans)
        self.fields = {x.scope + name: field for x in plans for name, field in self.fields_of(x).items()}
        self._scaling, self._buffers = _NO_SCALING, {name: Buffers() for name in self.fields}
        self._photos = self._in_python = 0  # for `remark`
        self.row_bytes = sum(field.nbytes for field in self.fields.values())

    def fields_of(self, plan: PlanPhotos) -> dict[str, Field]:
        labels = Field(plan.field.shape[:2], np.dtype(np.int32))
        return {name: plan.field if role is ImageField else labels for name, role in self._roles.items()}

    def normalizing(self, step: normalize) -> Self:
        """It also does `step`, while each photo is still in the processor's cache."""
        both, shape = copy.copy(self), self.fields["image"].shape
        scaling = np.array(step.repeated(shape[2], shape[1]))
        vars(both).update(_scaling=scaling, _buffers={name: Buffers() for name in self.fields})
        both.name, both.fields = (
            "decode, crop and normalize",
            self.fields | {"image": Field(shape, scaling.dtype)},
        )
        both.row_bytes += math.prod(shape) * (scaling.itemsize - 1)
        return both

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

    def work(self, workers: PhotoWorkers, rows: Rows, keys: np.ndarray) -> Rows:
        rows, images = dict(rows), rows["image"]
        planned, names = (
            [rows.pop(plan.key, None) for plan in self._plans],
            [x for x in self._roles if x in rows],
        )
        made = {
            name: self._buffers[name].take((len(images), *self.fields[name].shape), self.fields[name].dtype)
            for name in (plan.scope + name for plan in self._plans for name in names)
        }
        if not len(images):  # this process has only padding
            return rows | made
        axes = [
            plan.axes(images, keys[: len(images)]) if own is None else own[: len(images)]
            for plan, own in zip(self._plans, planned, strict=True)
        ]
        for name in names:
            photos = images if name == "image" else beside_photos(rows[name], name, self._roles[name], images)
            views = [
                View(own, x.resamplings, made[x.scope + name])
                for x, own in zip(self._plans, axes, strict=True)
            ]
            if self._roles[name] is ImageField:
                self._decode(workers, photos, views, self._scaling if name == "image" else _NO_SCALING)
            for view in views if self._roles[name] is LabelMapField else ():
                warp_runs(workers, photos, view.axes, view.out)
        return rows | made

    def _decode(
        self, workers: PhotoWorkers, photos: np.ndarray, views: list[View], scaling: np.ndarray
    ) -> None:
        left = list(range(len(photos)))
        if self._is_for_loop:
            left = workers.warp_jpegs(photos, views, self._may_shrink, scaling)
        self._photos, self._in_python = self._photos + len(photos), self._in_python + len(left)
        if left:
            workers.in_python(lambda n: self._decode_one(Photo(*photos[n].item()), n, views, scaling), left)

    def _decode_one(self, photo: Photo, row: int, views: list[View], scaling: np.ndarray) -> None:
        passes = [
            [
                Pass(Axis(*down), Axis(*across), x)
                for (down, across), x in zip(axes[row].tolist(), kinds, strict=True)
            ]
            for axes, kinds, _ in views
        ]
        outs = [np.empty(x.out.shape[1:], np.uint8) if scaling.size else x.out[row] for x in views]
        if self._is_encoded:
            warp_into(outs, photo, passes, may_shrink=self._may_shrink)
        else:
            warp_exactly_into(outs[0], photo, passes[0])
        if scaling.size:
            (centre, scale), out = scaling.reshape(2, *outs[0].shape[1:]), views[0].out[row]
            np.multiply(np.subtract(outs[0], centre, out=out), scale, out=out)
