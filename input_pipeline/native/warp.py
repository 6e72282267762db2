"""Kernels that take an image or a label map through its warps.

`axes` has a pair of `binding.AXIS` records for each warp, and `filters` has each warp's `Filter`. `fill` is
the bytes of a pixel in a gap, so its length is the size of a pixel. Only filters that interpolate need uint8.
"""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from input_pipeline.native import resize
from input_pipeline.native.binding import ROTATION_BITS, Filter
from input_pipeline.native.compiler import (
    address,
    array_at,
    as_word,
    clear_bytes,
    compiled,
    copy_bytes,
    lanes,
    operation,
    take,
)
from input_pipeline.native.normalize import LARGE, look_ahead, prefetch_floats, scale_image

Box = tuple[int, int, int, int]  # The top, left, height and width.
Edges = tuple[int, int, int, int]  # The top, left, bottom and right.
MatrixRow = tuple[int, int, int]  # A step down, a step across, and the first pixel's position.

_BITS = 30  # A position has this many binary places.
_PILLOW_NEAREST_BITS = 16
_BORDER = 2
_AT_ONCE = 8  # This many RGB pixels are reversed in one vector.

_BACKWARDS = [3 * pixel + channel for pixel in reversed(range(_AT_ONCE)) for channel in range(3)]
_reverse_colors = operation(
    "reverse_colors",
    "*to, *from",
    f"""%old = load <24 x i8>, ptr %from, align 1
    %new = shufflevector <24 x i8> %old, <24 x i8> poison, {lanes(_BACKWARDS)}
    store <24 x i8> %new, ptr %to, align 1""",
)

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
def warp_arrays(
    scratch: ndarray,
    block: int,
    block_size: int,
    images: ndarray,
    picks: ndarray,
    fill: ndarray,
    axes: ndarray,
    filters: ndarray,
    scaling: ndarray,
    out: ndarray,
) -> None:
    """Warps one block of `images[picks]` into the rows of `out`. It raises only if `scratch` is too small."""
    for n in range(block * block_size, min((block + 1) * block_size, len(picks))):
        following = images[look_ahead(images, picks, n)]
        warp_image(images[picks[n]], fill, axes[n], filters, scaling, address(out[n]), following, scratch)


@compiled
def warp_image(
    image: ndarray,
    fill: ndarray,
    axes: ndarray,
    filters: ndarray,
    scaling: ndarray,
    to: int,
    following: ndarray,
    scratch: ndarray,
) -> None:
    """Writes the warped image to the address `to`: scaled to float32, unless `scaling` is empty.

    `following` is the next image, which is fetched meanwhile.
    """
    for number in range(len(filters)):
        down, across = axes[number, 0], axes[number, 1]
        shape = as_word(down.length), len(fill) * across.length
        if min(down.box_length, across.box_length) < 1:
            raise ValueError
        if filters[number] == Filter.EXACT:  # Its output is float32, so it is always the last.
            resize.exact(image, len(fill), down, across, scaling, array_at(to, shape, np.float32), scratch)
            return
        out = array_at(to, shape, np.uint8)
        if scaling.size or number < len(filters) - 1:
            out, scratch = take(scratch, shape, np.uint8)
        # Large images are written past the cache, so fetching their memory would be a waste.
        floats = to if scaling.size and number == len(filters) - 1 and out.size < LARGE else 0
        if _fill_gaps(out, fill, down, across):
            _one_warp(image, fill, down, across, filters[number], out, floats, scratch)
        image = out
    if scaling.size:
        scale_image(image, scaling, array_at(to, image.size, np.float32), following)


@compiled
def _one_warp(
    old: ndarray,
    fill: ndarray,
    down: Any,
    across: Any,
    filter_: int,
    out: ndarray,
    floats: int,
    scratch: ndarray,
) -> None:
    """Writes the valid window of `out`. `floats` is as for `prefetch_floats`."""
    only_grows = down.resized_length >= down.box_length and across.resized_length >= across.box_length
    if filter_ == Filter.NONE and (across.sign > 0 or len(fill) == 3):
        _crop(old, len(fill), down, across, out, floats)
    elif filter_ <= Filter.NEAREST or filter_ == Filter.ROTATED_NEAREST:
        _warp_nearest(old, fill, down, across, filter_, out, scratch)
    elif filter_ == Filter.ROTATED_BILINEAR:
        box, valid = resize.box_of(down, across), _valid_window(down, across)
        _sample_blended(
            old, fill, box, _matrix_row(down), _matrix_row(across), _BILINEAR, valid, out, scratch
        )
    elif len(fill) == 3 and (filter_ == Filter.BILINEAR or (filter_ == Filter.ANTIALIASED and only_grows)):
        resize.bilinear(old, down, across, out, floats, scratch)
    else:
        resize.filtered(old, len(fill), down, across, filter_, out, scratch)


@compiled
def _fill_gaps(out: ndarray, fill: ndarray, down: Any, across: Any) -> bool:
    """Fills `out` if part of it lies outside the valid window. Returns whether any of it lies inside."""
    if down.stop - down.first < down.length or across.stop - across.first < across.length:
        if _is_zero(fill):
            clear_bytes(out, out.size)
        else:
            for at in range(0, out.shape[1], len(fill)):
                _copy_pixel(address(out) + at, address(fill), len(fill))
            for y in range(1, len(out)):
                copy_bytes(out[y], out[0], out.shape[1])
    return down.first < down.stop and across.first < across.stop


@compiled
def _is_zero(fill: ndarray) -> bool:
    bits = 0
    for byte in fill:
        bits |= byte
    return bits == 0


@compiled
def _copy_pixel(to: int, source: int, size: int) -> None:
    """Copies `size` bytes. With a constant size, the copy is an instruction or two instead of a call."""
    if size == 3:
        copy_bytes(to, source, 3)
    elif size == 4:
        copy_bytes(to, source, 4)
    elif size == 1:
        copy_bytes(to, source, 1)
    else:
        copy_bytes(to, source, size)


@compiled
def _crop(old: ndarray, pixel_size: int, down: Any, across: Any, out: ndarray, floats: int) -> None:
    """Crops and flips. It flips across only RGB."""
    first, count, sign = as_word(across.first), as_word(across.stop - across.first), across.sign
    top, left = down.box_start + down.offset, across.box_start + across.offset + sign * first
    for y in range(down.first, down.stop):
        prefetch_floats(floats, y, out.shape[1])
        to = address(out) + y * out.shape[1] + pixel_size * first
        source = address(old) + (top + down.sign * y) * old.shape[1] + pixel_size * left
        if sign > 0:
            copy_bytes(to, source, pixel_size * count)
        elif count >= _AT_ONCE:
            for pixel in range(0, count, _AT_ONCE):
                at = 3 * min(pixel, count - _AT_ONCE)
                _reverse_colors(to + at, source - at - 3 * (_AT_ONCE - 1))
        else:
            for at in range(0, 3 * count, 3):
                copy_bytes(to + at, source - at, 3)


@compiled
def _nearest_pixel(axis: Any, at: int) -> int:
    """Returns the input pixel under the centre of the output pixel `at`."""
    centre = (2 * (axis.offset + axis.sign * at) + 1) * axis.box_length - axis.is_mirrored
    return axis.box_start + centre // (2 * axis.resized_length)


@compiled
def _nearest_columns(across: Any, pixel_size: int, scratch: ndarray) -> tuple[ndarray, ndarray]:
    """Returns where in an input row each valid output pixel's bytes lie, and the rest of `scratch`."""
    columns, scratch = take(scratch, across.stop - across.first, np.int64)
    for x in range(len(columns)):
        columns[x] = pixel_size * _nearest_pixel(across, across.first + x)
    return columns, scratch


@compiled
def _gather(to: int, source: int, columns: ndarray, pixel_size: int) -> None:
    for x in range(len(columns)):
        _copy_pixel(to + pixel_size * x, source + columns[x], pixel_size)


@compiled
def _warp_nearest(
    old: ndarray, fill: ndarray, down: Any, across: Any, filter_: int, out: ndarray, scratch: ndarray
) -> None:
    if filter_ == Filter.ROTATED_NEAREST:
        box, valid = resize.box_of(down, across), _valid_window(down, across)
        _sample_nearest(old, fill, box, _matrix_row(down), _matrix_row(across), valid, out)
        return
    columns, _ = _nearest_columns(across, len(fill), scratch)
    for y in range(down.first, down.stop):
        to = address(out[y]) + len(fill) * across.first
        _gather(to, address(old[_nearest_pixel(down, y)]), columns, len(fill))


@compiled
def warp_runs(
    scratch: ndarray,
    n: int,
    maps: ndarray,
    spans: ndarray,
    fill: ndarray,
    axes: ndarray,
    filters: ndarray,
    out: ndarray,
) -> None:
    """Warps the run-length encoded label map n into int32. The first warp must not be rotated.

    It decodes only the rows that it needs. It raises for a damaged map, and never reads outside it.
    """
    starts = array_at(spans[n, 0], maps[n].height + 1, np.uint32)
    if spans[n, 1] < starts.nbytes:
        raise ValueError
    runs = array_at(spans[n, 0] + starts.nbytes, ((spans[n, 1] - starts.nbytes) // 4, 2), np.uint16)
    line, scratch = take(scratch, maps[n].width, np.int32)
    old = array_at(0, (0, 0), np.uint8)
    for number in range(len(filters)):
        down, across = axes[n, number, 0], axes[n, number, 1]
        shape = as_word(down.length), len(fill) * across.length
        new = array_at(address(out[n]), shape, np.uint8)
        if number < len(filters) - 1:
            new, scratch = take(scratch, shape, np.uint8)
        is_visible = _fill_gaps(new, fill, down, across)
        if is_visible and number > 0:
            _warp_nearest(old, fill, down, across, filters[number], new, scratch)
        elif is_visible:
            columns, _ = _nearest_columns(across, len(fill), scratch)
            for y in range(down.first, down.stop):
                row = _nearest_pixel(down, y)
                if y > down.first and row == _nearest_pixel(down, y - 1):
                    copy_bytes(new[y], new[y - 1], new.shape[1])
                else:
                    _expand_runs(runs[starts[row] : starts[row + 1]], line)
                    _gather(address(new[y]) + 4 * across.first, address(line), columns, as_word(4))
        old = new


@compiled
def _expand_runs(runs: ndarray, line: ndarray) -> None:
    start = np.int64(0)
    for run in range(len(runs)):
        stop = start + np.int64(runs[run, 0])
        line[start:stop].fill(runs[run, 1])
        start = stop
    if start != len(line):
        raise ValueError


@compiled
def _valid_window(down: Any, across: Any) -> Edges:
    return as_word(down.first), as_word(across.first), as_word(down.stop), as_word(across.stop)


@compiled
def _matrix_row(axis: Any) -> MatrixRow:
    shift = _BITS - ROTATION_BITS
    origin = (as_word(axis.offset) << _BITS) + (as_word(axis.fraction) << shift) - axis.is_mirrored
    return as_word(axis.per_row) << shift, as_word(axis.per_column) << shift, origin


@compiled
def _pillow_matrix_row(matrix: ndarray, bits: int) -> MatrixRow:
    """Converts a row of Pillow's matrix, rounding it to so many binary places as Pillow does."""
    across, down, one, shift = float(matrix[0]), float(matrix[1]), 1 << bits, _BITS - bits
    origin = matrix[2] + (across + down) / 2
    return (
        math.floor(down * one + 0.5) << shift,
        math.floor(across * one + 0.5) << shift,
        math.floor(origin * one + 0.5) << shift,
    )


@compiled
def move_nearest(image: ndarray, fill: ndarray, matrix: ndarray, scratch: ndarray) -> None:
    """Does the edit MOVE_NEAREST in place."""
    box = as_word(0), as_word(0), len(image), image.shape[1] // len(fill)
    old, _ = take(scratch, image.shape, np.uint8)
    copy_bytes(old, image, image.size)
    bits = as_word(_PILLOW_NEAREST_BITS)
    _sample_nearest(
        old, fill, box, _pillow_matrix_row(matrix[3:], bits), _pillow_matrix_row(matrix, bits), box, image
    )


@compiled
def move_blended(image: ndarray, fill: ndarray, matrix: ndarray, is_bicubic: bool, scratch: ndarray) -> None:
    """Does the edit MOVE_BILINEAR or MOVE_BICUBIC in place."""
    box = as_word(0), as_word(0), len(image), image.shape[1] // len(fill)
    rows, columns = _pillow_matrix_row(matrix[3:], as_word(_BITS)), _pillow_matrix_row(matrix, as_word(_BITS))
    _sample_blended(
        image, fill, box, rows, columns, _BICUBIC if is_bicubic else _BILINEAR, box, image, scratch
    )


@compiled
def _sample_nearest(
    old: ndarray, fill: ndarray, box: Box, rows: MatrixRow, columns: MatrixRow, valid: Edges, out: ndarray
) -> None:
    """Copies to each valid pixel of `out` the pixel of `box` that the matrix gives, or else `fill`."""
    top, left, height, width = box
    size, stride = len(fill), old.shape[1]
    corner = address(old) + top * stride + left * size
    for y in range(valid[0], valid[2]):
        to = address(out[y])
        for x in range(valid[1], valid[3]):
            row = (rows[0] * y + rows[1] * x + rows[2]) >> _BITS
            column = (columns[0] * y + columns[1] * x + columns[2]) >> _BITS
            is_inside = 0 <= row < height and 0 <= column < width
            source = corner + row * stride + column * size if is_inside else address(fill)
            _copy_pixel(to + size * x, source, size)


@compiled
def _sample_blended(
    old: ndarray,
    fill: ndarray,
    box: Box,
    rows: MatrixRow,
    columns: MatrixRow,
    polynomials: ndarray,
    valid: Edges,
    out: ndarray,
    scratch: ndarray,
) -> None:
    """Does the same but interpolates, as Pillow's `transform` does. `out` may be `old`.

    It takes at most four channels, and all of `fill` must be one level.
    """
    height, width, channels = box[2], box[3], len(fill)
    powers, scratch = take(scratch, (4, 4), np.float32)
    gap, scratch = take(scratch, 4, np.uint8)
    line, scratch = take(scratch, max(old.shape[1], out.shape[1]) + 4, np.uint8)
    wide, scratch = take(scratch, (height + 2 * _BORDER, width + 2 * _BORDER, 4), np.uint8)
    copy_bytes(powers, polynomials, powers.nbytes)
    gap.fill(fill[0])
    _widen(old, channels, box, line, wide)
    half, fraction, stride = 1 << _BITS - 1, (1 << _BITS) - 1, wide[0].size
    for y in range(valid[0], valid[2]):
        for x in range(valid[1], valid[3]):
            row = rows[0] * y + rows[1] * x + rows[2]
            column = columns[0] * y + columns[1] * x + columns[2]
            to = address(line) + channels * x
            if 0 <= row < height << _BITS and 0 <= column < width << _BITS:
                row, column = row + half, column + half
                corner = address(wide) + stride * (row >> _BITS) + 4 * (column >> _BITS)
                _blend_sixteen(corner, stride, row & fraction, column & fraction, powers, to)
            else:
                copy_bytes(to, gap, 4)
        start = channels * valid[1]
        copy_bytes(out[y][start:], line[start:], channels * valid[3] - start)


@compiled
def _widen(image: ndarray, channels: int, box: Box, line: ndarray, out: ndarray) -> None:
    """Copies a box of the image to four bytes a pixel, and repeats its edges all around."""
    top, left, height, width = box
    for y in range(len(out)):
        copy_bytes(
            line, image[top + min(max(y - _BORDER, 0), height - 1)][channels * left :], channels * width
        )
        to = address(out[y]) + 4 * _BORDER
        for x in range(width):
            copy_bytes(to + 4 * x, address(line) + channels * x, 4)
        for x in range(_BORDER):
            copy_bytes(to - 4 * (x + 1), to, 4)
            copy_bytes(to + 4 * (width + x), to + 4 * (width - 1), 4)
