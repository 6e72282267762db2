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
    """Makes a model's convolutions, linear layers and batch norms compute in bfloat16.

    It sets the `dtype` of every `nnx.Conv`, `nnx.Linear`, `nnx.LinearGeneral` and `nnx.BatchNorm`, and of the
    linear layers of a `StateSpaceModel`. Parameters, batch statistics and a state-space model's dynamics stay
    float32. Output layers are skipped, so that the outputs stay float32 too. Those are the layers named
    `head`, and the `to_posterior` and `up_outer` of a `VAE`.

    Args:
        model: The model, which is changed in place.
    """
    for path, layer in nnx.iter_modules(model):
        if isinstance(layer, _BFLOAT16_LAYERS) and path and path[-1] not in _OUTPUT_LAYERS:
            layer.dtype = jnp.bfloat16


def unit_vectors(x: jax.Array) -> jax.Array:
    """Scales each vector along the last axis to the length 1."""
    return x * jax.lax.rsqrt((x**2).sum(axis=-1, keepdims=True) + 1e-12)


class Projected(nnx.Module):
    """An image encoder with SimCLR's projection head (Chen et al. 2020).

    `model(images)` returns unit vectors of shape `(B, outputs)`, for a contrastive loss.
    `model.features(images)` returns the encoder's own features, which are the representation to use
    afterwards.

    Args:
        encoder: A model with a method `features(images)`, such as `ConvNet`, `ResNet` or `ViT`.
        input_shape: The `(H, W, C)` of one image.
        hidden: The size of the projection head's hidden layer.
        outputs: The size of the unit vectors.
        rngs: The random keys for the projection head's initial weights.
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
