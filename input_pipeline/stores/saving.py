"""Writing any rows out as a store that stands alone."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from input_pipeline.base import buckets
from input_pipeline.base.disk import spread_rows
from input_pipeline.base.errors import DataError
from input_pipeline.base.folders import StrPath
from input_pipeline.base.parallel import ranges
from input_pipeline.base.schema import Info, Rows
from input_pipeline.photos.check import as_file
from input_pipeline.photos.photo import PHOTO, mean_bytes, stacked, unstacked
from input_pipeline.stores.contents import NO_STAMP, Chunk, Contents, Input
from input_pipeline.stores.writing import Writers, by_threads, check_holds_only_a_store, write_store

Read = Callable[[np.ndarray, Sequence[str]], Rows]

_ROWS_PER_PIECE, _BYTES_PER_PIECE, _TEXT_BYTES = 128, 4 << 20, 256
# A user's own object may not be thread-safe.
_IN_TURN = Writers(functools.partial(by_threads, run=functools.partial(map, operator.call)))


def save_rows(path: StrPath, read: Read, size: int, info: Info, digest: str, rows_at_once: int) -> None:
    check_holds_only_a_store(folder := buckets.local_path(path))
    contents = copy_of(read, size, info, digest, rows_at_once)
    try:
        write_store(folder, info.name, Input(NO_STAMP, lambda: contents), _IN_TURN)
    except OSError as error:
        raise DataError(f"Could not save to {path}: {error}. Free some space, or choose another.") from error


def copy_of(read: Read, size: int, info: Info, digest: str, rows_at_once: int) -> Contents:
    for name, field in info.fields.items():
        if field.dtype.kind in "OV" or (field.dtype.kind in "SU" and field.shape):
            raise ValueError(
                f"A store holds numbers and single strings, but {name!r} is {field}. Convert it."
            )
    copy, per_piece = functools.partial(_copy, read, info.in_place), min(rows_at_once, _rows_per_piece(info))
    pieces = (functools.partial(copy, list(info.fields), ids) for ids in ranges(size, per_piece))
    about: Any = {"generated": info.generated, "num_classes": info.num_classes, "digest": digest}
    about |= {"pixel_range": info.pixel_range, "roles": info.roles, "label_column": info.label_column}
    about["group"] = info.group
    if info.encoded:
        about["bytes_per_photo"] = mean_bytes(copy(["image"], spread_rows(size)[:per_piece]).rows["image"])
    return Contents(pieces, size, info.label_names, info.origin, "Saving", **about)


def _rows_per_piece(info: Info) -> int:
    if info.encoded or info.in_place:
        return _ROWS_PER_PIECE
    return max(
        _BYTES_PER_PIECE // sum(x.nbytes or _TEXT_BYTES for x in info.fields.values()), _ROWS_PER_PIECE
    )


def _copy(read: Read, in_place: bool, fields: Sequence[str], ids: range) -> Chunk:
    rows = read(np.arange(ids.start, ids.stop, ids.step), fields)
    photos = {
        k: stacked(map(as_file, unstacked(v))) for k, v in rows.items() if in_place and v.dtype == PHOTO
    }
    return Chunk(rows | photos)
