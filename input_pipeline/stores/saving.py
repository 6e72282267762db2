"""Writing any rows out as a store that stands alone."""

import functools
import operator
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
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
from input_pipeline.stores.contents import Chunk, Contents, Input
from input_pipeline.stores.store import MANIFEST, is_manifest
from input_pipeline.stores.writing import belongs_to_a_store, locked, write_store

Read = Callable[[np.ndarray, Sequence[str]], Rows]

_ROWS_PER_PIECE = 128


def save_rows(path: StrPath, read: Read, size: int, info: Info, digest: str, rows_at_once: int) -> None:
    folder = buckets.local_path(path)
    if _holds_other_things(folder):
        raise ValueError(f"{path} holds something other than a store. Choose a new or an empty folder.")
    for name, field in info.fields.items():
        if field.dtype.kind in "OV" or (field.dtype.kind in "SU" and field.shape):
            raise ValueError(
                f"A store holds numbers and single strings, but {name!r} is {field}. Convert it."
            )
    copy, per_piece = functools.partial(_copy, read, info.in_place), min(rows_at_once, _ROWS_PER_PIECE)
    pieces = (functools.partial(copy, list(info.fields), ids) for ids in ranges(size, per_piece))
    about: Any = {"generated": info.generated, "num_classes": info.num_classes, "digest": digest}
    about |= {"pixel_range": info.pixel_range, "roles": info.roles}
    if info.encoded:
        about["bytes_per_photo"] = mean_bytes(copy(["image"], spread_rows(size)[:per_piece]).rows["image"])
    contents = Contents(pieces, size, info.label_names, info.origin, "Saving", **about)
    in_turn = functools.partial(map, operator.call)  # a user's own object may not be thread-safe
    try:
        write_store(folder, info.name, Input("saved", lambda: contents), in_turn)
    except OSError as error:
        raise DataError(f"Could not save to {path}: {error}. Free some space, or choose another.") from error


def _holds_other_things(folder: Path) -> bool:
    """Nothing in a bucket is ever deleted, so there only a manifest.json of the user's is in the way."""
    if buckets.address_of(folder):
        with locked(folder), tempfile.TemporaryDirectory() as scratch:
            theirs = Path(scratch, MANIFEST)
            return buckets.fetch_file(folder / MANIFEST, theirs) and not is_manifest(theirs)
    try:
        return not all(belongs_to_a_store(folder / name) for name in buckets.names_in(folder))
    except NotADirectoryError:
        return folder.exists()


def _copy(read: Read, in_place: bool, fields: Sequence[str], ids: range) -> Chunk:
    rows = read(np.asarray(ids), fields)
    photos = {
        k: stacked(map(as_file, unstacked(v))) for k, v in rows.items() if in_place and v.dtype == PHOTO
    }
    return Chunk(rows | photos)
