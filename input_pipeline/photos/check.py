"""Proving once that a file decodes, so that it cannot stop a run later."""

import contextlib
import io

import numpy as np
import simplejpeg
from PIL import ExifTags, Image

from input_pipeline.photos.decode import NOT_FAST, WHOLE_ONLY, Form, decode, open_image, viewed_pixels

MOST_PIXELS = 120_000_000
MOST_BYTES = 256 << 20
_SMALL_STORE_QUALITY = 90
_LEAST_PIXELS_TO_INDEX = 160 * 160
_LONGEST_JPEG_SIDE = 65_500
_HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf")


def check_photo(data: bytes, *, use_exif: bool) -> Form:
    """Decodes all of `data`. Raises ValueError, with the reason, if that fails."""
    if not data:
        raise ValueError("the file is empty")
    try:
        image = open_image(data)
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        kind = (
            WHOLE_ONLY
            if image.format in ("JPEG", "MPO") and image.mode != "CMYK" and _is_sound(data)
            else NOT_FAST
        )
        if kind == NOT_FAST:
            height, width, _ = viewed_pixels(image).shape
        else:
            height, width = image.height, image.width
    except Image.DecompressionBombError:
        raise ValueError(f"its header claims more than the limit of {MOST_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        if data[4:11] in _HEIC_BRANDS:
            raise ValueError("HEIC needs a decoder: pip install pillow-heif") from None
        raise ValueError("it is not an image in a format that can be read") from None
    except Exception as error:  # decoders raise many kinds
        raise ValueError(f"it is cut off or damaged ({error})") from None
    orientation = _orientation(image) if use_exif else 1
    return Form(*((width, height) if orientation > 4 else (height, width)), orientation, kind)


def _orientation(image: Image.Image) -> int:
    """Read after loading: Pillow turns some formats by itself, and then drops their tag."""
    with contextlib.suppress(Exception):  # a viewer ignores a damaged tag too
        if (tag := image.getexif().get(ExifTags.Base.Orientation, 1)) in range(1, 9):
            return int(tag)
    return 1


def _is_sound(jpeg: bytes) -> bool:
    """Whatever libjpeg-turbo so much as warns about is left to Pillow."""
    try:
        simplejpeg.decode_jpeg(jpeg, min_height=1, min_width=1, strict=True)
    except ValueError:
        return False
    return True


def indexed(data: bytes, form: Form) -> tuple[bytes, Form]:
    """Appends an index, where the photo is a JPEG that can have one and is large enough to gain."""
    if form.index_at != WHOLE_ONLY or form.height * form.width < _LEAST_PIXELS_TO_INDEX:
        return data, form
    from input_pipeline.photos.jpeg_index import build_index  # Numba is slow to import

    index = build_index(data, *((form.width, form.height) if form.orientation > 4 else form[:2]))
    return data + index, form._replace(index_at=len(data)) if index else form


def shrink_photo(data: bytes, form: Form, short_side: int) -> tuple[bytes, Form]:
    """An upright JPEG with that short side. A photo that is no larger is kept as it is."""
    shorter = min(form.height, form.width)
    size = round(form.width * short_side / shorter), round(form.height * short_side / shorter)
    if shorter <= short_side or max(size) > _LONGEST_JPEG_SIDE:
        return data, form
    pixels = decode(data, form, shrink=shorter // (2 * short_side))
    file = io.BytesIO()
    Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC).save(
        file, "JPEG", quality=_SMALL_STORE_QUALITY
    )
    return file.getvalue(), check_photo(file.getvalue(), use_exif=False)


def whole_photo(data: bytes) -> np.ndarray:
    """The RGB pixels of a file that was never prepared. Raises as `check_photo` does."""
    with contextlib.suppress(ValueError):
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        if height * width <= MOST_PIXELS and colours in ("YCbCr", "Gray"):
            return simplejpeg.decode_jpeg(data, strict=True)
    return decode(data, check_photo(data, use_exif=False))
