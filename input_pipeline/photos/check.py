"""Proving once that a file decodes, so that it cannot stop a run later."""

import contextlib
import io

import numpy as np
from PIL import ExifTags, Image

from input_pipeline.base.packages import require
from input_pipeline.photos.decode import decode, open_image, viewed_pixels
from input_pipeline.photos.photo import Kind, Photo

MOST_PIXELS = 120_000_000
MOST_BYTES = 256 << 20
_SMALL_STORE_QUALITY = 90
_LEAST_PIXELS_TO_INDEX = 160 * 160
_LONGEST_JPEG_SIDE = 65_500
_HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf")


def check_photo(data: bytes, *, use_exif: bool) -> Photo:
    """Decodes all of `data`. Raises ValueError, with the reason, if that fails."""
    if not data:
        raise ValueError("the file is empty")
    require("simplejpeg")  # here, as below its absence would be taken for damage
    try:
        image = open_image(data)
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        if image.format in ("JPEG", "MPO") and image.mode != "CMYK" and _is_sound(data):
            kind, height, width = Kind.JPEG, image.height, image.width
        else:
            kind, (height, width, _) = Kind.OTHER, viewed_pixels(image).shape
    except Image.DecompressionBombError:
        raise ValueError(f"its header claims more than the limit of {MOST_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        if data[4:11] in _HEIC_BRANDS:
            raise ValueError("HEIC needs a decoder: pip install pillow-heif") from None
        raise ValueError("it is not an image in a format that can be read") from None
    except Exception as error:  # decoders raise many kinds
        raise ValueError(f"it is cut off or damaged ({error})") from None
    orientation = _orientation(image) if use_exif else 1
    height, width = (width, height) if orientation > 4 else (height, width)
    return Photo(data, height, width, orientation, kind)


def _orientation(image: Image.Image) -> int:
    """Read after loading: Pillow turns some formats by itself, and then drops their tag."""
    with contextlib.suppress(Exception):  # a viewer ignores a damaged tag too
        if (tag := image.getexif().get(ExifTags.Base.Orientation, 1)) in range(1, 9):
            return int(tag)
    return 1


def _is_sound(jpeg: bytes) -> bool:
    """Whatever libjpeg-turbo so much as warns about is left to Pillow."""
    try:
        require("simplejpeg").decode_jpeg(jpeg, min_height=1, min_width=1, strict=True)
    except ValueError:
        return False
    return True


def indexed(photo: Photo) -> Photo:
    """Appends an index, where the photo is a JPEG that can have one and is large enough to gain."""
    if photo.kind != Kind.JPEG or photo.height * photo.width < _LEAST_PIXELS_TO_INDEX:
        return photo
    from input_pipeline.photos.jpeg_index import build_index  # Numba is slow to import

    size = (photo.width, photo.height) if photo.orientation > 4 else (photo.height, photo.width)
    if not (index := build_index(photo.data, *size)):
        return photo
    return photo._replace(data=photo.data + index, kind=Kind.INDEXED_JPEG, index_at=len(photo.data))


def shrink_photo(photo: Photo, short_side: int) -> Photo:
    """An upright JPEG with that short side. A photo that is no larger is kept as it is."""
    shorter = min(photo.height, photo.width)
    size = round(photo.width * short_side / shorter), round(photo.height * short_side / shorter)
    if shorter <= short_side or max(size) > _LONGEST_JPEG_SIDE:
        return photo
    pixels = decode(photo, shrink=shorter // (2 * short_side))
    file = io.BytesIO()
    Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC).save(
        file, "JPEG", quality=_SMALL_STORE_QUALITY
    )
    return check_photo(file.getvalue(), use_exif=False)


def as_file(photo: Photo) -> Photo:
    """Pixels are kept without loss, as PNG."""
    if photo.kind != Kind.PIXELS:
        return photo
    Image.fromarray(photo.data).save(file := io.BytesIO(), "PNG", compress_level=1)
    return photo._replace(data=file.getvalue(), kind=Kind.OTHER)


def whole_photo(data: bytes) -> np.ndarray:
    """The RGB pixels of a file that was never prepared. Raises as `check_photo` does."""
    simplejpeg = require("simplejpeg")
    with contextlib.suppress(ValueError):
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        if height * width <= MOST_PIXELS and colours in ("YCbCr", "Gray"):
            return simplejpeg.decode_jpeg(data, strict=True)
    return decode(check_photo(data, use_exif=False))
