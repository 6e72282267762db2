"""The parts of CLU that import TensorFlow, once it has been kept quiet and off the accelerators."""

from input_pipeline.support import import_tensorflow

import_tensorflow()

from clu import metric_writers, periodic_actions, profiler  # noqa: E402

__all__ = ["metric_writers", "periodic_actions", "profiler"]
