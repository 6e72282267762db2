"""An encoder under SimCLR's projection head (Chen et al. 2020)."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx


class Projected(nnx.Module):
    """Gives unit vectors for a contrastive loss. What is worth keeping is `features`, below the head.

    Args:
        encoder: A model with the method `features(images)`, as our image classifiers have.
        input_shape: One image's (H, W, C).
        hidden: The size of the head's hidden layer.
        outputs: The size of its vectors.
    """

    def __init__(
        self, encoder: Any, input_shape: Sequence[int], *, hidden: int, outputs: int, rngs: nnx.Rngs
    ) -> None:
        if not hasattr(encoder, "features"):
            raise ValueError(f"Give {type(encoder).__name__} a method features(images), of shape (B, size).")
        size = nnx.eval_shape(lambda model: model.features(jnp.zeros((1, *input_shape))), encoder).shape[-1]
        self.encoder, self.hidden = encoder, nnx.Linear(size, hidden, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(hidden, momentum=0.9, rngs=rngs)
        self.head = nnx.Linear(hidden, outputs, rngs=rngs)

    def features(self, images: jax.Array) -> jax.Array:
        return self.encoder.features(images)

    def __call__(self, images: jax.Array, rngs: nnx.Rngs | None = None) -> jax.Array:
        x = self.head(nnx.relu(self.norm(self.hidden(self.features(images)))))
        return x * jax.lax.rsqrt((x**2).sum(axis=-1, keepdims=True) + 1e-12)
