"""A picture through the passes of its warp. Pictures are (rows, channels * columns), of bytes.

`axes` is (passes, 2) records, each a pass's `down` and `across`.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from input_pipeline.loops import resizing
from input_pipeline.loops.compiling import compiled
from input_pipeline.loops.machine import clear_bytes, copy_bytes
from input_pipeline.loops.resizing import ANTIALIASED, BILINEAR, EXACT, NONE, Box
from input_pipeline.loops.space import take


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
