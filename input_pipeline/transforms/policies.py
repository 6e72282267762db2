"""A policy applies operations that it draws at random from a fixed set, which is called its space.

`rand_augment` has three spaces, each of which follows a published library, and `trivial_augment` has a
fourth. They give different results, so choose the one that your training recipe was published with. All take
gray or RGB images, and must come before `normalize`. uint8 images stay uint8, and other images become
float32. Label maps, paired images, boxes and keypoints follow the rotations, shears and shifts.

In this table, `m` is the magnitude divided by the largest magnitude.

| | `"timm"` | `"torchvision"` | `"big_vision"` | `trivial_augment` |
|---|---|---|---|---|
| Follows | `rand-m9-mstd0.5-inc1` | `RandAugment` | `randaug` | `TrivialAugmentWide` |
| Magnitude | 0 to 10, plus noise | 0 to 30 | 0 to 10 | Random, of 31 levels |
| Probability of applying a drawn operation | 0.5 | 1 | 1 | 1 |
| Rotation, in degrees | 30 m | 30 m | 30 m | 135 m |
| Shear | 0.3 m | 0.3 m | 0.3 m | 0.99 m |
| Shift | 0.45 m of the side | 150/331 m of the side | 100 m pixels | 32 m pixels |
| Interpolation | Bilinear or bicubic | Nearest | Nearest | Nearest |
| Fill value | 128 | 0 | 128 | 0 |
| Brightness, colour, contrast and sharpness factor | 1 ± 0.9 m | 1 ± 0.9 m | 0.1 + 1.8 m | 1 ± 0.99 m |
| Bits that Posterize keeps | 4 - 4 m | 8 - 4 m | 4 m | 8 - 6 m |
| Solarize threshold | 256 - 256 m | 255 - 255 m | 256 m | 255 - 255 m |
| Other operations | Invert, SolarizeAdd | Identity | Invert, SolarizeAdd, Cutout | Identity |

Every space also has AutoContrast and Equalize.

- In the timm space, the noise on each operation's magnitude is Gaussian, with a standard deviation of 0.5.
  The fill value and interpolation are the defaults of timm's policy. timm's `create_transform` overrides
  them: it fills with the data set's mean colour, and can fix the interpolation.
- big_vision's Contrast blends with the constant `H * W / 256` instead of the image's mean, and this space
  does the same. Its shifts are in pixels, so they can move a small image entirely out of view. A loader warns
  if they would. big_vision trains its ViT at magnitude 10.
"""

import abc
import functools
import itertools
import numbers
import statistics
from typing import Any

import numpy as np

from input_pipeline.native.binding import Edit
from input_pipeline.schema import unknown_name, whole_number
from input_pipeline.transforms.base import Batch, Step
from input_pipeline.transforms.boxes import follow
from input_pipeline.transforms.color import require_gray_or_rgb
from input_pipeline.transforms.edits import (
    MOVES,
    Matrix,
    Row,
    apply_edits,
    blur_row,
    box_moves,
    moves_for,
    rotation,
)
from input_pipeline.transforms.rng import Rng
from input_pipeline.transforms.state import ChainState

# A space maps each operation's name to its edit. A function such as `timm_space` builds one for a strength
# `m` from 0 to 1, and a `sign` of 1 or -1.
Space = dict[str, Row]

_MAX_MAGNITUDE = {"timm": 10, "torchvision": 30, "big_vision": 10}
_TIMM_SPREAD, _QUANTILES = 0.5, 128
_GRAY = 128
_TIE_BREAK = 1 / 512  # TensorFlow assigns a position exactly between two pixels to the later one.
_SIGMAS, _MAX_SIGMA = 1024, 100


class MenuStep(Step, abc.ABC):
    """A step that draws edits from a list. The amounts come from a table, so every device gets the same."""

    keeps_range = changes_only_images = is_edit = prefers_host = True

    @abc.abstractmethod
    def menu(self, height: int, width: int) -> list[Row]:
        """Returns the edits for images of this size, which are all equally likely."""

    @property
    def num_edits(self) -> int:
        """How many edits each image gets."""
        return 1

    def edits(self, shape: tuple[int, ...], rng: Rng) -> Any:
        menu = _cached_menu(self, *shape[1:3])
        return rng.xp.asarray(menu)[rng.integers("edit", len(menu), (self.num_edits,))]

    def edit_kinds(self, shape: tuple[int, ...]) -> set[Edit]:
        """Returns the kinds of edit on the menu."""
        return {Edit(int(kind)) for kind in np.unique(_cached_menu(self, *shape[1:3])[:, 0])}

    def check_input(self, batch: Batch, state: ChainState) -> None:
        self.require_images(batch, state)
        if self.takes_bytes:
            state.require_unscaled(self, "Put it before normalize.")

    def run(self, batch: Batch, rng: Rng, state: ChainState) -> Batch:
        images = batch["image"]
        table, kinds = self.edits(images.shape, rng), self.edit_kinds(images.shape)
        after, moves = {**batch, "image": apply_edits(images, table, kinds)}, kinds & {*MOVES}
        for field in state.spatial_fields(batch):
            if moves and field.name != "image":
                values = batch[field.name]
                own_kinds = moves if field.kind.is_interpolated else {Edit.MOVE_NEAREST}
                after[field.name] = apply_edits(values, moves_for(field, values.dtype, table), own_kinds)
        if moves and (boxes := state.box_fields(batch)):
            after |= follow(batch, boxes, box_moves(table, *images.shape[1:3]))
        return after


@functools.lru_cache(maxsize=64)
def _cached_menu(step: MenuStep, height: int, width: int) -> np.ndarray:
    return np.array(step.menu(height, width), np.float32)


class gaussian_blur(MenuStep):
    """Blurs each image as Pillow's `GaussianBlur` does.

    uint8 images stay uint8, and other images become float32.

    Args:
        sigma: The standard deviation in pixels, from 0 to 100. Give one number, or a range `(low, high)` from
            which each image draws uniformly.
    """

    sigma: float | tuple[float, float] = (0.1, 2.0)

    def check(self) -> None:
        ends = np.ravel(self.sigma)
        if not (len(ends) in (1, 2) and ends.dtype.kind in "iuf" and 0 <= ends[0] <= ends[-1] <= _MAX_SIGMA):
            raise ValueError(
                f"sigma must be a number or (low, high), from 0 to {_MAX_SIGMA}; not {self.sigma!r}."
            )

    def menu(self, height: int, width: int) -> list[Row]:
        low, high = np.resize(self.sigma, 2)
        return [blur_row(sigma) for sigma in np.linspace(low, high, _SIGMAS).tolist()]


class solarize(MenuStep):
    """Inverts every pixel value that is at least `threshold`, as Pillow does. Put it before `normalize`.

    uint8 images stay uint8, and other images become float32.

    Args:
        threshold: A level on the scale of 0 to 255, whatever the source's `pixel_range` is.
    """

    threshold: float = 128
    takes_bytes = True

    def check(self) -> None:
        if not (
            isinstance(self.threshold, numbers.Real) and (self.threshold == 0 or 1 <= self.threshold <= 256)
        ):
            raise ValueError(f"threshold is a level from 0 to 255, such as 128; not {self.threshold!r}.")

    def menu(self, height: int, width: int) -> list[Row]:
        return [Edit.SOLARIZE.row(self.threshold)]


def timm_space(m: float, sign: int, height: int, width: int, move: Edit) -> Space:
    """Returns timm's "increasing" space, in which every operation grows with the magnitude."""
    shear, shift = sign * 0.3 * m, sign * 0.45 * m
    return {
        **_moves(move, _GRAY, rotation(sign * 30 * m, height, width), shear, shift * width, shift * height),
        **_tones(bits=4 - int(4 * m), threshold=256 - int(256 * m), factor=max(0.1, 1 + sign * 0.9 * m)),
        "Invert": Edit.SOLARIZE.row(0),
        "SolarizeAdd": Edit.SOLARIZE_ADD.row(int(110 * m)),
    }


def torchvision_space(m: float, sign: int, height: int, width: int) -> Space:
    """Returns the space of torchvision's `RandAugment`."""
    turn = rotation(sign * 30 * m, height, width)
    across, down = (sign * int(150 / 331 * side * m) for side in (width, height))
    return {
        **_moves(Edit.MOVE_NEAREST, 0, turn, sign * 0.3 * m, across, down),
        **_tones(bits=8 - round(4 * m), threshold=255 * (1 - m), factor=1 + sign * 0.9 * m),
        "Identity": Edit.NOTHING.row(),
    }


def wide_space(m: float, sign: int, height: int, width: int) -> Space:
    """Returns the space of torchvision's `TrivialAugmentWide`."""
    turn, shift = rotation(sign * 135 * m, height, width), sign * int(32 * m)
    return {
        **_moves(Edit.MOVE_NEAREST, 0, turn, sign * 0.99 * m, shift, shift),
        **_tones(bits=8 - round(6 * m), threshold=255 * (1 - m), factor=1 + sign * 0.99 * m),
        "Identity": Edit.NOTHING.row(),
    }


def big_vision_space(m: float, sign: int, height: int, width: int) -> Space:
    """Returns the space in which Posterize and Solarize weaken as `m` grows, and the factors have no sign."""
    shear, shift = sign * 0.3 * m, sign * 100 * m + _TIE_BREAK
    factor, side = 0.1 + 1.8 * m, 2 * int(40 * m)
    turn = rotation(sign * 30 * m, height, width)
    start = _TIE_BREAK - shear / 2  # TensorFlow shears about the first pixel's centre.
    return {
        **_moves(Edit.MOVE_NEAREST, _GRAY, turn, shear, shift, shift, shear_start=start),
        **_tones(bits=int(4 * m), threshold=int(256 * m), factor=factor),
        # Its "mean" is that of the histogram's counts, and its published results depend on that.
        "Contrast": Edit.SCALE_ABOUT.row(factor, min(height * width // 256, 255)),
        "Invert": Edit.SOLARIZE.row(0),
        "SolarizeAdd": Edit.SOLARIZE_ADD.row(int(110 * m)),
        "Cutout": Edit.FILL.row(0, 0, side, side, _GRAY),  # Its position is drawn separately.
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


class _Policy(MenuStep):
    takes_bytes = moves_pixels = True

    def check_input(self, batch: Batch, state: ChainState) -> None:
        super().check_input(batch, state)
        require_gray_or_rgb(self, batch["image"])
        state.refuse_fields_left_behind(self.kind, batch)


class rand_augment(_Policy):
    """Applies RandAugment (Cubuk et al. 2020) to gray or RGB images. Put it before `normalize`.

    Args:
        num_ops: The number of operations that each image draws, with replacement.
        magnitude: The strength of the operations: from 0 to 30 for `"torchvision"`, and otherwise from 0 to
            10.
        space: The library whose operations and strengths to use: `"timm"`, `"torchvision"` or `"big_vision"`.
            `"timm"` applies each drawn operation with probability 0.5, and the others always apply it.
    """

    num_ops: int = 2
    magnitude: float = 9
    space: str = "timm"

    def check(self) -> None:
        whole_number("num_ops", self.num_ops, least=1)
        if self.space not in _MAX_MAGNITUDE:
            raise unknown_name("space", self.space, _MAX_MAGNITUDE)
        most = _MAX_MAGNITUDE[self.space]
        if not (isinstance(self.magnitude, numbers.Real) and 0 <= self.magnitude <= most):
            raise ValueError(
                f"In {self.space}'s space, magnitude is from 0 to {most}; not {self.magnitude!r}."
            )

    def check_input(self, batch: Batch, state: ChainState) -> None:
        super().check_input(batch, state)
        shift = 10 * self.magnitude
        if self.space == "big_vision" and shift >= min(batch["image"].shape[1:3]):
            state.warnings.append(
                f"{self} shifts by {shift:g} pixels, which blanks these images. Use another space."
            )

    @property
    def num_edits(self) -> int:
        return int(self.num_ops)

    def menu(self, height: int, width: int) -> list[Row]:
        most = _MAX_MAGNITUDE[self.space]
        if self.space != "timm":
            space = torchvision_space if self.space == "torchvision" else big_vision_space
            return [x for sign in (1, -1) for x in space(self.magnitude / most, sign, height, width).values()]
        noisy = statistics.NormalDist(self.magnitude, _TIMM_SPREAD)
        strengths = [min(max(noisy.inv_cdf((n + 0.5) / _QUANTILES) / most, 0), 1) for n in range(_QUANTILES)]
        choices = itertools.product(strengths, (1, -1), (Edit.MOVE_BILINEAR, Edit.MOVE_BICUBIC))
        return [x for m, sign, move in choices for x in timm_space(m, sign, height, width, move).values()]

    def edits(self, shape: tuple[int, ...], rng: Rng) -> Any:
        table, each_edit = super().edits(shape, rng), (self.num_edits,)
        if self.space == "timm":
            return rng.xp.where(rng.integers("apply", 2, each_edit)[..., None] == 1, table, 0)
        if self.space == "big_vision":  # Its Cutout gets a position.
            for column, purpose in ((1, "row"), (2, "column")):
                is_position = (table[..., :1] == Edit.FILL) & (np.arange(table.shape[-1]) == column)
                positions = rng.integers(purpose, shape[column], each_edit)[..., None].astype(np.float32)
                table = rng.xp.where(is_position, positions, table)
        return table


class trivial_augment(_Policy):
    """Applies one random operation at a random strength to each image (Müller and Hutter 2021).

    This is torchvision's `TrivialAugmentWide`. It takes gray or RGB images. Put it before `normalize`.
    """

    def menu(self, height: int, width: int) -> list[Row]:
        choices = itertools.product(range(31), (1, -1))
        return [row for n, sign in choices for row in wide_space(n / 30, sign, height, width).values()]
