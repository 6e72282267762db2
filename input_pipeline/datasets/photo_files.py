"""From photo files to a store's contents."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from input_pipeline.base.errors import DataError, whole_number
from input_pipeline.base.parallel import chunks_in_parallel, ranges
from input_pipeline.photos.check import MOST_BYTES, check_photo, indexed, shrink_photo
from input_pipeline.photos.decode import FORM, PATH, Form
from input_pipeline.sources.source import Rows
from input_pipeline.stores.store import Contents

_BYTES_PER_CHUNK, _MOST_PHOTOS_PER_CHUNK = 16 << 20, 128


class PhotoOptions(NamedTuple):
    """`load`'s arguments of the same names."""

    store_size: int | None = None
    skip_bad_files: bool = False
    use_exif: bool | None = None

    def checked(self) -> "PhotoOptions":
        size = None if self.store_size is None else whole_number("store_size", self.store_size, least=1)
        return self._replace(store_size=size)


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


class PhotoPiece(NamedTuple):
    """Consecutive rows of a split."""

    first_row: int
    files: Sequence[PhotoFile]
    fields: Rows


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
    pieces = (
        PhotoPiece(rows.start, files[rows.start : rows.stop], {k: v[rows] for k, v in fields.items()})
        for rows in ranges(len(files), per_chunk)
    )
    faults: dict[int, str] = {}
    chunks = checked_chunks(pieces, len(files), options, faults)
    return Contents(chunks, label_names or {}, origin, skipped=faults)


def checked_chunks(
    pieces: Iterable[PhotoPiece], size: int, options: PhotoOptions, faults: dict[int, str]
) -> Iterator[Rows]:
    """Checks every file in parallel. All faults go into `faults`, and are reported together at the end."""

    def checked(row: int, file: PhotoFile) -> tuple[bytes, Form]:
        try:
            data = file.read()
            form = check_photo(data, use_exif=options.use_exif is not False)
        except (OSError, ValueError) as error:
            faults[row] = f"{file.path}: {getattr(error, 'strerror', None) or error}"
            return b"", Form(0, 0, 0, 0)
        return indexed(*shrink_photo(data, form, options.store_size) if options.store_size else (data, form))

    def chunk(piece: PhotoPiece) -> Rows:
        images, forms = zip(
            *(checked(*each) for each in enumerate(piece.files, piece.first_row)), strict=True
        )
        return {
            "image": np.array(images, object),
            FORM: np.array(forms, np.int32),
            PATH: np.array([os.fsencode(file.path) for file in piece.files], object),
            **piece.fields,
        }

    yield from chunks_in_parallel(chunk, pieces, size=size, title="Checking photos")
    if faults and (not options.skip_bad_files or len(faults) == size):
        advice = "Mend or remove them" + ", or pass skip_bad_files=True" * (len(faults) < size)
        listed = "\n  ".join(sorted(faults.values()))
        raise DataError(f"{len(faults):,} of {size:,} files cannot be used. {advice}:\n  {listed}")
