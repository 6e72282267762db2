"""Boxes and keypoints follow their image through every geometric step.

They also follow the rotations, shears and shifts of the policies. Under `views`, each view has its own boxes,
in a field such as `"large/boxes"`.

**Boxes.** A rotated box becomes the upright box around its four corners, so it grows. Each box is then
clipped to the part of the image that remains. A box that was not clipped is always kept. A clipped box is
dropped if either of these is true:

- It is less than one pixel wide or high.
- Its area is both less than a tenth of its unclipped area and less than a tenth of the image's area.

The slot of a dropped box becomes unused: its label is -1, and its other fields are zero. The other boxes stay
in their slots.

**Keypoints.** A keypoint that leaves the image becomes absent, which is `(0, 0, 0)`. A horizontal flip sends
`x` to `W - x`. Every flip also swaps the points whose names differ only in `left` and `right`, or in `l` and
`r`. YOLO's `flip_idx` gives the same pairs. If the names show no pair, or a point on one side has no partner,
a loader rejects the flip. In that case, pass `keypoint_names` when you make the source. If no point has a
side, put `middle` in every name.

**Other steps.** `cutout` and `random_erasing` do not change boxes. `mixup` and `cutmix` reject a batch that
has boxes. There is no mosaic augmentation.

**Your own functions** receive all the slots of an example, including the unused ones, and must return the
same number. A function that moves pixels must move the boxes too.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from input_pipeline.schema import BOX_LABELS, BOXES, KEYPOINTS
from input_pipeline.transforms.state import BoxFields
from input_pipeline.transforms.warp import Axis, Geometry, array_module

# This module runs in NumPy on the host, and in JAX under `jit`. Warps and edits are both converted to moves.
# A move is a row of numbers for one example: the affine matrix from an output position (x, y, 1) to the input
# position, the window of the input that is read, and the window of the output that is not padding. A window
# is written as a box is: left, top, right, bottom.

# The thresholds are just below round numbers, which would otherwise fall either way on different devices.
_MIN_SIDE, _MIN_SHARE = 0.999, 0.0999
_ROUNDING = 0.01  # A box whose edge is clipped by less than this many pixels is still whole.
_NO_MOVE = np.array([1, 0, 0, 0, 1, 0, *[-1e9, -1e9, 1e9, 1e9] * 2], np.float32)


def moves_of_warps(geometry: Geometry, count: int) -> Any:
    """Returns the moves of `count` examples, with the shape (count, warps, numbers)."""
    xp, moves = array_module(*jax.tree.leaves(geometry.warps)), []
    for warp in geometry.warps or (geometry.last_warp,):
        across, down = (Axis(*(xp.asarray(x, np.float32) for x in axis)) for axis in (warp.across, warp.down))
        numbers = []
        for axis in (across, down):
            scale = axis.box_length / axis.resized_length / warp.unit
            corner = axis.origin - (axis.per_row + axis.per_column) / 2  # `origin` is for a pixel's centre.
            numbers += [axis.per_column * scale, axis.per_row * scale, axis.box_start + corner * scale]
        numbers += [across.box_start, down.box_start]
        numbers += [across.box_start + across.box_length, down.box_start + down.box_length]
        numbers += [across.first, down.first, across.stop, down.stop]
        moves.append(xp.stack([xp.broadcast_to(number, count) for number in numbers], axis=-1))
    return xp.stack(moves, axis=1)


def moves_of_matrices(matrices: Any, is_move: Any, height: int, width: int) -> Any:
    """Returns the moves of images that keep their size, given matrices of shape (B, edits, 6)."""
    xp = array_module(matrices)
    windows = xp.broadcast_to(np.array([0, 0, width, height] * 2, np.float32), (*is_move.shape, 8))
    return xp.where(is_move[..., None], xp.concatenate([matrices, windows], axis=-1), _NO_MOVE)


def follow(batch: Mapping[str, Any], fields: BoxFields, moves: Any) -> dict[str, Any]:
    """Returns a batch's per-box fields after the moves, by the rules in this module's docstring."""
    after = {name: batch[name] for name in fields.padding}
    xp = array_module(moves, *after.values())
    is_used = after[BOX_LABELS] >= 0 if BOX_LABELS in after else after[BOXES].any(axis=-1)
    for move in moves.transpose(1, 2, 0)[..., None]:  # Each number has the shape (B, 1).
        matrix, before, window = _inverse(move[:6]), move[6:10], move[10:]
        source = xp.moveaxis(after[BOXES], -1, 0)
        read = _clipped(source, before)
        moved = _bounds(read, matrix)
        shown = _clipped(moved, window)
        is_whole = xp.maximum(abs(read - source), abs(shown - moved)).max(axis=0) < _ROUNDING
        has_share = _area(read) * _area(shown) >= _MIN_SHARE * _area(source) * _area(moved)
        is_enough = has_share | (_area(shown) >= _MIN_SHARE * _area(window))
        is_used = is_used & (is_whole | (is_enough & ((shown[2:] - shown[:2]).min(axis=0) >= _MIN_SIDE)))
        after[BOXES] = xp.moveaxis(shown, 0, -1)
        if KEYPOINTS in after:
            after[KEYPOINTS] = _moved_keypoints(after[KEYPOINTS], matrix, before, window, fields.mirror_order)
    for name, padding in fields.padding.items():
        is_kept = is_used.reshape(*is_used.shape, *[1] * (after[name].ndim - 2))
        dtype = np.float32 if name in (BOXES, KEYPOINTS) else batch[name].dtype
        after[name] = xp.where(is_kept, after[name], padding).astype(dtype)
    return after


def undo(boxes: Any, moves: Any) -> Any:
    """Maps boxes of shape (B, N, 4) from the moves' output back to their input, clipping off any padding."""
    xp = array_module(boxes, moves)
    boxes = xp.moveaxis(boxes, -1, 0)
    for move in moves.transpose(1, 2, 0)[::-1, ..., None]:
        boxes = _clipped(_bounds(_clipped(boxes, move[10:]), move[:6]), move[6:10])
    return xp.moveaxis(boxes, 0, -1)


def _inverse(matrix: Any) -> tuple[Any, ...]:
    a, b, c, d, e, f = matrix
    return tuple(entry / (a * e - b * d) for entry in (e, -b, b * f - e * c, -d, a, d * c - a * f))


def _bounds(boxes: Any, matrix: Any) -> Any:
    """Returns the upright bounds of each box's four corners after the matrix. Edges are the first axis."""
    xp = array_module(boxes, *matrix)
    a, b, c, d, e, f = matrix
    xs, ys = boxes[0::2], boxes[1::2]
    rows = (a * xs, b * ys, c), (d * xs, e * ys, f)
    return xp.stack(
        [end(x, axis=0) + end(y, axis=0) + shift for end in (xp.min, xp.max) for x, y, shift in rows]
    )


def _clipped(boxes: Any, window: Any) -> Any:
    return array_module(boxes, window).clip(
        boxes, window[np.array([0, 1, 0, 1])], window[np.array([2, 3, 2, 3])]
    )


def _area(boxes: Any) -> Any:
    return (boxes[2] - boxes[0]) * (boxes[3] - boxes[1])


def _moved_keypoints(
    points: Any, matrix: Any, before: Any, window: Any, order: tuple[int, ...] | None
) -> Any:
    xp = array_module(points, window)
    x, y, visibility = xp.moveaxis(points, -1, 0)
    a, b, c, d, e, f = (entry[..., None] for entry in matrix)

    def is_within(x: Any, y: Any, window: Any) -> Any:
        left, top, right, bottom = window[..., None]
        return xp.maximum(xp.maximum(left - x, x - right), xp.maximum(top - y, y - bottom)) < _ROUNDING

    new_x, new_y = a * x + b * y + c, d * x + e * y + f
    is_kept = (visibility > 0) & is_within(x, y, before) & is_within(new_x, new_y, window)
    points = xp.where(is_kept[..., None], xp.stack([new_x, new_y, visibility], axis=-1), 0)
    if order is None:
        return points
    is_mirrored = a * e < b * d
    return xp.where(is_mirrored[..., None], points[:, :, np.array(order)], points)
