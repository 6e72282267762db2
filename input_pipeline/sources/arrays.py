"""Sources over arrays, in memory or memory-mapped."""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from input_pipeline.sources.fields import count_classes, standard_fields
from input_pipeline.sources.source import Field, Info, Picked, Rows, Source, digest_of

_ALIGNMENT = 64  # XLA's CPU client adopts a buffer with this alignment instead of copying it
_BYTES_PER_HASH_UPDATE = 1 << 24


def from_arrays(arrays: Mapping[str, Any], *, class_names: Sequence[str] | None = None) -> Source:
    """A source over arrays of equal length. They are not copied, so leave them unchanged.

    Args:
        arrays: Field name to array. "image" is uint8, (N, H, W, C) or (N, H, W).
        class_names: The names of "label"'s classes. By default the largest label sets their number.
    """
    if not isinstance(arrays, Mapping) or not arrays:
        raise ValueError("from_arrays takes a dict of arrays, such as {'image': x, 'label': y}.")
    columns = standard_fields(arrays)
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"Every array needs one row for each example, but their lengths are {lengths}.")
    names = {} if class_names is None else {"label": list(class_names)}
    num_classes = count_classes(columns.get("label"), class_names)
    return ArraySource(columns, Info("arrays", fields_of(columns), num_classes, names, origin="memory"))


def fields_of(rows: Mapping[str, Any]) -> dict[str, Field]:
    """Text of any length counts as one type."""
    return {
        name: Field(array.shape[1:], np.dtype(array.dtype.kind) if array.dtype.kind in "SU" else array.dtype)
        for name, array in rows.items()
    }


class ArraySource(Source):
    def __init__(
        self,
        columns: Mapping[str, Any],
        info: Info,
        digest: str | None = None,
        *,
        reopen: Callable[[], Source] | None = None,
    ) -> None:
        super().__init__(len(next(iter(columns.values()))), info)
        self.columns, self._known_digest, self._reopen = columns, digest, reopen

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A store is sent to another process, such as one of Grain's workers, as its path."""
        return (self._reopen, ()) if self._reopen else super().__reduce_ex__(protocol)

    def _read(self, ids: np.ndarray, fields: Sequence[str]) -> Rows:
        return {name: _gather(self.columns[name], ids) for name in fields}

    def _unread(self, name: str, ids: np.ndarray) -> Picked:
        column = self.columns[name]
        return Picked(column, ids) if column.flags.c_contiguous else super()._unread(name, ids)

    def _digest(self) -> str:
        if self._known_digest:
            return self._known_digest
        return content_digest(self.info.fields, {k: column_hash(v) for k, v in self.columns.items()})


def content_digest(fields: Mapping[str, Field], hashes: Mapping[str, str]) -> str:
    return digest_of({name: [f.shape, f.dtype.str, hashes[name]] for name, f in fields.items()})


def column_hash(column: np.ndarray) -> str:
    hasher = hashlib.sha256()
    for chunk in _chunks(column):
        hasher.update(repr(chunk.tolist()).encode() if chunk.dtype.hasobject else chunk.tobytes())
    return hasher.hexdigest()


def _chunks(column: np.ndarray) -> Iterable[np.ndarray]:
    rows = max(1, _BYTES_PER_HASH_UPDATE // max(1, column[:1].nbytes))
    return (column[start : start + rows] for start in range(0, len(column), rows))


def _gather(column: Any, ids: np.ndarray) -> np.ndarray:
    if (
        not isinstance(column, np.ndarray)
        or column.ndim < 3
        or column.dtype.hasobject
        or not column.flags.c_contiguous
    ):
        return column[ids]  # `take` would first copy the whole of a strided column
    out = aligned_empty((len(ids), *column.shape[1:]), column.dtype)
    return column.take(ids, axis=0, out=out, mode="clip")  # the default mode copies twice


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)
