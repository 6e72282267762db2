"""Transforms that draw an edit for each image from a menu. They keep uint8, and give float32 for others."""

import abc
import functools
import math
import numbers
from typing import Any

import numpy as np

from input_pipeline.transforms import editing
from input_pipeline.transforms.base import Batch, Step
from input_pipeline.transforms.edits import Edit, Row, box_radius, rotation
from input_pipeline.transforms.flow import Flow, MisfitError
from input_pipeline.transforms.rng import Rng

_CHOICES = 1024  # of an amount that is drawn from a range
_MOST_SIGMA = 100


class FromMenu(Step, abc.ABC):
    """Looked up, the amounts are the same in NumPy and on every device."""

    keeps_range = changes_only_images = is_edit = prefers_host = True

    @abc.abstractmethod
    def menu(self, height: int, width: int) -> list[Row]:
        """The edits for images of this size, each as likely as the next."""

    @property
    def edits_drawn(self) -> int:
        return 1

    def edits(self, shape: tuple[int, ...], rng: Rng) -> Any:
        menu = _menu(self, *shape[1:3])
        return rng.xp.asarray(menu)[rng.integers("edit", len(menu), (self.edits_drawn,))]

    def kinds(self, shape: tuple[int, ...]) -> set[Edit]:
        return {Edit(int(kind)) for kind in np.unique(_menu(self, *shape[1:3])[:, 0])}

    def admit(self, batch: Batch, flow: Flow) -> None:
        self.need_images(batch, flow)
        if self.takes_bytes:
            flow.need_bytes(self, "Put it before normalize.")

    def run(self, batch: Batch, rng: Rng, flow: Flow) -> Batch:
        images = batch["image"]
        table, kinds = self.edits(images.shape, rng), self.kinds(images.shape)
        others = {
            k: editing.followed(batch[k], v, table, kinds) for k, v in flow.moving(batch) if k != "image"
        }
        return {**batch, **others, "image": editing.edited(images, table, kinds)}


@functools.lru_cache(maxsize=64)
def _menu(step: FromMenu, height: int, width: int) -> np.ndarray:
    return np.array(step.menu(height, width), np.float32)


class gaussian_blur(FromMenu):
    """Blurs as Pillow's `GaussianBlur` does. `sigma` is in pixels: one number, or a range to draw from."""

    sigma: float | tuple[float, float] = (0.1, 2.0)

    def check(self) -> None:
        ends = np.ravel(self.sigma)
        if not (len(ends) in (1, 2) and ends.dtype.kind in "iuf" and 0 <= ends[0] <= ends[-1] <= _MOST_SIGMA):
            raise ValueError(
                f"sigma must be a number or (low, high), on 0 to {_MOST_SIGMA}; not {self.sigma!r}."
            )

    def menu(self, height: int, width: int) -> list[Row]:
        low, high = np.resize(self.sigma, 2)
        return [Edit.BLUR.row(box_radius(sigma)) for sigma in np.linspace(low, high, _CHOICES).tolist()]


class solarize(FromMenu):
    """Inverts every value of at least `threshold`, which is on 0 to 255 whatever the source's range."""

    threshold: float = 128
    takes_bytes = True

    def check(self) -> None:
        if not (
            isinstance(self.threshold, numbers.Real) and (self.threshold == 0 or 1 <= self.threshold <= 256)
        ):
            raise ValueError(f"threshold is a level on 0 to 255, such as 128; not {self.threshold!r}.")

    def menu(self, height: int, width: int) -> list[Row]:
        return [Edit.SOLARIZE.row(self.threshold)]


class random_rotate(FromMenu):
    """Turns each image about its middle by up to `degrees` either way, bilinearly. Corners become 0."""

    degrees: float

    def check(self) -> None:
        if not (isinstance(self.degrees, numbers.Real) and 0 <= self.degrees < math.inf):
            raise ValueError(
                f"degrees must be one number of at least 0, for either way; not {self.degrees!r}."
            )

    def menu(self, height: int, width: int) -> list[Row]:
        angles = np.linspace(-self.degrees, self.degrees, _CHOICES).tolist()
        return [Edit.MOVE_BILINEAR.row(*rotation(angle, height, width)) for angle in angles]


class random_quarter_turn(FromMenu):
    """Turns square images by 0, 90, 180 or 270 degrees at even odds. It blends nothing, in any dtype."""

    def admit(self, batch: Batch, flow: Flow) -> None:
        _, height, width, _ = self.need_images(batch, flow).shape
        if height != width:
            raise MisfitError(
                f"{self.kind} needs square images, not {height} x {width}. Crop or resize first."
            )

    def menu(self, height: int, width: int) -> list[Row]:
        return [Edit.MOVE_NEAREST.row(*rotation(angle, height, width)) for angle in (0, 90, 180, 270)]
