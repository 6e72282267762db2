"""Any photo through its warp in Python, in memory that follows the output and keeps to the budget.

loops/photos.py gives the usual JPEG the same pixels: change the two together.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from input_pipeline.base.memory import room_to_decode
from input_pipeline.base.packages import require
from input_pipeline.photos.decode import bytes_to_decode, decode, shrunk_by
from input_pipeline.photos.photo import Box, Kind, Photo
from input_pipeline.transforms.warp import Axis, Pass, Resampling

_MOST_PIXELS_TO_ENLARGE_TO = 1 << 22  # on the way to a much smaller output
_BYTES_TO_RESIZE_A_PIXEL = {
    Resampling.NONE: 0,
    Resampling.BILINEAR: 3,
    Resampling.ANTIALIASED: 8,
    Resampling.EXACT: 12,
}
_ROWS_AT_ONCE = 256


def warp_into(out: np.ndarray, photo: Photo, passes: Sequence[Pass], *, may_shrink: bool = True) -> None:
    """Pass by pass, unless one would be enormous, as when a sliver is brought to a short side."""
    (box, shrink), first = _first_box(passes[0]), passes[0]
    shrink = shrink if may_shrink else 1
    largest = max(
        each.down.resized_length * each.across.resized_length * _is_resized(each) for each in passes
    )
    if largest > _MOST_PIXELS_TO_ENLARGE_TO and largest > max(photo.height * photo.width, 4 * out.size):
        return warp_exactly_into(out, photo, passes)
    decoded = (
        (box[2] - box[0]) * (box[3] - box[1]) // (shrunk_by(shrink) ** 2 if photo.kind >= Kind.JPEG else 1)
    )
    resizing = max(_BYTES_TO_RESIZE_A_PIXEL[each.resampling] for each in passes) * (decoded + largest)
    with room_to_decode(bytes_to_decode(photo, box, shrink=shrink) + resizing):
        pixels = decode(photo, box, shrink=shrink) if decoded or _is_resized(first) else out[:0, :0]
        for moves in passes:
            pixels = _follow(pixels, moves, moves is first, out if moves is passes[-1] else None)


def _is_resized(moves: Pass) -> bool:
    return moves.resampling is not Resampling.NONE


def _first_box(moves: Pass) -> tuple[Box, int]:
    """What the first pass needs of the photo, and by how much that may be shrunk as it is decoded."""
    down, across = moves.down, moves.across
    if not _is_resized(moves):
        (top, bottom), (left, right) = _shown(down), _shown(across)
        return (top, left, bottom, right), 1
    shrink = min(down.box_length // down.resized_length, across.box_length // across.resized_length)
    if moves.resampling is Resampling.ANTIALIASED:  # the filter is left at least a factor of two to work on
        shrink //= 2
    return _box(moves), 1 if moves.resampling is Resampling.EXACT else shrink


def _box(moves: Pass) -> Box:
    top, left = moves.down.box_start, moves.across.box_start
    return top, left, top + moves.down.box_length, left + moves.across.box_length


def _follow(pixels: np.ndarray, moves: Pass, is_cut: bool, out: np.ndarray | None) -> np.ndarray:
    """`is_cut` says that `pixels` are only what this pass needs."""
    down, across = moves.down, moves.across
    if _is_resized(moves):
        top, left, bottom, right = _box(moves)
        pixels = _resized(pixels if is_cut else pixels[top:bottom, left:right], moves)
        pixels = pixels[slice(*_shown(down)), slice(*_shown(across))]
    out = np.empty((down.length, across.length, 3), pixels.dtype) if out is None else out
    if down.first == down.stop or across.first == across.stop:  # all is padding
        out.fill(0)
    else:
        _place(pixels, down, across, out)
    return out


def _shown(axis: Axis) -> tuple[int, int]:
    """Where, in the resized box, the pixels that are not padding start and stop."""
    start = axis.offset + (axis.first if axis.sign > 0 else 1 - axis.stop)
    return start, start + axis.stop - axis.first


def _resized(box: np.ndarray, moves: Pass) -> np.ndarray:
    height, width = moves.down.resized_length, moves.across.resized_length
    if moves.resampling is Resampling.ANTIALIASED and (box.shape[0] > height or box.shape[1] > width):
        return np.asarray(Image.fromarray(box).resize((width, height), Image.Resampling.BILINEAR))
    box = box.astype(np.float32) if moves.resampling is Resampling.EXACT else box
    cv2 = require("cv2")
    return cv2.resize(box, (width, height), interpolation=cv2.INTER_LINEAR)


def _place(shown: np.ndarray, down: Axis, across: Axis, out: np.ndarray) -> None:
    """Flips and pads."""
    shown, padded = shown[:: down.sign], shown.shape != out.shape
    if across.sign < 0 and not padded:
        require("cv2").flip(shown, 1, out)  # many times faster than NumPy's reversal
        return
    if padded:
        out.fill(0)
    out[down.first : down.stop, across.first : across.stop] = shown[:, :: across.sign]


def warp_exactly_into(out: np.ndarray, photo: Photo, passes: Sequence[Pass]) -> None:
    """As an array would be: all passes make one matrix for each axis, and nothing is rounded between."""
    (rows, down), (columns, across) = (_weights(passes, axis) for axis in range(2))
    if not (len(rows) and len(columns)):
        return out.fill(0)
    box = int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1
    with room_to_decode(bytes_to_decode(photo, box) + 12 * len(columns) * (2 * len(out) + _ROWS_AT_ONCE)):
        pixels, wide = decode(photo, box), np.zeros((len(out), 3 * len(columns)), np.float32)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = slice(start, start + _ROWS_AT_ONCE)
            used = pixels[np.ix_(rows[some] - box[0], columns - box[1])]
            wide += down[:, some] @ used.reshape(len(used), -1).astype(np.float32)
        turned = wide.reshape(len(out), -1, 3).swapaxes(0, 1).reshape(len(columns), -1)
        moved = (across @ turned).reshape(-1, len(out), 3).swapaxes(0, 1)
    out[...] = moved.round() if out.dtype == np.uint8 else moved


def _weights(passes: Sequence[Pass], number: int) -> tuple[np.ndarray, Any]:
    """The photo's rows or columns that the output draws on, and each new one's share of each."""
    from scipy import sparse  # slow to import

    wanted = np.arange(passes[-1][number].length)  # type: ignore[union-attr]
    matrix = sparse.eye_array(len(wanted), format="csr")
    for moves in passes[::-1]:
        old, shares = _taps(moves[number], wanted, moves.resampling is Resampling.ANTIALIASED)  # type: ignore[arg-type]
        new, tap = np.nonzero(shares)
        count, (wanted, places) = len(wanted), np.unique(old[new, tap], return_inverse=True)
        matrix = matrix @ sparse.csr_array((shares[new, tap], (new, places)), (count, len(wanted)))
    return wanted, matrix.astype(np.float32).tocsc()


def _taps(axis: Axis, new: np.ndarray, antialias: bool) -> tuple[np.ndarray, np.ndarray]:
    """For each of the `new` pixels, some old ones and their shares. It counts as resample.py does."""
    side, length = axis.resized_length, axis.box_length
    centres = ((2 * (axis.offset + axis.sign * new) + 1) * length - side)[:, None]
    reach = 2 * (max(side, length) if antialias else side)
    old = (centres - reach) // (2 * side) + 1 + np.arange(-(-reach // side))
    counted = ((new >= axis.first) & (new < axis.stop))[:, None] & (old >= 0) & (old < length)
    tent = np.maximum(reach - np.abs(centres - 2 * side * old), 0) * counted
    return axis.box_start + old, tent / np.maximum(tent.sum(axis=1, keepdims=True), 1)
