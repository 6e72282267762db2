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
    """SigLIP's model (Zhai et al. 2023), which maps images and texts to unit vectors in one space.

    - `model(images)` returns the vectors of images.
    - `model.embed_texts(tokens, token_mask)` returns the vectors of texts. Both arguments have the shape
      `(B, length)`.
    - `model.logits(image_vectors, text_vectors)` returns a matrix whose entry `[i, j]` is the logit that
      image `i` matches text `j`. It applies a learned scale and bias.

    Args:
        encoder: The image encoder, which is a model with a method `features(images)`.
        input_shape: The `(H, W, C)` of one image.
        text_encoder: The text tower. It must return vectors of size `outputs`.
        hidden: The hidden size of the projection head on the image encoder.
        outputs: The size of the vectors.
        bias: The initial value of the bias in `logits`.
        rngs: The random keys for the projection head's initial weights.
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
    """Returns SigLIP's loss for each image, summed over its own text and its negative texts.

    Args:
        logits: An `(n, n)` matrix with a row for each image and a column for each text. The matching pairs
            are on the diagonal.
        is_negative: A boolean matrix that marks the pairs that count as negatives. Other pairs off the
            diagonal have no effect, whatever their logits are.
    """
    is_positive = jnp.eye(len(logits), dtype=bool)
    counts = is_positive | is_negative
    signed = jnp.where(counts, jnp.where(is_positive, logits, -logits), 0)
    return -nnx.log_sigmoid(signed).sum(axis=1, where=counts)
