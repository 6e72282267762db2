"""RandAugment (Cubuk et al. 2020) and TrivialAugment (Müller and Hutter 2021), as their libraries have them.

A space gives each operation's edit, by name, for a strength `m` on 0 to 1 and a `sign` of 1 or -1.
"""

import itertools
import numbers
import statistics
from typing import Any

import numpy as np

from input_pipeline.schema import unknown_name, whole_number
from input_pipeline.transforms.base import Batch
from input_pipeline.transforms.color import need_gray_or_rgb
from input_pipeline.transforms.edits import Edit, Matrix, Row, rotation
from input_pipeline.transforms.effects import FromMenu
from input_pipeline.transforms.flow import Flow
from input_pipeline.transforms.rng import Rng

Space = dict[str, Row]

_MOST_MAGNITUDE = {"timm": 10, "torchvision": 30, "big_vision": 10}
_TIMM_SPREAD, _QUANTILES = 0.5, 128
_GRAY = 128
_TIE_BREAK = 1 / 512  # of a pixel. TensorFlow takes a place between two pixels for the later one


def timm_space(m: float, sign: int, height: int, width: int, move: Edit) -> Space:
    """The "increasing" one, in which every operation grows with the magnitude."""
    shear, shift = sign * 0.3 * m, sign * 0.45 * m
    return {
        **_moves(move, _GRAY, rotation(sign * 30 * m, height, width), shear, shift * width, shift * height),
        **_tones(bits=4 - int(4 * m), threshold=256 - int(256 * m), factor=max(0.1, 1 + sign * 0.9 * m)),
        "Invert": Edit.SOLARIZE.row(0),
        "SolarizeAdd": Edit.SOLARIZE_ADD.row(int(110 * m)),
    }


def torchvision_space(m: float, sign: int, height: int, width: int) -> Space:
    turn, shifts = rotation(sign * 30 * m, height, width), (int(150 / 331 * x * m) for x in (width, height))
    return {
        **_moves(Edit.MOVE_NEAREST, 0, turn, sign * 0.3 * m, *(sign * shift for shift in shifts)),
        **_tones(bits=8 - round(4 * m), threshold=255 * (1 - m), factor=1 + sign * 0.9 * m),
        "Identity": Edit.NOTHING.row(),
    }


def wide_space(m: float, sign: int, height: int, width: int) -> Space:
    turn, shift = rotation(sign * 135 * m, height, width), sign * int(32 * m)
    return {
        **_moves(Edit.MOVE_NEAREST, 0, turn, sign * 0.99 * m, shift, shift),
        **_tones(bits=8 - round(6 * m), threshold=255 * (1 - m), factor=1 + sign * 0.99 * m),
        "Identity": Edit.NOTHING.row(),
    }


def big_vision_space(m: float, sign: int, height: int, width: int) -> Space:
    """Posterize and Solarize weaken as the magnitude grows, and the four factors have no sign."""
    shear, shift, factor, side = sign * 0.3 * m, sign * 100 * m + _TIE_BREAK, 0.1 + 1.8 * m, 2 * int(40 * m)
    turn, start = rotation(sign * 30 * m, height, width), _TIE_BREAK - shear / 2  # it shears about a centre
    return {
        **_moves(Edit.MOVE_NEAREST, _GRAY, turn, shear, shift, shift, shear_start=start),
        **_tones(bits=int(4 * m), threshold=int(256 * m), factor=factor),
        # Its "mean" is that of the histogram's counts, and its published results were had with that.
        "Contrast": Edit.SCALE_ABOUT.row(factor, min(height * width // 256, 255)),
        "Invert": Edit.SOLARIZE.row(0),
        "SolarizeAdd": Edit.SOLARIZE_ADD.row(int(110 * m)),
        "Cutout": Edit.FILL.row(0, 0, side, side, _GRAY),  # its place is drawn apart
    }


def _moves(
    move: Edit, fill: int, turn: Matrix, shear: float, across: float, down: float, *, shear_start: float = 0
) -> Space:
    matrices = {
        "Rotate": turn,
        "ShearX": (1, shear, shear_start, 0, 1, 0),
        "ShearY": (1, 0, 0, shear, 1, shear_start),
        "TranslateX": (1, 0, across, 0, 1, 0),
        "TranslateY": (1, 0, 0, 0, 1, down),
    }
    return {name: move.row(*matrix, fill) for name, matrix in matrices.items()}


def _tones(*, bits: int, threshold: float, factor: float) -> Space:
    return {
        "AutoContrast": Edit.AUTO_CONTRAST.row(),
        "Equalize": Edit.EQUALIZE.row(),
        "Posterize": Edit.POSTERIZE.row(256 >> bits),
        "Solarize": Edit.SOLARIZE.row(threshold),
        "Color": Edit.COLOR.row(factor),
        "Contrast": Edit.CONTRAST.row(factor),
        "Brightness": Edit.SCALE_ABOUT.row(factor, 0),
        "Sharpness": Edit.SHARPNESS.row(factor),
    }


class _Policy(FromMenu):
    takes_bytes = True

    def admit(self, batch: Batch, flow: Flow) -> None:
        super().admit(batch, flow)
        need_gray_or_rgb(self, batch["image"])


class rand_augment(_Policy):
    """Gives each image `num_ops` operations, drawn with replacement. Put it before `normalize`.

    Args:
        num_ops: How many are drawn.
        magnitude: Their strength, on the space's own scale: to 30 for torchvision, and else to 10.
        space: Whose operations and strengths to use. "timm" is its `rand-m9-mstd0.5-inc1`, which applies
            each operation at even odds; "torchvision" and "big_vision" apply all that they draw.
    """

    num_ops: int = 2
    magnitude: float = 9
    space: str = "timm"

    def check(self) -> None:
        whole_number("num_ops", self.num_ops, least=1)
        if self.space not in _MOST_MAGNITUDE:
            raise unknown_name("space", self.space, _MOST_MAGNITUDE)
        most = _MOST_MAGNITUDE[self.space]
        if not (isinstance(self.magnitude, numbers.Real) and 0 <= self.magnitude <= most):
            raise ValueError(f"In {self.space}'s space, magnitude is on 0 to {most}; not {self.magnitude!r}.")

    def admit(self, batch: Batch, flow: Flow) -> None:
        super().admit(batch, flow)
        if self.space == "big_vision" and (shift := 10 * self.magnitude) >= min(batch["image"].shape[1:3]):
            flow.warnings.append(
                f"{self} shifts by {shift:g} pixels, which blanks these images. Use another space."
            )

    @property
    def edits_drawn(self) -> int:
        return int(self.num_ops)

    def menu(self, height: int, width: int) -> list[Row]:
        most = _MOST_MAGNITUDE[self.space]
        if self.space != "timm":
            space = torchvision_space if self.space == "torchvision" else big_vision_space
            return [x for sign in (1, -1) for x in space(self.magnitude / most, sign, height, width).values()]
        noisy = statistics.NormalDist(self.magnitude, _TIMM_SPREAD)
        strengths = [min(max(noisy.inv_cdf((n + 0.5) / _QUANTILES) / most, 0), 1) for n in range(_QUANTILES)]
        choices = itertools.product(strengths, (1, -1), (Edit.MOVE_BILINEAR, Edit.MOVE_BICUBIC))
        return [x for m, sign, move in choices for x in timm_space(m, sign, height, width, move).values()]

    def edits(self, shape: tuple[int, ...], rng: Rng) -> Any:
        table, each = super().edits(shape, rng), (self.edits_drawn,)
        if self.space == "timm":
            return rng.xp.where(rng.integers("apply", 2, each)[..., None] == 1, table, 0)
        for column, purpose in ((1, "row"), (2, "column")) if self.space == "big_vision" else ():
            is_place = (table[..., :1] == Edit.FILL) & (np.arange(table.shape[-1]) == column)
            places = rng.integers(purpose, shape[column], each)[..., None].astype(np.float32)
            table = rng.xp.where(is_place, places, table)
        return table


class trivial_augment(_Policy):
    """torchvision's `TrivialAugmentWide`: one operation, at any strength. Put it before `normalize`."""

    def menu(self, height: int, width: int) -> list[Row]:
        choices = itertools.product(range(31), (1, -1))
        return [row for n, sign in choices for row in wide_space(n / 30, sign, height, width).values()]
