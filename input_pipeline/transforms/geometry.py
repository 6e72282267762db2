"""Transforms that move pixels. They take arrays, and photos of mixed sizes.

On arrays, those that interpolate give float32, still on 0 to 255.
"""

import numpy as np

from input_pipeline.base.errors import whole_number
from input_pipeline.transforms.base import Transform, geometric_transform
from input_pipeline.transforms.moves import Crop, Flip, PerImage, Resize
from input_pipeline.transforms.rng import Rng

Size = int | tuple[int, int]  # a square's side, or (height, width)

_BOX_ATTEMPTS = 10
_TABLE_SIZE = 1024


def random_crop(size: Size, *, pad: int = 0) -> Transform:
    """Pads every side with `pad` zeros, then cuts out `size` at any offset with even odds."""
    size, pad = height_and_width(size), whole_number("pad", pad)

    def plan(height: PerImage, width: PerImage, rng: Rng) -> Crop:
        rows, columns = _spare("random_crop", height + 2 * pad, width + 2 * pad, size)
        return Crop(*size, rng.integers("top", rows + 1), rng.integers("left", columns + 1), pad)

    return geometric_transform("random_crop", plan)


def center_crop(size: Size) -> Transform:
    """Cuts `size` out of the middle, rounding the offset down."""
    size = height_and_width(size)

    def plan(height: PerImage, width: PerImage, _: Rng) -> Crop:
        rows, columns = _spare("center_crop", height, width, size)
        return Crop(*size, rows // 2, columns // 2)

    return geometric_transform("center_crop", plan)


def random_flip() -> Transform:
    """Mirrors half of the images, left to right."""
    return geometric_transform(
        "random_flip", lambda height, width, rng: Flip(height, width, rng.integers("flip", 2) == 1)
    )


def resize(size: Size | None = None, *, short_side: int | None = None, antialias: bool = False) -> Transform:
    """Resizes bilinearly.

    Args:
        size: The new size. One number makes a square, whatever the image's shape.
        short_side: In place of `size`: the new length of the shorter side, keeping the aspect.
        antialias: Whether to average when shrinking, as Pillow does. `tf.image.resize` does not.
    """
    if (size is None) == (short_side is None):
        raise ValueError("resize takes either a size, or short_side=... to keep the aspect.")
    fixed = None if size is None else height_and_width(size)
    short = 0 if short_side is None else whole_number("short_side", short_side, least=1)

    def plan(height: PerImage, width: PerImage, _: Rng) -> Resize:
        shorter = (height + width - abs(height - width)) // 2
        new_height, new_width = fixed or (height * short // shorter, width * short // shorter)
        return Resize(new_height, new_width, antialias, 0, 0, height, width)

    return geometric_transform("resize", plan)


def exact_resize(size: Size) -> Transform:
    """`tf.image.resize` on photos too, at the cost of their shortcuts."""
    size = height_and_width(size)
    return geometric_transform(
        "resize", lambda height, width, _: Resize(*size, False, 0, 0, height, width, exact=True)
    )


def random_resized_crop(
    size: Size,
    *,
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    antialias: bool = False,
) -> Transform:
    """Resizes a random box to `size`, as `resize` would.

    The box covers a share of the image within `scale`, and its width over its height is within
    `ratio`. If ten tries do not fit, it is the largest box that `ratio` allows.
    """
    size = height_and_width(size)
    if not (0 < scale[0] <= scale[1] <= 1 and 0 < ratio[0] <= ratio[1]):
        raise ValueError(f"scale={scale} and ratio={ratio} must be positive (low, high), scale at most 1.")
    # Roots and powers differ in their last bit between devices. Products of table entries do not.
    zooms = np.sqrt(np.linspace(*scale, _TABLE_SIZE)).astype(np.float32)
    stretches = np.sqrt(np.geomspace(*ratio, _TABLE_SIZE))
    factors = np.stack([1 / stretches, stretches]).astype(np.float32)

    def plan(height: PerImage, width: PerImage, rng: Rng) -> Resize:
        xp, limits = rng.xp, np.reshape([height, width], (2, -1, 1))
        zoom, stretch = (
            rng.integers(purpose, _TABLE_SIZE, (_BOX_ATTEMPTS,)) for purpose in ("area", "aspect")
        )
        side = xp.asarray(zooms)[zoom] * np.sqrt(limits.prod(axis=0)).astype(np.float32)
        boxes = (xp.asarray(factors)[:, stretch] * side).round().astype(np.int32)  # (2, images, attempts)
        fits = ((boxes >= 1) & (boxes <= limits)).all(axis=0)
        first = xp.take_along_axis(boxes, fits.argmax(axis=1)[None, :, None], axis=2)[..., 0]
        largest = np.clip(np.round([limits[1] / ratio[0], limits[0] * ratio[1]]), 1, limits)[..., 0]
        box_height, box_width = xp.where(fits.any(axis=1), first, largest.astype(np.int32))
        top, left = rng.integers("top", height - box_height + 1), rng.integers("left", width - box_width + 1)
        return Resize(*size, antialias, top, left, box_height, box_width)

    return geometric_transform("random_resized_crop", plan)


def height_and_width(size: Size) -> tuple[int, int]:
    height, width = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    return whole_number("size", height, least=1), whole_number("size", width, least=1)


class TooSmallError(ValueError):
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
