"""Fixed operations on images of shape (B, H, W, C). They draw nothing, so any random wrapper can use them.

An amount is one number, or one for each image, of shape (B, 1, 1, 1). Colours are on 0 to 255.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_LUMA = np.array([0.2989, 0.587, 0.114], np.float32)
# Each channel's share of gray for every byte, rounded as TensorFlow rounds it. Looking the
# products up keeps XLA from fusing them into the sum, which would change 26 colours.
_LUMA_TERMS = _LUMA[:, None] * (np.arange(256, dtype=np.float32) * np.float32(1 / 255))


def to_gray(images: Any) -> Any:
    """Takes NumPy or JAX arrays, and gives the same kind."""
    if images.shape[-1] == 1:
        return images
    if images.shape[-1] != 3:
        raise ValueError(f"Gray is made from 1 or 3 channels, not {images.shape[-1]}. Drop the others.")
    if images.dtype != np.uint8:
        return (images * _LUMA).sum(axis=-1, keepdims=True)
    terms = _LUMA_TERMS if isinstance(images, np.ndarray) else jnp.asarray(_LUMA_TERMS)
    red, green, blue = (terms[channel][images[..., channel]] for channel in range(3))
    return ((red + green + blue) * np.float32(255.5)).astype(np.uint8)[..., None]


def adjust_brightness(images: jax.Array, amount: Any) -> jax.Array:
    """An amount of -1 gives black. As in the two below, 0 changes nothing."""
    return (images + amount * images).clip(0, 255)


def adjust_contrast(images: jax.Array, amount: Any) -> jax.Array:
    return (images + amount * (images - to_gray(images).mean(axis=(1, 2), keepdims=True))).clip(0, 255)


def adjust_saturation(images: jax.Array, amount: Any) -> jax.Array:
    return (images + amount * (images - to_gray(images))).clip(0, 255)


def turn_hue(images: jax.Array, radians: Any) -> jax.Array:
    """Turns RGB colours about the gray axis."""
    if images.shape[-1] != 3:
        return images
    gray = images.mean(axis=-1, keepdims=True)
    across = (jnp.roll(images, 1, axis=-1) - jnp.roll(images, -1, axis=-1)) / 3**0.5
    return (gray + jnp.cos(radians) * (images - gray) + jnp.sin(radians) * across).clip(0, 255)


def box_mask(shape: tuple[int, ...], row: jax.Array, column: jax.Array, height: Any, width: Any) -> jax.Array:
    """(B, H, W, 1): one box an image, centred on its `row` and `column`. It may hang over the edge."""

    def covered(side: int, centre: jax.Array, length: Any) -> jax.Array:
        offsets = jnp.arange(side) - centre[:, None] + length // 2
        return (offsets >= 0) & (offsets < length)

    rows, columns = covered(shape[1], row, height), covered(shape[2], column, width)
    return rows[:, :, None, None] & columns[:, None, :, None]


def blend_with_reverse(values: jax.Array, kept: jax.Array) -> jax.Array:
    """Each row keeps its share, and takes the rest from the batch reversed."""
    kept = kept.reshape(-1, *[1] * (values.ndim - 1))
    return kept * values + (1 - kept) * values[::-1]
