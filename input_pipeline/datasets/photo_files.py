"""From photo files to a store's contents."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.base.disk import spread_rows
from input_pipeline.base.errors import DataError, whole_number
from input_pipeline.base.parallel import ranges
from input_pipeline.base.schema import Rows
from input_pipeline.photos.check import MOST_BYTES, check_photo, indexed, shrink_photo
from input_pipeline.photos.photo import Kind, Photo, mean_bytes, stacked
from input_pipeline.stores.contents import Chunk, Contents

_BYTES_PER_CHUNK, _MOST_PHOTOS_PER_CHUNK = 16 << 20, 128


class PhotoOptions(NamedTuple):
    """`load`'s arguments of the same names."""

    store_size: int | None = None
    skip_bad_files: bool = False
    use_exif: bool | None = None

    def checked(self) -> "PhotoOptions":
        size = None if self.store_size is None else whole_number("store_size", self.store_size, least=1)
        return self._replace(store_size=size)

    @property
    def identity(self) -> list[Any]:
        """What a store's path hashes. A new option may join only where it is not at its default."""
        return [self.store_size, self.skip_bad_files, self.use_exif]


class PhotoFile(NamedTuple):
    path: str
    size: int
    version: int = 0  # the time of its last change
    archive: str | None = None  # if set, the bytes lie in this file, at `offset`
    offset: int = 0
    data: bytes | None = None  # if set, they have been read already

    @classmethod
    def at(cls, path: str) -> "PhotoFile":
        try:
            stat = os.stat(path)  # noqa: PTH116 (several times faster, over a million files)
        except OSError:
            return cls(path, 0)  # reading it reports why, along with every other fault
        return cls(path, stat.st_size, stat.st_mtime_ns)

    def read(self) -> bytes:
        if self.size > MOST_BYTES:
            raise ValueError(f"it is larger than the limit of {MOST_BYTES >> 20} MB")
        if self.data is not None:
            return self.data
        with Path(self.archive or self.path).open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


def stamps_of(files: Iterable[PhotoFile]) -> list[tuple[Any, ...]]:
    """What an input's stamp hashes. Any change in this form has every user's store built again."""
    return [(file.path, file.size, file.version, None, 0, None) for file in files]


def photo_contents(
    files: Sequence[PhotoFile],
    options: PhotoOptions,
    *,
    origin: str,
    labels: np.ndarray | None = None,
    label_names: Mapping[str, Sequence[str]] | None = None,
) -> Contents:
    mean_size = 1 + sum(file.size for file in files) // len(files)
    per_chunk = min(1 + _BYTES_PER_CHUNK // mean_size, _MOST_PHOTOS_PER_CHUNK)
    fields = {} if labels is None else {"label": labels.astype(np.int32)}
    spans = (slice(rows.start, rows.stop) for rows in ranges(len(files), per_chunk))
    pieces = (
        functools.partial(checked_photos, options, files[rows], {k: v[rows] for k, v in fields.items()})
        for rows in spans
    )
    refuse = functools.partial(refuse_bad_files, options, len(files))
    stored = _bytes_per_photo(files, options)
    return Contents(
        pieces, len(files), label_names or {}, origin, "Checking photos", refuse, bytes_per_photo=stored
    )


def _bytes_per_photo(files: Sequence[PhotoFile], options: PhotoOptions) -> float:
    """A few are tried, to learn how large `store_size` leaves them, or how much an index adds."""
    sample = [files[row] for row in spread_rows(len(files))]
    before = sum(file.size for file in sample) / len(sample)
    after = mean_bytes(checked_photos(options, sample, {}).rows["image"])
    if options.store_size:
        return after
    return sum(file.size for file in files if file.size <= MOST_BYTES) / len(files) * after / max(before, 1)


def checked_photos(options: PhotoOptions, files: Sequence[PhotoFile], fields: Rows) -> Chunk:
    photos, faults = [], {}
    for row, file in enumerate(files):
        try:
            photo = check_photo(file.read(), use_exif=options.use_exif is not False)
        except (OSError, ValueError) as error:
            faults[row] = f"{file.path}: {getattr(error, 'strerror', None) or error}"
            photo = Photo(b"", 0, 0, 0, Kind.JPEG)
        if options.store_size and photo.data:
            photo = shrink_photo(photo, options.store_size)
        photos.append(indexed(photo)._replace(path=os.fsencode(file.path)))
    return Chunk({"image": stacked(photos), **fields}, faults)


def refuse_bad_files(options: PhotoOptions, size: int, faults: Mapping[int, str]) -> None:
    if faults and (not options.skip_bad_files or len(faults) == size):
        advice = "Mend or remove them" + (", or pass skip_bad_files=True" if len(faults) < size else "")
        listed = "\n  ".join(sorted(faults.values()))
        raise DataError(f"{len(faults):,} of {size:,} files cannot be used. {advice}:\n  {listed}")
