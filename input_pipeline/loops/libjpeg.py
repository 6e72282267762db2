"""Decoding one JPEG through libjpeg's C interface. `library` is as photos/libjpeg.py finds it."""

import numpy as np
from numpy import ndarray

from input_pipeline.loops.blocks import read_unit
from input_pipeline.loops.compiling import compiled
from input_pipeline.loops.machine import address, c_function, callback, operation
from input_pipeline.loops.space import array_at, take, zeros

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
