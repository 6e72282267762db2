"""The rules for fields: what a user's data must look like, and what a batch makes of it."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from input_pipeline.base.errors import DataError
from input_pipeline.base.schema import Rows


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
        rows["image"] = _standard_images(rows["image"])
    return rows


def _as_array(name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        raise DataError(f"The examples' {name!r} values differ in shape. Bring them to one.") from None
    if array.ndim == 0:
        raise ValueError(f"{name!r} is a single value. Give one for each example.")
    return array


def _standard_images(images: np.ndarray) -> np.ndarray:
    if images.dtype != np.uint8:
        raise ValueError(
            f"'image' must be uint8 on 0 to 255, not {images.dtype}. Convert it, for example with "
            "(x * 255).round().astype('uint8'), or give the field another name to pass it through."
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


def count_classes(labels: np.ndarray | None, class_names: Sequence[str] | None) -> int | None:
    """The number of classes that integer labels, and their names if given, imply."""
    if labels is None or labels.ndim != 1 or labels.dtype.kind not in "iu" or not labels.size:
        return None if class_names is None else len(class_names)
    largest = int(labels[0] if labels.strides == (0,) else labels.max())  # a broadcast has one value
    if class_names is None:
        return largest + 1 if largest >= 0 else None
    if largest >= len(class_names):
        raise DataError(f"Label {largest} has no name among {len(class_names)} class_names. Add the rest.")
    return len(class_names)


def is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind == "b" or bool(jax.dtypes.issubdtype(dtype, np.number))


def for_batch(name: str, values: np.ndarray) -> np.ndarray:
    """Casts to the type that devices will hold, refusing integers that would wrap round."""
    is_integer = values.dtype.kind in "iu"
    if is_integer and name.endswith("label"):
        dtype = np.dtype(np.int32)
    else:
        dtype = jax.dtypes.canonicalize_dtype(values.dtype.newbyteorder("="))
    cast = values.astype(dtype, copy=False)
    if is_integer and cast is not values and not np.array_equal(cast, values):
        raise DataError(
            f"{name!r} holds {values[cast != values][0]}, which does not fit a batch's {dtype}. "
            "Renumber it, or keep it outside the source and look it up by 'id'."
        )
    return cast
