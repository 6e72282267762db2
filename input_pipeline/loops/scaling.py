"""Bytes to `(byte - centre) * scale`. Those two have a value for each element of some pixels."""

import numpy as np
from numpy import ndarray

from input_pipeline.loops.compiling import compiled
from input_pipeline.loops.machine import CACHE_LINE, address, operation
from input_pipeline.loops.space import array_at

_LANES = CACHE_LINE // 4
_LARGE = 1 << 16  # values in a picture, of which no batch stays in a core's cache

# It writes past the cache, so the line is not read from memory first.
_stream_line = operation(
    "stream_line",
    "*old, *centre, *scale, *to",
    f"""%bytes = load <{_LANES} x i8>, ptr %old, align 1
    %values = uitofp <{_LANES} x i8> %bytes to <{_LANES} x float>
    %centres = load <{_LANES} x float>, ptr %centre, align 4
    %scales = load <{_LANES} x float>, ptr %scale, align 4
    %centred = fsub <{_LANES} x float> %values, %centres
    %new = fmul <{_LANES} x float> %centred, %scales
    store <{_LANES} x float> %new, ptr %to, align {CACHE_LINE}, !nontemporal !{{i32 1}}""",
)
_finish_streaming = operation("finish_streaming", "unused", "fence seq_cst")


@compiled
def scale_row(row: ndarray, centre: ndarray, scale: ndarray, out: ndarray) -> None:
    for x in range(len(out)):
        out[x] = (np.float32(row[x]) - centre[x]) * scale[x]


@compiled
def can_stream(picture: ndarray, centre: ndarray, to: int) -> bool:
    return picture.size >= _LARGE and not (to % CACHE_LINE or picture.size % _LANES or len(centre) % _LANES)


@compiled
def scale_picture(picture: ndarray, centre: ndarray, scale: ndarray, to: int) -> None:
    """Into float32 at the address `to`."""
    old, streams = array_at(address(picture), picture.size, np.uint8), can_stream(picture, centre, to)
    for start in range(0, len(old), len(centre)):
        count, at, out = min(len(centre), len(old) - start), address(old) + start, to + 4 * start
        if streams:
            for x in range(0, count, _LANES):
                _stream_line(at + x, address(centre) + 4 * x, address(scale) + 4 * x, out + 4 * x)
        else:
            scale_row(old[start:], centre, scale, array_at(out, count, np.float32))
    if streams:
        _finish_streaming(0)


@compiled
def scale_view(
    space: ndarray, n: int, images: ndarray, centre: ndarray, scale: ndarray, out: ndarray, view: int
) -> None:
    """`images` is (examples, values), and `out` (examples, views, values)."""
    scale_picture(images[n], centre, scale, address(out[n, view]))
