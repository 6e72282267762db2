"""Defines `Table`, the interface through which a format gives the rows of one split.

A table yields batches of Arrow arrays, with the image files kept apart from the other columns. This module
also has the helpers that convert values to and from Arrow, and reads stores whose rows share an image.
"""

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
from input_pipeline.sources.boxes import Annotation, BoxCoding
from input_pipeline.store.columns import Column, PhotoColumn
from input_pipeline.store.shards import Digester, write_shard

Array = Any  # A pyarrow.Array. Only a user's own files need pyarrow, so it is imported on first use.

ROWS_PER_BATCH = 4096
FOLDER_SPLIT = "(split)"  # The column that gives each row's split folder. It never becomes a field.
FIRST_ROW = "photo/row"  # The stored column that gives the row which holds each row's image.
_ROWS_PER_DIGEST_READ = 256


class Batch(NamedTuple):
    """Some consecutive rows of a table.

    Attributes:
        size: The number of rows.
        values: The columns that hold no images. A column that is absent counts as empty.
        place: Returns a row's file and line, for messages.
        files: The columns of images that were requested.
        faults: The reason why each row that is known to be bad cannot be used.
    """

    size: int
    values: Mapping[str, Array]
    place: Callable[[int], str]
    files: Mapping[str, Sequence[PhotoFile | None]] = {}
    faults: Mapping[int, str] = {}

    def column(self, name: str) -> Array:
        """Returns one of `values`, or nulls if the batch lacks that column."""
        return self.values[name] if name in self.values else arrow().nulls(self.size, arrow().string())

    def take(self, rows: np.ndarray) -> "Batch":
        """Returns a batch of the rows with these indices."""
        chosen = rows.tolist()
        return Batch(
            len(chosen),
            {name: column.take(rows) for name, column in self.values.items()},
            lambda row: self.place(chosen[row]),
            {name: [files[row] for row in chosen] for name, files in self.files.items()},
            {new: self.faults[row] for new, row in enumerate(chosen) if row in self.faults},
        )


def unreadable(file: Path, kind: str, error: Exception) -> Batch:
    """Returns a batch of one bad row, which stands for an unreadable file or for the unreadable end of one.

    Args:
        file: The file.
        kind: The name of its format, such as "Parquet".
        error: What reading it raised.
    """
    return Batch(1, {}, lambda _: str(file), faults={0: why_unreadable(file, kind, error)})


class Table(abc.ABC):
    """The rows of one split. A table is read more than once, and need not fit in memory.

    Attributes:
        sources: The files that hold its rows.
        class_names: The class names of each column whose file declares them.
        label: The label's columns, or None if the format does not know them. It is empty if there are none.
        kinds: The kind of each column that is paired with the image, if the format knows them.
        undigested: The columns that only annotate the examples, and are left out of the store's digest.
        num_mask_classes: How many classes the label maps have, if that is known and they have no names.
        is_text: Whether numbers arrive as strings, as they do from a CSV file.
        keeps_types: Whether the file has column types, so that a float such as 2.0 was meant as a float.
        may_have_row_per_caption: Whether rows that hold the same image's bytes may be one example.
        boxes: If it has boxes, a function that reads them: their coding, and each row's annotation.
        box_columns: The columns that those are read from, which become no other fields.
    """

    sources: Sequence[Path]
    class_names: Mapping[str, Sequence[str]] = {}
    label: Sequence[str] | None = None
    kinds: Mapping[str, Kind] = {}
    undigested: Collection[str] = ()
    boxes: Callable[[], tuple[BoxCoding, Sequence[Annotation]]] | None = None
    box_columns: Collection[str] = ()
    num_mask_classes = 0
    is_text = keeps_types = may_have_row_per_caption = False

    @abc.abstractmethod
    def image_columns(self) -> list[str]:
        """Returns the columns that could hold the images."""

    @abc.abstractmethod
    def batches(self, images: Collection[str], *, with_files: bool) -> Iterator[Batch]:
        """Yields every row, in batches.

        Args:
            images: The columns of images, which are left out of `Batch.values`. Any other column of image
                files appears there as nulls of a binary type.
            with_files: Whether to read the `images` columns into `Batch.files`.
        """

    def first_values(self) -> Mapping[str, Array]:
        """Returns the columns, other than images, of the first batch that has any."""
        batches = self.batches(self.image_columns(), with_files=False)
        return next((batch.values for batch in batches if batch.values), {})

    def sample(self, column: str) -> Iterator[PhotoFile]:
        """Yields a column's files, for a caller that may stop after a few."""
        for batch in self.batches([column], with_files=True):
            yield from (file for file in batch.files.get(column, ()) if file and not file.fault)

    def stamp(self, images: Collection[str]) -> str:
        """Returns a string that changes whenever the rows, or the files in the `images` columns, change."""
        return stamp_of(self.sources)


class Missing(NamedTuple):
    """Stands for a file that was not found."""

    reason: str


@dataclasses.dataclass(eq=False)
class PathTable(Table):
    """A table that is held in memory, and whose images are separate files.

    Attributes:
        values: Its columns, other than `paths`.
        paths: The columns of image files. The first is the main image.
        place: Returns a row's file and line. Without it, messages name a row by its image.
        faults: The reason why each bad row cannot be used.
        version: Anything else that its content depends on. It becomes part of the stamp.
        read_sidecars: Reads further columns for some rows, from files that are among `sources`.
        find_files: Returns the files that a column of `values` names.
    """

    values: Any  # A pyarrow.Table.
    paths: dict[str, Sequence[str | Missing]]
    sources: Sequence[Any] = ()
    place: Callable[[int], str] | None = None
    faults: Mapping[int, str] = dataclasses.field(default_factory=dict)
    version: object = None
    read_sidecars: Callable[[range], Mapping[str, Array]] = lambda _: {}
    find_files: Callable[[str], Sequence[str | Missing]] | None = None

    def __len__(self) -> int:
        return len(self.images)

    @property
    def images(self) -> Sequence[str | Missing]:
        """The path of each row's main image."""
        return next(iter(self.paths.values()))

    @property
    def repeats_images(self) -> bool:
        """Whether several rows name one main image."""
        paths = [path for path in self.images if isinstance(path, str)]
        return len(set(paths)) < len(paths)

    def image_columns(self) -> list[str]:
        return list(self.paths)[:1]

    def paths_in(self, column: str) -> Sequence[str | Missing]:
        """Returns the paths of a column's files, finding them on first use."""
        if column not in self.paths and self.find_files:
            self.paths[column] = self.find_files(column)
        return self.paths[column]

    def batches(self, images: Collection[str], *, with_files: bool) -> Iterator[Batch]:
        paths = {name: self.paths_in(name) for name in images} if with_files else {}
        names = [name for name in self.values.column_names if name not in images]
        for rows in ranges(len(self), ROWS_PER_BATCH):
            values = {name: self.values[name][rows.start : rows.stop].combine_chunks() for name in names}
            yield Batch(
                len(rows),
                values | dict(self.read_sidecars(rows)),
                functools.partial(self._describe_row, start=rows.start),
                {name: [self._file(column[row], row) for row in rows] for name, column in paths.items()},
                {row - rows.start: self.faults[row] for row in rows if row in self.faults},
            )

    def sample(self, column: str) -> Iterator[PhotoFile]:
        paths = self.paths_in(column)
        return (PhotoFile.at(path) for row in spread_first(len(self)) if isinstance(path := paths[row], str))

    def stamp(self, images: Collection[str]) -> str:
        paths = (path if isinstance(path, str) else "" for name in images for path in self.paths_in(name))
        return f"{stamp_of(self.sources)} {stamp_of(paths)} {self.version!a}"

    def _describe_row(self, row: int, start: int = 0) -> str:
        return self.place(start + row) if self.place else str(self.images[start + row])

    def _file(self, path: str | Missing, row: int) -> PhotoFile:
        if isinstance(path, Missing):
            return PhotoFile(self._describe_row(row), 0, fault=path.reason)
        file = PhotoFile.at(path)
        return file._replace(place=f"{self.place(row)} ({path})") if self.place else file


def arrow() -> Any:
    """Returns pyarrow, with its `compute` module loaded."""
    require("pyarrow.compute")
    return require("pyarrow")


def array_of(values: Sequence[Any]) -> Array:
    """Converts Python values to an Arrow array.

    A mixture of numbers and strings becomes strings. Any other mixture that Arrow cannot hold becomes a
    placeholder struct, which a store leaves out.
    """
    pa = arrow()
    if any(isinstance(value, np.ndarray) for value in values):
        if len({getattr(value, "shape", None) for value in values}) == 1:
            return nested(np.stack(values))
        values = [value.tolist() if isinstance(value, np.ndarray) else value for value in values]
    try:
        array = pa.array(values)
        return array if array.null_count < len(array) else array.cast(pa.string())
    except (pa.ArrowException, OverflowError, UnicodeError, TypeError, ValueError):
        if all(isinstance(value, str | int | float | None) for value in values):
            strings = [None if value is None else str(value).encode(errors="replace") for value in values]
            return pa.array(strings, pa.string())
        if not all(isinstance(value, list | None) for value in values):
            return array_of([value if isinstance(value, list | None) else [value] for value in values])
        return pa.array([{"mixed": True}] * len(values))


def nested(rows: np.ndarray) -> Array:
    """Converts a NumPy array to an Arrow array with one value for each row, using fixed-size lists."""
    pa = arrow()
    flat = rows.ravel().astype(rows.dtype.newbyteorder("="), copy=False)
    if flat.dtype.kind not in "biufU" or not flat.size:
        return array_of([{"unread": True}] * len(rows))
    array = array_of(flat.tolist()) if flat.dtype.kind == "U" else standard(pa.array(flat))
    for size in reversed(rows.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def standard(array: Array) -> Array:
    """Converts a file's column to the few Arrow types that this package handles.

    Extension and dictionary arrays are unwrapped. Dates, decimals and the variants of string become plain
    strings, and float16 becomes float32.
    """
    pa = arrow()
    array = getattr(array, "storage", array)
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_temporal(array.type) or pa.types.is_decimal(array.type):
        return pa.array([None if value is None else str(value) for value in array.to_pylist()], pa.string())
    if pa.types.is_large_string(array.type) or pa.types.is_string_view(array.type):
        return array.cast(pa.string())
    return array.cast(pa.float32()) if pa.types.is_float16(array.type) else array


def is_list(arrow_type: Any) -> bool:
    """Returns whether an Arrow type is any of the list types."""
    return arrow().types.is_nested(arrow_type) and hasattr(arrow_type, "value_type")


def as_numpy(array: Array) -> np.ndarray | None:
    """Converts numbers, or nested lists of numbers of one shape, to NumPy. Returns None for anything else."""
    pa = arrow()
    shape = [len(array)]
    while is_list(array.type):
        lengths = pa.compute.unique(pa.compute.list_value_length(array)).to_pylist()
        if len(lengths) != 1 or not lengths[0]:
            return None
        array = array.flatten()
        shape.append(lengths[0])
    is_number = pa.types.is_integer(array.type) or pa.types.is_floating(array.type)
    if array.null_count or not (is_number or pa.types.is_boolean(array.type)):
        return None
    return array.to_numpy(zero_copy_only=False).reshape(shape)


def plain(name: str) -> str:
    """Returns a name in lower snake case, so that "ImageID" and "image id" both give "image_id"."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).casefold()).strip("_")


def with_shared_images(stored: ColumnSource, undigested: Callable[[], Collection[str]]) -> ColumnSource:
    """Returns a source in which every row has its image, given a store that keeps each image only once.

    Several rows may name one image, as in a table with a row for each box. The cached store then holds the
    image in the first of those rows only, and the column FIRST_ROW points there from the others.

    Args:
        stored: The store.
        undigested: Returns the fields that the digest leaves out. It is called only the first time.
    """
    # Saved positions hold the digest of a store with a copy in every row. It is computed once, and cached.
    digest_file = Path(str(stored.info.store), f"digest-of-{stored.digest[:16]}")
    try:
        digest = digest_file.read_text()
    except OSError:
        left_out = undigested()
        columns = _with_image_in_each_row(stored, "").columns
        digest = _store_digest({k: v for k, v in columns.items() if k not in left_out}, len(stored))
        with contextlib.suppress(OSError), replacing(digest_file) as partial:
            partial.write_text(digest)
    return _with_image_in_each_row(stored, digest)


def _with_image_in_each_row(stored: ColumnSource, digest: str) -> ColumnSource:
    first_rows = stored.columns[FIRST_ROW].read(np.arange(len(stored)))
    columns = {
        name: _SharedImageColumn(column, first_rows) if isinstance(column, PhotoColumn) else column
        for name, column in stored.columns.items()
        if name != FIRST_ROW
    }
    skipped = stored.info.skipped
    rows_with_bad_images = np.flatnonzero(np.isin(first_rows, list(skipped))).tolist()
    info = dataclasses.replace(
        stored.info,
        fields={name: column.field for name, column in columns.items()},
        skipped={row: skipped[first_rows[row]] for row in rows_with_bad_images},
    )
    return ColumnSource(columns, info, digest, functools.partial(_with_image_in_each_row, stored, digest))


class _SharedImageColumn(Column):
    """Reads each row's image from the first row that has it."""

    def __init__(self, images: Column, first_rows: np.ndarray) -> None:
        self._images, self._first_rows = images, first_rows
        self.field = images.field

    def __len__(self) -> int:
        return len(self._images)

    def read(self, ids: np.ndarray) -> np.ndarray:
        return self._images.read(self._first_rows[ids])

    def photo_sizes(self, ids: np.ndarray) -> np.ndarray | None:
        return self._images.photo_sizes(self._first_rows[ids])


def _store_digest(columns: dict[str, Column], size: int) -> str:
    """Returns the digest that a store of these columns would have, without keeping that store."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as scratch:
        digester = Digester(scratch)
        file = Path(folder, "shard")
        for ids in ranges(size, _ROWS_PER_DIGEST_READ):
            rows = {name: column.read(np.asarray(ids)) for name, column in columns.items()}
            for values in rows.values():
                if values.dtype == PHOTO:
                    values["data"] = list(map(bytes, values["data"]))
                    values["path"] = list(map(bytes, values["path"]))
            shard, fields = write_shard(file, 0, [rows])
            digester.add(file, shard, fields)
        return digester.finish(fields)
