"""The usual chains on arrays."""

from typing import Any

import numpy as np
from numpy import ndarray

from input_pipeline.native.compiler import (
    CACHE_LINE,
    address,
    array_at,
    compiled,
    copy_bytes,
    lanes,
    operation,
    prefetch,
    take,
    zeros,
)

# Bytes to `(byte - centre) * scale`. Those two have a value for each element of some pixels.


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


# The usual chains on arrays.
#
# Images are (count, H, W * C), of which `picks` names N.
# `axes` is (N, 2) records: each image's `down` and `across`, with the fields of a warp's `Axis`.
# `centre` and `scale` have a value for each element of some pixels, at least an output row's.


_AT_ONCE = 8  # pixels
_IMAGES_AHEAD = 8
_BACKWARDS = [3 * pixel + channel for pixel in reversed(range(_AT_ONCE)) for channel in range(3)]
_reverse_colors = operation(
    "reverse_colors",
    "*to, *from",
    f"""%old = load <24 x i8>, ptr %from, align 1
    %new = shufflevector <24 x i8> %old, <24 x i8> poison, {lanes(_BACKWARDS)}
    store <24 x i8> %new, ptr %to, align 1""",
)


@compiled
def _scale_image(image: ndarray, centre: ndarray, scale: ndarray, out: ndarray, following: ndarray) -> None:
    """Meanwhile fetches the following image, which lies anywhere in memory, a piece at a time."""
    old, new = array_at(address(image), out.size, np.uint8), array_at(address(out), out.size, out.dtype)
    if isinstance(new[0], np.float32) and can_stream(old, centre, address(out)):
        scale_picture(old, centre, scale, address(out))
        return
    for start in range(0, len(new), len(centre)):
        stop = min(start + len(centre), len(new))
        for at in range(start, min(stop + CACHE_LINE, following.size), CACHE_LINE):
            prefetch(address(following) + at)
        scale_row(old[start:stop], centre, scale, new[start:stop])


@compiled
def _look_ahead(images: ndarray, picks: ndarray, n: int) -> None:
    """Finding an image's pages stalls the processor, but it can find several at once."""
    if n % _IMAGES_AHEAD == 0:
        for pick in picks[n + 1 : n + 1 + _IMAGES_AHEAD]:
            prefetch(address(images[pick]))
            prefetch(address(images[pick]) + images[pick].size - 1)


@compiled
def normalize(images: ndarray, picks: ndarray, centre: ndarray, scale: ndarray, out: ndarray) -> None:
    for n in range(len(picks)):
        _look_ahead(images, picks, n)
        _scale_image(images[picks[n]], centre, scale, out[n], images[picks[min(n + 1, len(picks) - 1)]])


@compiled
def _copy_backwards(to: int, start: int, count: int, channels: int) -> None:
    """The pixel at `start`, and those before it."""
    if channels == 3 and count >= _AT_ONCE:
        for pixel in range(0, count, _AT_ONCE):
            at = 3 * min(pixel, count - _AT_ONCE)
            _reverse_colors(to + at, start - at - 3 * (_AT_ONCE - 1))
        return
    for channel in range(channels):
        for at in range(0, channels * count, channels):
            copy_bytes(to + at + channel, start - at + channel, 1)


@compiled
def crop(
    images: ndarray,
    picks: ndarray,
    axes: ndarray,
    channels: int,
    centre: ndarray,
    scale: ndarray,
    out: ndarray,
    space: ndarray,
) -> None:
    """Crops and flips an image's bytes, then normalizes them."""
    height, width = images.shape[1:]
    for n in range(len(picks)):
        down, across = axes[n, 0], axes[n, 1]
        left, sign, first, stop = across.offset, across.sign, across.first, across.stop
        moved, _ = zeros(space, out.shape[1:], np.uint8)
        for y in range(down.first, down.stop if stop > first else 0):
            for at in range(0, out[n, y].nbytes, CACHE_LINE):  # memory would otherwise be idle meanwhile
                prefetch(address(out[n, y]) + at)
            to = y * moved.shape[1] + first * channels
            row = picks[n] * height + down.offset + down.sign * y
            start = row * width + (left + sign * first) * channels
            if sign > 0:
                copy_bytes(address(moved) + to, address(images) + start, (stop - first) * channels)
            else:
                _copy_backwards(address(moved) + to, address(images) + start, stop - first, channels)
        _look_ahead(images, picks, n)
        _scale_image(moved, centre, scale, out[n], images[picks[min(n + 1, len(picks) - 1)]])


@compiled
def _taps(axis: Any, at: int) -> tuple[int, int, np.float32, np.float32]:
    """The two old pixels that make up a new one, and their weights."""
    start, length, side = axis.box_start, axis.box_length, axis.resized_length
    if not axis.first <= at < axis.stop:
        return start, start, np.float32(0), np.float32(0)
    # Counted in 1 / (2 * side) of a pixel, as in resample.py.
    centre = max((2 * (axis.offset + axis.sign * at) + 1) * length - side, 0)
    before, share = centre // (2 * side), np.float32(centre % (2 * side) / (2 * side))
    return start + before, start + min(before + 1, length - 1), np.float32(1) - share, share


@compiled
def resize(
    images: ndarray,
    picks: ndarray,
    axes: ndarray,
    channels: int,
    centre: ndarray,
    scale: ndarray,
    out: ndarray,
    space: ndarray,
) -> None:
    """Resizes, crops, flips and normalizes: across each old row, then down."""
    size = out.shape[2]
    places, space = take(space, (2, size), np.uint32)
    weights, space = take(space, (2, size), np.float32)
    wide, space = take(space, (images.shape[1], size), np.float32)
    done, space = take(space, images.shape[1], np.int64)
    done.fill(-1)
    for n in range(len(picks)):
        for pixel in range(size // channels):
            left, right, near, far = _taps(axes[n, 1], pixel)
            for channel in range(channels):
                x = pixel * channels + channel
                places[0, x], places[1, x] = left * channels + channel, right * channels + channel
                weights[0, x], weights[1, x] = near, far
        for y in range(out.shape[1]):
            above, below, near, far = _taps(axes[n, 0], y)
            for old in range(above, below + 1):
                if done[old] != n:
                    done[old], source, target = n, images[picks[n], old], wide[old]
                    for x in range(size):
                        target[x] = (
                            weights[0, x] * source[places[0, x]] + weights[1, x] * source[places[1, x]]
                        )
            upper, lower, target = wide[above], wide[below], out[n, y]
            for x in range(size):
                target[x] = (near * upper[x] + far * lower[x] - centre[x]) * scale[x]


@compiled
def blend_with_reverse(batches: ndarray, kept: ndarray) -> None:
    """In place, on (steps, rows, values), with `kept` of shape (steps, rows)."""
    one, rows = np.float32(1), batches.shape[1]
    for step in range(len(batches)):
        for row in range(rows // 2):
            ours, theirs = batches[step, row], batches[step, rows - 1 - row]
            we_keep, they_keep = kept[step, row], kept[step, rows - 1 - row]
            for x in range(len(ours)):
                a, b = ours[x], theirs[x]
                ours[x] = we_keep * a + (one - we_keep) * b
                theirs[x] = they_keep * b + (one - they_keep) * a
