"""Photo files, checked and indexed as a store keeps them."""

import copyreg
import errno
import hashlib
import io
import os
import pickle
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from input_pipeline.base.disk import spread_rows
from input_pipeline.base.errors import DataError, whole_number
from input_pipeline.base.schema import Rows
from input_pipeline.datasets.patterns import in_number_order
from input_pipeline.photos.causes import IS_LFS_POINTER, LFS_POINTER
from input_pipeline.photos.check import MOST_BYTES, check_photo, indexed, shrink_photo
from input_pipeline.photos.photo import Kind, Photo, mean_bytes, stacked
from input_pipeline.stores.contents import Chunk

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
        photo = Photo(b"", 0, 0, 0, Kind.JPEG)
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
