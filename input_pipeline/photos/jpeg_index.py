"""An index that lets a box be cut out of a baseline JPEG before it is decoded, with no loss.

Other region decoders still work through the Huffman codes above and beside the box, which is most
of their time. The index says where those can be entered. Its format is in docs/formats.md.
"""

import struct
from typing import Any

import numpy as np

from input_pipeline.loops.calling import Loop
from input_pipeline.photos.jpeg_header import parse_header
from input_pipeline.photos.photo import Box

# The short header's length, where it holds the size, a unit's height and width, and the channels.
_LAYOUT = struct.Struct("<5H")
_NUMBER, _MARK_LENGTH = np.dtype("<i2"), 5
_PIXELS_BETWEEN_MARKS = 24  # at most, unless a unit is wider
_BYTES_FOR_TABLES = 1 << 16

_find_marks, _cut_into = Loop("huffman.find_marks"), Loop("splicing.cut_into")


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
