"""Transforms that change pixel values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from input_pipeline.transforms.base import Batch, Transform, batch_transform, field, image_transform
from input_pipeline.transforms.geometry import Size, height_and_width
from input_pipeline.transforms.rng import Rng

_LUMA = np.array([0.2989, 0.587, 0.114], np.float32)
# Each channel's share of gray for every byte, rounded as TensorFlow rounds it. Looking the
# products up keeps XLA from fusing them into the sum, which would change 26 colours.
_LUMA_TERMS = _LUMA[:, None] * (np.arange(256, dtype=np.float32) * np.float32(1 / 255))


class Scaling(NamedTuple):
    centre: np.ndarray
    scale: np.ndarray
    dtype: type = np.float32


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

    return image_transform("normalize", apply, fused=Scaling(centre, scale))


def as_tokens() -> Transform:
    """Gives int32 pixels."""
    unchanged = Scaling(np.zeros(1, np.float32), np.ones(1, np.float32), np.int32)
    return image_transform("as_tokens", lambda images, _: images.astype(jnp.int32), fused=unchanged)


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


def color_jitter(
    *, brightness: float = 0.0, contrast: float = 0.0, saturation: float = 0.0, hue: float = 0.0
) -> Transform:
    """Varies each image's colours, in the order of the arguments. Put it before `normalize`.

    The first three scale by a factor within 1 +/- their value. `hue` turns colours about the gray
    axis by up to that share of a full turn. The result is float32, clipped to 0 to 255.
    """
    if not (all(0 <= each <= 1 for each in (brightness, contrast, saturation)) and 0 <= hue <= 0.5):
        raise ValueError("brightness, contrast and saturation must be on 0 to 1, and hue on 0 to 0.5.")

    def apply(images: jax.Array, rng: Rng) -> jax.Array:
        def within(purpose: str, most: float) -> jax.Array:
            return most * (2 * rng.uniform(purpose) - 1)[:, None, None, None]

        x = images.astype(jnp.float32)
        if brightness:
            x = (x + within("brightness", brightness) * x).clip(0, 255)
        if contrast:
            x = (x + within("contrast", contrast) * (x - to_gray(x).mean(axis=(1, 2), keepdims=True))).clip(
                0, 255
            )
        if saturation:
            x = (x + within("saturation", saturation) * (x - to_gray(x))).clip(0, 255)
        if hue and x.shape[-1] == 3:
            angle, gray = within("hue", 2 * np.pi * hue), x.mean(axis=-1, keepdims=True)
            across = (jnp.roll(x, 1, axis=-1) - jnp.roll(x, -1, axis=-1)) / 3**0.5
            x = (gray + jnp.cos(angle) * (x - gray) + jnp.sin(angle) * across).clip(0, 255)
        return x

    return image_transform("color_jitter", apply)


def cutout(size: Size) -> Transform:
    """Zeroes a box of `size` centred on a random pixel; it may hang over the edge."""
    size = height_and_width(size)
    return image_transform(
        "cutout", lambda images, rng: jnp.where(random_box(rng, images.shape, *size), 0, images)
    )


def random_box(rng: Rng, shape: tuple[int, ...], height: Any, width: Any) -> jax.Array:
    """A (B, H, W, 1) mask of one box an image, centred on a random pixel."""

    def covered(purpose: str, side: int, length: Any) -> jax.Array:
        offsets = jnp.arange(side) - rng.integers(purpose, side)[:, None] + length // 2
        return (offsets >= 0) & (offsets < length)

    return (
        covered("row", shape[1], height)[:, :, None, None]
        & covered("column", shape[2], width)[:, None, :, None]
    )
