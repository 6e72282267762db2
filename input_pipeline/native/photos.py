"""A JPEG through its warp, to the pixels that execution/photo_warp.py gives it."""

from typing import Any

import numpy as np
from numpy import ndarray

from input_pipeline.native import jpeg_regions as blocks
from input_pipeline.native import resize as resizing
from input_pipeline.native import warp as passes
from input_pipeline.native.arrays import scale_picture
from input_pipeline.native.compiler import (
    address,
    array_at,
    as_word,
    c_function,
    callback,
    compiled,
    operation,
    take,
    zeros,
)
from input_pipeline.native.jpeg_regions import find_region, read_unit
from input_pipeline.native.resize import ANTIALIASED, BILINEAR, NONE, Box

# Decoding one JPEG through libjpeg's C interface. `library` is as native/binding.py finds it.


_VERSION, _SIZE, _STD_ERROR, _CREATE, _SOURCE, _HEADER = range(6)
_HAS_SCANS, _START, _READ, _FINISH, _DESTROY = range(6, 11)
# In jpeg_decompress_struct, counted in 32-bit numbers. Its start is the same in every 64-bit libjpeg-turbo.
_WIDTH, _HEIGHT = 12, 13
_COLOR_SPACE, _SCALE, _SHRINK = 16, 17, 18
_NEW_WIDTH, _NEW_HEIGHT, _CHANNELS = 34, 35, 37
_MOST_BYTES_IN_A_STRUCT, _RGB = 1024, 2
# In 64-bit words. `entropy` is counted from the struct's end, and `decode_mcu` is in what that points to.
_ENTROPY, _DECODE_UNIT, _OUR_READER = -5, 1, _MOST_BYTES_IN_A_STRUCT // 8 - 1

# libjpeg reports a fault through a call that must not return. So every call into it is made from a frame
# that the fault jumps back to, and that then gives -1. A warning counts as a fault.
_GUARD = """
declare i32 @_setjmp(ptr) returns_twice
declare void @_longjmp(ptr, i32) noreturn

define weak_odr void @jpeg_on_fault(ptr %info) {
  %client_data = getelementptr i8, ptr %info, i64 24
  %frame = load ptr, ptr %client_data
  call void @_longjmp(ptr %frame, i32 1)
  unreachable
}

define weak_odr void @jpeg_on_message(ptr %info, i32 %level) {
  %is_warning = icmp slt i32 %level, 0
  br i1 %is_warning, label %warning, label %trace
warning:
  call void @jpeg_on_fault(ptr %info)
  unreachable
trace:
  ret void
}

define weak_odr i64 @jpeg_guarded(i64 %at.function, i64 %at.info, i64 %first, i64 %second) noinline {
  %frame = alloca [1024 x i8], align 64
  %info = inttoptr i64 %at.info to ptr
  %client_data = getelementptr i8, ptr %info, i64 24
  store ptr %frame, ptr %client_data
  %error_exit = load ptr, ptr %info
  store ptr @jpeg_on_fault, ptr %error_exit
  %emit_message = getelementptr i8, ptr %error_exit, i64 8
  store ptr @jpeg_on_message, ptr %emit_message
  %jumped = call i32 @_setjmp(ptr %frame) returns_twice
  %is_first = icmp eq i32 %jumped, 0
  br i1 %is_first, label %call, label %fault
call:
  %function = inttoptr i64 %at.function to ptr
  %answer = call i32 %function(ptr %info, i64 %first, i64 %second)
  %result = zext i32 %answer to i64
  ret i64 %result
fault:
  ret i64 -1
}
"""
_guarded = c_function("jpeg_guarded", _GUARD)
_unguarded = operation("jpeg_unguarded", "*function, errors", "%result = call i64 %function(i64 %errors)")


@compiled
def _supply_unit(info: int, blocks: int) -> None:
    read_unit(array_at(info, _OUR_READER + 1, np.int64)[_OUR_READER], blocks)


_address_of_supply_unit = callback(_supply_unit)


@compiled
def decode(
    library: ndarray, jpeg: ndarray, reader: int, height: int, width: int, factor: int, space: ndarray
) -> tuple[ndarray, ndarray]:
    """RGB as (rows, 3 * columns), `factor` times smaller, and what is left of `space`.

    `reader`, unless 0, supplies the blocks.
    Raises unless the JPEG is sound, is of that size, and takes no more memory than `space` has.
    """
    pixels, rest = take(space, (-(-height // factor), 3 * -(-width // factor)), np.uint8)
    rows, space = take(rest, len(pixels), np.int64)
    errors, space = take(space, _MOST_BYTES_IN_A_STRUCT, np.uint8)
    info, space = zeros(space, _MOST_BYTES_IN_A_STRUCT // 4, np.uint32)
    for y in range(len(rows)):
        rows[y] = address(pixels[y])
    array_at(address(info), 1, np.int64)[0] = _unguarded(library[_STD_ERROR], errors)
    is_done = (
        _guarded(library[_CREATE], info, library[_VERSION], library[_SIZE]) >= 0
        and _guarded(library[_SOURCE], info, jpeg, len(jpeg)) >= 0
        and _guarded(library[_HEADER], info, 1, 0) == 1
        and (info[_HEIGHT] == height and info[_WIDTH] == width)
        # With several scans, libjpeg holds every coefficient, in two bytes.
        and (
            _guarded(library[_HAS_SCANS], info, 0, 0) == 0 or (not reader and 6 * height * width < len(space))
        )
        and _read_rows(library, info, reader, factor, pixels.shape[1], rows)
    )
    _guarded(library[_DESTROY], info, 0, 0)
    if not is_done:
        raise ValueError
    return pixels, rest


@compiled
def _read_rows(
    library: ndarray, info: ndarray, reader: int, factor: int, row_bytes: int, rows: ndarray
) -> bool:
    info[_COLOR_SPACE], info[_SCALE], info[_SHRINK] = _RGB, 1, factor
    if _guarded(library[_START], info, 0, 0) != 1:
        return False
    if info[_NEW_HEIGHT] != len(rows) or info[_NEW_WIDTH] * info[_CHANNELS] != row_bytes:
        return False
    if reader:
        words = array_at(address(info), _OUR_READER + 1, np.int64)
        entropy = array_at(words[library[_SIZE] // 8 + _ENTROPY], _DECODE_UNIT + 1, np.int64)
        words[_OUR_READER], entropy[_DECODE_UNIT] = reader, _address_of_supply_unit()
    done = 0
    while done < len(rows):
        count = _guarded(library[_READ], info, rows[done:], len(rows) - done)
        if count <= 0:
            return False
        done += count
    return _guarded(library[_FINISH], info, 0, 0) == 1


# A JPEG through its warp, to the pixels that execution/photo_warp.py gives it.
#
# `photos` are rows of `PHOTO`. `axes` is (photos, passes, 2) records, each a warp's `down` and `across`.


_RUNS, _JPEG, _INDEXED_JPEG = -3, 0, 1  # as `Encoding` has them
_MOST_PIXELS_TO_RESIZE_TO = 1 << 22
_LEAST_SIDE_TO_SHRINK = 16  # below it, simplejpeg may reach the same size by another scale
_TALLEST = 100  # times its width; before Pillow 13, the order of a taller picture's axes varies
_WORDS_IN_A_BUFFER = 10

_get_buffer, _release_buffer = c_function("PyObject_GetBuffer"), c_function("PyBuffer_Release")


@compiled
def find_bytes(photos: ndarray, spans: ndarray, space: ndarray) -> int:
    """Gives `spans` each JPEG's or label map's address and length, and counts them, under Python's lock."""
    (buffer, _), count = take(space, _WORDS_IN_A_BUFFER, np.int64), 0
    for n in range(len(photos)):
        if photos[n].kind >= _JPEG or photos[n].kind == _RUNS:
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
    pillow: int,
    views: ndarray,
    may_shrink: int,
    scaling: ndarray,
) -> None:
    """Fills row `n` of each view with a picture, in float32 if `scaling` holds a row's centres and scales.

    A row of `views` has where its passes start and stop, and the address of its batch.
    Raises for a photo that is damaged, too large for `space`, or otherwise not for this loop.
    """
    if photos[n].kind < _JPEG:
        raise ValueError
    _refuse_unusual(axes[n], resamplings, pillow)
    firsts, space = take(space, (len(views), 2), axes.dtype)
    factor = 8 if may_shrink else 1
    for view in range(len(views)):
        factor = min(factor, _first_pass(axes[n, views[view, 0]], resamplings[views[view, 0]], firsts[view]))
    boxes, space = take(space, (len(views), 4), np.int64)
    for view in range(len(views)):
        _keep(boxes[view], _needed(firsts[view], factor == 1 and resamplings[views[view, 0]] == BILINEAR))
    wanted = boxes[0, 0], boxes[0, 1], boxes[0, 2], boxes[0, 3]
    for own in boxes:
        wanted = (
            min(wanted[0], own[0]),
            min(wanted[1], own[1]),
            max(wanted[2], own[2]),
            max(wanted[3], own[3]),
        )
    data = array_at(spans[n, 0], spans[n, 1], np.uint8)
    pixels, held, space = _decoded(library, photos[n], data, wanted, boxes, factor, space)
    for view in range(len(views)):
        start, stop, first = views[view, 0], views[view, 1], firsts[view]
        top, height = _within(first[0], wanted[0], wanted[2], held[0], held[2])
        left, width = _within(first[1], wanted[1], wanted[3], held[1], held[3])
        shape = axes[n, stop - 1, 0].length, 3 * axes[n, stop - 1, 1].length
        to = views[view, 2] + n * shape[0] * shape[1] * (4 if scaling.size else 1)
        out, rest = take(space, shape, np.uint8) if scaling.size else (array_at(to, shape, np.uint8), space)
        box = top, left, height, width
        passes.follow(
            pixels, as_word(3), box, first, axes[n, start:stop], resamplings[start:stop], pillow, out, rest
        )
        if scaling.size:
            scale_picture(out, scaling[0], scaling[1], to)


@compiled
def _refuse_unusual(axes: ndarray, resamplings: ndarray, pillow: int) -> None:
    for number in range(len(axes)):
        down, across = axes[number, 0], axes[number, 1]
        is_tall = 2 * down.box_length > _TALLEST * across.box_length  # or might be, once it is shrunk
        if pillow < 13 and resamplings[number] > BILINEAR and is_tall:
            raise ValueError
        if (
            resamplings[number] != NONE
            and down.resized_length * across.resized_length > _MOST_PIXELS_TO_RESIZE_TO
        ):
            raise ValueError


@compiled
def _needed(first: ndarray, may_cut: bool) -> Box:
    """The edges of its box; or of what is read of that, where a crop follows the resize."""
    down, across = first[0], first[1]
    if may_cut and down.first < down.stop and across.first < across.stop:
        (top, bottom), (left, right) = resizing.used_by_bilinear(down), resizing.used_by_bilinear(across)
        return top, left, bottom, right
    return (
        down.box_start,
        across.box_start,
        down.box_start + down.box_length,
        across.box_start + across.box_length,
    )


@compiled
def _keep(row: ndarray, edges: Box) -> None:
    row[0], row[1], row[2], row[3] = edges


@compiled
def _as_stored(edges: Any, turn: int, height: int, width: int) -> Box:
    """From those in the upright photo, of this size."""
    top, bottom = (height - edges[2], height - edges[0]) if turn in (3, 4, 7, 8) else (edges[0], edges[2])
    left, right = (width - edges[3], width - edges[1]) if turn in (2, 3, 6, 7) else (edges[1], edges[3])
    return (left, top, right, bottom) if turn > 4 else (top, left, bottom, right)


@compiled
def _within(axis: Any, start: int, stop: int, held_start: int, held_length: int) -> tuple[int, int]:
    """Its box's start and length, in decoded pixels that have `start` to `stop` at the place `held`."""
    first = (axis.box_start - start) * held_length // (stop - start)
    return held_start + first, (axis.box_start + axis.box_length - start) * held_length // (
        stop - start
    ) - first


@compiled
def _first_pass(axes: ndarray, resampling: int, first: ndarray) -> int:
    """How far the photo may shrink for it. `first` gets its axes, with a box that is all that it needs."""
    for side in range(2):
        first[side] = axes[side]
        if resampling == NONE:  # the same as resizing what is shown to its own size
            axis = first[side]
            axis.box_start = axis.offset + (axis.first if axis.sign > 0 else 1 - axis.stop)
            axis.box_length = axis.resized_length = axis.stop - axis.first
            axis.offset -= axis.box_start
    down, across = first[0], first[1]
    if min(down.resized_length, across.resized_length) < 1:
        raise ValueError
    shrink = min(down.box_length // down.resized_length, across.box_length // across.resized_length)
    shrink = shrink // 2 if resampling == ANTIALIASED else shrink if resampling == BILINEAR else 1
    return 8 if shrink >= 8 else 4 if shrink >= 4 else max(min(shrink, 2), 1)


@compiled
def _decoded(
    library: ndarray, photo: Any, data: ndarray, wanted: Box, boxes: ndarray, factor: int, space: ndarray
) -> tuple[ndarray, Box, ndarray]:
    """Upright pixels, the box in them that has the edges `wanted`, and what is left of `space`.

    Within it, only `boxes` are sure to have their pixels. Those are overwritten.
    """
    turn, height, width = photo.orientation, as_word(photo.height), as_word(photo.width)
    flips_down, flips_across = turn in (3, 4, 7, 8), turn in (2, 3, 6, 7)
    top, left, bottom, right = wanted
    if not (0 <= top < bottom <= height and 0 <= left < right <= width):
        raise ValueError
    top, left, bottom, right = _as_stored(wanted, turn, height, width)
    for box in boxes:
        _keep(box, _as_stored(box, turn, height, width))
    height, width = (width, height) if turn > 4 else (height, width)
    jpeg, held = data[: photo.index_at] if photo.kind == _INDEXED_JPEG else data, (0, 0, height, width)
    edges, reader = (top, left, bottom, right), as_word(0)
    if photo.kind == _INDEXED_JPEG and (edges != held or len(boxes) > 1):
        region = find_region(jpeg, data[photo.index_at :], edges, height, width, factor)
        (reader, jpeg, space), held = blocks.start_reading(jpeg, region, boxes, factor, space), region.edges
    height, width = held[2] - held[0], held[3] - held[1]
    if factor > 1 and max(height, width) < _LEAST_SIDE_TO_SHRINK:
        raise ValueError
    pixels, space = decode(library, jpeg, reader, height, width, factor, space)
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
