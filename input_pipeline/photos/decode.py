"""From a photo's bytes to upright RGB pixels, doing no more work than the crop needs."""

import contextlib
import functools
import importlib
import io
from typing import Any

import numpy as np
from PIL import Image

from input_pipeline.base.packages import require
from input_pipeline.photos.photo import Kind, Photo

Box = tuple[int, int, int, int]  # top, left, bottom, right

_CONTEXT = 2  # colour is interpolated from this many pixels beyond a box, so those are decoded too
_LEAST_WIDTH = 5  # libjpeg does not interpolate the colour of a narrower picture
_FLIPS_DOWN, _FLIPS_ACROSS = (3, 4, 7, 8), (2, 3, 6, 7)


def decode(photo: Photo, box: Box | None = None, *, shrink: int = 1) -> np.ndarray:
    """The upright pixels.

    Args:
        photo: As `check_photo` and `indexed` found it.
        box: The part that is wanted, of the upright photo.
        shrink: The pixels may be made smaller by up to this factor, which a JPEG gets for free.
    """
    data, whole = photo.data, _as_stored((0, 0, photo.height, photo.width), photo)
    wanted, held, factor = _as_stored(box, photo) if box else whole, whole, 1
    if photo.kind == Kind.PIXELS:
        pixels = data
    elif photo.kind == Kind.OTHER:
        pixels = viewed_pixels(open_image(data))
    else:
        factor = 1 << min(max(shrink, 1).bit_length() - 1, 3)
        if photo.kind == Kind.INDEXED_JPEG and wanted != whole:
            from input_pipeline.photos.jpeg_index import cut  # Numba is slow to import

            (top, left, bottom, right), more = wanted, _CONTEXT * factor
            left = min(left - more, right - _LEAST_WIDTH * factor)
            data, held = cut(data, photo.index_at, (top - more, left, bottom + more, right + more))
        least = {
            "min_height": -((held[0] - held[2]) // factor),
            "min_width": -((held[1] - held[3]) // factor),
        }
        pixels = require("simplejpeg").decode_jpeg(data, strict=False, **least if factor > 1 else {})
    top, left, bottom, right = (
        (edge - start + factor // 2) // factor for edge, start in zip(wanted, held[:2] * 2, strict=True)
    )
    return _upright(pixels[top:bottom, left:right], photo.orientation)


def _as_stored(box: Box, photo: Photo) -> Box:
    top, left, bottom, right = box
    if photo.orientation in _FLIPS_DOWN:
        top, bottom = photo.height - bottom, photo.height - top
    if photo.orientation in _FLIPS_ACROSS:
        left, right = photo.width - right, photo.width - left
    return (left, top, right, bottom) if photo.orientation > 4 else (top, left, bottom, right)


def open_image(data: Any) -> Image.Image:
    """Reads only the header."""
    return Image.open(io.BytesIO(data), formats=_formats())


@functools.cache
def _formats() -> list[str]:
    """Picture formats only: Pillow would hand some others to an outside program."""
    for plugin in ("pillow_heif", "pi_heif"):
        with contextlib.suppress(ImportError):
            importlib.import_module(plugin).register_heif_opener()
    Image.init()
    wanted = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF")
    return [name for name in wanted if name in Image.OPEN]


def viewed_pixels(image: Image.Image) -> np.ndarray:
    """RGB as a viewer shows it: 16 bits scaled down, and transparency over white."""
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F" and image.getextrema()[1] <= 1:  # type: ignore[operator]
        image = image.point(lambda value: value * 255 + 0.5)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation == 1:
        return pixels
    turned = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    down, across = (-1 if orientation in flips else 1 for flips in (_FLIPS_DOWN, _FLIPS_ACROSS))
    return np.ascontiguousarray(turned[::down, ::across])
