"""Reads a JPEG's header, and builds the index that lets a box be decoded without the rest of the JPEG.

Other region decoders still work through the Huffman codes above and beside the box, which takes most of their
time. The index holds marks: places at which decoding can start. Its format is in docs/formats.md.
"""

from typing import Any, NamedTuple

import numpy as np

from input_pipeline.native.binding import Job

_BASELINE_FRAMES = (0xC0, 0xC1)
_MAX_BYTES_BEFORE_MARKS = 1 << 16
_BYTES_PER_MARK, _LEAST_ROWS_BETWEEN_MARKS, _LEAST_COLUMNS_BETWEEN_MARKS = 10, 8, 16


def build_index(data: bytes, height: int, width: int) -> bytes:
    """Returns the index for a JPEG of this stored size, or b"" for a kind of JPEG that cannot have one."""
    most_marks = (height // _LEAST_ROWS_BETWEEN_MARKS + 1) * (width // _LEAST_COLUMNS_BETWEEN_MARKS + 2)
    index = np.empty(_MAX_BYTES_BEFORE_MARKS + _BYTES_PER_MARK * most_marks, np.uint8)
    size = np.zeros(1, np.int64)
    is_indexed = Job("index_jpeg", np.frombuffer(data, np.uint8), index, size).attempt(
        scratch_bytes=len(data)
    )
    return index[: size[0]].tobytes() if is_indexed else b""


class Frame(NamedTuple):
    marker: int  # It says how the picture is coded.
    bits: int


def frame_of(data: Any) -> Frame | None:
    """Returns a JPEG's start-of-frame marker and bit depth, or None if its header is damaged."""
    frame = np.empty(2, np.uint8)
    is_found = Job("find_jpeg_frame", np.frombuffer(data, np.uint8), frame).attempt()
    return Frame(*frame.tolist()) if is_found else None


def is_baseline(data: Any) -> bool:
    """Returns whether a JPEG is baseline. Decoding any other kind holds all of its coefficients in memory."""
    frame = frame_of(data)
    return frame is not None and frame.marker in _BASELINE_FRAMES
