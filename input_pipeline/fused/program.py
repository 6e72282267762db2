"""Recognising a chain that can be fused, and running it on NumPy rows."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from input_pipeline.buffers import Buffers
from input_pipeline.source import Rows
from input_pipeline.transforms.base import Step, Transform
from input_pipeline.transforms.labels import Mixup
from input_pipeline.transforms.moves import Crop, Flip, Move, PerImage, Resize
from input_pipeline.transforms.pixels import Scaling


class Axis(NamedTuple):
    """All the moves along one axis. New pixel i is pixel `offset + sign * i` of the resized box."""

    offset: PerImage
    sign: PerImage
    first: PerImage  # new pixels outside first to stop are padding
    stop: PerImage
    box_start: PerImage
    box_length: PerImage
    resized_length: PerImage

    def cropped(self, start: PerImage, length: int) -> "Axis":
        first, stop = (np.minimum(np.maximum(edge - start, 0), length) for edge in (self.first, self.stop))
        return self._replace(offset=self.offset + self.sign * start, first=first, stop=stop)

    def flipped(self, where: PerImage, length: int) -> "Axis":
        mirror = (self.offset + self.sign * (length - 1), -self.sign, length - self.stop, length - self.first)
        return Axis(*(np.where(where, *pair) for pair in zip(mirror, self, strict=False)), *self[4:])


def fuse(transform: Transform, steps_done: int, layout: Rows) -> "Program | None":
    """Takes moves, then `normalize`, then `mixup`, with steps that NumPy can run in between.

    `layout` is the untransformed fields, with no rows. A chain that does not fit them is left to
    the plain path, which says why.
    """
    steps, image = transform.steps[steps_done:], layout.get("image")
    geometric = len(list(itertools.takewhile(lambda step: step.geometric, steps)))
    kinds = [type(step.fused) for step in steps[geometric:] if not step.takes_numpy]
    if not kinds:
        return None if geometric else Program(transform, steps_done, _row_bytes(layout))
    if kinds not in ([Scaling], [Scaling, Mixup]) or image is None or image.dtype != np.uint8:
        return None
    if any(
        len(each) not in (1, image.shape[3])
        for s in steps
        if isinstance(s.fused, Scaling)
        for each in s.fused
    ):
        return None
    if Mixup in kinds and ("mask" in layout or not _mixes_one_hot_labels_last(steps, layout)):
        return None
    moves = transform.leading_moves(*image.shape[1:3], np.zeros((1, 4), np.uint32)) if geometric else []
    if any(isinstance(move, Resize) and (move.antialias or number) for number, move in enumerate(moves)):
        return None
    height, width = moves[-1][:2] if moves else image.shape[1:3]
    floats = np.empty((0, height, width, image.shape[3]), np.float32)
    return Program(transform, steps_done, _row_bytes({**layout, "image": floats}))


def _mixes_one_hot_labels_last(steps: Sequence[Step], layout: Rows) -> bool:
    one_hot = (
        any(step.name == "one_hot" for step in steps) and "label" in layout and layout["label"].ndim == 1
    )
    return one_hot and isinstance(steps[-1].fused, Mixup)


def _row_bytes(layout: Rows) -> int:
    return sum(math.prod(values.shape[1:]) * values.itemsize for values in layout.values())


class Program:
    def __init__(self, transform: Transform, steps_done: int, row_bytes: int) -> None:
        self._transform, self._steps_done, self._buffers = transform, steps_done, Buffers()
        self.row_bytes = row_bytes

    def __call__(self, rows: Rows, keys: np.ndarray, batches: int) -> Rows:
        """Transforms several batches that lie end to end. It launches nothing, so any thread may."""
        for step, rng in self._transform.with_rngs(keys)[self._steps_done :]:
            if step.takes_numpy:
                rows = step.run(rows, rng)
            elif isinstance(step.fused, Scaling):
                rows = {**rows, "image": self._pixels(step, rows["image"], keys)}
            elif isinstance(step.fused, Mixup):
                from input_pipeline.fused import kernels

                kept = step.fused.kept(rng).reshape(batches, -1)
                for name in ("image", "label"):
                    kernels.blend_with_reverse(rows[name].reshape(*kept.shape, -1), kept)
        return rows

    def _pixels(self, step: Step, images: np.ndarray, keys: np.ndarray) -> np.ndarray:
        from input_pipeline.fused import kernels  # Numba is slow to import, and some chains need none

        count, height, width, channels = images.shape
        moves = [] if self._steps_done else self._transform.leading_moves(height, width, keys)
        new_height, new_width = moves[-1][:2] if moves else (height, width)
        out = self._buffers.take((count, new_height, new_width * channels), np.float32)
        flat = np.ascontiguousarray(images).reshape(count, height, -1)
        centre, scale = (np.tile(each, new_width * channels // len(each)) for each in step.fused)
        if moves:
            kernel = kernels.resize if isinstance(moves[0], Resize) else kernels.crop
            kernel(flat, _axes(moves, count, height, width), channels, centre, scale, out)
        else:
            kernels.normalize(flat, centre, scale, out)
        return out.reshape(count, new_height, new_width, channels)


def _axes(moves: Sequence[Move], count: int, height: int, width: int) -> np.ndarray:
    box = moves[0] if isinstance(moves[0], Resize) else Resize(height, width, False, 0, 0, height, width)
    down = Axis(0, 1, 0, box.height, box.top, box.box_height, box.height)
    across = Axis(0, 1, 0, box.width, box.left, box.box_width, box.width)
    for move in moves:
        if isinstance(move, Crop):
            down = down.cropped(move.top - move.pad, move.height)
            across = across.cropped(move.left - move.pad, move.width)
        elif isinstance(move, Flip):
            across = across.flipped(move.flipped, move.width)
    table = np.empty((count, 2 * len(down)), np.int32)
    for column, values in enumerate((*down, *across)):
        table[:, column] = values
    return table.reshape(count, 2, -1)
