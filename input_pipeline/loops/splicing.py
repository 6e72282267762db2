"""Making a JPEG of a region, by copying its runs of blocks, for any decoder. See huffman.py for the words."""

import numpy as np
from numpy import ndarray

from input_pipeline.loops.compiling import compiled
from input_pipeline.loops.huffman import MOST_BYTES_PER_UNIT, has_ff, pass_unit, peek, quick_tables
from input_pipeline.loops.machine import address, clear_bytes, load_bits, store_bits
from input_pipeline.loops.regions import Region, find_region, unescape_run, write_header
from input_pipeline.loops.space import take, zeros

_SPARE_BYTES = 512 * 10  # libjpeg-turbo reads a unit the slow way unless this many follow it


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
def _splice(data: ndarray, region: Region, space: ndarray) -> tuple[int, int]:
    """Returns the JPEG's address and length. Only each run's first DC codes change."""
    short, channels, rows = region.short, region.channels, region.rows
    quick, space = quick_tables(short, channels, space)
    last, space = zeros(space, 3, np.int64)
    written, space = zeros(space, 3, np.int64)
    firsts, space = zeros(space, (3, 3), np.int64)
    plain, space = take(space, region.bytes_in_runs + MOST_BYTES_PER_UNIT, np.uint8)
    out, _ = take(space, len(short) + 2 * region.bytes_in_runs + 32 * len(rows) + 4 + _SPARE_BYTES, np.uint8)
    write_header(region, out)
    state = len(short), np.int64(0), np.int64(0)
    for row in range(len(rows)):
        start, stop = unescape_run(data, region.rows[row], region.left, region.right, plain)
        for channel in range(3):
            last[channel] = rows[row, region.left, 2 + channel]
        if pass_unit(plain, start, short, channels, quick, last, firsts) > stop:
            raise ValueError
        for channel in range(len(channels)):
            state = _put_dc(out, state, short, channels[channel, 1], firsts[channel, 2] - written[channel])
            following = firsts[channel + 1, 0] if channel + 1 < len(channels) else stop
            state = _put_run(out, state, plain, firsts[channel, 1], following)
            written[channel] = rows[row, region.right, 2 + channel]
    size = _put(out, state, (1 << (-state[2] & 7)) - 1, -state[2] & 7)[0]
    out[size], out[size + 1] = 0xFF, 0xD9
    clear_bytes(out[size + 2 :], _SPARE_BYTES)
    return address(out), size + 2 + _SPARE_BYTES


@compiled
def cut_into(
    data: ndarray, index: ndarray, box: ndarray, height: int, width: int, factor: int, space: ndarray
) -> None:
    """`box` gets six numbers: the edges that are held, then where in `space` the JPEG starts and stops."""
    region = find_region(data, index, (box[0], box[1], box[2], box[3]), height, width, factor)
    start, length = _splice(data, region, space)
    box[0], box[1], box[2], box[3] = region.edges
    box[4] = start - address(space)
    box[5] = box[4] + length
