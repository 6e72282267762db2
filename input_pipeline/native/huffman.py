"""Stepping through a JPEG's Huffman-coded blocks, without decoding pixels.

`channels` is `Header.channels` as an array. A mark is a place between two units: its position in
the file in bits, as two 16-bit halves, and each channel's last DC value, which the next is coded from.
"""

import numpy as np
from numpy import ndarray

from input_pipeline.native.compiler import Integer, address, compiled, load_bits, store_bits, zeros

MOST_BYTES_PER_UNIT = 4096  # ten blocks of 64 values, each of up to 31 bits
QUICK_BITS = 10
NO_CODE = 16 << 8 | 0x10  # a symbol that no table needs, which ends a block

_MOST_BLOCKS_PER_UNIT = 10
_ONES, _LOW_BITS = np.uint64(0x0101010101010101), np.uint64(0x7F7F7F7F7F7F7F7F)


@compiled
def has_ff(word: int) -> bool:
    """Whether any of its eight bytes is 0xFF."""
    bits = np.uint64(word)  # a signed sum must not overflow
    return ((bits & _LOW_BITS) + _ONES) & bits & ~_LOW_BITS != 0


@compiled
def tables_fit(short: ndarray, channels: ndarray) -> bool:
    """Nothing here checks an index, so every table must lie inside `short`, and a unit be no larger."""
    if not 1 <= len(channels) <= 3:
        return False
    blocks = 0
    for channel in range(len(channels)):
        blocks += channels[channel, 0]
        if channels[channel, 0] < 1 or blocks > _MOST_BLOCKS_PER_UNIT:
            return False
        for kind in range(2):
            table = end = channels[channel, 1 + kind]
            if not 0 <= table <= len(short) - 16:
                return False
            for length in range(16):
                end += short[table + length]
            if end + 16 > len(short):
                return False
    return True


@compiled
def unescape(data: ndarray, start: int, stop: int, plain: ndarray, places: ndarray) -> Integer:
    """Drops the zero after each 0xFF, and restart markers. `places`, unless empty, gets each byte's."""
    count, at, one = np.uint64(0), np.uint64(start), np.uint64(1)
    stop = max(min(stop, len(data) - 1), 0)
    while at < np.uint64(stop):
        if not len(places) and np.int64(at) + 8 < stop:
            word = load_bits(address(data) + np.int64(at))
            if not has_ff(word):
                store_bits(address(plain) + np.int64(count), word)
                count, at = count + np.uint64(8), at + np.uint64(8)
                continue
        plain[count] = byte = data[at]
        if len(places):
            places[count] = at
        if byte == 0xFF:
            at += one
            count -= np.uint64(0xD0 <= data[at] <= 0xD7)
        count, at = count + one, at + one
    return np.int64(count)


@compiled
def quick_tables(short: ndarray, channels: ndarray, scratch: ndarray) -> tuple[ndarray, ndarray]:
    """For the bits that start with a short code, 256 * its length + its symbol."""
    quick, scratch = zeros(scratch, (len(channels), 2, 1 << QUICK_BITS), np.int32)
    for channel in range(len(channels)):
        for kind in range(2):
            table, slot, symbol = channels[channel, 1 + kind], 0, 0
            for length in range(1, QUICK_BITS + 1):
                for _ in range(short[table + length - 1]):
                    for _ in range(min(1 << (QUICK_BITS - length), quick.shape[2] - slot)):
                        quick[channel, kind, slot] = length << 8 | short[table + 16 + symbol]
                        slot += 1
                    symbol += 1
    return quick, scratch


@compiled
def peek(plain: ndarray, bit: int) -> Integer:
    """The next 16 bits."""
    at = np.uint64(bit >> 3)
    word = (
        np.int64(plain[at]) << 16
        | np.int64(plain[at + np.uint64(1)]) << 8
        | np.int64(plain[at + np.uint64(2)])
    )
    return word >> (8 - (bit & 7)) & 0xFFFF


@compiled
def long_code(short: ndarray, table: int, bits: int) -> int:
    """As an entry of `quick_tables`."""
    first, symbols = 0, table + 16
    for length in range(1, 17):
        count, code = int(short[table + length - 1]), bits >> (16 - length)
        if code < first + count:
            return length << 8 | short[symbols + code - first]
        first, symbols = 2 * (first + count), symbols + count
    return NO_CODE


@compiled
def pass_unit(
    plain: ndarray,
    bit: int,
    short: ndarray,
    channels: ndarray,
    quick: ndarray,
    last: ndarray,
    firsts: ndarray,
) -> int:
    """Returns where the unit ends, and updates the `last` DC values.

    `firsts` gets, for each channel's first block, where its DC code starts and ends, and its value.
    """
    for channel in range(len(channels)):
        for block in range(channels[channel, 0]):
            bits, start = peek(plain, bit), bit
            code = quick[channel, 0, bits >> (16 - QUICK_BITS)] or long_code(
                short, channels[channel, 1], bits
            )
            size = code & 15
            change = peek(plain, bit + (code >> 8)) >> (16 - size)
            last[channel] += change if 2 * change >= 1 << size else change + 1 - (1 << size)
            bit += (code >> 8) + size
            if block == 0:
                firsts[channel, 0], firsts[channel, 1], firsts[channel, 2] = start, bit, last[channel]
            done = 1
            while done < 64:
                bits = peek(plain, bit)
                code = quick[channel, 1, bits >> (16 - QUICK_BITS)] or long_code(
                    short, channels[channel, 2], bits
                )
                bit += (code >> 8) + (code & 15)
                done += 1 + (code >> 4 & 15) if code & 15 or code & 255 == 0xF0 else 64
    return bit


@compiled
def find_marks(
    data: ndarray,
    start: int,
    short: ndarray,
    channels: ndarray,
    columns: int,
    apart: int,
    restart_rows: int,
    marks: ndarray,
    scratch: ndarray,
) -> bool:
    """Marks each row of `columns` units at every `apart`, and at its end. False if that is no use."""
    if not tables_fit(short, channels):
        return False
    plain, scratch = zeros(scratch, len(data) + MOST_BYTES_PER_UNIT, np.uint8)
    places, scratch = zeros(scratch, len(data), np.int32)
    last, scratch = zeros(scratch, 3, np.int64)
    firsts, scratch = zeros(scratch, (3, 3), np.int64)
    quick, scratch = quick_tables(short, channels, scratch)
    bit, end = np.int64(0), 8 * unescape(data, start, len(data), plain, places)
    for row in range(len(marks)):
        if restart_rows and row % restart_rows == 0:
            bit = (bit + 7) & ~7
            last.fill(0)
        for column in range(columns + 1):
            for channel in range(3):  # beyond these, the step from one run to the next would have no code
                if bit >= end or not (-1024 <= last[channel] < 1024 and -1024 <= firsts[channel, 2] < 1024):
                    return False
            if column % apart == 0 or column == columns:
                mark, position = marks[row, (column + apart - 1) // apart], 8 * places[bit >> 3] + (bit & 7)
                mark[0], mark[1], mark[2], mark[3], mark[4] = (
                    position,
                    position >> 16,
                    last[0],
                    last[1],
                    last[2],
                )
            if column < columns:
                bit = pass_unit(plain, bit, short, channels, quick, last, firsts)
    return True
