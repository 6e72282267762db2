"""Describes a source as the contents of a store, for `Source.save` and `prepare --out`."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from input_pipeline.images.check import as_file
from input_pipeline.images.photo import PHOTO, mean_bytes, stacked, unstacked
from input_pipeline.io.files import spread_rows
from input_pipeline.io.resources import ranges
from input_pipeline.schema import Info, Rows, TextListField, field_of
from input_pipeline.store.shards import Chunk, Contents, check_storable, unstorable_error
from input_pipeline.store.writing import Writers, by_threads

# This runs the pieces one at a time in the calling thread, because a user's object may not be thread-safe.
SERIAL = Writers(functools.partial(by_threads, run=functools.partial(map, operator.call)))

_ROWS_PER_PIECE, _BYTES_PER_PIECE = 128, 4 << 20
_BYTES_PER_STRING = 256  # An estimate, for choosing the size of a piece.


class Readable(Protocol):
    """The part of `Source` that a copy needs."""

    @property
    def digest(self) -> str: ...

    @property
    def labels_digest(self) -> str | None: ...

    def __len__(self) -> int: ...

    def read(self, ids: np.ndarray, fields: Sequence[str]) -> Rows: ...

    def rows_at_once(self, most: int) -> int: ...


def copy_of(source: Readable, info: Info) -> Contents:
    """Returns the contents of a store that has a source's rows, and is described by `info`.

    Raises:
        ValueError: If a field holds something other than numbers, strings or lists of strings.
    """
    size = len(source)
    for name, field in info.fields.items():
        check_storable(name, field)
    copy = functools.partial(_copy_rows, source.read, info.is_user_object)
    per_piece = source.rows_at_once(_rows_per_piece(info))
    bytes_per_photo = None
    if info.encoded:
        bytes_per_photo = mean_bytes(copy(["image"], spread_rows(size)[:per_piece]).rows["image"])
    return Contents(
        (functools.partial(copy, list(info.fields), ids) for ids in ranges(size, per_piece)),
        size,
        info.label_names,
        info.origin,
        activity="Saving",
        generated=info.generated,
        num_classes=info.num_classes,
        digest=source.digest,
        labels_digest=source.labels_digest,
        bytes_per_photo=bytes_per_photo,
        pixel_range=info.pixel_range,
        roles=info.kinds,
        label_column=info.label_column,
        group=info.group,
        category_ids=info.category_ids,
    )


def _rows_per_piece(info: Info) -> int:
    if info.encoded:
        return _ROWS_PER_PIECE
    row_bytes = sum(
        _BYTES_PER_STRING if field.dtype.hasobject else field.nbytes or _BYTES_PER_STRING
        for field in info.fields.values()
    )
    rows = max(_BYTES_PER_PIECE // row_bytes, 1)
    return min(rows, _ROWS_PER_PIECE) if info.is_user_object else rows


def _copy_rows(read: Callable[..., Rows], is_user_object: bool, fields: Sequence[str], ids: range) -> Chunk:
    rows = read(np.arange(ids.start, ids.stop, ids.step), fields)
    if is_user_object:  # Its photos are unchecked, and may be bare pixels.
        rows = rows | {k: stacked(map(as_file, unstacked(v))) for k, v in rows.items() if v.dtype == PHOTO}
    return Chunk({name: _without_objects(name, values) for name, values in rows.items()})


def _without_objects(name: str, values: np.ndarray) -> np.ndarray:
    """Returns a column of Python's strings, such as pandas gives, as NumPy's. Other objects are refused."""
    field = field_of(values, name)
    if field.dtype.kind not in "OT" or isinstance(field, TextListField):
        return values
    texts = values.tolist()
    if not all(isinstance(text, str) for text in texts):
        raise unstorable_error(name, field)
    return np.array(texts, str)
