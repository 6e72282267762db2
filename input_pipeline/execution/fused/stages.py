"""Recognising a chain that can be fused, and running it on NumPy rows."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.base.buffers import Buffers
from input_pipeline.orders.sampler import Plan
from input_pipeline.sources.source import Picked, Rows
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
        offset, sign, first, stop = (np.where(where, *pair) for pair in zip(mirror, self[:4], strict=True))
        return self._replace(offset=offset, sign=sign, first=first, stop=stop)


def fuse(transform: Transform, steps_done: int, layout: Rows) -> "Program | None":
    """Takes moves, then `normalize`, then `mixup`, with steps that NumPy can run in between.

    `layout` is the untransformed fields, with no rows. A chain that does not fit them is left to
    the plain path, which says why.
    """
    steps = transform.steps[steps_done:]
    geometric = len(list(itertools.takewhile(lambda step: step.geometric, steps)))
    settings = [step.fused for step in steps[geometric:] if not step.takes_numpy]
    kinds = list(map(type, settings))
    if not settings:
        return None if geometric else Program(transform, steps_done, layout, [])
    if kinds not in ([Scaling], [Scaling, Mixup]) or not _can_scale(settings[0], layout):
        return None
    if Mixup in kinds and not _can_mix(steps, layout):
        return None
    height, width = layout["image"].shape[1:3]
    moves = transform.leading_moves(height, width, np.zeros((1, 4), np.uint32)) if geometric else []
    if any(isinstance(move, Resize) and (move.antialias or number) for number, move in enumerate(moves)):
        return None
    return Program(transform, steps_done, layout, moves)


def _can_scale(scaling: Scaling, layout: Rows) -> bool:
    image = layout.get("image")
    sizes = {len(scaling.centre), len(scaling.scale)}
    return image is not None and image.dtype == np.uint8 and sizes <= {1, image.shape[3]}


def _can_mix(steps: Sequence[Step], layout: Rows) -> bool:
    """The loop blends in place, at the end, and knows no padding."""
    one_hot = (
        any(step.name == "one_hot" for step in steps) and "label" in layout and layout["label"].ndim == 1
    )
    return one_hot and isinstance(steps[-1].fused, Mixup) and "mask" not in layout


class Program:
    """`moves` are one image's, and only say what kind of work there is."""

    def __init__(self, transform: Transform, steps_done: int, layout: Rows, moves: Sequence[Move]) -> None:
        self._transform, self._steps_done, self._moves = transform, steps_done, moves
        self._buffers = Buffers()
        self.row_bytes = sum(math.prod(rows.shape[1:]) * rows.itemsize for rows in layout.values())
        scaling = next((step.fused for step in transform.steps if isinstance(step.fused, Scaling)), None)
        self.makes_images = scaling is not None
        if scaling is not None:
            self._old_shape = layout["image"].shape[1:]
            self._shape = (*moves[-1][:2], self._old_shape[2]) if moves else self._old_shape
            self._by_row = [np.resize(each, math.prod(self._shape[1:])) for each in scaling[:2]]
            self.row_bytes += 4 * math.prod(self._shape) - math.prod(self._old_shape)

    def geometry(self, keys: np.ndarray) -> np.ndarray:
        """Each row's moves, as the loops take them."""
        if not self._moves:
            return keys[:, :0]
        height, width, _ = self._old_shape
        return _axes(self._transform.leading_moves(height, width, keys), len(keys), height, width)

    def __call__(self, rows: dict[str, Any], plan: Plan, batches: int) -> Rows:
        """Transforms several batches that lie end to end. It launches nothing, so any thread may."""
        for step, rng in self._transform.with_rngs(plan.draws)[self._steps_done :]:
            if step.takes_numpy:
                rows = step.run(rows, rng)
            elif isinstance(step.fused, Scaling):
                rows = {**rows, "image": self._pixels(rows["image"], plan.derived, step.fused.dtype)}
            elif isinstance(step.fused, Mixup):
                kept = step.fused.kept(rng).reshape(batches, -1)
                for name in ("image", "label"):
                    _kernels().blend_with_reverse(rows[name].reshape(*kept.shape, -1), kept)
        return rows

    def _pixels(self, images: np.ndarray | Picked, axes: np.ndarray, dtype: type) -> np.ndarray:
        if not isinstance(images, Picked):
            images = Picked(np.ascontiguousarray(images), np.arange(len(images)))
        flat, picks = images.array.reshape(*images.array.shape[:2], -1), images.rows.astype(np.int64)
        flat.flags.writeable = False  # of this view; Numba would compile each kind separately
        height, width, channels = self._shape
        out = self._buffers.take((len(picks), height, width * channels), dtype)
        if self._moves:
            kernel = _kernels().resize if isinstance(self._moves[0], Resize) else _kernels().crop
            kernel(flat, picks, axes, channels, *self._by_row, out)
        else:
            _kernels().normalize(flat, picks, *self._by_row, out)
        return out.reshape(len(picks), *self._shape)


def _kernels() -> Any:
    from input_pipeline.execution.fused import kernels  # Numba is slow to import, and some chains need none

    return kernels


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
