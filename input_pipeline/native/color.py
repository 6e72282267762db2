"""Kernels that apply each `binding.Edit` in place to a uint8 image. transforms/edits.py defines the results.

An edit that treats each pixel separately takes `values`, which is the image's bytes as a flat array.
"""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from input_pipeline.native.binding import BLUR_BITS, Edit
from input_pipeline.native.compiler import (
    Integer,
    address,
    array_at,
    clipped,
    compiled,
    copy_bytes,
    multiply_add,
    take,
    zeros,
)
from input_pipeline.native.warp import move_blended, move_nearest

Color = tuple[np.float32, np.float32, np.float32]

_RED, _GREEN, _BLUE = np.float32(0.299), np.float32(0.587), np.float32(0.114)  # Each one's share of gray.
_BLACK, _HALF, _ONE, _THREE_HALVES, _WHITE = map(np.float32, (0, 0.5, 1, 1.5, 255))
_SUMS = 3 * 128  # A mean uses this many running sums. As a multiple of 3, it keeps each to one channel.
_SPARE_BYTES = 1 << 13  # This much scratch covers an edit's tables and alignment.


@compiled
def edit_image(scratch: ndarray, n: int, images: ndarray, channels: int, table: ndarray) -> None:
    """Applies the edits in row n of `table` to image n, which has at most four channels.

    It raises if `scratch` is too small, but only before it has changed anything, so it can be tried again.
    """
    image = images[n]
    max_radius = 0
    for row in table[n]:
        if int(row[0]) == Edit.BLUR:
            max_radius = max(max_radius, math.ceil(row[1]))
    height, width = len(image), image.shape[1] // channels
    # This is enough for any edit, so no later `take` raises.
    scratch, _ = take(scratch, 4 * (height + 12) * (width + 4 + 2 * max_radius) + _SPARE_BYTES, np.uint8)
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
            _sharpen(image, channels, amounts[0], scratch)
        elif kind == Edit.BLUR:
            _blur(image, channels, amounts, scratch)
        elif kind == Edit.FILL:
            _fill_box(image, channels, amounts)
        elif kind != Edit.NOTHING:
            _recolor(kind, array_at(address(image), image.size, np.uint8), channels, amounts, scratch)


@compiled
def edit_label_map(scratch: ndarray, n: int, maps: ndarray, fill: ndarray, table: ndarray) -> None:
    """Applies the moves among row n of `table` to label map n. `fill` is the bytes of a pixel in a gap."""
    for row in table[n]:
        if Edit.MOVE_NEAREST <= int(row[0]) <= Edit.MOVE_BICUBIC:
            move_nearest(maps[n], fill, row[1:], scratch)


@compiled
def _fill_box(image: ndarray, channels: int, amounts: ndarray) -> None:
    height, width = int(amounts[2]), int(amounts[3])
    top, left = int(amounts[0]) - height // 2, int(amounts[1]) - width // 2
    for y in range(max(top, 0), min(top + height, len(image))):
        for x in range(channels * max(left, 0), min(channels * (left + width), image.shape[1])):
            image[y, x] = amounts[4]


@compiled
def _recolor(kind: int, values: ndarray, channels: int, amounts: ndarray, scratch: ndarray) -> None:
    """Applies an edit that changes a pixel without regard to its place or its neighbours."""
    amount = amounts[0]
    if kind == Edit.AUTO_CONTRAST or kind == Edit.EQUALIZE:
        _spread_levels(values, channels, kind == Edit.EQUALIZE, scratch)
    elif kind == Edit.POSTERIZE:
        kept_bits = np.uint8(256 - int(amount))
        for x in range(len(values)):
            values[x] &= kept_bits
    elif kind == Edit.SOLARIZE:
        threshold = np.int16(math.ceil(amount))
        for x in range(len(values)):
            values[x] = values[x] if values[x] < threshold else 255 - values[x]
    elif kind == Edit.SOLARIZE_ADD:
        added = np.uint8(amount)
        for x in range(len(values)):
            values[x] += added if values[x] < 128 else np.uint8(0)
    elif kind == Edit.SCALE_ABOUT:
        _scale_about(values, amount, amounts[1])
    elif kind == Edit.CONTRAST:
        _scale_about(values, amount, np.float32(round(_mean_gray(values, channels, np.float32(1), scratch))))
    elif kind == Edit.JITTER:
        _jitter(values, channels, amounts, scratch)
    elif kind == Edit.COLOR and channels == 3:
        _scale_saturation(values, amount)
    elif kind == Edit.GRAY and channels == 3:
        _make_gray(values)


@compiled
def _as_byte(value: np.float32) -> Integer:
    """Clips to 0 to 255, and rounds down."""
    return np.uint8(np.int32(clipped(value)))


@compiled
def _get_pixel(values: ndarray, x: int) -> Color:
    at, one = np.uint64(3 * x), np.uint64(1)
    return np.float32(values[at]), np.float32(values[at + one]), np.float32(values[at + one + one])


@compiled
def _set_pixel(values: ndarray, x: int, red: np.float32, green: np.float32, blue: np.float32) -> None:
    at, one = np.uint64(3 * x), np.uint64(1)
    values[at], values[at + one], values[at + one + one] = _as_byte(red), _as_byte(green), _as_byte(blue)


@compiled
def _gray(red: np.float32, green: np.float32, blue: np.float32) -> np.float32:
    return multiply_add(_RED, red, multiply_add(_GREEN, green, _BLUE * blue))


@compiled
def _scale_about(values: ndarray, factor: np.float32, level: np.float32) -> None:
    """Multiplies each value's distance from `level` by `factor`."""
    for x in range(len(values)):
        values[x] = _as_byte(level + factor * (np.float32(values[x]) - level))


@compiled
def _mean_gray(values: ndarray, channels: int, brightness: np.float32, scratch: ndarray) -> float:
    """Returns the mean gray that the image would have if it were multiplied by `brightness` and clipped.

    The loop stays in integers: it sums the values that would not be clipped, and counts the others.
    """
    totals, _ = zeros(scratch, (2, _SUMS), np.uint32)
    sums, clipped_counts = totals[0], totals[1]
    max_unclipped = np.uint8(min(255 / float(brightness), 255) if brightness else 255)
    for start in range(0, len(values), _SUMS):
        chunk = values[start : start + _SUMS]
        for x in range(len(chunk)):
            sums[x] += chunk[x] if chunk[x] <= max_unclipped else np.uint8(0)
            clipped_counts[x] += chunk[x] > max_unclipped
    total = 0.0
    for x in range(_SUMS):
        weight = 3 * (_RED, _GREEN, _BLUE)[x % 3] if channels == 3 else 1.0
        total += weight * (np.float64(brightness) * sums[x] + 255.0 * clipped_counts[x])
    return total / len(values)


@compiled
def _scale_saturation(values: ndarray, factor: np.float32) -> None:
    """Multiplies each channel's distance from the pixel's rounded gray by `factor`."""
    for x in range(len(values) // 3):
        red, green, blue = _get_pixel(values, x)
        gray = np.float32(np.int32(_gray(red, green, blue) + _HALF))
        red = gray + factor * (red - gray)
        green = gray + factor * (green - gray)
        blue = gray + factor * (blue - gray)
        _set_pixel(values, x, red, green, blue)


@compiled
def _make_gray(values: ndarray) -> None:
    """Gives every channel the gray of `tf.image.rgb_to_grayscale`, with the same roundings."""
    level = np.float32(1 / 255)
    for x in range(len(values) // 3):
        red, green, blue = _get_pixel(values, x)
        luma = red * level * np.float32(0.2989) + green * level * _GREEN + blue * level * _BLUE
        value = luma * np.float32(255.5)
        _set_pixel(values, x, value, value, value)


@compiled
def _jitter(values: ndarray, channels: int, amounts: ndarray, scratch: ndarray) -> None:
    """Changes brightness, contrast, saturation and hue in turn. It clips after each, but rounds only once.

    An image that is not RGB gets only the first two.
    """
    brightness, contrast, saturation = _ONE + amounts[0], _ONE + amounts[1], _ONE + amounts[2]
    shift = np.float32(0)  # Adding this keeps the mean gray in place when the contrast is scaled.
    if amounts[1]:
        shift = np.float32((1 - contrast) * _mean_gray(values, channels, brightness, scratch))
    if channels != 3:
        for x in range(len(values)):
            values[x] = _as_byte(contrast * clipped(brightness * np.float32(values[x])) + shift + _HALF)
        return
    # Hue is a rotation about the gray axis. Each new channel is a weighted sum of itself, the channel ahead
    # of it and the one behind it, in the cycle of red, green and blue.
    cos, sin = math.cos(amounts[3]), math.sin(amounts[3]) / math.sqrt(3)
    own = np.float32(cos + (1 - cos) / 3)
    ahead = np.float32((1 - cos) / 3 - sin)
    behind = np.float32((1 - cos) / 3 + sin)
    # Brightness and contrast make one linear function, which is capped at what the contrast makes of white.
    slope = brightness * contrast
    cap = clipped(contrast * _WHITE + shift)
    for x in range(len(values) // 3):
        r, g, b = _get_pixel(values, x)
        color = _linear(r, slope, shift, cap), _linear(g, slope, shift, cap), _linear(b, slope, shift, cap)
        r, g, b = _scale_color(color, saturation, (_ONE - saturation) * _gray(*color))
        red = multiply_add(own, r, multiply_add(ahead, g, multiply_add(behind, b, _HALF)))
        green = multiply_add(own, g, multiply_add(ahead, b, multiply_add(behind, r, _HALF)))
        # The rotation keeps the channels' sum, which gives blue. Each channel has a half added, to round it.
        _set_pixel(values, x, red, green, r + g + b + _THREE_HALVES - red - green)


@compiled
def _linear(value: np.float32, slope: np.float32, shift: np.float32, cap: np.float32) -> np.float32:
    """Returns `slope * value + shift`, clipped to between 0 and `cap`."""
    new = multiply_add(slope, value, shift)
    new = new if new < cap else cap
    return new if new > _BLACK else _BLACK


@compiled
def _scale_color(color: Color, factor: np.float32, shift: np.float32) -> Color:
    red, green, blue = color
    return (
        clipped(multiply_add(factor, red, shift)),
        clipped(multiply_add(factor, green, shift)),
        clipped(multiply_add(factor, blue, shift)),
    )


@compiled
def _spread_levels(values: ndarray, channels: int, equalize: bool, scratch: ndarray) -> None:
    """Stretches each channel's levels from black to white, or with `equalize` flattens its histogram.

    A gray image is also counted in three histograms, because adding to one count twice in a row stalls.
    """
    counts, scratch = zeros(scratch, (3, 256), np.int32)
    tables, scratch = take(scratch, (3, 256), np.uint8)
    triples, one = len(values) // 3, np.uint64(1)
    for x in range(triples):
        at = np.uint64(3 * x)
        counts[0, values[at]] += 1
        counts[1, values[at + one]] += 1
        counts[2, values[at + one + one]] += 1
    for x in range(3 * triples, len(values)):
        counts[0, values[x]] += 1
    if channels == 1:
        for level in range(256):
            counts[0, level] += counts[1, level] + counts[2, level]
    for channel in range(3):
        _fill_level_table(counts[channel % channels], len(values) // channels, equalize, tables[channel])
    for x in range(triples):
        at = np.uint64(3 * x)
        first, second, third = values[at], values[at + one], values[at + one + one]
        first, second, third = tables[0, first], tables[1, second], tables[2, third]
        values[at], values[at + one], values[at + one + one] = first, second, third
    for x in range(3 * triples, len(values)):
        values[x] = tables[0, values[x]]


@compiled
def _fill_level_table(counts: ndarray, total: int, equalize: bool, table: ndarray) -> None:
    """Writes each level's new value to `table`, given a histogram of `total` pixels."""
    low, high = 255, 0  # These become the darkest and brightest levels that occur.
    for level in range(256):
        if counts[level]:
            low, high = min(low, level), level
    step = (total - counts[high]) // 255  # Equalizing gives each new level this many pixels.
    darker = 0
    for level in range(256):
        if equalize:
            table[level] = min((darker + step // 2) // step, 255) if step else level
            darker += counts[level]
        else:
            table[level] = min(max(level - low, 0) * 255 // (high - low), 255) if high > low else level


@compiled
def _sharpen(image: ndarray, channels: int, factor: np.float32, scratch: ndarray) -> None:
    """Multiplies each pixel's distance from a smoothed copy by `factor`. The border stays as it is.

    Smoothing gives a pixel the weight 5 / 13, and each of its eight neighbours 1 / 13.
    """
    sums, scratch = take(scratch, image.shape[1], np.uint16)  # Each is the sum of a column of three values.
    old, scratch = take(scratch, image.shape, np.uint8)
    copy_bytes(old, image, image.size)
    for y in range(1, len(image) - 1):
        above, row, below = old[y - 1], old[y], old[y + 1]
        for x in range(len(sums)):
            sums[x] = above[x] + row[x] + below[x]
        middle, right = sums[channels:], sums[2 * channels :]
        own, out = row[channels:], image[y][channels:]
        for x in range(len(right)):
            total = np.int32(sums[x] + middle[x] + right[x] + np.uint16(4) * own[x])
            smooth = np.float32(np.int32(np.float32(total) * np.float32(1 / 13) + np.float32(0.5)))
            out[x] = _as_byte(smooth + factor * (np.float32(own[x]) - smooth))


@compiled
def _blur(image: ndarray, channels: int, amounts: ndarray, scratch: ndarray) -> None:
    """Applies a box filter three times across and then three times down, which approximates a Gaussian.

    `amounts` is as `blur_row` in transforms/edits.py gives it. The image's edges are repeated.
    """
    height, row_bytes = image.shape
    whole, weights = int(amounts[0]), (np.uint32(amounts[1]), np.uint32(amounts[2]))
    margin = (whole + 1) * channels
    sums, scratch = take(scratch, row_bytes, np.uint16)
    line, scratch = take(scratch, row_bytes + 2 * margin, np.uint8)  # This is a row with its ends repeated.
    other, scratch = take(scratch, image.shape, np.uint8)
    for y in range(height):  # The passes across go from `image` to `other`.
        for repeat in range(3):
            copy_bytes(line[margin:], other[y] if repeat else image[y], row_bytes)
            for x in range(margin):
                line[margin - 1 - x] = line[margin - 1 - x + channels]
                line[margin + row_bytes + x] = line[margin + row_bytes + x - channels]
            for tap in range(2 * whole + 1):
                _add_row(sums, line[(tap + 1) * channels :], tap == 0)
            _apply_weights(sums, line, line[2 * margin :], weights, other[y])
    for repeat in range(3):  # The passes down go back and forth, and end in `image`.
        old, new = (image, other) if repeat == 1 else (other, image)
        for y in range(height):
            for tap in range(-whole, whole + 1):
                _add_row(sums, old[min(max(y + tap, 0), height - 1)], tap == -whole)
            before, after = old[max(y - whole - 1, 0)], old[min(y + whole + 1, height - 1)]
            _apply_weights(sums, before, after, weights, new[y])


@compiled
def _add_row(sums: ndarray, row: ndarray, is_first: bool) -> None:
    for x in range(len(sums)):
        sums[x] = row[x] if is_first else sums[x] + row[x]


@compiled
def _apply_weights(sums: ndarray, before: ndarray, after: ndarray, weights: Any, out: ndarray) -> None:
    """Writes one row of a box filter, from the sums of its inner taps and its two outer taps."""
    inner, outer = weights
    for x in range(len(sums)):
        total = np.uint32(sums[x]) * inner + np.uint32(before[x] + after[x]) * outer
        out[x] = np.uint32(total + np.uint32(1 << BLUR_BITS - 1)) >> BLUR_BITS
