"""Defines a diffusion transformer (Peebles and Xie 2023), and a task with Min-SNR loss weights.

    python -m train.main --config=configs/diffusion.py --config.model=examples/own_diffusion.py:DiT

Add --config.task=examples/own_diffusion.py:MinSNR for the loss weights. Either works without the other.
docs/guides/own-model.md explains how models and tasks are called.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import input_pipeline as ip
import train


class DiT(nnx.Module):
    """Predicts the velocity of noisy images from their patches. `patch` must divide their sides."""

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        rngs: nnx.Rngs,
        patch: int = 4,
        width: int = 64,
        depth: int = 3,
    ) -> None:
        rows, columns, channels = input_shape
        square = patch, patch
        self.embed = nnx.Conv(channels, width, square, square, rngs=rngs)
        self.positions = nnx.Param(0.5 * rngs.normal((rows // patch * (columns // patch), width)))
        self.embed_time = nnx.Linear(64, width, rngs=rngs)
        self.embed_label = nnx.Embed(num_classes + 1, width, rngs=rngs)  # The last label means "any".
        self.blocks = nnx.List([Block(width, rngs) for _ in range(depth)])
        self.head = nnx.ConvTranspose(
            width, channels, square, square, kernel_init=nnx.initializers.zeros, rngs=rngs
        )

    def __call__(self, noisy: jax.Array, time: jax.Array, labels: jax.Array) -> jax.Array:
        angles = time[:, None] * jnp.geomspace(1, 1000, 32)
        context = self.embed_time(jnp.hstack([jnp.sin(angles), jnp.cos(angles)])) + self.embed_label(labels)
        grid = self.embed(noisy)
        tokens = grid.reshape(len(grid), *self.positions.shape) + self.positions[...]
        for block in self.blocks:
            tokens = block(tokens, nnx.silu(context))
        return self.head(tokens.reshape(grid.shape))


class Block(nnx.Module):
    """Applies attention and an MLP, whose inputs and outputs the time and the label modulate."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.modulate = nnx.Linear(width, 6 * width, kernel_init=nnx.initializers.zeros, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(4, width, decode=False, keep_rngs=False, rngs=rngs)
        self.mlp = nnx.Sequential(
            nnx.Linear(width, 4 * width, rngs=rngs), nnx.gelu, nnx.Linear(4 * width, width, rngs=rngs)
        )

    def __call__(self, tokens: jax.Array, context: jax.Array) -> jax.Array:
        halves = jnp.split(self.modulate(context)[:, None], 2, axis=-1)
        for layer, half in zip((self.attend, self.mlp), halves, strict=True):
            scale, shift, gate = jnp.split(half, 3, axis=-1)
            tokens += gate * layer(nnx.standardize(tokens) * (1 + scale) + shift)
        return tokens


class MinSNR(train.tasks.Diffusion):
    """Gives less weight to the noise levels that are nearly clean (Hang et al. 2023)."""

    def score(
        self, model: Any, batch: dict[str, jax.Array], rngs: nnx.Rngs, *, training: bool
    ) -> dict[str, jax.Array]:
        values = super().score(model, batch, rngs, training=training)
        alpha_bars = ip.recipes.noise_schedule(self.config.schedule, self.config.timesteps)
        signal = jnp.asarray(alpha_bars)[batch["t"]]
        # This is min(SNR, 5) / (SNR + 1), the weight for a loss on the velocity.
        return values | {"loss": values["loss"] * jnp.minimum(signal, 5 * (1 - signal))}
