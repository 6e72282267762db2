"""From a photo's bytes to upright RGB pixels, doing no more work than the crop needs."""

import contextlib
import functools
import importlib
import io
import logging
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from input_pipeline.images.jpeg_index import build_index, cut, frame_of, is_baseline
from input_pipeline.images.photo import Box, Encoding, Photo, runs_of
from input_pipeline.io.packages import require
from input_pipeline.schema import DataError

# Image files that hold more than 8 bits or three bands, read without losing any.


MOST_VALUES = 360_000_000  # three for each pixel of the largest photo
TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PNG, NPY = b"\x89PNG", b"\x93NUMPY"
_PNG_BITS_AT = 24


def is_16_bit_png(data: Any) -> bool:
    return bytes(data[: len(PNG)]) == PNG and bytes(data[_PNG_BITS_AT : _PNG_BITS_AT + 1]) == b"\x10"


def tiff_pixels(data: Any) -> np.ndarray:
    """(H, W, C), whether its bands are interleaved, planes or pages."""
    require("imagecodecs")
    with require("tifffile").TiffFile(io.BytesIO(data)) as file:
        series = file.series[0]
        alike = [each for each in file.series if each.shape == series.shape]  # pages that were appended
        _check_size((len(alike), *series.shape))
        if series.keyframe.photometric.name not in ("MINISBLACK", "RGB"):
            raise NotImplementedError(f"its colours are {series.keyframe.photometric.name}, not gray or RGB")
        pixels, axes = np.stack([each.asarray(maxworkers=1) for each in alike]), f"Q{series.axes}"
    pixels = np.moveaxis(pixels, (axes.index("Y"), axes.index("X")), (0, 1))
    return pixels.reshape(*pixels.shape[:2], -1)


def npy_array(data: Any) -> np.ndarray:
    _check_size(npy_header(io.BytesIO(data))[0])
    return np.load(io.BytesIO(data), allow_pickle=False)


def npy_header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether it is in Fortran's order, and the dtype. The file is left at the first value."""
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    return getattr(np.lib.format, f"read_array_header_{1 if is_first_version else 2}_0")(file)


def _check_size(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MOST_VALUES:
        raise OverflowError(f"its header claims more than the limit of {MOST_VALUES:,} values")


# The one door for pixels: whatever Pillow holds, as a viewer would show it.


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


# Why a file cannot be read, and what reading it as a photo would lose.


JPEG = b"\xff\xd8"
LFS_POINTER = b"version https://git-lfs"
IS_LFS_POINTER = "it is a Git LFS pointer, not the file itself: run git lfs pull"

_CONVERT = "which is not supported: convert it to JPEG or PNG"
_FOREIGN = (  # where each kind of file has its mark
    (4, (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf"), "HEIC needs a decoder: pip install pillow-heif"),
    (4, b"ftypavi", "AVIF needs a newer Pillow, or this one is damaged"),
    (4, b"ftyp", f"it is a video or a camera's raw file, {_CONVERT}"),
    (0, (b"\xff\x0a", b"\0\0\0\x0cJXL "), f"it is JPEG XL, {_CONVERT}"),
    (0, b"%PDF", f"it is a PDF, {_CONVERT}"),
    (0, b"8BPS", f"it is a Photoshop file, {_CONVERT}"),
    (0, b"v/1\x01", f"it is OpenEXR, {_CONVERT}"),
    (128, b"DICM", f"it is DICOM, {_CONVERT}"),
    (0, LFS_POINTER, IS_LFS_POINTER),
)
_MARKUP = {
    b"<svg": f"it is an SVG drawing, {_CONVERT}",
    b"<html": "it is not an image but a web page, as a failed download leaves",
}
_OURS = (JPEG, PNG, *TIFF, b"GIF8", b"RIFF", b"BM")
_USUAL_FRAMES = (0xC0, 0xC1, 0xC2)
_CAUSES_BITS, _SAMPLE_FORMAT = 258, 339  # TIFF's tags
_LEAST_BRIGHTNESS = 64  # of 255, for the brightest pixel of a file that uses all of its 16 bits
_SIGNS_OF_A_LIMIT = ("unsupported", "not supported", "not available", "not implemented", "unknown")


def cause_of(data: Any, error: Exception) -> str:
    start, detail = (
        bytes(data[:1024]),
        "" if isinstance(error, Image.UnidentifiedImageError) else f" ({error})",
    )
    for at, marks, cause in _FOREIGN:
        if start.startswith(marks, at):
            return cause
    if isinstance(error, OverflowError):
        return str(error)
    if start.startswith(NPY):
        return f"it is a NumPy array that cannot be used{detail or ' among photos'}"
    if start.startswith(JPEG) and (frame := frame_of(data)):
        if frame.bits != 8:
            return f"it is a {frame.bits}-bit JPEG, {_CONVERT}"
        if frame.marker not in _USUAL_FRAMES:
            return f"it is a lossless, hierarchical or arithmetic-coded JPEG, {_CONVERT}"
    if isinstance(error, NotImplementedError) or any(sign in detail.lower() for sign in _SIGNS_OF_A_LIMIT):
        return f"it is of a kind that is not supported{detail}: convert it to JPEG or PNG"
    if detail or start.startswith(_OURS):
        return f"it is cut off or damaged{detail}"
    markup = (cause for mark, cause in _MARKUP.items() if mark in start.lower())
    return next(markup, "it is not an image in a format that can be read")


def lost_depth(image: Image.Image, data: Any = b"") -> str:
    """Describes the pixels if 8-bit RGB cannot show them. `data` is the image's file, where there is one.

    A 16-bit image that uses its upper bits is shown by them. One that does not, such as a 12-bit scan, would
    come out black.
    """
    tags = getattr(image, "tag_v2", {})
    bits = max(tags.get(_CAUSES_BITS, [8]))
    if "held" in image.info:
        return image.info["held"]
    if has_unseen_bands(image):
        return "bands that are not colours"
    if image.mode == "F" or 2 in tags.get(_SAMPLE_FORMAT, ()) or bits > 16:
        return "float, signed or 32-bit pixels"
    is_deep = image.mode.startswith("I") or is_16_bit_png(data) or bits > 8
    if is_deep and viewed_pixels(image).max() < _LEAST_BRIGHTNESS:
        return "16-bit pixels that do not use their upper bits"
    return ""


def lost_pages(image: Image.Image) -> str:
    """Describes a TIFF's pages if there are several of one size. A smaller page is a preview."""
    if image.format != "TIFF" or (pages := getattr(image, "n_frames", 1)) == 1:
        return ""
    size, is_preview = image.size, False
    with contextlib.suppress(Exception):  # Decoders raise many kinds.
        image.seek(1)
        is_preview = image.width < size[0]
    image.seek(0)
    return "" if is_preview else f"{pages} pages"


# From a photo's bytes to upright RGB pixels, doing no more work than the crop needs.


_LEAST_PIXELS_TO_SAVE = 1 << 20  # for which a JPEG with no index gets one for a single crop
_FLIPS_DOWN, _FLIPS_ACROSS = (3, 4, 7, 8), (2, 3, 6, 7)


def decode(photo: Photo, box: Box | None = None, *, shrink: int = 1) -> np.ndarray:
    """The upright pixels, or all of a label map. Raises DataError if the bytes are not what `photo` says.

    Args:
        photo: As `check.py` found it.
        box: The part that is wanted, of the upright photo.
        shrink: The pixels may be made smaller by up to this factor, which a JPEG gets for free.
    """
    if photo.kind == Encoding.RUNS:
        lengths, labels = runs_of(photo).T
        return labels.astype(np.int32).repeat(lengths).reshape(photo.height, photo.width)
    whole = _as_stored((0, 0, photo.height, photo.width), photo)
    wanted, pixels = _as_stored(box, photo) if box else whole, None
    if photo.kind == Encoding.PIXELS:
        pixels = _part(photo.data, whole, wanted, 1)
    elif photo.kind != Encoding.OTHER:
        pixels = _by_libjpeg(photo, whole, wanted, shrunk_by(shrink))
    return upright(_by_pillow(photo, whole, wanted) if pixels is None else pixels, photo.orientation)


def bytes_to_decode(photo: Photo, box: Box | None = None, *, shrink: int = 1) -> int:
    """About the most memory that `decode` holds at once."""
    if photo.kind == Encoding.PIXELS:
        return 0
    whole, factor = photo.height * photo.width, shrunk_by(shrink)
    if photo.kind == Encoding.OTHER:
        return BYTES_TO_VIEW_A_PIXEL * whole
    if photo.kind == Encoding.INDEXED_JPEG:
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
    if photo.kind == Encoding.INDEXED_JPEG:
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
