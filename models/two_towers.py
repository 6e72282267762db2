"""Defines SigLIP's two towers and its sigmoid loss (Zhai et al. 2023)."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from .layers import Projected, unit_vectors
from .transformer import TextEncoder

_FIRST_SCALE = 10.0


class TwoTowers(Projected):
    """Maps images and texts to unit vectors in one space. Calling it embeds images.

    Args:
        encoder: The image tower: a model with the method `features(images)`.
        input_shape: One image's (H, W, C).
        text_encoder: The text tower, which gives vectors of the size `outputs`.
        hidden: The size of the hidden layer on top of the image tower.
        outputs: The size of the vectors.
        bias: The first value of the bias in `logits`.
    """

    def __init__(
        self,
        encoder: Any,
        input_shape: Sequence[int],
        text_encoder: TextEncoder,
        *,
        hidden: int,
        outputs: int,
        bias: float = -10.0,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(encoder, input_shape, hidden=hidden, outputs=outputs, rngs=rngs)
        self.text_encoder = text_encoder
        self.log_scale = nnx.Param(jnp.float32(math.log(_FIRST_SCALE)))
        self.bias = nnx.Param(jnp.float32(bias))

    def embed_texts(self, tokens: jax.Array, token_mask: jax.Array) -> jax.Array:
        """Returns a unit vector for each text. Both arguments have the shape (B, length)."""
        return unit_vectors(self.text_encoder(tokens, token_mask))

    def logits(self, images: jax.Array, texts: jax.Array) -> jax.Array:
        """Takes both towers' vectors, and returns the logit that image i matches text j at [i, j]."""
        return images @ texts.T * jnp.exp(self.log_scale[...]) + self.bias[...]


def sigmoid_loss(logits: jax.Array, is_negative: jax.Array) -> jax.Array:
    """Returns each image's loss: the sum over its own text, on the diagonal, and over its negatives.

    Args:
        logits: The logits of n images with their n texts.
        is_negative: Which pairs off the diagonal count. The others have no effect, whatever they hold.
    """
    is_positive = jnp.eye(len(logits), dtype=bool)
    counts = is_positive | is_negative
    signed = jnp.where(counts, jnp.where(is_positive, logits, -logits), 0)
    return -nnx.log_sigmoid(signed).sum(axis=1, where=counts)
