"""What a chain knows of a batch, beyond the shapes and dtypes that its arrays tell."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

Range = tuple[float, float]
BYTES: Range = (0, 255)


class MisfitError(ValueError):
    """A step cannot take what reaches it. The message names the step and the mend."""


@dataclasses.dataclass
class Flow:
    """It is updated step by step as a chain is traced, so it costs a batch nothing.

    Attributes:
        pixels: The range of "image", or None where a user's function has made it unknown.
        scaled_by: The step that gave it that range.
        trusting: The first step that needed 0 to 255, and had to take it on trust.
        is_reshaped: Whether a user's function has changed the images' shape.
        has_own_labels: Whether "label" still holds the source's class numbers.
        label_limit: A step that took those, and how many classes it has room for.
        twins: Fields that were made from "image" and stop matching if it changes, with their steps.
        doubts: What could be meant, but seldom is.
    """

    pixels: Range | None
    scaled_by: str = ""
    trusting: object = None
    is_reshaped: bool = False
    has_own_labels: bool = True
    label_limit: tuple[str, int] | None = None
    twins: dict[str, str] = dataclasses.field(default_factory=dict)
    doubts: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def into(cls, batch: Mapping[str, Any]) -> "Flow":
        return cls(BYTES if has_bytes(batch) else None)

    def need_bytes(self, step: object, mend: str) -> None:
        if self.pixels is None:
            self.trusting = self.trusting or step
        elif not are_bytes(self.pixels):
            raise MisfitError(
                f"{step} takes pixels on 0 to 255, but {self.scaled_by} has put them on "
                f"{self.pixels[0]:.3g} to {self.pixels[1]:.3g}. {mend}"
            )

    def limit_labels(self, step: object, num_classes: int) -> None:
        if self.has_own_labels:
            self.label_limit = repr(step), num_classes


def has_bytes(batch: Mapping[str, Any]) -> bool:
    return getattr(batch.get("image"), "dtype", None) == np.uint8


def are_bytes(pixels: Range) -> bool:
    return bool(np.allclose(pixels, BYTES, atol=0.5))
