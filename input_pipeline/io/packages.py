"""Importing TensorFlow without its start-up noise, and without letting it take the accelerators."""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from input_pipeline.schema import DataError

# Packages that only some work needs. Some are extras, and a container image may lack any of them.


# By module: what needs it, and what to give pip.
_NEEDS = {
    "simplejpeg": ("Reading photos", "simplejpeg"),
    "tifffile": ("Reading deep images", "tifffile imagecodecs"),
    "imagecodecs": ("Reading deep images", "tifffile imagecodecs"),
    "pyarrow": ("Reading your own files", "pyarrow"),
    "pyarrow.compute": ("Reading your own files", "pyarrow"),
    "pyarrow.parquet": ("Reading Parquet", "pyarrow"),
    "yaml": ("Reading a data set card", "pyyaml"),
    "h5py": ("Reading HDF5 (the extra [hdf5])", "h5py"),
    "chardet": ("Reading a text file", "chardet"),
    "clevercsv": ("Reading a list", "clevercsv"),
    "braceexpand": ("A pattern of files", "braceexpand"),
    "requests": ("Downloading", "requests"),
    "urllib3": ("Downloading", "requests"),
    "fsspec": ("A bucket", "fsspec gcsfs"),
    "fsspec.asyn": ("A bucket", "fsspec gcsfs"),
    "apache_beam": ("prepare --beam", "'flax-input-pipeline[beam]'"),
    "gcsfs": ("A gs:// path", "gcsfs"),
    "tensorflow": ("Using TFDS, tf.data or compat (the extra [tf])", "tensorflow"),
    "tensorflow_datasets": ("Preparing a TFDS data set", "tensorflow-datasets importlib-resources"),
}


class MissingPackageError(DataError, ImportError):
    """A `DataError`, so that our commands give it one line."""


@functools.cache
def require(module: str) -> Any:
    """Imports it, or says what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        work, packages = _NEEDS[module]
        raise MissingPackageError(
            f"{work} needs {module}, which cannot be imported ({error}). Run: pip install {packages}"
        ) from error


# Importing TensorFlow without its start-up noise, and without letting it take the accelerators.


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
