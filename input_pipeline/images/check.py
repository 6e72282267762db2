"""Checks image files and prepares them for a store.

Each file is decoded once in advance, so that a bad one cannot stop a run later. A bad file raises ValueError,
with a clause such as "the file is empty" that the caller puts after the file's name.
"""

import contextlib
import io
import os

import numpy as np
from PIL import ExifTags, Image

from input_pipeline.images.decode import (
    JPEG,
    NPY,
    TIFF,
    bytes_to_decode,
    decode,
    failure_reason,
    is_16_bit_png,
    lost_blocks,
    lost_depth,
    lost_pages,
    npy_array,
    open_image,
    tiff_pixels,
    upright,
    viewed_pixels,
)
from input_pipeline.images.jpeg_index import build_index
from input_pipeline.images.photo import Encoding, Photo
from input_pipeline.io.packages import MissingPackageError, require
from input_pipeline.io.resources import room_to_decode
from input_pipeline.schema import DataError

# The limits for one image file.
MAX_PIXELS = 120_000_000
MAX_BYTES = 256 << 20

_SHRUNK_JPEG_QUALITY = 90
_MIN_PIXELS_TO_INDEX = 160 * 160
_MAX_JPEG_SIDE = 65_500
_JPEG_END = b"\xff\xd9"


def check_photo(data: bytes, *, use_exif: bool, keeps_gray_fill: bool = False) -> Photo:
    """Decodes a whole file to check it, and returns it as a `Photo`.

    Args:
        data: The file's bytes.
        use_exif: Whether to honour its EXIF orientation.
        keeps_gray_fill: Whether to accept a JPEG that lacks some blocks, as published benchmarks do.

    Raises:
        ValueError: If it cannot be decoded, or if 8-bit RGB cannot show all of its picture.
    """
    photo = _decodable_photo(data, use_exif=use_exif)
    if keeps_gray_fill and data.startswith(JPEG):
        return photo
    if loss := describe_loss(photo):
        raise ValueError(loss)
    return photo


def unchecked_photo(data: bytes, *, use_exif: bool = False) -> Photo:
    """Returns a `Photo` by reading only the header. If its size may be unreliable, calls `check_photo`."""
    require("simplejpeg")
    with contextlib.suppress(Exception):  # `check_photo` will say what is wrong.
        image = open_image(data)
        is_plain = image.format in ("JPEG", "MPO", "PNG", "WEBP") and not _lacks_end_marker(data)
        if is_plain and not is_16_bit_png(data) and image.width * image.height <= MAX_PIXELS:
            photo = _photo_from_header(data, image)
            if photo.kind == Encoding.JPEG and not _has_usual_header(data):  # A store says the same of it.
                photo = photo._replace(kind=Encoding.OTHER)
            return _with_orientation(photo, image) if use_exif else photo
    return check_photo(data, use_exif=use_exif)


def _decodable_photo(data: bytes, *, use_exif: bool) -> Photo:
    """Decodes a whole file, and returns it as a `Photo`. Raises ValueError with the reason if that fails."""
    if not data:
        raise ValueError("the file is empty")
    require("simplejpeg")  # Inside the `try`, a missing package could be mistaken for damage.
    try:
        image = open_image(data)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        photo = _photo_from_header(data, image)
        with room_to_decode(bytes_to_decode(photo, shrink=8)):
            is_clean_jpeg = photo.kind == Encoding.JPEG and not _libjpeg_warning(data)
        if not is_clean_jpeg:  # A JPEG that libjpeg-turbo even warns about is left to Pillow.
            photo = photo._replace(kind=Encoding.OTHER)
            with room_to_decode(bytes_to_decode(photo)):
                height, width, _ = viewed_pixels(image).shape
                photo = photo._replace(height=height, width=width)
    except Image.DecompressionBombError:
        raise ValueError(f"its header claims more than the limit of {MAX_PIXELS:,} pixels") from None
    except (MissingPackageError, MemoryError):  # These say nothing about the file.
        raise
    except Exception as error:  # Decoders raise many exception types.
        if "truncated" in str(error) and _lacks_end_marker(data) and not _libjpeg_warning(data + _JPEG_END):
            return _decodable_photo(data + _JPEG_END, use_exif=use_exif)
        raise ValueError(failure_reason(data, error)) from None
    return _with_orientation(photo, image) if use_exif else photo


def describe_loss(photo: Photo) -> str:
    """Describes what a decodable photo would lose as 8-bit RGB, or returns "" if it would lose nothing."""
    if photo.kind != Encoding.OTHER:
        return ""
    data = bytes(photo.data)
    if data.startswith(JPEG):
        return lost_blocks(_libjpeg_warning(data))
    image = open_image(data)
    with room_to_decode(bytes_to_decode(photo)):
        lost = lost_pages(image) or lost_depth(image, data)
    if lost:
        return f"it has {lost}, which 8-bit RGB cannot show. To keep them, pass pixel_range=(low, high)"
    return ""


def orientation_of(image: Image.Image) -> int:
    """Returns the EXIF orientation. Call it after loading: Pillow rotates some formats and drops the tag."""
    with contextlib.suppress(Exception):  # A viewer ignores a damaged tag too.
        tag = image.getexif().get(ExifTags.Base.Orientation, 1)
        if tag in range(1, 9):
            return int(tag)
    return 1


def _lacks_end_marker(data: bytes) -> bool:
    return data.startswith(JPEG) and not data.endswith(_JPEG_END)


def _photo_from_header(data: bytes, image: Image.Image) -> Photo:
    encoding = Encoding.JPEG if image.format in ("JPEG", "MPO") and image.mode != "CMYK" else Encoding.OTHER
    return Photo(data, image.height, image.width, 1, encoding)


def _with_orientation(photo: Photo, image: Image.Image) -> Photo:
    orientation = orientation_of(image)
    height, width = (photo.width, photo.height) if orientation > 4 else (photo.height, photo.width)
    return photo._replace(height=height, width=width, orientation=orientation)


def _has_usual_header(jpeg: bytes) -> bool:
    """Returns whether simplejpeg takes the header, which it does not with unusual sampling factors."""
    try:
        with contextlib.suppress(KeyError):  # It decodes 4:4:1, but has no name for it.
            require("simplejpeg").decode_jpeg_header(jpeg, strict=True)
    except ValueError:
        return False
    return True


def _libjpeg_warning(jpeg: bytes) -> str:
    """Decodes a JPEG at the smallest scale, and returns libjpeg-turbo's warning or error, or else ""."""
    try:
        require("simplejpeg").decode_jpeg(jpeg, min_height=1, min_width=1, strict=True)
    except ValueError as error:
        return str(error) or "it cannot be decoded"
    return ""


def indexed(photo: Photo) -> Photo:
    """Appends an index to a JPEG that is large enough to benefit. Other photos are returned unchanged."""
    if photo.kind != Encoding.JPEG or photo.height * photo.width < _MIN_PIXELS_TO_INDEX:
        return photo
    index = build_index(photo.data)
    if not index:
        return photo
    return photo._replace(data=photo.data + index, kind=Encoding.INDEXED_JPEG, index_at=len(photo.data))


def shrink_photo(photo: Photo, short_side: int) -> Photo:
    """Re-encodes a photo as an upright JPEG with this short side. One that is no larger stays unchanged."""
    shorter = min(photo.height, photo.width)
    size = round(photo.width * short_side / shorter), round(photo.height * short_side / shorter)
    if shorter <= short_side or max(size) > _MAX_JPEG_SIDE:
        return photo
    return resize_photo(photo, size[1], size[0])


def resize_photo(photo: Photo, height: int, width: int) -> Photo:
    """Re-encodes a photo as an upright JPEG of exactly this size."""
    shrink = min(photo.height, photo.width) // (2 * min(height, width))
    with room_to_decode(2 * bytes_to_decode(photo, shrink=shrink)):  # Pillow makes a copy.
        small = Image.fromarray(decode(photo, shrink=shrink)).resize(
            (width, height), Image.Resampling.BICUBIC
        )
    return _decodable_photo(_encode(small, "JPEG", quality=_SHRUNK_JPEG_QUALITY), use_exif=False)


def as_file(photo: Photo) -> Photo:
    """Prepares a photo from a user's object for a store. Bytes are checked and indexed; pixels become a PNG.

    Raises:
        DataError: If the bytes cannot be decoded.
    """
    if photo.kind == Encoding.RUNS:
        return photo
    if photo.kind == Encoding.PIXELS:
        png = _encode(Image.fromarray(photo.data), "PNG", compress_level=1)
        return photo._replace(data=png, kind=Encoding.OTHER)
    try:
        return indexed(check_photo(photo.data, use_exif=photo.orientation > 1))._replace(path=photo.path)
    except ValueError as error:
        raise DataError(
            f"Cannot decode {os.fsdecode(bytes(photo.path))}: {error}. Fix or remove it."
        ) from None


def _encode(image: Image.Image, file_format: str, **options: int) -> bytes:
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def file_pixels(data: bytes, *, keep_depth: bool, use_exif: bool) -> np.ndarray:
    """Checks an image or .npy file, and returns all of its pixels.

    Args:
        data: The file's bytes.
        keep_depth: Whether high-bit-depth and float images keep their values, instead of becoming 8-bit RGB.
        use_exif: Whether to honour its EXIF orientation.

    Raises:
        ValueError: If it cannot be read.
    """
    try:
        if data.startswith(NPY):
            return npy_array(data)
        if keep_depth and data.startswith(TIFF):
            return tiff_pixels(data)
    except (MissingPackageError, MemoryError):
        raise
    except Exception as error:  # Decoders raise many exception types.
        raise ValueError(failure_reason(data, error)) from None
    check = _decodable_photo if keep_depth and not data.startswith(JPEG) else check_photo
    photo = check(data, use_exif=use_exif)
    with room_to_decode(bytes_to_decode(photo)):
        if not keep_depth:
            return decode(photo)
        if is_16_bit_png(data):
            return upright(require("imagecodecs").png_decode(data), photo.orientation)
        image = open_image(data)
        return upright(np.asarray(image), photo.orientation) if image.mode[0] in "IF" else decode(photo)
