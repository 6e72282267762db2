"""Keeps one copy of a photo that several rows of a list name, as in a list with a row for each box."""

import abc
import contextlib
import dataclasses
import functools
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.formats.image_files import PhotoFile, stamp_of, why_unreadable
from input_pipeline.images.masks import spread_first
from input_pipeline.images.photo import PHOTO
from input_pipeline.io.files import replacing
from input_pipeline.io.packages import require
from input_pipeline.io.resources import ranges
from input_pipeline.schema import Kind
from input_pipeline.sources.arrays import ColumnSource
from input_pipeline.store.columns import Column, PhotoColumn
from input_pipeline.store.shards import Digester, write_shard

# One split's rows, as a format reads them: batches of Arrow arrays, with the images kept apart.


Array = Any  # a pyarrow.Array. Only a user's own files need pyarrow, so it is imported on first use.

ROWS_PER_BATCH = 4096
FOLDER_SPLIT = "(split)"  # a column that gives each row's split folder, and is never a field


class Batch(NamedTuple):
    """Consecutive rows.

    Attributes:
        size: How many there are.
        values: The columns that hold no images. One that is absent counts as empty.
        place: Names a row's file and line, for messages.
        files: The columns of images that were asked for.
        faults: Why each row that is known to be bad cannot be used.
    """

    size: int
    values: Mapping[str, Array]
    place: Callable[[int], str]
    files: Mapping[str, Sequence[PhotoFile | None]] = {}
    faults: Mapping[int, str] = {}

    def take(self, rows: np.ndarray) -> "Batch":
        chosen = rows.tolist()
        return Batch(
            len(chosen),
            {name: column.take(rows) for name, column in self.values.items()},
            lambda row: self.place(chosen[row]),
            {name: [files[row] for row in chosen] for name, files in self.files.items()},
            {new: self.faults[row] for new, row in enumerate(chosen) if row in self.faults},
        )


def unreadable(file: Path, kind: str, error: Exception) -> Batch:
    """Returns the one bad row that stands for a file, or for the rest of one."""
    return Batch(1, {}, lambda _: str(file), faults={0: why_unreadable(file, kind, error)})


class Table(abc.ABC):
    """One split. It is read more than once, and need not fit in memory.

    Attributes:
        sources: The files that hold its rows.
        class_names: The names of the classes, for each column whose file declares them.
        label: The label's columns, where the format knows them. It is empty if there are none.
        roles: The columns that move with the image, where the format knows them.
        mask_classes: How many classes the label maps are known to have, where they have no names.
        undigested: The columns that only annotate the examples, and are left out of the store's digest.
        is_text: Whether numbers come as text.
        keeps_types: Whether a float that is a whole number was still meant as a float.
    """

    sources: Sequence[Path]
    class_names: Mapping[str, Sequence[str]] = {}
    label: Sequence[str] | None = None
    roles: Mapping[str, Kind] = {}
    undigested: Collection[str] = ()
    mask_classes = 0
    is_text = keeps_types = False

    @abc.abstractmethod
    def image_columns(self) -> list[str]:
        """Returns the columns that could hold the images."""

    @abc.abstractmethod
    def batches(self, images: Collection[str], *, with_files: bool) -> Iterator[Batch]:
        """Yields every row. The `images` columns are not among the values, and are read only `with_files`.

        Any other column of image files is given as nulls of a binary type.
        """

    def sample(self, column: str) -> Iterator[PhotoFile]:
        """Yields a column's files, for a caller that may stop after a few."""
        for batch in self.batches([column], with_files=True):
            yield from (file for file in batch.files.get(column, ()) if file and not file.fault)

    def stamp(self, images: Collection[str]) -> str:
        return stamp_of(self.sources)


class Missing(NamedTuple):
    """Stands for a file that was not found."""

    reason: str


@dataclasses.dataclass(eq=False)
class PathTable(Table):
    """A table in memory whose images are files of their own.

    Attributes:
        values: Its columns, other than `paths`.
        paths: The columns of image files. The first is the image.
        place: Names a row's line in a list. Without it, a row is named by its image.
        faults: Why each bad row cannot be used.
        version: What else its content depends on.
        read_more: Reads the further columns of some rows, from files that are among `sources`.
        find: Gives the files that one of `values` names.
    """

    values: Any  # a pyarrow.Table
    paths: dict[str, Sequence[str | Missing]]
    sources: Sequence[Any] = ()
    place: Callable[[int], str] | None = None
    faults: Mapping[int, str] = dataclasses.field(default_factory=dict)
    version: object = None
    read_more: Callable[[range], Mapping[str, Array]] = lambda _: {}
    find: Callable[[str], Sequence[str | Missing]] | None = None

    def __len__(self) -> int:
        return len(self.images)

    @property
    def images(self) -> Sequence[str | Missing]:
        return next(iter(self.paths.values()))

    def image_columns(self) -> list[str]:
        return list(self.paths)[:1]

    def paths_in(self, column: str) -> Sequence[str | Missing]:
        if column not in self.paths and self.find:
            self.paths[column] = self.find(column)
        return self.paths[column]

    def _place(self, row: int) -> str:
        return self.place(row) if self.place else str(self.images[row])

    def file(self, path: str | Missing, row: int) -> PhotoFile:
        if isinstance(path, Missing):
            return PhotoFile(self._place(row), 0, fault=path.reason)
        file = PhotoFile.at(path)
        return file._replace(place=f"{self.place(row)} ({path})") if self.place else file

    def batches(self, images: Collection[str], *, with_files: bool) -> Iterator[Batch]:
        paths = {name: self.paths_in(name) for name in images} if with_files else {}
        names = [name for name in self.values.column_names if name not in images]
        for rows in ranges(len(self), ROWS_PER_BATCH):
            values = {name: self.values[name][rows.start : rows.stop].combine_chunks() for name in names}
            yield Batch(
                len(rows),
                values | dict(self.read_more(rows)),
                lambda row, start=rows.start: self._place(start + row),  # type: ignore[misc]
                {name: [self.file(own[row], row) for row in rows] for name, own in paths.items()},
                {row - rows.start: self.faults[row] for row in rows if row in self.faults},
            )

    def sample(self, column: str) -> Iterator[PhotoFile]:
        paths = self.paths_in(column)
        return (PhotoFile.at(path) for row in spread_first(len(self)) if isinstance(path := paths[row], str))

    def stamp(self, images: Collection[str]) -> str:
        paths = (path if isinstance(path, str) else "" for name in images for path in self.paths_in(name))
        return f"{stamp_of(self.sources)} {stamp_of(paths)} {self.version!a}"


def arrow() -> Any:
    """Returns pyarrow, with its `compute` module loaded."""
    require("pyarrow.compute")
    return require("pyarrow")


def array_of(values: Sequence[Any]) -> Array:
    """Returns Python's values as an array. Numbers among words become text; any other mixture, a struct."""
    pa = arrow()
    if any(isinstance(value, np.ndarray) for value in values):
        if len({getattr(value, "shape", None) for value in values}) == 1:
            return nested(np.stack(values))
        values = [value.tolist() if isinstance(value, np.ndarray) else value for value in values]
    try:
        return array if (array := pa.array(values)).null_count < len(array) else array.cast(pa.string())
    except (pa.ArrowException, OverflowError, UnicodeError, TypeError, ValueError):
        if all(isinstance(value, str | int | float | None) for value in values):
            return pa.array(
                [x if x is None else str(x).encode(errors="replace") for x in values], pa.string()
            )
        if not all(isinstance(value, list | None) for value in values):
            return array_of([x if isinstance(x, list | None) else [x] for x in values])
        return pa.array([{"mixed": True}] * len(values))


def nested(rows: np.ndarray) -> Array:
    """Returns an array whose values are the rows."""
    pa, flat = arrow(), rows.ravel().astype(rows.dtype.newbyteorder("="), copy=False)
    if flat.dtype.kind not in "biufU" or not flat.size:
        return array_of([{"unread": True}] * len(rows))
    array = array_of(flat.tolist()) if flat.dtype.kind == "U" else standard(pa.array(flat))
    for size in reversed(rows.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def standard(array: Array) -> Array:
    """Returns a file's column in the one type that is used here for each kind of value."""
    pa, array = arrow(), getattr(array, "storage", array)
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_temporal(array.type) or pa.types.is_decimal(array.type):
        return pa.array([None if x is None else str(x) for x in array.to_pylist()], pa.string())
    if pa.types.is_large_string(array.type) or pa.types.is_string_view(array.type):
        return array.cast(pa.string())
    return array.cast(pa.float32()) if pa.types.is_float16(array.type) else array


def is_list(kind: Any) -> bool:
    return arrow().types.is_nested(kind) and hasattr(kind, "value_type")


def as_numpy(array: Array) -> np.ndarray | None:
    """Returns nested lists of numbers as one array, or None if they are anything else or differ in shape."""
    pa, shape = arrow(), [len(array)]
    while is_list(array.type):
        lengths = pa.compute.unique(pa.compute.list_value_length(array)).to_pylist()
        if len(lengths) != 1 or not lengths[0]:
            return None
        array, shape = array.flatten(), [*shape, lengths[0]]
    kind = array.type
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        return None
    return None if array.null_count else array.to_numpy(zero_copy_only=False).reshape(shape)


def plain(name: str) -> str:
    """Returns a column's name without what varies in how people write it."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).casefold()).strip("_")


# Keeps one copy of a photo that several rows of a list name, as in a list with a row for each box.
#
# The cached store has the photo in its first row only. The column FIRST_ROW points there from the others.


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
