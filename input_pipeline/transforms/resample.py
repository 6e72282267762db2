"""Applies warps to arrays in JAX. This defines the pixels that native/warp.c computes on the host.

In a resize, distances are counted in 1 / (2 * side) of an input pixel, where `length` input pixels become
`side` output pixels. That makes them exact integers on every device.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from input_pipeline.native.binding import ROTATION_BITS, Filter
from input_pipeline.transforms.state import ChainError
from input_pipeline.transforms.warp import Axis, PerImage, Warp, warped_dtype

# Maps the fractional part of a position to the weight of each nearby pixel, keyed by the pixel's offset.
Taps = Callable[[jax.Array], dict[int, jax.Array]]

_SLACK = 1e-3  # Keeps a whole level from being truncated to the one below.
_CUBIC_STEPS = 1024  # TensorFlow looks its cubic up in a table, which has this many entries for each pixel.
_MAX_SIDE_TO_ROTATE = 12_000  # Beyond it, a position would not fit int32.


def apply_warps(values: jax.Array, warps: Sequence[Warp], fill: int) -> jax.Array:
    """Takes a batch of shape (B, H, W, ...) through the warps, and puts `fill` in the gaps."""
    for warp in warps:
        if warp.filter.is_rotated:
            values = _rotate(values, warp, fill)
        elif warp.filter.interpolates:
            values = _resize(values, warp)
        elif warp.filter is Filter.NEAREST:
            values = _resize_nearest(values, warp, fill)
        else:
            values = _crop_and_flip(values, warp, fill)
    return values


def round_to_bytes(values: jax.Array) -> jax.Array:
    return (values + 0.5).clip(0, 255).astype(np.uint8)


def truncate_to_bytes(values: jax.Array) -> jax.Array:
    """Rounds down, as most of Pillow's operations do."""
    return (values + _SLACK).clip(0, 255).astype(np.uint8)


def linear_taps(t: jax.Array) -> dict[int, jax.Array]:
    return {0: 1 - t, 1: t}


def cubic_taps(t: jax.Array) -> dict[int, jax.Array]:
    """Returns the weights of Pillow's `transform`, whose cubic is not that of its `resize`."""
    return {-1: -t * (1 - t) ** 2, 0: 1 - t * t * (2 - t), 1: t * (1 + t - t * t), 2: t * t * (t - 1)}


def interpolate(image: jax.Array, rows: jax.Array, columns: jax.Array, box: Sequence[Any], taps: Taps) -> Any:
    """Samples one (H, W, C) image at positions within a box, whose edges repeat. Centres lie at halves."""
    top, left, height, width = box

    def neighbours(positions: jax.Array, start: Any, length: Any) -> list[tuple[jax.Array, jax.Array]]:
        before, fraction = jnp.divmod(positions - 0.5, 1)
        return [
            (start + (before.astype(np.int32) + step).clip(0, length - 1), weight[..., None])
            for step, weight in taps(fraction).items()
        ]

    down, across = neighbours(rows, top, height), neighbours(columns, left, width)
    return sum(v * w * image[row, column] for row, v in down for column, w in across)


def _crop_and_flip(values: jax.Array, warp: Warp, fill: int) -> jax.Array:
    if warp.margin or values.shape[1:3] != (warp.down.length, warp.across.length):
        values = _cut_window(values, warp)
    for number, axis in enumerate(warp.axes, start=1):
        if isinstance(axis.sign, jax.Array) or np.any(axis.sign < 0):
            is_flipped = _along(_column(axis.sign) < 0, number, values)
            values = jnp.where(is_flipped, jnp.flip(values, number), values)
        if warp.margin:  # What an earlier crop cut off is padding too.
            values = jnp.where(_along(_is_valid(axis), number, values), values, np.array(fill, values.dtype))
    return values


def _cut_window(values: jax.Array, warp: Warp) -> jax.Array:
    """Cuts out each example's pixels, not yet flipped."""
    height, width, pad = warp.down.length, warp.across.length, warp.margin
    top, left = (axis.offset - (axis.sign < 0) * (axis.length - 1) + pad for axis in warp.axes)
    if not (pad or np.ndim(top) or np.ndim(left)):
        return values[:, top : top + height, left : left + width]
    # With the channels folded into the rows, each row is one contiguous copy.
    count, channels = len(values), math.prod(values.shape[3:])
    flat = jnp.pad(values.reshape(*values.shape[:2], -1), [(0, 0), (pad, pad), (pad * channels,) * 2])
    corners = (jnp.broadcast_to(each, count).astype(jnp.int32) for each in (top, left * channels))
    cut = jax.vmap(lambda image, *corner: jax.lax.dynamic_slice(image, corner, (height, width * channels)))
    return cut(flat, *corners).reshape(count, height, width, *values.shape[3:])


def _resize_nearest(values: jax.Array, warp: Warp, fill: int) -> jax.Array:
    for number, axis in enumerate(warp.axes, start=1):
        centres = (2 * _resized_pixels(axis) + 1) * _column(axis.box_length) - _column(axis.is_mirrored)
        pixels = _column(axis.box_start) + centres // (2 * _column(axis.resized_length))
        values = jnp.take_along_axis(values, _along(pixels, number, values), number, mode="clip")
        values = jnp.where(_along(_is_valid(axis), number, values), values, np.array(fill, values.dtype))
    return values


def _resize(images: jax.Array, warp: Warp) -> jax.Array:
    """Multiplies each image by two small matrices, which do the resize and the crops and flips around it."""
    down, across = (
        jnp.broadcast_to(_weights(axis, old_side, warp.filter), (len(images), axis.length, old_side))
        for axis, old_side in zip(warp.axes, images.shape[1:3], strict=True)
    )

    def resize_across(values: jax.Array) -> jax.Array:
        return jnp.einsum("bhwc,bxw->bhxc", values, across, precision="highest")

    def resize_down(values: jax.Array) -> jax.Array:
        resized = jnp.matmul(down, values.reshape(*values.shape[:2], -1), precision="highest")
        return resized.reshape(*resized.shape[:2], *values.shape[2:])

    floats = images.astype(jnp.float32)
    if warp.filter is Filter.BICUBIC and images.dtype.kind != "f":
        # A cubic overshoots at sharp edges. Pillow clips after each axis, so the order of the axes matters.
        low, high = np.iinfo(images.dtype).min, np.iinfo(images.dtype).max
        fewer_rows, fewer_columns = (axis.box_length - axis.resized_length for axis in warp.axes)
        is_down_first = (fewer_rows > 0) & (fewer_rows > 2 * fewer_columns)
        resized = resize_down(resize_across(floats).clip(low, high))
        if isinstance(is_down_first, jax.Array) or np.any(is_down_first):
            down_first = resize_across(resize_down(floats).clip(low, high))
            resized = jnp.where(jnp.reshape(is_down_first, (-1, 1, 1, 1)), down_first, resized)
        resized = resized.clip(low, high)
    else:  # The rows go last, so that the large product comes out in the image's own layout.
        resized = resize_down(resize_across(floats))
    return round_to_bytes(resized) if warped_dtype(images.dtype, [warp.filter]) == np.uint8 else resized


def _weights(axis: Axis, old_side: int, filter_: Filter) -> jax.Array:
    """Returns each input pixel's share in each output pixel, with the shape (B, new side, old side)."""
    side, length = _column(axis.resized_length)[..., None], _column(axis.box_length)[..., None]
    new_pixels = _resized_pixels(axis)[..., None]
    old_pixels = (jnp.arange(old_side, dtype=np.int32) - _column(axis.box_start))[:, None]
    counted = _is_valid(axis)[:, :, None] & (old_pixels >= 0) & (old_pixels < length)
    reach = _reach(filter_, side, length)
    if isinstance(axis.resized_length, jax.Array) or 2 * int(axis.resized_length) * old_side >= 2**31:
        # The distances may wrap around, and then a far pixel could seem near.
        counted &= jnp.abs((new_pixels + 0.5) * (length / side) - old_pixels) < reach / (2 * side) + 2
    distances = (2 * new_pixels + 1) * length - side - 2 * side * old_pixels
    weights = jnp.maximum(reach - jnp.abs(distances), 0)
    if filter_ in (Filter.BICUBIC, Filter.EXACT_BICUBIC):  # This is Keys's cubic with a = -1/2.
        t = 2 - 2 * weights / reach
        if filter_.is_exact:
            t = jnp.round(t * _CUBIC_STEPS) / _CUBIC_STEPS
        weights = reach * jnp.where(t < 1, (1.5 * t - 2.5) * t * t + 1, (0.5 - 0.5 * t) * (t - 2) ** 2)
    elif filter_ is Filter.AREA:
        weights = jnp.minimum(weights, 2 * jnp.minimum(side, length))
    weights = jnp.where(counted, weights, 0).astype(jnp.float32)
    # Without the barrier, XLA takes this for a softmax, and spends minutes on tiling it for a GPU.
    return weights / jax.lax.optimization_barrier(jnp.maximum(weights.sum(axis=2, keepdims=True), 1))


def _reach(filter_: Filter, side: jax.Array, length: jax.Array) -> jax.Array:
    """Returns the distance from which a pixel has no weight."""
    if filter_ is Filter.ANTIALIASED:
        return 2 * jnp.maximum(side, length)
    if filter_ is Filter.BICUBIC:
        return 4 * jnp.maximum(side, length)
    if filter_ is Filter.EXACT_BICUBIC:
        return 4 * side
    return side + length if filter_ is Filter.AREA else 2 * side


def _rotate(values: jax.Array, warp: Warp, fill: int) -> jax.Array:
    if max(values.shape[1:3]) > _MAX_SIDE_TO_ROTATE:
        raise ChainError(
            f"Under jit, images of up to {_MAX_SIDE_TO_ROTATE:,} pixels a side can be rotated, but these are "
            f"{values.shape[1]:,} x {values.shape[2]:,}. Crop or resize them first."
        )
    y, x = jnp.indices((int(warp.down.length), int(warp.across.length)), np.int32)

    def rotate_one(image: jax.Array, down: Axis, across: Axis) -> jax.Array:
        rows, columns = (axis.per_row * y + axis.per_column * x + axis.origin for axis in (down, across))
        row = (rows - down.is_mirrored) >> ROTATION_BITS
        column = (columns - across.is_mirrored) >> ROTATION_BITS
        is_shown = (row >= 0) & (row < down.box_length) & (column >= 0) & (column < across.box_length)
        is_shown &= (y >= down.first) & (y < down.stop) & (x >= across.first) & (x < across.stop)
        if warp.filter.interpolates:
            box = down.box_start, across.box_start, down.box_length, across.box_length
            rows, columns = (each.astype(np.float32) / warp.unit for each in (rows, columns))
            new = interpolate(image.astype(np.float32), rows, columns, box, linear_taps)
            new = truncate_to_bytes(new) if image.dtype == np.uint8 else new
        else:
            new = image.at[down.box_start + row, across.box_start + column].get(mode="clip")
        return jnp.where(is_shown.reshape(y.shape + (1,) * (new.ndim - 2)), new, np.array(fill, new.dtype))

    axes = jax.tree.map(lambda entry: jnp.broadcast_to(jnp.asarray(entry, np.int32), len(values)), warp.axes)
    return jax.vmap(rotate_one)(values, *axes)


def _resized_pixels(axis: Axis) -> jax.Array:
    """Returns which pixel of the resized box each output pixel is, with the shape (B, new side)."""
    return _column(axis.offset) + _column(axis.sign) * jnp.arange(axis.length, dtype=np.int32)


def _is_valid(axis: Axis) -> jax.Array:
    """Returns whether each output pixel lies in the valid window, with the shape (B, new side)."""
    pixels = jnp.arange(axis.length)
    return (pixels >= _column(axis.first)) & (pixels < _column(axis.stop))


def _column(values: PerImage) -> jax.Array:
    return jnp.asarray(values, jnp.int32).reshape(-1, 1)


def _along(table: jax.Array, number: int, values: jax.Array) -> jax.Array:
    """Lays a table of shape (B, side) along the axis `number` of `values`."""
    return jnp.expand_dims(table, [axis for axis in range(1, values.ndim) if axis != number])
