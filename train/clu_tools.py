"""The parts of CLU that import TensorFlow, with TensorFlow kept quiet and off the accelerators."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def _native_stderr_silenced() -> Iterator[None]:
    """TensorFlow reports the GPU drivers it cannot find before any log setting applies."""
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


with _native_stderr_silenced():
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow as tf
    from clu import metric_writers, periodic_actions, profiler

    with contextlib.suppress(RuntimeError):  # a program that already uses TensorFlow has made its choice
        tf.config.set_visible_devices([], "GPU")

__all__ = ["metric_writers", "periodic_actions", "profiler"]
