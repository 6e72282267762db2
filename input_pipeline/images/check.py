"""All the pixels of an image file, which is checked on the way."""

import contextlib
import io

import numpy as np
from PIL import ExifTags, Image

from input_pipeline.images import decode as deep
from input_pipeline.images.decode import (
    JPEG,
    bytes_to_decode,
    cause_of,
    decode,
    is_16_bit_png,
    lost_depth,
    lost_pages,
    open_image,
    upright,
    viewed_pixels,
)
from input_pipeline.images.jpeg_index import build_index
from input_pipeline.images.photo import Encoding, Photo
from input_pipeline.io.packages import MissingPackageError, require
from input_pipeline.io.resources import room_to_decode
from input_pipeline.schema import DataError

# Proving once that a file decodes, so that it cannot stop a run later.


MOST_PIXELS = 120_000_000
MOST_BYTES = 256 << 20
_SMALL_STORE_QUALITY = 90
_LEAST_PIXELS_TO_INDEX = 160 * 160
_LONGEST_JPEG_SIDE = 65_500
_JPEG_END = b"\xff\xd9"
_SIGNS_OF_LOST_BLOCKS = ("premature end of data segment", "bad huffman code", "instead of rst")


def check_photo(data: bytes, *, use_exif: bool, keeps_gray_fill: bool = False) -> Photo:
    """Decodes all of `data`. Raises ValueError, with the reason, unless 8-bit RGB shows all of its picture.

    With `keeps_gray_fill`, a JPEG that lacks some blocks passes, as it does in published benchmarks.
    """
    photo = decodable_photo(data, use_exif=use_exif)
    if not (keeps_gray_fill and data.startswith(JPEG)) and (loss := loss_in(photo)):
        raise ValueError(loss)
    return photo


def decodable_photo(data: bytes, *, use_exif: bool) -> Photo:
    """Decodes all of `data`. Raises ValueError, with the reason, if that fails."""
    if not data:
        raise ValueError("the file is empty")
    require("simplejpeg")  # here, as below its absence would be taken for damage
    try:
        image = open_image(data)
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        photo = _as_its_header_says(data, image)
        with room_to_decode(bytes_to_decode(photo, shrink=8)):
            is_sound = photo.kind == Encoding.JPEG and not _complaint(data)
        if not is_sound:
            with room_to_decode(bytes_to_decode(photo := photo._replace(kind=Encoding.OTHER))):
                height, width, _ = viewed_pixels(image).shape
                photo = photo._replace(height=height, width=width)
    except Image.DecompressionBombError:
        raise ValueError(f"its header claims more than the limit of {MOST_PIXELS:,} pixels") from None
    except (MissingPackageError, MemoryError):  # These say nothing about the file.
        raise
    except Exception as error:  # decoders raise many kinds
        if "truncated" in str(error) and _lacks_its_end(data) and not _complaint(data + _JPEG_END):
            return decodable_photo(data + _JPEG_END, use_exif=use_exif)
        raise ValueError(cause_of(data, error)) from None
    return _upright(photo, image) if use_exif else photo


def unchecked_photo(data: bytes, *, use_exif: bool = False) -> Photo:
    """As `check_photo`, but from the header alone, where that tells the size for sure."""
    require("simplejpeg")
    with contextlib.suppress(Exception):  # checking it says what is wrong
        image = open_image(data)
        is_plain = image.format in ("JPEG", "MPO", "PNG", "WEBP") and not _lacks_its_end(data)
        if is_plain and not is_16_bit_png(data) and image.width * image.height <= MOST_PIXELS:
            photo = _as_its_header_says(data, image)
            return _upright(photo, image) if use_exif else photo
    return check_photo(data, use_exif=use_exif)


def loss_in(photo: Photo) -> str:
    """Says what a photo that decodes would lose as 8-bit RGB, if anything."""
    if photo.kind != Encoding.OTHER:
        return ""
    if (data := bytes(photo.data)).startswith(JPEG):
        complaint = _complaint(data)
        is_damaged = any(sign in complaint.lower() for sign in _SIGNS_OF_LOST_BLOCKS)
        return f"part of its picture is missing, and would be gray ({complaint})" if is_damaged else ""
    image = open_image(data)
    with room_to_decode(bytes_to_decode(photo)):
        held = lost_pages(image) or lost_depth(image, data)
    if held:
        return f"it has {held}, which 8-bit RGB cannot show. To keep all, pass pixel_range=(low, high)"
    return ""


def _lacks_its_end(data: bytes) -> bool:
    return data.startswith(JPEG) and not data.endswith(_JPEG_END)


def _as_its_header_says(data: bytes, image: Image.Image) -> Photo:
    kind = Encoding.JPEG if image.format in ("JPEG", "MPO") and image.mode != "CMYK" else Encoding.OTHER
    return Photo(data, image.height, image.width, 1, kind)


def _upright(photo: Photo, image: Image.Image) -> Photo:
    orientation = orientation_of(image)
    height, width = (photo.width, photo.height) if orientation > 4 else (photo.height, photo.width)
    return photo._replace(height=height, width=width, orientation=orientation)


def orientation_of(image: Image.Image) -> int:
    """Returns the EXIF orientation. Call it after loading: Pillow turns some formats and drops their tag."""
    with contextlib.suppress(Exception):  # a viewer ignores a damaged tag too
        if (tag := image.getexif().get(ExifTags.Base.Orientation, 1)) in range(1, 9):
            return int(tag)
    return 1


def _complaint(jpeg: bytes) -> str:
    """Whatever libjpeg-turbo so much as warns about is left to Pillow."""
    try:
        require("simplejpeg").decode_jpeg(jpeg, min_height=1, min_width=1, strict=True)
    except ValueError as error:
        return str(error) or "it cannot be decoded"
    return ""


def indexed(photo: Photo) -> Photo:
    """Appends an index, where the photo is a JPEG that can have one and is large enough to gain."""
    if photo.kind != Encoding.JPEG or photo.height * photo.width < _LEAST_PIXELS_TO_INDEX:
        return photo
    size = (photo.width, photo.height) if photo.orientation > 4 else (photo.height, photo.width)
    if not (index := build_index(photo.data, *size)):
        return photo
    return photo._replace(data=photo.data + index, kind=Encoding.INDEXED_JPEG, index_at=len(photo.data))


def shrink_photo(photo: Photo, short_side: int) -> Photo:
    """An upright JPEG with that short side. A photo that is no larger is kept as it is."""
    shorter = min(photo.height, photo.width)
    size = round(photo.width * short_side / shorter), round(photo.height * short_side / shorter)
    if shorter <= short_side or max(size) > _LONGEST_JPEG_SIDE:
        return photo
    shrink, file = shorter // (2 * short_side), io.BytesIO()
    with room_to_decode(2 * bytes_to_decode(photo, shrink=shrink)):  # Pillow takes a copy
        small = Image.fromarray(decode(photo, shrink=shrink)).resize(size, Image.Resampling.BICUBIC)
    small.save(file, "JPEG", quality=_SMALL_STORE_QUALITY)
    return decodable_photo(file.getvalue(), use_exif=False)


def as_file(photo: Photo) -> Photo:
    """A user's object's photo as a store keeps it: checked and indexed, and pixels without loss, as PNG."""
    if photo.kind == Encoding.RUNS:
        return photo
    if photo.kind == Encoding.PIXELS:
        Image.fromarray(photo.data).save(file := io.BytesIO(), "PNG", compress_level=1)
        return photo._replace(data=file.getvalue(), kind=Encoding.OTHER)
    try:
        return indexed(check_photo(photo.data, use_exif=photo.orientation > 1))._replace(path=photo.path)
    except ValueError as error:
        raise DataError(f"Cannot decode {photo.path.decode()}: {error}. Mend or remove it.") from None


# All the pixels of an image file, which is checked on the way.


def file_pixels(data: bytes, *, keep_depth: bool, use_exif: bool) -> np.ndarray:
    """Raises ValueError, with the reason, if it cannot be read."""
    try:
        if data.startswith(deep.NPY):
            return deep.npy_array(data)
        if keep_depth and data.startswith(deep.TIFF):
            return deep.tiff_pixels(data)
    except (MissingPackageError, MemoryError):
        raise
    except Exception as error:  # decoders raise many kinds
        raise ValueError(cause_of(data, error)) from None
    check = decodable_photo if keep_depth and not data.startswith(JPEG) else check_photo
    photo = check(data, use_exif=use_exif)
    with room_to_decode(bytes_to_decode(photo)):
        if not keep_depth:
            return decode(photo)
        if deep.is_16_bit_png(data):
            return upright(require("imagecodecs").png_decode(data), photo.orientation)
        image = open_image(data)
        return upright(np.asarray(image), photo.orientation) if image.mode[0] in "IF" else decode(photo)
