"""Going through a batch in parts, so that only one part's activations are in memory at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from train.tasks.base import Batch


def scan(
    work: Callable[[Any, Batch, jax.Array], tuple[Any, Batch]], carry: Any, batch: Batch, count: int
) -> tuple[Any, Batch]:
    """Calls `work(carry, part, number)` on each part. Returns the last carry, and the rows in their order.

    A part is every `count`-th row, so it is spread over the devices as the batch is, and no row moves.
    """
    parts = jax.tree.map(lambda rows: rows.reshape(-1, count, *rows.shape[1:]).swapaxes(0, 1), batch)
    carry, results = jax.lax.scan(lambda carry, each: work(carry, *each), carry, (parts, jnp.arange(count)))
    return carry, jax.tree.map(lambda rows: rows.swapaxes(0, 1).reshape(-1, *rows.shape[2:]), results)
