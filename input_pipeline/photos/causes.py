"""Why a file cannot be read, and what reading it as a photo would lose."""

import contextlib
from typing import Any

from PIL import Image

from input_pipeline.photos.deep import NPY, PNG, TIFF, is_16_bit_png
from input_pipeline.photos.jpeg_header import frame_of
from input_pipeline.photos.viewing import has_unseen_bands, viewed_pixels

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
_BITS, _SAMPLE_FORMAT = 258, 339  # TIFF's tags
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
    bits = max(tags.get(_BITS, [8]))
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
