"""What `forks` imports once for all of its processes, and what none of them may import."""

import gc
import importlib
import sys

BLOCKED = ["tensorflow", "tensorflow_datasets", "keras"]

gc.disable()
sys.modules.update(dict.fromkeys(BLOCKED))
for name in ("flax.nnx", "optax", "orbax.checkpoint", "matplotlib.figure", "input_pipeline"):
    importlib.import_module(name)
gc.freeze()
