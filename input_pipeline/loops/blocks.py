"""Reading a region's blocks for libjpeg, in place of its own Huffman decoder, which is slower.

A reader is bare memory, as libjpeg calls back for each unit. See huffman.py for the words.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from input_pipeline.loops.compiling import compiled
from input_pipeline.loops.huffman import MOST_BYTES_PER_UNIT, NO_CODE, QUICK_BITS, long_code, quick_tables
from input_pipeline.loops.machine import Integer, address, load_bits
from input_pipeline.loops.regions import (
    Region,
    marks_needed,
    prefetch_run,
    unescape_run,
    units_between_marks,
    write_header,
)
from input_pipeline.loops.space import array_at, take, zeros

_LENGTH = 64  # of a block
_RUNS_AHEAD = 2
_BY_DIAGONAL = sorted(range(_LENGTH), key=lambda n: (s := n // 8 + n % 8, n if s % 2 else -n))
# Where each value goes. As in libjpeg, one beyond the block goes last, as does the zero that ends it.
_PLACES = np.array(_BY_DIAGONAL + _LENGTH * [_LENGTH - 1], np.uint8)

# A run has where it starts and stops in `plain`, in bits, and each channel's last DC value before and after.
# Outside its `units`, the blocks are left blank.
_RUN = np.dtype([("bit", "i8"), ("stop", "i8"), ("last", "i8", 3), ("at_stop", "i8", 3), ("units", "i8", 2)])
_ADDRESSES = "runs", "plain", "short", "channels", "steps"
_COUNTS = "run_count", "channel_count", "units_in_a_run", "run", "unit"
_READER = np.dtype([(name, np.int64) for name in (*_ADDRESSES, *_COUNTS)])


@compiled
def _step(code: int, is_ac: int) -> Integer:
    """From a code to three numbers: its value's mask << 16, places to go on << 8, and bits with the value."""
    size, zeros_before = code & 15, code >> 4 & 15
    places = 1 if not is_ac else zeros_before + 1 if size or zeros_before == 15 else _LENGTH
    return np.uint32(((1 << size) - 1) << 16 | places << 8 | (code >> 8) + size if code else 0)


@compiled
def start_reading(
    data: ndarray, region: Region, boxes: ndarray, factor: int, space: ndarray
) -> tuple[int, ndarray, ndarray]:
    """A reader's address, a JPEG of the region that lacks its blocks, and what is left of `space`.

    Only `boxes` get their pixels.
    """
    readers, space = zeros(space, 1, _READER)
    runs, space = take(space, len(region.rows), _RUN)
    plain, space = take(space, region.bytes_in_runs + MOST_BYTES_PER_UNIT, np.uint8)
    jpeg, space = take(space, len(region.short) + 2, np.uint8)
    steps, space = quick_tables(region.short, region.channels, space)
    for channel in range(len(steps)):
        for is_ac in range(2):
            table = steps[channel, is_ac]
            for slot in range(len(table)):
                table[slot] = _step(table[slot], is_ac)
    at = 0
    for row in range(len(runs)):
        prefetch_run(data, region, min(row + _RUNS_AHEAD, len(runs) - 1))
        (left, right), apart = marks_needed(region, row, boxes, factor), units_between_marks(region)
        run, (start, stop) = runs[row], unescape_run(data, region.rows[row], left, right, plain[at:])
        run.units[0], run.units[1] = (left - region.left) * apart, (right - region.left) * apart
        run.bit, run.stop, at = 8 * at + start, 8 * at + stop, at + (stop >> 3) + 1
        for channel in range(3):
            run.last[channel] = region.rows[row, left, 2 + channel]
            run.at_stop[channel] = region.rows[row, right, 2 + channel]
    write_header(region, jpeg)
    jpeg[-2], jpeg[-1] = 0xFF, 0xD9
    reader = readers[0]
    reader.runs, reader.plain, reader.steps = address(runs), address(plain), address(steps)
    reader.short, reader.channels = address(region.short), address(region.channels)
    reader.run_count, reader.channel_count = len(runs), len(region.channels)
    reader.units_in_a_run = region.units_in_a_run
    return address(readers), jpeg, space


@compiled
def _long_step(reader: Any, channel: int, is_ac: int, bits: Integer) -> Integer:
    table = array_at(reader.channels, (reader.channel_count, 3), np.int16)[channel, 1 + is_ac]
    code = long_code(array_at(reader.short, 0, np.uint8), table, np.int64(bits >> np.uint64(48)))
    if code == NO_CODE:
        raise ValueError
    return _step(code, is_ac)


@compiled
def _value(bits: Integer, step: Integer) -> Integer:
    mask = np.int64(step >> 16)
    value = np.int64(bits >> np.uint64(-np.int64(step) & 63)) & mask
    return value - mask if 2 * value < mask else value


@compiled
def _bits_at(plain: int, bit: int) -> Integer:
    """The next 57 or more, at the top."""
    return np.uint64(load_bits(plain + (bit >> 3)) << (bit & 7))


@compiled
def _read_block(reader: Any, channel: int, bit: int, block: ndarray) -> int:
    """Returns where it ends. Its first value is the change from the last block's."""
    steps = array_at(reader.steps, (reader.channel_count, 2, 1 << QUICK_BITS), np.uint32)[channel]
    plain, place, unused = reader.plain, np.uint64(0), np.uint64(64 - QUICK_BITS)
    bits = _bits_at(plain, bit)
    step = steps[0, bits >> unused]
    while place < np.uint64(_LENGTH):
        if not step:
            step = _long_step(reader, channel, np.int64(place > 0), bits)
        value, place, bit = _value(bits, step), place + np.uint64(step >> 8 & 255), bit + (step & 63)
        # The next code is looked up in the bits at hand, so as not to wait for new ones.
        step, bits = steps[1, bits << np.uint64(step & 63) >> unused], _bits_at(plain, bit)
        block[_PLACES[place - np.uint64(1)]] = value
    return bit


@compiled
def read_unit(at: int, blocks: int) -> None:
    """Fills the zeroed blocks whose addresses are at `blocks`. Raises if they do not fit the index.

    A damaged index may claim more than a unit has, but at most ten. For one scan, libjpeg always gives ten.
    """
    reader, number = array_at(at, 1, _READER)[0], 0
    if reader.run == reader.run_count:
        raise ValueError
    run = array_at(reader.runs, reader.run_count, _RUN)[reader.run]
    channels, bit = array_at(reader.channels, (reader.channel_count, 3), np.int16), run.bit
    for channel in range(len(channels) if run.units[0] <= reader.unit < run.units[1] else 0):
        for _ in range(channels[channel, 0]):
            block = array_at(array_at(blocks, number + 1, np.int64)[number], _LENGTH, np.int16)
            bit, number = _read_block(reader, channel, bit, block), number + 1
            block[0] = run.last[channel] = run.last[channel] + block[0]
    run.bit, reader.unit = bit, reader.unit + 1
    if bit > run.stop:
        raise ValueError
    if reader.unit == reader.units_in_a_run:
        reader.run, reader.unit = reader.run + 1, 0
        for channel in range(3):
            if bit != run.stop or run.last[channel] != run.at_stop[channel]:
                raise ValueError
