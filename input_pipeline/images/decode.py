"""Image files are recognised by their content, so a file may have any suffix or none.

**Formats.** JPEG, PNG, WebP, BMP, TIFF, GIF, PPM, JPEG 2000 and AVIF are supported. HEIC needs
`pip install pillow-heif`. **A file may have at most 120 million pixels and 256 MiB.**

**Decoding.** By default, every image becomes 8-bit RGB.

- Transparent pixels are drawn over white. Colour profiles are not applied. An animation gives its first
  frame.
- Images are turned upright by their EXIF orientation, unless you pass `use_exif=False`. ImageNet ignores the
  orientation by default, as published results do.
- A JPEG that lacks only its end marker is accepted. A JPEG that lacks part of its picture is a bad file. In
  ImageNet and TFDS data sets it is accepted, and the missing part is gray.
- A 16-bit image keeps its upper eight bits, provided that some pixel uses the top two bits.
- Any other file with more than 8 bits, more than three bands or several pages is a bad file, unless you pass
  `pixel_range`.

**Storage.** A store holds a copy of each file's bytes. It adds an index to JPEGs, so that a crop can be
decoded without the rest of the image. The store is therefore about a tenth larger than the files. With
`store_size=256`, larger images are instead shrunk to that short side and stored as JPEGs of quality 90. Those
are smaller and much faster to decode.

**High-bit-depth and float files.** With `pixel_range`, `load` and `from_files` read files at their own bit
depth. This works for 16-bit PNGs, `.npy` files, and TIFFs with any number of bands, stored as samples, planes
or pages.

- The dtypes uint8, uint16, int16, float16 and float32 are kept. Any other becomes float32.
- The images are stored as arrays, so they must all have one shape, and `Source.paths` is not available.
- `store_size=N` resizes the central square of each image to N x N.
- A file may hold at most 360 million values.
"""

# `decode` uses libjpeg-turbo and imagecodecs where it can, because they release the GIL for a whole file.
# Otherwise it uses Pillow, whose images all become pixels in `viewed_pixels`. Batches come here only for what
# native/ cannot decode. The rest of this module reads TIFF and NumPy files at their full bit depth, and
# explains why a file cannot be read, or what it would lose as 8-bit RGB.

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

from input_pipeline.images.jpeg_index import frame_of, is_baseline
from input_pipeline.images.photo import Box, Encoding, Photo, runs_of
from input_pipeline.io.packages import require
from input_pipeline.schema import DataError

# The bytes with which each kind of file starts.
JPEG, PNG, NPY = b"\xff\xd8", b"\x89PNG", b"\x93NUMPY"
TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
LFS_POINTER = b"version https://git-lfs"

IS_LFS_POINTER = "it is a Git LFS pointer, not the file itself: run git lfs pull"
PILLOW_BYTES_PER_PIXEL = 16  # Pillow's own four, and the copies that it makes on the way to an array.

_MAX_VALUES = 360_000_000  # Three for each pixel of the largest photo.
_MAX_PROFILE_BYTES = 64 << 20
_BYTES_FOR_COEFFICIENTS = 6  # A progressive JPEG takes two for each channel of a pixel.
_MIN_BRIGHTNESS = 64  # Out of 255. The brightest pixel of a file that uses all of its 16 bits reaches this.
_PNG_BIT_DEPTH_OFFSET = 24
_PLAIN_PNG_TYPES = (b"\x08\0", b"\x08\2", b"\x08\6")  # The bit depth, and then gray, RGB or RGBA.
_WEBP_FLAGS_OFFSET, _WEBP_IS_ANIMATED = 20, 2
_LOST_BLOCK_WARNINGS = ("premature end of data segment", "bad huffman code", "instead of rst")
_SUPPORTED_JPEG_FRAMES = (0xC0, 0xC1, 0xC2)
_FLIPPED_VERTICALLY, _FLIPPED_HORIZONTALLY = (3, 4, 7, 8), (2, 3, 6, 7)  # EXIF orientations

# TIFF tags, and some of their values.
_BITS_PER_SAMPLE, _SAMPLES_PER_PIXEL = 258, 277
_PHOTOMETRIC, _RGB = 262, 2
_PLANAR_CONFIGURATION, _SEPARATE_PLANES = 284, 2
_EXTRA_SAMPLES, _ALPHAS = 338, {1, 2}
_SAMPLE_FORMAT, _SIGNED = 339, 2

_CONVERT = "which is not supported: convert it to JPEG or PNG"
_UNSUPPORTED_FORMATS = (  # The offset of each format's signature, the signature, and the explanation.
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
    b"<html": "it is not an image but a web page, which a failed download may have left",
}
_SUPPORTED_SIGNATURES = (JPEG, PNG, *TIFF, b"GIF8", b"RIFF", b"BM")
_UNSUPPORTED_PHRASES = ("unsupported", "not supported", "not available", "not implemented", "unknown")


def decode(photo: Photo, box: Box | None = None, *, shrink: int = 1) -> np.ndarray:
    """Decodes a photo, or a part of it.

    Args:
        photo: The photo, as check.py described it.
        box: The part of the upright photo to decode. The default is all of it.
        shrink: The result may be smaller by up to this factor, which a JPEG decoder gives for free.

    Returns:
        Upright RGB pixels. A label map is always decoded whole, as int32.

    Raises:
        DataError: If the bytes are not what `photo` says.
    """
    if photo.kind == Encoding.RUNS:
        lengths, labels = runs_of(photo).T
        return labels.astype(np.int32).repeat(lengths).reshape(photo.height, photo.width)
    whole = _stored_box((0, 0, photo.height, photo.width), photo)
    wanted = _stored_box(box, photo) if box else whole
    pixels = None
    if photo.kind == Encoding.PIXELS:
        pixels = _crop(photo.data, wanted, 1)
    elif photo.kind == Encoding.OTHER:
        pixels = _decode_with_imagecodecs(photo, whole, wanted)
    else:
        pixels = _decode_with_libjpeg(photo, whole, wanted, jpeg_scale(shrink))
    if pixels is None:
        pixels = _decode_with_pillow(photo, whole, wanted)
    return upright(pixels, photo.orientation)


def bytes_to_decode(photo: Photo, *, shrink: int = 1) -> int:
    """Estimates the peak memory that `decode` takes."""
    if photo.kind == Encoding.PIXELS:
        return 0
    area, factor = photo.height * photo.width, jpeg_scale(shrink)
    if photo.kind == Encoding.OTHER:
        return PILLOW_BYTES_PER_PIXEL * area
    return 3 * area // factor**2 + (0 if is_baseline(photo.data) else _BYTES_FOR_COEFFICIENTS * area)


def jpeg_scale(shrink: int) -> int:
    """Returns the largest factor up to `shrink` by which libjpeg can shrink a photo: 1, 2, 4 or 8."""
    return 1 << min(max(shrink, 1).bit_length() - 1, 3)


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Applies an EXIF orientation to pixels that are in their stored order."""
    if orientation == 1:
        return pixels
    turned = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    row_step = -1 if orientation in _FLIPPED_VERTICALLY else 1
    column_step = -1 if orientation in _FLIPPED_HORIZONTALLY else 1
    return np.ascontiguousarray(turned[::row_step, ::column_step])


def _stored_box(box: Box, photo: Photo) -> Box:
    """Converts a box in the upright photo to the coordinates of the stored pixels."""
    top, left, bottom, right = box
    if photo.orientation in _FLIPPED_VERTICALLY:
        top, bottom = photo.height - bottom, photo.height - top
    if photo.orientation in _FLIPPED_HORIZONTALLY:
        left, right = photo.width - right, photo.width - left
    return (left, top, right, bottom) if photo.orientation > 4 else (top, left, bottom, right)


def _decode_with_libjpeg(photo: Photo, whole: Box, wanted: Box, factor: int) -> np.ndarray | None:
    """Returns the pixels, or None if libjpeg gives a harmless warning or the size is not the recorded one."""
    data = memoryview(photo.data)[: photo.index_at] if photo.kind == Encoding.INDEXED_JPEG else photo.data
    height, width = math.ceil(whole[2] / factor), math.ceil(whole[3] / factor)
    scaling = {"min_height": height, "min_width": width} if factor > 1 else {}
    try:
        pixels = require("simplejpeg").decode_jpeg(data, strict=True, **scaling)
    except ValueError as warning:
        if reason := lost_blocks(str(warning)):  # It was never checked, or has been damaged since.
            raise _undecodable(photo, reason) from None
        return None
    return _crop(pixels, wanted, factor) if pixels.shape[:2] == (height, width) else None


def _decode_with_imagecodecs(photo: Photo, whole: Box, wanted: Box) -> np.ndarray | None:
    """Returns the same pixels as Pillow for a plain PNG or WebP, and None for any other file."""
    if _is_plain_png(photo.data):
        decoder = "spng_decode"
    elif _is_still_webp(photo.data):
        decoder = "webp_decode"
    else:
        return None
    try:
        pixels = getattr(require("imagecodecs"), decoder)(photo.data)
    except MemoryError:
        raise
    except Exception:  # Pillow may still read it, or else will say what is wrong.
        return None
    if pixels.shape[:2] != whole[2:]:
        return None
    pixels = _crop(pixels, wanted, 1)
    return pixels if pixels.shape[2:] == (3,) else viewed_pixels(Image.fromarray(pixels))


def _is_plain_png(data: Any) -> bool:
    """Returns whether a file is a PNG of 8-bit gray, RGB or RGBA, with no transparent colour or animation."""
    start = bytes(data[: _PNG_BIT_DEPTH_OFFSET + 2])
    if not (start.startswith(PNG) and start[_PNG_BIT_DEPTH_OFFSET:] in _PLAIN_PNG_TYPES):
        return False
    at = len(PNG) + 4  # A chunk has a length, a type, its data and a checksum.
    while (chunk_type := bytes(data[at + 4 : at + 8])) not in (b"IDAT", b"tRNS", b"acTL", b""):
        at += 12 + int.from_bytes(data[at : at + 4])
    return chunk_type == b"IDAT"


def _is_still_webp(data: Any) -> bool:
    start = bytes(data[: _WEBP_FLAGS_OFFSET + 1])
    if start[8:16] == b"WEBPVP8X":  # Only this extended form has flags.
        return not start[-1] & _WEBP_IS_ANIMATED
    return start[8:15] == b"WEBPVP8"


def _crop(pixels: np.ndarray, box: Box, factor: int) -> np.ndarray:
    """Returns a box of a photo from its pixels, which have been shrunk by `factor`."""
    top, left, bottom, right = ((edge + factor // 2) // factor for edge in box)
    return pixels[top:bottom, left:right]


def _decode_with_pillow(photo: Photo, whole: Box, wanted: Box) -> np.ndarray:
    try:
        image = open_image(photo.data)
        image.load()
        if (image.height, image.width) != whole[2:]:
            raise ValueError("its size is not the one that was recorded")
        return viewed_pixels(image, wanted)
    except MemoryError:
        raise
    except Exception as error:  # Decoders raise many exception types.
        raise _undecodable(photo, failure_reason(photo.data, error)) from None


def _undecodable(photo: Photo, reason: str) -> DataError:
    return DataError(
        f"Cannot decode {os.fsdecode(bytes(photo.path))}: {reason}. "
        "Fix or remove it. If it is in a store, prepare the store again."
    )


def lost_blocks(warning: str) -> str:
    """Explains a warning of libjpeg's if it means that part of the picture is lost, and else returns ""."""
    is_lost = any(phrase in warning.lower() for phrase in _LOST_BLOCK_WARNINGS)
    return f"part of its picture is missing, and would be gray ({warning})" if is_lost else ""


def open_image(data: Any) -> Image.Image:
    """Opens a file's bytes with Pillow, which reads only the header.

    A TIFF that Pillow cannot read correctly is decoded whole with tifffile instead.
    """
    try:
        image = Image.open(io.BytesIO(data), formats=_pillow_formats())
    except Image.UnidentifiedImageError:
        if not bytes(data[:4]).startswith(TIFF):
            raise
        return _first_bands(tiff_pixels(data))
    return _first_bands(tiff_pixels(data)) if _pillow_misreads(image) else image


def is_image_file(path: str) -> bool:
    """Returns whether Pillow recognises the file's header as that of an image."""
    with contextlib.suppress(Exception):  # Decoders raise many exception types.
        if Path(path).is_file():  # Opening a pipe would block.
            Image.open(path, formats=_pillow_formats()).close()
            return True
    return False


def viewed_pixels(image: Image.Image, box: Box | None = None, *, keep_gray: bool = False) -> np.ndarray:
    """Returns 8-bit RGB pixels as a viewer shows them, with 16 bits scaled down and transparency over white.

    Args:
        image: A Pillow image of any mode.
        box: The part to return. The default is all of it.
        keep_gray: Whether a grayscale image gives one channel instead of three.
    """
    is_gray = keep_gray and is_grayscale(image)
    is_unit_float = image.mode == "F" and image.getextrema()[1] <= 1  # type: ignore[operator]
    if box and box != (0, 0, image.height, image.width):
        image = image.crop((box[1], box[0], box[3], box[2]))
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif is_unit_float:
        image = image.point(lambda value: value * 255 + 0.5)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("L"))[..., None] if is_gray else np.asarray(image.convert("RGB"))


def is_grayscale(image: Image.Image) -> bool:
    """Returns whether the image's mode is a grayscale one. It does not look at the pixels."""
    return image.mode != "P" and Image.getmodebase(image.mode) == "L"


@functools.cache
def _pillow_formats() -> list[str]:
    """Sets Pillow up, and returns the formats that it may open. It hands some others to outside programs."""
    for plugin in ("pillow_heif", "pi_heif"):
        with contextlib.suppress(ImportError):
            importlib.import_module(plugin).register_heif_opener()
    Image.init()
    # Pillow's own limit is 1 MB, which a printer's colour profile exceeds.
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, _MAX_PROFILE_BYTES)
    # Pillow logs an error for a TIFF with many bands, but tifffile reads those.
    tiff_log = logging.getLogger("PIL.TiffImagePlugin")
    tiff_log.addFilter(lambda record: "More samples per" not in str(record.msg))
    wanted = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF")
    return [name for name in wanted if name in Image.OPEN]


def _has_extra_bands(image: Image.Image) -> bool:
    """Returns whether the image is an RGB TIFF with further bands that are not marked as alpha."""
    tags = getattr(image, "tag_v2", {})
    has_more = tags.get(_PHOTOMETRIC) == _RGB and tags.get(_SAMPLES_PER_PIXEL, 1) > 3
    return has_more and not _ALPHAS & {*tags.get(_EXTRA_SAMPLES, ())}


def _pillow_misreads(image: Image.Image) -> bool:
    """Returns whether Pillow would garble planes of over 8 bits, or take an unnamed fourth band for alpha."""
    tags = getattr(image, "tag_v2", {})
    is_planar = tags.get(_PLANAR_CONFIGURATION) == _SEPARATE_PLANES and tags.get(_SAMPLES_PER_PIXEL, 1) > 1
    if is_planar and max(tags.get(_BITS_PER_SAMPLE, [8])) > 8:
        return True
    return _has_extra_bands(image) and image.mode == "RGBA"


def _first_bands(pixels: np.ndarray) -> Image.Image:
    """Returns the first three bands, or else the first, scaled to 8 bits as `viewed_pixels` scales them."""
    bands: Any = np.nan_to_num(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0])
    if pixels.dtype.kind == "f" and bands.max() <= 1:
        bands = bands * 255.0 + 0.5
    elif pixels.dtype.kind != "f" and pixels.dtype.itemsize > 1:
        bands = bands >> 8
    image = Image.fromarray(bands.clip(0, 255).astype(np.uint8))
    image.info["original_bands"] = f"{pixels.shape[2]} band(s) of {pixels.dtype}"
    return image


def is_16_bit_png(data: Any) -> bool:
    bit_depth = bytes(data[_PNG_BIT_DEPTH_OFFSET : _PNG_BIT_DEPTH_OFFSET + 1])
    return bytes(data[: len(PNG)]) == PNG and bit_depth == b"\x10"


def tiff_pixels(data: Any) -> np.ndarray:
    """Returns all of a TIFF's values as (H, W, C), whether its bands are interleaved, planes or pages."""
    require("imagecodecs")
    with require("tifffile").TiffFile(io.BytesIO(data)) as file:
        series = file.series[0]
        # Each page that was appended to the file is a series of its own.
        alike = [each for each in file.series if each.shape == series.shape]
        _check_size((len(alike), *series.shape))
        if series.keyframe.photometric.name not in ("MINISBLACK", "RGB"):
            raise NotImplementedError(f"its colours are {series.keyframe.photometric.name}, not gray or RGB")
        pixels = np.stack([each.asarray(maxworkers=1) for each in alike])
        axes = f"Q{series.axes}"
    pixels = np.moveaxis(pixels, (axes.index("Y"), axes.index("X")), (0, 1))
    return pixels.reshape(*pixels.shape[:2], -1)


def npy_array(data: Any) -> np.ndarray:
    """Loads the bytes of a .npy file, without pickle. Raises OverflowError if the array is too large."""
    _check_size(npy_header(io.BytesIO(data))[0])
    return np.load(io.BytesIO(data), allow_pickle=False)


def npy_header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Reads a .npy file up to its first value. Returns its (shape, is_fortran_order, dtype)."""
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _check_size(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > _MAX_VALUES:
        raise OverflowError(f"its header claims more than the limit of {_MAX_VALUES:,} values")


def failure_reason(data: Any, error: Exception) -> str:
    """Explains why decoding a file's bytes raised `error`, as a clause that can follow the file's name."""
    start = bytes(data[:1024])
    detail = "" if isinstance(error, Image.UnidentifiedImageError) else f" ({error})"
    for offset, signature, reason in _UNSUPPORTED_FORMATS:
        if start.startswith(signature, offset):
            return reason
    if isinstance(error, OverflowError):
        return str(error)
    if start.startswith(NPY):
        return f"it is a NumPy array that cannot be used{detail or ' among photos'}"
    if start.startswith(JPEG) and (frame := frame_of(data)):
        if frame.bits != 8:
            return f"it is a {frame.bits}-bit JPEG, {_CONVERT}"
        if frame.marker not in _SUPPORTED_JPEG_FRAMES:
            return f"it is a lossless, hierarchical or arithmetic-coded JPEG, {_CONVERT}"
    if isinstance(error, NotImplementedError) or any(x in detail.lower() for x in _UNSUPPORTED_PHRASES):
        return f"it is of a kind that is not supported{detail}: convert it to JPEG or PNG"
    if detail or start.startswith(_SUPPORTED_SIGNATURES):
        return f"it is cut off or damaged{detail}"
    markup = (reason for tag, reason in _MARKUP.items() if tag in start.lower())
    return next(markup, "it is not an image in a format that can be read")


def lost_depth(image: Image.Image, data: Any = b"") -> str:
    """Describes the image's pixels if 8-bit RGB cannot show them, and otherwise returns "".

    A 16-bit image that uses its upper bits can be shown by those. One that does not, such as a 12-bit scan,
    would come out black.

    Args:
        image: The opened image.
        data: The bytes of its file, if it came from one.
    """
    tags = getattr(image, "tag_v2", {})
    bits = max(tags.get(_BITS_PER_SAMPLE, [8]))
    if "original_bands" in image.info:
        return image.info["original_bands"]
    if _has_extra_bands(image):
        return "bands that are not colours"
    if image.mode == "F" or _SIGNED in tags.get(_SAMPLE_FORMAT, ()) or bits > 16:
        return "float, signed or 32-bit pixels"
    is_16_bit = image.mode.startswith("I") or is_16_bit_png(data) or bits > 8
    if is_16_bit and viewed_pixels(image).max() < _MIN_BRIGHTNESS:
        return "16-bit pixels that do not use their upper bits"
    return ""


def lost_pages(image: Image.Image) -> str:
    """Describes a TIFF's pages if it has several, and otherwise returns "". A smaller page is a preview."""
    if image.format != "TIFF" or (pages := getattr(image, "n_frames", 1)) == 1:
        return ""
    first_width, is_preview = image.width, False
    with contextlib.suppress(Exception):  # Decoders raise many exception types.
        image.seek(1)
        is_preview = image.width < first_width
    image.seek(0)
    return "" if is_preview else f"{pages} pages"
