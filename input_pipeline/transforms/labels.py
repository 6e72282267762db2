"""Transforms that change labels."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from input_pipeline.errors import whole_number
from input_pipeline.transforms.base import Batch, Transform, batch_transform, field
from input_pipeline.transforms.pixels import random_box
from input_pipeline.transforms.rng import Rng


def one_hot(num_classes: int) -> Transform:
    """Turns "label" into float32 rows of `num_classes`."""
    num_classes = whole_number("num_classes", num_classes, least=1)

    def apply(batch: Batch, _: Rng) -> Batch:
        labels = field(batch, "label", "one_hot")
        if not jnp.issubdtype(labels.dtype, jnp.integer):
            raise ValueError(f"one_hot needs integer labels, not {labels.dtype}. Apply it only once.")
        return {**batch, "label": jax.nn.one_hot(labels, num_classes, dtype=jnp.float32)}

    return batch_transform("one_hot", apply)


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

    def apply(batch: Batch, rng: Rng) -> Batch:
        images, labels = field(batch, "image", name), field(batch, "label", name)
        if labels.ndim != 2:
            raise ValueError(f"{name} needs one-hot labels. Put one_hot(num_classes) before it.")
        kept = rng.beta(alpha, per_example=per_example)
        if "mask" in batch:  # a real row is never mixed with padding
            kept = jnp.where(batch["mask"] & batch["mask"][::-1], kept, 1)
        images, kept = mix(images, kept, rng)
        return {**batch, "image": images, "label": _blend(labels, kept)}

    return batch_transform(name, apply)


def _blend(values: jax.Array, kept: jax.Array) -> jax.Array:
    kept = kept.reshape(-1, *[1] * (values.ndim - 1))
    return kept * values + (1 - kept) * values[::-1]
