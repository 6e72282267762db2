"""Transforms that change labels."""

import jax
import jax.numpy as jnp

from input_pipeline.errors import whole_number
from input_pipeline.transforms.base import Batch, Transform, batch_transform, field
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
    if not alpha > 0:
        raise ValueError(f"alpha must be above 0, not {alpha}. For no mixup, leave it out of the chain.")

    def draw(key: jax.Array) -> jax.Array:
        with jax.threefry_partitionable(True):  # the user's setting must not change the weight
            return jax.random.beta(key, alpha, alpha, dtype=jnp.float32)

    def apply(batch: Batch, rng: Rng) -> Batch:
        images, labels = field(batch, "image", "mixup"), field(batch, "label", "mixup")
        if labels.ndim != 2:
            raise ValueError("mixup needs one-hot labels. Put one_hot(num_classes) before it.")
        weights = jax.vmap(draw)(rng.example_keys()) if per_example else draw(rng.batch_key())[None]
        if "mask" in batch:  # a real row is never blended with padding
            weights = jnp.where(batch["mask"] & batch["mask"][::-1], weights, 1)

        def blend(values: jax.Array) -> jax.Array:
            weight = weights.reshape(-1, *[1] * (values.ndim - 1))
            return weight * values + (1 - weight) * values[::-1]

        return {**batch, "image": blend(images), "label": blend(labels)}

    return batch_transform("mixup", apply)
