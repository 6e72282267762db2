"""A shard: some consecutive rows of every column, in one file that ends in its ranges' checksums."""

import contextlib
import hashlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from input_pipeline.base.errors import DataError
from input_pipeline.base.schema import Field, Rows, fields_of
from input_pipeline.photos.photo import PHOTO
from input_pipeline.stores.columns import FORM, PhotoColumn, photo_columns
from input_pipeline.stores.manifest import BLOB_KINDS, CHECK, END, rows_per_range

_ALIGNMENT, _BYTES_PER_READ = 64, 4 << 20


def checksum(data: Any, seed: int = 0) -> int:
    return xxhash.xxh3_64_intdigest(data, seed) & 0xFFFFFFFF


def is_intact(file: Path, entry: Mapping[str, Any]) -> bool:
    """Whether a file of either version is as it was written."""
    with file.open("rb") as handle:
        if "sha256" in entry:
            return hashlib.file_digest(handle, "sha256").hexdigest() == entry["sha256"]
        return entry["file"].endswith(_ending(handle))


def _ending(file: Any) -> str:
    """Named by content, so a reader racing a rebuild cannot pair an old manifest with new data."""
    file.seek(0)
    return f"-{hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()}.bin"


def write_shard(file: Path, number: int, chunks: Iterable[Rows]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns its entry for the manifest, with the name that it should get, and its columns' entries."""
    rows, writers = 0, dict[str, _Writer]()
    with contextlib.ExitStack() as stack:
        shard = stack.enter_context(file.open("w+b"))
        for chunk in map(_with_photos_apart, chunks):
            fields = fields_of(chunk)
            for name, field in () if writers else fields.items():  # the first, and largest, is not copied
                spool = stack.enter_context(tempfile.TemporaryFile(dir=file.parent)) if writers else shard
                writers[name] = _Writer(spool, field, is_form=name.endswith(FORM))
            if fields != (first := {name: writer.field for name, writer in writers.items()}):
                raise changed_form(first, fields)
            for name, writer in writers.items():
                writer.append(chunk[name])
            rows += len(next(iter(chunk.values())))
        placed = [section for writer in writers.values() for section in writer.join(shard, rows)]
        table = np.array([x for place, stops in placed for x in _checks(shard, place[0], stops)], CHECK)
        checks = [_aligned_end(shard), shard.write(table.tobytes()), checksum(table)]
        entry = {"rows": rows, "bytes": shard.tell(), "sections": [x for x, _ in placed], "checks": checks}
        return {"file": f"{number}{_ending(shard)}", **entry}, {k: v.entry() for k, v in writers.items()}


def changed_form(first: object, later: object) -> DataError:
    return DataError(f"The examples change form: from {first} to {later}.")


def _with_photos_apart(rows: Rows) -> Rows:
    """The image's come first."""
    parts: Rows = {}
    for name in sorted(rows, key=lambda name: name != "image" or rows[name].dtype != PHOTO):
        if (values := rows[name]).dtype == PHOTO:
            own = values["data"], PhotoColumn.forms_of(values), values["path"]
            parts |= zip(photo_columns(name), own, strict=True)
        else:
            parts[name] = values
    return parts


def _aligned_end(file: IO[bytes]) -> int:
    file.write(bytes(-file.seek(0, 2) % _ALIGNMENT))
    return file.tell()


def _checks(file: IO[bytes], offset: int, stops: np.ndarray) -> Iterator[int]:
    file.seek(offset)
    return map(checksum, map(file.read, np.diff(stops, prepend=0).tolist()))


class _Writer:
    def __init__(self, file: IO[bytes], field: Field, *, is_form: bool) -> None:
        self.field, self._file, self._is_form = field, file, is_form
        self._lengths, self._extremes = list[np.ndarray](), list[Any]()

    def append(self, rows: np.ndarray) -> None:
        if self._is_form:
            sizes = rows[rows[:, 0] > 0, :2].tolist()  # a skipped file has no size
            self._extremes += [min(sizes), max(sizes)] if sizes else []
        elif rows.dtype.kind in "iu" and 0 < rows.size == len(rows):
            self._extremes += [int(rows.min()), int(rows.max())]
        if rows.dtype.kind == "U":
            rows = np.char.encode(rows, errors="surrogateescape")
        rows = rows.astype(object) if rows.dtype.kind == "S" else rows
        if rows.dtype.hasobject:
            self._lengths.append(np.array([len(blob) for blob in rows], END))
        self._file.writelines(rows if rows.dtype.hasobject else [np.ascontiguousarray(rows).data])

    def join(self, shard: IO[bytes], rows: int) -> Iterator[tuple[list[int], np.ndarray]]:
        """Adds its sections to the shard. It gives each one's place, and where its ranges stop."""
        offset, length = 0, self._file.tell()
        if self._file is not shard:
            offset = _aligned_end(shard)
            self._file.seek(0)
            shutil.copyfileobj(self._file, shard, _BYTES_PER_READ)
        ends = np.concatenate(self._lengths).cumsum(dtype=END) if self._lengths else None
        yield _section(offset, length, rows, ends)
        if ends is not None:
            yield _section(_aligned_end(shard), shard.write(ends.tobytes()), rows, None)

    def entry(self) -> dict[str, Any]:
        names = {kind: name for name, kind in BLOB_KINDS.items()}
        dtype = names.get(self.field.dtype.kind, self.field.dtype.str)
        bounds = {"bounds": [min(self._extremes), max(self._extremes)]} if self._extremes else {}
        return {"shape": list(self.field.shape), "dtype": dtype, **bounds}


def _section(offset: int, length: int, rows: int, ends: np.ndarray | None) -> tuple[list[int], np.ndarray]:
    step = rows_per_range(length, rows)
    counts = np.arange(step, rows + step, step).clip(max=rows)
    return [offset, length, step], counts * (length // rows) if ends is None else ends[counts - 1]
