"""What `forks` imports once for all of its processes."""

import gc
import importlib

import input_pipeline  # noqa: F401

for name in ("flax.nnx", "optax", "orbax.checkpoint", "tensorboard.summary"):
    importlib.import_module(name)
gc.freeze()
