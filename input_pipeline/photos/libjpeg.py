"""Finding libjpeg-turbo's C functions in the copy that Pillow has loaded, for loops/libjpeg.py to call."""

import ctypes
import functools
import sys

import numpy as np

# By the interface that it was built with: the version and the size that jpeg_CreateDecompress checks.
_INTERFACES = {"6.2": (62, 632), "8.0": (80, 656)}
_FUNCTIONS = (
    "std_error",
    "CreateDecompress",
    "mem_src",
    "read_header",
    "has_multiple_scans",
    "start_decompress",
    "read_scanlines",
    "finish_decompress",
    "destroy_decompress",
)


@functools.cache
def find_library() -> np.ndarray | str:
    """The version, the size and each function's address; or else why they cannot be had."""
    from PIL import features

    if sys.platform == "win32":
        return "Pillow hides its libjpeg on Windows"
    interface = _INTERFACES.get(features.version_codec("jpg") or "")
    if not (interface and features.check_feature("libjpeg_turbo")):
        return "this Pillow was not built with libjpeg-turbo"
    try:  # a search in Pillow's module goes on through the libraries that it links to
        library = ctypes.CDLL(sys.modules["PIL._imaging"].__file__)
        functions = [ctypes.cast(library[f"jpeg_{name}"], ctypes.c_void_p).value for name in _FUNCTIONS]
    except (OSError, AttributeError):
        return "this Pillow does not export libjpeg-turbo's functions"
    return np.array([*interface, *functions], np.int64)
