"""Stepping through a JPEG's Huffman-coded blocks, and copying runs of them, without decoding pixels.

`channels` is `Header.channels` as an array. A mark is a place between two units: its position in
the file in bits, as two 16-bit halves, and each channel's last DC value, which the next is coded from.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from input_pipeline.base.compiling import compiled

Integer = Any  # one of NumPy's widths, to which Numba keeps

_QUICK_BITS = 9
_MOST_BLOCKS_PER_UNIT = 10
_MOST_BYTES_PER_UNIT = 4096  # that many blocks of 64 values, each of up to 31 bits


@compiled
def _tables_fit(short: ndarray, channels: ndarray) -> bool:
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
def has_fill_bytes(data: ndarray, marks: ndarray) -> bool:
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
def _unescape(data: ndarray, start: int, stop: int, plain: ndarray, places: ndarray) -> Integer:
    """Drops the zero after each 0xFF, and restart markers. `places`, unless empty, gets each byte's."""
    count, at, one = np.uint64(0), np.uint64(start), np.uint64(1)
    while at < np.uint64(min(stop, len(data) - 1)):
        plain[count] = byte = data[at]
        if len(places):
            places[count] = at
        if byte == 0xFF:
            at += one
            count -= np.uint64(0xD0 <= data[at] <= 0xD7)
        count, at = count + one, at + one
    return np.int64(count)


@compiled
def _quick_tables(short: ndarray, channels: ndarray) -> ndarray:
    """For the bits that start with a short code, 256 * its length + its symbol."""
    quick = np.zeros((len(channels), 2, 1 << _QUICK_BITS), np.int32)
    for channel in range(len(channels)):
        for kind in range(2):
            table, slot, symbol = channels[channel, 1 + kind], 0, 0
            for length in range(1, _QUICK_BITS + 1):
                for _ in range(short[table + length - 1]):
                    for _ in range(min(1 << (_QUICK_BITS - length), quick.shape[2] - slot)):
                        quick[channel, kind, slot] = length << 8 | short[table + 16 + symbol]
                        slot += 1
                    symbol += 1
    return quick


@compiled
def _peek(plain: ndarray, bit: int) -> Integer:
    """The next 16 bits."""
    at = np.uint64(bit >> 3)
    word = (
        np.int64(plain[at]) << 16
        | np.int64(plain[at + np.uint64(1)]) << 8
        | np.int64(plain[at + np.uint64(2)])
    )
    return word >> (8 - (bit & 7)) & 0xFFFF


@compiled
def _long_code(short: ndarray, table: int, bits: int) -> int:
    """As an entry of `_quick_tables`. Bits that are no code count as the end of a block."""
    first, symbols = 0, table + 16
    for length in range(1, 17):
        count, code = int(short[table + length - 1]), bits >> (16 - length)
        if code < first + count:
            return length << 8 | short[symbols + code - first]
        first, symbols = 2 * (first + count), symbols + count
    return 16 << 8


@compiled
def _pass_unit(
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
            bits, start = _peek(plain, bit), bit
            code = quick[channel, 0, bits >> (16 - _QUICK_BITS)] or _long_code(
                short, channels[channel, 1], bits
            )
            size = code & 15
            change = _peek(plain, bit + (code >> 8)) >> (16 - size)
            last[channel] += change if 2 * change >= 1 << size else change + 1 - (1 << size)
            bit += (code >> 8) + size
            if block == 0:
                firsts[channel, 0], firsts[channel, 1], firsts[channel, 2] = start, bit, last[channel]
            done = 1
            while done < 64:
                bits = _peek(plain, bit)
                code = quick[channel, 1, bits >> (16 - _QUICK_BITS)] or _long_code(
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
) -> bool:
    """Marks each row of `columns` units at every `apart`, and at its end. False if that is no use."""
    if not _tables_fit(short, channels):
        return False
    plain, places = np.zeros(len(data) + _MOST_BYTES_PER_UNIT, np.uint8), np.zeros(len(data), np.int32)
    end, quick = 8 * _unescape(data, start, len(data), plain, places), _quick_tables(short, channels)
    bit, last, firsts = np.int64(0), np.zeros(3, np.int64), np.zeros((3, 3), np.int64)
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
                bit = _pass_unit(plain, bit, short, channels, quick, last, firsts)
    return True


@compiled
def _put(out: ndarray, state: tuple[int, int, int], bits: int, count: int) -> tuple[int, int, int]:
    """`state` is the bytes written, the bits held back, and how many those are."""
    size, held, held_count = state[0], state[1] << count | bits, state[2] + count
    while held_count >= 8:
        held_count -= 8
        out[np.uint64(size)] = byte = held >> held_count & 0xFF
        size += 1 + (byte == 0xFF)  # `out` starts as zeros
    return size, held & 0xFF, held_count


@compiled
def _put_run(
    out: ndarray, state: tuple[int, int, int], plain: ndarray, start: int, stop: int
) -> tuple[int, int, int]:
    lead = min(-start & 7, stop - start)
    size, held, held_count = _put(out, state, _peek(plain, start) >> (16 - lead), lead)
    start += lead
    for at in range(np.uint64(start >> 3), np.uint64(stop >> 3)):
        held = (held & 0xFF) << 8 | plain[at]
        out[np.uint64(size)] = byte = held >> held_count & 0xFF
        size += 1 + (byte == 0xFF)
    tail = (stop - start) & 7
    return _put(out, (size, held & 0xFF, held_count), _peek(plain, stop - tail) >> (16 - tail), tail)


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
    raise ValueError("The photo's index is damaged.")


@compiled
def _position(mark: ndarray) -> Integer:
    return np.int64(mark[0]) & 0xFFFF | (np.int64(mark[1]) & 0xFFFF) << 16


@compiled
def splice(data: ndarray, short: ndarray, channels: ndarray, starts: ndarray, ends: ndarray) -> ndarray:
    """A whole JPEG of the units between each pair of marks. Only each run's first DC codes change."""
    if not _tables_fit(short, channels):
        raise ValueError("The photo's index is damaged.")
    total = longest = 0
    for row in range(len(starts)):
        length = (_position(ends[row]) >> 3) - (_position(starts[row]) >> 3) + 1
        if length < 1 or _position(ends[row]) >> 3 >= len(data):
            raise ValueError("The photo's index is damaged.")
        total, longest = total + length, max(longest, length)
    out = np.zeros(len(short) + 2 * total + 32 * len(starts) + 4, np.uint8)
    for at in range(len(short)):
        out[at] = short[at]
    plain, no_places = np.zeros(longest + _MOST_BYTES_PER_UNIT, np.uint8), np.zeros(0, np.int32)
    state, quick = (len(short), np.int64(0), np.int64(0)), _quick_tables(short, channels)
    last, written, firsts = np.zeros(3, np.int64), np.zeros(3, np.int64), np.zeros((3, 3), np.int64)
    for row in range(len(starts)):
        start, end = _position(starts[row]), _position(ends[row])
        stop = 8 * (_unescape(data, start >> 3, (end >> 3) + 1, plain, no_places) - 1) + (end & 7)
        for channel in range(3):
            last[channel] = starts[row, 2 + channel]
        if _pass_unit(plain, start & 7, short, channels, quick, last, firsts) > stop:
            raise ValueError("The photo's index is damaged.")
        for channel in range(len(channels)):
            state = _put_dc(out, state, short, channels[channel, 1], firsts[channel, 2] - written[channel])
            following = firsts[channel + 1, 0] if channel + 1 < len(channels) else stop
            state = _put_run(out, state, plain, firsts[channel, 1], following)
            written[channel] = ends[row, 2 + channel]
    size = _put(out, state, (1 << (-state[2] & 7)) - 1, -state[2] & 7)[0]
    out[size], out[size + 1] = 0xFF, 0xD9
    return out[: size + 2]
