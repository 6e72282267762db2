"""The stage that decodes photos in threads, following the chain's leading geometric transforms."""

import copy
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import numpy as np
from PIL import Image

from input_pipeline.base.buffers import Buffers
from input_pipeline.base.packages import require
from input_pipeline.base.parallel import usable_cores
from input_pipeline.base.prefetch import THREAD_NAME
from input_pipeline.base.schema import Field, Rows
from input_pipeline.execution.stage import Stage
from input_pipeline.photos.decode import decode
from input_pipeline.photos.photo import Photo, unstacked
from input_pipeline.sources.source import Source
from input_pipeline.transforms.base import Link, warp_of
from input_pipeline.transforms.geometry import TooSmallError
from input_pipeline.transforms.warp import Axis, Pass, Resampling, Warp

cv2 = require("cv2")

# Where sizes cannot be had without reading every photo, these two stand for them.
_UNLIKE_SIZES = np.array([[1 << 15, 1 << 14], [1 << 14, 1 << 15]])


class Decode(Stage):
    """Refuses at the start `links` that some photo of the source would not fit. `field` is what it gives."""

    name = "decode and crop"
    advice = "Store the photos smaller with store_size=256, or use more cores."
    slow = True

    def __init__(self, source: Source, links: Sequence[Link], num_threads: int | None) -> None:
        self._links, self._names, self._buffers = links, list(source.info.roles), Buffers()
        self.cores = num_threads or usable_cores()
        self.threads = min(self.cores, 2)  # the cores share each batch's photos; a second fills the gaps
        known = source.photo_sizes(np.arange(len(source))) if not source.info.in_place else None
        heights, widths = (_UNLIKE_SIZES if known is None else known).T
        _, ids = np.unique(heights.astype(np.int64) << 32 | widths, return_index=True)
        try:
            warp = self._warp(heights[ids], widths[ids], np.zeros((len(ids), 4), np.uint32))
        except TooSmallError as error:
            raise ValueError(f"{source.paths(ids[error.row])}: {error}") from None
        if np.ptp(warp.height) or np.ptp(warp.width):
            raise ValueError(
                "The photos differ in size, so the transform must start by bringing them to one: with "
                "resize(n), random_resized_crop(n), or resize(short_side=n) and then a crop."
            )
        dtype = np.float32 if any(each.resampling is Resampling.EXACT for each in warp.passes) else np.uint8
        self.field = Field((int(np.max(warp.height)), int(np.max(warp.width)), 3), np.dtype(dtype))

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
        warp = self._warp(photos["height"], photos["width"], keys)
        passes = (_by_image(each, len(photos)) for each in warp.passes or [warp.last_pass])
        jobs = iter(list(zip(images, unstacked(photos), *passes, strict=True)))

        def work() -> None:
            for out, photo, *own_passes in jobs:  # shared: each thread takes the next photo
                _decode_into(out, photo, own_passes)

        with ThreadPoolExecutor(self.cores, thread_name_prefix=THREAD_NAME) as pool:
            helpers = [pool.submit(work) for _ in range(min(self.cores, len(photos)) - 1)]
            work()
            for helper in helpers:
                helper.result()
        return images


def _by_image(moves: Pass, count: int) -> list[Pass]:
    table = moves.table(count).tolist()
    return [Pass(Axis(*down), Axis(*across), moves.resampling) for down, across in table]


def _decode_into(out: np.ndarray, photo: Photo, passes: Sequence[Pass]) -> None:
    pixels = None  # the photo, while it is still encoded
    for moves in passes:
        down, across = moves.down, moves.across
        (top, bottom), (left, right) = _shown(down), _shown(across)
        if top == bottom or left == right:
            shown = np.empty((bottom - top, right - left, 3), out.dtype)
        elif moves.resampling is Resampling.NONE:  # only ever the first pass
            shown = decode(photo, (top, left, bottom, right))
        else:
            shown = _resized(_box(photo, pixels, moves), moves)[top:bottom, left:right]
        pixels = out if moves is passes[-1] else np.empty((down.length, across.length, 3), shown.dtype)
        _place(shown, down, across, pixels)


def _shown(axis: Axis) -> tuple[int, int]:
    """Where, in the resized box, the pixels that are not padding start and stop."""
    start = axis.offset + (axis.first if axis.sign > 0 else 1 - axis.stop)
    return start, start + axis.stop - axis.first


def _box(photo: Photo, pixels: np.ndarray | None, moves: Pass) -> np.ndarray:
    down, across = moves.down, moves.across
    top, left = down.box_start, across.box_start
    bottom, right = top + down.box_length, left + across.box_length
    if pixels is not None:
        return pixels[top:bottom, left:right]
    if moves.resampling is Resampling.EXACT:
        return decode(photo, (top, left, bottom, right)).astype(np.float32)
    shrink = min(down.box_length // down.resized_length, across.box_length // across.resized_length)
    if moves.resampling is Resampling.ANTIALIASED:  # the filter is left at least a factor of two to work on
        shrink //= 2
    return decode(photo, (top, left, bottom, right), shrink=shrink)


def _resized(box: np.ndarray, moves: Pass) -> np.ndarray:
    height, width = moves.down.resized_length, moves.across.resized_length
    if moves.resampling is Resampling.ANTIALIASED and (box.shape[0] > height or box.shape[1] > width):
        return np.asarray(Image.fromarray(box).resize((width, height), Image.Resampling.BILINEAR))
    return cv2.resize(box, (width, height), interpolation=cv2.INTER_LINEAR)


def _place(shown: np.ndarray, down: Axis, across: Axis, out: np.ndarray) -> None:
    """Flips and pads."""
    shown, padded = shown[:: down.sign], shown.shape != out.shape
    if across.sign < 0 and not padded:
        cv2.flip(shown, 1, out)  # many times faster than NumPy's reversal
        return
    if padded:
        out.fill(0)
    out[down.first : down.stop, across.first : across.stop] = shown[:, :: across.sign]
