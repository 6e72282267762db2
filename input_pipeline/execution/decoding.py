"""The stage that decodes photos in threads, following the chain's leading geometric transforms."""

import copy
import functools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import numpy as np

from input_pipeline.base.buffers import Buffers
from input_pipeline.base.parallel import usable_cores
from input_pipeline.base.prefetch import THREAD_NAME
from input_pipeline.base.schema import Field, Rows
from input_pipeline.execution.photo_warp import warp_exactly_into, warp_into
from input_pipeline.execution.stage import Stage
from input_pipeline.photos.photo import unstacked
from input_pipeline.sources.source import Source
from input_pipeline.transforms.base import Link, warp_of
from input_pipeline.transforms.geometry import TooSmallError
from input_pipeline.transforms.warp import Axis, Pass, Resampling, Warp

# Where sizes cannot be had without reading every photo, these two stand for them.
_UNLIKE_SIZES = np.array([[1 << 15, 1 << 14], [1 << 14, 1 << 15]])
_SIZES_DIFFER = (
    "The photos differ in size, so the transform must start by bringing them to one: with "
    "resize(n), random_resized_crop(n), or resize(short_side=n) and then a crop."
)


class Decode(Stage):
    """Refuses at the start `links` that some photo of the source would not fit. `field` is what it gives.

    A source that is not `encoded`, but is read as photos to save memory, gets the pixels that arrays would.
    """

    name = "decode and crop"
    advice = "Store the photos smaller with store_size=256, or use more cores."
    slow = True

    def __init__(self, source: Source, links: Sequence[Link], num_threads: int | None) -> None:
        self._links, self._names, self._buffers = links, list(source.info.roles), Buffers()
        self.cores = num_threads or usable_cores()
        self.threads = min(self.cores, 2)  # the cores share each batch's photos; a second fills the gaps
        known = source.photo_sizes(np.arange(len(source))) if not source.info.in_place else None
        if not source.info.encoded:
            known = np.array([source.info.fields["image"].shape[:2]])
        heights, widths = (_UNLIKE_SIZES if known is None else known).T
        _, ids = np.unique(heights.astype(np.int64) << 32 | widths, return_index=True)
        try:
            warp = self._warp(heights[ids], widths[ids], np.zeros((len(ids), 4), np.uint32))
        except TooSmallError as error:
            raise ValueError(
                f"{source.paths(ids[error.row])}: {error}" if source.info.encoded else error
            ) from None
        if np.ptp(warp.height) or np.ptp(warp.width):
            raise ValueError(_SIZES_DIFFER)
        # An object's JPEGs are not shrunk as they are decoded, so that they give what their pixels would.
        as_photos = functools.partial(warp_into, may_shrink=False) if source.info.in_place else warp_into
        self._warp_into = as_photos if source.info.encoded else warp_exactly_into
        unrounded = {Resampling.EXACT} if source.info.encoded else set(Resampling) - {Resampling.NONE}
        dtype = np.dtype(
            np.float32 if any(each.resampling in unrounded for each in warp.passes) else np.uint8
        )
        self.field = Field((int(np.max(warp.height)), int(np.max(warp.width)), 3), dtype)
        self.row_bytes = math.prod(self.field.shape) * dtype.itemsize

    def shared_by(self, threads: int) -> Self:
        shared = copy.copy(self)
        shared.cores = math.ceil(self.cores / threads)
        return shared

    def _warp(self, heights: np.ndarray, widths: np.ndarray, keys: np.ndarray) -> Warp:
        return warp_of(self._links, heights.astype(np.int64), widths.astype(np.int64), keys)

    def __call__(self, rows: Rows, keys: np.ndarray) -> Rows:
        return rows | {name: self._decoded(rows[name], keys[: len(rows[name])]) for name in self._names}

    def _decoded(self, photos: np.ndarray, keys: np.ndarray) -> np.ndarray:
        images = self._buffers.take((len(photos), *self.field.shape), self.field.dtype)
        if not len(photos):  # this process has only padding
            return images
        try:
            warp = self._warp(photos["height"], photos["width"], keys)
        except TooSmallError as error:  # the sizes in a user's object were not known ahead
            raise ValueError(f"{bytes(photos['path'][error.row]).decode()}: {error}") from None
        if np.any(warp.height != self.field.shape[0]) or np.any(warp.width != self.field.shape[1]):
            raise ValueError(_SIZES_DIFFER)
        passes = (_by_image(each, len(photos)) for each in warp.passes or [warp.last_pass])
        jobs = iter(list(zip(images, unstacked(photos), *passes, strict=True)))

        def work() -> None:
            for out, photo, *own_passes in jobs:  # shared: each thread takes the next photo
                self._warp_into(out, photo, own_passes)

        with ThreadPoolExecutor(self.cores, thread_name_prefix=THREAD_NAME) as pool:
            helpers = [pool.submit(work) for _ in range(min(self.cores, len(photos)) - 1)]
            work()
            for helper in helpers:
                helper.result()
        return images


def _by_image(moves: Pass, count: int) -> list[Pass]:
    table = moves.table(count, np.int64).tolist()
    return [Pass(Axis(*down), Axis(*across), moves.resampling) for down, across in table]
