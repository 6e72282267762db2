"""What a chain knows of a batch, beyond the shapes and dtypes that its arrays tell."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from input_pipeline.schema import BYTES, Kind, Range

# How to run a chain that a loader refuses only because it is seldom meant.
APPLY_IT_YOURSELF = "give the loader only the steps before it, and call the whole chain on loader.raw(step)"


class MisfitError(ValueError):
    """A step cannot take what reaches it. The message names the step and the mend."""


@dataclasses.dataclass
class Flow:
    """It is updated step by step as a chain is traced, so it costs a batch nothing.

    Attributes:
        pixels: The range of "image", or None where a user's function has made it unknown.
        full: From black to white before any scaling, or None where the source does not say.
        roles: The source's.
        views: Each kind of view that has taken the place of "image", with what is known of it.
        scaled_by: The step that gave it that range.
        trusting: The first step since then that needed pixels on `full`, and had to take it on trust.
        trusted: Each such step of the whole chain, with the images that it took.
        is_reshaped: Whether a user's function may have moved the images' sides away from axes 1 and 2.
        has_own_labels: Whether "label" still holds the source's class numbers.
        label_limit: A step that took those, and how many classes it has room for.
        twins: Fields that were made from "image" and stop matching if it changes, with their steps.
        is_strict: Whether a loader is being made, so that `refuse_in_loader` raises.
        warnings: What the loader logs as it is made. None of it makes a batch wrong.
    """

    pixels: Range | None
    full: Range | None = BYTES
    roles: Mapping[str, Kind] = dataclasses.field(default_factory=dict)
    views: dict[str, "Flow"] = dataclasses.field(default_factory=dict)
    scaled_by: str = "the source"
    trusting: object = None
    trusted: list[tuple[object, Any]] = dataclasses.field(default_factory=list)
    is_reshaped: bool = False
    has_own_labels: bool = True
    label_limit: tuple[str, int] | None = None
    twins: dict[str, str] = dataclasses.field(default_factory=dict)
    is_strict: bool = False
    warnings: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def into(cls, batch: Mapping[str, Any], full: Range | None, roles: Mapping[str, Kind]) -> "Flow":
        return cls(full if has_bytes(batch) or full != BYTES else None, full, roles)

    def forked(self) -> "Flow":
        """Returns a copy for a chain within the chain. It shares `trusted` and `warnings`."""
        return dataclasses.replace(
            self, views={k: v.forked() for k, v in self.views.items()}, twins={**self.twins}
        )

    def forked_into(self, batch: Mapping[str, Any]) -> "Flow":
        return dataclasses.replace(self.forked(), pixels=Flow.into(batch, self.full, self.roles).pixels)

    def join(self, step: object, forks: Sequence["Flow"]) -> None:
        """Keeps what holds whichever of them an example took."""
        if len({each.pixels for each in forks} - {None}) > 1:
            raise MisfitError(f"{step} would put only some examples on a new range. Scale all, outside it.")
        vars(self).update(vars(next((each for each in forks if each.pixels is None), forks[0])))
        self.has_own_labels = all(each.has_own_labels for each in forks)
        self.label_limit = next(filter(None, (each.label_limit for each in forks)), None)

    def moving(self, batch: Mapping[str, Any]) -> list[tuple[str, Kind]]:
        """The batch's fields that have a role. Each must be as high and as wide as "image"."""
        found = [(name, role) for name, role in self.roles.items() if name in batch]
        for name, _ in found:
            if (own := batch[name].shape[1:3]) != (size := batch["image"].shape[1:3]):
                raise MisfitError(
                    f"{name!r} has the size {own}, but 'image' has {size}, so they cannot move together. "
                    "A function of yours that resizes one must resize both."
                )
        return found

    def refuse_in_loader(self, message: str) -> None:
        """Raises MisfitError, when a loader is made, for what can be computed but is seldom meant.

        A transform that is called directly goes on, so a finished run predicts as it was trained.
        """
        if self.is_strict:
            raise MisfitError(message)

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


def may_have_moved_sides(before: tuple[int | None, ...], after: tuple[int, ...]) -> bool:
    """Returns whether one image's new shape leaves it open that its first two axes are not its sides."""
    if len(after) > 3:
        return after[:2] != before[:2] or after[1:3] == before[:2]
    return after[:2] != before[:2] and after[2:] != before[2:]


def are_alike(pixels: Range, full: Range) -> bool:
    return bool(np.allclose(pixels, full, atol=(full[1] - full[0]) / 510))


def in_words(pixels: Range) -> str:
    return f"{pixels[0]:g} to {pixels[1]:g}"
