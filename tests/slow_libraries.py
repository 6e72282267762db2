"""What `forks` imports once for all of its processes."""

import gc
import importlib

from input_pipeline.support import import_tensorflow

import_tensorflow()
for name in ("clu.metric_writers", "clu.periodic_actions", "cv2", "flax.nnx", "optax", "orbax.checkpoint"):
    importlib.import_module(name)
gc.freeze()
