"""Defines a diagonal state-space model for long sequences: S4D (Gu et al. 2022).

Its linear systems run in chunks of steps: matrix products within each chunk, and a scan between chunks.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

# By default a TPU rounds a float32 product's inputs to bfloat16, and a GPU to TF32. A slow mode's powers
# differ from one step to the next by less than either can hold.
_matmul = functools.partial(jnp.matmul, precision="highest")


class StateSpaceModel(nnx.Module):
    """A classifier for long sequences, based on the diagonal state-space model S4D (Gu et al. 2022).

    `model(inputs, rngs)` takes floats of shape `(B, length, features)`, and returns logits of shape
    `(B, num_classes)`. It needs `rngs` only for dropout. The linear systems always use full float32
    precision.

    If your own loop shards the batch over all devices of a mesh, call `model.train(data_parallel_mesh=mesh)`.
    The devices then exchange far less data. The built-in training loop does that for you.

    Args:
        input_shape: The `(length, features)` of one sequence.
        num_classes: The number of logits.
        width: The number of channels. Each has its own linear system.
        depth: The number of residual blocks.
        state_size: The number of real values in each system's state, which is twice the number of its complex
            modes.
        bidirectional: Whether a second system reads the sequence backwards.
        min_step: The smallest initial time step. Its inverse is about the length of the longest memory.
        dropout: The fraction of channels that is dropped in each block.
        max_step: The largest initial time step.
        frequencies: How the modes are initialized: `"inverse"` as in S4D-Inv, or `"linear"` as in S4D-Lin.
        pools: For each of the first blocks, the number of neighbouring steps that a linear layer merges into
            one before that block. The default keeps every step.
        rngs: The random keys for the initial weights.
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
        directions = 2 if bidirectional else 1
        self.blocks = nnx.List([_Block(width, system, directions, dropout, rngs) for _ in range(depth)])
        sizes = {str(index): size for index, size in enumerate(later[: max(depth - 1, 0)], 1) if size > 1}
        pooling = {index: ChannelMix(width, width, rngs, pool=size) for index, size in sizes.items()}
        self.pools = nnx.Dict(pooling)
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, num_classes, rngs=rngs)

    def __call__(self, inputs: jax.Array, rngs: nnx.Rngs | None = None) -> jax.Array:
        # With channels first, mixing channels and mixing time are both matrix products without a transpose.
        x = self.encoder(inputs.transpose(2, 0, 1))
        for index, block in enumerate(self.blocks):
            x = block(self.pools[str(index)](x) if str(index) in self.pools else x, rngs)
        return self.head(self.norm(x.mean(axis=2).T))


class ChannelMix(nnx.Module):
    """Applies a linear layer over the first axis of (channels, B, length), and over each `pool` steps."""

    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs, *, pool: int = 1) -> None:
        self.kernel = nnx.Param(nnx.initializers.lecun_normal()(rngs.params(), (inputs * pool, outputs)))
        self.bias = nnx.Param(jnp.zeros(outputs))
        self.dtype, self.pool = jnp.float32, pool

    def __call__(self, x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % self.pool)])
        # Flatten to a plain matrix. Otherwise a CPU would spend half of a step transposing the gradient.
        columns = jnp.moveaxis(x.reshape(len(x), -1, self.pool), 2, 0).reshape(len(x) * self.pool, -1)
        mixed = self.kernel[...].T.astype(self.dtype) @ columns.astype(self.dtype) + self.bias[...][:, None]
        return mixed.reshape(len(mixed), x.shape[1], -1)


class _Block(nnx.Module):
    def __init__(
        self,
        width: int,
        system: Callable[[], "DiagonalSystem"],
        directions: int,
        dropout: float,
        rngs: nnx.Rngs,
    ) -> None:
        self.norm = nnx.BatchNorm(width, axis=0, momentum=0.9, rngs=rngs)
        self.dynamics = nnx.List([system() for _ in range(directions)])
        self.skip = nnx.Param(rngs.params.normal((width, 1, 1)))
        self.dropout = nnx.Dropout(dropout, broadcast_dims=(2,))
        self.value, self.gate = ChannelMix(width, width, rngs), ChannelMix(width, width, rngs)
        self.data_parallel_mesh: Mesh | None = None

    def __call__(self, x: jax.Array, rngs: nnx.Rngs | None) -> jax.Array:
        y = _responses_on_each_device(self.data_parallel_mesh, self.norm(x), self.skip[...], *self.dynamics)
        y = self.dropout(nnx.gelu(y), rngs=rngs)
        return x + self.value(y) * nnx.sigmoid(self.gate(y))


class Chunk(NamedTuple):
    """The matrices that advance each channel's system by one chunk of steps.

    A state is stored as its real parts followed by its imaginary parts.

    Attributes:
        within: Maps the chunk's inputs to its outputs.
        into: Maps its inputs to the state that leaves it.
        out_of: Maps the state that enters it to its outputs.
        decay: The complex factors from the state that enters to the state that leaves.
    """

    within: jax.Array
    into: jax.Array
    out_of: jax.Array
    decay: jax.Array

    def backwards(self) -> "Chunk":
        return Chunk(self.within.mT, self.into[:, ::-1], self.out_of[..., ::-1], self.decay)


class DiagonalSystem(nnx.Module):
    """A linear system for each channel, with a diagonal state matrix.

    It computes state[t] = exp(rate) * state[t - 1] + u[t], and y[t] = Re(weight . state[t]).
    """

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
        """Returns the rate and the weight, with the input held constant over each step."""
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
    """Returns `skip * u` plus the systems' outputs, for inputs `u` of shape (width, B, length)."""
    width, count, length = u.shape
    size = min(length, 2 << math.ceil(math.log2(length) / 2))
    inputs = jnp.pad(u, [(0, 0), (0, 0), (0, -length % size)]).reshape(width, -1, size)
    chunks = [forwards.chunk(size)]
    if backwards:
        chunks.append(backwards.chunk(size).backwards())
    outputs = _matmul(inputs, sum(chunk.within for chunk in chunks) + skip * jnp.eye(size))
    for chunk, reverse in zip(chunks, (False, True), strict=False):
        added = _matmul(inputs, chunk.into).reshape(width, count, -1, chunk.into.shape[-1])
        entering = _entering_states(added, chunk.decay, reverse)
        outputs += _matmul(entering.reshape(width, inputs.shape[1], -1), chunk.out_of)
    return outputs.reshape(width, count, -1)[..., :length]


def _responses_on_each_device(mesh: Mesh | None, u: jax.Array, *parameters: Any) -> jax.Array:
    """Returns `responses`, such that several devices sum only the gradients of the parameters.

    Left to itself, the compiler sums those of the chunks' matrices, which are up to a hundred times as large.
    """
    if mesh is None or mesh.size == 1 or u.shape[1] % mesh.size:
        return responses(u, *parameters)
    by_examples = jax.P(None, mesh.axis_names)
    specs = by_examples, *[jax.P()] * len(parameters)
    # With `check_vma`, JAX would place the sum where the compiler does.
    mapped = jax.shard_map(responses, mesh=mesh, in_specs=specs, out_specs=by_examples, check_vma=False)
    return mapped(u, *parameters)


def _entering_states(added: jax.Array, decay: jax.Array, reverse: bool) -> jax.Array:
    """Returns the state that enters each chunk, given what each adds. Both are (width, B, chunks, state)."""

    def carry(state: jax.Array, added: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _as_real(jax.lax.complex(*jnp.split(state, 2, axis=-1)) * decay) + added, state

    _, states = jax.lax.scan(
        carry, jnp.zeros_like(added[:, :, 0]), jnp.moveaxis(added, 2, 0), reverse=reverse
    )
    return jnp.moveaxis(states, 0, 2)


def _as_real(values: jax.Array) -> jax.Array:
    return jnp.concatenate([values.real, values.imag], axis=-1)
