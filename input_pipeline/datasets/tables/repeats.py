"""Keeps one copy of a photo that several rows of a list name, as in a list with a row for each box.

The cached store has the photo in its first row only. The column FIRST_ROW points there from the others.
"""

import contextlib
import dataclasses
import functools
import tempfile
from pathlib import Path

import numpy as np

from input_pipeline.base.parallel import ranges
from input_pipeline.base.writing import replacing
from input_pipeline.photos.photo import PHOTO
from input_pipeline.sources.stored import ColumnSource
from input_pipeline.stores.columns import Column, PhotoColumn
from input_pipeline.stores.digesting import Digester
from input_pipeline.stores.shards import write_shard

FIRST_ROW = "photo/row"

_ROWS_PER_READ = 256


class _SharedPhotos(Column):
    def __init__(self, photos: Column, first_rows: np.ndarray) -> None:
        self._photos, self._first_rows, self.field = photos, first_rows, photos.field

    def __len__(self) -> int:
        return len(self._photos)

    def read(self, ids: np.ndarray) -> np.ndarray:
        return self._photos.read(self._first_rows[ids])

    def photo_sizes(self, ids: np.ndarray) -> np.ndarray | None:
        return self._photos.photo_sizes(self._first_rows[ids])


def with_repeats(stored: ColumnSource) -> ColumnSource:
    """Returns the source in which every row has its photo."""
    first_rows = stored.columns[FIRST_ROW].read(np.arange(len(stored)))
    columns = {
        name: _SharedPhotos(column, first_rows) if isinstance(column, PhotoColumn) else column
        for name, column in stored.columns.items()
        if name != FIRST_ROW
    }
    skipped = stored.info.skipped
    of_bad_photos = np.flatnonzero(np.isin(first_rows, list(skipped))).tolist()
    info = dataclasses.replace(
        stored.info,
        fields={name: column.field for name, column in columns.items()},
        skipped={row: skipped[first_rows[row]] for row in of_bad_photos},
    )
    # Saved positions hold the digest that a store with a copy in every row has. It is worked out once.
    note = Path(str(info.store), f"digest-of-{stored.digest[:16]}")
    try:
        digest = note.read_text()
    except OSError:
        digest = _digest(columns, len(stored))
        with contextlib.suppress(OSError), replacing(note) as partial:
            partial.write_text(digest)
    return ColumnSource(columns, info, digest, functools.partial(with_repeats, stored))


def _digest(columns: dict[str, Column], size: int) -> str:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as scratch:
        digester, file = Digester(scratch), Path(folder, "shard")
        for ids in ranges(size, _ROWS_PER_READ):
            rows = {name: column.read(np.asarray(ids)) for name, column in columns.items()}
            for photos in (each for each in rows.values() if each.dtype == PHOTO):
                photos["data"], photos["path"] = (list(map(bytes, photos[x])) for x in ("data", "path"))
            shard, fields = write_shard(file, 0, [rows])
            digester.add(file, shard, fields)
        return digester.finish(fields)
