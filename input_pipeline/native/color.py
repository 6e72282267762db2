"""The edits of transforms/edits.py, made in place on bytes. Pictures are (rows, channels * columns)."""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from input_pipeline.native.binding import Edit
from input_pipeline.native.compiler import (
    Integer,
    address,
    array_at,
    clipped,
    compiled,
    copy_bytes,
    operation,
    take,
    times_plus,
    zeros,
)
from input_pipeline.native.warp import move_blended, move_nearest

# Edits that change each pixel by itself, in place. `values` are a picture's bytes, end to end.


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
def mean_gray(values: ndarray, channels: int, factor: np.float32, scratch: ndarray) -> float:
    """Of the picture as it would be with its brightness scaled. Each channel is summed where it lies."""
    (sums, _), most = (
        zeros(scratch, (2, _SUMS), np.uint32),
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
def gray(values: ndarray) -> None:
    """Gives every channel the gray of `tf.image.rgb_to_grayscale`, with the same roundings."""
    level = np.float32(1 / 255)
    for x in range(len(values) // 3):
        red, green, blue = _pixel(values, x)
        luma = red * level * np.float32(0.2989) + green * level * _GREEN + blue * level * _BLUE
        value = luma * np.float32(255.5)
        _put(values, x, value, value, value)


@compiled
def jitter(values: ndarray, channels: int, amounts: ndarray, scratch: ndarray) -> None:
    """As transforms/color.py has it, rounded at the end."""
    brightness, contrast, saturation = _ONE + amounts[0], _ONE + amounts[1], _ONE + amounts[2]
    shift = np.float32((1 - contrast) * mean_gray(values, channels, brightness, scratch) if amounts[1] else 0)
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
def spread(values: ndarray, channels: int, equalize: bool, scratch: ndarray) -> None:
    """Each channel's levels, to reach from black to white; or with `equalize`, to be equally common."""
    counts, scratch = zeros(scratch, (3, 256), np.int32)
    tables, scratch = take(scratch, (3, 256), np.uint8)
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


# Edits that blend each pixel with its neighbours, in place. Pictures are (rows, channels * columns).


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
def sharpen(image: ndarray, channels: int, factor: np.float32, scratch: ndarray) -> None:
    """Away from a smoothed copy, in which a pixel counts 5 and its neighbours 1. The border stays."""
    sums, scratch = take(scratch, image.shape[1], np.uint16)
    old, scratch = take(scratch, image.shape, np.uint8)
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
def blur(image: ndarray, channels: int, radius: np.float32, scratch: ndarray) -> None:
    """A box filter three times across, then three times down. Pixels at the edge reach on for ever."""
    (height, size), whole = image.shape, int(radius)
    inner = np.int32((1 << _BITS) / (2 * radius + 1))
    outer, margin = np.int32(((1 << _BITS) - (2 * whole + 1) * inner) // 2), (whole + 1) * channels
    is_narrow = whole <= 1 and size >= _LANES
    sums, scratch = take(scratch, size, np.uint16)
    weights, scratch = take(scratch, (3, _LANES), np.uint16)
    for x in range(_LANES):
        weights[0, x], weights[1, x], weights[2, x] = 0xFFFF * whole, min(inner, 0xFFFF), outer
    line, scratch = take(scratch, size + 2 * margin, np.uint8)
    other, scratch = take(scratch, image.shape, np.uint8)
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


# The edits of transforms/edits.py, made in place on bytes. Pictures are (rows, channels * columns).


_SPARE_BYTES = 1 << 13


@compiled
def edit_image(scratch: ndarray, n: int, images: ndarray, channels: int, table: ndarray) -> None:
    """It raises only before it has changed anything. `channels` is at most 4."""
    image, most = images[n], 0
    for row in table[n]:
        most = max(most, math.ceil(row[1]) if int(row[0]) == Edit.BLUR else 0)
    height, width = len(image), image.shape[1] // channels
    scratch, _ = take(scratch, 4 * (height + 12) * (width + 4 + 2 * most) + _SPARE_BYTES, np.uint8)
    fill, scratch = take(scratch, channels, np.uint8)
    for row in table[n]:
        kind, amounts = int(row[0]), row[1:]
        if kind == Edit.MOVE_NEAREST:
            fill.fill(np.uint8(amounts[6]))
            move_nearest(image, fill, amounts, scratch)
        elif kind == Edit.MOVE_BILINEAR or kind == Edit.MOVE_BICUBIC:
            fill.fill(np.uint8(amounts[6]))
            move_blended(image, fill, amounts, kind == Edit.MOVE_BICUBIC, scratch)
        elif kind == Edit.SHARPNESS:
            sharpen(image, channels, amounts[0], scratch)
        elif kind == Edit.BLUR:
            blur(image, channels, amounts[0], scratch)
        elif kind == Edit.FILL:
            _fill(image, channels, amounts)
        elif kind != Edit.NOTHING:
            _recolor(kind, array_at(address(image), image.size, np.uint8), channels, amounts, scratch)


@compiled
def edit_label_map(scratch: ndarray, n: int, maps: ndarray, fill: ndarray, table: ndarray) -> None:
    """Applies the moves among row n of `table` to label map n. `fill` is the bytes of a pixel in a gap."""
    for row in table[n]:
        if Edit.MOVE_NEAREST <= int(row[0]) <= Edit.MOVE_BICUBIC:
            move_nearest(maps[n], fill, row[1:], scratch)


@compiled
def _fill(image: ndarray, channels: int, amounts: ndarray) -> None:
    height, width = int(amounts[2]), int(amounts[3])
    top, left = int(amounts[0]) - height // 2, int(amounts[1]) - width // 2
    for y in range(max(top, 0), min(top + height, len(image))):
        for x in range(channels * max(left, 0), min(channels * (left + width), image.shape[1])):
            image[y, x] = amounts[4]


@compiled
def _recolor(kind: int, values: ndarray, channels: int, amounts: ndarray, scratch: ndarray) -> None:
    amount = amounts[0]
    if kind == Edit.AUTO_CONTRAST or kind == Edit.EQUALIZE:
        spread(values, channels, kind == Edit.EQUALIZE, scratch)
    elif kind == Edit.POSTERIZE:
        kept = np.uint8(256 - int(amount))
        for x in range(len(values)):
            values[x] &= kept
    elif kind == Edit.SOLARIZE:
        least = np.int16(math.ceil(amount))
        for x in range(len(values)):
            values[x] = values[x] if values[x] < least else 255 - values[x]
    elif kind == Edit.SOLARIZE_ADD:
        added = np.uint8(amount)
        for x in range(len(values)):
            values[x] += added if values[x] < 128 else np.uint8(0)
    elif kind == Edit.SCALE_ABOUT:
        scale_about(values, amount, amounts[1])
    elif kind == Edit.CONTRAST:
        scale_about(values, amount, np.float32(round(mean_gray(values, channels, np.float32(1), scratch))))
    elif kind == Edit.JITTER:
        jitter(values, channels, amounts, scratch)
    elif kind == Edit.COLOR and channels == 3:
        color(values, amount)
    elif kind == Edit.GRAY and channels == 3:
        gray(values)
