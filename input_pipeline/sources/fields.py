"""Each example in a source is a dict of fields. The names `"image"` and `"label"` have special meanings.

**Images.** `"image"` has the shape `(H, W, C)` or `(H, W)`, in any memory order. Its dtype is uint8, uint16,
int16, float16 or float32. A source always returns it with a channel axis.

- An image that contains NaN or infinity raises `DataError`.
- A shape that looks channels-first raises `ValueError`. A shape looks channels-first if its first axis is at
  most 4 and the other two are larger than 4, or if its first axis is at most 16 and the other two are larger
  than 16.
- `from_arrays` and `as_source` also accept Pillow images. They give the same upright pixels as the image's
  file would, except that a grayscale image keeps one channel. The modes `I` and `F` are rejected because they
  have no fixed range.

**Encoded images.** Image files are usually kept as their bytes, and are decoded to 8-bit RGB when a batch
needs them. `info.encoded` is True for such a source, and its images may differ in size. All other images are
arrays of one shape.

**High-bit-depth and float images.** Arrays such as scans, satellite bands and latents keep their dtype, and
may have any number of channels. Crops and flips leave the values unchanged, and a resize gives float32.

`pixel_range=(low, high)` gives the values of black and white, which are 0 and 255 for uint8. For any other
dtype, `normalize`, `color_jitter` and the recipes raise an error without it.

```python
bands = np.zeros((10, 64, 64, 13), np.uint16)
scenes = ip.from_arrays({"image": bands}, pixel_range=(0, 10_000))
```

`normalize` does not clip to the range, so for latents you can choose any range that gives a suitable scale.
The diffusion sampler does clip to it. `Source.save` keeps the range, and `python -m input_pipeline check`
counts the images that have values outside it.

**Labels.** The form of `"label"` decides what a batch of size B holds.

| `"label"` holds | `source[i]` gives | A loader's batch has | A recipe's batch has |
|---|---|---|---|
| Integers from 0, or -1 for no label | The integer | int32 `(B,)` | int32 `(B,)` |
| Integers of shape `(N, 1)` | Shape `(1,)` | int32 `(B, 1)` | int32 `(B,)` |
| Booleans | The boolean | bool `(B,)` | int32 `(B,)` |
| Strings | The string | Its index in `info.class_names`, as int32 `(B,)` | The same |
| Floats, or rows such as multi-hot vectors | The values | The values | The values |

The first four forms are class labels, which `one_hot` and `few_shot` require. String labels are numbered in
the order of `class_names`. Without that argument they are sorted, and if all of them are digits they are
sorted by value.

Splits share one numbering of their string labels when they are saved in one folder, joined as in
`"train+test"`, or passed to one recipe. Integer labels are never renumbered. So if two splits have different
names for the same integer, joining them or passing them to one recipe raises `DataError`.

**Other fields.** Numeric fields go into batches, in the dtypes that JAX gives them. An integer that does not
fit that dtype raises `DataError`. Text fields hold a string or a tuple of strings for each example. They
never go into a batch, so read them with `Source.column`, or use `tokenize`.

**Reserved names.** Batches use `"id"` for each example's index, and `"mask"` to mark the rows that are not
padding. A field of yours called `"id"` becomes `"source_id"`. `from_arrays` rejects a field called `"mask"`.
In `load` and `as_source`, a `"mask"` that you give a role becomes `"segmentation"`.

**Size limit.** A source holds at least one example, and at most `2**31 - 1`.
"""

# This module checks a user's fields, and converts each image to pixels of shape (H, W, C) or to a `Photo`.

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from input_pipeline.images.check import orientation_of, unchecked_photo
from input_pipeline.images.decode import (
    bytes_to_decode,
    decode,
    is_grayscale,
    lost_depth,
    open_image,
    upright,
    viewed_pixels,
)
from input_pipeline.images.masks import MaskCoding, open_mask
from input_pipeline.images.photo import Encoding, Photo, as_runs
from input_pipeline.io.resources import ranges, room_to_decode
from input_pipeline.schema import (
    CAPTION,
    DataError,
    Field,
    Kind,
    LabelMapField,
    Rows,
    field_of,
    looks_channels_first,
    text_lists,
)

PIXEL_TYPES = ("uint8", "uint16", "int16", "float16", "float32")
FILE_TYPES = (bytes, bytearray, memoryview)
USE_ONE_SIZE = "Bring high-bit-depth and float images to one size."

_VALUES_PER_CHUNK = 1 << 24


class FileWithoutExif(bytes):
    """The bytes of an image file whose EXIF orientation is to be ignored, as TFDS ignores it."""


def standard_fields(values: Mapping[str, Any]) -> Rows:
    """Returns a user's stacked fields as arrays, with "id" renamed and a channel axis on "image".

    A field that has lists of strings becomes the rows of a `TextListField`.

    Raises:
        ValueError: If a name is reserved, or if a field has an unusable shape or dtype.
        DataError: If a field's values differ in shape.
    """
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
        value = [_pillow_pixels(each) if isinstance(each, Image.Image) else each for each in value]
    if isinstance(value, list | tuple) and has_text_lists(name, value):
        return text_lists(name, value)
    try:
        array = np.asarray(value)
    except ValueError:
        raise DataError(f"The examples' {name!r} values differ in shape. Give them one shape.") from None
    if array.ndim == 0:
        raise ValueError(f"{name!r} is a single value. Give one for each example.")
    may_have_lists = array.dtype.hasobject or (array.dtype.kind == "U" and array.ndim == 2)
    return text_lists(name, array) if may_have_lists and has_text_lists(name, array) else array


def has_text_lists(name: str, values: Iterable[Any]) -> bool:
    """Returns whether some examples' values are lists of texts, going by the first list that is not empty.

    Strings in "label" are the names of classes, and so are not texts.
    """
    if name in ("image", "label"):
        return False
    has_string = has_empty_list = False
    for value in values:
        if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1):
            if len(value):
                return isinstance(value[0], str)
            has_empty_list = True
        elif isinstance(value, str):
            has_string = True
        elif not (value is None or isinstance(value, float)):  # Those two stand for a missing value.
            return False
    return has_empty_list and (has_string or name == CAPTION)


def _pillow_pixels(image: Image.Image) -> np.ndarray:
    """Returns a Pillow image as a viewer shows it: upright, and in RGB unless it is gray."""
    if image.mode in ("I", "F") or lost_depth(image):
        raise ValueError(
            f"A Pillow image of mode {image.mode} has no set range. Convert it to uint8 on 0 to 255, "
            "or give np.asarray(image) and pixel_range."
        )
    return upright(viewed_pixels(image, keep_gray=True), orientation_of(image))


def standard_images(images: np.ndarray) -> np.ndarray:
    """Returns stacked images as (N, H, W, C), or raises ValueError for an unusable shape or dtype."""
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
    """Raises DataError if an image holds NaN or infinity. The error numbers the examples from `first`."""
    if images.dtype.kind != "f":
        return
    for rows in ranges(len(images), 1 + _VALUES_PER_CHUNK // max(images[0].size, 1)):
        is_finite = np.isfinite(images[rows.start : rows.stop]).all(axis=(1, 2, 3))
        if not is_finite.all():
            raise DataError(
                f"The image of example {first + rows[int(is_finite.argmin())]} holds NaN or infinity, which "
                "would spoil every batch that has it. Fill those pixels in, as with np.nan_to_num."
            )


def image_field(image: Any, index: int) -> Field:
    """Returns the shape and dtype that `image_pixels` would give, without decoding the image."""
    if isinstance(image, FILE_TYPES):
        photo = image_photo(image, index)
        return Field((photo.height, photo.width, 3), np.dtype(np.uint8))
    if isinstance(image, Image.Image):
        is_transposed = orientation_of(image) > 4
        size = (image.width, image.height) if is_transposed else (image.height, image.width)
        return Field((*size, 1 if is_grayscale(image) else 3), np.dtype(np.uint8))
    return field_of(standard_images(np.asarray(image)[None]))


def image_pixels(image: Any, index: int) -> np.ndarray:
    """Returns the image of example `index` as (H, W, C). It is a copy, as an object may reuse its memory."""
    if isinstance(image, FILE_TYPES):
        photo = image_photo(image, index)
        with room_to_decode(bytes_to_decode(photo)):
            return decode(photo)
    try:
        pixels = _pillow_pixels(image) if isinstance(image, Image.Image) else np.asarray(image).copy()
    except OSError as error:  # Pillow reads a file only when its pixels are needed.
        if error.errno:  # The disk failed, and the image may be fine.
            raise
        raise _decoding_error(index, error) from None
    images = standard_images(pixels[None])
    check_finite(images, index)
    return images[0]


def image_photo(image: Any, index: int) -> Photo:
    """Returns the image of example `index` as a photo. A file stays encoded, so only its crop is decoded."""
    path = f"example {index}".encode()
    if isinstance(image, FILE_TYPES):
        try:
            use_exif = not isinstance(image, FileWithoutExif)
            return unchecked_photo(bytes(image), use_exif=use_exif)._replace(path=path)
        except ValueError as error:
            raise _decoding_error(index, error) from None
    pixels = image_pixels(image, index)
    if pixels.dtype != np.uint8:
        raise DataError(
            f"Example {index} is {pixels.dtype}, but images of mixed sizes must be uint8. {USE_ONE_SIZE}"
        )
    if pixels.shape[2] not in (1, 3):
        raise DataError(
            f"Example {index} has {pixels.shape[2]} channels, but images of mixed sizes must be gray or RGB. "
            "If the last is alpha, give Pillow images. Otherwise bring all to one size."
        )
    return _rgb_photo(pixels, path)


def _decoding_error(index: int, error: Exception) -> DataError:
    return DataError(f"Cannot decode example {index}: {error}. Fix or remove it.")


def _rgb_photo(pixels: np.ndarray, path: bytes) -> Photo:
    height, width = pixels.shape[:2]
    rgb = pixels if pixels.shape[2:] == (3,) else np.atleast_3d(pixels).repeat(3, axis=2)
    return Photo(np.ascontiguousarray(rgb), height, width, 1, Encoding.PIXELS, path=path)


def paired_pixels(value: Any, index: int) -> np.ndarray:
    """Returns a copy of a paired image of example `index`. An array keeps its own shape and dtype."""
    return image_pixels(value, index) if isinstance(value, (Image.Image, *FILE_TYPES)) else np.array(value)


def label_map_classes(value: Any, image: Any, coding: MaskCoding, index: int) -> np.ndarray:
    """Returns the class of each pixel in a mask of example `index`, which must be oriented as `image` is."""
    if _exif_orientation(image) not in (1, _exif_orientation(value)):
        raise DataError(
            f"An EXIF tag turns the image of example {index} but not its label map. If the map was drawn on "
            "the upright image, give ImageOps.exif_transpose(image). Otherwise give np.asarray(image)."
        )
    try:
        return np.array(coding.labels(open_mask(value, use_exif=not isinstance(value, FileWithoutExif))))
    except (DataError, OSError, ValueError) as error:
        raise DataError(f"The label map of example {index} cannot be used: {error}") from None


def _exif_orientation(image: Any) -> int:
    if isinstance(image, FILE_TYPES) and not isinstance(image, FileWithoutExif):
        with contextlib.suppress(Exception):  # Decoding the file will report what is wrong with it.
            image = open_image(image)
    return orientation_of(image) if isinstance(image, Image.Image) else 1


def as_photo(array: np.ndarray, kind: Kind, place: str, name: str | None = None) -> Photo:
    """Returns a paired image or a label map as a `Photo`, for a source whose images are photos.

    Args:
        array: One example's pixels or class numbers.
        kind: The field's kind.
        place: The example's name or path, for errors.
        name: The field's name, for errors.

    Raises:
        DataError: If a photo cannot hold the array.
    """
    try:
        if issubclass(kind, LabelMapField):
            return as_runs(array, os.fsencode(place))
        if array.dtype != np.uint8 or array.shape[2:] not in ((), (1,), (3,)) or array.ndim < 2:
            raise ValueError(f"it is {array.dtype} of shape {array.shape}, but photos are uint8, gray or RGB")
    except ValueError as error:
        what = kind.role if name in (None, "image") else f"{kind.role} {name!r}"
        raise DataError(f"The {what} of {place} cannot be used: {error}.") from None
    return _rgb_photo(array, os.fsencode(place))
