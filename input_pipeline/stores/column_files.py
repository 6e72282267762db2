"""Columns as files: rows of one shape, or blobs of bytes with a table of where each ends."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.base.errors import DataError
from input_pipeline.base.schema import Field, Rows, fields_of
from input_pipeline.photos.photo import PHOTO
from input_pipeline.stores.columns import BlobColumn, Column, MappedColumn, PhotoColumn, TextColumn
from input_pipeline.stores.mapping import MappedFile

# A column of photos takes three files: its own for their bytes, and these. Unless it is "image", they
# follow its name and a slash.
_FORM, PATH = "photo/form", "photo/path"
COLUMN_FILES = f"[0-9]*-{'[0-9a-f]' * 16}.bin"
_END = np.dtype("<i8")
_TEXT_KINDS = {"U": "text", "S": "bytes"}


def write_columns(folder: Path, chunks: Iterable[Rows]) -> tuple[int, dict[str, Any]]:
    """Returns the number of rows, and each column's entry for the manifest."""
    size = 0
    writers: dict[str, _Writer] = {}
    for chunk in map(_with_photos_apart, chunks):
        fields = fields_of(chunk)
        writers = writers or {
            name: _Writer(folder / str(n), field) for n, (name, field) in enumerate(fields.items())
        }
        if fields != (first := {name: writer.field for name, writer in writers.items()}):
            raise DataError(f"The examples change form after {size:,}: from {first} to {fields}.")
        for name, writer in writers.items():
            writer.append(chunk[name])
        size += len(next(iter(chunk.values())))
    if not size:
        raise DataError("The input holds no examples. Check that its files are whole.")
    return size, {name: writer.finish() for name, writer in writers.items()}


def _with_photos_apart(rows: Rows) -> Rows:
    """The image's come first."""
    parts: Rows = {}
    for name in sorted(rows, key=lambda name: name != "image" or rows[name].dtype != PHOTO):
        if (values := rows[name]).dtype == PHOTO:
            own = values["data"], PhotoColumn.forms_of(values), values["path"]
            parts |= zip(_photo_files(name), own, strict=True)
        else:
            parts[name] = values
    return parts


def _photo_files(name: str) -> tuple[str, str, str]:
    start = "" if name == "image" else f"{name}/"
    return name, start + _FORM, start + PATH


class _Writer:
    def __init__(self, path: Path, field: Field) -> None:
        self.field, self._path, self._hasher = field, path, hashlib.sha256()
        self._lengths: list[np.ndarray] = []

    def append(self, rows: np.ndarray) -> None:
        if rows.dtype.kind == "U":
            rows = np.char.encode(rows, errors="surrogateescape")
        rows = rows.astype(object) if rows.dtype.kind == "S" else rows
        if rows.dtype.hasobject:
            self._lengths.append(np.array([len(blob) for blob in rows], _END))
        with self._path.open("ab") as file:
            for data in rows if rows.dtype.hasobject else [np.ascontiguousarray(rows).data]:
                self._hasher.update(data)
                file.write(data)

    def finish(self) -> dict[str, Any]:
        if self._lengths:
            self.append(np.concatenate(self._lengths).cumsum(dtype=_END))
        # Named by content, so a reader racing a rebuild cannot pair an old manifest with new data.
        sha256 = self._hasher.hexdigest()
        file = self._path.rename(f"{self._path}-{sha256[:16]}.bin")
        dtype = _TEXT_KINDS.get(self.field.dtype.kind, "blob") if self._lengths else self.field.dtype.str
        return {"file": file.name, "sha256": sha256, "shape": self.field.shape, "dtype": dtype}


def open_columns(folder: Path, entries: Mapping[str, Any], size: int) -> dict[str, Column]:
    """Raises ValueError if a file's length is not what its entry says."""
    columns = {name: _mapped(folder, entry, size) for name, entry in entries.items()}
    for name in [name for name in columns if _photo_files(name)[1] in columns]:
        columns[name] = PhotoColumn(columns[name], *map(columns.pop, _photo_files(name)[1:]))
    return columns


def _mapped(folder: Path, entry: dict[str, Any], size: int) -> Column:
    file = folder / Path(entry["file"]).name
    data = (mapped := MappedFile(file)).data
    kind = next((kind for kind, name in _TEXT_KINDS.items() if name == entry["dtype"]), None)
    if kind or entry["dtype"] == "blob":
        table = size * _END.itemsize
        ends = data[-table:].view(_END)
        if len(ends) == size and ends[-1] == len(data) - table:
            return TextColumn(mapped, ends, np.dtype(kind)) if kind else BlobColumn(mapped, ends)
    else:
        dtype, shape = np.dtype(entry["dtype"]), (size, *entry["shape"])
        if not dtype.hasobject and len(data) == math.prod(shape) * dtype.itemsize:
            return MappedColumn(mapped, shape, dtype)
    raise ValueError(f"{file.name} does not hold {size:,} whole rows")
