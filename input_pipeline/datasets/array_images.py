"""Images that are stored as arrays of one shape: deep ones, and thumbnails."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from PIL import Image

from input_pipeline.base.schema import Field, Rows, field_of
from input_pipeline.datasets.photo_files import PhotoFile, PhotoOptions
from input_pipeline.photos import deep
from input_pipeline.photos.viewing import has_no_colour, open_image
from input_pipeline.photos.whole import file_pixels
from input_pipeline.sources.fields import PIXEL_TYPES
from input_pipeline.stores.contents import Chunk

_IMAGES_THAT_SET_THE_FORM = 9
_MOST_THUMBNAIL_PIXELS = 96 * 96 - 1  # as in recipes, which treat larger images as photos


def usual_form(files: Iterable[PhotoFile], options: PhotoOptions) -> Field:
    """That of most of the first few. If none can be read, any will do, as each is then reported."""

    def forms() -> Iterator[Field]:
        for file in files:
            try:
                yield field_of(pixels_of(file, options)[None])
            except (OSError, ValueError):
                continue

    counts = collections.Counter(itertools.islice(forms(), _IMAGES_THAT_SET_THE_FORM))
    return counts.most_common(1)[0][0] if counts else Field((1, 1, 1), np.dtype(np.uint8))


def thumbnail_form(files: Iterable[PhotoFile]) -> Field | None:
    """The form of small PNGs of one size, which load far faster as pixels. It reads their headers."""
    sizes, is_gray = set(), True
    for file in files:
        try:
            image = open_image(data := file.read())
        except Exception:  # it is reported when it is stored
            continue
        sizes.add((image.height, image.width))
        is_plain = image.format == "PNG" and not deep.is_16_bit_png(data) and "exif" not in image.info
        if not is_plain or len(sizes) > 1 or image.height * image.width > _MOST_THUMBNAIL_PIXELS:
            return None
        is_gray &= has_no_colour(image)
    return Field((*sizes.pop(), 1 if is_gray else 3), np.dtype(np.uint8)) if sizes else None


def checked_arrays(form: Field, options: PhotoOptions, files: Sequence[PhotoFile], fields: Rows) -> Chunk:
    images, faults = np.zeros((len(files), *form.shape), form.dtype), {}
    for row, file in enumerate(files):
        try:
            pixels = pixels_of(file, options)
            if form.shape[2] == 1 and pixels.shape[2] == 3 and not options.keep_depth and not _is_array(file):
                pixels = pixels[..., :1]  # a gray thumbnail
            elif form.shape[2] == 3 and pixels.shape[2] == 1 and not _is_array(file):
                pixels = pixels.repeat(3, axis=2)
            if (own := field_of(pixels[None])) != form:
                raise ValueError(_unlike(own, form, _is_array(file)))
            images[row] = pixels
        except (OSError, ValueError) as error:
            faults[row] = file.blamed(error)
    return Chunk({"image": images, **fields}, faults)


def _is_array(file: PhotoFile) -> bool:
    return isinstance(file.data, np.ndarray)


def _unlike(own: Field, form: Field, is_array: bool) -> str:
    is_only_its_size = not is_array and (own.dtype, own.shape[2]) == (form.dtype, form.shape[2])
    mend = "; store_size=N brings all to one square" if is_only_its_size else ""
    return (
        f"it is {own.dtype} of shape {own.shape}, but the first images are {form.dtype} of {form.shape}{mend}"
    )


def pixels_of(file: PhotoFile, options: PhotoOptions) -> np.ndarray:
    pixels = file.read()
    if not _is_array(file):
        pixels = file_pixels(pixels, keep_depth=options.keep_depth, use_exif=options.use_exif is not False)
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "buif" or not pixels.size:
        raise ValueError(f"it is {pixels.dtype} of shape {pixels.shape}, not an image of shape (H, W, C)")
    dtype = pixels.dtype.name if pixels.dtype.name in PIXEL_TYPES else np.float32
    pixels = np.atleast_3d(pixels).astype(dtype, copy=False)
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        raise ValueError("it holds NaN or infinity. Fill those pixels in")
    return _square(pixels, options.store_size) if options.store_size and not _is_array(file) else pixels


def _square(pixels: np.ndarray, side: int) -> np.ndarray:
    """The largest in the middle, resized band by band."""
    (height, width), short = pixels.shape[:2], min(pixels.shape[:2])
    top, left = (height - short) // 2, (width - short) // 2
    bands = np.moveaxis(pixels[top : top + short, left : left + short], 2, 0).astype(np.float32)
    small = (Image.fromarray(band).resize((side, side), Image.Resampling.BILINEAR) for band in bands)
    resized = np.dstack([np.asarray(band) for band in small])
    return (resized if pixels.dtype.kind == "f" else resized.round()).astype(pixels.dtype)
