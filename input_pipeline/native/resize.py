"""Kernels that resize a box of an image, to the same bytes that OpenCV on x86 and Pillow 13 give.

`down` and `across` are records of `binding.AXIS`. The kernels write only the output's valid window.
A tap is an input pixel that contributes to an output pixel.
"""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from input_pipeline.native.binding import Filter
from input_pipeline.native.compiler import (
    CACHE_LINE,
    address,
    as_word,
    compiled,
    copy_bytes,
    lanes,
    operation,
    prefetch,
    take,
)
from input_pipeline.native.normalize import prefetch_floats

_OPENCV_ONE, _PILLOW_BITS = 2048, 22  # Both libraries count their weights in integers.
_HALF = 1 << (_PILLOW_BITS - 1)
_AT_ONCE = 4  # This many pixels fill a vector.

# Resizes part of an RGB row. For each of four output pixels, it loads the two input pixels at the byte
# `places[n]`, and writes `(near * near_weight + far * far_weight) >> 4` for each channel, as int16. Each half
# of a vector makes two pixels in six of its eight lanes, so two spare numbers are written after the twelve.
#
# To stay in 16 bits, it multiplies by each weight's high bits and low four bits separately. So `weights` is
# four vectors: `near_weight >> 4`, `far_weight >> 4`, `near_weight & 15` and `far_weight & 15`.
#
# The two shuffles widen the near and the far pixels' bytes to 16 bits. Lane 32 is a zero.
_NEAR = [x for half in (0, 16) for byte in (0, 1, 2, 8, 9, 10, 0, 0) for x in (half + byte, 32)]
_FAR = [byte if byte == 32 else byte + 3 for byte in _NEAR]
_blend_across = operation(
    "blend_across",
    "*row, *places, *weights, *to",
    "%old0 = bitcast <4 x i64> zeroinitializer to <4 x i64>"
    + "".join(
        f"""
        %at_place{n} = getelementptr i64, ptr %places, i64 {n}
        %place{n} = load i64, ptr %at_place{n}
        %at_pair{n} = getelementptr i8, ptr %row, i64 %place{n}
        %pair{n} = load i64, ptr %at_pair{n}, align 1
        %old{n + 1} = insertelement <4 x i64> %old{n}, i64 %pair{n}, i32 {n}"""
        for n in range(_AT_ONCE)
    )
    + f"""
    %bytes = bitcast <4 x i64> %old4 to <32 x i8>
    %near_bytes = shufflevector <32 x i8> %bytes, <32 x i8> zeroinitializer, {lanes(_NEAR)}
    %far_bytes = shufflevector <32 x i8> %bytes, <32 x i8> zeroinitializer, {lanes(_FAR)}
    %near = bitcast <32 x i8> %near_bytes to <16 x i16>
    %far = bitcast <32 x i8> %far_bytes to <16 x i16>"""
    + "".join(
        f"""
        %at_weight{n} = getelementptr <16 x i16>, ptr %weights, i64 {n}
        %weight{n} = load <16 x i16>, ptr %at_weight{n}, align 2
        %part{n} = mul <16 x i16> %weight{n}, %{side}"""
        for n, side in enumerate(2 * ("near", "far"))
    )
    + f"""
    %high = add <16 x i16> %part0, %part1
    %low = add <16 x i16> %part2, %part3
    %carried = lshr <16 x i16> %low, splat (i16 4)
    %new = add <16 x i16> %high, %carried
    %first = shufflevector <16 x i16> %new, <16 x i16> poison, {lanes(range(8))}
    %second = shufflevector <16 x i16> %new, <16 x i16> poison, {lanes(range(8, 16))}
    %at_second = getelementptr i16, ptr %to, i64 6
    store <8 x i16> %first, ptr %to, align 2
    store <8 x i16> %second, ptr %at_second, align 2""",
)


@compiled
def box_of(down: Any, across: Any) -> tuple[int, int, int, int]:
    """Returns the top, left, height and width of the box that a warp reads."""
    return (
        as_word(down.box_start),
        as_word(across.box_start),
        as_word(down.box_length),
        as_word(across.box_length),
    )


@compiled
def _two_taps(axis: Any, at: int, length: int) -> tuple[int, np.float32]:
    """Returns the input pixel before an output pixel's centre, and the share of the next one."""
    centre = np.float32((axis.offset + axis.sign * at + 0.5) * (1 / (axis.resized_length / length)) - 0.5)
    before = math.floor(centre)
    return before, centre - np.float32(before)


@compiled
def used_by_bilinear(axis: Any) -> tuple[int, int]:
    """Returns where the input pixels that `bilinear` reads start and stop."""
    one, _ = _two_taps(axis, axis.first, axis.box_length)
    other, _ = _two_taps(axis, axis.stop - 1, axis.box_length)
    start = min(max(min(one, other), 0), axis.box_length - 1)
    return axis.box_start + start, axis.box_start + max(min(max(one, other) + 2, axis.box_length), start + 1)


@compiled
def _weights(share: np.float32) -> tuple[np.int16, np.int16]:
    """Returns OpenCV's integer weights for two taps, where the second has this share."""
    one = np.float32(_OPENCV_ONE)
    return np.int16(np.rint((np.float32(1) - share) * one)), np.int16(np.rint(share * one))


@compiled
def _blend_down(upper: ndarray, lower: ndarray, near: np.int16, far: np.int16, out: ndarray) -> None:
    """Blends two rows from `_blend_across` into bytes, and drops low bits at the same points as OpenCV."""
    for x in range(len(out)):
        above, below = np.int32(upper[x] * near) >> 16, np.int32(lower[x] * far) >> 16
        out[x] = np.uint16(np.int16(above) + np.int16(below) + 2) >> 2


@compiled
def bilinear(old: ndarray, down: Any, across: Any, out: ndarray, floats: int, scratch: ndarray) -> None:
    """Resizes an RGB image as `cv2.resize` does. `floats` is as for `prefetch_floats`.

    Each input row that is needed is resized across once, into `wide`, which holds the latest even row and the
    latest odd one. Each output row is then a blend of those two.
    """
    top, left, height, width = box_of(down, across)
    count = across.stop - across.first
    # A vector reads a few bytes past a row's end, which after the last row may not be ours.
    last_row, scratch = take(scratch, old.shape[1], np.uint8)
    copy_bytes(last_row, old[-1], old.shape[1])
    groups = -(-count // _AT_ONCE)
    places, scratch = take(scratch, groups * _AT_ONCE, np.int64)
    weights, scratch = take(scratch, (groups, 4, 16), np.int16)
    wide, scratch = take(scratch, (2, 3 * len(places) + _AT_ONCE), np.int16)
    for x in range(len(places)):
        before, share = _two_taps(across, across.first + min(x, count - 1), width)
        near, far = _weights(share if 0 <= before < width - 1 else np.float32(0))
        places[x] = 3 * (left + min(max(before, 0), width - 1))
        own = weights[x >> 2]
        first_lane = 4 * (x & 2) + 3 * (x & 1)  # A group's pixels start in the lanes 0, 3, 8 and 11.
        for lane in range(first_lane, first_lane + 3):
            own[0, lane], own[1, lane], own[2, lane], own[3, lane] = near >> 4, far >> 4, near & 15, far & 15
    even = odd = -1  # These are the input rows that `wide` holds.
    for y in range(down.first, down.stop):
        before, share = _two_taps(down, y, height)
        above, below = min(max(before, 0), height - 1), min(max(before + 1, 0), height - 1)
        for row in range(above, below + 1):
            if row != even and row != odd:
                even, odd = (even, row) if row & 1 else (row, odd)
                source = address(last_row if top + row == len(old) - 1 else old[top + row])
                target = address(wide[row & 1])
                for at in range(3 * left, 3 * (left + width), CACHE_LINE):  # Fetches the row after next.
                    prefetch(source + 2 * old.shape[1] + at)
                for n in range(groups):
                    _blend_across(
                        source, address(places) + 32 * n, address(weights) + 128 * n, target + 24 * n
                    )
        prefetch_floats(floats, y, out.shape[1])
        near, far = _weights(share)
        _blend_down(wide[above & 1], wide[below & 1], near, far, out[y][3 * across.first : 3 * across.stop])


@compiled
def _share(filter_: int, distance: float, scale: float) -> float:
    """Returns the weight of an input pixel at this distance. `scale` input pixels make one output pixel."""
    if filter_ == Filter.AREA:
        return min(max((scale + 1) / 2 - distance, 0.0), scale, 1.0)
    t = distance * (1 / max(scale, 1.0)) if filter_ != Filter.BILINEAR else distance
    if filter_ == Filter.BICUBIC:
        return (1.5 * t - 2.5) * t * t + 1 if t < 1 else (0.5 - 0.5 * t) * (min(t, 2.0) - 2) ** 2
    return max(1 - t, 0.0)


@compiled
def _taps(axis: Any, length: int, filter_: int, scratch: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    """Returns the taps of each valid output pixel along an axis with `length` input pixels.

    Returns:
        Where each output pixel's taps start and stop; their weights, which have _PILLOW_BITS binary places
        and sum to about one; and the rest of `scratch`.
    """
    scale = length / axis.resized_length
    reach = 1.0 if filter_ == Filter.BILINEAR else max(scale, 1.0)
    if filter_ == Filter.BICUBIC:
        reach *= 2
    spans, scratch = take(scratch, (axis.stop - axis.first, 2), np.int64)
    weights, scratch = take(scratch, (len(spans), 2 * math.ceil(reach) + 1), np.int32)
    shares, _ = take(scratch, weights.shape[1], np.float64)
    for new in range(len(spans)):
        place = axis.offset + axis.sign * (axis.first + new)
        centre = (place + 0.5) * scale
        start, stop = max(int(centre - reach + 0.5), 0), min(int(centre + reach + 0.5), length)
        spans[new, 0], spans[new, 1] = start, stop
        total = 0.0
        for tap in range(stop - start):
            shares[tap] = _share(filter_, abs(start + tap - centre + 0.5), scale)
            total += shares[tap]
        for tap in range(stop - start):  # A half rounds away from zero.
            weights[new, tap] = int(
                math.copysign(0.5, shares[tap]) + shares[tap] / total * (1 << _PILLOW_BITS)
            )
    return spans, weights, scratch


@compiled
def _as_byte(total: int) -> int:
    """Converts a weighted sum to a byte. Sums start at _HALF, so that this rounds to the nearest level."""
    return min(max(total >> _PILLOW_BITS, 0), 255)


@compiled
def _filter_across(row: ndarray, channels: int, spans: ndarray, weights: ndarray, out: ndarray) -> None:
    """Resizes one row, with the spans and weights from `_taps`."""
    if channels == 3:
        for x in range(len(spans)):
            red = green = blue = _HALF
            for tap in range(spans[x, 1] - spans[x, 0]):
                at, weight = np.uint64(3 * (spans[x, 0] + tap)), weights[x, tap]
                red += row[at] * weight
                green += row[at + np.uint64(1)] * weight
                blue += row[at + np.uint64(2)] * weight
            out[3 * x], out[3 * x + 1], out[3 * x + 2] = _as_byte(red), _as_byte(green), _as_byte(blue)
        return
    for channel in range(channels):
        for x in range(len(spans)):
            total = _HALF
            for tap in range(spans[x, 1] - spans[x, 0]):
                total += row[channels * (spans[x, 0] + tap) + channel] * weights[x, tap]
            out[channels * x + channel] = _as_byte(total)


@compiled
def _filter_down(rows: ndarray, start: int, weights: ndarray, sums: ndarray, out: ndarray) -> None:
    """Blends `rows` into one. It reads as many bytes as there are `sums`, from the byte `start`."""
    sums.fill(_HALF)
    for tap in range(len(rows)):
        row, weight = rows[tap][start:], weights[tap]
        for x in range(len(sums)):
            sums[x] += row[x] * weight
    for x in range(len(sums)):
        out[x] = _as_byte(sums[x])


@compiled
def filtered(
    old: ndarray, channels: int, down: Any, across: Any, filter_: int, out: ndarray, scratch: ndarray
) -> None:
    """Resizes as Pillow does: one axis after the other, in Pillow's order, rounding in between."""
    top, left, height, width = box_of(down, across)
    is_down_first = height - down.resized_length > max(2 * (width - across.resized_length), 0)
    columns, across_weights, scratch = _taps(across, width, filter_, scratch)
    rows, down_weights, scratch = _taps(down, height, filter_, scratch)
    sums, scratch = take(scratch, channels * (width if is_down_first else len(columns)), np.int32)
    between, scratch = take(scratch, (1 if is_down_first else height, len(sums)), np.uint8)
    if not is_down_first:  # After a flip, the last output row has the first input rows.
        for y in range(min(rows[0, 0], rows[-1, 0]), max(rows[0, 1], rows[-1, 1])):
            _filter_across(old[top + y][channels * left :], channels, columns, across_weights, between[y])
    for y in range(len(rows)):
        start, stop = rows[y, 0], rows[y, 1]
        target = out[down.first + y][channels * across.first :]
        if is_down_first:
            _filter_down(old[top + start : top + stop], channels * left, down_weights[y], sums, between[0])
            _filter_across(between[0], channels, columns, across_weights, target)
        else:
            _filter_down(between[start:stop], np.int64(0), down_weights[y], sums, target)


@compiled
def _exact_taps(axis: Any, at: int) -> tuple[int, int, np.float32, np.float32]:
    """Returns the two input pixels that make up an output pixel, and their weights, which are 0 in a gap."""
    start, length, side = as_word(axis.box_start), as_word(axis.box_length), as_word(axis.resized_length)
    if not axis.first <= at < axis.stop:
        return start, start, np.float32(0), np.float32(0)
    # The centre is counted in 1 / (2 * side) of a pixel, as in transforms/resample.py.
    centre = max((2 * (axis.offset + axis.sign * at) + 1) * length - side, 0)
    before, share = centre // (2 * side), np.float32(centre % (2 * side) / (2 * side))
    return start + before, start + min(before + 1, length - 1), np.float32(1) - share, share


@compiled
def exact(
    old: ndarray, channels: int, down: Any, across: Any, scaling: ndarray, out: ndarray, scratch: ndarray
) -> None:
    """Resizes bilinearly in float32 and scales the result, without rounding. It writes all of `out`.

    It uses `wide` as `bilinear` does. `scaling` is as in normalize.py, and must cover a whole row of `out`.
    """
    size = out.shape[1]
    centre, scale = scaling[0], scaling[1]
    places, scratch = take(scratch, (2, size), np.uint32)
    weights, scratch = take(scratch, (2, size), np.float32)
    wide, scratch = take(scratch, (2, size), np.float32)
    for pixel in range(size // channels):
        left, right, near, far = _exact_taps(across, pixel)
        for channel in range(channels):
            x = pixel * channels + channel
            places[0, x], places[1, x] = left * channels + channel, right * channels + channel
            weights[0, x], weights[1, x] = near, far
    even = odd = -1  # These are the input rows that `wide` holds.
    for y in range(len(out)):
        above, below, near, far = _exact_taps(down, y)
        for row in range(above, below + 1):
            if row != even and row != odd:
                even, odd = (even, row) if row & 1 else (row, odd)
                source, target = old[row], wide[row & 1]
                for x in range(size):
                    target[x] = weights[0, x] * source[places[0, x]] + weights[1, x] * source[places[1, x]]
        upper, lower, target = wide[above & 1], wide[below & 1], out[y]
        for x in range(size):
            target[x] = (near * upper[x] + far * lower[x] - centre[x]) * scale[x]
