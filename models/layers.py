"""Defines the parts that work with any model: patch operations, mixed precision and a projection head."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from .state_space import ChannelMix

_BFLOAT16_LAYERS = (nnx.Conv, nnx.Linear, nnx.LinearGeneral, nnx.BatchNorm, ChannelMix)
_OUTPUT_LAYERS = ("head", "to_posterior", "up_outer")


def fold(x: jax.Array, size: int) -> jax.Array:
    """Moves each square of pixels into the channels, which is cheaper than convolving every pixel.

    It maps (B, H, W, C) to (B, H / size, W / size, size * size * C), and pads the bottom and the right.
    """
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % size), (0, -x.shape[2] % size), (0, 0)])
    count, height, width, channels = x.shape
    patches = x.reshape(count, height // size, size, width // size, size, channels).swapaxes(2, 3)
    return patches.reshape(count, height // size, width // size, -1)


def unfold(x: jax.Array, size: int) -> jax.Array:
    """Moves channels back into squares of pixels. This inverts `fold`, but keeps its padding."""
    count, height, width, _ = x.shape
    pixels = x.reshape(count, height, width, size, size, -1).swapaxes(2, 3)
    return pixels.reshape(count, height * size, width * size, -1)


def max_pool(x: jax.Array, size: int) -> jax.Array:
    """Pools with a reshape and a max, whose gradient is far cheaper on CPU than `nnx.max_pool`'s."""
    if size == 1:
        return x
    count, height, width, channels = x.shape
    x = jnp.pad(x, [(0, 0), (0, -height % size), (0, -width % size), (0, 0)], constant_values=-jnp.inf)
    return x.reshape(count, x.shape[1] // size, size, x.shape[2] // size, size, channels).max(axis=(2, 4))


def use_bfloat16(model: nnx.Module) -> None:
    """Makes convolutions and matrix products compute in bfloat16.

    Parameters, batch statistics, a state-space model's dynamics and the outputs stay float32.
    """
    for path, layer in nnx.iter_modules(model):
        if isinstance(layer, _BFLOAT16_LAYERS) and path and path[-1] not in _OUTPUT_LAYERS:
            layer.dtype = jnp.bfloat16


def unit_vectors(x: jax.Array) -> jax.Array:
    """Scales each vector along the last axis to the length 1."""
    return x * jax.lax.rsqrt((x**2).sum(axis=-1, keepdims=True) + 1e-12)


class Projected(nnx.Module):
    """Puts SimCLR's projection head (Chen et al. 2020) on an encoder.

    It returns unit vectors for a contrastive loss. The representation to keep is `features`, below the head.

    Args:
        encoder: A model with the method `features(images)`, as our image classifiers have.
        input_shape: One image's (H, W, C).
        hidden: The size of the head's hidden layer.
        outputs: The size of the vectors that it returns.
    """

    def __init__(
        self, encoder: Any, input_shape: Sequence[int], *, hidden: int, outputs: int, rngs: nnx.Rngs
    ) -> None:
        if not hasattr(encoder, "features"):
            raise ValueError(f"Give {type(encoder).__name__} a method features(images), of shape (B, size).")
        size = nnx.eval_shape(lambda model: model.features(jnp.zeros((1, *input_shape))), encoder).shape[-1]
        self.encoder = encoder
        self.hidden = nnx.Linear(size, hidden, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(hidden, momentum=0.9, rngs=rngs)
        self.head = nnx.Linear(hidden, outputs, rngs=rngs)

    def features(self, images: jax.Array) -> jax.Array:
        return self.encoder.features(images)

    def __call__(self, images: jax.Array, rngs: nnx.Rngs | None = None) -> jax.Array:
        return unit_vectors(self.head(nnx.relu(self.norm(self.hidden(self.features(images))))))
