"""The one door for pixels: whatever Pillow holds, as a viewer would show it."""

import contextlib
import functools
import importlib
import io
import logging
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from input_pipeline.photos.deep import TIFF, tiff_pixels
from input_pipeline.photos.photo import Box

BYTES_TO_VIEW_A_PIXEL = 16  # Pillow's own four, and its copies on the way to an array
_MOST_PROFILE_BYTES = 64 << 20
_BITS, _COLOURS, _SAMPLES, _PLANAR, _EXTRA_SAMPLES = 258, 262, 277, 284, 338  # TIFF's tags
_RGB, _ALPHAS = 2, {1, 2}


def open_image(data: Any) -> Image.Image:
    """Reads only the header, except of a TIFF that Pillow cannot read rightly."""
    try:
        image = Image.open(io.BytesIO(data), formats=_formats())
    except Image.UnidentifiedImageError:
        if not bytes(data[:4]).startswith(TIFF):
            raise
        return _first_bands(tiff_pixels(data))
    return _first_bands(tiff_pixels(data)) if _is_misread(image) else image


def is_image_file(path: str) -> bool:
    with contextlib.suppress(Exception):  # decoders raise many kinds
        if Path(path).is_file():  # opening a pipe would wait
            Image.open(path, formats=_formats()).close()
            return True
    return False


def has_unseen_bands(image: Image.Image) -> bool:
    """Whether it is an RGB TIFF with more bands, which it does not call alpha."""
    tags = getattr(image, "tag_v2", {})
    has_more = tags.get(_COLOURS) == _RGB and tags.get(_SAMPLES, 1) > 3
    return has_more and not _ALPHAS & {*tags.get(_EXTRA_SAMPLES, ())}


def _is_misread(image: Image.Image) -> bool:
    """Pillow makes noise of deep planes, and takes a fourth band that has no name for alpha."""
    tags = getattr(image, "tag_v2", {})
    has_deep_planes = tags.get(_PLANAR) == 2 and tags.get(_SAMPLES, 1) > 1 and max(tags.get(_BITS, [8])) > 8
    return has_deep_planes or (has_unseen_bands(image) and image.mode == "RGBA")


def _first_bands(pixels: np.ndarray) -> Image.Image:
    """Scaled as `viewed_pixels` scales one band."""
    shown: Any = np.nan_to_num(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0])
    if pixels.dtype.kind == "f" and shown.max() <= 1:
        shown = shown * 255.0 + 0.5
    elif pixels.dtype.kind != "f" and pixels.dtype.itemsize > 1:
        shown = shown >> 8
    image = Image.fromarray(shown.clip(0, 255).astype(np.uint8))
    image.info["held"] = f"{pixels.shape[2]} band(s) of {pixels.dtype}"
    return image


@functools.cache
def _formats() -> list[str]:
    """Picture formats only: Pillow would hand some others to an outside program."""
    for plugin in ("pillow_heif", "pi_heif"):
        with contextlib.suppress(ImportError):
            importlib.import_module(plugin).register_heif_opener()
    Image.init()
    # Its own limit is 1 MB, which a printer's colour profile passes.
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, _MOST_PROFILE_BYTES)
    # tifffile reads such files, so this is no error.
    logging.getLogger("PIL.TiffImagePlugin").addFilter(
        lambda record: "More samples per" not in str(record.msg)
    )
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
