"""Tracks what a chain knows about a batch beyond its shapes and dtypes, so that steps can refuse misuse."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.schema import (
    BOXES,
    BYTES,
    KEYPOINTS,
    ImageField,
    Info,
    Kind,
    PerBoxField,
    Range,
    full_range,
    is_numeric,
    looks_spatial,
    mirror_order,
    size_multiple,
)

# How to run a chain that a loader rejects only because it is probably a mistake.
APPLY_IT_YOURSELF = "give the loader only the steps before it, and call the whole chain on loader.raw(step)"

# No usual scaling of 0 to 255 gives a value as large as this.
MOST_WHEN_SCALED = 8


class ChainError(ValueError):
    """A step cannot take the batch that reaches it. The message names the step and the fix."""


class Meaning(NamedTuple):
    """What a batch's fields mean, where their arrays do not show it. It is hashable, for `jit`.

    Attributes:
        kinds: The name and kind of each field that has a role.
        full_range: The values of black and white in "image", or None where the source does not say.
        paired_ranges: The same for each paired image that `normalize` scales.
        views: The name and meaning of each kind of view that has taken the place of "image".
        mirror_order: Each keypoint's partner in a mirror image, or None if that is not known.
    """

    kinds: tuple[tuple[str, Kind], ...] = (("image", ImageField),)
    full_range: Range | None = BYTES
    paired_ranges: tuple[tuple[str, Range], ...] = ()
    views: tuple[tuple[str, Any], ...] = ()
    mirror_order: tuple[int, ...] | None = None

    @classmethod
    def of_source(cls, info: Info) -> "Meaning":
        """Returns the meaning of a source's fields before any step.

        A paired image has a known range if it is uint8, or if it has the image's dtype and channels.
        """
        full, paired = full_range(info), {}
        for name, field in info.fields.items():
            if isinstance(field, ImageField) and name != "image":
                image = info.fields["image"]
                has_same_channels = field.in_batch(name).shape[2] == image.in_batch("image").shape[2]
                if field.dtype == np.uint8:
                    paired[name] = full if full and image.dtype == np.uint8 else BYTES
                elif full and field.dtype == image.dtype and has_same_channels:
                    paired[name] = full
        kinds: dict[str, Kind] = {"image": ImageField, **info.kinds}
        order = mirror_order(info.label_names.get(KEYPOINTS, ()))
        return cls(tuple(kinds.items()), full, tuple(paired.items()), mirror_order=order)


class BoxFields(NamedTuple):
    """A batch's per-box fields, each with the value of its unused slots, and `Meaning.mirror_order`."""

    padding: Mapping[str, int]
    mirror_order: tuple[int, ...] | None


class SpatialField(NamedTuple):
    """A field that follows the image's geometry, and is `multiple` times as high and as wide."""

    name: str
    kind: Kind
    multiple: int

    def fill_for(self, dtype: np.dtype) -> int:
        """Returns the value of its gaps, or raises ChainError if the dtype has no room for that."""
        if not self.kind((), dtype).holds_padding:
            raise ChainError(
                f"{self.name!r} is {dtype}, which cannot hold the {self.kind.padding} that marks a label "
                "map's gaps. Have your function return it as uint8 or int32."
            )
        return self.kind.padding


@dataclasses.dataclass
class ChainState:
    """What is known about a batch at one point in a chain. It is updated only while the chain is traced.

    Attributes:
        pixel_range: The present range of "image", or None where a user's function has made it unknown.
        full_range: The values of black and white before any scaling, or None where the source does not say.
        kinds: The kind of each field that has a role.
        paired_ranges: The `full_range` of each paired image that `normalize` scales.
        views: The state of each kind of view that has taken the place of "image".
        mirror_order: As in `Meaning`.
        scaled_by: The step that gave "image" its present range.
        scaled_peak: The largest pixel value, if a NumPy function is known to have scaled the pixels.
        first_to_assume: The first step since `scaled_by` that had to assume that pixels are on `full_range`.
        assumed: Each such step of the whole chain, with the images that it took.
        is_reshaped: Whether a user's function may have moved the height and width away from axes 1 and 2.
        is_latent: Whether "image" holds an autoencoder's latents, and not pixels.
        has_source_labels: Whether "label" still holds the source's class numbers.
        label_limit: A step that took those class numbers, and how many classes it has room for.
        derived_fields: The fields that stop matching "image" if it changes, with the steps that made them.
        is_strict: Whether a loader is being made, so that `refuse_in_loader` raises.
        warnings: What the loader logs as it is made. None of it makes a batch wrong.
    """

    pixel_range: Range | None
    full_range: Range | None
    kinds: dict[str, Kind]
    paired_ranges: dict[str, Range]
    views: dict[str, "ChainState"] = dataclasses.field(default_factory=dict)
    mirror_order: tuple[int, ...] | None = None
    scaled_by: str = "the source"
    scaled_peak: float | None = None
    first_to_assume: object = None
    assumed: list[tuple[object, Any]] = dataclasses.field(default_factory=list)
    is_reshaped: bool = False
    is_latent: bool = False
    has_source_labels: bool = True
    label_limit: tuple[str, int] | None = None
    derived_fields: dict[str, str] = dataclasses.field(default_factory=dict)
    is_strict: bool = False
    warnings: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def start(cls, batch: Mapping[str, Any], meaning: Meaning) -> "ChainState":
        """Returns the state of a batch that no step has seen here. The host may have changed it before."""
        full = meaning.full_range
        pixel_range = full if has_bytes(batch) or full != BYTES else None
        views = {name: cls.start({"image": batch.get(name)}, view) for name, view in meaning.views}
        return cls(
            pixel_range, full, dict(meaning.kinds), dict(meaning.paired_ranges), views, meaning.mirror_order
        )

    @property
    def meaning(self) -> Meaning:
        views = tuple((name, view.meaning) for name, view in self.views.items())
        paired = tuple(self.paired_ranges.items())
        return Meaning(tuple(self.kinds.items()), self.full_range, paired, views, self.mirror_order)

    def fork(self) -> "ChainState":
        """Returns a copy for a branch or a view. It shares `assumed` and `warnings` with this state."""
        return dataclasses.replace(
            self,
            kinds=dict(self.kinds),
            paired_ranges=dict(self.paired_ranges),
            views={name: view.fork() for name, view in self.views.items()},
            derived_fields=dict(self.derived_fields),
        )

    def join(self, step: object, forks: Sequence["ChainState"]) -> None:
        """Updates this state to what is true after any one of a choice's branches."""
        if len({fork.pixel_range for fork in forks} - {None}) > 1:
            raise ChainError(f"{step} would put only some examples on a new range. Scale all, outside it.")
        least_known = next((fork for fork in forks if fork.pixel_range is None), forks[0])
        for field in dataclasses.fields(self):
            setattr(self, field.name, getattr(least_known, field.name))
        self.has_source_labels = all(fork.has_source_labels for fork in forks)
        self.label_limit = next((fork.label_limit for fork in forks if fork.label_limit), None)

    def spatial_fields(self, batch: Mapping[str, Any]) -> list[SpatialField]:
        """Returns the fields of the batch that follow the image, and the image itself."""
        found, size = [], batch["image"].shape[1:3]
        for name, kind in self.kinds.items():
            if kind.is_spatial and name in batch:
                own_size = batch[name].shape[1:3]
                multiple = size_multiple(own_size, size)
                if multiple is None:
                    raise ChainError(
                        f"{name!r} has the size {own_size}, but 'image' has {size}, so they cannot move "
                        "together. A function of yours that resizes one must resize both."
                    )
                found.append(SpatialField(name, kind, multiple))
        return found

    def box_fields(self, batch: Mapping[str, Any]) -> BoxFields | None:
        """Returns the batch's per-box fields, or None if it has none."""
        padding = {k: v.padding for k, v in self.kinds.items() if issubclass(v, PerBoxField) and k in batch}
        if not padding:
            return None
        shapes = {name: batch[name].shape[1:] for name in padding}
        if shapes.get(BOXES, ())[1:] != (4,) or len({shape[:1] for shape in shapes.values()}) > 1:
            raise ChainError(
                f"Each example has {shapes}, but to move, they need 'boxes' of shape (N, 4), and N values "
                "in the others. Have your function keep them all, and mark an unused slot with a label of -1."
            )
        return BoxFields(padding, self.mirror_order)

    def refuse_unpaired_keypoints(self, step_name: str, batch: Mapping[str, Any]) -> None:
        """Refuses to mirror keypoints that it could not swap."""
        if (
            KEYPOINTS in self.kinds
            and KEYPOINTS in batch
            and len(self.mirror_order or ()) != batch[KEYPOINTS].shape[2]
        ):
            raise ChainError(
                f"{step_name} must swap left and right keypoints, but their names do not say which those "
                "are. Make the source with keypoint_names=['nose', 'left_eye', 'right_eye', ...]. If no "
                "point has a side, put 'middle' in every name. Or leave the step out."
            )

    def refuse_fields_left_behind(self, step_name: str, batch: Mapping[str, Any]) -> None:
        """Refuses to move the image away from a field that seems to describe places in it."""
        if self.derived_fields.keys() & batch.keys():
            return  # `Step.update_state` refuses those with better advice.
        for name, values in batch.items():
            if name in self.kinds or not is_numeric(values.dtype):
                continue
            if looks_spatial(name, values.shape[1:], batch["image"].shape[1:]):
                self.refuse_in_loader(
                    f"{step_name} would move 'image' but not {name!r}, which has the shape "
                    f"{values.shape[1:]} and seems to describe places in it. "
                    "Give it a role where it is made, in the source or in "
                    f"your function's map_ step: roles={{{name!r}: 'label_map'}} for a class at each pixel, "
                    "'image' for a paired image, 'value_map' for depth, or 'tensor' to leave it as it is. "
                    "For boxes, make the source with box_format=, and the role 'boxes' or 'keypoints'."
                )

    def refuse_in_loader(self, message: str) -> None:
        """Raises ChainError while a loader is made, for a chain that can run but is probably a mistake.

        It does nothing in a transform that is called directly, so a finished run predicts as it was trained.
        """
        if self.is_strict:
            raise ChainError(message)

    def refuse_latents(self, step: object) -> None:
        """Refuses a step that is written for pixels, if "image" holds latents."""
        if self.is_latent:
            self.refuse_in_loader(
                f"{step} is for pixels, but sample_latents has put latents in 'image'. A latent that is "
                "mirrored, cropped, resized or recoloured is not the latent of the changed image. Leave the "
                "step out: sample_latents scales the latents, and picks the mirror image's for half of the "
                "visits. Make any other change before the images are encoded."
            )

    def require_unscaled(self, step: object, fix: str) -> None:
        """Raises ChainError unless the pixels are, as far as anyone can tell, still on `full_range`."""
        self.refuse_latents(step)
        if self.full_range is None:
            raise ChainError(
                f"{step} needs the values of black and white, which only uint8 images imply. Make the "
                "source with pixel_range=(low, high), such as (0, 4095) or (-1, 1); or leave the step out."
            )
        if self.scaled_peak is not None:
            raise scaled_twice(step, self.scaled_peak)
        if self.pixel_range is None:
            self.first_to_assume = self.first_to_assume or step
        elif not ranges_agree(self.pixel_range, self.full_range):
            (black, white), (low, high) = self.full_range, self.pixel_range
            raise ChainError(
                f"{step} takes pixels on {black:g} to {white:g}, but {self.scaled_by} has put them on "
                f"{low:.3g} to {high:.3g}. {fix}"
            )

    def limit_labels(self, step: object, num_classes: int) -> None:
        """Notes that the source's class numbers must be below `num_classes`."""
        if self.has_source_labels:
            self.label_limit = repr(step), num_classes


def scaled_twice(step: object, peak: float) -> ChainError:
    """Builds the error for a step that takes 0 to 255, after a user's function that has scaled the pixels."""
    return ChainError(
        f"{step} takes pixels on 0 to 255, but your function before it gives them within {peak:.2g} of 0. "
        "Leave the scaling to normalize, which a recipe adds by itself, and which also scales paired images. "
        "If the images are meant to be this dark, return them as uint8."
    )


def has_bytes(batch: Mapping[str, Any]) -> bool:
    """Returns whether the batch has an "image" of uint8."""
    return getattr(batch.get("image"), "dtype", None) == np.uint8


def may_have_moved_sides(before: tuple[int | None, ...], after: tuple[int, ...]) -> bool:
    """Returns whether an image's change of shape may have moved its height and width off axes 0 and 1."""
    if len(after) > 3:
        return after[:2] != before[:2] or after[1:3] == before[:2]
    return after[:2] != before[:2] and after[2:] != before[2:]


def ranges_agree(first: Range, second: Range) -> bool:
    """Returns whether two ranges agree to within half a level."""
    return bool(np.allclose(first, second, atol=(second[1] - second[0]) / 510))
