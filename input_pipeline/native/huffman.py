"""Kernels that step through a baseline JPEG's Huffman codes without decoding pixels, to build its index.

A JPEG's scan is a series of MCUs: rectangles that hold whole 8 x 8 blocks of every channel. A block is one
DC coefficient and then up to 63 AC coefficients. Each is a Huffman code for a symbol, followed by a value.
The symbol's low four bits are the value's size in bits. In an AC symbol, the high four bits count the zeros
before the value; 0xF0 means 16 zeros, and any other symbol of size 0 ends the block. A DC value is the change
from the channel's previous block, so decoding can start only where those previous values are known.

These names mean the same here and in jpeg_regions.py:

- `header` is `jpeg_index.Header.short`, a copy of the JPEG's header. A Huffman table in it is 16 counts of
  the codes of each length, and then the symbols in the order of their codes.
- `channels` has a row for each channel: its blocks in an MCU, and the offsets of its DC and AC tables.
- `stream` is scan data after `unescape`, and `bit` is a position in it.
- A `code` is a decoded Huffman code, packed as `length << 8 | symbol`.
- A mark is a place between two MCUs, as five int16: the low and high halves of its position in the file in
  bits, and each channel's previous DC value.
"""

import numpy as np
from numpy import ndarray

from input_pipeline.native.compiler import Integer, address, compiled, load_bits, store_bits, zeros

MAX_BYTES_PER_MCU = 4096  # This covers ten blocks of 64 coefficients, each of up to 31 bits.
LOOKUP_BITS = 10  # Codes of up to this length are found in a lookup table.
INVALID_CODE = 16 << 8 | 0x10  # No table needs this symbol, which ends a block.

_MAX_BLOCKS_PER_MCU = 10
_ONES, _LOW_BITS = np.uint64(0x0101010101010101), np.uint64(0x7F7F7F7F7F7F7F7F)


@compiled
def find_marks(
    data: ndarray,
    start: int,
    header: ndarray,
    channels: ndarray,
    columns: int,
    spacing: int,
    restart_rows: int,
    marks: ndarray,
    scratch: ndarray,
) -> bool:
    """Fills `marks`, which has the shape (rows of MCUs, marks in a row, 5).

    The scan begins at the byte `start` of `data`, and has `columns` MCUs in a row. A row gets a mark every
    `spacing` MCUs, and one at its end. There is a restart marker every `restart_rows` rows, unless that is 0.

    Returns:
        False if the JPEG cannot be indexed: its tables are invalid, its scan ends early, or a DC value is out
        of range.
    """
    if not tables_are_valid(header, channels):
        return False
    stream, scratch = zeros(scratch, len(data) + MAX_BYTES_PER_MCU, np.uint8)
    offsets, scratch = zeros(scratch, len(data), np.int32)
    last_dc, scratch = zeros(scratch, 3, np.int64)
    first_dc, scratch = zeros(scratch, (3, 3), np.int64)
    lookup, scratch = lookup_tables(header, channels, scratch)
    end = 8 * unescape(data, start, len(data), stream, offsets)
    bit = np.int64(0)
    for row in range(len(marks)):
        if restart_rows and row % restart_rows == 0:  # A restart begins on a byte, and resets the DC values.
            bit = (bit + 7) & ~7
            last_dc.fill(0)
        for column in range(columns + 1):
            # Joining two runs codes the difference of two DC values, which must fit in 11 bits.
            for channel in range(3):
                fits = -1024 <= last_dc[channel] < 1024 and -1024 <= first_dc[channel, 2] < 1024
                if bit >= end or not fits:
                    return False
            if column % spacing == 0 or column == columns:
                mark = marks[row, (column + spacing - 1) // spacing]
                position = 8 * offsets[bit >> 3] + (bit & 7)
                mark[0], mark[1] = position, position >> 16
                mark[2], mark[3], mark[4] = last_dc[0], last_dc[1], last_dc[2]
            if column < columns:
                bit = skip_mcu(stream, bit, header, channels, lookup, last_dc, first_dc)
    return True


@compiled
def tables_are_valid(header: ndarray, channels: ndarray) -> bool:
    """Returns whether every Huffman table lies inside `header`, and an MCU has at most ten blocks.

    The other kernels rely on this, because they check no index.
    """
    if not 1 <= len(channels) <= 3:
        return False
    blocks = 0
    for channel in range(len(channels)):
        blocks += channels[channel, 0]
        if channels[channel, 0] < 1 or blocks > _MAX_BLOCKS_PER_MCU:
            return False
        for is_ac in range(2):
            table = end = channels[channel, 1 + is_ac]
            if not 0 <= table <= len(header) - 16:
                return False
            for length in range(16):
                end += header[table + length]
            if end + 16 > len(header):
                return False
    return True


@compiled
def has_ff(word: int) -> bool:
    """Returns whether any of a word's eight bytes is 0xFF."""
    bits = np.uint64(word)  # A signed sum must not overflow.
    # Adding 1 to a byte's low seven bits carries into its top bit only if they are all set.
    return ((bits & _LOW_BITS) + _ONES) & bits & ~_LOW_BITS != 0


@compiled
def unescape(data: ndarray, start: int, stop: int, stream: ndarray, offsets: ndarray) -> Integer:
    """Copies `data[start:stop]` to `stream` without its restart markers, or the zero that follows each 0xFF.

    Unless `offsets` is empty, it gets the offset in `data` of each byte written. Returns how many those are.
    """
    count, at, one = np.uint64(0), np.uint64(start), np.uint64(1)
    stop = max(min(stop, len(data) - 1), 0)  # The byte after a 0xFF is read too.
    while at < np.uint64(stop):
        if not len(offsets) and np.int64(at) + 8 < stop:  # Most words can be copied whole.
            word = load_bits(address(data) + np.int64(at))
            if not has_ff(word):
                store_bits(address(stream) + np.int64(count), word)
                count, at = count + np.uint64(8), at + np.uint64(8)
                continue
        stream[count] = byte = data[at]
        if len(offsets):
            offsets[count] = at
        if byte == 0xFF:
            at += one
            count -= np.uint64(0xD0 <= data[at] <= 0xD7)  # A restart marker loses its 0xFF as well.
        count, at = count + one, at + one
    return np.int64(count)


@compiled
def lookup_tables(header: ndarray, channels: ndarray, scratch: ndarray) -> tuple[ndarray, ndarray]:
    """Returns a table of the short codes, and the rest of `scratch`.

    `lookup[channel, is_ac, bits]` is the code that these LOOKUP_BITS bits start with, or 0 if it is longer.
    """
    lookup, scratch = zeros(scratch, (len(channels), 2, 1 << LOOKUP_BITS), np.int32)
    for channel in range(len(channels)):
        for is_ac in range(2):
            table = channels[channel, 1 + is_ac]
            slot = symbol = 0
            for length in range(1, LOOKUP_BITS + 1):
                for _ in range(header[table + length - 1]):
                    for _ in range(min(1 << (LOOKUP_BITS - length), lookup.shape[2] - slot)):
                        lookup[channel, is_ac, slot] = length << 8 | header[table + 16 + symbol]
                        slot += 1
                    symbol += 1
    return lookup, scratch


@compiled
def long_code(header: ndarray, table: int, bits: int) -> int:
    """Returns the code that 16 bits start with, or INVALID_CODE, by trying each length in turn."""
    first, symbols = 0, table + 16  # These are the lowest bit pattern of a length, and where its symbol is.
    for length in range(1, 17):
        count = int(header[table + length - 1])
        pattern = bits >> (16 - length)
        if pattern < first + count:
            return length << 8 | header[symbols + pattern - first]
        first, symbols = 2 * (first + count), symbols + count
    return INVALID_CODE


@compiled
def peek(stream: ndarray, bit: int) -> Integer:
    """Returns the 16 bits that start at `bit`."""
    at = np.uint64(bit >> 3)
    word = (
        np.int64(stream[at]) << 16
        | np.int64(stream[at + np.uint64(1)]) << 8
        | np.int64(stream[at + np.uint64(2)])
    )
    return word >> (8 - (bit & 7)) & 0xFFFF


@compiled
def skip_mcu(
    stream: ndarray,
    bit: int,
    header: ndarray,
    channels: ndarray,
    lookup: ndarray,
    last_dc: ndarray,
    first_dc: ndarray,
) -> int:
    """Returns where the MCU that starts at `bit` ends, and updates each channel's DC value in `last_dc`.

    `first_dc` gets a row for each channel's first block: the bits at which its DC coefficient starts and
    ends, and its DC value.
    """
    for channel in range(len(channels)):
        for block in range(channels[channel, 0]):
            start = bit
            bits = peek(stream, bit)
            code = lookup[channel, 0, bits >> (16 - LOOKUP_BITS)] or long_code(
                header, channels[channel, 1], bits
            )
            size = code & 15
            change = peek(stream, bit + (code >> 8)) >> (16 - size)
            # A value whose top bit is clear is negative.
            last_dc[channel] += change if 2 * change >= 1 << size else change + 1 - (1 << size)
            bit += (code >> 8) + size
            if block == 0:
                first_dc[channel, 0], first_dc[channel, 1] = start, bit
                first_dc[channel, 2] = last_dc[channel]
            coefficients = 1
            while coefficients < 64:
                bits = peek(stream, bit)
                code = lookup[channel, 1, bits >> (16 - LOOKUP_BITS)] or long_code(
                    header, channels[channel, 2], bits
                )
                bit += (code >> 8) + (code & 15)
                # This counts a value and the zeros before it, or else ends the block.
                coefficients += 1 + (code >> 4 & 15) if code & 15 or code & 255 == 0xF0 else 64
    return bit
