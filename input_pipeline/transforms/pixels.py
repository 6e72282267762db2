"""Transforms that change pixel values."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from input_pipeline.transforms.base import Batch, Transform, batch_transform, field, image_transform
from input_pipeline.transforms.rng import Rng

_LUMA = np.array([0.2989, 0.587, 0.114], np.float32)
# Each channel's share of gray for every byte, rounded as TensorFlow rounds it. Looking the
# products up keeps XLA from fusing them into the sum, which would change 26 colours.
_LUMA_TERMS = _LUMA[:, None] * (np.arange(256, dtype=np.float32) * np.float32(1 / 255))


def normalize(*, mean: float | Sequence[float] = 0.5, std: float | Sequence[float] = 0.5) -> Transform:
    """Gives float32 `(image / 255 - mean) / std`: by default, -1 to 1.

    `mean` and `std` are on 0 to 1, as one number or one for each channel.
    """
    means, stds = np.atleast_1d(np.asarray(mean, float)), np.atleast_1d(np.asarray(std, float))
    if not (np.all((means >= 0) & (means <= 1)) and np.all((stds > 0) & (stds <= 1))):
        raise ValueError(f"mean={mean} and std={std} must be on 0 to 1, std above 0. Divide yours by 255.")
    centre, scale = (255 * means).astype(np.float32), (1 / (255 * stds)).astype(np.float32)

    def apply(images: jax.Array, _: Rng) -> jax.Array:
        channels = images.shape[-1]
        if not {len(means), len(stds)} <= {1, channels}:
            raise ValueError(f"normalize needs one mean and std, or one for each of {channels} channels.")
        return (images.astype(jnp.float32) - centre) * scale

    return image_transform("normalize", apply)


def grayscale() -> Transform:
    """Turns RGB to one channel. On uint8 it equals `tf.image.rgb_to_grayscale` bit for bit."""
    return image_transform("grayscale", lambda images, _: to_gray(images))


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


def colorize() -> Transform:
    """Paints each gray image one of seven colours at even odds, and adds "color" (0 to 6).

    In `color + 1`, bit 0 turns red on, bit 1 green and bit 2 blue.
    """

    def apply(batch: Batch, rng: Rng) -> Batch:
        images = field(batch, "image", "colorize")
        if images.shape[-1] != 1:
            raise ValueError(f"colorize needs one channel, not {images.shape[-1]}. Put grayscale() first.")
        color = rng.integers("color", 7)
        lit = ((color[:, None] + 1) >> jnp.arange(3)) & 1
        return {**batch, "image": images * lit[:, None, None].astype(images.dtype), "color": color}

    return batch_transform("colorize", apply)
