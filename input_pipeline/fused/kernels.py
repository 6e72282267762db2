"""The loops, compiled by Numba on first use and cached on disk.

Images are (N, H, W * C). `axes` is (N, 2, 7): for the rows and for the columns, `program.Axis`.
`centre` and `scale` have a value for each element of an output row.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy import ndarray


def _compiled(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(function, nogil=True, cache=True, error_model="numpy")
    except RuntimeError:  # no folder can take the cache
        return numba.njit(function, nogil=True, error_model="numpy")


@_compiled
def normalize(images: ndarray, centre: ndarray, scale: ndarray, out: ndarray) -> None:
    for n in range(len(images)):
        for y in range(images.shape[1]):
            for x in range(images.shape[2]):
                out[n, y, x] = (np.float32(images[n, y, x]) - centre[x]) * scale[x]


@_compiled
def crop(
    images: ndarray, axes: ndarray, channels: int, centre: ndarray, scale: ndarray, out: ndarray
) -> None:
    """Crops and flips a row of bytes, then normalizes it."""
    row, step = np.empty(out.shape[2], np.uint8), np.uint64(channels)
    for n in range(len(images)):
        down, across = axes[n, 0], axes[n, 1]
        # Unsigned, or each index would be checked for wrapping round, and nothing vectorized.
        first, count = np.uint64(across[2] * channels), np.uint64((across[3] - across[2]) * channels)
        start = np.uint64((across[0] + across[1] * across[2]) * channels)
        for x in range(len(row)):
            row[x] = 0
        for y in range(out.shape[1]):
            if not down[2] <= y < down[3]:
                for x in range(len(row)):
                    out[n, y, x] = (np.float32(0) - centre[x]) * scale[x]
                continue
            old = np.uint64(down[0] + y)
            if across[1] > 0:
                for at in range(count):
                    row[first + at] = images[n, old, start + at]
            elif channels == 3:
                for pixel in range(count // step):
                    at = pixel * np.uint64(3)
                    for channel in range(np.uint64(3)):
                        row[first + at + channel] = images[n, old, start - at + channel]
            else:
                for channel in range(step):
                    for pixel in range(count // step):
                        row[first + pixel * step + channel] = images[n, old, start - pixel * step + channel]
            for x in range(len(row)):
                out[n, y, x] = (np.float32(row[x]) - centre[x]) * scale[x]


@_compiled
def _taps(axis: ndarray, at: int) -> tuple[int, int, np.float32, np.float32]:
    """The two old pixels that make up a new one, and their weights."""
    if not axis[2] <= at < axis[3]:
        return axis[4], axis[4], np.float32(0), np.float32(0)
    start, length, side = axis[4], axis[5], axis[6]
    # Counted in 1 / (2 * side) of a pixel, as in resample.py.
    centre = max((2 * (axis[0] + axis[1] * at) + 1) * length - side, 0)
    before, share = centre // (2 * side), np.float32(centre % (2 * side) / (2 * side))
    return start + before, start + min(before + 1, length - 1), np.float32(1) - share, share


@_compiled
def resize(
    images: ndarray, axes: ndarray, channels: int, centre: ndarray, scale: ndarray, out: ndarray
) -> None:
    """Resizes, crops, flips and normalizes: across each old row, then down."""
    size = out.shape[2]
    places, weights = np.empty((2, size), np.uint32), np.empty((2, size), np.float32)
    wide, done = np.empty((images.shape[1], size), np.float32), np.empty(images.shape[1], np.int64)
    for y in range(len(done)):
        done[y] = -1
    for n in range(len(images)):
        for pixel in range(size // channels):
            left, right, near, far = _taps(axes[n, 1], pixel)
            for channel in range(channels):
                x = pixel * channels + channel
                places[0, x], places[1, x] = left * channels + channel, right * channels + channel
                weights[0, x], weights[1, x] = near, far
        for y in range(out.shape[1]):
            above, below, near, far = _taps(axes[n, 0], y)
            for old in range(above, below + 1):
                if done[old] != n:
                    done[old], source, target = n, images[n, old], wide[old]
                    for x in range(size):
                        target[x] = (
                            weights[0, x] * source[places[0, x]] + weights[1, x] * source[places[1, x]]
                        )
            upper, lower, target = wide[above], wide[below], out[n, y]
            for x in range(size):
                target[x] = (near * upper[x] + far * lower[x] - centre[x]) * scale[x]


@_compiled
def blend_with_reverse(batches: ndarray, kept: ndarray) -> None:
    """In place, on (steps, rows, values), with `kept` of shape (steps, rows)."""
    one, rows = np.float32(1), batches.shape[1]
    for step in range(len(batches)):
        for row in range(rows // 2):
            ours, theirs = batches[step, row], batches[step, rows - 1 - row]
            we_keep, they_keep = kept[step, row], kept[step, rows - 1 - row]
            for x in range(len(ours)):
                a, b = ours[x], theirs[x]
                ours[x] = we_keep * a + (one - we_keep) * b
                theirs[x] = they_keep * b + (one - they_keep) * a
