"""Why a file cannot be read, and what one that can be read loses."""

from typing import Any

from PIL import Image

from input_pipeline.photos.deep import NPY, PNG, TIFF, is_16_bit_png
from input_pipeline.photos.jpeg_header import frame_of
from input_pipeline.photos.viewing import has_unseen_bands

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


def depth_lost(data: Any, image: Image.Image) -> str:
    """What viewing it as 8-bit RGB throws away, if anything."""
    tags = getattr(image, "tag_v2", {})
    if "held" in image.info:
        held = image.info["held"]
    elif has_unseen_bands(image):
        held = "bands that are not colours"
    elif image.mode == "F" or 2 in tags.get(_SAMPLE_FORMAT, ()):
        held = "float or signed pixels"
    elif image.mode.startswith("I") or is_16_bit_png(data) or max(tags.get(_BITS, [8])) > 8:
        held = "more than 8 bits"
    else:
        return ""
    return f"it holds {held}, but is read as 8-bit RGB. To keep all, pass pixel_range=(low, high)"
