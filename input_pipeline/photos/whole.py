"""All the pixels of an image file, which is checked on the way."""

import numpy as np

from input_pipeline.base.memory import room_to_decode
from input_pipeline.base.packages import MissingPackageError, require
from input_pipeline.photos import deep
from input_pipeline.photos.causes import cause_of
from input_pipeline.photos.check import check_photo
from input_pipeline.photos.decode import bytes_to_decode, decode
from input_pipeline.photos.viewing import open_image


def file_pixels(data: bytes, *, keep_depth: bool, use_exif: bool) -> np.ndarray:
    """Raises ValueError, with the reason, if it cannot be read."""
    try:
        if data.startswith(deep.NPY):
            return deep.npy_array(data)
        if keep_depth and data.startswith(deep.TIFF):
            return deep.tiff_pixels(data)
    except MissingPackageError:
        raise
    except Exception as error:  # decoders raise many kinds
        raise ValueError(cause_of(data, error)) from None
    photo = check_photo(data, use_exif=use_exif)
    with room_to_decode(bytes_to_decode(photo)):
        if not keep_depth:
            return decode(photo)
        if deep.is_16_bit_png(data):
            return require("imagecodecs").png_decode(data)
        return np.asarray(image) if (image := open_image(data)).mode[0] in "IF" else decode(photo)
