"""Transforms that change pixel values: scaling, colour, and erasing."""

import abc
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from input_pipeline.native.binding import Edit
from input_pipeline.schema import BYTES, ImageField, Range, unknown_name
from input_pipeline.transforms.base import Batch, BatchStep, ImageStep, Step, check_probability, rescale
from input_pipeline.transforms.geometry import Size, check_scale_and_ratio, height_and_width
from input_pipeline.transforms.resample import round_to_bytes
from input_pipeline.transforms.rng import Rng
from input_pipeline.transforms.state import APPLY_IT_YOURSELF, ChainError, ChainState

_FLOAT_DTYPES = ("float32", "bfloat16", "float16")
_ERASING_GRID = 96  # An erased box is drawn from a grid of this many areas and this many ratios.
_LUMA = np.array([0.2989, 0.587, 0.114], np.float32)
# Each channel's share of gray for every byte, rounded as TensorFlow rounds it. Looking the
# products up keeps XLA from fusing them into the sum, which would change 26 colours.
_LUMA_TERMS = _LUMA[:, None] * (np.arange(256, dtype=np.float32) * np.float32(1 / 255))


class Scaling(ImageStep):
    """A step that computes `(pixel - centre) * scale` for the image and its paired images."""

    takes_bytes = True

    @property
    @abc.abstractmethod
    def output_dtype(self) -> np.dtype: ...

    @abc.abstractmethod
    def centre_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns two float32 arrays, each with one value, or one for each channel."""

    def scaled(self, pixel_range: Range) -> Range:
        """Returns the range of the result for pixels in `pixel_range`."""
        centre, scale = self.centre_and_scale()
        low, high = ((end - centre) * scale for end in pixel_range)
        return float(low.min()), float(high.max())

    def check_input(self, batch: Batch, state: ChainState) -> None:
        self.require_field(batch, "image")
        for name in ("image", *(state.paired_ranges.keys() & batch.keys())):
            channels = batch[name].shape[-1]
            if not set(map(len, self.centre_and_scale())) <= {1, channels}:
                raise ChainError(
                    f"{self.kind} needs one mean and std, or one for each of {channels} channels of {name!r}."
                )
        state.require_unscaled(self, "Normalize only once.")
        for name, kind in state.kinds.items():
            if kind is ImageField and name in batch and name not in ("image", *state.paired_ranges):
                state.refuse_in_loader(
                    f"{self.kind} scales paired images, but {name!r} is neither uint8 nor of the image's "
                    "dtype and channels, so its range is unknown. Convert it. If it holds depth or the like, "
                    "give it the role 'value_map', which moves with the image and is never scaled."
                )

    def run(self, batch: Batch, rng: Rng, state: ChainState) -> Batch:
        after = self.apply(batch, rng)
        for name, full_range in state.paired_ranges.items():
            if name not in batch:
                continue
            if full_range == BYTES and batch[name].dtype != np.uint8:  # A function may have scaled it.
                state.assumed.append((self, batch[name]))
            images = batch[name] if full_range == BYTES else rescale(batch[name], full_range, BYTES)
            after[name] = self.change(images, rng)
        return after

    def change(self, images: jax.Array, rng: Rng) -> jax.Array:
        centre, scale = self.centre_and_scale()
        return ((images.astype(jnp.float32) - centre) * scale).astype(self.output_dtype)

    def update_state(self, before: Batch, after: Batch, state: ChainState) -> None:
        super().update_state(before, after, state)
        state.pixel_range, state.full_range = self.scaled(BYTES), BYTES
        state.paired_ranges = dict.fromkeys(state.paired_ranges, BYTES)


class normalize(Scaling):
    """Scales pixels as `(image / 255 - mean) / std`. By default the result is from -1 to 1.

    If the source has a `pixel_range`, that range takes the place of 0 to 255. Nothing is clipped. Paired
    images are scaled in the same way, and label maps and value maps are not changed. A chain may normalize
    its images only once.

    Args:
        mean: One number from 0 to 1, or one for each channel.
        std: One number above 0 and at most 1, or one for each channel.
        dtype: The dtype of the result: float32, bfloat16 or float16.

    Example:
        ip.normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    """

    _: KW_ONLY
    mean: float | Sequence[float] = 0.5
    std: float | Sequence[float] = 0.5
    dtype: Any = "float32"

    def check(self) -> None:
        means, stds = np.asarray(self.mean, float), np.asarray(self.std, float)
        if not (np.all((means >= 0) & (means <= 1)) and np.all((stds > 0) & (stds <= 1))):
            raise ValueError(
                f"mean={self.mean} and std={self.std} must be from 0 to 1, std above 0. Divide yours by 255."
            )
        name = getattr(self.dtype, "__name__", str(self.dtype))
        if name not in _FLOAT_DTYPES:
            raise unknown_name("dtype", name, _FLOAT_DTYPES)
        object.__setattr__(self, "dtype", name)  # A name compares, prints and is saved as JSON.

    @property
    def output_dtype(self) -> np.dtype:
        return jnp.dtype(self.dtype)

    def centre_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        means, stds = np.array(self.mean, float, ndmin=1), np.array(self.std, float, ndmin=1)
        return (255 * means).astype(np.float32), (1 / (255 * stds)).astype(np.float32)


class as_tokens(Scaling):
    """Converts pixels to int32 from 0 to 255."""

    output_dtype = np.dtype(np.int32)

    def centre_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(1, np.float32), np.ones(1, np.float32)


class grayscale(ImageStep):
    """Converts RGB images to one gray channel. Gray images are not changed.

    On uint8 images, the result equals that of `tf.image.rgb_to_grayscale` exactly.
    """

    keeps_range = is_edit = True

    def check_input(self, batch: Batch, state: ChainState) -> None:
        require_gray_or_rgb(self, self.require_field(batch, "image"))

    def change(self, images: jax.Array, rng: Rng) -> jax.Array:
        return to_gray(images)

    def edits(self, shape: tuple[int, ...], rng: Rng) -> Any:
        return Edit.GRAY.rows(shape[0])


class colorize(BatchStep):
    """Paints each gray image in one of seven equally likely colours, and adds the field `"color"`.

    The images must have one channel, and the result has three. `"color"` is from 0 to 6. In `color + 1`, bit
    0 turns red on, bit 1 green and bit 2 blue. The step takes 0 to be black, so put it before `normalize`, or
    after `normalize(mean=0, std=1)`.
    """

    keeps_range = True

    def check_input(self, batch: Batch, state: ChainState) -> None:
        channels = self.require_images(batch, state).shape[-1]
        if channels != 1:
            raise ChainError(f"colorize needs one channel, not {channels}. Put grayscale() first.")
        if state.pixel_range and state.pixel_range[0] < 0:
            state.refuse_in_loader(
                f"colorize takes 0 for black, but {state.scaled_by} has put black at "
                f"{state.pixel_range[0]:.3g}. Put it before normalize, or after normalize(mean=0, std=1). "
                f"To fill the unlit channels with gray, {APPLY_IT_YOURSELF}."
            )

    def apply(self, batch: Batch, rng: Rng) -> Batch:
        images = batch["image"]
        color = rng.integers("color", 7)
        lit = ((color[:, None] + 1) >> jnp.arange(3)) & 1
        return {**batch, "image": images * lit[:, None, None].astype(images.dtype), "color": color}


class color_jitter(ImageStep):
    """Randomly changes the brightness, contrast, saturation and hue of each image, always in that order.

    Put it before `normalize`. Contrast, saturation and hue need gray or RGB images. uint8 images stay uint8.
    Other images become float32, and are clipped to the source's `pixel_range`.

    Args:
        brightness: The pixels are multiplied by a factor that is drawn uniformly from `1 - brightness` to
            `1 + brightness`. It must be from 0 to 1.
        contrast: The same, for each pixel's distance from the image's mean gray.
        saturation: The same, for each pixel's distance from its own gray.
        hue: The colours are rotated about the gray axis by up to this fraction of a full turn, in either
            direction. It must be from 0 to 0.5.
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
            raise ValueError(
                "brightness, contrast and saturation must be from 0 to 1, and hue from 0 to 0.5."
            )

    def check_input(self, batch: Batch, state: ChainState) -> None:
        images = self.require_images(batch, state)
        if self.brightness or self.contrast or self.saturation or self.hue:
            state.require_unscaled(self, "Put it before normalize.")
        if self.contrast or self.saturation:
            require_gray_or_rgb(self, images)
        if self.hue and images.shape[-1] not in (1, 3):
            state.refuse_in_loader(
                f"{self.kind} cannot turn the hue of {images.shape[-1]} channels. Give it RGB, or leave "
                "hue out."
            )

    def change(self, images: jax.Array, rng: Rng) -> jax.Array:
        brightness, contrast, saturation, hue = (x[:, None, None, None] for x in self._amounts(rng))
        new = images.astype(jnp.float32)
        if self.brightness:
            new = (new + brightness * new).clip(0, 255)
        if self.contrast:
            new = (new + contrast * (new - to_gray(new).mean(axis=(1, 2), keepdims=True))).clip(0, 255)
        if self.saturation:
            new = (new + saturation * (new - to_gray(new))).clip(0, 255)
        if self.hue and new.shape[-1] == 3:
            gray = new.mean(axis=-1, keepdims=True)
            across = (jnp.roll(new, 1, axis=-1) - jnp.roll(new, -1, axis=-1)) / 3**0.5
            new = (gray + jnp.cos(hue) * (new - gray) + jnp.sin(hue) * across).clip(0, 255)
        return round_to_bytes(new) if images.dtype == np.uint8 else new

    def edits(self, shape: tuple[int, ...], rng: Rng) -> Any:
        return Edit.JITTER.rows(shape[0], *self._amounts(rng))

    def _amounts(self, rng: Rng) -> list[Any]:
        """Draws each image's three changes, where 0 is no change, and its turn of hue in radians."""
        limits = {"brightness": self.brightness, "contrast": self.contrast, "saturation": self.saturation}
        limits["hue"] = 2 * np.pi * self.hue
        return [
            limit * (2 * rng.uniform(purpose) - 1) if limit else np.zeros(1, np.float32)
            for purpose, limit in limits.items()
        ]


class cutout(ImageStep):
    """Sets a box to zero in each image.

    The box is centred on a random pixel, so part of it may lie outside the image. Only `"image"` is changed.

    Args:
        size: The size of the box: the side of a square, or `(height, width)`.
    """

    size: Size
    keeps_range = is_edit = True

    def check(self) -> None:
        height_and_width(self.size)

    def check_input(self, batch: Batch, state: ChainState) -> None:
        self.require_images(batch, state)

    def change(self, images: jax.Array, rng: Rng) -> jax.Array:
        return jnp.where(random_box(rng, images.shape, *height_and_width(self.size)), 0, images)

    def edits(self, shape: tuple[int, ...], rng: Rng) -> Any:
        return Edit.FILL.rows(shape[0], *_random_pixel(rng, shape), *height_and_width(self.size))


class random_erasing(ImageStep):
    """Erases a box of random size that lies inside the image (Zhong et al. 2020).

    It usually follows `normalize`. Only `"image"` is changed.

    Args:
        p: The probability that an image has a box erased.
        scale: The range of the box's area, as a fraction of the image's.
        ratio: The range of the box's height divided by its width.
        noise: Whether to fill the box with standard normal noise, as DeiT does, instead of zeros. This needs
            float images.
    """

    p: float = 0.5
    _: KW_ONLY
    scale: tuple[float, float] = (0.02, 1 / 3)
    ratio: tuple[float, float] = (0.3, 1 / 0.3)
    noise: bool = False
    keeps_range = True

    def check(self) -> None:
        check_probability("p", self.p)
        check_scale_and_ratio(self.scale, self.ratio)

    def check_input(self, batch: Batch, state: ChainState) -> None:
        if self.require_images(batch, state).dtype.kind in "iub" and self.noise:
            raise ChainError(f"{self} draws noise for normalized pixels. Put it after normalize.")

    def change(self, images: jax.Array, rng: Rng) -> jax.Array:
        areas = np.linspace(*self.scale, _ERASING_GRID)[:, None] * images.shape[1] * images.shape[2]
        ratios = np.geomspace(*self.ratio, _ERASING_GRID)
        sizes = np.sqrt([areas * ratios, areas / ratios]).round().astype(np.int32).reshape(2, -1)
        fitting = sizes[:, (images.shape[1:3] > sizes.T).all(axis=1)]
        if not fitting.size:
            return images
        height, width = jnp.asarray(fitting)[:, rng.integers("size", fitting.shape[1])]
        row = rng.integers("top", images.shape[1] - height + 1) + height // 2
        column = rng.integers("left", images.shape[2] - width + 1) + width // 2
        height *= rng.uniform("erase") < self.p
        box = box_mask(images.shape, row, column, height[:, None], width[:, None])
        fill = rng.normal("noise", images.shape[1:]).astype(images.dtype) if self.noise else 0
        return jnp.where(box, fill, images)


def to_gray(images: Any) -> Any:
    """Converts gray or RGB images to one channel. It takes NumPy or JAX arrays, and returns the same kind."""
    if images.shape[-1] == 1:
        return images
    if images.shape[-1] != 3:
        raise ValueError(f"Gray is made from 1 or 3 channels, not {images.shape[-1]}. Drop the others.")
    if images.dtype != np.uint8:
        return (images.astype(np.float32) * _LUMA).sum(axis=-1, keepdims=True)
    terms = _LUMA_TERMS if isinstance(images, np.ndarray) else jnp.asarray(_LUMA_TERMS)
    red, green, blue = (terms[channel][images[..., channel]] for channel in range(3))
    return ((red + green + blue) * np.float32(255.5)).astype(np.uint8)[..., None]


def box_mask(shape: tuple[int, ...], row: jax.Array, column: jax.Array, height: Any, width: Any) -> jax.Array:
    """Returns a mask of shape (B, H, W, 1) with one box for each image, centred on `row` and `column`."""

    def covered(side: int, centre: jax.Array, length: Any) -> jax.Array:
        offsets = jnp.arange(side) - centre[:, None] + length // 2
        return (offsets >= 0) & (offsets < length)

    rows, columns = covered(shape[1], row, height), covered(shape[2], column, width)
    return rows[:, :, None, None] & columns[:, None, :, None]


def require_gray_or_rgb(step: Step, images: jax.Array) -> None:
    if images.shape[-1] not in (1, 3):
        raise ChainError(f"{step.kind} takes 1 or 3 channels, not {images.shape[-1]}. Drop the others first.")


def random_box(rng: Rng, shape: tuple[int, ...], height: Any, width: Any) -> jax.Array:
    """Returns the mask of a box that is centred on a random pixel of each image."""
    return box_mask(shape, *_random_pixel(rng, shape), height, width)


def _random_pixel(rng: Rng, shape: tuple[int, ...]) -> tuple[Any, Any]:
    return rng.integers("row", shape[1]), rng.integers("column", shape[2])
