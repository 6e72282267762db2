"""A JPEG through its warp, to the pixels that execution/warping.py gives it."""

from typing import Any

import numpy as np
from numpy import ndarray

from input_pipeline.native import jpeg_regions as blocks
from input_pipeline.native import resize
from input_pipeline.native.binding import Filter
from input_pipeline.native.compiler import (
    address,
    array_at,
    as_word,
    c_function,
    callback,
    compiled,
    copy_bytes,
    operation,
    take,
    zeros,
)
from input_pipeline.native.jpeg_regions import find_region, read_unit
from input_pipeline.native.warp import Box, warp_image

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
    library: ndarray, jpeg: ndarray, reader: int, height: int, width: int, factor: int, scratch: ndarray
) -> tuple[ndarray, ndarray]:
    """RGB as (rows, 3 * columns), `factor` times smaller, and what is left of `scratch`.

    `reader`, unless 0, supplies the blocks.
    Raises unless the JPEG is sound, is of that size, and takes no more memory than `scratch` has.
    """
    pixels, rest = take(scratch, (-(-height // factor), 3 * -(-width // factor)), np.uint8)
    rows, scratch = take(rest, len(pixels), np.int64)
    errors, scratch = take(scratch, _MOST_BYTES_IN_A_STRUCT, np.uint8)
    info, scratch = zeros(scratch, _MOST_BYTES_IN_A_STRUCT // 4, np.uint32)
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
            _guarded(library[_HAS_SCANS], info, 0, 0) == 0
            or (not reader and 6 * height * width < len(scratch))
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


# A JPEG through its warp, to the pixels that execution/warping.py gives it.
#
# `photos` are rows of `PHOTO`. `axes` is (photos, passes, 2) records, each a warp's `down` and `across`.


_RUNS, _JPEG, _INDEXED_JPEG = -3, 0, 1  # These are the values of images.photo.Encoding.
_LEAST_SIDE_TO_SHRINK = 16  # Below it, simplejpeg may reach the same size by another scale.
_WORDS_IN_A_BUFFER = 10

_get_buffer, _release_buffer = c_function("PyObject_GetBuffer"), c_function("PyBuffer_Release")


@compiled
def find_bytes(photos: ndarray, spans: ndarray, scratch: ndarray) -> int:
    """Gives `spans` each JPEG's or label map's address and length, and counts them, under Python's lock."""
    (buffer, _), count = take(scratch, _WORDS_IN_A_BUFFER, np.int64), 0
    for n in range(len(photos)):
        if photos[n].kind >= _JPEG or photos[n].kind == _RUNS:
            if np.int32(_get_buffer(photos[n]["data"], buffer, 0)):
                raise TypeError
            spans[n, 0], spans[n, 1] = buffer[0], buffer[2]
            _release_buffer(buffer)
            count += 1
    return count


@compiled
def warp_jpeg(
    scratch: ndarray,
    n: int,
    library: ndarray,
    photos: ndarray,
    spans: ndarray,
    axes: ndarray,
    filters: ndarray,
    views: ndarray,
    max_reduction: int,
    scaling: ndarray,
) -> None:
    """Decodes JPEG n once, and writes row n of each view, as `warp.warp_image` does.

    A row of `views` says where the view's warps start and stop, the address of its batch, and the bytes in a
    row of that. No view's first warp may be rotated.

    Raises for a photo that is not a JPEG, is damaged, or needs more memory than `scratch` has.
    """
    if photos[n].kind < _JPEG:
        raise ValueError
    own_axes, scratch = take(scratch, axes.shape[1:], axes.dtype)
    copy_bytes(own_axes, axes[n], own_axes.nbytes)
    fill, scratch = zeros(scratch, 3, np.uint8)
    factor = max_reduction
    for view in views:
        factor = min(factor, _reduction(own_axes[view[0]], filters[view[0]]))
    boxes, scratch = take(scratch, (len(views), 4), np.int64)
    for number in range(len(views)):
        first = views[number, 0]
        _keep(boxes[number], _needed(own_axes[first], factor == 1 and filters[first] == Filter.BILINEAR))
    wanted = _union(boxes)
    data = array_at(spans[n, 0], spans[n, 1], np.uint8)
    pixels, held, scratch = _decoded(library, photos[n], data, wanted, boxes, factor, scratch)
    for view in views:
        start, stop, to = view[0], view[1], view[2] + n * view[3]
        _move_box(own_axes[start, 0], wanted[0], wanted[2], held[0], held[2])
        _move_box(own_axes[start, 1], wanted[1], wanted[3], held[1], held[3])
        warp_image(pixels, fill, own_axes[start:stop], filters[start:stop], scaling, to, to, scratch)


@compiled
def _needed(first: ndarray, may_cut: bool) -> Box:
    """Returns the edges of a warp's box, or with `may_cut` of the part that a bilinear resize reads."""
    down, across = first[0], first[1]
    if may_cut and down.first < down.stop and across.first < across.stop:
        top, bottom = resize.used_by_bilinear(down)
        left, right = resize.used_by_bilinear(across)
        return top, left, bottom, right
    top, left, height, width = resize.box_of(down, across)
    return top, left, top + height, left + width


@compiled
def _union(boxes: ndarray) -> Box:
    top, left, bottom, right = boxes[0, 0], boxes[0, 1], boxes[0, 2], boxes[0, 3]
    for box in boxes:
        top, left, bottom, right = (
            min(top, box[0]),
            min(left, box[1]),
            max(bottom, box[2]),
            max(right, box[3]),
        )
    return top, left, bottom, right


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
def _move_box(axis: Any, start: int, stop: int, held_start: int, held_length: int) -> None:
    """Moves the axis's box into decoded pixels, which hold `start` to `stop` from `held_start` on."""
    first = (axis.box_start - start) * held_length // (stop - start)
    last = (axis.box_start + axis.box_length - start) * held_length // (stop - start)
    axis.box_start, axis.box_length = held_start + first, last - first


@compiled
def _reduction(first: ndarray, filter_: int) -> int:
    """Returns how many times smaller a JPEG may be decoded for its first warp: 1, 2, 4 or 8.

    execution/warping.py has the same rule for the photos that it decodes in Python.
    """
    down, across = first[0], first[1]
    shrink = min(down.box_length // down.resized_length, across.box_length // across.resized_length)
    if filter_ == Filter.ANTIALIASED:  # The filter is left a factor of at least two to work on.
        shrink //= 2
    elif filter_ != Filter.BILINEAR:
        return 1
    return 8 if shrink >= 8 else 4 if shrink >= 4 else max(min(shrink, 2), 1)


@compiled
def _decoded(
    library: ndarray, photo: Any, data: ndarray, wanted: Box, boxes: ndarray, factor: int, scratch: ndarray
) -> tuple[ndarray, Box, ndarray]:
    """Upright pixels, the box in them that has the edges `wanted`, and what is left of `scratch`.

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
        (reader, jpeg, scratch), held = (
            blocks.start_reading(jpeg, region, boxes, factor, scratch),
            region.edges,
        )
    height, width = held[2] - held[0], held[3] - held[1]
    if factor > 1 and max(height, width) < _LEAST_SIDE_TO_SHRINK:
        raise ValueError
    pixels, scratch = decode(library, jpeg, reader, height, width, factor, scratch)
    top, bottom = (top - held[0] + factor // 2) // factor, (bottom - held[0] + factor // 2) // factor
    left, right = (left - held[1] + factor // 2) // factor, (right - held[1] + factor // 2) // factor
    if not (flips_down or flips_across or turn > 4):
        return pixels, (top, left, bottom - top, right - left), scratch
    height, width = (right - left, bottom - top) if turn > 4 else (bottom - top, right - left)
    upright, scratch = take(scratch, (height, 3 * width), np.uint8)
    for y in range(height):
        for x in range(width):
            down, across = height - 1 - y if flips_down else y, width - 1 - x if flips_across else x
            row, column = (top + across, left + down) if turn > 4 else (top + down, left + across)
            for channel in range(3):
                upright[y, 3 * x + channel] = pixels[row, 3 * column + channel]
    return upright, (0, 0, height, width), scratch
