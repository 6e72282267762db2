"""Transforms that change pixel values."""

import abc
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from input_pipeline.schema import BYTES, Range
from input_pipeline.transforms.base import Batch, BatchStep, ImageStep, Step
from input_pipeline.transforms.edits import Edit
from input_pipeline.transforms.flow import APPLY_IT_YOURSELF, Flow, MisfitError
from input_pipeline.transforms.geometry import Size, check_scale_and_ratio, height_and_width
from input_pipeline.transforms.rng import Rng

# Fixed operations on images of shape (B, H, W, C). They draw nothing, so any random wrapper can use them.
#
# An amount is one number, or one for each image, of shape (B, 1, 1, 1). Colours are on 0 to 255.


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


# Transforms that change pixel values.


_SIZES_A_SIDE = 96  # of the grid of areas and ratios that an erased box is drawn from


class Scaling(ImageStep):
    """Gives `(image - centre) * scale` as `dtype`, which the fused loops can do too."""

    dtype: ClassVar[type] = np.float32
    takes_bytes = True

    @abc.abstractmethod
    def centre_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        """Each is float32: one value, or one for each channel."""

    def repeated(self, channels: int, pixels: int) -> list[np.ndarray]:
        """The centre and the scale of each value of so many pixels, as the loops take them."""
        return [np.resize(each, pixels * channels) for each in self.centre_and_scale()]

    def scaled(self, pixels: Range) -> Range:
        centre, scale = self.centre_and_scale()
        return float(((pixels[0] - centre) * scale).min()), float(((pixels[1] - centre) * scale).max())

    def admit(self, batch: Batch, flow: Flow) -> None:
        channels = self.field(batch, "image").shape[-1]
        if not set(map(len, self.centre_and_scale())) <= {1, channels}:
            raise MisfitError(f"{self.kind} needs one mean and std, or one for each of {channels} channels.")
        flow.need_bytes(self, "Normalize only once.")

    def record(self, before: Batch, after: Batch, flow: Flow) -> None:
        super().record(before, after, flow)
        flow.pixels, flow.full = self.scaled(BYTES), BYTES

    def change(self, images: jax.Array, rng: Rng) -> jax.Array:
        centre, scale = self.centre_and_scale()
        return ((images.astype(jnp.float32) - centre) * scale).astype(self.dtype)


class normalize(Scaling):
    """Gives float32 `(image / 255 - mean) / std`: by default, -1 to 1.

    `mean` and `std` are on 0 to 1, as one number or one for each channel. A source's `pixel_range`
    takes the place of 0 to 255.
    """

    _: KW_ONLY
    mean: float | Sequence[float] = 0.5
    std: float | Sequence[float] = 0.5

    def check(self) -> None:
        means, stds = np.asarray(self.mean, float), np.asarray(self.std, float)
        if not (np.all((means >= 0) & (means <= 1)) and np.all((stds > 0) & (stds <= 1))):
            raise ValueError(
                f"mean={self.mean} and std={self.std} must be on 0 to 1, std above 0. Divide yours by 255."
            )

    def centre_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        means, stds = np.array(self.mean, float, ndmin=1), np.array(self.std, float, ndmin=1)
        return (255 * means).astype(np.float32), (1 / (255 * stds)).astype(np.float32)


class as_tokens(Scaling):
    """Gives int32 pixels."""

    dtype = np.int32

    def centre_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(1, np.float32), np.ones(1, np.float32)


class grayscale(ImageStep):
    """Turns RGB to one channel. On uint8 it equals `tf.image.rgb_to_grayscale` bit for bit.

    Among the host's steps, such as in a `maybe`, it rounds as Pillow does, which may differ by a level.
    """

    keeps_range = is_edit = True

    def admit(self, batch: Batch, flow: Flow) -> None:
        need_gray_or_rgb(self, self.field(batch, "image"))

    def change(self, images: jax.Array, rng: Rng) -> jax.Array:
        return to_gray(images)

    def edits(self, shape: tuple[int, ...], rng: Rng) -> Any:
        return Edit.GRAY.rows(shape[0])


class colorize(BatchStep):
    """Paints each gray image one of seven colours at even odds, and adds "color" (0 to 6).

    In `color + 1`, bit 0 turns red on, bit 1 green and bit 2 blue.
    """

    keeps_range = True

    def admit(self, batch: Batch, flow: Flow) -> None:
        if (channels := self.need_images(batch, flow).shape[-1]) != 1:
            raise MisfitError(f"colorize needs one channel, not {channels}. Put grayscale() first.")
        if flow.pixels and flow.pixels[0] < 0:
            flow.refuse_in_loader(
                f"colorize takes 0 for black, but {flow.scaled_by} has put black at {flow.pixels[0]:.3g}. "
                "Put it before normalize, or after normalize(mean=0, std=1). To fill the unlit channels "
                f"with gray, {APPLY_IT_YOURSELF}."
            )

    def apply(self, batch: Batch, rng: Rng) -> Batch:
        images = batch["image"]
        color = rng.integers("color", 7)
        lit = ((color[:, None] + 1) >> jnp.arange(3)) & 1
        return {**batch, "image": images * lit[:, None, None].astype(images.dtype), "color": color}


class color_jitter(ImageStep):
    """Varies each image's colours, in the order of the arguments. Put it before `normalize`.

    The first three scale by a factor within 1 +/- their value. `hue` turns colours about the gray
    axis by up to that share of a full turn. The result is float32, clipped to 0 to 255, or
    to the source's `pixel_range`.
    """

    _: KW_ONLY
    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0
    hue: float = 0.0
    keeps_range = takes_bytes = is_edit = True

    def check(self) -> None:
        factors = self.brightness, self.contrast, self.saturation
        if not (all(0 <= each <= 1 for each in factors) and 0 <= self.hue <= 0.5):
            raise ValueError("brightness, contrast and saturation must be on 0 to 1, and hue on 0 to 0.5.")

    def admit(self, batch: Batch, flow: Flow) -> None:
        images = self.need_images(batch, flow)
        if self.brightness or self.contrast or self.saturation or self.hue:
            flow.need_bytes(self, "Put it before normalize.")
        if self.contrast or self.saturation:
            need_gray_or_rgb(self, images)
        if self.hue and images.shape[-1] not in (1, 3):
            flow.refuse_in_loader(
                f"{self.kind} cannot turn the hue of {images.shape[-1]} channels. Give it RGB, or leave "
                "hue out."
            )

    def change(self, images: jax.Array, rng: Rng) -> jax.Array:
        images = images.astype(jnp.float32)
        for operation, amount in self._amounts(rng).items():
            if amount is not None:
                images = operation(images, amount[:, None, None, None])
        return images

    def edits(self, shape: tuple[int, ...], rng: Rng) -> Any:
        return Edit.JITTER.rows(shape[0], *(0 if x is None else x for x in self._amounts(rng).values()))

    def _amounts(self, rng: Rng) -> dict[Any, Any]:
        return {
            operation: most * (2 * rng.uniform(purpose) - 1) if most else None
            for purpose, most, operation in (
                ("brightness", self.brightness, adjust_brightness),
                ("contrast", self.contrast, adjust_contrast),
                ("saturation", self.saturation, adjust_saturation),
                ("hue", 2 * np.pi * self.hue, turn_hue),
            )
        }


class cutout(ImageStep):
    """Zeroes a box of `size` centred on a random pixel; it may hang over the edge."""

    size: Size
    keeps_range = is_edit = True

    def check(self) -> None:
        height_and_width(self.size)

    def admit(self, batch: Batch, flow: Flow) -> None:
        self.need_images(batch, flow)

    def change(self, images: jax.Array, rng: Rng) -> jax.Array:
        return jnp.where(random_box(rng, images.shape, *height_and_width(self.size)), 0, images)

    def edits(self, shape: tuple[int, ...], rng: Rng) -> Any:
        return Edit.FILL.rows(shape[0], *_random_pixel(rng, shape), *height_and_width(self.size))


class random_erasing(ImageStep):
    """Erases a box that lies within the image (Zhong et al. 2020). It usually follows `normalize`.

    Args:
        p: The odds that an image has one.
        scale: The range of its share of the image.
        ratio: The range of its height over its width.
        noise: Whether to fill it with standard normal noise, as DeiT does, in place of zeros.
    """

    p: float = 0.5
    _: KW_ONLY
    scale: tuple[float, float] = (0.02, 1 / 3)
    ratio: tuple[float, float] = (0.3, 1 / 0.3)
    noise: bool = False
    keeps_range = True

    def check(self) -> None:
        if not 0 <= self.p <= 1:
            raise ValueError(f"p must be odds on 0 to 1, not {self.p!r}.")
        check_scale_and_ratio(self.scale, self.ratio)

    def admit(self, batch: Batch, flow: Flow) -> None:
        if self.need_images(batch, flow).dtype.kind != "f" and self.noise:
            raise MisfitError(f"{self} draws noise for normalized pixels. Put it after normalize.")

    def change(self, images: jax.Array, rng: Rng) -> jax.Array:
        areas = np.linspace(*self.scale, _SIZES_A_SIDE)[:, None] * images.shape[1] * images.shape[2]
        ratios = np.geomspace(*self.ratio, _SIZES_A_SIDE)
        sizes = np.sqrt([areas * ratios, areas / ratios]).round().astype(np.int32).reshape(2, -1)
        if not (fitting := sizes[:, (images.shape[1:3] > sizes.T).all(axis=1)]).size:
            return images
        height, width = jnp.asarray(fitting)[:, rng.integers("size", fitting.shape[1])]
        row = rng.integers("top", images.shape[1] - height + 1) + height // 2
        column = rng.integers("left", images.shape[2] - width + 1) + width // 2
        height *= rng.uniform("erase") < self.p
        box = box_mask(images.shape, row, column, height[:, None], width[:, None])
        return jnp.where(box, rng.normal("noise", images.shape[1:]) if self.noise else 0, images)


def need_gray_or_rgb(step: Step, images: jax.Array) -> None:
    if images.shape[-1] not in (1, 3):
        raise MisfitError(
            f"{step.kind} takes 1 or 3 channels, not {images.shape[-1]}. Drop the others first."
        )


def random_box(rng: Rng, shape: tuple[int, ...], height: Any, width: Any) -> jax.Array:
    return box_mask(shape, *_random_pixel(rng, shape), height, width)


def _random_pixel(rng: Rng, shape: tuple[int, ...]) -> tuple[Any, Any]:
    return rng.integers("row", shape[1]), rng.integers("column", shape[2])
