"""Transforms that move pixels. They take arrays, and photos of mixed sizes.

On arrays, those that interpolate give float32, on the range that they came on.
"""

import functools
from dataclasses import KW_ONLY

import numpy as np

from input_pipeline.base.errors import whole_number
from input_pipeline.transforms.base import Batch, GeometricStep
from input_pipeline.transforms.flow import Flow, MisfitError
from input_pipeline.transforms.rng import Rng
from input_pipeline.transforms.warp import PerImage, Resampling, Warp

Size = int | tuple[int, int]  # a square's side, or (height, width)

_BOX_ATTEMPTS = 10
_TABLE_SIZE = 1024


class random_crop(GeometricStep):
    """Pads every side with `pad` zeros, then cuts out `size` at any offset with even odds."""

    size: Size
    _: KW_ONLY
    pad: int = 0

    def check(self) -> None:
        height_and_width(self.size)
        whole_number("pad", self.pad)

    def move(self, warp: Warp, rng: Rng) -> Warp:
        size, pad = height_and_width(self.size), int(self.pad)
        rows, columns = _spare(self.kind, warp.height + 2 * pad, warp.width + 2 * pad, size)
        return warp.cropped(rng.integers("top", rows + 1), rng.integers("left", columns + 1), size, pad)


class center_crop(GeometricStep):
    """Cuts `size` out of the middle, rounding the offset down."""

    size: Size

    def check(self) -> None:
        height_and_width(self.size)

    def move(self, warp: Warp, rng: Rng) -> Warp:
        size = height_and_width(self.size)
        rows, columns = _spare(self.kind, warp.height, warp.width, size)
        return warp.cropped(rows // 2, columns // 2, size)


class random_flip(GeometricStep):
    """Mirrors half of the images, left to right."""

    def move(self, warp: Warp, rng: Rng) -> Warp:
        return warp.flipped(across=rng.integers("flip", 2) == 1)


class _Resizing(GeometricStep):
    def admit(self, batch: Batch, flow: Flow) -> None:
        self.need_images(batch, flow)


class resize(_Resizing):
    """Resizes bilinearly.

    Args:
        size: The new size. One number makes a square, whatever the image's shape.
        short_side: In place of `size`: the new length of the shorter side, keeping the aspect.
        antialias: Whether to average when shrinking, as Pillow does. `tf.image.resize` does not.
    """

    size: Size | None = None
    _: KW_ONLY
    short_side: int | None = None
    antialias: bool = False

    def check(self) -> None:
        if (self.size is None) == (self.short_side is None):
            raise ValueError("resize takes either a size, or short_side=... to keep the aspect.")
        self._new_size(1, 1)

    def _new_size(self, height: PerImage, width: PerImage) -> tuple[PerImage, PerImage]:
        if self.size is not None:
            return height_and_width(self.size)
        short, shorter = whole_number("short_side", self.short_side, least=1), np.minimum(height, width)
        return height * short // shorter, width * short // shorter

    def move(self, warp: Warp, rng: Rng) -> Warp:
        return warp.resized(self._new_size(warp.height, warp.width), _bilinear(self.antialias))


class exact_resize(resize):
    """`tf.image.resize` on photos too, at the cost of their shortcuts."""

    def move(self, warp: Warp, rng: Rng) -> Warp:
        return warp.resized(self._new_size(warp.height, warp.width), Resampling.EXACT)


class resize_to_fill(_Resizing):
    """Resizes the largest box in the middle that has `size`'s aspect, with antialiasing."""

    size: Size

    def check(self) -> None:
        height_and_width(self.size)

    def move(self, warp: Warp, rng: Rng) -> Warp:
        size = height_and_width(self.size)
        height = np.clip(warp.width * size[0] // size[1], 1, warp.height)
        width = np.clip(warp.height * size[1] // size[0], 1, warp.width)
        box = (warp.height - height) // 2, (warp.width - width) // 2, height, width
        return warp.resized(size, Resampling.ANTIALIASED, box)


class random_resized_crop(_Resizing):
    """Resizes a random box to `size`, as `resize` would.

    The box covers a share of the image within `scale`, and its width over its height is within
    `ratio`. If ten tries do not fit, it is the largest box that `ratio` allows.
    """

    size: Size
    _: KW_ONLY
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    antialias: bool = False

    def check(self) -> None:
        height_and_width(self.size)
        scale, ratio = self.scale, self.ratio
        if not (0 < scale[0] <= scale[1] <= 1 and 0 < ratio[0] <= ratio[1]):
            raise ValueError(
                f"scale={scale} and ratio={ratio} must be positive (low, high), scale at most 1."
            )

    @functools.cached_property
    def _tables(self) -> tuple[np.ndarray, np.ndarray]:
        """Roots and powers differ in their last bit between devices. Products of table entries do not."""
        zooms = np.sqrt(np.linspace(*self.scale, _TABLE_SIZE)).astype(np.float32)
        stretches = np.sqrt(np.geomspace(*self.ratio, _TABLE_SIZE))
        return zooms, np.stack([1 / stretches, stretches]).astype(np.float32)

    def move(self, warp: Warp, rng: Rng) -> Warp:
        xp, ratio, (zooms, factors) = rng.xp, self.ratio, self._tables
        limits = np.reshape([warp.height, warp.width], (2, -1, 1))
        zoom, stretch = (rng.integers(each, _TABLE_SIZE, (_BOX_ATTEMPTS,)) for each in ("area", "aspect"))
        side = xp.asarray(zooms)[zoom] * np.sqrt(limits.prod(axis=0)).astype(np.float32)
        boxes = (xp.asarray(factors)[:, stretch] * side).round().astype(np.int32)  # (2, images, attempts)
        fits = ((boxes >= 1) & (boxes <= limits)).all(axis=0)
        first = xp.take_along_axis(boxes, fits.argmax(axis=1)[None, :, None], axis=2)[..., 0]
        largest = np.clip(np.round([limits[1] / ratio[0], limits[0] * ratio[1]]), 1, limits)[..., 0]
        height, width = xp.where(fits.any(axis=1), first, largest.astype(np.int32))
        top = rng.integers("top", warp.height - height + 1)
        box = top, rng.integers("left", warp.width - width + 1), height, width
        return warp.resized(height_and_width(self.size), _bilinear(self.antialias), box)


def _bilinear(antialias: bool) -> Resampling:
    return Resampling.ANTIALIASED if antialias else Resampling.BILINEAR


def height_and_width(size: Size) -> tuple[int, int]:
    height, width = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    return whole_number("size", height, least=1), whole_number("size", width, least=1)


class TooSmallError(MisfitError):
    """`row` is the first image that a crop does not fit."""

    row = 0


def _spare(name: str, height: PerImage, width: PerImage, size: tuple[int, int]) -> tuple[PerImage, PerImage]:
    rows, columns = height - size[0], width - size[1]
    if len(small := np.flatnonzero(np.minimum(rows, columns) < 0)):
        found = " x ".join(str(np.ravel(side)[small[0]]) for side in np.broadcast_arrays(height, width))
        error = TooSmallError(
            f"{name} cannot cut {size[0]} x {size[1]} out of {found}. Crop less, or resize first."
        )
        error.row = int(small[0])
        raise error
    return rows, columns
