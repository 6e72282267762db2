"""Images and labels can be arrays in `.npy`, `.npz` or HDF5 files.

The keys of an `.npz` or HDF5 file, or the names of `.npy` files, give the splits and columns. Examples are
`x_train` and `y_train`, `train/images` and `train/labels`, or `images` and `labels`. If you load a single
`.npy` file, its labels are found beside it by such a name, or you can pass one, as in `label="ages.npy"`.
`.h5` and `.hdf5` files need `pip install '.[hdf5]'`.

The images are the array of shape `(N, H, W, C)` or `(N, H, W)`. Channels must come last. For `(N, C, H, W)`,
pass `np.load(file, mmap_mode="r").transpose(0, 2, 3, 1)` to `ip.from_arrays` instead. Arrays of Python
objects are rejected, because reading them could run code. So is a lone array that looks like one image, such
as `(480, 640, 3)`.

**A file for each image.** A folder can instead hold one `.npy` file for each image, in any layout that image
files can have. The files are read in this way if there are at least two, and their shape is `(H, W)`, or
`(H, W, C)` with fewer channels than rows and columns. Images that are not square can have at most 16
channels, and one side of an `(H, W)` image can be at most four times the other.

**Memory mapping.** A `.npy` file of many images is memory-mapped instead of copied to a store, so do not
change it while it is in use. A float array is read through once at every load, to check for NaN and infinity.
The file is copied after all in these cases:

- It is one of several shards, or is loaded with `roles` or a split column.
- It has NaN or infinity, and `skip_bad_files` leaves those images out.
- It is in Fortran order. Such a file can have at most 4 GiB.
- Its dtype is not one that images can have. It is then converted to float32.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import os
import re
import tokenize
import zipfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.formats.archive import ARCHIVE_ERRORS
from input_pipeline.formats.dataset import Dataset, Request
from input_pipeline.formats.image_files import PhotoFile, refuse_bad_files, stamp_of, why_unreadable
from input_pipeline.formats.listing import ARRAYS, HDF5
from input_pipeline.formats.split_names import named_splits, partition_at_split, train_beside
from input_pipeline.formats.tables import columns
from input_pipeline.formats.tables.columns import SPLIT_FLAG, with_split_columns
from input_pipeline.formats.tables.shards import check_accounted_for, may_be_the_data, split_files
from input_pipeline.formats.tables.table import Batch, Table, nested, plain
from input_pipeline.formats.tables.tables import Tables, checked_image_field, stacked_rows
from input_pipeline.formats.templates import escaped
from input_pipeline.images.check import MAX_BYTES
from input_pipeline.images.decode import npy_header
from input_pipeline.io.packages import require
from input_pipeline.schema import AmbiguityError, DataError, Info, fields_of
from input_pipeline.sources.arrays import ArraySource
from input_pipeline.sources.fields import PIXEL_TYPES, check_finite
from input_pipeline.sources.source import Source
from input_pipeline.store.columns import MappedColumn, mapped

_LABEL_NAMES = ("y", "label", "labels", "target", "targets")
_BYTES_PER_READ = 4 << 20
_MAX_BYTES_IN_FORTRAN_ORDER = 4 << 30  # Such an array has to be read whole.
_FILES_SAMPLED = 9
_MAX_CHANNELS = 16

_log = logging.getLogger(__name__)


def recognise(request: Request) -> Dataset | Request | None:
    """Recognises files that hold arrays of images. Files of one image each are left to the folder format."""
    path, files = request.path, request.files(ARRAYS)
    if not (path and may_be_the_data(request, files)):
        return None
    if _hold_one_image_each([x for x in files if x.suffix.lower() == ".npy"] if request.listing else files):
        return None if request.listing else _as_folder(files, request)

    groups = _arrays_by_split(files, request)
    train = None
    if path.is_file() and path.suffix.lower() == ".npy":
        for group, file in itertools.product(groups.values(), _label_files_beside(path, request.label)):
            group += [("label", array) for array in _arrays_in(file)]
        train = _train_table_beside(path, request)
        if request.label:
            request = dataclasses.replace(request, label="label")
    elif isinstance(request.label, str) and request.label:
        request = dataclasses.replace(request, label=_column_name(request.label))
    if request.image:
        request = dataclasses.replace(request, image=_column_name(request.image))
    _refuse_one_colour_image([array for group in groups.values() for _, array in group], request)

    tables, unused = {}, []
    for split, name in named_splits(groups).items():
        table = ArrayTable(groups[name], request)
        if table.image:
            tables[split] = table
        else:
            unused += [array.key for _, array in groups[name]]
    if not tables:
        if request.listing and request.listing.photos:
            return None
        shapes = ", ".join(f"{array.key} {array.shape}" for group in groups.values() for _, array in group)
        raise DataError(f"{request.name} has no array of images, (N, H, W, C) or (N, H, W), among: {shapes}.")
    if unused and request.splits != "" and not request.options.skip_bad_files:
        raise AmbiguityError(
            f"{request.name} has {', '.join(unused)}, but no images of that split. If they say which rows "
            "are in each split, apply them yourself with source.select.",
            ("To load all the rows", {"splits": ""}),
        )
    check_accounted_for("arrays", files, request)
    return ArrayDataset("arrays", with_split_columns(tables, request), request, train)


def _hold_one_image_each(files: Sequence[Path]) -> bool:
    """Returns whether these are .npy files of one image each, judging by the shapes of the first few."""
    if len(files) < 2 or any(file.suffix.lower() != ".npy" for file in files):
        return False
    shapes = []
    for file in files[:_FILES_SAMPLED]:
        with contextlib.suppress(DataError):  # A bad file is reported when it is read.
            shapes += [array.shape for array in _arrays_in(file)]
    return len(shapes) > 1 and all(map(_is_one_image, shapes))


def _is_one_image(shape: tuple[int, ...]) -> bool:
    if len(shape) == 2:
        return max(shape) <= 4 * min(shape)
    return (
        len(shape) == 3 and shape[2] < min(shape[:2]) and (shape[2] <= _MAX_CHANNELS or shape[0] == shape[1])
    )


def _refuse_one_colour_image(arrays: Sequence["StoredArray"], request: Request) -> None:
    """Refuses a lone array such as (480, 640, 3), which would be read as 480 gray images of 640 x 3."""
    if len(arrays) != 1 or len(arrays[0].shape) != 3:
        return
    height, width, channels = arrays[0].shape
    if channels <= 4 < min(height, width) and _is_one_image((height, width)):
        raise DataError(
            f"{request.name} has one array of shape {arrays[0].shape}, which looks like a single image. If "
            f"it is, save it as array[None]. If it is {height} gray images, save it as array[..., None]."
        )


def _as_folder(files: list[Path], request: Request) -> Request:
    """Returns a request for the folder of these .npy images that ignores the folder's other files."""
    root = Path(os.path.commonpath(files))
    others = {*root.rglob("*")} - {*files}
    ignore = [escaped(file.relative_to(root).as_posix()) for file in sorted(others) if file.is_file()]
    return dataclasses.replace(request, name=str(root), path=root, ignore=[*request.ignore, *ignore])


def _arrays_by_split(files: list[Path], request: Request) -> dict[str, list[tuple[str, "StoredArray"]]]:
    """Returns each split's arrays with their columns. An array's name overrides its file's split."""
    groups = collections.defaultdict(list)
    for split, own_files in split_files(files, request).items():
        for array in itertools.chain.from_iterable(_arrays_unless_skipped(x, request) for x in own_files):
            if len(array.shape) == 1 and SPLIT_FLAG.fullmatch(plain(array.key)):
                groups[split].append((array.key, array))
            elif array.shape:
                column = _column_name(array.name)
                # A column that has a role keeps the spelling that `roles` gave it.
                column = next((name for name in request.roles if _column_name(name) == column), column)
                groups[partition_at_split(array.key)[1] or split].append((column, array))
    return groups


def _arrays_unless_skipped(file: Path, request: Request) -> list["StoredArray"]:
    """Returns a file's arrays. A bad .npy file is never skipped, as that would misalign the columns."""
    try:
        return list(_arrays_in(file))
    except DataError as error:
        is_one_of_several = file.suffix == ".npz" and len(request.files((".npz",))) > 1
        if not (request.options.skip_bad_files and is_one_of_several):
            raise
        _log.warning("Left out %s", error)
        return []


def _column_name(key: str) -> str:
    """Returns the column that an array's name stands for, such as "label" for "y_train"."""
    before, _, after = partition_at_split(key)
    name = plain(f"{before}_{after}").removeprefix("set_")
    if name in ("", "x"):
        return "image"
    return "label" if name in _LABEL_NAMES else name


def _label_files_beside(images: Path, given: object) -> list[Path]:
    """Returns the file that `label=` names, or one such as y_train.npy for x_train.npy.

    It also finds pets_labels.npy for pets_images.npy.
    """
    image_words = plain(images.stem).split("_")

    def fits(file: Path) -> bool:
        if given is not None:
            return plain(str(given).removesuffix(".npy")) in (plain(file.stem), _column_name(file.stem))
        words = plain(file.stem).split("_")
        rest = [word for word in words if word not in _LABEL_NAMES]
        is_named_alike = set(rest) <= set(image_words) and len(image_words) <= len(words)
        has_same_split = partition_at_split(file.stem)[1] == partition_at_split(images.stem)[1]
        return len(rest) < len(words) and is_named_alike and has_same_split

    return [file for file in sorted(images.parent.glob("*.npy")) if file != images and fits(file)]


def _train_table_beside(images: Path, request: Request) -> Table | None:
    """Returns the train split beside a held-out .npy file, if its string labels set the class numbers."""
    if train_files := train_beside(images):
        with contextlib.suppress(DataError):
            label_files = _label_files_beside(train_files[0], None)
            labels = [("label", array) for file in label_files for array in _arrays_in(file)]
            if labels and labels[0][1].dtype.kind in "SU" and request.label is None:
                return ArrayTable([*(("image", x) for x in _arrays_in(train_files[0])), *labels], request)
    return None


class ArrayTable(Table):
    """Arrays that have a row for each example. A column may be spread over several files, end to end.

    Attributes:
        columns: Each column's arrays. Those of another length than the images are left out.
        image: The column of images, or "" if there is none.
    """

    def __init__(self, arrays: list[tuple[str, "StoredArray"]], request: Request) -> None:
        self.sources = list(dict.fromkeys(array.file for _, array in arrays))
        self.columns: dict[str, list[StoredArray]] = {}
        for column, array in arrays:
            self.columns.setdefault(column, []).append(array)
        candidates = [name for name in self.image_columns() if not columns.find(name, request.roles)]
        self.image = columns.image_column(candidates, request.image, self.sources[0]) if candidates else ""
        sizes = {name: sum(part.shape[0] for part in parts) for name, parts in self.columns.items()}
        size = sizes.get(self.image)
        if size is not None and (size != sizes.get("label", size) or not size):
            raise DataError(f"{self.sources[0]} needs a label for each image, but its lengths are {sizes}.")
        self.columns = {name: parts for name, parts in self.columns.items() if sizes[name] == size}

    def image_columns(self) -> list[str]:
        shapes = {name: parts[0].shape for name, parts in self.columns.items()}
        return [name for name, shape in shapes.items() if len(shape) in (3, 4) and max(shape[1:]) > 1]

    def batches(self, images: Collection[str], *, with_files: bool) -> Iterator[Batch]:
        names = [name for name in self.columns if with_files or name not in images]
        streams = {x: itertools.chain.from_iterable(part.chunks() for part in self.columns[x]) for x in names}
        # The columns' chunks differ in length, so each batch takes as many rows as all have pending.
        pending = dict.fromkeys(names, np.empty(0))
        for part in self.columns[self.image]:
            start = 0
            while start < part.shape[0]:
                for name in names:
                    while not len(pending[name]):
                        pending[name] = next(streams[name])
                size = min([part.shape[0] - start, *map(len, pending.values())])
                place = functools.partial(_place, part, start)
                values, files = {}, dict[str, Any]()
                for name in names:
                    rows, pending[name] = pending[name][:size], pending[name][size:]
                    if name in images:
                        files[name] = [PhotoFile(place(row), x.nbytes, data=x) for row, x in enumerate(rows)]
                    else:
                        values[name] = nested(rows)
                yield Batch(size, values, place, files)
                start += size


def _place(array: "StoredArray", start: int, row: int) -> str:
    return f"{array.file}, {array.key}[{start + row}]"


class ArrayDataset(Tables):
    """A data set of arrays. Images that fill one .npy file are memory-mapped instead of copied to a store."""

    def open(self, split: str, request: Request) -> Source:
        table = self.tables[split]
        if isinstance(table, ArrayTable) and not (request.roles or request.options.store_size or table.boxes):
            parts = table.columns[table.image]
            if len(parts) == 1 and parts[0].can_be_mapped:
                source = self._mapped(table)
                try:
                    check_finite(source.columns["image"].array)  # type: ignore[attr-defined]
                    return source
                except DataError:
                    if not request.options.skip_bad_files:  # Otherwise a copy leaves those images out.
                        raise
        return super().open(split, request)

    def _mapped(self, table: ArrayTable) -> ArraySource:
        stamp, fields = self._stamp(table), self.fields(table)
        stored = table.columns[table.image][0]
        images = stored.mapped()
        checked_image_field(images.field, stored.file)
        faults, parts, start = dict[int, str](), [], 0
        for batch in table.batches([table.image], with_files=False):
            rows, batch_faults = fields.read(batch)
            faults |= {start + row: f"{batch.place(row)}: {fault}" for row, fault in batch_faults.items()}
            parts.append(rows)
            start += batch.size
        refuse_bad_files(self._request.options, len(images), faults, "rows")
        others = stacked_rows(parts)
        info = Info(
            self.name,
            {"image": images.field, **fields_of(others)},
            fields.labels.num_classes if fields.labels else None,
            fields.label_names,
            origin=str(stored.file),
            skipped=faults,
            label_column=fields.label_column,
        )
        return ArraySource({"image": images, **others}, info, functools.partial(self._reopen, table, stamp))

    def _reopen(self, table: ArrayTable, stamp: str) -> ArraySource:
        if stamp != self._stamp(table):
            raise DataError(
                f"{self._location(table)} has changed since this source was pickled. Load it again, or use "
                "source.save for a copy that does not change."
            )
        return self._mapped(table)

    def _stamp(self, table: ArrayTable) -> str:
        """Covers the other splits' files too, because their labels may decide the numbers of the classes."""
        return stamp_of(file for each in (table, *self._tables_train_first()) for file in each.sources)


class StoredArray(NamedTuple):
    """One array in a .npy, .npz or HDF5 file.

    Attributes:
        member: Its name inside an .npz or HDF5 file, or None for a .npy file.
        start: Where its values start, after the .npy header.
        is_unnamed: Whether it has no name other than its file's.
    """

    file: Path
    member: str | None
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype
    start: int
    is_unnamed: bool

    @property
    def key(self) -> str:
        """The array's own name, or else its file's."""
        return self.file.stem if self.is_unnamed else str(self.member).removesuffix(".npy")

    @property
    def name(self) -> str:
        """The key without a shard's number, so that it is the same for all the shards of a column."""
        return re.sub(r"([-_]?\d+)?([-_]of[-_]\d+)?$", "", self.key) if self.is_unnamed else self.key

    @property
    def can_be_mapped(self) -> bool:
        return not (self.member or self.is_fortran) and self.dtype.name in PIXEL_TYPES and self.dtype.isnative

    def mapped(self) -> MappedColumn:
        return MappedColumn(mapped([self.file])[0], (*self.shape, 1)[:4], self.dtype, self.start)

    def chunks(self) -> Iterator[np.ndarray]:
        """Yields the rows, several at a time. Bytes become strings, and a row of one value loses its axes."""
        chunks = self._hdf5_chunks() if self.file.suffix.lower() in HDF5 else self._npy_chunks()
        for rows in chunks:
            rows = np.char.decode(rows, errors="replace") if rows.dtype.kind == "S" else rows
            yield rows.reshape(len(rows)) if math.prod(self.shape[1:]) == 1 else rows

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def _rows_per_read(self) -> int:
        return 1 + _BYTES_PER_READ // max(self._row_bytes, 1024)

    def _hdf5_chunks(self) -> Iterator[np.ndarray]:
        with _open_hdf5(self.file) as file:
            array = file[self.member]
            if array.nbytes > MAX_BYTES * len(array):
                raise self._error(f"exceeds the limit of {MAX_BYTES >> 20} MB a row")
            step = max(self._rows_per_read, (array.chunks or [1])[0])  # Each chunk is unpacked only once.
            for start in range(0, len(array), step):
                rows = array[start : start + step]
                yield rows.astype(bytes) if require("h5py").check_string_dtype(rows.dtype) else rows

    def _npy_chunks(self) -> Iterator[np.ndarray]:
        size, row_bytes = self.shape[0], self._row_bytes
        if self.dtype.hasobject:
            raise self._error(
                "holds Python objects, and reading those could run code. Save numbers or strings"
            )
        if row_bytes > MAX_BYTES or (self.is_fortran and row_bytes * size > _MAX_BYTES_IN_FORTRAN_ORDER):
            raise self._error(f"exceeds a limit: {MAX_BYTES >> 20} MB a row, or 4 GiB in Fortran order")
        step = size if self.is_fortran else self._rows_per_read
        with _open_numpy(self.file, self.member) as file:
            file.read(self.start)
            for start in range(0, size, step):
                count = min(step, size - start)
                rows = np.frombuffer(file.read(count * row_bytes), self.dtype)
                yield rows.reshape(count, *self.shape[1:], order="F" if self.is_fortran else "C")

    def _error(self, problem: str) -> DataError:
        return DataError(f"{self.key} in {self.file} {problem}.")


def _arrays_in(path: Path) -> Iterator[StoredArray]:
    """Yields a file's arrays, reading only their headers. Raises a DataError if the file is damaged."""
    return _arrays_in_hdf5(path) if path.suffix.lower() in HDF5 else _arrays_in_numpy(path)


def _arrays_in_hdf5(path: Path) -> Iterator[StoredArray]:
    """Yields the arrays, without following links, and leaves out those whose values lie in other files."""
    found = dict[str, Any]()
    with _open_hdf5(path) as file:
        file.visititems(found.__setitem__)
        for name, array in found.items():
            if isinstance(array, require("h5py").Dataset) and not (array.external or array.is_virtual):
                yield StoredArray(path, name, array.shape or (), False, array.dtype, 0, is_unnamed=False)


def _arrays_in_numpy(path: Path) -> Iterator[StoredArray]:
    sizes: dict[Any, int] = {None: path.stat().st_size}
    if path.suffix.lower() == ".npz":
        with _open_numpy(path, None) as file, zipfile.ZipFile(file) as archive:
            sizes = {x.filename: x.file_size for x in archive.infolist() if x.filename.endswith(".npy")}
    is_unnamed = list(sizes) in ([None], ["arr_0.npy"])
    for member, size in sizes.items():
        with _open_numpy(path, member) as file:
            array = StoredArray(path, member, *npy_header(file), file.tell(), is_unnamed)
            end = array.start + math.prod(array.shape) * array.dtype.itemsize
            if end > size and not array.dtype.hasobject:
                raise EOFError(f"{array.key} is shorter than its header says")
        yield array


@contextlib.contextmanager
def _open_hdf5(path: Path) -> Iterator[Any]:
    h5py = require("h5py")
    try:
        with h5py.File(path, "r") as file:
            yield file
    except (OSError, RuntimeError) as error:
        raise DataError(f"{path}: {why_unreadable(path, 'HDF5', error)}. Fetch or save it again.") from None


@contextlib.contextmanager
def _open_numpy(path: Path, member: str | None) -> Iterator[Any]:
    """Opens a file or a member of an .npz. Errors from reading it become a DataError."""
    try:
        if member:
            with zipfile.ZipFile(path) as archive, archive.open(member) as packed:
                yield packed
        else:
            with path.open("rb") as file:
                yield file
    except (*ARCHIVE_ERRORS, ValueError, SyntaxError, RuntimeError, tokenize.TokenError) as error:
        raise DataError(f"{path}: {why_unreadable(path, 'NumPy', error)}. Fetch or save it again.") from None
