"""Packages that only some work needs. Some are extras, and a container image may lack any of them."""

import functools
import importlib
from typing import Any

from input_pipeline.base.errors import DataError

# By module: what needs it, and what to give pip.
_NEEDS = {
    "cv2": ("Reading photos", "opencv-python-headless simplejpeg"),
    "simplejpeg": ("Reading photos", "opencv-python-headless simplejpeg"),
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
