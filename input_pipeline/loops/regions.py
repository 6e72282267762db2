"""The part of an indexed JPEG that a box needs. See huffman.py for the words."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from input_pipeline.loops.compiling import compiled
from input_pipeline.loops.huffman import tables_fit, unescape
from input_pipeline.loops.machine import CACHE_LINE, Integer, address, as_word, copy_bytes, prefetch
from input_pipeline.loops.space import array_at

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
