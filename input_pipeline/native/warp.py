"""A picture through the passes of its warp. Pictures are (rows, channels * columns), of bytes."""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from input_pipeline.native import resize as resizing
from input_pipeline.native.compiler import (
    address,
    array_at,
    clear_bytes,
    compiled,
    copy_bytes,
    lanes,
    operation,
    take,
)
from input_pipeline.native.resize import ANTIALIASED, BILINEAR, EXACT, NONE, Box

# Turning, shearing and shifting a picture in place, as Pillow's `transform` does.
#
# Pictures are (rows, channels * columns). `matrix` starts with the six numbers of a `Matrix`.


_NEAREST_BITS, _BITS = 16, 30  # after the point, in a place. The first is Pillow's
_BORDER = 2
# The weights of four pixels in a row, as polynomials in how far the place lies past the second.
_BILINEAR = np.array([[0, 1, 0, 0], [0, -1, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0]], np.float32)
_BICUBIC = np.array([[0, 1, 0, 0], [-1, 0, 1, 0], [2, -2, 1, -1], [-1, 1, -1, 1]], np.float32)

# Blends 4 x 4 pixels of four bytes each into one. The weights go down in lanes 0 to 3, and across in 4 to 7.
_blend_sixteen = operation(
    "blend_sixteen",
    "*from, stride, down, across, *powers, *to",
    f"""%down32 = trunc i64 %down to i32
    %across32 = trunc i64 %across to i32
    %half = insertelement <2 x i32> poison, i32 %down32, i32 0
    %both = insertelement <2 x i32> %half, i32 %across32, i32 1
    %spread = shufflevector <2 x i32> %both, <2 x i32> poison, {lanes([0] * 4 + [1] * 4)}
    %counted = sitofp <8 x i32> %spread to <8 x float>
    %t = fmul <8 x float> %counted, splat (float {2.0**-_BITS:.30f})
    %weights4 = bitcast <8 x float> zeroinitializer to <8 x float>
    %sum0 = bitcast <16 x float> zeroinitializer to <16 x float>"""
    + "".join(
        f"""
        %at_power{n} = getelementptr <4 x float>, ptr %powers, i64 {n}
        %power{n} = load <4 x float>, ptr %at_power{n}, align 4
        %twice{n} = shufflevector <4 x float> %power{n}, <4 x float> poison, {lanes(2 * [0, 1, 2, 3])}
        %times{n} = fmul fast <8 x float> %weights{n + 1}, %t
        %weights{n} = fadd fast <8 x float> %times{n}, %twice{n}"""
        for n in (3, 2, 1, 0)
    )
    + "".join(
        f"""
        %offset{n} = mul i64 %stride, {n}
        %at_row{n} = getelementptr i8, ptr %from, i64 %offset{n}
        %bytes{n} = load <16 x i8>, ptr %at_row{n}, align 1
        %row{n} = uitofp <16 x i8> %bytes{n} to <16 x float>
        %share{n} = shufflevector <8 x float> %weights0, <8 x float> poison, {lanes([n] * 16)}
        %part{n} = fmul fast <16 x float> %row{n}, %share{n}
        %sum{n + 1} = fadd fast <16 x float> %sum{n}, %part{n}"""
        for n in range(4)
    )
    + f"""
    %shares = shufflevector <8 x float> %weights0, <8 x float> poison, {lanes(4 + n // 4 for n in range(16))}
    %parts = fmul fast <16 x float> %sum4, %shares
    %left = shufflevector <16 x float> %parts, <16 x float> poison, {lanes(range(8))}
    %right = shufflevector <16 x float> %parts, <16 x float> poison, {lanes(range(8, 16))}
    %pair = fadd fast <8 x float> %left, %right
    %first = shufflevector <8 x float> %pair, <8 x float> poison, {lanes(range(4))}
    %second = shufflevector <8 x float> %pair, <8 x float> poison, {lanes(range(4, 8))}
    %pixel = fadd <4 x float> %first, %second
    %nudged = fadd <4 x float> %pixel, splat (float {2.0**-10})
    %whole = fptosi <4 x float> %nudged to <4 x i32>
    %above = call <4 x i32> @llvm.smax.v4i32(<4 x i32> %whole, <4 x i32> zeroinitializer)
    %within = call <4 x i32> @llvm.smin.v4i32(<4 x i32> %above, <4 x i32> splat (i32 255))
    %new = trunc <4 x i32> %within to <4 x i8>
    store <4 x i8> %new, ptr %to, align 1""",
)


@compiled
def _steps(matrix: ndarray, bits: int) -> tuple[int, int, int]:
    """Along one old axis, in whole numbers: a step across, a step down, and the first pixel's place."""
    across, down, one = float(matrix[0]), float(matrix[1]), 1 << bits
    start = matrix[2] + (across + down) / 2
    return math.floor(across * one + 0.5), math.floor(down * one + 0.5), math.floor(start * one + 0.5)


@compiled
def nearest(picture: ndarray, channels: int, matrix: ndarray, fill: np.float32, space: ndarray) -> None:
    """For any dtype."""
    height, width = len(picture), picture.shape[1] // channels
    old, space = take(space, picture.size + channels, picture.dtype)
    copy_bytes(old, picture, picture.nbytes)
    old[picture.size :].fill(fill)
    (a, b, c), (d, e, f) = _steps(matrix, _NEAREST_BITS), _steps(matrix[3:], _NEAREST_BITS)
    for y in range(height):
        out, one = picture[y], np.uint64(1)
        for x in range(width):
            row, column = (d * x + e * y + f) >> _NEAREST_BITS, (a * x + b * y + c) >> _NEAREST_BITS
            is_inside = 0 <= row < height and 0 <= column < width
            at, to = (
                np.uint64(channels * (row * width + column) if is_inside else picture.size),
                np.uint64(channels * x),
            )
            if channels == 3:
                out[to], out[to + one], out[to + one + one] = old[at], old[at + one], old[at + one + one]
            else:
                for channel in range(np.uint64(channels)):
                    out[to + channel] = old[at + channel]


@compiled
def blended(picture: ndarray, channels: int, matrix: ndarray, is_bicubic: bool, space: ndarray) -> None:
    """`matrix` ends with the level that fills gaps."""
    height, width = len(picture), picture.shape[1] // channels
    powers, space = take(space, (4, 4), np.float32)
    line, space = take(space, picture.shape[1] + 4, np.uint8)
    old, space = take(space, (height + 2 * _BORDER, width + 2 * _BORDER, 4), np.uint8)
    copy_bytes(powers, _BICUBIC if is_bicubic else _BILINEAR, powers.nbytes)
    _widen(picture, channels, line, old)
    (a, b, c), (d, e, f) = _steps(matrix, _BITS), _steps(matrix[3:], _BITS)
    half, fraction, stride, gap = 1 << _BITS - 1, (1 << _BITS) - 1, old[0].size, 0x01010101 * int(matrix[6])
    fill, space = take(space, 1, np.int64)
    fill[0] = gap
    for y in range(height):
        for x in range(width):
            row, column, to = d * x + e * y + f, a * x + b * y + c, address(line) + channels * x
            if 0 <= row < height << _BITS and 0 <= column < width << _BITS:
                row, column = row + half, column + half
                corner = address(old) + stride * (row >> _BITS) + 4 * (column >> _BITS)
                _blend_sixteen(corner, stride, row & fraction, column & fraction, powers, to)
            else:
                copy_bytes(to, fill, 4)
        copy_bytes(picture[y], line, picture.shape[1])


@compiled
def _widen(picture: ndarray, channels: int, line: ndarray, out: ndarray) -> None:
    """To four bytes a pixel, with its edges repeated all round."""
    height, width = len(picture), picture.shape[1] // channels
    for y in range(len(out)):
        copy_bytes(line, picture[min(max(y - _BORDER, 0), height - 1)], picture.shape[1])
        to = address(out[y]) + 4 * _BORDER
        for x in range(width):
            copy_bytes(to + 4 * x, address(line) + channels * x, 4)
        for x in range(_BORDER):
            copy_bytes(to - 4 * (x + 1), to, 4)
            copy_bytes(to + 4 * (width + x), to + 4 * (width - 1), 4)


# Label maps through their warps.
#
# `rows` and `columns` have, for each map, the old place of each new pixel, or -1 for padding.


_UNLABELLED = 255


@compiled
def _gather(line: ndarray, columns: ndarray, out: ndarray) -> None:
    for x in range(len(out)):
        out[x] = _UNLABELLED if columns[x] < 0 else line[np.uint64(columns[x])]


@compiled
def warp_label_array(
    space: ndarray, n: int, maps: ndarray, rows: ndarray, columns: ndarray, out: ndarray
) -> None:
    for y in range(out.shape[1]):
        if rows[n, y] < 0:
            out[n, y].fill(_UNLABELLED)
        else:
            _gather(maps[n, rows[n, y]], columns[n], out[n, y])


@compiled
def warp_runs(
    space: ndarray, n: int, photos: ndarray, spans: ndarray, rows: ndarray, columns: ndarray, out: ndarray
) -> None:
    """For maps as images/photo.py keeps them. It raises for damaged ones, and reads only within them."""
    height, width = photos[n].height, photos[n].width
    starts = array_at(spans[n, 0], height + 1, np.uint32)
    runs = array_at(spans[n, 0] + starts.nbytes, ((spans[n, 1] - starts.nbytes) // 4, 2), np.uint16)
    if spans[n, 1] < starts.nbytes:
        raise ValueError
    line, space = take(space, width, np.int32)
    for y in range(out.shape[1]):
        row = rows[n, y]
        if row < 0:
            out[n, y].fill(_UNLABELLED)
        elif y > 0 and row == rows[n, y - 1]:
            copy_bytes(out[n, y], out[n, y - 1], out[n, y].nbytes)
        else:
            _expand(runs[starts[row] : starts[row + 1]], line)
            _gather(line, columns[n], out[n, y])


@compiled
def _expand(runs: ndarray, line: ndarray) -> None:
    start = np.int64(0)
    for run in range(len(runs)):
        stop = start + np.int64(runs[run, 0])
        line[start:stop].fill(runs[run, 1])
        start = stop
    if start != len(line):
        raise ValueError


# A picture through the passes of its warp. Pictures are (rows, channels * columns), of bytes.
#
# `axes` is (passes, 2) records, each a pass's `down` and `across`.


@compiled
def warp_array(
    space: ndarray,
    n: int,
    images: ndarray,
    channels: int,
    axes: ndarray,
    resamplings: ndarray,
    pillow: int,
    out: ndarray,
) -> None:
    pixels, first = images[n], axes[n, 0]
    if (len(images) - 1 - n) * pixels.size < 16:  # a vector may read past the end
        pixels, space = take(space, pixels.shape, np.uint8)
        copy_bytes(pixels, images[n], pixels.size)
    box = first[0].box_start, first[1].box_start, first[0].box_length, first[1].box_length
    follow(pixels, channels, box, first, axes[n], resamplings, pillow, out[n], space)


@compiled
def follow(
    pixels: ndarray,
    channels: int,
    box: Box,
    first: ndarray,
    axes: ndarray,
    resamplings: ndarray,
    pillow: int,
    out: ndarray,
    space: ndarray,
) -> None:
    """The first pass resizes `box`, and has the axes `first`. `pillow` is the major version to match."""
    for number in range(len(resamplings)):
        down, across = (axes[number, 0], axes[number, 1]) if number else (first[0], first[1])
        if number:
            box = down.box_start, across.box_start, down.box_length, across.box_length
        new = out
        if number < len(resamplings) - 1:
            new, space = take(space, (down.length, channels * across.length), np.uint8)
        _one_pass(pixels, channels, box, down, across, resamplings[number], pillow, new, space)
        pixels = new


@compiled
def _one_pass(
    old: ndarray,
    channels: int,
    box: Box,
    down: Any,
    across: Any,
    resampling: int,
    pillow: int,
    out: ndarray,
    space: ndarray,
) -> None:
    fewer_rows, fewer_columns = box[2] - down.resized_length, box[3] - across.resized_length
    if min(box[2:]) < 1:
        raise ValueError
    if down.stop - down.first < down.length or across.stop - across.first < across.length:
        clear_bytes(out, out.size)
    if down.stop <= down.first or across.stop <= across.first:
        return
    only_grows = resampling == ANTIALIASED and max(fewer_rows, fewer_columns) <= 0
    if channels == 3 and (resampling in (NONE, BILINEAR, EXACT) or only_grows):
        resizing.bilinear(old, box, down, across, out, space)
    else:
        is_down_first = pillow >= 13 and fewer_rows > max(2 * fewer_columns, 0)
        resizing.filtered(old, channels, box, down, across, resampling, is_down_first, out, space)
