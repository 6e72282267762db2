"""Images that are stored as arrays of one shape: deep ones, and thumbnails."""

import collections
import copyreg
import errno
import hashlib
import io
import itertools
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from input_pipeline.formats.listing import in_number_order
from input_pipeline.images import decode as deep
from input_pipeline.images.check import MOST_BYTES, check_photo, file_pixels, indexed, shrink_photo
from input_pipeline.images.decode import IS_LFS_POINTER, LFS_POINTER, has_no_colour, open_image
from input_pipeline.images.photo import Encoding, Photo, mean_bytes, stacked
from input_pipeline.io.files import spread_rows
from input_pipeline.schema import DataError, Field, Rows, field_of, whole_number
from input_pipeline.sources.fields import PIXEL_TYPES
from input_pipeline.store.shards import Chunk

# Photo files, checked and indexed as a store keeps them.


# It ends the reason for a fault that says nothing about the file. A store with one is prepared again.
MAY_PASS = "This may pass, so each load tries again; to stop that, pass ignore="
_LASTING_ERRORS = (None, errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


class PhotoOptions(NamedTuple):
    """`load`'s arguments of the same names."""

    store_size: int | None = None
    skip_bad_files: bool = False
    use_exif: bool | None = None
    keep_depth: bool = False  # it follows from pixel_range
    keeps_gray_fill: bool = False  # for a published benchmark, whose damaged JPEGs are part of it

    def checked(self) -> "PhotoOptions":
        size = None if self.store_size is None else whole_number("store_size", self.store_size, least=1)
        return self._replace(store_size=size)

    @property
    def identity(self) -> list[Any]:
        """What a store's path hashes. A new option may join only where it is not at its default."""
        return [self.store_size, self.skip_bad_files, self.use_exif, *(["deep"] if self.keep_depth else [])]


class PhotoFile(NamedTuple):
    path: str
    size: int
    version: int = 0  # the time of its last change
    archive: str | None = None  # if set, the bytes lie in this file, at `offset`
    offset: int = 0
    data: Any = None  # if set, they have been read already; or it is the pixels, as an array
    place: str = ""  # the row that names it, for messages
    fault: str = ""  # why that row cannot be used, if that is known ahead
    partners: tuple[Any, ...] = ()  # a PhotoFile for each field that moves with this image
    is_repeat: bool = False  # whether an earlier row holds it and its partners, so that this one stays empty

    @classmethod
    def at(cls, path: str) -> "PhotoFile":
        try:
            stat = os.stat(path)  # noqa: PTH116 (several times faster, over a million files)
        except OSError:
            return cls(path, 0)  # reading it reports why, along with every other fault
        return cls(path, stat.st_size, stat.st_mtime_ns)

    def read(self) -> Any:
        if self.fault:
            raise ValueError(self.fault)
        if self.size > MOST_BYTES:
            raise ValueError(f"it is larger than the limit of {MOST_BYTES >> 20} MB")
        if self.data is not None:
            return self.data
        # Over many small photos, making a Path and letting open choose a buffer size both show in the time.
        with open(self.archive or self.path, "rb", io.DEFAULT_BUFFER_SIZE) as file:  # noqa: PTH123
            file.seek(self.offset)
            return file.read(self.size)

    def blamed(self, why: object) -> str:
        """Returns the line that reports a fault of this file."""
        return f"{self.place or self.path}: {reason_for(why)}"


def reason_for(error: object) -> str:
    reason = str(getattr(error, "strerror", None) or error)
    return reason if getattr(error, "errno", None) in _LASTING_ERRORS else f"{reason}. {MAY_PASS}"


def why_unreadable(file: Path, kind: str, error: Exception) -> str:
    """Says why a file of this kind, such as "Parquet", could not be read to its end."""
    try:
        with file.open("rb") as opened:
            is_pointer = opened.read(len(LFS_POINTER)) == LFS_POINTER
    except OSError as cause:
        return reason_for(cause)
    if getattr(error, "errno", None) not in (*_LASTING_ERRORS, errno.EINVAL):
        return reason_for(error)
    return IS_LFS_POINTER if is_pointer else f"it is not a whole {kind} file ({error})"


def stamp_of(paths: Iterable[str | Path]) -> str:
    """Returns a hash that changes when any of a user's files does.

    It includes the time of the last change of status, which an edit that restores the file's date moves too.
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


def pickled_with_files(work: object) -> bytes:
    """For a machine that lacks this one's disks: each PhotoFile in it takes its bytes along."""

    def with_data(file: PhotoFile) -> tuple[Any, ...]:
        try:
            return PhotoFile, tuple(file._replace(data=file.read()))
        except (OSError, ValueError) as error:
            return PhotoFile, tuple(file._replace(fault=reason_for(error)))

    pickler = pickle.Pickler(buffer := io.BytesIO())
    pickler.dispatch_table = copyreg.dispatch_table | {PhotoFile: with_data}
    pickler.dump(work)
    return buffer.getvalue()


def stamps_of(files: Iterable[PhotoFile]) -> list[tuple[Any, ...]]:
    """Returns what ImageNet's stamp hashes. Any change in this form has every user's store built again."""
    return [(file.path, file.size, file.version, None, 0, None) for file in files]


def bytes_per_photo(files: Sequence[PhotoFile], options: PhotoOptions) -> float:
    """A few are tried, to learn how large `store_size` leaves them, or how much an index adds."""
    sample = [files[row] for row in spread_rows(len(files))]
    before = sum(file.size for file in sample) / len(sample)
    after = mean_bytes(checked_photos(options, sample, {}).rows["image"])
    if options.store_size:
        return after
    return sum(file.size for file in files if file.size <= MOST_BYTES) / len(files) * after / max(before, 1)


def checked_photos(options: PhotoOptions, files: Sequence[PhotoFile], fields: Rows) -> Chunk:
    photos, faults, use_exif = [], {}, options.use_exif is not False
    for row, file in enumerate(files):
        photo = Photo(b"", 0, 0, 0, Encoding.JPEG)
        try:
            if not file.is_repeat:
                photo = check_photo(file.read(), use_exif=use_exif, keeps_gray_fill=options.keeps_gray_fill)
        except (OSError, ValueError) as error:
            faults[row] = file.blamed(error)
        if options.store_size and photo.data:
            photo = shrink_photo(photo, options.store_size)
        photos.append(indexed(photo)._replace(path=os.fsencode(file.path)))
    return Chunk({"image": stacked(photos), **fields}, faults)


def refuse_bad_files(
    options: PhotoOptions, size: int, faults: Mapping[int, str], what: str = "files"
) -> None:
    if faults and (not options.skip_bad_files or len(faults) == size):
        advice = "Fix or remove them" + (", or pass skip_bad_files=True" if len(faults) < size else "")
        listed = "\n  ".join(sorted(faults.values(), key=in_number_order))
        raise DataError(f"{len(faults):,} of {size:,} {what} cannot be used. {advice}:\n  {listed}")


# Images that are stored as arrays of one shape: deep ones, and thumbnails.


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
