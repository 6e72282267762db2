"""Transforms that move pixels. Those that interpolate give float32, still on 0 to 255."""

import math

import jax
import jax.numpy as jnp

from input_pipeline.errors import whole_number
from input_pipeline.transforms.base import Transform, image_transform
from input_pipeline.transforms.rng import Rng

Size = int | tuple[int, int]  # a square's side, or (height, width)

_BOX_ATTEMPTS = 10


def random_crop(size: Size, *, pad: int = 0) -> Transform:
    """Pads every side with `pad` zeros, then cuts out `size` at any offset with even odds."""
    height, width = _height_and_width(size)
    pad = whole_number("pad", pad)

    def apply(images: jax.Array, rng: Rng) -> jax.Array:
        count, old_height, old_width, channels = images.shape
        spare_rows, spare_columns = _margins("random_crop", old_height + 2 * pad, old_width + 2 * pad, size)
        top, left = rng.integers("top", spare_rows + 1), rng.integers("left", spare_columns + 1)
        # With channels folded into the rows, each row is one contiguous copy.
        flat = images.reshape(count, old_height, old_width * channels)
        padded = jnp.pad(flat, [(0, 0), (pad, pad), (pad * channels, pad * channels)])
        cut = jax.vmap(
            lambda image, *corner: jax.lax.dynamic_slice(image, corner, (height, width * channels))
        )
        return cut(padded, top, left * channels).reshape(count, height, width, channels)

    return image_transform("random_crop", apply)


def center_crop(size: Size) -> Transform:
    """Cuts `size` out of the middle, rounding the offset down."""
    height, width = _height_and_width(size)

    def apply(images: jax.Array, _: Rng) -> jax.Array:
        top, left = (spare // 2 for spare in _margins("center_crop", images.shape[1], images.shape[2], size))
        return images[:, top : top + height, left : left + width]

    return image_transform("center_crop", apply)


def random_flip() -> Transform:
    """Mirrors half of the images, left to right."""

    def apply(images: jax.Array, rng: Rng) -> jax.Array:
        flipped = rng.integers("flip", 2) == 1
        return jnp.where(flipped[:, None, None, None], images[:, :, ::-1], images)

    return image_transform("random_flip", apply)


def resize(size: Size, *, antialias: bool = False) -> Transform:
    """Resizes bilinearly, to a square for one number. The default matches `tf.image.resize`."""
    height, width = _height_and_width(size)

    def apply(images: jax.Array, _: Rng) -> jax.Array:
        shape = (len(images), height, width, images.shape[3])
        return jax.image.resize(images.astype(jnp.float32), shape, "bilinear", antialias=antialias)

    return image_transform("resize", apply)


def random_resized_crop(
    size: Size, *, scale: tuple[float, float] = (0.08, 1.0), ratio: tuple[float, float] = (3 / 4, 4 / 3)
) -> Transform:
    """Resizes a random box to `size`, bilinearly and without antialiasing.

    The box covers a share of the image within `scale`, and its width over its height is within
    `ratio`. If ten tries do not fit, it is the largest box that `ratio` allows.
    """
    height, width = _height_and_width(size)
    if not (0 < scale[0] <= scale[1] <= 1 and 0 < ratio[0] <= ratio[1]):
        raise ValueError(f"scale={scale} and ratio={ratio} must be positive (low, high), scale at most 1.")

    def apply(images: jax.Array, rng: Rng) -> jax.Array:
        old_height, old_width = images.shape[1:3]
        box_height, box_width = _random_box(rng, old_height, old_width, scale, ratio)
        top = rng.integers("top", old_height - box_height + 1)
        left = rng.integers("left", old_width - box_width + 1)
        rows = _interpolation_weights(top, box_height, old_height, height)
        columns = _interpolation_weights(left, box_width, old_width, width)
        return jnp.einsum(
            "byh,bhwc,bxw->byxc", rows, images.astype(jnp.float32), columns, precision="highest"
        )

    return image_transform("random_resized_crop", apply)


def cutout(size: Size) -> Transform:
    """Zeroes a box of `size` centred on a random pixel; it may hang over the edge."""
    height, width = _height_and_width(size)

    def apply(images: jax.Array, rng: Rng) -> jax.Array:
        def covered(purpose: str, side: int, length: int) -> jax.Array:
            offsets = jnp.arange(side) - rng.integers(purpose, side)[:, None] + length // 2
            return (offsets >= 0) & (offsets < length)

        rows, columns = covered("row", images.shape[1], height), covered("column", images.shape[2], width)
        return jnp.where(rows[:, :, None, None] & columns[:, None, :, None], 0, images)

    return image_transform("cutout", apply)


def _height_and_width(size: Size) -> tuple[int, int]:
    height, width = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    return whole_number("size", height, least=1), whole_number("size", width, least=1)


def _margins(name: str, old_height: int, old_width: int, size: Size) -> tuple[int, int]:
    height, width = _height_and_width(size)
    if height > old_height or width > old_width:
        raise ValueError(
            f"{name} cannot cut {height} x {width} out of {old_height} x {old_width}. "
            "Crop less, or pad or resize first."
        )
    return old_height - height, old_width - width


def _random_box(
    rng: Rng, height: int, width: int, scale: tuple[float, float], ratio: tuple[float, float]
) -> tuple[jax.Array, jax.Array]:
    area = height * width * (scale[0] + rng.uniform("area", (_BOX_ATTEMPTS,)) * (scale[1] - scale[0]))
    aspect = ratio[0] * jnp.exp(rng.uniform("aspect", (_BOX_ATTEMPTS,)) * math.log(ratio[1] / ratio[0]))
    heights, widths = jnp.sqrt(area / aspect).round(), jnp.sqrt(area * aspect).round()
    fits = (heights >= 1) & (heights <= height) & (widths >= 1) & (widths <= width)

    def first_fit(lengths: jax.Array, fallback: int) -> jax.Array:
        first = jnp.take_along_axis(lengths, fits.argmax(axis=1)[:, None], axis=1)[:, 0]
        return jnp.where(fits.any(axis=1), first, max(1, fallback)).astype(jnp.int32)

    return (
        first_fit(heights, min(height, round(width / ratio[0]))),
        first_fit(widths, min(width, round(height * ratio[1]))),
    )


def _interpolation_weights(start: jax.Array, length: jax.Array, old_side: int, side: int) -> jax.Array:
    """(B, side, old_side) matrices that stretch each span to `side` pixels."""
    # Counted in 1 / (2 * side) of a pixel, the positions are exact integers on every device.
    unit = 2 * side
    centres = (2 * jnp.arange(side) + 1) * length[:, None] - side
    centres = jnp.clip(centres, 0, (length[:, None] - 1) * unit) + start[:, None] * unit
    distances = jnp.abs(centres[:, :, None] - jnp.arange(old_side) * unit)
    return jnp.maximum(unit - distances, 0).astype(jnp.float32) / unit
