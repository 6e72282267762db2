"""Builds an index that lets a box be cut out of a baseline JPEG, without loss, before it is decoded.

Other region decoders still work through the Huffman codes above and beside the box, which takes most of their
time. The index holds marks: places at which decoding can start. Its format is in docs/formats.md.

A unit (an MCU) is the smallest rectangle of a JPEG that holds whole blocks of every channel.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.images.photo import Box
from input_pipeline.native.binding import Kernel

# JPEG markers.
_BASELINE_FRAMES = (0xC0, 0xC1)
_HUFFMAN, _RESTART_INTERVAL, _SCAN = 0xC4, 0xDD, 0xDA
_FRAMES = set(range(0xC0, 0xD0)) - {_HUFFMAN, 0xC8, 0xCC}
_COPIED = (0xDB, 0xE0, 0xEE)  # The quantization tables, and the JFIF and Adobe segments for the colour space.

_DC_SIZES = range(12)
_MAX_CODE_LENGTH = 16

# An index starts with its header's length and `size_at`, a unit's height and width, and the channel count.
_PREFIX = struct.Struct("<5H")
_INDEX_DTYPE = np.dtype("<i2")
_MARK_LENGTH = 5
_PIXELS_BETWEEN_MARKS = 24  # This is a maximum, unless a single unit is wider.
_BYTES_FOR_TABLES = 1 << 16

_find_marks, _cut_into = Kernel("huffman.find_marks"), Kernel("jpeg_regions.cut_into")


def build_index(data: bytes, height: int, width: int) -> bytes:
    """Returns the index for a JPEG of this stored size, or b"" for a kind of JPEG that cannot be cut.

    A store's digest covers the result, so it must never change.
    """
    try:
        header = _parse_header(data)
    except (ValueError, LookupError):
        return b""
    rows, columns = -(-height // header.unit_height), -(-width // header.unit_width)
    apart = max(1, _PIXELS_BETWEEN_MARKS // header.unit_width)  # The number of units between marks.
    restart_rows, mid_row_restarts = divmod(header.restart_interval, columns)
    if mid_row_restarts or len(header.short) > np.iinfo(_INDEX_DTYPE).max:
        return b""
    marks = np.empty((rows, -(-columns // apart) + 1, _MARK_LENGTH), _INDEX_DTYPE)
    channels = np.array(header.channels, _INDEX_DTYPE)
    jpeg, short = np.frombuffer(data, np.uint8), np.frombuffer(header.short, np.uint8)
    scratch = np.empty(5 * len(data) + _BYTES_FOR_TABLES, np.uint8)
    start = header.scan_start
    if not _find_marks(jpeg, start, short, channels, columns, apart, restart_rows, marks, scratch):
        return b""
    prefix = _PREFIX.pack(len(short), header.size_at, header.unit_height, header.unit_width, len(channels))
    return prefix + channels.tobytes() + header.short + marks.tobytes()


def cut(data: Any, index: Any, box: Box, size: tuple[int, int], factor: int = 1) -> tuple[np.ndarray, Box]:
    """Cuts a smaller JPEG out of an indexed one.

    Args:
        data: The JPEG's bytes.
        index: Its index.
        box: The part that is needed, in the coordinates of the stored pixels.
        size: The JPEG's stored height and width.
        factor: The factor by which the result will be shrunk when it is decoded.

    Returns:
        The bytes of a JPEG that has everything needed to decode `box`, and the box that it covers.

    Raises:
        ValueError: If the index cannot be trusted.
    """
    scratch = np.empty(3 * (len(data) + len(index)) + _BYTES_FOR_TABLES, np.uint8)
    found = np.array([*box, 0, 0], np.int64)
    _cut_into(np.frombuffer(data, np.uint8), np.frombuffer(index, np.uint8), found, *size, factor, scratch)
    top, left, bottom, right, start, stop = found.tolist()
    return scratch[start:stop], (top, left, bottom, right)


def is_baseline(data: Any) -> bool:
    """Returns whether a JPEG is baseline. Decoding any other kind holds all of its coefficients in memory."""
    try:
        return any(marker in _BASELINE_FRAMES for marker, _, _ in _segments(data))
    except (ValueError, LookupError):
        return False


class Frame(NamedTuple):
    marker: int  # It says how the picture is coded.
    bits: int


def frame_of(data: Any) -> Frame | None:
    """Returns a JPEG's start-of-frame marker and bit depth, or None if its header is damaged."""
    try:
        frames = (Frame(marker, body[0]) for marker, body, _ in _segments(data) if marker in _FRAMES)
        return next(frames, None)
    except (ValueError, LookupError):
        return None


class Header(NamedTuple):
    """Describes how a baseline JPEG's blocks are laid out.

    Attributes:
        short: A copy of the header to put in front of some of the blocks. It has no metadata and no restart
            interval, and ends where the blocks start.
        size_at: The offset of the image's height and width in `short`.
        unit_height: The height of a unit in pixels.
        unit_width: The width of a unit in pixels.
        channels: For each channel, its blocks in a unit, and the offsets of its DC and AC tables in `short`.
        restart_interval: The number of units between restart markers, or 0 if there are none.
        scan_start: The offset at which the blocks start in the original file.
    """

    short: bytes
    size_at: int
    unit_height: int
    unit_width: int
    channels: list[tuple[int, int, int]]
    restart_interval: int
    scan_start: int


def _parse_header(data: bytes) -> Header:
    """Parses the header. Raises ValueError or LookupError unless one sequential scan has all channels."""
    short = bytearray(b"\xff\xd8")
    tables, frame = {}, b""
    size_at = interval = 0
    for marker, body, end in _segments(data):  # noqa: B007
        if marker in _BASELINE_FRAMES:
            frame, size_at = body, len(short) + 5
        if marker in (*_BASELINE_FRAMES, *_COPIED):
            short += _segment(marker, body)
        elif marker == _RESTART_INTERVAL:
            interval = int.from_bytes(body)
        while marker == _HUFFMAN and body:  # One segment may hold several tables.
            length = 1 + _MAX_CODE_LENGTH + sum(body[1 : 1 + _MAX_CODE_LENGTH])
            tables[body[0]], body = body[1:length], body[length:]
    scan, count = body, frame[5]  # The last segment is the scan's.
    if frame[0] != 8 or count not in (1, 3) or scan[0] != count or scan[1 : 2 * count : 2] != frame[6::3]:
        raise ValueError("The JPEG is not a single scan of 8-bit gray or colour.")
    offsets = {}
    for table_id, table in tables.items():
        offsets[table_id] = len(short) + 5
        is_ac = table_id & 0x10
        short += _segment(_HUFFMAN, bytes([table_id]) + (table if is_ac else _with_every_size(table)))
    short += _segment(_SCAN, scan)
    sampling_factors = frame[7::3] if count > 1 else [0x11]
    across, down = zip(*(divmod(each, 16) for each in sampling_factors), strict=True)
    if not all(across + down):
        raise ValueError("A channel of the JPEG has no blocks.")
    channels = [
        (x * y, offsets[table_ids >> 4], offsets[0x10 | table_ids & 15])
        for x, y, table_ids in zip(across, down, scan[2 : 2 * count + 1 : 2], strict=True)
    ]
    return Header(bytes(short), size_at, 8 * max(down), 8 * max(across), channels, interval, end)


def _segments(data: bytes) -> Iterator[tuple[int, bytes, int]]:
    """Yields the marker, body and end offset of each segment, up to and including the scan's header."""
    start, marker = 2, 0
    while marker != _SCAN:
        marker = data[start + 1]
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        if data[start] != 0xFF or marker == 0xFF:
            raise ValueError("The JPEG has stray bytes between its segments.")
        yield marker, data[start + 4 : end], end
        start = end


def _segment(marker: int, body: bytes) -> bytes:
    return bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2) + body


def _with_every_size(table: bytes) -> bytes:
    """Adds the sizes that an optimized DC table lacks. The picture never needed them, but a part of it may.

    The code of all ones is always free, so longer codes fit under it and leave the others unchanged.
    """
    counts, symbols = bytearray(table[:_MAX_CODE_LENGTH]), table[_MAX_CODE_LENGTH:]
    missing = bytes(size for size in _DC_SIZES if size not in symbols)
    if missing:
        counts[len(counts.rstrip(b"\0")) + 3] = len(missing)
    return bytes(counts) + symbols + missing
