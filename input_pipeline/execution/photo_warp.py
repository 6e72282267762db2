"""Any photo through its warp in Python, in memory that follows the output and keeps to the budget.

native/photos.py gives the usual JPEG the same pixels: change the two together.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from input_pipeline.execution.array_warp import warp_arrays
from input_pipeline.images.decode import bytes_to_decode, decode, shrunk_by
from input_pipeline.images.photo import Box, Encoding, Photo
from input_pipeline.io.packages import require
from input_pipeline.io.resources import room_to_decode
from input_pipeline.transforms import kernels
from input_pipeline.transforms.warp import Axis, Pass, Resampling

_MOST_PIXELS_TO_ENLARGE_TO = 1 << 22  # on the way to a much smaller output
_BYTES_TO_RESIZE_A_PIXEL = {Resampling.NONE: 0, Resampling.BILINEAR: 3, Resampling.EXACT: 12}  # or else 8
_ROWS_AT_ONCE = 256


def warp_into(
    outs: Sequence[np.ndarray], photo: Photo, views: Sequence[Sequence[Pass]], *, may_shrink: bool = True
) -> None:
    """Pass by pass, unless one would be enormous, as when a sliver is brought to a short side."""
    usual, largest = [], 0
    for out, passes in zip(outs, views, strict=True):
        size = max(x.down.resized_length * x.across.resized_length * _is_resized(x) for x in passes)
        if size > max(_MOST_PIXELS_TO_ENLARGE_TO, photo.height * photo.width, 4 * out.size):
            warp_exactly_into(out, photo, passes)
        else:
            usual.append((out, passes, *_first_box(passes[0])))
            largest = max(largest, size)
    edges = np.array([box for _, _, box, _ in usual if box[0] < box[2] and box[1] < box[3]] or [(0, 0, 1, 1)])
    whole: Any = (*edges[:, :2].min(axis=0).tolist(), *edges[:, 2:].max(axis=0).tolist())
    shrink = min((each for *_, each in usual if may_shrink), default=1)
    decoded = (whole[2] - whole[0]) * (whole[3] - whole[1])
    decoded //= shrunk_by(shrink) ** 2 if photo.kind >= Encoding.JPEG else 1
    resizing = max(_BYTES_TO_RESIZE_A_PIXEL.get(x.resampling, 8) for passes in views for x in passes)
    with room_to_decode(bytes_to_decode(photo, whole, shrink=shrink) + resizing * (decoded + largest)):
        held = decode(photo, whole, shrink=shrink) if usual else outs[0]
        for out, passes, box, _ in usual:
            pixels = held[
                _within(box[::2], whole[::2], held.shape[0]), _within(box[1::2], whole[1::2], held.shape[1])
            ]
            for moves in passes:
                pixels = _follow(pixels, moves, moves is passes[0], out if moves is passes[-1] else None)


def _within(part: Sequence[int], whole: Sequence[int], length: int) -> slice:
    """Where `part` lies, once `whole` has been decoded to that length."""
    return slice(*(max(edge - whole[0], 0) * length // (whole[1] - whole[0]) for edge in part))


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
    return _box(moves), shrink if moves.resampling in (Resampling.BILINEAR, Resampling.ANTIALIASED) else 1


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
    if moves.resampling in (Resampling.BICUBIC, Resampling.AREA, Resampling.NEAREST):
        whole = Pass(Axis.stretched(0, box.shape[0], height), Axis.stretched(0, box.shape[1], width))
        out = np.empty((1, height, width, 3), np.uint8)
        warp_arrays(None, box[None], whole.table(1, np.int64)[None], [moves.resampling], out)
        return out[0]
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
    if any(each.resampling is Resampling.BICUBIC for each in passes):
        moved = moved.clip(0, 255)
    out[...] = moved.round() if out.dtype == np.uint8 else moved


def _weights(passes: Sequence[Pass], number: int) -> tuple[np.ndarray, Any]:
    """The photo's rows or columns that the output draws on, and each new one's share of each."""
    from scipy import sparse  # slow to import

    wanted = np.arange(passes[-1][number].length)  # type: ignore[union-attr]
    matrix = sparse.eye_array(len(wanted), format="csr")
    for moves in passes[::-1]:
        old, shares = _taps(moves[number], wanted, moves.resampling)  # type: ignore[arg-type]
        new, tap = np.nonzero(shares)
        count, (wanted, places) = len(wanted), np.unique(old[new, tap], return_inverse=True)
        matrix = matrix @ sparse.csr_array((shares[new, tap], (new, places)), (count, len(wanted)))
    return wanted, matrix.astype(np.float32).tocsc()


def _taps(axis: Axis, new: np.ndarray, resampling: Resampling) -> tuple[np.ndarray, np.ndarray]:
    """For each of the `new` pixels, some old ones and their shares."""
    side, length = axis.resized_length, axis.box_length
    centres = ((2 * (axis.offset + axis.sign * new) + 1) * length - side)[:, None]
    reach = kernels.reach(resampling, side, length, np)
    old = (centres - reach) // (2 * side) + 1 + np.arange(-(-reach // side))
    counted = ((new >= axis.first) & (new < axis.stop))[:, None] & (old >= 0) & (old < length)
    weights = kernels.weights(resampling, centres - 2 * side * old, side, length, np) * counted
    return axis.box_start + old, weights / np.maximum(weights.sum(axis=1, keepdims=True), 1)
