"""A store appends an index to a JPEG, so that a crop can be decoded without the rest of the image.

Without an index, a decoder must work through all the Huffman codes above and beside the crop, which takes
most of its time. The index holds *marks*: places in the file at which decoding can start. Only baseline JPEGs
with at least as many pixels as 160 x 160 get an index.

An index has the following parts, in order. Its numbers are little-endian and have 16 bits. An MCU (minimum
coded unit) is the group of blocks in which a JPEG is coded.

- **Five numbers:** the length of the header below, the offset of the image's size in that header, an MCU's
  height, an MCU's width, and the number of channels.
- **Three numbers for each channel:** its number of blocks in an MCU, and the offsets of its DC table and its
  AC table in the header.
- **The header:** the JPEG's own, without metadata or a restart interval, and with a DC code for every size.
- **Five numbers for each mark:** two for its position in the file, in bits and with the low half first, and
  then each channel's last DC value. Each row of MCUs has a mark every `max(1, 24 // mcu_width)` MCUs, and one
  at its end.

The decoder uses only the marks, and takes its tables from the JPEG itself. If the marks do not fit the image,
a library decodes the whole image instead. That happens below a restart marker that is preceded by fill bytes.
The marks there are out of step, but they are still written, because the store's digest covers them.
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
