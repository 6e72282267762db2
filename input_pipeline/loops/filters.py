"""Edits that blend each pixel with its neighbours, in place. Pictures are (rows, channels * columns)."""

from typing import Any

import numpy as np
from numpy import ndarray

from input_pipeline.loops.compiling import compiled
from input_pipeline.loops.machine import copy_bytes
from input_pipeline.loops.space import take
from input_pipeline.loops.tones import as_byte

_BITS = 16  # of a weight
_SPARE_BITS = 6  # of the 16 that hold a sum of three bytes


@compiled
def sharpen(image: ndarray, channels: int, factor: np.float32, space: ndarray) -> None:
    """Away from a smoothed copy, in which a pixel counts 5 and its neighbours 1. The border stays."""
    sums, space = take(space, image.shape[1], np.uint16)
    old, space = take(space, image.shape, np.uint8)
    copy_bytes(old, image, image.size)
    for y in range(1, len(image) - 1):
        above, row, below = old[y - 1], old[y], old[y + 1]
        for x in range(len(sums)):
            sums[x] = above[x] + row[x] + below[x]
        middle, right, own, out = sums[channels:], sums[2 * channels :], row[channels:], image[y][channels:]
        for x in range(len(right)):
            total = np.int32(sums[x] + middle[x] + right[x] + np.uint16(4) * own[x])
            smooth = np.float32(np.int32(np.float32(total) * np.float32(1 / 13) + np.float32(0.5)))
            out[x] = as_byte(smooth + factor * (np.float32(own[x]) - smooth))


@compiled
def blur(image: ndarray, channels: int, radius: np.float32, space: ndarray) -> None:
    """A box filter three times across, then three times down. Pixels at the edge reach on for ever."""
    (height, size), whole = image.shape, int(radius)
    inner = np.int32((1 << _BITS) / (2 * radius + 1))
    outer, margin = np.int32(((1 << _BITS) - (2 * whole + 1) * inner) // 2), (whole + 1) * channels
    sums, space = take(space, size, np.uint16)
    line, space = take(space, size + 2 * margin, np.uint8)
    other, space = take(space, image.shape, np.uint8)
    for y in range(height):
        for time in range(3):
            copy_bytes(line[margin:], other[y] if time else image[y], size)
            for x in range(margin):
                line[margin - 1 - x] = line[margin - 1 - x + channels]
                line[margin + size + x] = line[margin + size + x - channels]
            if whole <= 1:
                taps = line[channels:], line[margin:], line[2 * margin - channels :]
                _narrow_box(taps, whole, inner, line, line[2 * margin :], outer, other[y])
                continue
            for tap in range(2 * whole + 1):
                _add(sums, line[(tap + 1) * channels :], tap == 0)
            _weigh(sums, inner, line, line[2 * margin :], outer, other[y])
    for time in range(3):
        old, new = (image, other) if time == 1 else (other, image)
        for y in range(height):
            before, after = old[max(y - whole - 1, 0)], old[min(y + whole + 1, height - 1)]
            if whole <= 1:
                taps = old[max(y - 1, 0)], old[y], old[min(y + 1, height - 1)]
                _narrow_box(taps, whole, inner, before, after, outer, new[y])
                continue
            for tap in range(-whole, whole + 1):
                _add(sums, old[min(max(y + tap, 0), height - 1)], tap == -whole)
            _weigh(sums, inner, before, after, outer, new[y])


@compiled
def _narrow_box(
    taps: Any, whole: int, inner: np.int32, before: ndarray, after: ndarray, outer: np.int32, out: ndarray
) -> None:
    """The usual sigmas need three taps at most, and then everything fits 16-bit lanes."""
    (left, middle, right), used = taps, np.uint16(0xFFFF if whole else 0)
    near, far = np.uint16(min(inner, 0xFFFF)), np.uint16(outer)
    for x in range(len(out)):
        sums = np.uint16(middle[x] + (np.uint16(left[x] + right[x]) & used))
        total = np.uint16(_share(sums, near) + _share(np.uint16(before[x] + after[x]), far))
        out[x] = np.uint16(total + (1 << _SPARE_BITS - 1) + 1) >> _SPARE_BITS


@compiled
def _share(value: np.uint16, weight: np.uint16) -> np.uint16:
    return np.uint16(np.uint32(np.uint32(np.uint16(value << _SPARE_BITS)) * np.uint32(weight)) >> _BITS)


@compiled
def _add(sums: ndarray, row: ndarray, is_first: bool) -> None:
    for x in range(len(sums)):
        sums[x] = row[x] if is_first else sums[x] + row[x]


@compiled
def _weigh(
    sums: ndarray, inner: np.int32, before: ndarray, after: ndarray, outer: np.int32, out: ndarray
) -> None:
    for x in range(len(sums)):
        total = np.int32(sums[x]) * inner + np.int32(before[x] + after[x]) * outer + (1 << _BITS - 1)
        out[x] = np.int32(total) >> _BITS
