"""Image files that hold more than 8 bits or three bands, read without losing any."""

import io
import math
from typing import Any

import numpy as np

from input_pipeline.base.packages import require

MOST_VALUES = 360_000_000  # three for each pixel of the largest photo
TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PNG, NPY = b"\x89PNG", b"\x93NUMPY"
_PNG_BITS_AT = 24


def is_16_bit_png(data: Any) -> bool:
    return bytes(data[: len(PNG)]) == PNG and bytes(data[_PNG_BITS_AT : _PNG_BITS_AT + 1]) == b"\x10"


def tiff_pixels(data: Any) -> np.ndarray:
    """(H, W, C), whether its bands are interleaved, planes or pages."""
    require("imagecodecs")
    with require("tifffile").TiffFile(io.BytesIO(data)) as file:
        series = file.series[0]
        alike = [each for each in file.series if each.shape == series.shape]  # pages that were appended
        _check_size((len(alike), *series.shape))
        if series.keyframe.photometric.name not in ("MINISBLACK", "RGB"):
            raise NotImplementedError(f"its colours are {series.keyframe.photometric.name}, not gray or RGB")
        pixels, axes = np.stack([each.asarray(maxworkers=1) for each in alike]), f"Q{series.axes}"
    pixels = np.moveaxis(pixels, (axes.index("Y"), axes.index("X")), (0, 1))
    return pixels.reshape(*pixels.shape[:2], -1)


def npy_array(data: Any) -> np.ndarray:
    _check_size(npy_header(io.BytesIO(data))[0])
    return np.load(io.BytesIO(data), allow_pickle=False)


def npy_header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether it is in Fortran's order, and the dtype. The file is left at the first value."""
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    return getattr(np.lib.format, f"read_array_header_{1 if is_first_version else 2}_0")(file)


def _check_size(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MOST_VALUES:
        raise OverflowError(f"its header claims more than the limit of {MOST_VALUES:,} values")
