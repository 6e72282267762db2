"""From a list of photo files to a store's contents."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from input_pipeline.errors import DataError, whole_number
from input_pipeline.parallel import chunks_in_parallel
from input_pipeline.photos.check import MOST_BYTES, check_photo, shrink_photo
from input_pipeline.photos.decode import FORM, PATH, Form
from input_pipeline.source import Rows
from input_pipeline.store import Contents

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
        with Path(self.archive or self.path).open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


def photo_contents(
    files: Sequence[PhotoFile],
    options: PhotoOptions,
    *,
    origin: str,
    labels: np.ndarray | None = None,
    label_names: Mapping[str, Sequence[str]] | None = None,
) -> Contents:
    """Checks every file in parallel. All faults are reported together, at the end."""
    faults: dict[int, str] = {}

    def checked(row: int) -> tuple[bytes, Form]:
        try:
            data = files[row].read()
            form = check_photo(data, use_exif=options.use_exif is not False)
        except (OSError, ValueError) as error:
            faults[row] = f"{files[row].path}: {getattr(error, 'strerror', None) or error}"
            return b"", Form(0, 0, 0, 0)
        return shrink_photo(data, form, options.store_size) if options.store_size else (data, form)

    def chunk(rows: range) -> Rows:
        images, forms = zip(*map(checked, rows), strict=True)
        paths = [os.fsencode(files[row].path) for row in rows]
        columns = {
            "image": np.array(images, object),
            FORM: np.array(forms, np.int32),
            PATH: np.array(paths, object),
        }
        return (
            columns
            if labels is None
            else {**columns, "label": labels[rows.start : rows.stop].astype(np.int32)}
        )

    def chunks() -> Iterator[Rows]:
        mean_size = 1 + sum(file.size for file in files) // len(files)
        per_chunk = min(1 + _BYTES_PER_CHUNK // mean_size, _MOST_PHOTOS_PER_CHUNK)
        yield from chunks_in_parallel(chunk, len(files), per_chunk=per_chunk, title="Checking photos")
        if faults and (not options.skip_bad_files or len(faults) == len(files)):
            advice = "Mend or remove them" + ", or pass skip_bad_files=True" * (len(faults) < len(files))
            listed = "\n  ".join(sorted(faults.values()))
            raise DataError(f"{len(faults):,} of {len(files):,} files cannot be used. {advice}:\n  {listed}")

    return Contents(chunks(), label_names or {}, origin, skipped=faults)
