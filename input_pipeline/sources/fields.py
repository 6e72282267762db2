"""The rules for fields: what a user's data must look like, and what a batch makes of it."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from PIL import Image

from input_pipeline.base.errors import DataError
from input_pipeline.base.parallel import ranges
from input_pipeline.base.schema import Rows, looks_channels_first
from input_pipeline.photos.causes import lost_depth
from input_pipeline.photos.check import orientation_of
from input_pipeline.photos.decode import upright
from input_pipeline.photos.viewing import viewed_pixels

PIXEL_TYPES = ("uint8", "uint16", "int16", "float16", "float32")
_VALUES_PER_LOOK = 1 << 24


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
    """Returns a Pillow image as a viewer shows it: upright, and in RGB unless it is gray."""
    if image.mode in ("I", "F") or lost_depth(image):
        raise ValueError(
            f"A Pillow image of mode {image.mode} has no set range. Convert it to uint8 on 0 to 255, "
            "or give np.asarray(image) and pixel_range."
        )
    return upright(viewed_pixels(image, keep_gray=True), orientation_of(image))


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
    if looks_channels_first(images.shape[1:]):
        raise ValueError(
            f"'image' of shape {images.shape[1:]} seems to have its channels first. Move them last: "
            "x.transpose(0, 2, 3, 1)."
        )
    return images


def check_finite(images: np.ndarray, first: int = 0) -> None:
    """Raises a DataError if any of the examples, which are numbered from `first`, holds NaN or infinity."""
    if images.dtype.kind != "f":
        return
    for rows in ranges(len(images), 1 + _VALUES_PER_LOOK // max(images[0].size, 1)):
        is_finite = np.isfinite(images[rows.start : rows.stop]).all(axis=(1, 2, 3))
        if not is_finite.all():
            raise DataError(
                f"The image of example {first + rows[int(is_finite.argmin())]} holds NaN or infinity, which "
                "would spoil every batch that has it. Fill those pixels in, as with np.nan_to_num."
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
