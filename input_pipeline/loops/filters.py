"""Edits that blend each pixel with its neighbours, in place. Pictures are (rows, channels * columns)."""

from typing import Any

import numpy as np
from numpy import ndarray

from input_pipeline.loops.compiling import compiled
from input_pipeline.loops.machine import address, copy_bytes, operation
from input_pipeline.loops.space import take
from input_pipeline.loops.tones import as_byte

_BITS = 16  # of a weight
_LANES = 32
_BYTES, _WORDS, _WIDE = (f"<{_LANES} x i{bits}>" for bits in (8, 16, 32))

# Sums keep six more bits through their weights. Those are loaded every time, as the compiler would
# otherwise widen them ahead of the loop, and then multiply in 32 bits.
_box_lanes = operation(
    "box_lanes",
    "*left, *middle, *right, *before, *after, *to, *weights",
    "".join(
        f"""
        %{name}_bytes = load {_BYTES}, ptr %{name}, align 1
        %{name}s = zext {_BYTES} %{name}_bytes to {_WORDS}"""
        for name in ("left", "middle", "right", "before", "after")
    )
    + "".join(
        f"""
        %at_{name} = getelementptr {_WORDS}, ptr %weights, i64 {n}
        %{name}s = load volatile {_WORDS}, ptr %at_{name}, align 2"""
        for n, name in enumerate(("used", "inner", "outer"))
    )
    + f"""
    %sides = add {_WORDS} %lefts, %rights
    %used_sides = and {_WORDS} %sides, %useds
    %inner_sum = add {_WORDS} %middles, %used_sides
    %outer_sum = add {_WORDS} %befores, %afters"""
    + "".join(
        f"""
        %{name}_fine = shl {_WORDS} %{name}_sum, splat (i16 6)
        %{name}_wide = zext {_WORDS} %{name}_fine to {_WIDE}
        %{name}_weight = zext {_WORDS} %{name}s to {_WIDE}
        %{name}_product = mul {_WIDE} %{name}_wide, %{name}_weight
        %{name}_high = lshr {_WIDE} %{name}_product, splat (i32 {_BITS})
        %{name}_share = trunc {_WIDE} %{name}_high to {_WORDS}"""
        for name in ("inner", "outer")
    )
    + f"""
    %total = add {_WORDS} %inner_share, %outer_share
    %rounded = add {_WORDS} %total, splat (i16 33)
    %levels = lshr {_WORDS} %rounded, splat (i16 6)
    %new = trunc {_WORDS} %levels to {_BYTES}
    store {_BYTES} %new, ptr %to, align 1""",
)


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
    is_narrow = whole <= 1 and size >= _LANES
    sums, space = take(space, size, np.uint16)
    weights, space = take(space, (3, _LANES), np.uint16)
    for x in range(_LANES):
        weights[0, x], weights[1, x], weights[2, x] = 0xFFFF * whole, min(inner, 0xFFFF), outer
    line, space = take(space, size + 2 * margin, np.uint8)
    other, space = take(space, image.shape, np.uint8)
    for y in range(height):
        for time in range(3):
            copy_bytes(line[margin:], other[y] if time else image[y], size)
            for x in range(margin):
                line[margin - 1 - x] = line[margin - 1 - x + channels]
                line[margin + size + x] = line[margin + size + x - channels]
            if is_narrow:
                taps = line[channels:], line[margin:], line[2 * margin - channels :]
                _narrow_box(taps, line, line[2 * margin :], weights, other[y])
                continue
            for tap in range(2 * whole + 1):
                _add(sums, line[(tap + 1) * channels :], tap == 0)
            _weigh(sums, inner, line, line[2 * margin :], outer, other[y])
    for time in range(3):
        old, new = (image, other) if time == 1 else (other, image)
        for y in range(height):
            before, after = old[max(y - whole - 1, 0)], old[min(y + whole + 1, height - 1)]
            if is_narrow:
                taps = old[max(y - 1, 0)], old[y], old[min(y + 1, height - 1)]
                _narrow_box(taps, before, after, weights, new[y])
                continue
            for tap in range(-whole, whole + 1):
                _add(sums, old[min(max(y + tap, 0), height - 1)], tap == -whole)
            _weigh(sums, inner, before, after, outer, new[y])


@compiled
def _narrow_box(taps: Any, before: ndarray, after: ndarray, weights: ndarray, out: ndarray) -> None:
    """The usual sigmas need three taps at most, and then everything fits 16-bit lanes."""
    left, middle, right = address(taps[0]), address(taps[1]), address(taps[2])
    first, last, to = address(before), address(after), address(out)
    for start in range(0, len(out), _LANES):
        x = min(start, len(out) - _LANES)
        _box_lanes(left + x, middle + x, right + x, first + x, last + x, to + x, weights)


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
