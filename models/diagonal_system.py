"""The linear systems of a state-space model, run in chunks as matrix products."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

# By default a TPU rounds a float32 product's inputs to bfloat16, and a GPU to TF32. A slow mode's powers
# differ from one step to the next by less than either can hold.
_matmul = functools.partial(jnp.matmul, precision="highest")


class Chunk(NamedTuple):
    """What a system does to some steps, for each channel. A state is its real parts, then its imaginary."""

    within: jax.Array  # from the steps' inputs to their outputs
    into: jax.Array  # from their inputs to the state that leaves
    out_of: jax.Array  # from the state that enters to their outputs
    decay: jax.Array  # complex: from the state that enters to the one that leaves

    def backwards(self) -> "Chunk":
        return Chunk(self.within.mT, self.into[:, ::-1], self.out_of[..., ::-1], self.decay)


class DiagonalSystem(nnx.Module):
    """For each channel: state[t] = exp(rate) * state[t - 1] + u[t], and y[t] = Re(weight . state[t])."""

    def __init__(
        self, width: int, modes: int, steps: Sequence[float], frequencies: str, rngs: nnx.Rngs
    ) -> None:
        low, high = map(math.log, steps)
        self.log_step = nnx.Param(rngs.params.uniform((width, 1), minval=low, maxval=high))
        self.log_decay = nnx.Param(jnp.full((width, modes), math.log(0.5), jnp.float32))
        size, numbers = 2 * modes, jnp.arange(modes, dtype=jnp.float32)
        starts = {"inverse": size / math.pi * (size / (2 * numbers + 1) - 1), "linear": math.pi * numbers}
        if frequencies not in starts:
            raise ValueError(f"frequencies must be one of {list(starts)}, not {frequencies!r}.")
        self.frequency = nnx.Param(jnp.tile(starts[frequencies], (width, 1)))
        self.readout = nnx.Param(rngs.params.normal((2, width, modes)) * 0.5**0.5)

    def discretized(self) -> tuple[jax.Array, jax.Array]:
        """The rate and the weight, with the input held constant over each step."""
        poles = jax.lax.complex(-jnp.exp(self.log_decay[...]), self.frequency[...])
        rate = poles * jnp.exp(self.log_step[...])
        return rate, 2 * jax.lax.complex(*self.readout[...]) * jnp.expm1(rate) / poles

    def chunk(self, size: int) -> Chunk:
        rate, weight = self.discretized()
        powers = jnp.exp(rate[:, None] * jnp.arange(size + 1)[:, None])  # (width, size + 1, modes)
        outputs = weight[:, None] * powers
        # Rows that are one shorter than the period shift by one each, which makes a Toeplitz matrix.
        periods = jnp.tile(jnp.pad(outputs[:, :size].sum(axis=-1).real, [(0, 0), (0, size)]), size)
        within = periods[:, :-size].reshape(-1, size, 2 * size - 1)[..., :size]
        into, out_of = _as_real(powers[:, size - 1 :: -1]), _as_real(outputs[:, 1:].conj()).mT
        return Chunk(within, into, out_of, powers[:, size:])


def responses(
    u: jax.Array, skip: jax.Array, forwards: DiagonalSystem, backwards: DiagonalSystem | None = None
) -> jax.Array:
    """`skip * u` and the systems' outputs, over (width, B, length): products in chunks, a scan between."""
    width, count, length = u.shape
    size = min(length, 2 << math.ceil(math.log2(length) / 2))
    inputs = jnp.pad(u, [(0, 0), (0, 0), (0, -length % size)]).reshape(width, -1, size)
    chunks = [forwards.chunk(size), *([backwards.chunk(size).backwards()] if backwards else [])]
    outputs = _matmul(inputs, sum(chunk.within for chunk in chunks) + skip * jnp.eye(size))
    for reverse, chunk in enumerate(chunks):
        added = _matmul(inputs, chunk.into).reshape(width, count, -1, chunk.into.shape[-1])
        entering = _entering(added, chunk.decay, bool(reverse))
        outputs += _matmul(entering.reshape(width, inputs.shape[1], -1), chunk.out_of)
    return outputs.reshape(width, count, -1)[..., :length]


def _entering(added: jax.Array, decay: jax.Array, reverse: bool) -> jax.Array:
    """The state that enters each chunk, from what each adds: (width, B, chunks, state)."""

    def carry(state: jax.Array, added: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _as_real(jax.lax.complex(*jnp.split(state, 2, axis=-1)) * decay) + added, state

    _, states = jax.lax.scan(
        carry, jnp.zeros_like(added[:, :, 0]), jnp.moveaxis(added, 2, 0), reverse=reverse
    )
    return jnp.moveaxis(states, 0, 2)


def _as_real(values: jax.Array) -> jax.Array:
    return jnp.concatenate([values.real, values.imag], axis=-1)
