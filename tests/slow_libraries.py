"""What `forks` imports once for all of its processes."""

import gc
import importlib

for name in (
    "flax.nnx",
    "optax",
    "orbax.checkpoint",
    "clu.metric_writers",
    "clu.periodic_actions",
    "tests.forks",
):
    importlib.import_module(name)
gc.freeze()
