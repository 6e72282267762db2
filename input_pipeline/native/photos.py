"""Kernels that decode a JPEG with libjpeg-turbo and warp it, to the same pixels as execution/warping.py.

`photos` is an array of the dtype `images.photo.PHOTO`, and `library` is what `binding.find_libjpeg` returns.
A photo's warps are in upright coordinates, which differ from the stored ones by its EXIF orientation.
"""

from typing import Any

import numpy as np
from numpy import ndarray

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
from input_pipeline.native.jpeg_regions import find_region, read_mcu, start_reading
from input_pipeline.native.warp import Box, Edges, warp_image

_RUNS, _JPEG, _INDEXED_JPEG = -3, 0, 1  # These are the values of images.photo.Encoding.
_MIN_SIDE_TO_SHRINK = 16  # Below it, simplejpeg may reach the same size by another scale.
_PY_BUFFER_WORDS = 10

# The EXIF orientations that flip the upright image's rows, flip its columns, and exchange the two.
_FLIPPED_DOWN, _FLIPPED_ACROSS, _LAST_UNTRANSPOSED = (3, 4, 7, 8), (2, 3, 6, 7), 4

# The places in `library`: two arguments of jpeg_CreateDecompress, and then the functions' addresses.
_VERSION, _STRUCT_SIZE, _STD_ERROR, _CREATE, _MEM_SRC, _READ_HEADER = range(6)
_HAS_MULTIPLE_SCANS, _START, _READ_SCANLINES, _FINISH, _DESTROY = range(6, 11)

# Fields of jpeg_decompress_struct, counted in 32-bit numbers. They are the same in every 64-bit build.
_IMAGE_WIDTH, _IMAGE_HEIGHT = 12, 13
_OUT_COLOR_SPACE, _SCALE_NUM, _SCALE_DENOM = 16, 17, 18
_OUTPUT_WIDTH, _OUTPUT_HEIGHT, _OUTPUT_COMPONENTS = 34, 35, 37
_JCS_RGB = 2
_STRUCT_BYTES = 1024  # This is more than any of libjpeg's structs needs.

# These are counted in words.
_ENTROPY = -5  # The pointer `entropy`, from the end of jpeg_decompress_struct.
_DECODE_MCU = 1  # The function pointer `decode_mcu`, in the struct that `entropy` points to.
_READER = _STRUCT_BYTES // 8 - 1  # A spare word after jpeg_decompress_struct, for the reader's address.

# libjpeg reports an error by calling `error_exit`, which must not return. So `jpeg_guarded(function, info,
# first, second)` saves a jump buffer in `info->client_data`, installs handlers that jump back to it, and then
# calls `function(info, first, second)`. It returns the function's result, or -1 after an error or a warning.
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

_get_buffer, _release_buffer = c_function("PyObject_GetBuffer"), c_function("PyBuffer_Release")


@compiled
def find_bytes(photos: ndarray, spans: ndarray, scratch: ndarray) -> int:
    """Writes the address and length of each JPEG's or label map's bytes to its row of `spans`.

    It needs the GIL. Returns how many rows it wrote; those of other photos are left as they are.
    """
    buffer, _ = take(scratch, _PY_BUFFER_WORDS, np.int64)
    count = 0
    for n in range(len(photos)):
        if photos[n].kind >= _JPEG or photos[n].kind == _RUNS:
            if np.int32(_get_buffer(photos[n]["data"], buffer, 0)):
                raise TypeError
            spans[n, 0], spans[n, 1] = buffer[0], buffer[2]  # These are Py_buffer's `buf` and `len`.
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

    `spans` comes from `find_bytes`. `axes` has the shape (photos, warps, 2), and holds the warps of all the
    views. A row of `views` says where the view's warps start and stop, the address of its batch, and the
    bytes in a row of that. No view's first warp may be rotated. The JPEG is decoded at most `max_reduction`
    times smaller.

    Raises for a photo that is not a JPEG, is damaged, or needs more memory than `scratch` has.
    """
    if photos[n].kind < _JPEG:
        raise ValueError
    own_axes, scratch = take(scratch, axes.shape[1:], axes.dtype)  # This is a copy, because its boxes move.
    copy_bytes(own_axes, axes[n], own_axes.nbytes)
    fill, scratch = zeros(scratch, 3, np.uint8)
    factor = max_reduction
    for view in views:
        factor = min(factor, _reduction(own_axes[view[0]], filters[view[0]]))
    boxes, scratch = take(scratch, (len(views), 4), np.int64)
    for number in range(len(views)):
        first = views[number, 0]
        may_trim = factor == 1 and filters[first] == Filter.BILINEAR
        _store_edges(boxes[number], _needed_edges(own_axes[first], may_trim))
    wanted = _union(boxes)
    data = array_at(spans[n, 0], spans[n, 1], np.uint8)
    pixels, found, scratch = _decode_upright(library, photos[n], data, wanted, boxes, factor, scratch)
    for view in views:
        start, stop = view[0], view[1]
        to = view[2] + n * view[3]
        _move_box(own_axes[start, 0], wanted[0], wanted[2], found[0], found[2])
        _move_box(own_axes[start, 1], wanted[1], wanted[3], found[1], found[3])
        warp_image(pixels, fill, own_axes[start:stop], filters[start:stop], scaling, to, pixels[:0], scratch)


@compiled
def _reduction(warp: ndarray, filter_: int) -> int:
    """Returns how many times smaller a JPEG may be decoded for its first warp: 1, 2, 4 or 8.

    execution/warping.py has the same rule for the photos that it decodes in Python.
    """
    down, across = warp[0], warp[1]
    shrink = min(down.box_length // down.resized_length, across.box_length // across.resized_length)
    if filter_ == Filter.ANTIALIASED:  # The filter is left a factor of at least two to work on.
        shrink //= 2
    elif filter_ != Filter.BILINEAR:
        return 1
    return 8 if shrink >= 8 else 4 if shrink >= 4 else max(min(shrink, 2), 1)


@compiled
def _needed_edges(warp: ndarray, may_trim: bool) -> Edges:
    """Returns the edges of a warp's box, or with `may_trim` of the part that a bilinear resize reads."""
    down, across = warp[0], warp[1]
    if may_trim and down.first < down.stop and across.first < across.stop:
        top, bottom = resize.used_by_bilinear(down)
        left, right = resize.used_by_bilinear(across)
        return top, left, bottom, right
    top, left, height, width = resize.box_of(down, across)
    return top, left, top + height, left + width


@compiled
def _union(boxes: ndarray) -> Edges:
    """Returns the edges of the smallest box that holds all of these, which are rows of edges."""
    top, left, bottom, right = boxes[0, 0], boxes[0, 1], boxes[0, 2], boxes[0, 3]
    for box in boxes:
        top, left = min(top, box[0]), min(left, box[1])
        bottom, right = max(bottom, box[2]), max(right, box[3])
    return top, left, bottom, right


@compiled
def _store_edges(row: ndarray, edges: Edges) -> None:
    row[0], row[1], row[2], row[3] = edges


@compiled
def _move_box(axis: Any, start: int, stop: int, new_start: int, new_length: int) -> None:
    """Moves an axis's box from the photo's pixels to the decoded ones.

    The photo's pixels from `start` to `stop` became the `new_length` decoded pixels from `new_start` on.
    """
    first = (axis.box_start - start) * new_length // (stop - start)
    last = (axis.box_start + axis.box_length - start) * new_length // (stop - start)
    axis.box_start, axis.box_length = new_start + first, last - first


@compiled
def _decode_upright(
    library: ndarray, photo: Any, data: ndarray, wanted: Edges, boxes: ndarray, factor: int, scratch: ndarray
) -> tuple[ndarray, Box, ndarray]:
    """Decodes at least the part `wanted` of a photo, `factor` times smaller, and turns it upright.

    Only the pixels inside `boxes` are sure to be decoded. `boxes` is overwritten with stored coordinates.

    Returns:
        The pixels, the box in them where `wanted` lies, and the rest of `scratch`.
    """
    orientation = photo.orientation
    height, width = as_word(photo.height), as_word(photo.width)
    top, left, bottom, right = wanted
    if not (0 <= top < bottom <= height and 0 <= left < right <= width):
        raise ValueError
    edges = _stored_edges(wanted, orientation, height, width)
    for box in boxes:
        _store_edges(box, _stored_edges(box, orientation, height, width))
    is_transposed = orientation > _LAST_UNTRANSPOSED
    if is_transposed:
        height, width = width, height

    is_indexed = photo.kind == _INDEXED_JPEG
    jpeg = data[: photo.index_at] if is_indexed else data
    decoded = 0, 0, height, width  # These are the edges of the part that will be decoded.
    reader = as_word(0)
    if is_indexed and (edges != decoded or len(boxes) > 1):
        region = find_region(jpeg, data[photo.index_at :], edges, height, width, factor)
        reader, jpeg, scratch = start_reading(jpeg, region, boxes, factor, scratch)
        decoded = region.edges
    height, width = decoded[2] - decoded[0], decoded[3] - decoded[1]
    if factor > 1 and max(height, width) < _MIN_SIDE_TO_SHRINK:
        raise ValueError
    pixels, scratch = _decode(library, jpeg, reader, height, width, factor, scratch)

    # Each edge moves to the nearest edge of a decoded pixel.
    top = (edges[0] - decoded[0] + factor // 2) // factor
    left = (edges[1] - decoded[1] + factor // 2) // factor
    bottom = (edges[2] - decoded[0] + factor // 2) // factor
    right = (edges[3] - decoded[1] + factor // 2) // factor
    flips_down, flips_across = orientation in _FLIPPED_DOWN, orientation in _FLIPPED_ACROSS
    if not (flips_down or flips_across or is_transposed):
        return pixels, (top, left, bottom - top, right - left), scratch
    height, width = (right - left, bottom - top) if is_transposed else (bottom - top, right - left)
    upright, scratch = take(scratch, (height, 3 * width), np.uint8)
    for y in range(height):
        for x in range(width):
            down = height - 1 - y if flips_down else y
            across = width - 1 - x if flips_across else x
            row, column = (top + across, left + down) if is_transposed else (top + down, left + across)
            for channel in range(3):
                upright[y, 3 * x + channel] = pixels[row, 3 * column + channel]
    return upright, (0, 0, height, width), scratch


@compiled
def _stored_edges(edges: Any, orientation: int, height: int, width: int) -> Edges:
    """Converts edges in an upright photo of this size to edges in its stored pixels."""
    top, left, bottom, right = edges[0], edges[1], edges[2], edges[3]
    if orientation in _FLIPPED_DOWN:
        top, bottom = height - bottom, height - top
    if orientation in _FLIPPED_ACROSS:
        left, right = width - right, width - left
    return (left, top, right, bottom) if orientation > _LAST_UNTRANSPOSED else (top, left, bottom, right)


@compiled
def _decode(
    library: ndarray, jpeg: ndarray, reader: int, height: int, width: int, factor: int, scratch: ndarray
) -> tuple[ndarray, ndarray]:
    """Returns a JPEG as an RGB image that is `factor` times smaller, and the rest of `scratch`.

    Unless `reader` is 0, it is an address from `start_reading`, and the coefficients come from there. Raises
    if the JPEG is damaged, has another height or width, or needs more memory than `scratch` has.
    """
    pixels, rest = take(scratch, (-(-height // factor), 3 * -(-width // factor)), np.uint8)
    rows, scratch = take(rest, len(pixels), np.int64)
    errors, scratch = take(scratch, _STRUCT_BYTES, np.uint8)  # This is a jpeg_error_mgr.
    info, scratch = zeros(scratch, _STRUCT_BYTES // 4, np.uint32)  # This is a jpeg_decompress_struct.
    for y in range(len(rows)):
        rows[y] = address(pixels[y])
    array_at(address(info), 1, np.int64)[0] = _unguarded(library[_STD_ERROR], errors)  # This sets `err`.
    succeeded = (
        _guarded(library[_CREATE], info, library[_VERSION], library[_STRUCT_SIZE]) >= 0
        and _guarded(library[_MEM_SRC], info, jpeg, len(jpeg)) >= 0
        and _guarded(library[_READ_HEADER], info, 1, 0) == 1
        and (info[_IMAGE_HEIGHT] == height and info[_IMAGE_WIDTH] == width)
        # With several scans, libjpeg allocates two bytes for every coefficient. `scratch` is the limit.
        and (
            _guarded(library[_HAS_MULTIPLE_SCANS], info, 0, 0) == 0
            or (not reader and 6 * height * width < len(scratch))
        )
        and _read_rows(library, info, reader, factor, pixels.shape[1], rows)
    )
    _guarded(library[_DESTROY], info, 0, 0)
    if not succeeded:
        raise ValueError
    return pixels, rest


@compiled
def _read_rows(
    library: ndarray, info: ndarray, reader: int, factor: int, row_bytes: int, rows: ndarray
) -> bool:
    """Decodes the pixels to the addresses in `rows`, after the header. Returns whether it succeeded."""
    info[_OUT_COLOR_SPACE] = _JCS_RGB
    info[_SCALE_NUM], info[_SCALE_DENOM] = 1, factor
    if _guarded(library[_START], info, 0, 0) != 1:
        return False
    if info[_OUTPUT_HEIGHT] != len(rows) or info[_OUTPUT_WIDTH] * info[_OUTPUT_COMPONENTS] != row_bytes:
        return False
    if reader:  # This replaces libjpeg's Huffman decoder.
        words = array_at(address(info), _READER + 1, np.int64)
        entropy = array_at(words[library[_STRUCT_SIZE] // 8 + _ENTROPY], _DECODE_MCU + 1, np.int64)
        words[_READER] = reader
        entropy[_DECODE_MCU] = _address_of_decode_mcu()
    done = 0
    while done < len(rows):
        count = _guarded(library[_READ_SCANLINES], info, rows[done:], len(rows) - done)
        if count <= 0:
            return False
        done += count
    return _guarded(library[_FINISH], info, 0, 0) == 1


@compiled
def _decode_mcu(info: int, blocks: int) -> None:
    """Stands in for libjpeg's `decode_mcu`. If it raises, libjpeg suspends, and returns no more rows."""
    read_mcu(array_at(info, _READER + 1, np.int64)[_READER], blocks)


_address_of_decode_mcu = callback(_decode_mcu)
