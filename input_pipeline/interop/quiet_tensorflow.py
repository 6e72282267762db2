"""Importing TensorFlow without its start-up noise, and without letting it take the accelerators."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from input_pipeline.base.packages import require


def import_tensorflow(*, always_hide_gpus: bool = True) -> Any:
    """Without `always_hide_gpus`, a program that has imported TensorFlow itself keeps its GPUs."""
    hide_gpus = always_hide_gpus or "tensorflow" not in sys.modules
    with _native_stderr_silenced():
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        tf = require("tensorflow")
        if hide_gpus:
            with contextlib.suppress(RuntimeError):  # it has already started on them
                tf.config.set_visible_devices([], "GPU")
    return tf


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
