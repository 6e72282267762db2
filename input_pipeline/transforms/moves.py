"""What a geometric transform does to each image, apart from the pixels themselves.

Arrays follow these moves on the device (`resample.py`), and photos while they are decoded.
"""

from typing import Any, NamedTuple

PerImage = Any  # one int for the whole batch, or an array with one for each image


class Crop(NamedTuple):
    """`top` and `left` count from the corner of the image padded with `pad` zeros."""

    height: int
    width: int
    top: PerImage
    left: PerImage
    pad: int = 0


class Resize(NamedTuple):
    """Stretches a box of the image, `box_height` by `box_width` from `top` and `left`."""

    height: PerImage
    width: PerImage
    antialias: bool
    top: PerImage
    left: PerImage
    box_height: PerImage
    box_width: PerImage
    exact: bool = False  # a photo is decoded at full size, and its pixels are not rounded


class Flip(NamedTuple):
    height: PerImage
    width: PerImage
    flipped: PerImage


Move = Crop | Resize | Flip  # each starts with the size that it leaves
