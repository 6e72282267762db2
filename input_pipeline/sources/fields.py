"""The forms that an example's image takes in a user's object: an array, a Pillow image or a file's bytes."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from input_pipeline.images.check import orientation_of, unchecked_photo
from input_pipeline.images.decode import (
    bytes_to_decode,
    decode,
    has_no_colour,
    lost_depth,
    open_image,
    upright,
    viewed_pixels,
)
from input_pipeline.images.masks import MaskCoding, open_mask
from input_pipeline.images.photo import Encoding, Photo, as_runs
from input_pipeline.io.resources import ranges, room_to_decode
from input_pipeline.schema import (
    DataError,
    Field,
    Kind,
    LabelMapField,
    Rows,
    field_of,
    looks_channels_first,
)

# The rules for fields: what a user's data must look like, and what a batch makes of it.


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


# The forms that an example's image takes in a user's object: an array, a Pillow image or a file's bytes.


_FILES = (bytes, bytearray, memoryview)
ONE_SIZE = "Bring deeper ones to one size."


class UnturnedFile(bytes):
    """A file whose EXIF tag is ignored, as TFDS ignores it."""


def form_of(image: Any, index: int) -> Field:
    """What `pixels_of` would give, without decoding."""
    if isinstance(image, _FILES):
        return Field((*photo_of(image, index)[1:3], 3), np.dtype(np.uint8))
    if isinstance(image, Image.Image):
        size = image.size if orientation_of(image) > 4 else image.size[::-1]
        return Field((*size, 1 if has_no_colour(image) else 3), np.dtype(np.uint8))
    return field_of(pixels_of(image, index)[None])


def bytes_held(image: Any, index: int) -> int:
    """What it takes from being read until it is cropped."""
    if isinstance(image, _FILES):
        return len(image)
    shape, dtype = form_of(image, index)
    return int(np.prod(shape)) * dtype.itemsize


def pixels_of(image: Any, index: int) -> np.ndarray:
    """(H, W, C), which shares no memory that the object could use again."""
    if isinstance(image, _FILES):
        with room_to_decode(bytes_to_decode(photo := photo_of(image, index))):
            return decode(photo)
    try:
        pixels = as_pixels(image) if isinstance(image, Image.Image) else np.asarray(image).copy()
    except OSError as error:  # Pillow reads a file only now
        raise _undecodable(index, error) from None
    images = standard_images(pixels[None])
    check_finite(images, index)
    return images[0]


def photo_of(image: Any, index: int) -> Photo:
    """A file stays encoded, so that only its crop need be decoded."""
    path = f"example {index}".encode()
    if isinstance(image, _FILES):
        try:
            use_exif = not isinstance(image, UnturnedFile)
            return unchecked_photo(bytes(image), use_exif=use_exif)._replace(path=path)
        except ValueError as error:
            raise _undecodable(index, error) from None
    if (pixels := pixels_of(image, index)).dtype != np.uint8:
        raise DataError(
            f"Example {index} is {pixels.dtype}, but images of mixed sizes must be uint8. {ONE_SIZE}"
        )
    if pixels.shape[2] not in (1, 3):
        raise DataError(
            f"Example {index} has {pixels.shape[2]} channels, but images of mixed sizes must be gray or RGB. "
            "If the last is alpha, give Pillow images. Otherwise bring all to one size."
        )
    rgb = np.ascontiguousarray(pixels if pixels.shape[2] == 3 else pixels.repeat(3, axis=2))
    return Photo(rgb, rgb.shape[0], rgb.shape[1], 1, Encoding.PIXELS, path=path)


def _undecodable(index: int, error: Exception) -> DataError:
    return DataError(f"Cannot decode example {index}: {error}. Mend or remove it.")


def paired_image(value: Any, index: int) -> np.ndarray:
    return pixels_of(value, index) if isinstance(value, (Image.Image, *_FILES)) else np.array(value)


def label_map(value: Any, image: Any, coding: MaskCoding, index: int) -> np.ndarray:
    """Returns the classes in an example's mask, which must lie as its `image` does."""
    if _orientation(image) not in (1, _orientation(value)):
        raise DataError(
            f"An EXIF tag turns the image of example {index} but not its label map. If the map was drawn on "
            "the upright image, give ImageOps.exif_transpose(image). Otherwise give np.asarray(image)."
        )
    try:
        return np.array(coding.labels(open_mask(value, use_exif=not isinstance(value, UnturnedFile))))
    except (DataError, OSError, ValueError) as error:
        raise DataError(f"The label map of example {index} cannot be used: {error}") from None


def _orientation(image: Any) -> int:
    if isinstance(image, _FILES) and not isinstance(image, UnturnedFile):
        with contextlib.suppress(Exception):  # Decoding it says what is wrong.
            image = open_image(image)
    return orientation_of(image) if isinstance(image, Image.Image) else 1


def as_photo(array: np.ndarray, role: Kind, place: str) -> Photo:
    """For a field beside photos. `place` names its example."""
    try:
        if role is LabelMapField:
            return as_runs(array, os.fsencode(place))
        if array.dtype != np.uint8 or array.shape[2:] not in ((), (1,), (3,)) or array.ndim < 2:
            raise ValueError(f"it is {array.dtype} of shape {array.shape}, but photos are uint8, gray or RGB")
    except ValueError as error:
        raise DataError(f"The {role.role} of {place} cannot be used: {error}.") from None
    rgb = np.broadcast_to(np.atleast_3d(array), (*array.shape[:2], 3))
    return Photo(
        np.ascontiguousarray(rgb), len(rgb), rgb.shape[1], 1, Encoding.PIXELS, path=os.fsencode(place)
    )
