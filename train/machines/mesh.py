"""The one mesh of a run, for its loaders and its model: rows are split, and with `fsdp` weights too."""

from typing import Any

import jax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def replicated() -> NamedSharding:
    return NamedSharding(Mesh(jax.devices(), ("batch",)), PartitionSpec())


def by_rows() -> NamedSharding:
    return replicated().update(spec=PartitionSpec("batch"))


def sharded(array: Any) -> NamedSharding:
    """Cuts the longest axis that the devices divide. An array that has none stays whole on each."""
    whole = replicated()
    lengths = [length if length % whole.mesh.size == 0 else 0 for length in array.shape]
    if not any(lengths):
        return whole
    return whole.update(spec=PartitionSpec(*[None] * lengths.index(max(lengths)), "batch"))


def split(rows: Any) -> Any:
    """Under `jit`: has each device work on its share of the rows."""
    return jax.lax.with_sharding_constraint(rows, by_rows())


def whole(tree: Any) -> Any:
    """Under `jit`: gives every device all of a result."""
    return jax.lax.with_sharding_constraint(tree, replicated())


def to_host(tree: Any) -> Any:
    """Whole NumPy arrays. Every process must call it, as rows may have to come from the others."""

    def fetch(array: Any) -> Any:
        if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
            return multihost_utils.process_allgather(array, tiled=True)
        return jax.device_get(array)

    return jax.tree.map(fetch, tree)
