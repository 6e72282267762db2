"""Cutting a box out of a JPEG by its index, by copying runs of its blocks. See huffman.py for the words."""

import numpy as np
from numpy import ndarray

from input_pipeline.loops.compiling import compiled
from input_pipeline.loops.huffman import (
    MOST_BYTES_PER_UNIT,
    has_ff,
    pass_unit,
    peek,
    quick_tables,
    tables_fit,
    unescape,
)
from input_pipeline.loops.machine import (
    Integer,
    address,
    as_word,
    clear_bytes,
    copy_bytes,
    load_bits,
    store_bits,
)
from input_pipeline.loops.space import array_at, take, zeros

Edges = tuple[int, int, int, int]  # top, left, bottom, right

_LAYOUT_BYTES, _MARK_LENGTH, _PIXELS_BETWEEN_MARKS = 10, 5, 24  # as docs/formats.md has them
_CONTEXT = 2  # colour is interpolated from this many pixels beyond a box, so those are kept too
_LEAST_WIDTH = 5  # libjpeg does not interpolate the colour of a narrower picture
_SPARE_BYTES = 512 * 10  # libjpeg-turbo reads a unit the slow way unless this many follow it


@compiled
def _has_fill_bytes(data: ndarray, marks: ndarray) -> bool:
    """Whether a restart marker has spare 0xFFs before it, which `find_marks` takes for data."""
    restarts = False
    for row in range(1, len(marks)):  # a restart zeroes the DC values; without one, this is all it costs
        restarts |= marks[row, 0, 2] == 0 and marks[row, 0, 3] == 0 and marks[row, 0, 4] == 0
    found = False
    for at in range(_position(marks[0, 0]) >> 3, len(data) - 2 if restarts else 0):
        here = np.uint64(at)
        pair = data[here] & data[here + np.uint64(1)]
        found |= (pair == 0xFF) & (data[here + np.uint64(2)] & 0xF8 == 0xD0)
    return found


@compiled
def _put(out: ndarray, state: tuple[int, int, int], bits: int, count: int) -> tuple[int, int, int]:
    """`state` is the bytes written, the bits held back, and how many those are."""
    size, held, held_count = state[0], state[1] << count | bits, state[2] + count
    while held_count >= 8:
        held_count -= 8
        out[np.uint64(size)] = byte = held >> held_count & 0xFF
        out[np.uint64(size + 1)] = 0
        size += 1 + (byte == 0xFF)
    return size, held & 0xFF, held_count


@compiled
def _put_run(
    out: ndarray, state: tuple[int, int, int], plain: ndarray, start: int, stop: int
) -> tuple[int, int, int]:
    lead = min(-start & 7, stop - start)
    size, held, held_count = _put(out, state, peek(plain, start) >> (16 - lead), lead)
    start += lead
    at, end = start >> 3, stop >> 3
    while at < end:
        if at + 8 <= end:  # most words need no escaping
            word = load_bits(address(plain) + at)
            shifted = np.int64(np.uint64(word) >> np.uint64(held_count)) | held << 56 << 8 - held_count
            if not has_ff(shifted):
                store_bits(address(out) + size, shifted)
                size, held, at = size + 8, word & 0xFF, at + 8
                continue
        size, held, held_count = _put(out, (size, held, held_count), plain[np.uint64(at)], 8)
        at += 1
    tail = (stop - start) & 7
    return _put(out, (size, held & 0xFF, held_count), peek(plain, stop - tail) >> (16 - tail), tail)


@compiled
def _put_dc(
    out: ndarray, state: tuple[int, int, int], short: ndarray, table: int, change: int
) -> tuple[int, int, int]:
    size, code, symbol = 0, 0, table + 16
    while abs(change) >> size:
        size += 1
    for length in range(1, 17):
        for _ in range(short[table + length - 1]):
            if short[symbol] == size and size < 16 and code >> length == 0:
                return _put(
                    out, state, code << size | (change - (change < 0)) & ((1 << size) - 1), length + size
                )
            code, symbol = code + 1, symbol + 1
        code *= 2
    raise ValueError


@compiled
def _position(mark: ndarray) -> Integer:
    return np.int64(mark[0]) & 0xFFFF | (np.int64(mark[1]) & 0xFFFF) << 16


@compiled
def _splice(
    data: ndarray, short: ndarray, channels: ndarray, rows: ndarray, left: int, right: int, space: ndarray
) -> tuple[ndarray, ndarray]:
    """A whole JPEG of the units between two of each row's marks. Only each run's first DC codes change."""
    total = longest = 0
    for row in range(len(rows)):
        start, end = _position(rows[row, left]) >> 3, _position(rows[row, right]) >> 3
        if not start <= end < len(data):
            raise ValueError
        total, longest = total + end + 1 - start, max(longest, end + 1 - start)
    quick, space = quick_tables(short, channels, space)
    last, space = zeros(space, 3, np.int64)
    written, space = zeros(space, 3, np.int64)
    firsts, space = zeros(space, (3, 3), np.int64)
    no_places, space = take(space, 0, np.int32)
    plain, space = zeros(space, longest + MOST_BYTES_PER_UNIT, np.uint8)
    out, _ = take(space, len(short) + 2 * total + 32 * len(rows) + 4 + _SPARE_BYTES, np.uint8)
    copy_bytes(out, short, len(short))
    state = len(short), np.int64(0), np.int64(0)
    for row in range(len(rows)):
        start, end = _position(rows[row, left]), _position(rows[row, right])
        stop = 8 * (unescape(data, start >> 3, (end >> 3) + 1, plain, no_places) - 1) + (end & 7)
        for channel in range(3):
            last[channel] = rows[row, left, 2 + channel]
        if pass_unit(plain, start & 7, short, channels, quick, last, firsts) > stop:
            raise ValueError
        for channel in range(len(channels)):
            state = _put_dc(out, state, short, channels[channel, 1], firsts[channel, 2] - written[channel])
            following = firsts[channel + 1, 0] if channel + 1 < len(channels) else stop
            state = _put_run(out, state, plain, firsts[channel, 1], following)
            written[channel] = rows[row, right, 2 + channel]
    size = _put(out, state, (1 << (-state[2] & 7)) - 1, -state[2] & 7)[0]
    out[size], out[size + 1] = 0xFF, 0xD9
    clear_bytes(out[size + 2 :], _SPARE_BYTES)
    return take(space, size + 2 + _SPARE_BYTES, np.uint8)


@compiled
def cut(
    data: ndarray, index: ndarray, box: Edges, height: int, width: int, factor: int, space: ndarray
) -> tuple[ndarray, Edges, ndarray]:
    """A JPEG that gives `box` the pixels it has in `data`, the edges that it holds, and the rest of `space`.

    `factor` is how far it will be shrunk. Raises for an index that cannot be trusted, and never reads outside
    its inputs.
    """
    if len(index) < _LAYOUT_BYTES:
        raise ValueError
    layout = array_at(address(index), _LAYOUT_BYTES // 2, np.uint16)
    length, size_at, count = as_word(layout[0]), as_word(layout[1]), as_word(layout[4])
    unit_height, unit_width = as_word(layout[2]), as_word(layout[3])
    if unit_height not in (8, 16, 24, 32) or unit_width not in (8, 16, 24, 32) or size_at + 4 > length:
        raise ValueError
    short_at, step = _LAYOUT_BYTES + 6 * count, max(1, _PIXELS_BETWEEN_MARKS // unit_width) * unit_width
    shape = -(-height // unit_height), -(-width // step) + 1, _MARK_LENGTH
    if len(index) != short_at + length + 2 * shape[0] * shape[1] * shape[2]:
        raise ValueError
    stored = array_at(address(index) + _LAYOUT_BYTES, (count, 3), np.int16)
    marks = array_at(address(index) + short_at + length, shape, np.int16)
    short, size = index[short_at : short_at + length], index[short_at + size_at :]
    if 256 * size[0] + size[1] != height or 256 * size[2] + size[3] != width:
        raise ValueError
    if not tables_fit(short, stored) or _has_fill_bytes(data, marks):
        raise ValueError
    more = _CONTEXT * factor
    top = max(box[0] - more, 0) // unit_height
    left = max(min(box[1] - more, box[3] - _LEAST_WIDTH * factor), 0) // step
    bottom, right = -(-min(box[2] + more, height) // unit_height), -(-min(box[3] + more, width) // step)
    part, space = _splice(data, short, stored, marks[top:bottom], left, right, space)
    held = top * unit_height, left * step, min(bottom * unit_height, height), min(right * step, width)
    height, width, size = held[2] - held[0], held[3] - held[1], part[size_at:]
    size[0], size[1], size[2], size[3] = height >> 8, height, width >> 8, width
    return part, held, space


@compiled
def cut_into(
    data: ndarray, index: ndarray, box: ndarray, height: int, width: int, factor: int, space: ndarray
) -> None:
    """`box` gets six numbers: the edges that are held, then where in `space` the JPEG starts and stops."""
    part, held, _ = cut(data, index, (box[0], box[1], box[2], box[3]), height, width, factor, space)
    box[0], box[1], box[2], box[3] = held
    box[4] = address(part) - address(space)
    box[5] = box[4] + len(part)
