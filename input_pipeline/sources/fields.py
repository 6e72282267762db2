"""The rules for fields: what a user's data must look like, and what a batch makes of it."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from PIL import Image

from input_pipeline.base.errors import DataError
from input_pipeline.base.schema import Rows, looks_channels_first
from input_pipeline.photos.viewing import viewed_pixels

PIXEL_TYPES = ("uint8", "uint16", "int16", "float16", "float32")

_log = logging.getLogger(__name__)


def standard_fields(values: Mapping[str, Any]) -> Rows:
    """Checks a user's stacked fields, frees the reserved names and gives images a channel axis."""
    if "mask" in values:
        raise ValueError(
            "The field name 'mask' is reserved for marking padded rows. Rename yours, for example: "
            "data['segmentation'] = data.pop('mask')."
        )
    if "id" in values and "source_id" in values:
        raise ValueError("A source's 'id' becomes 'source_id', which this one also has. Rename one.")
    rows = {"source_id" if name == "id" else name: _as_array(name, value) for name, value in values.items()}
    if "image" in rows:
        rows["image"] = standard_images(rows["image"])
    return rows


def _as_array(name: str, value: Any) -> np.ndarray:
    if name == "image" and isinstance(value, list | tuple):
        value = [as_pixels(each) if isinstance(each, Image.Image) else each for each in value]
    try:
        array = np.asarray(value)
    except ValueError:
        raise DataError(f"The examples' {name!r} values differ in shape. Bring them to one.") from None
    if array.ndim == 0:
        raise ValueError(f"{name!r} is a single value. Give one for each example.")
    return array


def as_pixels(image: Image.Image) -> np.ndarray:
    """Its own array would hold a palette's indices, or inks. Gray stays one channel."""
    if image.mode in ("I", "F"):
        raise ValueError(
            f"A Pillow image of mode {image.mode} has no set range. Convert it to uint8 on 0 to 255, "
            "or give np.asarray(image) and pixel_range."
        )
    if image.mode.startswith("I;16"):
        _say_once(
            "A 16-bit image keeps its upper 8 bits. To keep all, give np.asarray(image) and pixel_range."
        )
    return viewed_pixels(image, keep_gray=True)


@functools.cache
def _say_once(warning: str) -> None:
    _log.warning(warning)


def standard_images(images: np.ndarray) -> np.ndarray:
    if images.dtype.name not in PIXEL_TYPES:
        raise ValueError(
            f"'image' must be uint8 on 0 to 255, or {', '.join(PIXEL_TYPES[1:])}; not {images.dtype}. "
            "Convert it with astype, or give the field another name to pass it through."
        )
    if images.ndim == 3:
        return images[..., None]
    if images.ndim != 4:
        raise ValueError(f"Each 'image' must be (H, W, C) or (H, W), not {images.shape[1:]}. Reshape it.")
    if images.shape[1] in (1, 3) and min(images.shape[2:]) > 4 and images.shape[2] == images.shape[3]:
        raise ValueError(
            f"'image' of shape {images.shape[1:]} has its channels first. Move them last: "
            "x.transpose(0, 2, 3, 1)."
        )
    return images


def doubt_layout(shape: tuple[int, ...], *, made_rgb: bool = False) -> None:
    """Warns of an image's shape that could be meant, but seldom is."""
    if looks_channels_first(shape):
        message = "'image' of shape %s is taken to have %d channels. If they are first, move them last."
        _log.warning(f"{message} For one image, that is x.transpose(1, 2, 0).", shape, shape[2])
    elif made_rgb and shape[2] not in (1, 3):
        message = (
            "Photos of mixed sizes are RGB, so of the %d channels of 'image' only the first %d are kept."
        )
        _log.warning(
            f"{message} If the last is alpha, give Pillow images.", shape[2], 3 if shape[2] > 3 else 1
        )


def is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind == "b" or bool(jax.dtypes.issubdtype(dtype, np.number))


def batch_dtype(name: str, dtype: np.dtype) -> np.dtype:
    """The type that devices will hold."""
    if dtype.kind in "iu" and name.endswith("label"):
        return np.dtype(np.int32)
    return jax.dtypes.canonicalize_dtype(dtype.newbyteorder("="))


def for_batch(name: str, values: np.ndarray) -> np.ndarray:
    """Casts to `batch_dtype`, refusing integers that would wrap round."""
    is_integer, dtype = values.dtype.kind in "iu", batch_dtype(name, values.dtype)
    cast = values.astype(dtype, copy=False)
    if is_integer and cast is not values and not np.array_equal(cast, values):
        raise DataError(
            f"{name!r} holds {values[cast != values][0]}, which does not fit a batch's {dtype}. "
            "Renumber it, or keep it outside the source and look it up by 'id'."
        )
    return cast
