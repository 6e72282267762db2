"""What policies and their like do to each image, apart from the pixels themselves.

An edit is a row of numbers: its kind, then its amounts. Steps only draw them. native/color.py carries them
out on the host and editing.py under `jit`, so a new policy needs nothing new in either.
"""

import enum
import math
from typing import Any

import numpy as np

LENGTH = 8

Row = tuple[float, ...]
Matrix = tuple[float, float, float, float, float, float]  # from a new pixel's (x, y, 1) to its old x, then y


class Edit(enum.IntEnum):
    """Each is Pillow's, where Pillow has one. The comments give the amounts, with colours on 0 to 255."""

    NOTHING = 0
    MOVE_NEAREST = 1  # a Matrix, in which pixels' centres lie at halves; and the level that fills gaps
    MOVE_BILINEAR = 2
    MOVE_BICUBIC = 3
    AUTO_CONTRAST = 4
    EQUALIZE = 5
    POSTERIZE = 6  # the distance between the levels that are left
    SOLARIZE = 7  # the least level that is inverted
    SOLARIZE_ADD = 8  # what is added to levels below 128
    SCALE_ABOUT = 9  # a factor, and the level that stays
    CONTRAST = 10  # a factor, as for the next two
    COLOR = 11
    SHARPNESS = 12
    FILL = 13  # a box's middle row and column, its height and width, and its level
    BLUR = 14  # the radius of a box filter that is applied three times
    JITTER = 15  # as `color_jitter`: amounts of brightness, contrast and saturation, and radians of hue
    GRAY = 16  # in every channel

    def row(self, *amounts: float) -> Row:
        return (self, *amounts, *[0] * (LENGTH - 1 - len(amounts)))

    def rows(self, count: int, *amounts: Any) -> np.ndarray:
        """(count, 1, LENGTH): one edit for each image. An amount is one number, or one for each."""
        table = np.zeros((count, 1, LENGTH), np.float32)
        for column, values in enumerate((self, *amounts)):
            table[:, 0, column] = values
        return table


MOVES = (Edit.MOVE_NEAREST, Edit.MOVE_BILINEAR, Edit.MOVE_BICUBIC)


def rotation(degrees: float, height: int, width: int) -> Matrix:
    """Anticlockwise, about the middle."""
    cos, sin, x, y = math.cos(math.radians(degrees)), math.sin(math.radians(degrees)), width / 2, height / 2
    return cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y


def box_radius(sigma: float) -> float:
    """Of the box that, applied three times, has this Gaussian's variance (Gwosdek et al. 2011)."""
    variance = sigma**2 / 3
    whole = math.floor((math.sqrt(12 * variance + 1) - 1) / 2)
    spare = (2 * whole + 1) * (3 * variance - whole * (whole + 1))
    return whole + spare / (6 * ((whole + 1) ** 2 - variance))
