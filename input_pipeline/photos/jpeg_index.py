"""An index that lets a box be cut out of a baseline JPEG before it is decoded, with no loss.

Other region decoders still work through the Huffman codes above and beside the box, which is most
of their time. The index says where those can be entered. Its format is in docs/formats.md.
"""

import struct
from typing import Any

import numpy as np

from input_pipeline.photos import jpeg_bits
from input_pipeline.photos.jpeg_header import parse_header
from input_pipeline.photos.photo import Box

# The short header's length, where it holds the size, a unit's height and width, and the channels.
_LAYOUT = struct.Struct("<5H")
_NUMBER, _MARK_LENGTH = np.dtype("<i2"), 5
_SIDES = {8, 16, 24, 32}  # of a unit
_PIXELS_BETWEEN_MARKS = 24  # at most, unless a unit is wider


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
    channels, short = np.array(header.channels, np.int64), np.frombuffer(header.short, np.uint8)
    whole = np.frombuffer(data, np.uint8)
    if not jpeg_bits.find_marks(
        whole, header.scan_start, short, channels, columns, apart, restart_rows, marks
    ):
        return b""
    layout = _LAYOUT.pack(len(short), header.size_at, header.unit_height, header.unit_width, len(channels))
    return layout + channels.astype(_NUMBER).tobytes() + header.short + marks.tobytes()


def cut(data: Any, index: Any, box: Box, size: tuple[int, int]) -> tuple[np.ndarray, Box]:
    """A JPEG of at least `box`, and the box that it does hold, out of one whose height and width are `size`.

    Raises ValueError or struct.error for an index that cannot be trusted. It never reads outside its inputs.
    """
    length, size_at, unit_height, unit_width, count = _LAYOUT.unpack_from(index)
    channels = np.frombuffer(index, _NUMBER, 3 * count, _LAYOUT.size).reshape(count, 3)
    short = np.frombuffer(index, np.uint8, length, _LAYOUT.size + channels.nbytes)
    if (height_and_width := struct.unpack_from(">2H", short.data, size_at)) != size or {
        unit_height,
        unit_width,
    } - _SIDES:
        raise ValueError("The photo's index is damaged.")
    (height, width), step = height_and_width, _apart(unit_width) * unit_width
    marks = np.frombuffer(index, _NUMBER, offset=_LAYOUT.size + channels.nbytes + length)
    marks = marks.reshape(-(-height // unit_height), -(-width // step) + 1, _MARK_LENGTH)
    if jpeg_bits.has_fill_bytes(whole := np.frombuffer(data, np.uint8), marks):
        raise ValueError("The photo's marks are out of step.")
    top, left = max(box[0], 0) // unit_height, max(box[1], 0) // step
    bottom, right = -(-min(box[2], height) // unit_height), -(-min(box[3], width) // step)
    starts, ends = (marks[top:bottom, column].copy() for column in (left, right))
    part = jpeg_bits.splice(whole, short, channels.astype(np.int64), starts, ends)
    held = top * unit_height, left * step, min(bottom * unit_height, height), min(right * step, width)
    struct.pack_into(">2H", part, size_at, held[2] - held[0], held[3] - held[1])
    return part, held


def _apart(unit_width: int) -> int:
    """How many units lie between marks."""
    return max(1, _PIXELS_BETWEEN_MARKS // unit_width)
