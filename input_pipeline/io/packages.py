"""Imports the packages that only some work needs, and says what to install if one is missing.

Some of them are extras, and a container image may lack any of them.
"""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from input_pipeline.schema import DataError

# For each module: the work that needs it, and the arguments for `pip install`.
_NEEDS = {
    "simplejpeg": ("Reading photos", "simplejpeg"),
    "tifffile": ("Reading high-bit-depth or float images", "tifffile imagecodecs"),
    "imagecodecs": ("Reading high-bit-depth or float images", "tifffile imagecodecs"),
    "pyarrow": ("Reading your own files", "pyarrow"),
    "pyarrow.compute": ("Reading your own files", "pyarrow"),
    "pyarrow.parquet": ("Reading Parquet", "pyarrow"),
    "yaml": ("Reading a data set card", "pyyaml"),
    "h5py": ("Reading HDF5 (the extra [hdf5])", "h5py"),
    "chardet": ("Reading a text file", "chardet"),
    "clevercsv": ("Reading a CSV file", "clevercsv"),
    "braceexpand": ("Expanding a file pattern", "braceexpand"),
    "requests": ("Downloading", "requests"),
    "urllib3": ("Downloading", "requests"),
    "upath": ("Using a bucket", "universal-pathlib"),
    "fsspec": ("Using a bucket", "fsspec"),
    "fsspec.asyn": ("Using a bucket", "fsspec"),
    "obstore.store": ("Reading a store in a bucket", "obstore"),
    "obstore.exceptions": ("Reading a store in a bucket", "obstore"),
    "gcsfs": ("Using a gs:// path", "gcsfs"),
    "s3fs": ("Using an s3:// path (the extra [s3])", "s3fs"),
    "adlfs": ("Using an az:// path (the extra [azure])", "adlfs"),
    "aiohttp": ("Using an https:// path", "aiohttp"),
    "huggingface_hub": ("Using the Hugging Face hub", "huggingface-hub"),
    "sentencepiece": ("SigLIP's tokenizer", "sentencepiece"),
    "apache_beam": ("prepare --beam (the extra [beam])", "'apache-beam[gcp]'"),
    "apache_beam.runners.dataflow.internal.apiclient": (
        "Running on Dataflow (the extra [beam])",
        "'apache-beam[gcp]'",
    ),
    "tensorflow": ("Using TFDS, tf.data or compat (the extra [tf])", "tensorflow"),
    "tensorflow_datasets": ("Preparing a TFDS data set", "tensorflow-datasets importlib-resources"),
}


class MissingPackageError(DataError, ImportError):
    """A package cannot be imported. As a `DataError`, it is reported in one line on the command line."""


@functools.cache
def require(module: str) -> Any:
    """Imports and returns a module that is listed in `_NEEDS`, or raises MissingPackageError."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        work, packages = _NEEDS[module]
        raise MissingPackageError(
            f"{work} needs {module}, which cannot be imported ({error}). Run: pip install {packages}"
        ) from error


def import_tensorflow(*, always_hide_gpus: bool = True) -> Any:
    """Imports and returns TensorFlow, without its start-up messages and without letting it take the GPUs.

    Args:
        always_hide_gpus: If False, a program that has already imported TensorFlow itself keeps its GPUs.
    """
    hide_gpus = always_hide_gpus or "tensorflow" not in sys.modules
    with _silence_native_stderr():
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        tf = require("tensorflow")
        if hide_gpus:
            with contextlib.suppress(RuntimeError):  # TensorFlow has already initialized them.
                tf.config.set_visible_devices([], "GPU")
    return tf


@contextlib.contextmanager
def _silence_native_stderr() -> Iterator[None]:
    """Discards stderr, because TensorFlow reports missing GPU drivers before any log setting applies."""
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("w") as devnull:
            os.dup2(devnull.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
