"""From a photo's bytes to upright RGB pixels, doing no more work than the crop needs."""

import contextlib
import functools
import importlib
import io
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

# The store's columns beside "image", which holds the bytes.
FORM, PATH = "photo/form", "photo/path"

DECODED, NOT_FAST, WHOLE_ONLY = -2, -1, 0
_CONTEXT_ROWS = 16  # colour is interpolated from the block below, so that is decoded too


class Form(NamedTuple):
    """What preparing learned about a photo. The size is the upright one."""

    height: int
    width: int
    orientation: int  # EXIF's 1 to 8
    # Where a baseline JPEG's header holds its height. WHOLE_ONLY for other JPEGs; NOT_FAST for Pillow;
    # DECODED where the data is already pixels.
    height_offset: int


def decode(data: Any, form: Form, *, rows: int | None = None, shrink: int = 1) -> tuple[np.ndarray, int]:
    """Returns the pixels and the factor by which they were shrunk.

    Args:
        data: The encoded bytes.
        form: As `check_photo` found it.
        rows: Only this many rows from the top are needed; the rest may be missing.
        shrink: The pixels may be made smaller by up to this factor, which a JPEG gets for free.
    """
    if form.height_offset == DECODED:
        return data, 1
    if form.height_offset == NOT_FAST:
        return _upright(viewed_pixels(open_image(data)), form.orientation), 1
    height, width = (form.width, form.height) if form.orientation > 4 else (form.height, form.width)
    if rows and rows + _CONTEXT_ROWS < height and form.orientation == 1 and form.height_offset != WHOLE_ONLY:
        # Told that the picture ends below the crop, the decoder stops there.
        height, data = rows + _CONTEXT_ROWS, bytearray(data)
        data[form.height_offset : form.height_offset + 2] = height.to_bytes(2, "big")
    factor = 1 << min(max(shrink, 1).bit_length() - 1, 3)
    least = {"min_height": -(-height // factor), "min_width": -(-width // factor)} if factor > 1 else {}
    return _upright(simplejpeg.decode_jpeg(data, strict=False, **least), form.orientation), factor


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
    down, across = (-1 if orientation in flips else 1 for flips in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return np.ascontiguousarray(turned[::down, ::across])
