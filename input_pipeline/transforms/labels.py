"""Transforms that change labels: one-hot encoding, mixup and CutMix."""

import abc
import functools
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from input_pipeline.schema import BOXES, NO_LABEL, whole_number
from input_pipeline.transforms.base import Batch, BatchStep
from input_pipeline.transforms.color import random_box
from input_pipeline.transforms.rng import Rng
from input_pipeline.transforms.state import ChainError, ChainState

_QUANTILES = 4096


class as_class_numbers(BatchStep):
    """Turns a "label" of booleans, or in a column of width one, into one int32 for each example."""

    takes_numpy = True

    def apply(self, batch: Batch, rng: Rng) -> Batch:
        numbers = batch["label"].reshape(-1).astype(np.int32)
        # A boolean cannot mark padding.
        return {**batch, "label": rng.xp.where(batch["id"] < 0, NO_LABEL, numbers)}

    def update_state(self, before: Batch, after: Batch, state: ChainState) -> None:
        """Leaves the state alone, as the numbers are the same."""


class one_hot(BatchStep):
    """Converts the integer `"label"` to float32 one-hot rows.

    Labels must be from 0 to `num_classes - 1`. A label of -1 means that the example has no label, and gives a
    row of zeros. That needs the source to have class names or a class 0. So labels of just -1 and 1 are
    rejected, because there -1 is probably a class.

    Args:
        num_classes: The number of classes, which is the length of each row.
    """

    num_classes: int
    takes_numpy = keeps_range = True

    def check(self) -> None:
        whole_number("num_classes", self.num_classes, least=1)

    def check_input(self, batch: Batch, state: ChainState) -> None:
        labels = self.require_field(batch, "label")
        if labels.dtype.kind not in "iub":
            fix = (
                "Convert the source's, with astype(int)."
                if state.has_source_labels
                else "Apply it only once."
            )
            raise ChainError(f"one_hot needs integer labels, not {labels.dtype}. {fix}")
        state.limit_labels(self, self.num_classes)

    def apply(self, batch: Batch, rng: Rng) -> Batch:
        labels = batch["label"][:, 0] if batch["label"].shape[1:] == (1,) else batch["label"]
        if labels.dtype.kind != "i" and labels.ndim == 1 and "mask" in batch:  # These cannot hold -1.
            labels = rng.xp.where(batch["mask"], labels.astype(np.int32), NO_LABEL)
        return {**batch, "label": (labels[..., None] == rng.xp.arange(self.num_classes)).astype(np.float32)}


class _Mixing(BatchStep):
    """The base class of `mixup` and `cutmix`, which mix each example with its row in the reversed batch."""

    alpha: float
    _: KW_ONLY
    per_example: bool = False
    keeps_range = mixes_rows = True

    def check(self) -> None:
        if not self.alpha > 0:
            raise ValueError(
                f"alpha must be above 0, not {self.alpha}. For no {self.kind}, leave it out of the chain."
            )

    @property
    def draws_once(self) -> bool:
        return not self.per_example

    @functools.cached_property
    def _quantiles(self) -> np.ndarray:
        """The weights to draw from. A table gives the same draw in NumPy and in every release of JAX."""
        from scipy.special import betaincinv  # It is slow to import.

        shares = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
        return betaincinv(self.alpha, self.alpha, shares).astype(np.float32)

    def shares_kept(self, rng: Rng) -> Any:
        """Draws the weight of each example's own image in the mix."""
        drawn = rng.integers("weight", _QUANTILES, whole_batch=not self.per_example)
        return rng.xp.asarray(self._quantiles)[drawn]

    @abc.abstractmethod
    def _mix(self, images: jax.Array, kept: jax.Array, rng: Rng) -> tuple[jax.Array, jax.Array]:
        """Takes the share of each image to keep, and returns the images and the share that it kept."""

    def check_input(self, batch: Batch, state: ChainState) -> None:
        self.require_field(batch, "image")
        others = [
            name
            for name, kind in state.kinds.items()
            if kind.follows_image and name in batch.keys() - {"image"}
        ]
        if others:
            other_fix = ', or load the data with box_format=""' if BOXES in others else ""
            raise ChainError(
                f"{self.kind} mixes images, which {others[0]!r} would no longer match. "
                f"Leave it out{other_fix}."
            )
        labels = self.require_field(batch, "label")
        if labels.ndim != 2:
            raise ChainError(f"{self.kind} needs one-hot labels. Put one_hot(num_classes) before it.")
        if labels.shape[1] == 1 and labels.dtype.kind in "iu":  # Only 0s and 1s can be blended as they are.
            state.limit_labels(self, 2)

    def apply(self, batch: Batch, rng: Rng) -> Batch:
        images, labels = batch["image"], batch["label"]
        kept = self.shares_kept(rng)
        if "mask" in batch:  # A real row is never mixed with padding.
            kept = jnp.where(batch["mask"] & batch["mask"][::-1], kept, 1)
        images, kept = self._mix(images, kept, rng)
        return {**batch, "image": images, "label": _blend_with_reverse(labels, kept)}


class mixup(_Mixing):
    """Blends each image and its label with those of another example in the batch (Zhang et al. 2018).

    The batch is mixed with its own reverse, so the first example is paired with the last. A real example is
    never mixed with padding. Labels must be rows, so put `one_hot` first. A batch with label maps, paired
    images, boxes or other fields that follow the image is rejected. Float images keep their dtype, and other
    images become float32.

    Args:
        alpha: The weight is drawn from 4,096 quantiles of the distribution Beta(`alpha`, `alpha`). It must be
            above 0.
        per_example: Whether to draw a weight for each example, instead of one for the whole batch.

    Example:
        ip.chain(ip.normalize(), ip.one_hot(10), ip.mixup(0.2))
    """

    def _mix(self, images: jax.Array, kept: jax.Array, rng: Rng) -> tuple[jax.Array, jax.Array]:
        blended = _blend_with_reverse(images, kept)
        return blended.astype(images.dtype) if jnp.issubdtype(images.dtype, jnp.floating) else blended, kept


class cutmix(_Mixing):
    """Pastes a box from another example in the batch into each image, and blends their labels.

    Examples are paired as in `mixup`, and the batch must meet the same conditions. Each box is centred on a
    random pixel, so part of it may lie outside the image. The labels are weighted by the area that was
    actually pasted.

    Args:
        alpha: The box's area, as a fraction of the image's, is drawn from 4,096 quantiles of the distribution
            Beta(`alpha`, `alpha`). It must be above 0.
        per_example: Whether to draw an area for each example, instead of one for the whole batch.
    """

    def check_input(self, batch: Batch, state: ChainState) -> None:
        self.require_images(batch, state)
        super().check_input(batch, state)

    def _mix(self, images: jax.Array, kept: jax.Array, rng: Rng) -> tuple[jax.Array, jax.Array]:
        sides = ((jnp.sqrt(1 - kept) * side).round().astype(jnp.int32)[:, None] for side in images.shape[1:3])
        box = random_box(rng, images.shape, *sides)
        return jnp.where(box, images[::-1], images), 1 - box.mean(axis=(1, 2, 3), dtype=jnp.float32)


def _blend_with_reverse(values: jax.Array, kept: jax.Array) -> jax.Array:
    """Gives each row its share `kept` of itself, and the rest from the reversed batch."""
    kept = kept.reshape(-1, *[1] * (values.ndim - 1))
    return kept * values + (1 - kept) * values[::-1]
