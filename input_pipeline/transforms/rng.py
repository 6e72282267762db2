"""The random numbers that one transform may draw for one batch."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from input_pipeline import hashing


class Rng:
    """Keys for one transform. Each draw is an array with a row for each example.

    A draw is told apart from its neighbours by its `purpose`, never by the order of calls.
    """

    def __init__(self, draws: jax.Array, identity: str) -> None:
        self._draws, self._identity = draws, identity

    def _key(self, purpose: str, first_word: int = 0) -> hashing.Key:
        key = self._draws[:, first_word], self._draws[:, first_word + 1]
        return hashing.fold(key, *hashing.named_key(f"{self._identity}/{purpose}"))

    def _bits(self, purpose: str, shape: tuple[int, ...]) -> jax.Array:
        a, b = map(_once, self._key(purpose)) if shape else self._key(purpose)
        counter = jnp.arange(math.prod(shape), dtype=jnp.uint32)
        return hashing.bits((a[:, None], b[:, None]), counter).reshape(len(a), *shape)

    def integers(self, purpose: str, below: int | jax.Array) -> jax.Array:
        """int32 in range(below)."""
        return _once((self._bits(purpose, ()) % jnp.asarray(below, jnp.uint32)).astype(jnp.int32))

    def uniform(self, purpose: str, shape: tuple[int, ...] = ()) -> jax.Array:
        """float32 strictly between 0 and 1."""
        return ((self._bits(purpose, shape) >> 9).astype(jnp.float32) + 0.5) * np.float32(2**-23)

    def normal(self, purpose: str, shape: tuple[int, ...] = ()) -> jax.Array:
        return np.float32(math.sqrt(2)) * jax.lax.erf_inv(2 * self.uniform(purpose, shape) - 1)

    def example_keys(self) -> jax.Array:
        """A `jax.random` key for each example."""
        return _jax_keys(self._key("key"))

    def batch_key(self) -> jax.Array:
        """One `jax.random` key for the whole batch."""
        return _jax_keys(self._key("key", first_word=2))[0]


def _once(values: jax.Array) -> jax.Array:
    """Returns `values`, computed ahead of whatever uses them.

    On CPU, XLA fuses a row's hash into the loop over its pixels and repeats it for each, forty
    times slower. It drops optimization barriers before fusing, but it never fuses a sort.
    """

    def through_a_sort(x: jax.Array) -> jax.Array:
        return jax.lax.sort(jnp.stack([x, x], axis=-1), is_stable=False)[..., 0]

    return jax.lax.platform_dependent(values, cpu=through_a_sort, default=lambda x: x)


def _jax_keys(key: hashing.Key) -> jax.Array:
    return jax.random.wrap_key_data(jnp.stack(key, axis=-1), impl="threefry2x32")
