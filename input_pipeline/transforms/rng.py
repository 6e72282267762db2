"""Gives each step its random numbers, which are the same in NumPy and on every device."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from input_pipeline import hashing
from input_pipeline.transforms.state import Meaning

# An example's key has five words. The first two belong to this visit of the example, and the next two to the
# whole batch. The last is the same at every visit of the example, except for its lowest bit, which
# alternates.
KEY_WORDS = 5


def blank_keys(rows: int = 1) -> np.ndarray:
    """Returns keys for finding out which shapes steps give."""
    return np.zeros((rows, KEY_WORDS), np.uint32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Draws:
    """A batch's randomness: a pytree that is sharded, split and passed to `jit` as the batch is.

    Attributes:
        keys: Each example's key, as uint32 of shape (rows, KEY_WORDS).
        steps_done: The leading steps that the host has applied, and that must not be applied again.
        meaning: The kinds and pixel ranges of the fields after those steps.
    """

    keys: Any
    steps_done: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    meaning: Meaning = dataclasses.field(metadata={"static": True})


class Rng:
    """The random draws of one step. Each has a row for each example, and is a NumPy array if the keys are.

    Draws with different `purpose` strings are independent, and never depend on the order of the calls.
    """

    def __init__(self, keys: Any, identity: str) -> None:
        self.keys, self.identity = keys, identity
        self.xp: Any = np if isinstance(keys, np.ndarray) else jnp

    def _key(self, purpose: str, whole_batch: bool = False) -> hashing.Key:
        key = self.keys[:, 2 * whole_batch], self.keys[:, 2 * whole_batch + 1]
        return hashing.fold(key, *hashing.named_key(f"{self.identity}/{purpose}"))

    def _bits(self, purpose: str, shape: tuple[int, ...], whole_batch: bool = False) -> Any:
        key = self._key(purpose, whole_batch)
        first, second = map(computed_once, key) if shape else key
        counter = self.xp.arange(math.prod(shape), dtype=np.uint32)
        return hashing.bits((first[:, None], second[:, None]), counter).reshape(len(first), *shape)

    def integers(
        self, purpose: str, below: Any, shape: tuple[int, ...] = (), *, whole_batch: bool = False
    ) -> Any:
        """Draws int32 from range(below). With `whole_batch`, every row of a batch gets the same."""
        bits = self._bits(purpose, shape, whole_batch)
        return computed_once((bits % self.xp.asarray(below, np.uint32)).astype(np.int32))

    def alternating(self, purpose: str) -> Any:
        """Draws booleans that are random at an example's first visit, and then change at each visit."""
        first = hashing.bits(hashing.named_key(f"{self.identity}/{purpose}"), self.keys[:, 4] >> 1)
        return computed_once(((first ^ self.keys[:, 4]) & 1).astype(np.int32)) == 1

    def uniform(self, purpose: str, shape: tuple[int, ...] = ()) -> jax.Array:
        """Draws float32 strictly between 0 and 1."""
        values = ((self._bits(purpose, shape) >> 9).astype(np.float32) + 0.5) * np.float32(2**-23)
        return values if shape else computed_once(values)

    def normal(self, purpose: str, shape: tuple[int, ...] = ()) -> jax.Array:
        """Draws float32 from the standard normal distribution."""
        return np.float32(math.sqrt(2)) * jax.lax.erf_inv(2 * self.uniform(purpose, shape) - 1)

    def seeds(self, purpose: str = "key") -> Any:
        """Returns uint32 of shape (rows, 2), to seed a NumPy generator or a kernel for each example."""
        return self.xp.stack(self._key(purpose), axis=-1)

    def example_keys(self) -> jax.Array:
        """Returns a `jax.random` key for each example."""
        return _jax_keys(self._key("key"))

    def batch_key(self) -> jax.Array:
        """Returns one `jax.random` key for the whole batch."""
        return _jax_keys(self._key("key", whole_batch=True))[0]


def computed_once(values: Any) -> Any:
    """Returns `values`, computed ahead of whatever uses them.

    On CPU, XLA fuses a row's hash into the loop over its pixels and repeats it for each, forty
    times slower. It drops optimization barriers before fusing, but it never fuses a sort.
    """
    if isinstance(values, np.ndarray):
        return values

    def through_a_sort(x: jax.Array) -> jax.Array:
        return jax.lax.sort(jnp.stack([x, x], axis=-1), is_stable=False)[..., 0]

    return jax.lax.platform_dependent(values, cpu=through_a_sort, default=lambda x: x)


def _jax_keys(key: hashing.Key) -> jax.Array:
    return jax.random.wrap_key_data(jnp.stack(key, axis=-1), impl="threefry2x32")
