"""What a chain knows of a batch, beyond the shapes and dtypes that its arrays tell."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from input_pipeline.base.schema import BYTES, Range


class MisfitError(ValueError):
    """A step cannot take what reaches it. The message names the step and the mend."""


@dataclasses.dataclass
class Flow:
    """It is updated step by step as a chain is traced, so it costs a batch nothing.

    Attributes:
        pixels: The range of "image", or None where a user's function has made it unknown.
        full: From black to white before any scaling, or None where the source does not say.
        scaled_by: The step that gave it that range.
        trusting: The first step that needed pixels on `full`, and had to take it on trust.
        is_reshaped: Whether a user's function has changed the images' shape.
        has_own_labels: Whether "label" still holds the source's class numbers.
        label_limit: A step that took those, and how many classes it has room for.
        twins: Fields that were made from "image" and stop matching if it changes, with their steps.
        doubts: What could be meant, but seldom is.
    """

    pixels: Range | None
    full: Range | None = BYTES
    scaled_by: str = "the source"
    trusting: object = None
    is_reshaped: bool = False
    has_own_labels: bool = True
    label_limit: tuple[str, int] | None = None
    twins: dict[str, str] = dataclasses.field(default_factory=dict)
    doubts: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def into(cls, batch: Mapping[str, Any], full: Range | None) -> "Flow":
        return cls(full if has_bytes(batch) or full != BYTES else None, full)

    def need_bytes(self, step: object, mend: str) -> None:
        if self.full is None:
            raise MisfitError(
                f"{step} needs the values of black and white, which only uint8 images imply. Make the "
                "source with pixel_range=(low, high), such as (0, 4095) or (-1, 1); or leave the step out."
            )
        if self.pixels is None:
            self.trusting = self.trusting or step
        elif not are_alike(self.pixels, self.full):
            raise MisfitError(
                f"{step} takes pixels on {in_words(self.full)}, but {self.scaled_by} has put them on "
                f"{self.pixels[0]:.3g} to {self.pixels[1]:.3g}. {mend}"
            )

    def limit_labels(self, step: object, num_classes: int) -> None:
        if self.has_own_labels:
            self.label_limit = repr(step), num_classes


def has_bytes(batch: Mapping[str, Any]) -> bool:
    return getattr(batch.get("image"), "dtype", None) == np.uint8


def are_alike(pixels: Range, full: Range) -> bool:
    return bool(np.allclose(pixels, full, atol=(full[1] - full[0]) / 510))


def in_words(pixels: Range) -> str:
    return f"{pixels[0]:g} to {pixels[1]:g}"
