"""A diagonal state-space model for long sequences: S4D (Gu et al. 2022)."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from .diagonal_system import DiagonalSystem, responses


class StateSpaceModel(nnx.Module):
    """Classifies float sequences of shape (B, length, features).

    Args:
        input_shape: One sequence's (length, features).
        num_classes: How many logits to give.
        width: Channels, each with a linear system of its own.
        depth: Residual blocks.
        state_size: Real numbers in each system's state: half as many complex modes.
        bidirectional: Whether a second system reads the sequence backwards.
        min_step: The smallest initial time step. Its inverse is about the longest memory.
        dropout: The share of channels dropped in each block.
        max_step: The largest initial time step.
        frequencies: How the modes start: as in S4D-Inv, "inverse", or evenly spaced as in S4D-Lin, "linear".
        pools: How many neighbouring steps a linear layer makes into one, ahead of each of the first blocks.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        width: int,
        depth: int,
        state_size: int = 64,
        bidirectional: bool = True,
        min_step: float = 1e-3,
        dropout: float = 0.0,
        max_step: float = 0.1,
        frequencies: str = "inverse",
        pools: Sequence[int] = (),
        rngs: nnx.Rngs,
    ) -> None:
        first, *later = pools or [1]
        self.encoder = ChannelMix(input_shape[-1], width, rngs, pool=first)
        steps = min_step, max(min_step, max_step)
        system = functools.partial(DiagonalSystem, width, state_size // 2, steps, frequencies, rngs)
        self.blocks = nnx.List(
            [_Block(width, system, 1 + bidirectional, dropout, rngs) for _ in range(depth)]
        )
        sizes = {str(place): size for place, size in enumerate(later[: max(depth - 1, 0)], 1) if size > 1}
        pooling = {place: ChannelMix(width, width, rngs, pool=size) for place, size in sizes.items()}
        self.pools = nnx.Dict(pooling)
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, num_classes, rngs=rngs)

    def __call__(self, inputs: jax.Array, rngs: nnx.Rngs | None = None) -> jax.Array:
        # With channels first, mixing channels and mixing time are both matrix products as they lie.
        x = self.encoder(inputs.transpose(2, 0, 1))
        for place, block in enumerate(self.blocks):
            x = block(self.pools[str(place)](x) if str(place) in self.pools else x, rngs)
        return self.head(self.norm(x.mean(axis=2).T))


class ChannelMix(nnx.Module):
    """A linear layer over the first axis of (channels, B, length), and over `pool` steps at a time."""

    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs, *, pool: int = 1) -> None:
        self.kernel = nnx.Param(nnx.initializers.lecun_normal()(rngs.params(), (inputs * pool, outputs)))
        self.bias = nnx.Param(jnp.zeros(outputs))
        self.dtype, self.pool = jnp.float32, pool

    def __call__(self, x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % self.pool)])
        # As a plain matrix, or on a CPU the gradient would spend half of a step on transposing it.
        columns = jnp.moveaxis(x.reshape(len(x), -1, self.pool), 2, 0).reshape(len(x) * self.pool, -1)
        mixed = self.kernel[...].T.astype(self.dtype) @ columns.astype(self.dtype) + self.bias[...][:, None]
        return mixed.reshape(len(mixed), x.shape[1], -1)


class _Block(nnx.Module):
    def __init__(
        self,
        width: int,
        system: Callable[[], DiagonalSystem],
        directions: int,
        dropout: float,
        rngs: nnx.Rngs,
    ) -> None:
        self.norm = nnx.BatchNorm(width, axis=0, momentum=0.9, rngs=rngs)
        self.dynamics = nnx.List([system() for _ in range(directions)])
        self.skip = nnx.Param(rngs.params.normal((width, 1, 1)))
        self.dropout = nnx.Dropout(dropout, broadcast_dims=(2,))
        self.value, self.gate = ChannelMix(width, width, rngs), ChannelMix(width, width, rngs)

    def __call__(self, x: jax.Array, rngs: nnx.Rngs | None) -> jax.Array:
        y = responses(self.norm(x), self.skip[...], *self.dynamics)
        y = self.dropout(nnx.gelu(y), rngs=rngs)
        return x + self.value(y) * nnx.sigmoid(self.gate(y))
