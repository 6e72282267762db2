"""What the compat modules share: streams of NumPy batches made on this host."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from input_pipeline.loading.export import to_numpy
from input_pipeline.loading.loader import Loader


def on_host() -> Sharding:
    """Returns a sharding on one CPU device, as the original modules leave accelerators to their callers."""
    try:
        device = jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        device = jax.local_devices()[0]
    return NamedSharding(Mesh([device], ("batch",)), PartitionSpec("batch"))


def batch_function(loader: Loader, arrange: Callable[[Any], Any]) -> Callable[[int], Any]:
    """Returns a function that gives `arrange` of the NumPy batch at a step."""
    return lambda step: arrange(to_numpy(loader[step]))
