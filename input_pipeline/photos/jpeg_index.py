"""An index that lets a box be cut out of a baseline JPEG before it is decoded, with no loss.

Other region decoders still work through the Huffman codes above and beside the box, which is most
of their time. The index says where those can be entered. Its format is in docs/formats.md.
"""

import struct
from typing import Any

import numpy as np

from input_pipeline.photos import jpeg_bits
from input_pipeline.photos.jpeg_header import parse_header

# The short header's length, where it holds the size, a unit's height and width, and the channels.
_LAYOUT = struct.Struct("<5H")
_NUMBER, _MARK_LENGTH = np.dtype("<i2"), 5
_PIXELS_BETWEEN_MARKS = 24  # at most, unless a unit is wider


def build_index(data: bytes, height: int, width: int) -> bytes:
    """Empty for a kind of JPEG that cannot be cut. `data` must have decoded without a warning."""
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
    channels, short = np.array(header.channels, np.int64), np.frombuffer(header.short, np.uint8)
    whole = np.frombuffer(data, np.uint8)
    if not jpeg_bits.find_marks(
        whole, header.scan_start, short, channels, columns, apart, restart_rows, marks
    ):
        return b""
    layout = _LAYOUT.pack(len(short), header.size_at, header.unit_height, header.unit_width, len(channels))
    return layout + channels.astype(_NUMBER).tobytes() + header.short + marks.tobytes()


def cut(
    data: Any, index_at: int, box: tuple[int, int, int, int]
) -> tuple[np.ndarray, tuple[int, int, int, int]]:
    """A JPEG of at least `box` (top, left, bottom, right), and the box that it does hold."""
    length, size_at, unit_height, unit_width, count = _LAYOUT.unpack_from(data, index_at)
    channels = np.frombuffer(data, _NUMBER, 3 * count, index_at + _LAYOUT.size).reshape(count, 3)
    short_at = index_at + _LAYOUT.size + channels.nbytes
    height, width = struct.unpack_from(">2H", data, short_at + size_at)
    step = _apart(unit_width) * unit_width
    marks = np.frombuffer(data, _NUMBER, offset=short_at + length).reshape(
        -(-height // unit_height), -1, _MARK_LENGTH
    )
    top, left = max(box[0], 0) // unit_height, max(box[1], 0) // step
    bottom, right = -(-min(box[2], height) // unit_height), -(-min(box[3], width) // step)
    whole = np.frombuffer(data, np.uint8)
    starts, ends = (marks[top:bottom, column].copy() for column in (left, right))
    part = jpeg_bits.splice(
        whole[:index_at], whole[short_at : short_at + length], channels.astype(np.int64), starts, ends
    )
    held = top * unit_height, left * step, min(bottom * unit_height, height), min(right * step, width)
    struct.pack_into(">2H", part, size_at, held[2] - held[0], held[3] - held[1])
    return part, held


def _apart(unit_width: int) -> int:
    """How many units lie between marks."""
    return max(1, _PIXELS_BETWEEN_MARKS // unit_width)
