"""Kernels that turn bytes into a batch's floats: normalizing, and mixup.

`scaling` has two rows, the centres and the scales, with a value for each channel of some whole pixels. A byte
becomes `(byte - centre) * scale`.
"""

import numpy as np
from numpy import ndarray

from input_pipeline.native.compiler import CACHE_LINE, address, array_at, compiled, operation, prefetch

_LANES = CACHE_LINE // 4
LARGE = 1 << 16  # A batch of images with this many values does not stay in a core's cache.
_IMAGES_AHEAD = 8

# Writes a cache line of floats past the cache, so that the line is not read from memory first.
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
def normalize(
    scratch: ndarray,
    block: int,
    block_size: int,
    images: ndarray,
    picks: ndarray,
    scaling: ndarray,
    out: ndarray,
) -> None:
    """Scales one block of the rows `images[picks]` into the rows of `out`, which is float32 or int32."""
    for n in range(block * block_size, min((block + 1) * block_size, len(picks))):
        following = images[look_ahead(images, picks, n)]
        scale_image(images[picks[n]], scaling, out[n], following)


@compiled
def look_ahead(images: ndarray, picks: ndarray, n: int) -> int:
    """Starts to find the pages of the next few images, and returns the row of the one after image n.

    Finding an image's pages stalls the processor, but it can find several at once.
    """
    if n % _IMAGES_AHEAD == 0:
        for pick in picks[n + 1 : n + 1 + _IMAGES_AHEAD]:
            prefetch(address(images[pick]))
            prefetch(address(images[pick]) + images[pick].size - 1)
    return picks[min(n + 1, len(picks) - 1)]


@compiled
def prefetch_floats(floats: int, row: int, length: int) -> None:
    """Starts to fetch one row of the float32 image at the address `floats`, unless that is 0.

    A warp calls this for the row that it is making, while the memory bus would otherwise be idle.
    """
    if floats:
        for at in range(0, 4 * length, CACHE_LINE):
            prefetch(floats + 4 * length * row + at)


@compiled
def scale_image(image: ndarray, scaling: ndarray, out: ndarray, following: ndarray) -> None:
    """Scales an image into the flat array `out`, while it fetches the image `following`."""
    old, centre, scale = array_at(address(image), len(out), np.uint8), scaling[0], scaling[1]
    is_aligned = not (address(out) % CACHE_LINE or len(out) % _LANES or len(centre) % _LANES)
    streams = isinstance(out[0], np.float32) and len(out) >= LARGE and is_aligned
    for start in range(0, len(out), len(centre)):
        stop = min(start + len(centre), len(out))
        if streams:
            source, target = address(old) + start, address(out) + 4 * start
            for x in range(0, stop - start, _LANES):
                _stream_line(source + x, address(centre) + 4 * x, address(scale) + 4 * x, target + 4 * x)
        else:
            for at in range(start, min(stop + CACHE_LINE, following.size), CACHE_LINE):
                prefetch(address(following) + at)
            _scale_row(old[start:stop], centre, scale, out[start:stop])
    if streams:
        _finish_streaming(0)


@compiled
def _scale_row(row: ndarray, centre: ndarray, scale: ndarray, out: ndarray) -> None:
    for x in range(len(out)):
        out[x] = (np.float32(row[x]) - centre[x]) * scale[x]


@compiled
def blend_with_reverse(batches: ndarray, kept: ndarray) -> None:
    """Blends (steps, rows, values) in place with its rows reversed. `kept` has each row's own share."""
    one, rows = np.float32(1), batches.shape[1]
    for step in range(len(batches)):
        for row in range(rows // 2):
            ours, theirs = batches[step, row], batches[step, rows - 1 - row]
            we_keep, they_keep = kept[step, row], kept[step, rows - 1 - row]
            for x in range(len(ours)):
                a, b = ours[x], theirs[x]
                ours[x] = we_keep * a + (one - we_keep) * b
                theirs[x] = they_keep * b + (one - they_keep) * a
