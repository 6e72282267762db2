"""Moving the pixels of a batch of arrays, under `jit`."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp

from input_pipeline.transforms.moves import Crop, Flip, Move, Resize

Weights = tuple[jax.Array, jax.Array]  # (B, new side, old side), for the rows and for the columns


def move_images(images: jax.Array, moves: Iterable[Move]) -> jax.Array:
    """A resize is two small matrices an image. Crops and flips after it only edit those."""
    weights: Weights | None = None
    for move in moves:
        if isinstance(move, Resize):
            images = _weighted(images, weights)
            weights = _resize_weights(images.shape, move)
        elif weights is None:
            images = _crop(images, move) if isinstance(move, Crop) else _flip(images, move, axis=2)
        elif isinstance(move, Crop):
            rows, columns = weights
            weights = (
                _cut(rows, move.top, move.height, move.pad),
                _cut(columns, move.left, move.width, move.pad),
            )
        else:
            weights = weights[0], _flip(weights[1], move, axis=1)
    return _weighted(images, weights)


def _flip(values: jax.Array, flip: Flip, axis: int) -> jax.Array:
    return jnp.where(flip.flipped.reshape(-1, *[1] * (values.ndim - 1)), jnp.flip(values, axis), values)


def _crop(images: jax.Array, crop: Crop) -> jax.Array:
    if isinstance(crop.top, int) and not crop.pad:
        return images[:, crop.top : crop.top + crop.height, crop.left : crop.left + crop.width]
    count, height, width, channels = images.shape
    # With channels folded into the rows, each row is one contiguous copy.
    flat = images.reshape(count, height, width * channels)
    padded = jnp.pad(flat, [(0, 0), (crop.pad, crop.pad), (crop.pad * channels, crop.pad * channels)])
    cut = jax.vmap(
        lambda image, *corner: jax.lax.dynamic_slice(image, corner, (crop.height, crop.width * channels))
    )
    return cut(padded, crop.top, crop.left * channels).reshape(count, crop.height, crop.width, channels)


def _cut(matrices: jax.Array, start: int | jax.Array, length: int, pad: int) -> jax.Array:
    padded, starts = jnp.pad(matrices, [(0, 0), (pad, pad), (0, 0)]), jnp.broadcast_to(start, len(matrices))
    return jax.vmap(lambda matrix, first: jax.lax.dynamic_slice_in_dim(matrix, first, length))(padded, starts)


def _resize_weights(shape: tuple[int, ...], resize: Resize) -> Weights:
    def matrices(start: jax.Array, length: jax.Array, old_side: int, side: int) -> jax.Array:
        start, length = (jnp.asarray(each, jnp.int32).reshape(-1, 1, 1) for each in (start, length))
        # Counted in 1 / (2 * side) of a pixel, the positions are exact integers on every device.
        centres = (2 * jnp.arange(side)[:, None] + 1) * length - side
        pixels = jnp.arange(old_side) - start
        reach = 2 * (jnp.maximum(side, length) if resize.antialias else side)
        tent = jnp.maximum(reach - jnp.abs(centres - 2 * side * pixels), 0)
        tent = jnp.where((pixels >= 0) & (pixels < length), tent, 0).astype(jnp.float32)
        return jnp.broadcast_to(tent / tent.sum(axis=2, keepdims=True), (shape[0], side, old_side))

    return (
        matrices(resize.top, resize.box_height, shape[1], resize.height),
        matrices(resize.left, resize.box_width, shape[2], resize.width),
    )


def _weighted(images: jax.Array, weights: Weights | None) -> jax.Array:
    if weights is None:
        return images
    # Rows go last, so that the large product comes out in the image's own layout.
    wide = jnp.einsum("bhwc,bxw->bhxc", images.astype(jnp.float32), weights[1], precision="highest")
    moved = jnp.matmul(weights[0], wide.reshape(*wide.shape[:2], -1), precision="highest")
    return moved.reshape(*moved.shape[:2], *wide.shape[2:])
