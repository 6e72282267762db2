"""The random numbers that one transform may draw for one batch."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from input_pipeline import hashing
from input_pipeline.schema import BYTES, Kind, Range

# Two are the key of this visit of the example, and two the whole batch's. The last is the example's own at
# every visit, but for its lowest bit, which is the visit's.
KEY_WORDS = 5


def blank_keys(rows: int = 1) -> np.ndarray:
    """For finding the shapes that steps give."""
    return np.zeros((rows, KEY_WORDS), np.uint32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Draws:
    """A batch's randomness: a pytree that is sharded, split and passed to `jit` as the batch is."""

    keys: Any  # uint32 (rows, KEY_WORDS)
    # The leading steps that the host has applied, and must not be applied again.
    steps_done: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    roles: tuple[tuple[str, Kind], ...] = dataclasses.field(metadata={"static": True})  # the source's
    full_range: Range | None = dataclasses.field(default=BYTES, metadata={"static": True})  # and its pixels'


class Rng:
    """Keys for one transform. Each draw has a row for each example, in NumPy if the keys are.

    A draw is told apart from its neighbours by its `purpose`, never by the order of calls.
    """

    def __init__(self, keys: Any, identity: str) -> None:
        self.keys, self.identity = keys, identity
        self.xp: Any = np if isinstance(keys, np.ndarray) else jnp

    def _key(self, purpose: str, whole_batch: bool = False) -> hashing.Key:
        key = self.keys[:, 2 * whole_batch], self.keys[:, 2 * whole_batch + 1]
        return hashing.fold(key, *hashing.named_key(f"{self.identity}/{purpose}"))

    def _bits(self, purpose: str, shape: tuple[int, ...], whole_batch: bool = False) -> Any:
        key = self._key(purpose, whole_batch)
        a, b = map(_once, key) if shape else key
        counter = self.xp.arange(math.prod(shape), dtype=np.uint32)
        return hashing.bits((a[:, None], b[:, None]), counter).reshape(len(a), *shape)

    def integers(
        self, purpose: str, below: Any, shape: tuple[int, ...] = (), *, whole_batch: bool = False
    ) -> Any:
        """int32 in range(below). With `whole_batch`, every row of a batch has the same."""
        return _once(
            (self._bits(purpose, shape, whole_batch) % self.xp.asarray(below, np.uint32)).astype(np.int32)
        )

    def alternating(self, purpose: str) -> Any:
        """Booleans that are random at an example's first visit, and then change at each."""
        first = hashing.bits(hashing.named_key(f"{self.identity}/{purpose}"), self.keys[:, 4] >> 1)
        return _once(((first ^ self.keys[:, 4]) & 1).astype(np.int32)) == 1

    def uniform(self, purpose: str, shape: tuple[int, ...] = ()) -> jax.Array:
        """float32 strictly between 0 and 1."""
        values = ((self._bits(purpose, shape) >> 9).astype(np.float32) + 0.5) * np.float32(2**-23)
        return values if shape else _once(values)

    def normal(self, purpose: str, shape: tuple[int, ...] = ()) -> jax.Array:
        return np.float32(math.sqrt(2)) * jax.lax.erf_inv(2 * self.uniform(purpose, shape) - 1)

    def seeds(self) -> Any:
        """uint32 (rows, 2), for a generator of each example's own."""
        return self.xp.stack(self._key("key"), axis=-1)

    def example_keys(self) -> jax.Array:
        """A `jax.random` key for each example."""
        return _jax_keys(self._key("key"))

    def batch_key(self) -> jax.Array:
        """One `jax.random` key for the whole batch."""
        return _jax_keys(self._key("key", whole_batch=True))[0]


def _once(values: Any) -> Any:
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
