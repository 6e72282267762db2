"""Reads and checks a user's image files, in the two forms that a store keeps them.

Most images stay encoded. High-bit-depth images, float images and small PNGs are decoded, and stored as arrays
of one shape. A file that cannot be used does not stop the check: its row is left empty and its fault is
noted, so that all faults are reported together.
"""

import collections
import contextlib
import copyreg
import errno
import hashlib
import io
import os
import pickle
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from input_pipeline.formats.listing import in_number_order
from input_pipeline.images.check import MAX_BYTES, check_photo, file_pixels, indexed, shrink_photo
from input_pipeline.images.decode import IS_LFS_POINTER, LFS_POINTER, is_16_bit_png, is_grayscale, open_image
from input_pipeline.images.photo import Encoding, Photo, mean_bytes, stacked
from input_pipeline.io.files import spread_rows
from input_pipeline.schema import DataError, Field, Rows, whole_number
from input_pipeline.sources.fields import PIXEL_TYPES
from input_pipeline.store.shards import Chunk

# This ends the reason for a fault that says nothing about the file, such as an I/O error. A store that has
# such a fault is prepared again. Manifests hold these words, so they must not change.
TRANSIENT_NOTE = "This may pass, so each load tries again; to stop that, pass ignore="

_PERMANENT_ERRNOS = (None, errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_IMAGES_SAMPLED = 9  # They decide the shape and dtype of the arrays.
_MAX_THUMBNAIL_PIXELS = 96 * 96 - 1  # The recipes treat larger images as photos too.


class PhotoOptions(NamedTuple):
    """Says how image files are read and stored. The first three are `load`'s arguments of the same names."""

    store_size: int | None = None
    skip_bad_files: bool = False
    use_exif: bool | None = None
    keep_depth: bool = False  # Set when the user gives a pixel_range.
    keeps_gray_fill: bool = False  # Set for a published benchmark, whose damaged JPEGs are part of it.

    def checked(self) -> "PhotoOptions":
        """Returns the options with `store_size` as an int, or raises a ValueError."""
        size = None if self.store_size is None else whole_number("store_size", self.store_size, least=1)
        return self._replace(store_size=size)

    @property
    def turns_upright(self) -> bool:
        """Whether EXIF tags are applied, which they are by default."""
        return self.use_exif is not False

    @property
    def identity(self) -> list[Any]:
        """The part of a store's cache key that these options give.

        A new option may be added only when it is not at its default, or existing stores would not be found.
        """
        return [self.store_size, self.skip_bad_files, self.use_exif, *(["deep"] if self.keep_depth else [])]


class PhotoFile(NamedTuple):
    """An image that is yet to be read, from a file, an archive or memory.

    Attributes:
        path: The file's path, or a name for an image that is not a file of its own.
        size: Its length in bytes.
        version: The time of its last change.
        archive: If set, the file that holds the bytes.
        offset: Where the bytes start in `archive`.
        data: If set, the bytes themselves, or the pixels as an array.
        place: The row that names the image, for messages.
        fault: Why that row cannot be used, if that is already known.
        partners: A PhotoFile for each field that moves with this image.
        is_repeat: Whether an earlier row holds the same image and partners, so that this row stays empty.
        annotation: The `Annotation` of its boxes, if the data set has boxes.
    """

    path: str
    size: int
    version: int = 0
    archive: str | None = None
    offset: int = 0
    data: Any = None
    place: str = ""
    fault: str = ""
    partners: tuple[Any, ...] = ()
    is_repeat: bool = False
    annotation: Any = None

    @classmethod
    def at(cls, path: str) -> "PhotoFile":
        """Returns the file at `path`. If it is missing, reading it reports that with the other faults."""
        try:
            stat = os.stat(path)  # noqa: PTH116 (several times faster, over a million files)
        except OSError:
            return cls(path, 0)
        return cls(path, stat.st_size, stat.st_mtime_ns)

    @property
    def is_array(self) -> bool:
        return isinstance(self.data, np.ndarray)

    def read(self) -> Any:
        """Returns the bytes or the array. Raises an OSError or a ValueError if the file cannot be used."""
        if self.fault:
            raise ValueError(self.fault)
        if self.size > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MB")
        if self.data is not None:
            return self.data
        # Over many small photos, making a Path and letting open choose a buffer size both show in the time.
        with open(self.archive or self.path, "rb", io.DEFAULT_BUFFER_SIZE) as file:  # noqa: PTH123
            file.seek(self.offset)
            return file.read(self.size)

    def fault_line(self, error: object) -> str:
        """Returns the line that reports a fault of this file."""
        return f"{self.place or self.path}: {reason_for(error)}"


def checked_photos(options: PhotoOptions, files: Sequence[PhotoFile], fields: Rows) -> Chunk:
    """Returns `fields` with an "image" column of encoded photos, each checked, shrunk and indexed."""
    photos, faults, use_exif = [], {}, options.turns_upright
    for row, file in enumerate(files):
        photo = Photo(b"", 0, 0, 0, Encoding.JPEG)
        try:
            if not file.is_repeat:
                photo = check_photo(file.read(), use_exif=use_exif, keeps_gray_fill=options.keeps_gray_fill)
        except (OSError, ValueError) as error:
            faults[row] = file.fault_line(error)
        if options.store_size and photo.data:
            photo = shrink_photo(photo, options.store_size)
        photos.append(indexed(photo)._replace(path=os.fsencode(file.path)))
    return Chunk({"image": stacked(photos), **fields}, faults)


def bytes_per_photo(files: Sequence[PhotoFile], options: PhotoOptions) -> float:
    """Estimates a stored photo's mean size, by trying what `store_size` and indexing do to a few."""
    sample = [files[row] for row in spread_rows(len(files))]
    before = sum(file.size for file in sample) / len(sample)
    after = mean_bytes(checked_photos(options, sample, {}).rows["image"])
    if options.store_size:
        return after
    return sum(file.size for file in files if file.size <= MAX_BYTES) / len(files) * after / max(before, 1)


def checked_arrays(form: Field, options: PhotoOptions, files: Sequence[PhotoFile], fields: Rows) -> Chunk:
    """Returns `fields` with an "image" column of decoded pixels, which have the shape and dtype `form`."""
    images, faults = np.zeros((len(files), *form.shape), form.dtype), {}
    for row, file in enumerate(files):
        try:
            pixels = _stored_pixels(file, options)
            if form.shape[2] == 1 and pixels.shape[2] == 3 and not options.keep_depth and not file.is_array:
                pixels = pixels[..., :1]  # A gray thumbnail decodes to RGB.
            elif form.shape[2] == 3 and pixels.shape[2] == 1 and not file.is_array:
                pixels = pixels.repeat(3, axis=2)
            if (pixels.shape, pixels.dtype) != form:
                raise _mismatch_error(pixels, form, file)
            images[row] = pixels
        except (OSError, ValueError) as error:
            faults[row] = file.fault_line(error)
    return Chunk({"image": images, **fields}, faults)


def _mismatch_error(pixels: np.ndarray, form: Field, file: PhotoFile) -> ValueError:
    reason = (
        f"it is {pixels.dtype} of shape {pixels.shape}, but the first images are {form.dtype} of {form.shape}"
    )
    if not file.is_array and (pixels.dtype, pixels.shape[2]) == (form.dtype, form.shape[2]):
        reason += "; store_size=N brings all to one square"
    return ValueError(reason)


def most_common_field(files: Iterable[PhotoFile], options: PhotoOptions) -> Field:
    """Returns the most common shape and dtype among the first few images that can be read.

    If none can be read, the result does not matter, because every file is then reported.
    """
    counts = collections.Counter[Field]()
    for file in files:
        with contextlib.suppress(OSError, ValueError):
            pixels = _stored_pixels(file, options)
            counts[Field(pixels.shape, pixels.dtype)] += 1
        if counts.total() == _IMAGES_SAMPLED:
            break
    return counts.most_common(1)[0][0] if counts else Field((1, 1, 1), np.dtype(np.uint8))


def thumbnail_field(files: Iterable[PhotoFile]) -> Field | None:
    """Returns the shape and dtype of the images if all are small PNGs of one size, and otherwise None.

    Such images load far faster when they are stored as pixels. Only their headers are parsed.
    """
    sizes, is_gray = set(), True
    for file in files:
        try:
            image = open_image(data := file.read())
        except Exception:  # A bad file is reported when it is stored.
            continue
        sizes.add((image.height, image.width))
        is_plain = image.format == "PNG" and not is_16_bit_png(data) and "exif" not in image.info
        if not is_plain or len(sizes) > 1 or image.height * image.width > _MAX_THUMBNAIL_PIXELS:
            return None
        is_gray &= is_grayscale(image)
    return Field((*sizes.pop(), 1 if is_gray else 3), np.dtype(np.uint8)) if sizes else None


def _stored_pixels(file: PhotoFile, options: PhotoOptions) -> np.ndarray:
    pixels = original_pixels(file, options)
    if options.store_size and not file.is_array:
        return resized_bands(center_square(pixels), options.store_size, options.store_size)
    return pixels


def original_pixels(file: PhotoFile, options: PhotoOptions) -> np.ndarray:
    """Returns an image as (H, W, C) at its own size. Raises an OSError or a ValueError for a bad file."""
    pixels = file.read()
    if not file.is_array:
        pixels = file_pixels(pixels, keep_depth=options.keep_depth, use_exif=options.turns_upright)
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "buif" or not pixels.size:
        raise ValueError(f"it is {pixels.dtype} of shape {pixels.shape}, not an image of shape (H, W, C)")
    dtype = pixels.dtype.name if pixels.dtype.name in PIXEL_TYPES else np.float32
    pixels = np.atleast_3d(pixels).astype(dtype, copy=False)
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        raise ValueError("it holds NaN or infinity. Fill those pixels in")
    return pixels


def center_square(pixels: np.ndarray, multiple: int = 1) -> np.ndarray:
    """Returns the largest central square, aligned with that of an image that is `multiple` times smaller."""
    side = min(pixels.shape[:2])
    top, left = ((length - side) // (2 * multiple) * multiple for length in pixels.shape[:2])
    return pixels[top : top + side, left : left + side]


def resized_bands(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resizes an image of any dtype and any number of channels, one channel at a time."""
    bands = np.moveaxis(pixels, 2, 0).astype(np.float32)
    small = (Image.fromarray(band).resize((width, height), Image.Resampling.BILINEAR) for band in bands)
    resized = np.dstack([np.asarray(band) for band in small])
    return (resized if pixels.dtype.kind == "f" else resized.round()).astype(pixels.dtype)


def refuse_bad_files(
    options: PhotoOptions, size: int, faults: Mapping[int, str], what: str = "files"
) -> None:
    """Raises a DataError that lists the faults, unless they may be skipped and some examples are left."""
    if faults and (not options.skip_bad_files or len(faults) == size):
        advice = "Fix or remove them"
        if len(faults) < size:
            advice += ", or pass skip_bad_files=True"
        listed = "\n  ".join(sorted(faults.values(), key=in_number_order))
        raise DataError(f"{len(faults):,} of {size:,} {what} cannot be used. {advice}:\n  {listed}")


def reason_for(error: object) -> str:
    """Returns an error's text, followed by TRANSIENT_NOTE if another try might succeed."""
    reason = str(getattr(error, "strerror", None) or error)
    return reason if getattr(error, "errno", None) in _PERMANENT_ERRNOS else f"{reason}. {TRANSIENT_NOTE}"


def why_unreadable(file: Path, kind: str, error: Exception) -> str:
    """Returns the reason why a file of this kind, such as "Parquet", could not be read to its end."""
    try:
        with file.open("rb") as opened:
            is_pointer = opened.read(len(LFS_POINTER)) == LFS_POINTER
    except OSError as cause:
        return reason_for(cause)
    if getattr(error, "errno", None) not in (*_PERMANENT_ERRNOS, errno.EINVAL):
        return reason_for(error)
    return IS_LFS_POINTER if is_pointer else f"it is not a whole {kind} file ({error})"


def stamp_of(paths: Iterable[str | Path]) -> str:
    """Returns a hash that changes when any of the files does.

    It includes each file's ctime, so it notices an edit that restores the modification time.
    """
    hasher = hashlib.sha256()
    for path in paths:
        try:
            stat = os.stat(path)  # noqa: PTH116
            version = b"%d %d %d" % (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        except (OSError, ValueError):
            version = b""
        hasher.update(b"%s\0%s\0" % (os.fsencode(path), version))
    return hasher.hexdigest()


def stamps_of(files: Iterable[PhotoFile]) -> list[tuple[Any, ...]]:
    """Returns what ImageNet's stamp hashes. Any change to these tuples rebuilds every user's store."""
    return [(file.path, file.size, file.version, None, 0, None) for file in files]


def pickled_with_files(work: object) -> bytes:
    """Pickles `work` with the bytes of each PhotoFile in it, for a machine that cannot read the files."""

    def with_data(file: PhotoFile) -> tuple[Any, ...]:
        try:
            return PhotoFile, tuple(file._replace(data=file.read()))
        except (OSError, ValueError) as error:
            return PhotoFile, tuple(file._replace(fault=reason_for(error)))

    pickler = pickle.Pickler(buffer := io.BytesIO())
    pickler.dispatch_table = copyreg.dispatch_table | {PhotoFile: with_data}
    pickler.dump(work)
    return buffer.getvalue()
