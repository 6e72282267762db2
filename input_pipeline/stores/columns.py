"""A store's column files: rows of one shape, or blobs of bytes with a table of where each ends."""

import hashlib
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.base.errors import DataError
from input_pipeline.sources.arrays import fields_of
from input_pipeline.sources.source import Field, Rows

_END = np.dtype("<i8")
_TEXT_KINDS = {"U": "text", "S": "bytes"}


class Blobs:
    """A column of byte strings that lie end to end in `data`."""

    def __init__(self, data: np.ndarray, ends: np.ndarray) -> None:
        self._data, self._ends = memoryview(data.data), ends

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, ids: np.ndarray) -> np.ndarray:
        """An array of views: nothing is copied."""
        spans = zip(np.where(ids > 0, self._ends[ids - 1], 0).tolist(), self._ends[ids].tolist(), strict=True)
        return np.fromiter((self._data[start:end] for start, end in spans), object, len(ids))


class Texts(Blobs):
    """Blobs that are read as an array of strings."""

    def __init__(self, data: np.ndarray, ends: np.ndarray, dtype: np.dtype) -> None:
        super().__init__(data, ends)
        self.shape, self.dtype = ends.shape, dtype

    def __getitem__(self, ids: np.ndarray) -> np.ndarray:
        texts = np.array(list(map(bytes, super().__getitem__(ids))), bytes)
        return (
            np.char.decode(texts, errors="surrogateescape").astype(str) if self.dtype.kind == "U" else texts
        )


def write_columns(folder: Path, chunks: Iterable[Rows]) -> tuple[int, dict[str, Any]]:
    """Returns the number of rows, and each column's entry for the manifest."""
    size = 0
    writers: dict[str, _Writer] = {}
    for chunk in chunks:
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


def map_column(folder: Path, entry: dict[str, Any], size: int) -> np.ndarray | Blobs:
    """Raises ValueError if the file's length is not what the entry says."""
    file = folder / Path(entry["file"]).name
    data = np.asarray(np.memmap(file, np.uint8, "r"))
    kind = next((kind for kind, name in _TEXT_KINDS.items() if name == entry["dtype"]), None)
    if kind or entry["dtype"] == "blob":
        table = size * _END.itemsize
        ends = data[-table:].view(_END)
        if len(ends) == size and ends[-1] == len(data) - table:
            return Texts(data, ends, np.dtype(kind)) if kind else Blobs(data, ends)
    else:
        dtype, shape = np.dtype(entry["dtype"]), (size, *entry["shape"])
        if not dtype.hasobject and len(data) == math.prod(shape) * dtype.itemsize:
            return data.view(dtype).reshape(shape)
    raise ValueError(f"{file.name} does not hold {size:,} whole rows")
