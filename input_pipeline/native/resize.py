"""One pass of a warp over a picture, with the very bytes that OpenCV and Pillow give.

Pictures are (rows, channels * columns). A `box` is the top, left, height and width of what is resized.
`down` and `across` say which of the resized pixels are wanted, as a warp's `Axis` does.
"""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from input_pipeline.native.compiler import CACHE_LINE, address, compiled, lanes, operation, prefetch, take

Box = tuple[int, int, int, int]

NONE, BILINEAR, ANTIALIASED, EXACT, BICUBIC, AREA, NEAREST = range(1, 8)  # as `Resampling` has them

_OPENCV_ONE, _PILLOW_BITS = 2048, 22  # each counts its weights in whole numbers
_HALF = 1 << (_PILLOW_BITS - 1)
_AT_ONCE = 4  # pixels

# For each of four new pixels: loads two old ones that lie side by side, and blends each channel. It stays in
# 16 bits by taking each weight's low four bits apart, and each half of a vector makes two pixels.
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
def _two_taps(axis: Any, at: int, length: int) -> tuple[int, np.float32]:
    """The old pixel before a new one's centre, and the share of the next."""
    centre = np.float32((axis.offset + axis.sign * at + 0.5) * (1 / (axis.resized_length / length)) - 0.5)
    before = math.floor(centre)
    return before, centre - np.float32(before)


@compiled
def used_by_bilinear(axis: Any) -> tuple[int, int]:
    """Where the old pixels that are read start and stop."""
    one, other = (
        _two_taps(axis, axis.first, axis.box_length)[0],
        _two_taps(axis, axis.stop - 1, axis.box_length)[0],
    )
    start = min(max(min(one, other), 0), axis.box_length - 1)
    return axis.box_start + start, axis.box_start + max(min(max(one, other) + 2, axis.box_length), start + 1)


@compiled
def _weights(share: np.float32) -> tuple[np.int16, np.int16]:
    one = np.float32(_OPENCV_ONE)
    return np.int16(np.rint((np.float32(1) - share) * one)), np.int16(np.rint(share * one))


@compiled
def _blend_down(upper: ndarray, lower: ndarray, near: np.int16, far: np.int16, out: ndarray) -> None:
    for x in range(len(out)):
        above, below = np.int32(upper[x] * near) >> 16, np.int32(lower[x] * far) >> 16
        out[x] = np.uint16(np.int16(above) + np.int16(below) + 2) >> 2


@compiled
def bilinear(old: ndarray, box: Box, down: Any, across: Any, out: ndarray, space: ndarray) -> None:
    """As `cv2.resize`, for RGB. It leaves padding as it finds it."""
    (top, left, height, width), count = box, across.stop - across.first
    groups = -(-count // _AT_ONCE)
    places, space = take(space, groups * _AT_ONCE, np.int64)
    weights, space = take(space, (groups, 4, 16), np.int16)
    wide, space = take(space, (2, 3 * len(places) + _AT_ONCE), np.int16)
    for x in range(len(places)):
        before, share = _two_taps(across, across.first + min(x, count - 1), width)
        near, far = _weights(share if 0 <= before < width - 1 else np.float32(0))
        places[x] = 3 * (left + min(max(before, 0), width - 1))
        own, first_lane = weights[x >> 2], 4 * (x & 2) + 3 * (x & 1)
        for lane in range(first_lane, first_lane + 3):
            own[0, lane], own[1, lane], own[2, lane], own[3, lane] = near >> 4, far >> 4, near & 15, far & 15
    even = odd = -1  # the old rows that `wide` holds
    for y in range(down.first, down.stop):
        before, share = _two_taps(down, y, height)
        above, below = min(max(before, 0), height - 1), min(max(before + 1, 0), height - 1)
        for row in range(above, below + 1):
            if row != even and row != odd:
                even, odd = (even, row) if row & 1 else (row, odd)
                source, target = address(old[top + row]), address(wide[row & 1])
                for at in range(3 * left, 3 * (left + width), CACHE_LINE):  # two rows on
                    prefetch(source + 2 * old.shape[1] + at)
                for n in range(groups):
                    _blend_across(
                        source, address(places) + 32 * n, address(weights) + 128 * n, target + 24 * n
                    )
        near, far = _weights(share)
        _blend_down(wide[above & 1], wide[below & 1], near, far, out[y][3 * across.first : 3 * across.stop])


@compiled
def _share(resampling: int, distance: float, scale: float) -> float:
    """Of an old pixel, so far from a new one's centre. `scale` old pixels make a new one."""
    if resampling == AREA:
        return min(max((scale + 1) / 2 - distance, 0.0), scale, 1.0)
    t = distance * (1 / max(scale, 1.0)) if resampling in (ANTIALIASED, BICUBIC) else distance
    if resampling == BICUBIC:
        return (1.5 * t - 2.5) * t * t + 1 if t < 1 else (0.5 - 0.5 * t) * (min(t, 2.0) - 2) ** 2
    return 1.0 if resampling == NEAREST else max(1 - t, 0.0)


@compiled
def _taps(axis: Any, length: int, resampling: int, space: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    """For each new pixel, where its old ones start and stop, and their weights."""
    scale = length / axis.resized_length
    reach = (
        max(scale, 1.0) * (1 + (resampling == BICUBIC)) if resampling in (ANTIALIASED, BICUBIC, AREA) else 1.0
    )
    spans, space = take(space, (axis.stop - axis.first, 2), np.int64)
    weights, space = take(space, (len(spans), 2 * math.ceil(reach) + 1), np.int32)
    shares, _ = take(space, weights.shape[1], np.float64)
    for new in range(len(spans)):
        place, total = axis.offset + axis.sign * (axis.first + new), 0.0
        centre = (place + 0.5) * scale
        start, stop = max(int(centre - reach + 0.5), 0), min(int(centre + reach + 0.5), length)
        if resampling == NEAREST:
            start = (2 * place + 1) * length // (2 * axis.resized_length)
            stop = start + 1
        spans[new, 0], spans[new, 1] = start, stop
        for tap in range(stop - start):
            shares[tap] = _share(resampling, abs(start + tap - centre + 0.5), scale)
            total += shares[tap]
        for tap in range(stop - start):
            weights[new, tap] = int(
                math.copysign(0.5, shares[tap]) + shares[tap] / total * (1 << _PILLOW_BITS)
            )
    return spans, weights, space


@compiled
def _as_byte(total: int) -> int:
    return min(max(total >> _PILLOW_BITS, 0), 255)


@compiled
def _filter_across(row: ndarray, channels: int, spans: ndarray, weights: ndarray, out: ndarray) -> None:
    for x in range(len(spans) if channels == 3 else 0):
        red = green = blue = _HALF
        for tap in range(spans[x, 1] - spans[x, 0]):
            at, weight = np.uint64(3 * (spans[x, 0] + tap)), weights[x, tap]
            red += row[at] * weight
            green += row[at + np.uint64(1)] * weight
            blue += row[at + np.uint64(2)] * weight
        out[3 * x], out[3 * x + 1], out[3 * x + 2] = _as_byte(red), _as_byte(green), _as_byte(blue)
    for channel in range(0 if channels == 3 else channels):
        for x in range(len(spans)):
            total = _HALF
            for tap in range(spans[x, 1] - spans[x, 0]):
                total += row[channels * (spans[x, 0] + tap) + channel] * weights[x, tap]
            out[channels * x + channel] = _as_byte(total)


@compiled
def _filter_down(rows: ndarray, start: int, weights: ndarray, sums: ndarray, out: ndarray) -> None:
    """Makes one row out of `rows`: as many bytes as there are `sums`, from `start`."""
    sums.fill(_HALF)
    for tap in range(len(rows)):
        row, weight = rows[tap][start:], weights[tap]
        for x in range(len(sums)):
            sums[x] += row[x] * weight
    for x in range(len(sums)):
        out[x] = _as_byte(sums[x])


@compiled
def filtered(
    old: ndarray,
    channels: int,
    box: Box,
    down: Any,
    across: Any,
    resampling: int,
    is_down_first: bool,
    out: ndarray,
    space: ndarray,
) -> None:
    """As Pillow's `resize`, which rounds between the two axes. It leaves padding too."""
    top, left, height, width = box
    columns, across_weights, space = _taps(across, width, resampling, space)
    rows, down_weights, space = _taps(down, height, resampling, space)
    sums, space = take(space, channels * (width if is_down_first else len(columns)), np.int32)
    between, space = take(space, (1 if is_down_first else height, len(sums)), np.uint8)
    if not is_down_first:
        for y in range(min(rows[0, 0], rows[-1, 0]), max(rows[0, 1], rows[-1, 1])):
            _filter_across(old[top + y][channels * left :], channels, columns, across_weights, between[y])
    for y in range(len(rows)):
        start, stop, target = rows[y, 0], rows[y, 1], out[down.first + y][channels * across.first :]
        if is_down_first:
            _filter_down(old[top + start : top + stop], channels * left, down_weights[y], sums, between[0])
            _filter_across(between[0], channels, columns, across_weights, target)
        else:
            _filter_down(between[start:stop], np.int64(0), down_weights[y], sums, target)
