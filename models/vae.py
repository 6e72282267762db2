"""Defines a convolutional variational autoencoder, and the terms of its objective."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from .layers import unfold


class Gaussian(NamedTuple):
    """A normal distribution with independent dimensions along the last axis, such as a VAE's posterior.

    - `sample(key)` draws a sample with the shape of `mean`.
    - `kl_to(mean=0.0, variance=1.0)` returns the KL divergence to another normal distribution, in nats.
    - `consistency_with(z, rho)` returns the consistency term of the autoencoding VAE, which is
      `-kl_to(rho * z, 1 - rho**2)`.

    Attributes:
        mean: The mean of each dimension.
        log_variance: The logarithm of each dimension's variance.
    """

    mean: jax.Array
    log_variance: jax.Array

    def sample(self, key: jax.Array) -> jax.Array:
        return self.mean + jnp.exp(self.log_variance / 2) * jax.random.normal(key, self.mean.shape)

    def kl_to(self, mean: jax.Array | float = 0.0, variance: float = 1.0) -> jax.Array:
        """Returns KL(self || N(mean, variance)), in nats."""
        spread = (jnp.exp(self.log_variance) + (self.mean - mean) ** 2) / variance
        return 0.5 * (spread - 1 - self.log_variance + math.log(variance)).sum(axis=-1)

    def consistency_with(self, z: jax.Array, rho: float) -> jax.Array:
        """Returns the autoencoding VAE's term E[log N(z'; rho z, 1 - rho^2)] + H[self], a negative KL."""
        return -self.kl_to(rho * z, 1 - rho**2)


class VAE(nnx.Module):
    """A small convolutional variational autoencoder.

    The encoder has two convolutions with a stride of 2 and a dense layer, and the decoder mirrors it.
    `model.encode(images)` returns the posterior as a `Gaussian`. `model.decode(z)` returns a logit for each
    pixel, with the shape of the images.

    Args:
        input_shape: The `(H, W, C)` of one image.
        latents: The size of the latent vector.
        width: The channels of the outer convolutions. The inner ones have twice as many.
        hidden: The size of the dense layers.
        rngs: The random keys for the initial weights.
    """

    def __init__(
        self, input_shape: Sequence[int], *, latents: int = 64, width: int, hidden: int, rngs: nnx.Rngs
    ) -> None:
        self.height, self.width, channels = input_shape
        self.latents = latents
        self.grid = (math.ceil(self.height / 4), math.ceil(self.width / 4), 2 * width)
        self.down_outer = nnx.Conv(channels, width, (4, 4), 2, rngs=rngs)
        self.down_inner = nnx.Conv(width, 2 * width, (4, 4), 2, rngs=rngs)
        self.from_grid = nnx.Linear(math.prod(self.grid), hidden, rngs=rngs)
        self.to_posterior = nnx.Linear(hidden, 2 * latents, rngs=rngs)
        self.from_latents = nnx.Linear(latents, hidden, rngs=rngs)
        self.to_grid = nnx.Linear(hidden, math.prod(self.grid), rngs=rngs)
        self.up_inner = nnx.Conv(2 * width, 4 * width, (3, 3), rngs=rngs)
        self.up_outer = nnx.Conv(width, 4 * channels, (3, 3), rngs=rngs)

    def encode(self, images: jax.Array) -> Gaussian:
        x = nnx.relu(self.down_inner(nnx.relu(self.down_outer(images))))
        x = nnx.relu(self.from_grid(x.reshape(len(x), -1)))
        return Gaussian(*jnp.split(self.to_posterior(x), 2, axis=-1))

    def decode(self, z: jax.Array) -> jax.Array:
        """Returns each pixel's logit."""
        x = nnx.relu(self.to_grid(nnx.relu(self.from_latents(z)))).reshape(len(z), *self.grid)
        x = nnx.relu(unfold(self.up_inner(x), 2))
        return unfold(self.up_outer(x), 2)[:, : self.height, : self.width]
