"""Transforms that change labels."""

import abc
import functools
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from input_pipeline.schema import whole_number
from input_pipeline.transforms.base import Batch, BatchStep
from input_pipeline.transforms.color import blend_with_reverse, random_box
from input_pipeline.transforms.flow import Flow, MisfitError
from input_pipeline.transforms.rng import Rng

_QUANTILES = 4096


class as_class_numbers(BatchStep):
    """Turns a "label" of booleans, or in a column of width one, into one int32 an example."""

    takes_numpy = True

    def apply(self, batch: Batch, rng: Rng) -> Batch:
        return {**batch, "label": batch["label"].reshape(-1).astype(np.int32)}

    def record(self, before: Batch, after: Batch, flow: Flow) -> None:
        """The numbers are the same."""


class one_hot(BatchStep):
    """Turns "label" into float32 rows of `num_classes`. A label of -1 means none, and gives zeros."""

    num_classes: int
    takes_numpy = keeps_range = True

    def check(self) -> None:
        whole_number("num_classes", self.num_classes, least=1)

    def admit(self, batch: Batch, flow: Flow) -> None:
        if (labels := self.field(batch, "label")).dtype.kind not in "iub":
            mend = "Convert the source's, with astype(int)." if flow.has_own_labels else "Apply it only once."
            raise MisfitError(f"one_hot needs integer labels, not {labels.dtype}. {mend}")
        flow.limit_labels(self, self.num_classes)

    def apply(self, batch: Batch, rng: Rng) -> Batch:
        labels = batch["label"][:, 0] if batch["label"].shape[1:] == (1,) else batch["label"]
        return {**batch, "label": (labels[..., None] == rng.xp.arange(self.num_classes)).astype(np.float32)}


class _Mixing(BatchStep):
    alpha: float
    _: KW_ONLY
    per_example: bool = False
    keeps_range = True

    def check(self) -> None:
        if not self.alpha > 0:
            raise ValueError(
                f"alpha must be above 0, not {self.alpha}. For no {self.kind}, leave it out of the chain."
            )

    @property
    def is_by_batch(self) -> bool:
        return not self.per_example

    @functools.cached_property
    def _quantiles(self) -> np.ndarray:
        """Looked up, the draw is the same in NumPy, on every device and in every release of JAX."""
        from scipy.special import betaincinv  # slow to import

        shares = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
        return betaincinv(self.alpha, self.alpha, shares).astype(np.float32)

    def shares_kept(self, rng: Rng) -> Any:
        drawn = rng.integers("weight", _QUANTILES, whole_batch=not self.per_example)
        return rng.xp.asarray(self._quantiles)[drawn]

    @abc.abstractmethod
    def _mix(self, images: jax.Array, kept: jax.Array, rng: Rng) -> tuple[jax.Array, jax.Array]:
        """Takes the share of each image to keep, and returns the images and the share that it kept."""

    def admit(self, batch: Batch, flow: Flow) -> None:
        self.field(batch, "image")
        if others := [name for name in flow.roles if name in batch and name != "image"]:
            raise MisfitError(
                f"{self.kind} mixes images, which {others[0]!r} would no longer match. Leave it out."
            )
        if (labels := self.field(batch, "label")).ndim != 2:
            raise MisfitError(f"{self.kind} needs one-hot labels. Put one_hot(num_classes) before it.")
        if labels.shape[1] == 1 and labels.dtype.kind in "iu":  # only 0s and 1s can be blended as they are
            flow.limit_labels(self, 2)

    def apply(self, batch: Batch, rng: Rng) -> Batch:
        images, labels = batch["image"], batch["label"]
        kept = self.shares_kept(rng)
        if "mask" in batch:  # a real row is never mixed with padding
            kept = jnp.where(batch["mask"] & batch["mask"][::-1], kept, 1)
        images, kept = self._mix(images, kept, rng)
        return {**batch, "image": images, "label": blend_with_reverse(labels, kept)}


class mixup(_Mixing):
    """Blends images and one-hot labels with those of the batch reversed, giving float32.

    The weight is drawn from Beta(alpha, alpha): once a batch, or once a row with `per_example`.
    """

    def _mix(self, images: jax.Array, kept: jax.Array, rng: Rng) -> tuple[jax.Array, jax.Array]:
        return blend_with_reverse(images, kept), kept


class cutmix(_Mixing):
    """Pastes a box from the batch reversed into each image, and blends one-hot labels by its area.

    The box's share of the image is drawn as `mixup`'s weight is. It may hang over the edge.
    """

    def admit(self, batch: Batch, flow: Flow) -> None:
        self.need_images(batch, flow)
        super().admit(batch, flow)

    def _mix(self, images: jax.Array, kept: jax.Array, rng: Rng) -> tuple[jax.Array, jax.Array]:
        sides = ((jnp.sqrt(1 - kept) * side).round().astype(jnp.int32)[:, None] for side in images.shape[1:3])
        box = random_box(rng, images.shape, *sides)
        return jnp.where(box, images[::-1], images), 1 - box.mean(axis=(1, 2, 3), dtype=jnp.float32)
