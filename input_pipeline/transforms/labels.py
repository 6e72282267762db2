"""Transforms that change labels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from input_pipeline.base.errors import whole_number
from input_pipeline.transforms.base import Batch, Transform, batch_transform, field
from input_pipeline.transforms.pixels import random_box
from input_pipeline.transforms.rng import Rng

_QUANTILES = 4096


def one_hot(num_classes: int) -> Transform:
    """Turns "label" into float32 rows of `num_classes`."""
    num_classes = whole_number("num_classes", num_classes, least=1)

    def apply(batch: Batch, rng: Rng) -> Batch:
        labels = field(batch, "label", "one_hot")
        if not jnp.issubdtype(labels.dtype, jnp.integer):
            raise ValueError(f"one_hot needs integer labels, not {labels.dtype}. Apply it only once.")
        return {**batch, "label": (labels[..., None] == rng.xp.arange(num_classes)).astype(np.float32)}

    return batch_transform("one_hot", apply, takes_numpy=True)


class Mixup(NamedTuple):
    kept: Callable[[Rng], Any]  # the share of each row that it keeps


def mixup(alpha: float, *, per_example: bool = False) -> Transform:
    """Blends images and one-hot labels with those of the batch reversed, giving float32.

    The weight is drawn from Beta(alpha, alpha): once a batch, or once a row with `per_example`.
    """
    return _mixing("mixup", alpha, per_example, lambda images, kept, _: (_blend(images, kept), kept))


def cutmix(alpha: float, *, per_example: bool = False) -> Transform:
    """Pastes a box from the batch reversed into each image, and blends one-hot labels by its area.

    The box's share of the image is drawn as `mixup`'s weight is. It may hang over the edge.
    """

    def paste(images: jax.Array, kept: jax.Array, rng: Rng) -> tuple[jax.Array, jax.Array]:
        sides = ((jnp.sqrt(1 - kept) * side).round().astype(jnp.int32)[:, None] for side in images.shape[1:3])
        box = random_box(rng, images.shape, *sides)
        return jnp.where(box, images[::-1], images), 1 - box.mean(axis=(1, 2, 3), dtype=jnp.float32)

    return _mixing("cutmix", alpha, per_example, paste)


def _mixing(
    name: str,
    alpha: float,
    per_example: bool,
    mix: Callable[[jax.Array, jax.Array, Rng], tuple[jax.Array, jax.Array]],
) -> Transform:
    """`mix` takes the share of each image to keep, and returns the images and the share it kept."""
    if not alpha > 0:
        raise ValueError(f"alpha must be above 0, not {alpha}. For no {name}, leave it out of the chain.")

    from scipy.special import betaincinv  # slow to import

    # Looked up, the draw is the same in NumPy, on every device and in every release of JAX.
    quantiles = betaincinv(alpha, alpha, (np.arange(_QUANTILES) + 0.5) / _QUANTILES).astype(np.float32)

    def draw(rng: Rng) -> Any:
        return rng.xp.asarray(quantiles)[rng.integers("weight", _QUANTILES, whole_batch=not per_example)]

    def apply(batch: Batch, rng: Rng) -> Batch:
        images, labels = field(batch, "image", name), field(batch, "label", name)
        if labels.ndim != 2:
            raise ValueError(f"{name} needs one-hot labels. Put one_hot(num_classes) before it.")
        kept = draw(rng)
        if "mask" in batch:  # a real row is never mixed with padding
            kept = jnp.where(batch["mask"] & batch["mask"][::-1], kept, 1)
        images, kept = mix(images, kept, rng)
        return {**batch, "image": images, "label": _blend(labels, kept)}

    return batch_transform(name, apply, fused=Mixup(draw) if name == "mixup" else None)


def _blend(values: jax.Array, kept: jax.Array) -> jax.Array:
    kept = kept.reshape(-1, *[1] * (values.ndim - 1))
    return kept * values + (1 - kept) * values[::-1]
