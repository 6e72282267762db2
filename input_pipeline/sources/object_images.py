"""The forms that an example's image takes in a user's object: an array, a Pillow image or a file's bytes."""

import contextlib
import os
from typing import Any

import numpy as np
from PIL import Image

from input_pipeline.base.errors import DataError
from input_pipeline.base.memory import room_to_decode
from input_pipeline.base.schema import Field, Role, field_of
from input_pipeline.photos.check import orientation_of, unchecked_photo
from input_pipeline.photos.decode import bytes_to_decode, decode
from input_pipeline.photos.label_maps import as_runs
from input_pipeline.photos.masks import MaskCoding, open_mask
from input_pipeline.photos.photo import Kind, Photo
from input_pipeline.photos.viewing import has_no_colour, open_image
from input_pipeline.sources.fields import as_pixels, check_finite, standard_images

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
    return Photo(rgb, rgb.shape[0], rgb.shape[1], 1, Kind.PIXELS, path=path)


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


def as_photo(array: np.ndarray, role: Role, place: str) -> Photo:
    """For a field beside photos. `place` names its example."""
    try:
        if role is Role.LABEL_MAP:
            return as_runs(array, os.fsencode(place))
        if array.dtype != np.uint8 or array.shape[2:] not in ((), (1,), (3,)) or array.ndim < 2:
            raise ValueError(f"it is {array.dtype} of shape {array.shape}, but photos are uint8, gray or RGB")
    except ValueError as error:
        raise DataError(f"The {role.value} of {place} cannot be used: {error}.") from None
    rgb = np.broadcast_to(np.atleast_3d(array), (*array.shape[:2], 3))
    return Photo(np.ascontiguousarray(rgb), len(rgb), rgb.shape[1], 1, Kind.PIXELS, path=os.fsencode(place))
