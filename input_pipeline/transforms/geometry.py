"""Geometric transforms move pixels: they crop, flip, resize and rotate.

**What moves with the image.** A geometric step moves `"image"`, its boxes and keypoints, and every field with
the role `"image"`, `"label_map"` or `"value_map"`. Label maps are sampled at the nearest pixel, so labels are
never blended. Padding is 0 in images and 255 in label maps. If a field has no role but looks spatial, as a
mask or a `bbox` does, a loader rejects the step, because the field would no longer match its image.

**Encoded images** may differ in size. The geometric steps at the start of the chain run while the images are
decoded, and must bring all of them to one size.

**Steps are combined.** Consecutive crops and flips, with one resize or rotation, are applied in a single pass
over the pixels. A second resize or rotation starts a new pass, so a chain gives the same result as its steps
would give one at a time. The host and the devices select exactly the same pixels.

**Resize methods.** The steps that resize take a `method`:

- `"bilinear"` is the default. When it shrinks an image, it antialiases with Pillow's filter. With
  `antialias=False`, it uses only the four nearest pixels, as `tf.image.resize` does by default. That is a
  little faster, but can erase thin lines.
- `"bicubic"` is Pillow's filter, and always antialiases.
- `"area"` weights each input pixel by its overlap with the output pixel, as TensorFlow does.
- `"nearest"` takes the input pixel under the centre of each output pixel. If the centre lies exactly between
  two pixels, it takes the later one, whereas Pillow may take either.

**JPEGs may be decoded at a reduced size.** This happens when the first step of a chain, not counting flips,
is a bilinear resize that shrinks both sides by a factor of at least 4, or of at least 2 with
`antialias=False`. `random_resized_crop` and the other steps that resize count too. The JPEG is then decoded
at 1/2, 1/4 or 1/8 of its size, and resized from there. This averages pixels even with `antialias=False`, and
can move the edges of the crop by up to half an output pixel. It does not apply to JPEGs that Pillow decodes,
or that have unusual sampling factors.

**Limits.** On the host, an image may have at most 2^28 pixels between two resizes or rotations. Under `jit`,
a rotation takes images of at most 12,000 pixels on a side.
"""

import contextlib
import contextvars
import functools
import math
import numbers
from collections.abc import Iterator
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from input_pipeline.native.binding import Filter
from input_pipeline.schema import unknown_name, whole_number
from input_pipeline.transforms.base import GeometricStep
from input_pipeline.transforms.rng import Rng
from input_pipeline.transforms.state import ChainError
from input_pipeline.transforms.warp import COSINE_UNIT, Box, Geometry, PerImage

Size = int | tuple[int, int]  # A square's side, or (height, width).

_BOX_ATTEMPTS = 10
# Roots, powers and cosines differ in their last bit between devices, so a step draws from a table of them.
_TABLE_SIZE = 1024
_MAX_SCALE = 16
_FILTERS = {name: Filter[name.upper()] for name in ("bilinear", "bicubic", "area", "nearest")}
_EXACT_FILTERS = {"bilinear": Filter.EXACT, "bicubic": Filter.EXACT_BICUBIC}
# These are `aspect_ratio_range`, the start of `area_range`, and `min_object_covered` in TensorFlow's crop.
_DISTORTED_RATIOS, _MIN_AREA_DRAWN, _MIN_AREA_KEPT = (3 / 4, 4 / 3), 0.08, 0.1
_default_antialias = contextvars.ContextVar[bool | None]("default_antialias", default=None)


class TooSmallError(ChainError):
    """A crop does not fit an image. `row` is the first such image in the batch."""

    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row


class random_crop(GeometricStep):
    """Crops each image at a uniformly random position.

    Args:
        size: The size of the crop: the side of a square, or `(height, width)`.
        pad: The number of pixels of padding to add on every side before cropping.
        pad_if_needed: Whether to accept an image that is smaller than the crop, even after `pad`. It is then
            placed at a random position, and padded with zeros. Otherwise such an image raises `ValueError`.
    """

    size: Size
    _: KW_ONLY
    pad: int = 0
    pad_if_needed: bool = False

    def check(self) -> None:
        height_and_width(self.size)
        whole_number("pad", self.pad)

    def move(self, geometry: Geometry, rng: Rng) -> Geometry:
        def draw_offset(purpose: str, spare: PerImage) -> PerImage:
            return rng.integers(purpose, abs(spare) + 1) + spare * (spare < 0)

        size, pad = height_and_width(self.size), int(self.pad)
        rows, columns = _spare_pixels(self, geometry, size, pad)
        top, left = draw_offset("top", rows), draw_offset("left", columns)
        return geometry.cropped(top, left, size, pad, may_overhang=self.pad_if_needed)


class center_crop(GeometricStep):
    """Crops the centre of each image. If the margins cannot be equal, the offset is rounded down.

    Args:
        size: The size of the crop: the side of a square, or `(height, width)`.
        pad_if_needed: Whether to pad an image that is smaller than the crop with zeros. Otherwise such an
            image raises `ValueError`.
    """

    size: Size
    _: KW_ONLY
    pad_if_needed: bool = False

    def check(self) -> None:
        height_and_width(self.size)

    def move(self, geometry: Geometry, rng: Rng) -> Geometry:
        size = height_and_width(self.size)
        rows, columns = _spare_pixels(self, geometry, size)
        return geometry.cropped(rows // 2, columns // 2, size, may_overhang=self.pad_if_needed)


class random_flip(GeometricStep):
    """Flips each image left to right with probability 0.5."""

    mirrors = True

    def move(self, geometry: Geometry, rng: Rng) -> Geometry:
        return geometry.flipped(across=rng.integers("flip", 2) == 1)


class alternating_flip(GeometricStep):
    """Flips half of the images left to right in one epoch, and the other half in the next (Jordan 2024).

    Any two consecutive epochs then show every image both ways. With `random_flip`, they show only half of the
    images both ways.
    """

    mirrors = True

    def move(self, geometry: Geometry, rng: Rng) -> Geometry:
        return geometry.flipped(across=rng.alternating("flip"))


class random_vertical_flip(GeometricStep):
    """Flips each image top to bottom with probability 0.5."""

    mirrors = True

    def move(self, geometry: Geometry, rng: Rng) -> Geometry:
        return geometry.flipped(down=rng.integers("flip", 2) == 1)


@contextlib.contextmanager
def default_antialias(antialias: bool) -> Iterator[None]:
    """A context manager that sets the default `antialias` of the steps and recipes made inside it.

    A train loop uses it so that a run keeps the resize filter that it was trained with.

    Args:
        antialias: The value for every step or recipe that is not given its own.
    """
    token = _default_antialias.set(antialias)
    try:
        yield
    finally:
        _default_antialias.reset(token)


class _Resampling(GeometricStep):
    """A step that resizes or rotates. If its `antialias` is None, `default_antialias` supplies it."""

    resamples = True

    def __post_init__(self) -> None:
        if getattr(self, "antialias", False) is None:
            object.__setattr__(self, "antialias", _default_antialias.get())
        super().__post_init__()


class resize(_Resampling):
    """Resizes each image. Give either `size` or `short_side`.

    Args:
        size: The new size: the side of a square, or `(height, width)`. The aspect ratio is not kept.
        short_side: The new length of the shorter side. The aspect ratio is kept.
        antialias: Whether bilinear resizing averages over all the input pixels when it shrinks, as Pillow
            does. By default it does. The other methods ignore this argument.
        method: `"bilinear"`, `"bicubic"`, `"area"` or `"nearest"`.
    """

    size: Size | None = None
    _: KW_ONLY
    short_side: int | None = None
    antialias: bool | None = None
    method: str = "bilinear"

    def check(self) -> None:
        _filter_of(self)
        if (self.size is None) == (self.short_side is None):
            raise ValueError("resize takes either a size, or short_side=... to keep the aspect.")
        self._new_size(1, 1)

    def _new_size(self, height: PerImage, width: PerImage) -> tuple[PerImage, PerImage]:
        if self.size is not None:
            return height_and_width(self.size)
        short_side, shorter = whole_number("short_side", self.short_side, least=1), np.minimum(height, width)
        return height * short_side // shorter, width * short_side // shorter

    def move(self, geometry: Geometry, rng: Rng) -> Geometry:
        geometry.require_fixed_size()
        return geometry.resized(self._new_size(geometry.height, geometry.width), _filter_of(self))


class exact_resize(resize):
    """Gives the unrounded float32 of `tf.image.resize`, for `compat`. A JPEG is decoded at its full size.

    `method` is "bilinear" or "bicubic". Neither antialiases, and "bicubic" may overshoot the pixels' range.
    """

    _: KW_ONLY
    antialias: bool = False

    def check(self) -> None:
        if self.method not in _EXACT_FILTERS:
            raise unknown_name("method", self.method, _EXACT_FILTERS)
        super().check()

    def box(self, height: PerImage, width: PerImage, rng: Rng) -> Box:
        """Returns the part of each image that is resized, which is all of it unless a subclass crops."""
        return 0, 0, height, width

    def move(self, geometry: Geometry, rng: Rng) -> Geometry:
        geometry.require_fixed_size()
        old = geometry.height, geometry.width
        return geometry.resized(self._new_size(*old), _EXACT_FILTERS[self.method], self.box(*old, rng))


class exact_center_crop(exact_resize):
    """Resizes a central square as `exact_resize` does. This is the evaluation crop of TensorFlow's ResNets.

    The square's side is `size / (size + padding)` of the image's shorter side, and its offset rounds up.
    """

    size: int
    _: KW_ONLY
    padding: int = 32

    def check(self) -> None:
        whole_number("size", self.size, least=1)
        whole_number("padding", self.padding)
        super().check()

    def box(self, height: PerImage, width: PerImage, rng: Rng) -> Box:
        share = np.float32(self.size / (self.size + self.padding))  # The precision decides how it truncates.
        side = (share * np.minimum(height, width).astype(np.float32)).astype(np.int32)
        return (height - side + 1) // 2, (width - side + 1) // 2, side, side


class exact_distorted_crop(exact_center_crop):
    """Resizes a random box that has the distribution of `tf.image.sample_distorted_bounding_box`.

    An attempt draws an aspect ratio uniformly from 3/4 to 4/3, and then a height uniformly among those that
    fit and cover at least 8% of the image. The first of ten attempts that covers 10% is taken. If there is
    none, or the box is the whole image, the result is that of `exact_center_crop`.
    """

    def box(self, height: PerImage, width: PerImage, rng: Rng) -> Box:
        xp = rng.xp
        heights, widths, is_usable = self._attempts(
            np.reshape(height, (-1, 1)), np.reshape(width, (-1, 1)), rng
        )
        first = is_usable.argmax(axis=1)[:, None]
        rows, columns = (xp.take_along_axis(each, first, axis=1)[:, 0] for each in (heights, widths))
        # As in TensorFlow, a box that is smaller than the image never touches its bottom or right edge.
        top = rng.integers("top", xp.maximum(height - rows, 1))
        left = rng.integers("left", xp.maximum(width - columns, 1))
        is_drawn = is_usable.any(axis=1) & ((rows < height) | (columns < width))
        boxes = zip((top, left, rows, columns), super().box(height, width, rng), strict=True)
        top, left, rows, columns = (xp.where(is_drawn, drawn, central) for drawn, central in boxes)
        return top, left, rows, columns

    @staticmethod
    def _attempts(height: np.ndarray, width: np.ndarray, rng: Rng) -> tuple[PerImage, PerImage, PerImage]:
        """Draws heights and widths of shape (images, attempts), and says which of them can be used."""
        xp, area = rng.xp, height * width
        ratios = np.linspace(*_DISTORTED_RATIOS, _TABLE_SIZE)
        table = xp.asarray(np.array([ratios, 1 / ratios, ratios**-0.5], np.float32))
        ratio, inverse, inverse_root = table[:, rng.integers("aspect", _TABLE_SIZE, (_BOX_ATTEMPTS,))]

        def times(lengths: PerImage, factor: PerImage) -> PerImage:
            return (lengths.astype(np.float32) * factor).round().astype(np.int32)

        tallest = xp.minimum(times(np.sqrt(area), inverse_root), height)
        tallest = xp.minimum(tallest, ((width + 0.5).astype(np.float32) * inverse).astype(np.int32))
        shortest = xp.minimum(times(np.sqrt(_MIN_AREA_DRAWN * area), inverse_root), tallest)
        rows = shortest + rng.integers("height", tallest - shortest + 1, (_BOX_ATTEMPTS,))
        least_drawn, least_kept = (
            np.ceil(share * area).astype(np.int32) for share in (_MIN_AREA_DRAWN, _MIN_AREA_KEPT)
        )
        rows += rows * times(rows, ratio) < least_drawn  # Rounding has made the box too small.
        columns = times(rows, ratio)
        return rows, columns, (rows <= height) & (columns <= width) & (rows * columns >= least_kept)


class resize_to_fill(_Resampling):
    """Resizes the largest box in the middle that has the aspect ratio of `size`, with antialiasing."""

    size: Size

    def check(self) -> None:
        height_and_width(self.size)

    def move(self, geometry: Geometry, rng: Rng) -> Geometry:
        geometry.require_fixed_size()
        size = height_and_width(self.size)
        height = np.clip(geometry.width * size[0] // size[1], 1, geometry.height)
        width = np.clip(geometry.height * size[1] // size[0], 1, geometry.width)
        box = (geometry.height - height) // 2, (geometry.width - width) // 2, height, width
        return geometry.resized(size, Filter.ANTIALIASED, box)


class resize_with_pad(_Resampling):
    """Resizes each image to fit inside `size`, keeping its aspect ratio, and pads the rest with zeros.

    Args:
        size: The new size: the side of a square, or `(height, width)`.
        centered: Whether to centre the image. Otherwise the padding is below it and to its right.
        antialias: Whether bilinear resizing antialiases when it shrinks, as in `resize`.
        method: The resize method, as in `resize`.
    """

    size: Size
    _: KW_ONLY
    centered: bool = True
    antialias: bool | None = None
    method: str = "bilinear"

    def check(self) -> None:
        _filter_of(self)
        height_and_width(self.size)

    def move(self, geometry: Geometry, rng: Rng) -> Geometry:
        size = height_and_width(self.size)
        height, width = _scaled_to_fit(geometry, size, np.float32(1))
        top, left = ((height - size[0] + 1) // 2, (width - size[1] + 1) // 2) if self.centered else (0, 0)
        return geometry.resized((height, width), _filter_of(self)).cropped(top, left, size, may_overhang=True)


class large_scale_jitter(_Resampling):
    """Resizes each image by a random factor, and crops or pads it to one size (Ghiasi et al. 2021).

    The aspect ratio is kept, and at a factor of 1 the image just fits inside `size`. If the resized image is
    too large, it is cropped at a random position. If it is too small, it is padded with zeros below and to
    the right.

    Args:
        size: The new size: the side of a square, or `(height, width)`.
        scale: The range from which the factor is drawn uniformly. The factor may be at most 16.
        antialias: Whether bilinear resizing antialiases when it shrinks, as in `resize`.
        method: The resize method, as in `resize`.
    """

    size: Size
    _: KW_ONLY
    scale: tuple[float, float] = (0.1, 2.0)
    antialias: bool | None = None
    method: str = "bilinear"

    def check(self) -> None:
        _filter_of(self)
        height_and_width(self.size)
        if not (np.shape(self.scale) == (2,) and 0 < self.scale[0] <= self.scale[1] <= _MAX_SCALE):
            raise ValueError(f"scale must be a positive (low, high), up to {_MAX_SCALE}; not {self.scale}.")

    def move(self, geometry: Geometry, rng: Rng) -> Geometry:
        factors = rng.xp.asarray(np.linspace(*self.scale, _TABLE_SIZE, dtype=np.float32))
        size = height_and_width(self.size)
        height, width = _scaled_to_fit(geometry, size, factors[rng.integers("factor", _TABLE_SIZE)])
        top = rng.integers("top", (height - size[0]).clip(0) + 1)
        left = rng.integers("left", (width - size[1]).clip(0) + 1)
        return geometry.resized((height, width), _filter_of(self)).cropped(top, left, size, may_overhang=True)


def _scaled_to_fit(geometry: Geometry, size: tuple[int, int], factor: PerImage) -> tuple[PerImage, PerImage]:
    """Returns `factor` times the height and width with which each image just fits inside `size`."""
    geometry.require_fixed_size()
    fit = np.minimum(size[0] / geometry.height, size[1] / geometry.width)
    return _scaled_size(geometry, fit, factor)


def _scaled_size(geometry: Geometry, base: PerImage, factor: PerImage) -> tuple[PerImage, PerImage]:
    """Returns each image's size times a constant `base` and a drawn `factor`, rounded and at least 1."""
    height, width = (np.float32(side * base) * factor for side in (geometry.height, geometry.width))
    return height.round().clip(1).astype(np.int32), width.round().clip(1).astype(np.int32)


class adm_crop(_Resampling):
    """Crops the central square as ADM does (Dhariwal and Nichol 2021), and DiT and its successors too.

    The image is halved while its short side is at least twice `size`. It is then resized with the bicubic
    filter so that its short side is `size`, and its centre is cropped. ADM rounds the pixels after each
    halving, whereas this step averages them once. So the results differ slightly for images that are halved.

    Args:
        size: The side of the square.
    """

    size: int

    def check(self) -> None:
        whole_number("size", self.size, least=1)

    def move(self, geometry: Geometry, rng: Rng) -> Geometry:
        geometry.require_fixed_size()
        size, sides = int(self.size), np.array(np.broadcast_arrays(geometry.height, geometry.width))
        halved = sides >> np.log2(np.maximum(sides.min(axis=0) // size, 1)).astype(int)
        height, width = np.round(halved * (size / halved.min(axis=0))).astype(int)
        geometry = geometry.resized(tuple(halved), Filter.AREA).resized((height, width), Filter.BICUBIC)
        return geometry.cropped((height - size) // 2, (width - size) // 2, (size, size))


class random_resized_crop(_Resampling):
    """Crops a box of random area and aspect ratio, and resizes it. This is the usual crop for ImageNet.

    Up to ten boxes are drawn, and the first that fits inside the image is used. If none fits, the box is the
    largest one whose aspect ratio is within `ratio`. Its position is uniformly random.

    Args:
        size: The new size: the side of a square, or `(height, width)`.
        scale: The range of the box's area, as a fraction of the image's.
        ratio: The range of the box's width divided by its height.
        antialias: Whether bilinear resizing antialiases when it shrinks, as in `resize`.
        method: The resize method, as in `resize`.
    """

    size: Size
    _: KW_ONLY
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    antialias: bool | None = None
    method: str = "bilinear"

    def check(self) -> None:
        _filter_of(self)
        height_and_width(self.size)
        check_scale_and_ratio(self.scale, self.ratio)

    @functools.cached_property
    def _tables(self) -> tuple[np.ndarray, np.ndarray]:
        """The roots of the shares of the area, and the factors for the height and width of each ratio."""
        zooms = np.sqrt(np.linspace(*self.scale, _TABLE_SIZE)).astype(np.float32)
        stretches = np.sqrt(np.geomspace(*self.ratio, _TABLE_SIZE))
        return zooms, np.stack([1 / stretches, stretches]).astype(np.float32)

    def move(self, geometry: Geometry, rng: Rng) -> Geometry:
        geometry.require_fixed_size()
        height, width = self._draw_size(np.reshape([geometry.height, geometry.width], (2, -1, 1)), rng)
        top = rng.integers("top", geometry.height - height + 1)
        left = rng.integers("left", geometry.width - width + 1)
        return geometry.resized(height_and_width(self.size), _filter_of(self), (top, left, height, width))

    def _draw_size(self, limits: np.ndarray, rng: Rng) -> PerImage:
        """Draws each box's height and width. `limits` has the images' own, with the shape (2, images, 1)."""
        xp, (zooms, factors) = rng.xp, self._tables
        zoom = xp.asarray(zooms)[rng.integers("area", _TABLE_SIZE, (_BOX_ATTEMPTS,))]
        factor = xp.asarray(factors)[:, rng.integers("aspect", _TABLE_SIZE, (_BOX_ATTEMPTS,))]
        side = zoom * np.sqrt(limits.prod(axis=0)).astype(np.float32)
        attempts = (factor * side).round().astype(np.int32)  # The shape is (2, images, attempts).
        fits = ((attempts >= 1) & (attempts <= limits)).all(axis=0)
        first_fit = xp.take_along_axis(attempts, fits.argmax(axis=1)[None, :, None], axis=2)[..., 0]
        widest = np.round([limits[1] / self.ratio[0], limits[0] * self.ratio[1]])
        largest = np.clip(widest, 1, limits)[..., 0].astype(np.int32)
        return xp.where(fits.any(axis=1), first_fit, largest)


class random_scale(_Resampling):
    """Resizes each image by a uniformly random factor, keeping its aspect ratio.

    The images then differ in size, so a crop must follow, such as `random_crop(size, pad_if_needed=True)`.
    Only flips may come between the two.

    Args:
        low: The smallest factor, which must be above 0.
        high: The largest factor, which may be at most 16.
        short_side: If given, a factor of 1 gives the shorter side this length. Otherwise it keeps the size.
        antialias: Whether bilinear resizing antialiases when it shrinks, as in `resize`.
        method: The resize method, as in `resize`.
    """

    low: float
    high: float
    _: KW_ONLY
    short_side: int | None = None
    antialias: bool | None = None
    method: str = "bilinear"

    def check(self) -> None:
        _filter_of(self)
        if not 0 < self.low <= self.high <= _MAX_SCALE:
            raise ValueError(
                f"random_scale needs 0 < low <= high <= {_MAX_SCALE}; not {self.low}, {self.high}."
            )
        if self.short_side is not None:
            whole_number("short_side", self.short_side, least=1)

    def move(self, geometry: Geometry, rng: Rng) -> Geometry:
        geometry.require_fixed_size()
        base = self.short_side / np.minimum(geometry.height, geometry.width) if self.short_side else 1
        factors = np.linspace(self.low, self.high, _TABLE_SIZE, dtype=np.float32)
        drawn = rng.xp.asarray(factors)[rng.integers("factor", _TABLE_SIZE)]
        resized = geometry.resized(_scaled_size(geometry, base, drawn), _filter_of(self))
        return resized._replace(least_size=_scaled_size(geometry, base, factors[0]))


class random_rotate(_Resampling):
    """Rotates each image about its centre by a random angle, with bilinear interpolation.

    The size does not change, and the empty corners are filled with zeros.

    Args:
        degrees: The largest angle. Each angle is drawn uniformly from `-degrees` to `degrees`.
    """

    degrees: float
    prefers_host = True

    def check(self) -> None:
        if not (isinstance(self.degrees, numbers.Real) and 0 <= self.degrees < math.inf):
            raise ValueError(
                f"degrees must be one number of at least 0, for either way; not {self.degrees!r}."
            )

    def move(self, geometry: Geometry, rng: Rng) -> Geometry:
        cos, sin = _draw_angle(np.linspace(-self.degrees, self.degrees, _TABLE_SIZE), rng)
        return geometry.rotated(cos, sin, Filter.ROTATED_BILINEAR)


class random_quarter_turn(_Resampling):
    """Rotates each image by 0, 90, 180 or 270 degrees, with equal probability.

    The images must be square. No pixels are blended.
    """

    prefers_host = True

    def move(self, geometry: Geometry, rng: Rng) -> Geometry:
        geometry.require_fixed_size()
        heights, widths = (np.ravel(side) for side in np.broadcast_arrays(geometry.height, geometry.width))
        if (heights != widths).any():
            row = (heights != widths).argmax()
            raise ChainError(
                f"{self.kind} needs square images, not {heights[row]} x {widths[row]}. Crop or resize first."
            )
        cos, sin = _draw_angle(np.array([0, 90, 180, 270]), rng)
        return geometry.rotated(cos, sin, Filter.ROTATED_NEAREST)


def _draw_angle(degrees: np.ndarray, rng: Rng) -> PerImage:
    """Draws one of the angles for each image, and returns its cosine and sine, times COSINE_UNIT."""
    table = np.round(COSINE_UNIT * np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))]))
    integer = np.int64 if rng.xp is np else np.int32  # The host takes images of any size.
    return rng.xp.asarray(table.astype(integer))[:, rng.integers("edit", len(degrees), (1,))[:, 0]]


def _filter_of(step: Any) -> Filter:
    if step.method not in _FILTERS:
        raise unknown_name("method", step.method, _FILTERS)
    is_antialiased = step.method == "bilinear" and (step.antialias or step.antialias is None)
    return Filter.ANTIALIASED if is_antialiased else _FILTERS[step.method]


def check_scale_and_ratio(scale: tuple[float, float], ratio: tuple[float, float]) -> None:
    """Raises ValueError unless these are ranges of a box's share of the area and of its aspect ratio."""
    if not (0 < scale[0] <= scale[1] <= 1 and 0 < ratio[0] <= ratio[1]):
        raise ValueError(f"scale={scale} and ratio={ratio} must be positive (low, high), scale at most 1.")


def height_and_width(size: Size) -> tuple[int, int]:
    """Returns a size as two checked integers."""
    height, width = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    return whole_number("size", height, least=1), whole_number("size", width, least=1)


def _spare_pixels(
    crop: random_crop | center_crop, geometry: Geometry, size: tuple[int, int], pad: int = 0
) -> tuple[PerImage, PerImage]:
    """Returns how many rows and columns a crop leaves out. Raises TooSmallError if it might not fit."""
    if not crop.pad_if_needed:
        least_size = geometry.least_size or (geometry.height, geometry.width)
        heights, widths = (np.ravel(side) + 2 * pad for side in np.broadcast_arrays(*least_size))
        is_too_small = (heights < size[0]) | (widths < size[1])
        if is_too_small.any():
            row = int(is_too_small.argmax())
            raise TooSmallError(
                f"{crop.kind} cannot cut {size[0]} x {size[1]} out of {heights[row]} x {widths[row]}. Crop "
                "less, resize first, or pass pad_if_needed=True.",
                row,
            )
    return geometry.height + 2 * pad - size[0], geometry.width + 2 * pad - size[1]
