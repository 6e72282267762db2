"""All the pixels of an image file, which is checked on the way."""

import numpy as np

from input_pipeline.base.memory import room_to_decode
from input_pipeline.base.packages import MissingPackageError, require
from input_pipeline.photos import deep
from input_pipeline.photos.causes import JPEG, cause_of
from input_pipeline.photos.check import check_photo, decodable_photo
from input_pipeline.photos.decode import bytes_to_decode, decode, upright
from input_pipeline.photos.viewing import open_image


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
