"""Some packages are needed only for certain features, and are imported only when those features are used.

If one is missing, as it may be in a container image, everything else still works. The feature that needs it
raises an error that says what to install.

These packages are installed by default:

| Package | Needed only for |
|---|---|
| `simplejpeg` | Image files |
| `tifffile`, `imagecodecs` | High-bit-depth and float files. PNG and WebP are slower without `imagecodecs` |
| `pyarrow` | Calling `load` on your own files, other than a saved store |
| `clevercsv`, `chardet` | CSV files and other text files |
| `pyyaml` | Hugging Face's data set cards, and YOLO's YAML files |
| `braceexpand` | File patterns |
| `requests`, `huggingface-hub` | Downloading data sets and weights |
| `sentencepiece` | SigLIP's tokenizer |
| `pycocotools` | Scoring a detector |
| `fsspec`, `universal-pathlib`, `obstore` | Buckets |
| `gcsfs` | `gs://` addresses |
| `tensorflow-datasets` | Preparing a TFDS data set, `input_pipeline.compat`, and ImageNet's labels |

These are extras. Install one with a command such as `pip install '.[tf]'`.

| Extra | Package | Needed only for |
|---|---|---|
| `tf` | `tensorflow` | Preparing a TFDS data set, `as_tf_dataset`, and `compat` modules that use tf.data |
| `hdf5` | `h5py` | HDF5 files |
| `s3` | `s3fs` | `s3://` addresses |
| `azure` | `adlfs` | `az://` addresses |
| `beam` | `apache-beam` | `prepare --beam` |

Training does not import TensorFlow even if it is installed, and writes TensorBoard's files with tensorboardX.
Importing the train loop sets `EPATH_USE_TF=0` unless that variable is already set, so that Orbax reaches
buckets through gcsfs.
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
