"""Squares of pixels: pooled, or traded for channels and back, which is cheaper than convolving them all."""

import jax
import jax.numpy as jnp


def fold(x: jax.Array, size: int) -> jax.Array:
    """(B, H, W, C) to (B, H / size, W / size, size * size * C), padding at the far edges."""
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % size), (0, -x.shape[2] % size), (0, 0)])
    count, height, width, channels = x.shape
    patches = x.reshape(count, height // size, size, width // size, size, channels).swapaxes(2, 3)
    return patches.reshape(count, height // size, width // size, -1)


def unfold(x: jax.Array, size: int) -> jax.Array:
    """The inverse of `fold`, padding included."""
    count, height, width, _ = x.shape
    pixels = x.reshape(count, height, width, size, size, -1).swapaxes(2, 3)
    return pixels.reshape(count, height * size, width * size, -1)


def max_pool(x: jax.Array, size: int) -> jax.Array:
    """As a reshape and a max, whose gradient is far cheaper on CPU than `nnx.max_pool`'s."""
    if size == 1:
        return x
    count, height, width, channels = x.shape
    x = jnp.pad(x, [(0, 0), (0, -height % size), (0, -width % size), (0, 0)], constant_values=-jnp.inf)
    return x.reshape(count, x.shape[1] // size, size, x.shape[2] // size, size, channels).max(axis=(2, 4))
