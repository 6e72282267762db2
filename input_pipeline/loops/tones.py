"""Edits that change each pixel by itself, in place. `values` are a picture's bytes, end to end."""

import math

import numpy as np
from numpy import ndarray

from input_pipeline.loops.compiling import compiled
from input_pipeline.loops.machine import Integer, clipped, times_plus
from input_pipeline.loops.space import take, zeros

Colour = tuple[np.float32, np.float32, np.float32]

_RED, _GREEN, _BLUE = np.float32(0.299), np.float32(0.587), np.float32(0.114)
_BLACK, _HALF, _ONE, _THREE_HALVES, _WHITE = map(np.float32, (0, 0.5, 1, 1.5, 255))
_SUMS = 3 * 128


@compiled
def as_byte(value: np.float32) -> Integer:
    return np.uint8(np.int32(clipped(value)))


@compiled
def _pixel(values: ndarray, x: int) -> Colour:
    at, one = np.uint64(3 * x), np.uint64(1)  # unsigned, so that no index is checked for being negative
    return np.float32(values[at]), np.float32(values[at + one]), np.float32(values[at + one + one])


@compiled
def _put(values: ndarray, x: int, red: np.float32, green: np.float32, blue: np.float32) -> None:
    at, one = np.uint64(3 * x), np.uint64(1)
    values[at], values[at + one], values[at + one + one] = as_byte(red), as_byte(green), as_byte(blue)


@compiled
def _gray(red: np.float32, green: np.float32, blue: np.float32) -> np.float32:
    return times_plus(_RED, red, times_plus(_GREEN, green, _BLUE * blue))


@compiled
def _scaled(colour: Colour, factor: np.float32, shift: np.float32) -> Colour:
    red, green, blue = colour
    return (
        clipped(times_plus(factor, red, shift)),
        clipped(times_plus(factor, green, shift)),
        clipped(times_plus(factor, blue, shift)),
    )


@compiled
def scale_about(values: ndarray, factor: np.float32, level: np.float32) -> None:
    for x in range(len(values)):
        values[x] = as_byte(level + factor * (np.float32(values[x]) - level))


@compiled
def mean_gray(values: ndarray, channels: int, factor: np.float32, space: ndarray) -> float:
    """Of the picture as it would be with its brightness scaled. Each channel is summed where it lies."""
    (sums, _), most = (
        zeros(space, (2, _SUMS), np.uint32),
        np.uint8(min(255 / float(factor), 255) if factor else 255),
    )
    kept, over, total = sums[0], sums[1], 0.0
    for start in range(0, len(values), _SUMS):
        some = values[start : start + _SUMS]
        for x in range(len(some)):
            kept[x] += some[x] if some[x] <= most else np.uint8(0)
            over[x] += some[x] > most
    for x in range(_SUMS):
        share = 3 * (_RED, _GREEN, _BLUE)[x % 3] if channels == 3 else 1.0
        total += share * (np.float64(factor) * kept[x] + 255.0 * over[x])
    return total / len(values)


@compiled
def color(values: ndarray, factor: np.float32) -> None:
    for x in range(len(values) // 3):
        red, green, blue = _pixel(values, x)
        gray = np.float32(np.int32(_gray(red, green, blue) + _HALF))
        _put(
            values,
            x,
            gray + factor * (red - gray),
            gray + factor * (green - gray),
            gray + factor * (blue - gray),
        )


@compiled
def jitter(values: ndarray, channels: int, amounts: ndarray, space: ndarray) -> None:
    """As transforms/operations.py has it, rounded at the end."""
    brightness, contrast, saturation = _ONE + amounts[0], _ONE + amounts[1], _ONE + amounts[2]
    shift = np.float32((1 - contrast) * mean_gray(values, channels, brightness, space) if amounts[1] else 0)
    if channels != 3:
        for x in range(len(values)):
            values[x] = as_byte(contrast * clipped(brightness * np.float32(values[x])) + shift + _HALF)
        return
    cos, sin = math.cos(amounts[3]), math.sin(amounts[3]) / math.sqrt(3)
    own, ahead, behind = (
        np.float32(cos + (1 - cos) / 3),
        np.float32((1 - cos) / 3 - sin),
        np.float32((1 - cos) / 3 + sin),
    )
    # Brightness and contrast are one line, which stops where the first of them would reach white.
    slope, most = brightness * contrast, clipped(contrast * _WHITE + shift)
    for x in range(len(values) // 3):
        r, g, b = _pixel(values, x)
        colour = _line(r, slope, shift, most), _line(g, slope, shift, most), _line(b, slope, shift, most)
        r, g, b = _scaled(colour, saturation, (_ONE - saturation) * _gray(*colour))
        red = times_plus(own, r, times_plus(ahead, g, times_plus(behind, b, _HALF)))
        green = times_plus(own, g, times_plus(ahead, b, times_plus(behind, r, _HALF)))
        _put(values, x, red, green, r + g + b + _THREE_HALVES - red - green)  # turning keeps the sum


@compiled
def _line(value: np.float32, slope: np.float32, shift: np.float32, most: np.float32) -> np.float32:
    new = times_plus(slope, value, shift)
    new = new if new < most else most
    return new if new > _BLACK else _BLACK


@compiled
def spread(values: ndarray, channels: int, equalize: bool, space: ndarray) -> None:
    """Each channel's levels, to reach from black to white; or with `equalize`, to be equally common."""
    counts, space = zeros(space, (3, 256), np.int32)
    tables, space = take(space, (3, 256), np.uint8)
    thirds, one = len(values) // 3, np.uint64(1)
    for x in range(thirds):  # three at a time even if gray, as counting one level twice in a row stalls
        at = np.uint64(3 * x)
        counts[0, values[at]] += 1
        counts[1, values[at + one]] += 1
        counts[2, values[at + one + one]] += 1
    for x in range(3 * thirds, len(values)):
        counts[0, values[x]] += 1
    for level in range(256 if channels == 1 else 0):
        counts[0, level] += counts[1, level] + counts[2, level]
    for channel in range(3):
        _spreading(counts[channel % channels], len(values) // channels, equalize, tables[channel])
    for x in range(thirds):
        at = np.uint64(3 * x)
        first, second, third = values[at], values[at + one], values[at + one + one]
        values[at], values[at + one], values[at + one + one] = (
            tables[0, first],
            tables[1, second],
            tables[2, third],
        )
    for x in range(3 * thirds, len(values)):
        values[x] = tables[0, values[x]]


@compiled
def _spreading(counts: ndarray, total: int, equalize: bool, table: ndarray) -> None:
    low, high = 255, 0
    for level in range(256):
        low, high = (min(low, level), level) if counts[level] else (low, high)
    step, below = (total - counts[high]) // 255, 0
    for level in range(256):
        if equalize:
            table[level] = min((below + step // 2) // step, 255) if step else level
            below += counts[level]
        else:
            table[level] = min(max(level - low, 0) * 255 // (high - low), 255) if high > low else level
