"""Kernels that use a JPEG's index to read only the region that a box needs.

`find_region` chooses the region: some rows of MCUs, and from each row the run of MCUs between two marks. It
can then be decoded in two ways:

- `start_reading` and `read_mcu` decode its coefficients for libjpeg, in place of libjpeg's own Huffman
  decoder, which is slower.
- `cut_into` joins the runs into a smaller JPEG, which any decoder can read.

An index may be damaged, so these kernels raise if it does not fit the JPEG, and never read outside their
inputs. huffman.py explains the names, and docs/formats.md has the index's format.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from input_pipeline.native.compiler import (
    CACHE_LINE,
    Integer,
    address,
    array_at,
    as_word,
    clear_bytes,
    compiled,
    copy_bytes,
    load_bits,
    prefetch,
    store_bits,
    take,
    zeros,
)
from input_pipeline.native.huffman import (
    INVALID_CODE,
    LOOKUP_BITS,
    MAX_BYTES_PER_MCU,
    has_ff,
    long_code,
    lookup_tables,
    peek,
    skip_mcu,
    tables_are_valid,
    unescape,
)

Edges = tuple[int, int, int, int]  # The top, left, bottom and right.
# The state of a bit writer: the bytes written, the bits that do not yet fill a byte, and how many those are.
Writer = tuple[int, int, int]

_PREFIX_BYTES, _MARK_LENGTH, _PIXELS_BETWEEN_MARKS = 10, 5, 24  # These are part of the index's format.
_MARGIN = 2  # Colour is interpolated from this many pixels beyond a box, so those are kept too.
_MIN_WIDTH = 5  # libjpeg does not interpolate the colour of a narrower image.
_PADDING_BYTES = 512 * 10  # libjpeg-turbo decodes an MCU the slow way unless this many bytes follow it.
_RUNS_AHEAD = 2  # Prefetching is this many runs ahead.

_BLOCK_LENGTH = 64
# The place in a block of each coefficient in the scan. As in libjpeg, one that lies beyond the block goes in
# the last place, and so does the zero that is written for the end of a block.
_DIAGONALS = [[n for n in range(_BLOCK_LENGTH) if n // 8 + n % 8 == total] for total in range(15)]
_ZIGZAG = [n for total, places in enumerate(_DIAGONALS) for n in (places if total % 2 else places[::-1])]
_NATURAL_ORDER = np.array(_ZIGZAG + _BLOCK_LENGTH * [_BLOCK_LENGTH - 1], np.uint8)

# The state of reading one run.
_RUN = np.dtype(
    [
        ("bit", "i8"),  # Where its next MCU starts in the stream.
        ("stop", "i8"),  # Where it should end.
        ("last_dc", "i8", 3),  # Each channel's DC value so far.
        ("final_dc", "i8", 3),  # What those should be at its end.
        ("needed", "i8", 2),  # The first MCU to decode, and the one to stop at. The others are left blank.
    ]
)
# The state of reading a region, which lasts between libjpeg's calls. `run` and `mcu` say which MCU is next.
_READER_ADDRESSES = "runs", "stream", "header", "channels", "steps"
_READER_COUNTS = "run_count", "channel_count", "mcus_per_run", "run", "mcu"
_READER = np.dtype([(name, np.int64) for name in (*_READER_ADDRESSES, *_READER_COUNTS)])


class Region(NamedTuple):
    """A rectangle of a JPEG's MCUs, which has one run from each of some rows."""

    header: ndarray
    size_at: int  # The offset of the image's height and width in `header`.
    channels: ndarray
    marks: ndarray  # All the marks of each of its rows.
    left: int  # The number of the mark at which each run starts.
    right: int  # The number of the mark at which each run ends.
    mcus_per_run: int
    bytes_in_runs: int
    edges: Edges  # These are in pixels.
    mcu_size: tuple[int, int]


@compiled
def find_region(data: ndarray, index: ndarray, box: Edges, height: int, width: int, factor: int) -> Region:
    """Returns a region in which `box` decodes to the same pixels as in the whole JPEG.

    `height` and `width` are the JPEG's, and it will be decoded `factor` times smaller. Raises if the index
    cannot be trusted.
    """
    if len(index) < _PREFIX_BYTES:
        raise ValueError
    prefix = array_at(address(index), _PREFIX_BYTES // 2, np.uint16)
    header_length, size_at = as_word(prefix[0]), as_word(prefix[1])
    mcu_height, mcu_width = as_word(prefix[2]), as_word(prefix[3])
    channel_count = as_word(prefix[4])
    if mcu_height not in (8, 16, 24, 32) or mcu_width not in (8, 16, 24, 32) or size_at + 4 > header_length:
        raise ValueError
    header_at = _PREFIX_BYTES + 6 * channel_count
    spacing = max(1, _PIXELS_BETWEEN_MARKS // mcu_width) * mcu_width  # This is in pixels.
    shape = -(-height // mcu_height), -(-width // spacing) + 1, _MARK_LENGTH
    if len(index) != header_at + header_length + 2 * shape[0] * shape[1] * shape[2]:
        raise ValueError
    channels = array_at(address(index) + _PREFIX_BYTES, (channel_count, 3), np.int16)
    header = index[header_at : header_at + header_length]
    marks = array_at(address(index) + header_at + header_length, shape, np.int16)
    size = index[header_at + size_at :]
    if 256 * size[0] + size[1] != height or 256 * size[2] + size[3] != width:
        raise ValueError
    if not tables_are_valid(header, channels) or _has_fill_bytes(data, marks):
        raise ValueError

    # `top` and `bottom` count rows of MCUs, and `left` and `right` count marks.
    margin = _MARGIN * factor
    top = max(box[0] - margin, 0) // mcu_height
    left = max(min(box[1] - margin, box[3] - _MIN_WIDTH * factor), 0) // spacing
    bottom = -(-min(box[2] + margin, height) // mcu_height)
    right = -(-min(box[3] + margin, width) // spacing)
    edges = top * mcu_height, left * spacing, min(bottom * mcu_height, height), min(right * spacing, width)
    total_bytes = 0
    for row in range(top, bottom):
        start, end = _run_bits(marks[row], left, right)
        first_byte, last_byte = start >> 3, end >> 3
        if not first_byte <= last_byte < len(data):
            raise ValueError
        total_bytes += last_byte + 1 - first_byte
    mcus_per_run = -(-(edges[3] - edges[1]) // mcu_width)
    mcu_size = mcu_height, mcu_width
    return Region(
        header, size_at, channels, marks[top:bottom], left, right, mcus_per_run, total_bytes, edges, mcu_size
    )


@compiled
def _position(mark: ndarray) -> Integer:
    """Returns a mark's position in the file, in bits."""
    return np.int64(mark[0]) & 0xFFFF | (np.int64(mark[1]) & 0xFFFF) << 16


@compiled
def _run_bits(marks: ndarray, left: int, right: int) -> tuple[Integer, Integer]:
    """Returns the bits of the file at which the run between two of a row's marks starts and ends."""
    return _position(marks[left]), _position(marks[right])


@compiled
def _has_fill_bytes(data: ndarray, marks: ndarray) -> bool:
    """Returns whether a restart marker has extra 0xFF bytes before it, which `find_marks` takes for data."""
    may_restart = False  # A restart zeroes the DC values. If no row starts so, the search is skipped.
    for row in range(1, len(marks)):
        may_restart |= marks[row, 0, 2] == 0 and marks[row, 0, 3] == 0 and marks[row, 0, 4] == 0
    stop = len(data) - 2 if may_restart else 0
    found = False
    for at in range(_position(marks[0, 0]) >> 3, stop):  # It has no branch, so that it can be vectorized.
        here = np.uint64(at)
        pair = data[here] & data[here + np.uint64(1)]
        found |= (pair == 0xFF) & (data[here + np.uint64(2)] & 0xF8 == 0xD0)
    return found


@compiled
def _write_header(region: Region, out: ndarray) -> None:
    """Writes the JPEG's header, with the region's height and width in place of the image's."""
    copy_bytes(out, region.header, len(region.header))
    top, left, bottom, right = region.edges
    height, width = bottom - top, right - left
    size = out[region.size_at :]
    size[0], size[1], size[2], size[3] = height >> 8, height, width >> 8, width


@compiled
def _unescape_run(data: ndarray, marks: ndarray, left: int, right: int, stream: ndarray) -> tuple[int, int]:
    """Unescapes the run between two marks, and returns the bits of `stream` at which it starts and stops."""
    start, end = _run_bits(marks, left, right)
    count = unescape(data, start >> 3, (end >> 3) + 1, stream, array_at(0, 0, np.int32))
    return start & 7, 8 * (count - 1) + (end & 7)


@compiled
def start_reading(
    data: ndarray, region: Region, boxes: ndarray, factor: int, scratch: ndarray
) -> tuple[int, ndarray, ndarray]:
    """Prepares for `read_mcu` to decode a region. MCUs that none of `boxes` needs may be left blank.

    Each row of `boxes` is a box's edges, which must lie inside the box that the region was found for.

    Returns:
        The address of a `_READER`, a JPEG of the region's size that has no scan data, and the rest of
        `scratch`.
    """
    readers, scratch = zeros(scratch, 1, _READER)
    runs, scratch = take(scratch, len(region.marks), _RUN)
    stream, scratch = take(scratch, region.bytes_in_runs + MAX_BYTES_PER_MCU, np.uint8)
    jpeg, scratch = take(scratch, len(region.header) + 2, np.uint8)
    steps, scratch = lookup_tables(region.header, region.channels, scratch)
    for channel in range(len(steps)):
        for is_ac in range(2):
            table = steps[channel, is_ac]
            for slot in range(len(table)):
                table[slot] = _as_step(table[slot], is_ac)
    spacing = _mcus_between_marks(region)
    at = 0  # The runs lie end to end in `stream`, and the next one starts in this byte.
    for row in range(len(runs)):
        _prefetch_run(data, region, min(row + _RUNS_AHEAD, len(runs) - 1))
        left, right = _needed_marks(region, row, boxes, factor)
        start, stop = _unescape_run(data, region.marks[row], left, right, stream[at:])
        run = runs[row]
        run.needed[0], run.needed[1] = (left - region.left) * spacing, (right - region.left) * spacing
        run.bit, run.stop = 8 * at + start, 8 * at + stop
        at += (stop >> 3) + 1
        for channel in range(3):
            run.last_dc[channel] = region.marks[row, left, 2 + channel]
            run.final_dc[channel] = region.marks[row, right, 2 + channel]
    _write_header(region, jpeg)
    jpeg[-2], jpeg[-1] = 0xFF, 0xD9  # This marker ends the image.
    reader = readers[0]
    reader.runs, reader.stream, reader.steps = address(runs), address(stream), address(steps)
    reader.header, reader.channels = address(region.header), address(region.channels)
    reader.run_count, reader.channel_count = len(runs), len(region.channels)
    reader.mcus_per_run = region.mcus_per_run
    return address(readers), jpeg, scratch


@compiled
def _prefetch_run(data: ndarray, region: Region, row: int) -> None:
    start, end = _run_bits(region.marks[row], region.left, region.right)
    for at in range(start >> 3, (end >> 3) + CACHE_LINE, CACHE_LINE):
        prefetch(address(data) + at)


@compiled
def _mcus_between_marks(region: Region) -> int:
    return max(1, _PIXELS_BETWEEN_MARKS // region.mcu_size[1])


@compiled
def _needed_marks(region: Region, row: int, boxes: ndarray, factor: int) -> tuple[int, int]:
    """Returns the two marks around the part of a row's run that `boxes` need. They are equal if none does."""
    mcu_height, mcu_width = region.mcu_size
    margin = 2 * _MARGIN * factor  # It is doubled because a box's edges may move when it is shrunk.
    top = region.edges[0] + row * mcu_height
    spacing = _mcus_between_marks(region) * mcu_width
    left, right = region.right, region.left
    for box in boxes:
        if box[0] - margin < top + mcu_height and top < box[2] + margin:
            left = min(left, (box[1] - margin) // spacing)
            right = max(right, -(-(box[3] + margin) // spacing))
    left = max(left, region.left)
    right = max(min(right, region.right), left)
    marks = region.marks[row]
    start, end = _run_bits(marks, region.left, region.right)
    if not start <= _position(marks[left]) <= _position(marks[right]) <= end:
        raise ValueError
    return left, right


@compiled
def _as_step(code: int, is_ac: int) -> Integer:
    """Turns a code into a step, which holds what `_read_block` needs. The code 0 stays 0.

    A step is `mask << 16 | advance << 8 | length`. `mask` has a one for each bit of the value, `advance` is
    how many coefficients it covers, and `length` counts the bits of both the code and the value.
    """
    size, zeros_before = code & 15, code >> 4 & 15
    if not is_ac:
        advance = 1
    elif size or zeros_before == 15:
        advance = zeros_before + 1
    else:  # The block ends.
        advance = _BLOCK_LENGTH
    return np.uint32(((1 << size) - 1) << 16 | advance << 8 | (code >> 8) + size if code else 0)


@compiled
def read_mcu(reader_address: int, blocks: int) -> None:
    """Decodes the next MCU. `blocks` is the address of libjpeg's array of pointers to zeroed blocks.

    Raises if the data disagrees with the index. A damaged index may claim more blocks than an MCU has, but
    at most ten, and libjpeg always provides ten for a JPEG with one scan.
    """
    reader = array_at(reader_address, 1, _READER)[0]
    if reader.run == reader.run_count:
        raise ValueError
    run = array_at(reader.runs, reader.run_count, _RUN)[reader.run]
    channels = array_at(reader.channels, (reader.channel_count, 3), np.int16)
    channels_to_read = len(channels) if run.needed[0] <= reader.mcu < run.needed[1] else 0
    bit = run.bit
    number = 0
    for channel in range(channels_to_read):
        for _ in range(channels[channel, 0]):
            block = array_at(array_at(blocks, number + 1, np.int64)[number], _BLOCK_LENGTH, np.int16)
            bit = _read_block(reader, channel, bit, block)
            block[0] = run.last_dc[channel] = run.last_dc[channel] + block[0]
            number += 1
    run.bit = bit
    reader.mcu += 1
    if bit > run.stop:  # The stream has room for one MCU after its end, so checking afterwards is safe.
        raise ValueError
    if reader.mcu == reader.mcus_per_run:
        reader.run, reader.mcu = reader.run + 1, 0
        for channel in range(3):
            if bit != run.stop or run.last_dc[channel] != run.final_dc[channel]:
                raise ValueError


@compiled
def _read_block(reader: Any, channel: int, bit: int, block: ndarray) -> int:
    """Decodes a block, and returns the bit where it ends. `block[0]` gets the change in the DC value."""
    steps = array_at(reader.steps, (reader.channel_count, 2, 1 << LOOKUP_BITS), np.uint32)[channel]
    stream = reader.stream
    lookup_shift = np.uint64(64 - LOOKUP_BITS)
    count = np.uint64(0)  # This many coefficients are done.
    bits = _bits_at(stream, bit)
    step = steps[0, bits >> lookup_shift]
    while count < np.uint64(_BLOCK_LENGTH):
        if not step:
            step = _long_step(reader, channel, np.int64(count > 0), bits)
        value = _value(bits, step)
        count = count + np.uint64(step >> 8 & 255)
        bit = bit + (step & 63)
        # The next code is looked up in the bits already loaded, so that it need not wait for the next load.
        step = steps[1, bits << np.uint64(step & 63) >> lookup_shift]
        bits = _bits_at(stream, bit)
        block[_NATURAL_ORDER[count - np.uint64(1)]] = value
    return bit


@compiled
def _bits_at(stream: int, bit: int) -> Integer:
    """Returns a word whose top 57 or more bits are those that start at `bit`. `stream` is an address."""
    return np.uint64(load_bits(stream + (bit >> 3)) << (bit & 7))


@compiled
def _long_step(reader: Any, channel: int, is_ac: int, bits: Integer) -> Integer:
    """Returns the step for a code that is too long for the lookup table. Raises if there is no such code."""
    table = array_at(reader.channels, (reader.channel_count, 3), np.int16)[channel, 1 + is_ac]
    code = long_code(array_at(reader.header, 0, np.uint8), table, np.int64(bits >> np.uint64(48)))
    if code == INVALID_CODE:
        raise ValueError
    return _as_step(code, is_ac)


@compiled
def _value(bits: Integer, step: Integer) -> Integer:
    """Returns the value after the code at the top of `bits`. It is negative if its top bit is clear."""
    mask = np.int64(step >> 16)
    value = np.int64(bits >> np.uint64(-np.int64(step) & 63)) & mask  # The shift is 64 minus the length.
    return value - mask if 2 * value < mask else value


@compiled
def cut_into(
    data: ndarray, index: ndarray, box: ndarray, height: int, width: int, factor: int, scratch: ndarray
) -> None:
    """Writes a JPEG of the region that a box needs into `scratch`. The arguments are those of `find_region`.

    `box` has six numbers, and starts with the box's edges. It gets the region's edges, and then the offsets
    in `scratch` at which the new JPEG starts and stops.
    """
    region = find_region(data, index, (box[0], box[1], box[2], box[3]), height, width, factor)
    start, length = _join_runs(data, region, scratch)
    box[0], box[1], box[2], box[3] = region.edges
    box[4] = start - address(scratch)
    box[5] = box[4] + length


@compiled
def _join_runs(data: ndarray, region: Region, scratch: ndarray) -> tuple[int, int]:
    """Builds a JPEG of the region in `scratch`, and returns its address and length.

    The runs are copied bit for bit, except for each channel's first DC coefficient in each run. That is coded
    again, as the change from the end of the previous run.
    """
    header, channels, marks = region.header, region.channels, region.marks
    lookup, scratch = lookup_tables(header, channels, scratch)
    last_dc, scratch = zeros(scratch, 3, np.int64)
    written_dc, scratch = zeros(scratch, 3, np.int64)
    first_dc, scratch = zeros(scratch, (3, 3), np.int64)
    stream, scratch = take(scratch, region.bytes_in_runs + MAX_BYTES_PER_MCU, np.uint8)
    # Escaping may double the runs' bytes, and each run has new DC coefficients.
    capacity = len(header) + 2 * region.bytes_in_runs + 32 * len(marks) + 4 + _PADDING_BYTES
    out, _ = take(scratch, capacity, np.uint8)
    _write_header(region, out)
    writer = len(header), np.int64(0), np.int64(0)
    for row in range(len(marks)):
        start, stop = _unescape_run(data, marks[row], region.left, region.right, stream)
        for channel in range(3):
            last_dc[channel] = marks[row, region.left, 2 + channel]
        if skip_mcu(stream, start, header, channels, lookup, last_dc, first_dc) > stop:
            raise ValueError
        for channel in range(len(channels)):
            change = first_dc[channel, 2] - written_dc[channel]
            writer = _put_dc(out, writer, header, channels[channel, 1], change)
            copy_until = first_dc[channel + 1, 0] if channel + 1 < len(channels) else stop
            writer = _put_stream(out, writer, stream, first_dc[channel, 1], copy_until)
            written_dc[channel] = marks[row, region.right, 2 + channel]
    spare_bits = -writer[2] & 7  # The last byte is filled with ones.
    size = _put_bits(out, writer, (1 << spare_bits) - 1, spare_bits)[0]
    out[size], out[size + 1] = 0xFF, 0xD9  # This marker ends the image.
    clear_bytes(out[size + 2 :], _PADDING_BYTES)
    return address(out), size + 2 + _PADDING_BYTES


@compiled
def _put_bits(out: ndarray, writer: Writer, bits: int, count: int) -> Writer:
    """Appends `count` bits to `out`, with a zero after each 0xFF, and returns the writer's new state."""
    size, pending, pending_count = writer
    pending = pending << count | bits
    pending_count += count
    while pending_count >= 8:
        pending_count -= 8
        out[np.uint64(size)] = byte = pending >> pending_count & 0xFF
        out[np.uint64(size + 1)] = 0  # The next byte overwrites this, unless it is needed as an escape.
        size += 1 + (byte == 0xFF)
    return size, pending & 0xFF, pending_count


@compiled
def _put_stream(out: ndarray, writer: Writer, stream: ndarray, start: int, stop: int) -> Writer:
    """Appends the stream's bits from `start` to `stop`: part of a byte, whole bytes, and part of another."""
    head = min(-start & 7, stop - start)
    size, pending, pending_count = _put_bits(out, writer, peek(stream, start) >> (16 - head), head)
    start += head
    at, end = start >> 3, stop >> 3
    while at < end:
        if at + 8 <= end:  # Most words need no escaping, and are written whole behind the pending bits.
            word = load_bits(address(stream) + at)
            shifted = np.int64(np.uint64(word) >> np.uint64(pending_count))
            shifted |= pending << 56 << 8 - pending_count  # A single shift by 64 would be undefined.
            if not has_ff(shifted):
                store_bits(address(out) + size, shifted)
                pending = word & 0xFF
                size, at = size + 8, at + 8
                continue
        byte = stream[np.uint64(at)]
        size, pending, pending_count = _put_bits(out, (size, pending, pending_count), byte, 8)
        at += 1
    tail = (stop - start) & 7
    tail_bits = peek(stream, stop - tail) >> (16 - tail)
    return _put_bits(out, (size, pending & 0xFF, pending_count), tail_bits, tail)


@compiled
def _put_dc(out: ndarray, writer: Writer, header: ndarray, table: int, change: int) -> Writer:
    """Appends a DC coefficient. Raises if the Huffman table has no code for a change of this size."""
    size = 0
    while abs(change) >> size:
        size += 1
    pattern, symbol_at = 0, table + 16
    for length in range(1, 17):
        for _ in range(header[table + length - 1]):
            if header[symbol_at] == size and size < 16 and pattern >> length == 0:
                value = (change - (change < 0)) & ((1 << size) - 1)  # A negative value is stored minus one.
                return _put_bits(out, writer, pattern << size | value, length + size)
            pattern, symbol_at = pattern + 1, symbol_at + 1
        pattern *= 2
    raise ValueError
