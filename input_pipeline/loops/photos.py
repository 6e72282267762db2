"""A JPEG through its warp, to the pixels that execution/photo_warp.py gives it.

`photos` are rows of `PHOTO`. `axes` is (photos, passes, 2) records, each a warp's `down` and `across`.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from input_pipeline.loops import blocks, libjpeg, resizing
from input_pipeline.loops.arrays import scale_row
from input_pipeline.loops.compiling import compiled
from input_pipeline.loops.machine import address, as_word, c_function, clear_bytes
from input_pipeline.loops.regions import find_region
from input_pipeline.loops.resizing import Box
from input_pipeline.loops.space import array_at, take

_JPEG, _INDEXED_JPEG = 0, 1  # as `Kind` has them
_NONE, _BILINEAR, _ANTIALIASED = 1, 2, 3  # as `Resampling` has them
_MOST_PIXELS_TO_RESIZE_TO = 1 << 22
_LEAST_SIDE_TO_SHRINK = 16  # below it, simplejpeg may reach the same size by another scale
_TALLEST = 100  # times its width; before Pillow 13, the order of a taller picture's axes varies
_WORDS_IN_A_BUFFER = 10

_get_buffer, _release_buffer = c_function("PyObject_GetBuffer"), c_function("PyBuffer_Release")


@compiled
def find_bytes(photos: ndarray, spans: ndarray, space: ndarray) -> int:
    """Gives `spans` each JPEG's address and length, and counts them. This one needs Python's lock."""
    (buffer, _), count = take(space, _WORDS_IN_A_BUFFER, np.int64), 0
    for n in range(len(photos)):
        if photos[n].kind >= _JPEG:
            if np.int32(_get_buffer(photos[n]["data"], buffer, 0)):
                raise TypeError
            spans[n, 0], spans[n, 1] = buffer[0], buffer[2]
            _release_buffer(buffer)
            count += 1
    return count


@compiled
def warp(
    space: ndarray,
    n: int,
    library: ndarray,
    photos: ndarray,
    spans: ndarray,
    axes: ndarray,
    resamplings: ndarray,
    may_shrink: int,
    pillow: int,
    scaling: ndarray,
    out: ndarray,
) -> None:
    """Fills the bytes `out[n]` with a picture, in float32 if `scaling` holds a row's centres and scales.

    `pillow` is the major version whose antialiasing to match.
    Raises for a photo that is damaged, too large for `space`, or otherwise not for this loop.
    """
    if photos[n].kind < _JPEG:
        raise ValueError
    data = array_at(spans[n, 0], spans[n, 1], np.uint8)
    first, space = take(space, 2, axes.dtype)
    wanted, factor = _first_box(axes[n, 0], resamplings[0], first)
    pixels, box, space = _decoded(library, photos[n], data, wanted, factor if may_shrink else 1, space)
    for number in range(len(resamplings)):
        down, across = (axes[n, number, 0], axes[n, number, 1]) if number else (first[0], first[1])
        if number:
            box = down.box_start, across.box_start, down.box_length, across.box_length
        shape = down.length, 3 * across.length
        if number == len(resamplings) - 1 and not scaling.size:
            new = out[n]
        else:
            new, space = take(space, shape, np.uint8)
        _follow(pixels, box, down, across, resamplings[number], pillow, new, space)
        pixels = new
    if scaling.size:
        for y in range(len(pixels)):
            scale_row(
                pixels[y], scaling[0], scaling[1], array_at(address(out[n, y]), scaling.shape[1], np.float32)
            )


@compiled
def _first_box(axes: ndarray, resampling: int, first: ndarray) -> tuple[Box, int]:
    """The edges of what the pass needs, and how far that may shrink. `first` gets its axes within that."""
    for side in range(2):
        first[side] = axes[side]
        if resampling == _NONE:  # the same as resizing what is shown to its own size
            axis = first[side]
            axis.box_start = axis.offset + (axis.first if axis.sign > 0 else 1 - axis.stop)
            axis.box_length = axis.resized_length = axis.stop - axis.first
            axis.offset -= axis.box_start
    down, across = first[0], first[1]
    if min(down.resized_length, across.resized_length) < 1:
        raise ValueError
    shrink = min(down.box_length // down.resized_length, across.box_length // across.resized_length)
    shrink = shrink // 2 if resampling == _ANTIALIASED else shrink
    top, left = down.box_start, across.box_start
    factor = 8 if shrink >= 8 else 4 if shrink >= 4 else max(min(shrink, 2), 1)
    return (top, left, top + down.box_length, left + across.box_length), factor


@compiled
def _decoded(
    library: ndarray, photo: Any, data: ndarray, wanted: Box, factor: int, space: ndarray
) -> tuple[ndarray, Box, ndarray]:
    """Upright pixels, the box in them that has the edges `wanted`, and what is left of `space`."""
    turn, height, width = photo.orientation, as_word(photo.height), as_word(photo.width)
    flips_down, flips_across = turn in (3, 4, 7, 8), turn in (2, 3, 6, 7)
    top, left, bottom, right = wanted
    if not (0 <= top < bottom <= height and 0 <= left < right <= width):
        raise ValueError
    if flips_down:
        top, bottom = height - bottom, height - top
    if flips_across:
        left, right = width - right, width - left
    if turn > 4:
        top, left, bottom, right, height, width = left, top, right, bottom, width, height
    jpeg, held = data[: photo.index_at] if photo.kind == _INDEXED_JPEG else data, (0, 0, height, width)
    edges, reader = (top, left, bottom, right), as_word(0)
    if photo.kind == _INDEXED_JPEG and edges != held:
        region = find_region(jpeg, data[photo.index_at :], edges, height, width, factor)
        (reader, jpeg, space), held = blocks.start_reading(jpeg, region, space), region.edges
    height, width = held[2] - held[0], held[3] - held[1]
    if factor > 1 and max(height, width) < _LEAST_SIDE_TO_SHRINK:
        raise ValueError
    pixels, space = libjpeg.decode(library, jpeg, reader, height, width, factor, space)
    top, bottom = (top - held[0] + factor // 2) // factor, (bottom - held[0] + factor // 2) // factor
    left, right = (left - held[1] + factor // 2) // factor, (right - held[1] + factor // 2) // factor
    if not (flips_down or flips_across or turn > 4):
        return pixels, (top, left, bottom - top, right - left), space
    height, width = (right - left, bottom - top) if turn > 4 else (bottom - top, right - left)
    upright, space = take(space, (height, 3 * width), np.uint8)
    for y in range(height):
        for x in range(width):
            down, across = height - 1 - y if flips_down else y, width - 1 - x if flips_across else x
            row, column = (top + across, left + down) if turn > 4 else (top + down, left + across)
            for channel in range(3):
                upright[y, 3 * x + channel] = pixels[row, 3 * column + channel]
    return upright, (0, 0, height, width), space


@compiled
def _follow(
    old: ndarray, box: Box, down: Any, across: Any, resampling: int, pillow: int, out: ndarray, space: ndarray
) -> None:
    height, width = box[2:]
    if min(height, width) < 1 or down.resized_length * across.resized_length > _MOST_PIXELS_TO_RESIZE_TO:
        raise ValueError
    if down.stop - down.first < down.length or across.stop - across.first < across.length:
        clear_bytes(out, out.size)
    if down.stop <= down.first or across.stop <= across.first:
        return
    if resampling != _ANTIALIASED or (height <= down.resized_length and width <= across.resized_length):
        resizing.bilinear(old, box, down, across, out, space)
    else:
        fewer_rows, fewer_columns = height - down.resized_length, width - across.resized_length
        is_down_first = pillow >= 13 and fewer_rows > max(2 * fewer_columns, 0)
        if pillow < 13 and height > _TALLEST * width:
            raise ValueError
        resizing.antialiased(old, box, down, across, is_down_first, out, space)
