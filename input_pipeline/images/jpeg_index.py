"""An index that lets a box be cut out of a baseline JPEG before it is decoded, with no loss."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.images.photo import Box
from input_pipeline.native.binding import Kernel

# A baseline JPEG's header: how its blocks lie, and a short copy to put in front of a part of them.


_BASELINE_FRAMES, _HUFFMAN, _RESTARTS, _SCAN = (0xC0, 0xC1), 0xC4, 0xDD, 0xDA
_FRAMES = set(range(0xC0, 0xD0)) - {_HUFFMAN, 0xC8, 0xCC}
_COPIED = (0xDB, 0xE0, 0xEE)  # quantization tables, and JFIF's and Adobe's word on the colour space
_DC_SIZES, _LONGEST_CODE = range(12), 16


class Header(NamedTuple):
    """A unit (an MCU) is the smallest rectangle that holds whole blocks of every channel."""

    short: bytes  # no metadata and no restart markers; it ends where the blocks start
    size_at: int  # where `short` holds the height and width
    unit_height: int
    unit_width: int
    channels: list[tuple[int, int, int]]  # blocks in a unit; where `short` holds its DC and its AC table
    restart_interval: int
    scan_start: int  # in the original


def parse_header(data: bytes) -> Header:
    """Raises ValueError or LookupError unless one sequential scan holds every channel."""
    short, tables, frame, size_at, interval = bytearray(b"\xff\xd8"), {}, b"", 0, 0
    for marker, body, end in _segments(data):  # noqa: B007
        if marker in _BASELINE_FRAMES:
            frame, size_at = body, len(short) + 5
        if marker in (*_BASELINE_FRAMES, *_COPIED):
            short += _segment(marker, body)
        elif marker == _RESTARTS:
            interval = int.from_bytes(body)
        while marker == _HUFFMAN and body:
            length = 1 + _LONGEST_CODE + sum(body[1 : 1 + _LONGEST_CODE])
            tables[body[0]], body = body[1:length], body[length:]
    count = frame[5]
    if frame[0] != 8 or count not in (1, 3) or body[0] != count or body[1 : 2 * count : 2] != frame[6::3]:
        raise ValueError("not one scan of 8-bit gray or colour")
    places = {}
    for name, table in tables.items():
        places[name] = len(short) + 5
        short += _segment(_HUFFMAN, bytes([name]) + (table if name & 0x10 else _with_every_size(table)))
    short += _segment(_SCAN, body)
    across, down = zip(*(divmod(each, 16) for each in (frame[7::3] if count > 1 else [0x11])), strict=True)
    if not all(across + down):
        raise ValueError("a channel has no blocks")
    channels = [
        (x * y, places[used >> 4], places[0x10 | used & 15])
        for x, y, used in zip(across, down, body[2 : 2 * count + 1 : 2], strict=True)
    ]
    return Header(bytes(short), size_at, 8 * max(down), 8 * max(across), channels, interval, end)


def is_baseline(data: Any) -> bool:
    """Any other kind has all of its coefficients in memory while it is decoded."""
    try:
        return any(marker in _BASELINE_FRAMES for marker, _, _ in _segments(data))
    except (ValueError, LookupError):
        return False


class Frame(NamedTuple):
    marker: int  # it says how the picture is coded
    bits: int


def frame_of(data: Any) -> Frame | None:
    try:
        return next(
            (Frame(marker, body[0]) for marker, body, _ in _segments(data) if marker in _FRAMES), None
        )
    except (ValueError, LookupError):
        return None


def _segments(data: bytes) -> Iterator[tuple[int, bytes, int]]:
    """Each one's marker, body and end, up to the scan's."""
    at, marker = 2, 0
    while marker != _SCAN:
        marker, end = data[at + 1], at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if data[at] != 0xFF or marker == 0xFF:
            raise ValueError("bytes between segments")
        yield marker, data[at + 4 : end], end
        at = end


def _segment(marker: int, body: bytes) -> bytes:
    return bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2) + body


def _with_every_size(table: bytes) -> bytes:
    """An optimized DC table lacks the sizes that the picture never needed, but a part of it may.

    The code of all ones is always free, so longer codes fit under it and leave the others alone.
    """
    counts, symbols = bytearray(table[:_LONGEST_CODE]), table[_LONGEST_CODE:]
    if missing := bytes(size for size in _DC_SIZES if size not in symbols):
        counts[len(counts.rstrip(b"\0")) + 3] = len(missing)
    return bytes(counts) + symbols + missing


# An index that lets a box be cut out of a baseline JPEG before it is decoded, with no loss.
#
# Other region decoders still work through the Huffman codes above and beside the box, which is most
# of their time. The index says where those can be entered. Its format is in docs/formats.md.


# The short header's length, where it holds the size, a unit's height and width, and the channels.
_LAYOUT = struct.Struct("<5H")
_NUMBER, _MARK_LENGTH = np.dtype("<i2"), 5
_PIXELS_BETWEEN_MARKS = 24  # at most, unless a unit is wider
_BYTES_FOR_TABLES = 1 << 16

_find_marks, _cut_into = Kernel("huffman.find_marks"), Kernel("jpeg_regions.cut_into")


def build_index(data: bytes, height: int, width: int) -> bytes:
    """Empty for a kind of JPEG that cannot be cut. A store's digest covers these bytes: never change them."""
    try:
        header = parse_header(data)
    except (ValueError, LookupError):
        return b""
    rows, columns, apart = (
        -(-height // header.unit_height),
        -(-width // header.unit_width),
        _apart(header.unit_width),
    )
    restart_rows, mid_row_restarts = divmod(header.restart_interval, columns)
    if mid_row_restarts or len(header.short) > np.iinfo(_NUMBER).max:
        return b""
    marks = np.empty((rows, -(-columns // apart) + 1, _MARK_LENGTH), _NUMBER)
    channels, short = np.array(header.channels, _NUMBER), np.frombuffer(header.short, np.uint8)
    whole, space = np.frombuffer(data, np.uint8), np.empty(5 * len(data) + _BYTES_FOR_TABLES, np.uint8)
    if not _find_marks(whole, header.scan_start, short, channels, columns, apart, restart_rows, marks, space):
        return b""
    layout = _LAYOUT.pack(len(short), header.size_at, header.unit_height, header.unit_width, len(channels))
    return layout + channels.tobytes() + header.short + marks.tobytes()


def cut(data: Any, index: Any, box: Box, size: tuple[int, int], factor: int = 1) -> tuple[np.ndarray, Box]:
    """A JPEG that has all that `box` needs, and the box that it holds, out of one whose sides are `size`.

    `factor` is how far it will be shrunk. Raises ValueError for an index that cannot be trusted.
    """
    space = np.empty(3 * (len(data) + len(index)) + _BYTES_FOR_TABLES, np.uint8)
    found = np.array([*box, 0, 0], np.int64)
    _cut_into(np.frombuffer(data, np.uint8), np.frombuffer(index, np.uint8), found, *size, factor, space)
    top, left, bottom, right, start, stop = found.tolist()
    return space[start:stop], (top, left, bottom, right)


def _apart(unit_width: int) -> int:
    """How many units lie between marks."""
    return max(1, _PIXELS_BETWEEN_MARKS // unit_width)
