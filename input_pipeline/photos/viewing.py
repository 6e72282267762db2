"""The one door for pixels: whatever Pillow holds, as a viewer would show it."""

import contextlib
import functools
import importlib
import io
from typing import Any

import numpy as np
from PIL import Image

from input_pipeline.photos.photo import Box

BYTES_TO_VIEW_A_PIXEL = 16  # Pillow's own four, and its copies on the way to an array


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


def viewed_pixels(image: Image.Image, box: Box | None = None, *, keep_gray: bool = False) -> np.ndarray:
    """RGB, with 16 bits scaled down and transparency over white. `keep_gray` gives gray one channel."""
    is_gray = keep_gray and has_no_colour(image)
    is_on_0_to_1 = image.mode == "F" and image.getextrema()[1] <= 1  # type: ignore[operator]
    if box and box != (0, 0, image.height, image.width):
        image = image.crop((box[1], box[0], box[3], box[2]))
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif is_on_0_to_1:
        image = image.point(lambda value: value * 255 + 0.5)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("L"))[..., None] if is_gray else np.asarray(image.convert("RGB"))


def has_no_colour(image: Image.Image) -> bool:
    return image.mode != "P" and Image.getmodebase(image.mode) == "L"
