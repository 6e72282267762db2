"""Transforms that move pixels. They take arrays, and photos of mixed sizes.

On arrays, those that interpolate give float32, on the range that they came on.
"""

import functools
from dataclasses import KW_ONLY

import numpy as np

from input_pipeline.schema import unknown_name, whole_number
from input_pipeline.transforms.base import Batch, GeometricStep
from input_pipeline.transforms.flow import Flow, MisfitError
from input_pipeline.transforms.rng import Rng
from input_pipeline.transforms.warp import PerImage, Resampling, Warp

Size = int | tuple[int, int]  # a square's side, or (height, width)

_BOX_ATTEMPTS = 10
_TABLE_SIZE = 1024
_MOST_SCALE = 16
_METHODS = {name: Resampling[name.upper()] for name in ("bilinear", "bicubic", "area", "nearest")}


class random_crop(GeometricStep):
    """Pads every side with `pad` zeros, then cuts out `size` at any offset with even odds.

    With `pad_if_needed`, an image that is still too small lies anywhere within the crop, among zeros.
    """

    size: Size
    _: KW_ONLY
    pad: int = 0
    pad_if_needed: bool = False

    def check(self) -> None:
        height_and_width(self.size)
        whole_number("pad", self.pad)

    def move(self, warp: Warp, rng: Rng) -> Warp:
        def offset(purpose: str, spare: PerImage) -> PerImage:
            return rng.integers(purpose, abs(spare) + 1) + spare * (spare < 0)

        size, pad = height_and_width(self.size), int(self.pad)
        rows, columns = _spare(self, warp, size, pad)
        return warp.cropped(offset("top", rows), offset("left", columns), size, pad)


class center_crop(GeometricStep):
    """Cuts `size` out of the middle, rounding the offset down. `pad_if_needed` pads a small image."""

    size: Size
    _: KW_ONLY
    pad_if_needed: bool = False

    def check(self) -> None:
        height_and_width(self.size)

    def move(self, warp: Warp, rng: Rng) -> Warp:
        size = height_and_width(self.size)
        rows, columns = _spare(self, warp, size)
        return warp.cropped(rows // 2, columns // 2, size)


class random_flip(GeometricStep):
    """Mirrors half of the images, left to right."""

    def move(self, warp: Warp, rng: Rng) -> Warp:
        return warp.flipped(across=rng.integers("flip", 2) == 1)


class alternating_flip(GeometricStep):
    """Mirrors half of the images in one epoch, and the other half in the next (Jordan 2024).

    Two epochs in a row then show both sides of every image, where `random_flip` shows those of half.
    """

    def move(self, warp: Warp, rng: Rng) -> Warp:
        return warp.flipped(across=rng.alternating("flip"))


class random_vertical_flip(GeometricStep):
    """Mirrors half of the images, top to bottom."""

    def move(self, warp: Warp, rng: Rng) -> Warp:
        return warp.flipped(down=rng.integers("flip", 2) == 1)


class _Resizing(GeometricStep):
    def admit(self, batch: Batch, flow: Flow) -> None:
        self.need_images(batch, flow)


class resize(_Resizing):
    """Resizes each image.

    Args:
        size: The new size. One number makes a square, whatever the image's shape.
        short_side: In place of `size`: the new length of the shorter side, keeping the aspect.
        antialias: Whether "bilinear" averages when shrinking, as Pillow does. `tf.image.resize` does not.
        method: "bilinear"; "bicubic", which is Pillow's, and always averages; "area", as TensorFlow
            has it; or "nearest".
    """

    size: Size | None = None
    _: KW_ONLY
    short_side: int | None = None
    antialias: bool = False
    method: str = "bilinear"

    def check(self) -> None:
        _resampling(self)
        if (self.size is None) == (self.short_side is None):
            raise ValueError("resize takes either a size, or short_side=... to keep the aspect.")
        self._new_size(1, 1)

    def _new_size(self, height: PerImage, width: PerImage) -> tuple[PerImage, PerImage]:
        if self.size is not None:
            return height_and_width(self.size)
        short, shorter = whole_number("short_side", self.short_side, least=1), np.minimum(height, width)
        return height * short // shorter, width * short // shorter

    def move(self, warp: Warp, rng: Rng) -> Warp:
        warp.need_one_size()
        return warp.resized(self._new_size(warp.height, warp.width), _resampling(self))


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
    method: str = "bilinear"

    def check(self) -> None:
        _resampling(self)
        height_and_width(self.size)
        check_scale_and_ratio(self.scale, self.ratio)

    @functools.cached_property
    def _tables(self) -> tuple[np.ndarray, np.ndarray]:
        """Roots and powers differ in their last bit between devices. Products of table entries do not."""
        zooms = np.sqrt(np.linspace(*self.scale, _TABLE_SIZE)).astype(np.float32)
        stretches = np.sqrt(np.geomspace(*self.ratio, _TABLE_SIZE))
        return zooms, np.stack([1 / stretches, stretches]).astype(np.float32)

    def move(self, warp: Warp, rng: Rng) -> Warp:
        warp.need_one_size()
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
        return warp.resized(height_and_width(self.size), _resampling(self), box)


class random_scale(_Resizing):
    """Resizes each image by a factor from `low` to `high`, keeping its aspect. A crop must follow.

    With `short_side`, a factor of 1 gives the shorter side that length. The rest is as for `resize`.
    """

    low: float
    high: float
    _: KW_ONLY
    short_side: int | None = None
    antialias: bool = False
    method: str = "bilinear"

    def check(self) -> None:
        _resampling(self)
        if not 0 < self.low <= self.high <= _MOST_SCALE:
            raise ValueError(
                f"random_scale needs 0 < low <= high <= {_MOST_SCALE}; not {self.low}, {self.high}."
            )
        if self.short_side is not None:
            whole_number("short_side", self.short_side, least=1)

    def move(self, warp: Warp, rng: Rng) -> Warp:
        def scaled(side: PerImage, factor: PerImage) -> PerImage:
            return (np.float32(side * unit) * factor).round().clip(1).astype(np.int32)

        warp.need_one_size()
        unit = self.short_side / np.minimum(warp.height, warp.width) if self.short_side else 1
        factors = np.linspace(self.low, self.high, _TABLE_SIZE, dtype=np.float32)
        drawn = rng.xp.asarray(factors)[rng.integers("factor", _TABLE_SIZE)]
        size, least = ((scaled(warp.height, x), scaled(warp.width, x)) for x in (drawn, factors[0]))
        return warp.resized(size, _resampling(self))._replace(least=least)


def _resampling(step: resize | random_resized_crop | random_scale) -> Resampling:
    if step.method not in _METHODS:
        raise unknown_name("method", step.method, _METHODS)
    return Resampling.ANTIALIASED if step.antialias and step.method == "bilinear" else _METHODS[step.method]


def check_scale_and_ratio(scale: tuple[float, float], ratio: tuple[float, float]) -> None:
    if not (0 < scale[0] <= scale[1] <= 1 and 0 < ratio[0] <= ratio[1]):
        raise ValueError(f"scale={scale} and ratio={ratio} must be positive (low, high), scale at most 1.")


def height_and_width(size: Size) -> tuple[int, int]:
    height, width = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    return whole_number("size", height, least=1), whole_number("size", width, least=1)


class TooSmallError(MisfitError):
    """`row` is the first image that a crop does not fit."""

    row = 0


def _spare(
    crop: random_crop | center_crop, warp: Warp, size: tuple[int, int], pad: int = 0
) -> tuple[PerImage, PerImage]:
    """The rows and columns that it leaves out."""
    height, width = (side + 2 * pad for side in warp.least or (warp.height, warp.width))
    if not crop.pad_if_needed and len(small := np.flatnonzero((height < size[0]) | (width < size[1]))):
        found = " x ".join(str(np.ravel(side)[small[0]]) for side in np.broadcast_arrays(height, width))
        error = TooSmallError(
            f"{crop.kind} cannot cut {size[0]} x {size[1]} out of {found}. Crop less, resize first, or pass "
            "pad_if_needed=True."
        )
        error.row = int(small[0])
        raise error
    return warp.height + 2 * pad - size[0], warp.width + 2 * pad - size[1]
