"""From a photo's bytes to upright RGB pixels, doing no more work than the crop needs."""

import contextlib
import os
from typing import Any

import numpy as np

from input_pipeline.base.errors import DataError
from input_pipeline.base.packages import require
from input_pipeline.photos.causes import cause_of
from input_pipeline.photos.jpeg_header import is_baseline
from input_pipeline.photos.jpeg_index import build_index, cut
from input_pipeline.photos.photo import Box, Kind, Photo, runs_of
from input_pipeline.photos.viewing import BYTES_TO_VIEW_A_PIXEL, open_image, viewed_pixels

_LEAST_PIXELS_TO_SAVE = 1 << 20  # for which a JPEG with no index gets one for a single crop
_FLIPS_DOWN, _FLIPS_ACROSS = (3, 4, 7, 8), (2, 3, 6, 7)


def decode(photo: Photo, box: Box | None = None, *, shrink: int = 1) -> np.ndarray:
    """The upright pixels, or all of a label map. Raises DataError if the bytes are not what `photo` says.

    Args:
        photo: As `check.py` found it.
        box: The part that is wanted, of the upright photo.
        shrink: The pixels may be made smaller by up to this factor, which a JPEG gets for free.
    """
    if photo.kind == Kind.RUNS:
        lengths, labels = runs_of(photo).T
        return labels.astype(np.int32).repeat(lengths).reshape(photo.height, photo.width)
    whole = _as_stored((0, 0, photo.height, photo.width), photo)
    wanted, pixels = _as_stored(box, photo) if box else whole, None
    if photo.kind == Kind.PIXELS:
        pixels = _part(photo.data, whole, wanted, 1)
    elif photo.kind != Kind.OTHER:
        pixels = _by_libjpeg(photo, whole, wanted, shrunk_by(shrink))
    return upright(_by_pillow(photo, whole, wanted) if pixels is None else pixels, photo.orientation)


def bytes_to_decode(photo: Photo, box: Box | None = None, *, shrink: int = 1) -> int:
    """About the most memory that `decode` holds at once."""
    if photo.kind == Kind.PIXELS:
        return 0
    whole, factor = photo.height * photo.width, shrunk_by(shrink)
    if photo.kind == Kind.OTHER:
        return BYTES_TO_VIEW_A_PIXEL * whole
    if photo.kind == Kind.INDEXED_JPEG:
        return 3 * (_area(box) if box else whole) // factor**2 + 2 * len(photo.data)
    # Making an index takes five bytes for each of the file's, and a coefficient takes two.
    return 3 * whole // factor**2 + (5 * len(photo.data) if is_baseline(photo.data) else 6 * whole)


def shrunk_by(shrink: int) -> int:
    """What a JPEG takes up of that factor."""
    return 1 << min(max(shrink, 1).bit_length() - 1, 3)


def _area(box: Box) -> int:
    return (box[2] - box[0]) * (box[3] - box[1])


def _by_libjpeg(photo: Photo, whole: Box, wanted: Box, factor: int) -> np.ndarray | None:
    """An index only saves time: where it fails, all is decoded. None where libjpeg so much as warns."""
    data: Any = photo.data
    index: Any = b""
    if photo.kind == Kind.INDEXED_JPEG:
        data, index = memoryview(data)[: photo.index_at], memoryview(data)[photo.index_at :]
    elif _area(whole) - 4 * _area(wanted) >= _LEAST_PIXELS_TO_SAVE * factor**2 and is_baseline(data):
        index = build_index(bytes(data), *whole[2:])
    if index and wanted != whole:
        with contextlib.suppress(ValueError):
            return _from_jpeg(*cut(data, index, wanted, whole[2:], factor), wanted, factor)
    with contextlib.suppress(ValueError):
        return _from_jpeg(data, whole, wanted, factor)
    return None


def _from_jpeg(data: object, held: Box, wanted: Box, factor: int) -> np.ndarray:
    height, width = -((held[0] - held[2]) // factor), -((held[1] - held[3]) // factor)
    least = {"min_height": height, "min_width": width} if factor > 1 else {}
    pixels = require("simplejpeg").decode_jpeg(data, strict=True, **least)
    if pixels.shape[:2] != (height, width):
        raise ValueError("The JPEG is not of the size that was recorded.")
    return _part(pixels, held, wanted, factor)


def _part(pixels: np.ndarray, held: Box, wanted: Box, factor: int) -> np.ndarray:
    top, left, bottom, right = (
        (edge - start + factor // 2) // factor for edge, start in zip(wanted, held[:2] * 2, strict=True)
    )
    return pixels[top:bottom, left:right]


def _by_pillow(photo: Photo, whole: Box, wanted: Box) -> np.ndarray:
    try:
        (image := open_image(photo.data)).load()
        if (image.height, image.width) != whole[2:]:
            raise ValueError("its size is not the one that was recorded")
        return viewed_pixels(image, wanted)
    except MemoryError:
        raise
    except Exception as error:  # decoders raise many kinds
        raise DataError(
            f"Cannot decode {os.fsdecode(bytes(photo.path))}: {cause_of(photo.data, error)}. "
            "Mend or remove it; if it is in a store, prepare that again."
        ) from None


def _as_stored(box: Box, photo: Photo) -> Box:
    top, left, bottom, right = box
    if photo.orientation in _FLIPS_DOWN:
        top, bottom = photo.height - bottom, photo.height - top
    if photo.orientation in _FLIPS_ACROSS:
        left, right = photo.width - right, photo.width - left
    return (left, top, right, bottom) if photo.orientation > 4 else (top, left, bottom, right)


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Turns pixels as they are stored by an EXIF orientation."""
    if orientation == 1:
        return pixels
    turned = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    down, across = (-1 if orientation in flips else 1 for flips in (_FLIPS_DOWN, _FLIPS_ACROSS))
    return np.ascontiguousarray(turned[::down, ::across])
