"""Following a warp with a batch of arrays, under `jit`."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from input_pipeline.schema import UNLABELLED, ImageField, LabelMapField
from input_pipeline.transforms import kernels
from input_pipeline.transforms.warp import Axis, Pass, PerImage, Resampling, Warp


def warp_images(images: jax.Array, warp: Warp) -> jax.Array:
    dtype = images.dtype
    for each in warp.passes:
        if each.resampling is Resampling.NEAREST:
            images = _nearest(images, [each], 0)
        else:
            images = _resampled(images, each) if each.resampling.blends else _moved(images, each)
        if each.resampling is Resampling.BICUBIC and dtype.kind != "f":  # it overshoots at sharp edges
            images = images.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return images


def warp_label_maps(maps: jax.Array, warp: Warp) -> jax.Array:
    return _nearest(maps, warp.passes, UNLABELLED) if warp.passes else maps


FOLLOWERS = {ImageField: warp_images, LabelMapField: warp_label_maps}


def _nearest(values: jax.Array, passes: Sequence[Pass], padding: int) -> jax.Array:
    for number, axes in ((1, [each.down for each in passes]), (2, [each.across for each in passes])):
        places = kernels.nearest_places(axes, int(axes[-1].length), jnp)
        places = jnp.expand_dims(places, [each for each in range(1, values.ndim) if each != number])
        values = jnp.where(places < 0, padding, jnp.take_along_axis(values, places, number, mode="clip"))
    return values


def _moved(images: jax.Array, moves: Pass) -> jax.Array:
    if moves.pad or images.shape[1:3] != (moves.down.length, moves.across.length):
        images = _window(images, moves)
    for number, axis in ((1, moves.down), (2, moves.across)):
        others = [each for each in range(1, images.ndim) if each != number]
        if isinstance(axis.sign, jax.Array) or np.any(axis.sign < 0):
            flipped = jnp.expand_dims(_column(axis.sign) < 0, others)
            images = jnp.where(flipped, jnp.flip(images, number), images)
        if moves.pad:  # what an earlier crop cut off is padding too
            images = jnp.where(jnp.expand_dims(_is_inside(axis), others), images, jnp.zeros_like(images))
    return images


def _window(images: jax.Array, moves: Pass) -> jax.Array:
    height, width, pad = moves.down.length, moves.across.length, moves.pad
    top, left = (axis.offset - (axis.sign < 0) * (axis.length - 1) + pad for axis in moves[:2])
    if not (pad or np.ndim(top) or np.ndim(left)):
        return images[:, top : top + height, left : left + width]
    # With channels folded into the rows, each row is one contiguous copy.
    count, channels = len(images), math.prod(images.shape[3:])
    flat = jnp.pad(images.reshape(*images.shape[:2], -1), [(0, 0), (pad, pad), (pad * channels,) * 2])
    corners = (jnp.broadcast_to(each, count).astype(jnp.int32) for each in (top, left * channels))
    cut = jax.vmap(lambda image, *corner: jax.lax.dynamic_slice(image, corner, (height, width * channels)))
    return cut(flat, *corners).reshape(count, height, width, *images.shape[3:])


def _resampled(images: jax.Array, moves: Pass) -> jax.Array:
    """Two small matrices an image do the resize, and the crops and flips after it."""
    down, across = (
        jnp.broadcast_to(_weights(axis, old_side, moves.resampling), (len(images), axis.length, old_side))
        for axis, old_side in zip(moves[:2], images.shape[1:3], strict=True)
    )
    # Rows go last, so that the large product comes out in the image's own layout.
    wide = jnp.einsum("bhwc,bxw->bhxc", images.astype(jnp.float32), across, precision="highest")
    moved = jnp.matmul(down, wide.reshape(*wide.shape[:2], -1), precision="highest")
    return moved.reshape(*moved.shape[:2], *wide.shape[2:])


def _weights(axis: Axis, old_side: int, resampling: Resampling) -> jax.Array:
    """(B, new side, old side)."""
    side, length = _column(axis.resized_length)[..., None], _column(axis.box_length)[..., None]
    places = (_column(axis.offset) + _column(axis.sign) * jnp.arange(axis.length))[..., None]
    pixels = (jnp.arange(old_side) - _column(axis.box_start))[:, None]
    counted = _is_inside(axis)[:, :, None] & (pixels >= 0) & (pixels < length)
    if isinstance(axis.resized_length, jax.Array) or 2 * int(axis.resized_length) * old_side >= 2**31:
        # The distances may wrap round, and then a far pixel could seem near.
        reach = kernels.reach(resampling, side, length, jnp) / (2 * side)
        counted &= jnp.abs((places + 0.5) * (length / side) - pixels) < reach + 2
    distances = (2 * places + 1) * length - side - 2 * side * pixels
    weights = jnp.where(counted, kernels.weights(resampling, distances, side, length, jnp), 0)
    return weights.astype(jnp.float32) / jnp.maximum(
        weights.astype(jnp.float32).sum(axis=2, keepdims=True), 1
    )


def _is_inside(axis: Axis) -> jax.Array:
    """(B, new side): whether each new pixel is not padding."""
    places = jnp.arange(axis.length)
    return (places >= _column(axis.first)) & (places < _column(axis.stop))


def _column(values: PerImage) -> jax.Array:
    return jnp.asarray(values, jnp.int32).reshape(-1, 1)
