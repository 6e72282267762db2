"""Reads a JPEG's header, and builds the index that lets a box be decoded without the rest of the JPEG.

Other region decoders still work through the Huffman codes above and beside the box, which takes most of their
time. The index holds marks: places at which decoding can start. Its format is in docs/formats.md.
"""

from typing import Any, NamedTuple

import numpy as np

from input_pipeline.native.binding import Job

_BASELINE_FRAMES = (0xC0, 0xC1)


def build_index(data: bytes) -> bytes:
    """Returns a JPEG's index, or b"" for a kind of JPEG that cannot have one."""
    jpeg, size = np.frombuffer(data, np.uint8), np.zeros(1, np.int64)
    Job("index_jpeg", jpeg, np.empty(0, np.uint8), size).attempt()  # With no room, it only finds the size.
    index = np.empty(size[0], np.uint8)
    return index.tobytes() if Job("index_jpeg", jpeg, index, size).attempt(scratch_bytes=len(data)) else b""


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
