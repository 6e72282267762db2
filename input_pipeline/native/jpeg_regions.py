"""Making a JPEG of a region, by copying its runs of blocks, for any decoder. See huffman.py for the words."""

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
    MOST_BYTES_PER_UNIT,
    NO_CODE,
    QUICK_BITS,
    has_ff,
    long_code,
    pass_unit,
    peek,
    quick_tables,
    tables_fit,
    unescape,
)

# The part of an indexed JPEG that a box needs. See huffman.py for the words.


Edges = tuple[int, int, int, int]  # top, left, bottom, right

_LAYOUT_BYTES, _MARK_LENGTH, _PIXELS_BETWEEN_MARKS = 10, 5, 24  # as docs/formats.md has them
_CONTEXT = 2  # colour is interpolated from this many pixels beyond a box, so those are kept too
_LEAST_WIDTH = 5  # libjpeg does not interpolate the colour of a narrower picture


class Region(NamedTuple):
    """A run of units from each of some rows: those between its marks `left` and `right`."""

    short: ndarray
    size_at: int
    channels: ndarray
    rows: ndarray  # of marks
    left: int
    right: int
    units_in_a_run: int
    bytes_in_runs: int
    edges: Edges
    unit_size: tuple[int, int]


@compiled
def _position(mark: ndarray) -> Integer:
    return np.int64(mark[0]) & 0xFFFF | (np.int64(mark[1]) & 0xFFFF) << 16


@compiled
def _run_bits(marks: ndarray, left: int, right: int) -> tuple[Integer, Integer]:
    """Where in the file a row's run starts and ends."""
    return _position(marks[left]), _position(marks[right])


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
def find_region(data: ndarray, index: ndarray, box: Edges, height: int, width: int, factor: int) -> Region:
    """It gives `box` the pixels that the whole does, when shrunk by `factor`.

    Raises for an index that cannot be trusted, and never reads outside its inputs.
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
    edges = top * unit_height, left * step, min(bottom * unit_height, height), min(right * step, width)
    total = 0
    for row in range(top, bottom):
        start, end = _run_bits(marks[row], left, right)
        first, last = start >> 3, end >> 3
        if not first <= last < len(data):
            raise ValueError
        total += last + 1 - first
    units = -(-(edges[3] - edges[1]) // unit_width)
    return Region(
        short, size_at, stored, marks[top:bottom], left, right, units, total, edges, (unit_height, unit_width)
    )


@compiled
def write_header(region: Region, out: ndarray) -> None:
    """As if the region were a JPEG of its own."""
    copy_bytes(out, region.short, len(region.short))
    (top, left, bottom, right), size = region.edges, out[region.size_at :]
    height, width = bottom - top, right - left
    size[0], size[1], size[2], size[3] = height >> 8, height, width >> 8, width


@compiled
def prefetch_run(data: ndarray, region: Region, row: int) -> None:
    start, end = _run_bits(region.rows[row], region.left, region.right)
    for at in range(start >> 3, (end >> 3) + CACHE_LINE, CACHE_LINE):
        prefetch(address(data) + at)


@compiled
def units_between_marks(region: Region) -> int:
    return max(1, _PIXELS_BETWEEN_MARKS // region.unit_size[1])


@compiled
def marks_needed(region: Region, row: int, boxes: ndarray, factor: int) -> tuple[int, int]:
    """The part of a row's run that some of `boxes` need. Each is a row of edges, within the region's box."""
    (height, width), more = region.unit_size, 2 * _CONTEXT * factor  # shrunk, a box's edges may move
    top, step = region.edges[0] + row * height, units_between_marks(region) * width
    left, right = region.right, region.left
    for box in boxes:
        if box[0] - more < top + height and top < box[2] + more:
            left, right = min(left, (box[1] - more) // step), max(right, -(-(box[3] + more) // step))
    left = max(left, region.left)
    right = max(min(right, region.right), left)
    (first, last), marks = _run_bits(region.rows[row], region.left, region.right), region.rows[row]
    if not first <= _position(marks[left]) <= _position(marks[right]) <= last:
        raise ValueError
    return left, right


@compiled
def unescape_run(data: ndarray, marks: ndarray, left: int, right: int, plain: ndarray) -> tuple[int, int]:
    """Returns the bits of `plain` at which it starts and stops."""
    start, end = _run_bits(marks, left, right)
    count = unescape(data, start >> 3, (end >> 3) + 1, plain, array_at(0, 0, np.int32))
    return start & 7, 8 * (count - 1) + (end & 7)


# Reading a region's blocks for libjpeg, in place of its own Huffman decoder, which is slower.
#
# A reader is bare memory, as libjpeg calls back for each unit. See huffman.py for the words.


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
    data: ndarray, region: Region, boxes: ndarray, factor: int, scratch: ndarray
) -> tuple[int, ndarray, ndarray]:
    """A reader's address, a JPEG of the region that lacks its blocks, and what is left of `scratch`.

    Only `boxes` get their pixels.
    """
    readers, scratch = zeros(scratch, 1, _READER)
    runs, scratch = take(scratch, len(region.rows), _RUN)
    plain, scratch = take(scratch, region.bytes_in_runs + MOST_BYTES_PER_UNIT, np.uint8)
    jpeg, scratch = take(scratch, len(region.short) + 2, np.uint8)
    steps, scratch = quick_tables(region.short, region.channels, scratch)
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
    return address(readers), jpeg, scratch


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


# Making a JPEG of a region, by copying its runs of blocks, for any decoder. See huffman.py for the words.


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
def _splice(data: ndarray, region: Region, scratch: ndarray) -> tuple[int, int]:
    """Returns the JPEG's address and length. Only each run's first DC codes change."""
    short, channels, rows = region.short, region.channels, region.rows
    quick, scratch = quick_tables(short, channels, scratch)
    last, scratch = zeros(scratch, 3, np.int64)
    written, scratch = zeros(scratch, 3, np.int64)
    firsts, scratch = zeros(scratch, (3, 3), np.int64)
    plain, scratch = take(scratch, region.bytes_in_runs + MOST_BYTES_PER_UNIT, np.uint8)
    out, _ = take(
        scratch, len(short) + 2 * region.bytes_in_runs + 32 * len(rows) + 4 + _SPARE_BYTES, np.uint8
    )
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
    data: ndarray, index: ndarray, box: ndarray, height: int, width: int, factor: int, scratch: ndarray
) -> None:
    """`box` gets six numbers: the edges that are held, then where in `scratch` the JPEG starts and stops."""
    region = find_region(data, index, (box[0], box[1], box[2], box[3]), height, width, factor)
    start, length = _splice(data, region, scratch)
    box[0], box[1], box[2], box[3] = region.edges
    box[4] = start - address(scratch)
    box[5] = box[4] + length
