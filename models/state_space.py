"""A diagonal state-space model for long sequences: S4D (Gu et al. 2022)."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

# By default a TPU rounds a float32 product's inputs to bfloat16, and a GPU to TF32. A slow mode's powers
# differ from one step to the next by less than either can hold.
_matmul = functools.partial(jnp.matmul, precision="highest")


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
        rngs: nnx.Rngs,
    ) -> None:
        self.encoder = ChannelMix(input_shape[-1], width, rngs)
        self.blocks = nnx.List(
            [_Block(width, state_size // 2, 1 + bidirectional, min_step, dropout, rngs) for _ in range(depth)]
        )
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, num_classes, rngs=rngs)

    def __call__(self, inputs: jax.Array, rngs: nnx.Rngs | None = None) -> jax.Array:
        # With channels first, mixing channels and mixing time are both matrix products as they lie.
        x = self.encoder(inputs.transpose(2, 0, 1))
        for block in self.blocks:
            x = block(x, rngs)
        return self.head(self.norm(x.mean(axis=2).T))


class ChannelMix(nnx.Module):
    """A linear layer over the first axis."""

    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.kernel = nnx.Param(nnx.initializers.lecun_normal()(rngs.params(), (inputs, outputs)))
        self.bias = nnx.Param(jnp.zeros(outputs))
        self.dtype = jnp.float32

    def __call__(self, x: jax.Array) -> jax.Array:
        mixed = jnp.tensordot(self.kernel[...].T.astype(self.dtype), x.astype(self.dtype), 1)
        return mixed + self.bias[...][:, None, None]


class _Block(nnx.Module):
    def __init__(
        self, width: int, modes: int, directions: int, min_step: float, dropout: float, rngs: nnx.Rngs
    ) -> None:
        self.norm = nnx.BatchNorm(width, axis=0, momentum=0.9, rngs=rngs)
        self.dynamics = nnx.List([DiagonalSystem(width, modes, min_step, rngs) for _ in range(directions)])
        self.skip = nnx.Param(rngs.params.normal((width, 1, 1)))
        self.dropout = nnx.Dropout(dropout, broadcast_dims=(2,))
        self.value, self.gate = ChannelMix(width, width, rngs), ChannelMix(width, width, rngs)

    def __call__(self, x: jax.Array, rngs: nnx.Rngs | None) -> jax.Array:
        u = self.norm(x)
        y = self.skip[...] * u + self.dynamics[0](u)
        if len(self.dynamics) == 2:
            y += self.dynamics[1](u[..., ::-1])[..., ::-1]
        y = self.dropout(nnx.gelu(y), rngs=rngs)
        return x + self.value(y) * nnx.sigmoid(self.gate(y))


class DiagonalSystem(nnx.Module):
    """For each channel: state[t] = exp(rate) * state[t - 1] + u[t], and y[t] = Re(weight . state[t])."""

    def __init__(self, width: int, modes: int, min_step: float, rngs: nnx.Rngs) -> None:
        low, high = math.log(min_step), math.log(0.1)
        self.log_step = nnx.Param(rngs.params.uniform((width, 1), minval=low, maxval=high))
        self.log_decay = nnx.Param(jnp.full((width, modes), math.log(0.5), jnp.float32))
        size = 2 * modes  # the frequencies are those of S4D-Inv
        frequencies = size / math.pi * (size / (2 * jnp.arange(modes) + 1) - 1)
        self.frequency = nnx.Param(jnp.tile(frequencies, (width, 1)))
        self.readout = nnx.Param(rngs.params.normal((2, width, modes)) * 0.5**0.5)

    def discretized(self) -> tuple[jax.Array, jax.Array]:
        """The rate and the weight, with the input held constant over each step."""
        poles = jax.lax.complex(-jnp.exp(self.log_decay[...]), self.frequency[...])
        rate = poles * jnp.exp(self.log_step[...])
        return rate, 2 * jax.lax.complex(*self.readout[...]) * jnp.expm1(rate) / poles

    def __call__(self, u: jax.Array) -> jax.Array:
        """Runs over (width, B, length) in chunks: matrix products within each, a short scan between."""
        width, count, length = u.shape
        size = 1 << math.ceil(math.log2(length) / 2)
        chunks = jnp.pad(u, [(0, 0), (0, 0), (0, -length % size)]).reshape(width, -1, size)
        rate, weight = self.discretized()
        powers = jnp.exp(rate[:, None] * jnp.arange(size + 1)[:, None])  # (width, size + 1, modes)

        response = (weight[:, None] * powers[:, :size]).sum(axis=-1).real
        lags = jnp.arange(size) - jnp.arange(size)[:, None]
        within = _matmul(chunks, jnp.where(lags >= 0, response[:, lags], 0))

        def carry(state: jax.Array, added: jax.Array) -> tuple[jax.Array, jax.Array]:
            real, imaginary = jnp.split(state, 2, axis=-1)
            return _as_real(jax.lax.complex(real, imaginary) * powers[:, size:]) + added, state

        added = _matmul(chunks, _as_real(powers[:, size - 1 :: -1]))
        added = added.reshape(width, count, -1, 2 * rate.shape[1])
        _, entering = jax.lax.scan(carry, jnp.zeros_like(added[:, :, 0]), jnp.moveaxis(added, 2, 0))
        entering = jnp.moveaxis(entering, 0, 2).reshape(width, chunks.shape[1], -1)
        from_earlier = _matmul(entering, _as_real((weight[:, None] * powers[:, 1:]).conj()).mT)
        return (within + from_earlier).reshape(width, count, -1)[..., :length]


def _as_real(values: jax.Array) -> jax.Array:
    return jnp.concatenate([values.real, values.imag], axis=-1)
