"""Arrays in .npz, .npy or HDF5 files, named as Keras, MedMNIST and most people name them."""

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

from input_pipeline.formats.archive import DAMAGE
from input_pipeline.formats.dataset import Dataset, Request
from input_pipeline.formats.image_files import PhotoFile, refuse_bad_files, why_unreadable
from input_pipeline.formats.listing import ARRAYS, HDF5
from input_pipeline.formats.split_names import around_split, named_splits, train_beside
from input_pipeline.formats.tables import columns
from input_pipeline.formats.tables.columns import FLAG, with_split_columns
from input_pipeline.formats.tables.shards import check_accounted_for, may_be_the_data, split_files
from input_pipeline.formats.tables.table import Batch, Table, nested, plain
from input_pipeline.formats.tables.tables import Tables, checked_layout, stacked_rows
from input_pipeline.formats.templates import escaped
from input_pipeline.images.check import MOST_BYTES
from input_pipeline.images.decode import npy_header
from input_pipeline.io.packages import require
from input_pipeline.schema import AmbiguityError, DataError, Info, fields_of
from input_pipeline.sources.arrays import ArraySource
from input_pipeline.sources.fields import PIXEL_TYPES, check_finite
from input_pipeline.sources.source import Source
from input_pipeline.store.columns import MappedColumn, mapped

# One array of a .npy, .npz or HDF5 file, read a few rows at a time. Nothing is unpickled.


_BYTES_PER_READ = 4 << 20
_FILES_LOOKED_AT, _MOST_BANDS = 9, 16
_MOST_BYTES_IN_FORTRAN_ORDER = 4 << 30  # such an array is read whole


class ArrayFile(NamedTuple):
    file: Path
    member: str | None  # of an .npz or HDF5 file
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype
    start: int
    is_unnamed: bool  # whether only its file has a name

    @property
    def key(self) -> str:
        return self.file.stem if self.is_unnamed else str(self.member).removesuffix(".npy")

    @property
    def name(self) -> str:
        """The same for each shard of a column."""
        return re.sub(r"([-_]?\d+)?([-_]of[-_]\d+)?$", "", self.key) if self.is_unnamed else self.key

    @property
    def can_be_mapped(self) -> bool:
        return not (self.member or self.is_fortran) and self.dtype.name in PIXEL_TYPES and self.dtype.isnative

    def mapped(self) -> MappedColumn:
        return MappedColumn(mapped([self.file])[0], (*self.shape, 1)[:4], self.dtype, self.start)

    def chunks(self) -> Iterator[np.ndarray]:
        """Yields its rows, some at a time. A row of one value loses its axes."""
        for rows in self._hdf5_chunks() if self.file.suffix.lower() in HDF5 else self._npy_chunks():
            rows = np.char.decode(rows, errors="replace") if rows.dtype.kind == "S" else rows
            yield rows.reshape(len(rows)) if math.prod(self.shape[1:]) == 1 else rows

    @property
    def _rows_per_read(self) -> int:
        return 1 + _BYTES_PER_READ // max(math.prod(self.shape[1:]) * self.dtype.itemsize, 1024)

    def _hdf5_chunks(self) -> Iterator[np.ndarray]:
        with _opened_hdf5(self.file) as file:
            array = file[self.member]
            if array.nbytes > MOST_BYTES * len(array):
                raise self._refused(f"passes the limit of {MOST_BYTES >> 20} MB a row")
            step = max(self._rows_per_read, (array.chunks or [1])[0])  # Each chunk is unpacked only once.
            for start in range(0, len(array), step):
                rows = array[start : start + step]
                yield rows.astype(bytes) if require("h5py").check_string_dtype(rows.dtype) else rows

    def _npy_chunks(self) -> Iterator[np.ndarray]:
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        if self.dtype.hasobject:
            raise self._refused(
                "holds Python objects, and reading those could run code. Save numbers or strings"
            )
        if row_bytes > MOST_BYTES or (
            self.is_fortran and row_bytes * self.shape[0] > _MOST_BYTES_IN_FORTRAN_ORDER
        ):
            raise self._refused(f"passes a limit: {MOST_BYTES >> 20} MB a row, and 4 GiB in Fortran's order")
        per_read = self.shape[0] if self.is_fortran else self._rows_per_read
        with _opened(self.file, self.member) as file:
            file.read(self.start)
            for start in range(0, self.shape[0], per_read):
                count = min(per_read, self.shape[0] - start)
                rows = np.frombuffer(file.read(count * row_bytes), self.dtype)
                yield rows.reshape(count, *self.shape[1:], order="F" if self.is_fortran else "C")

    def _refused(self, fault: str) -> DataError:
        return DataError(f"{self.key} in {self.file} {fault}.")


def arrays_in(path: Path) -> Iterator[ArrayFile]:
    return _in_hdf5(path) if path.suffix.lower() in HDF5 else _in_numpy(path)


def _in_hdf5(path: Path) -> Iterator[ArrayFile]:
    """Links are not followed, and an array whose values lie in other files is left out."""
    found = dict[str, Any]()
    with _opened_hdf5(path) as file:
        file.visititems(found.__setitem__)
        for name, array in found.items():
            if isinstance(array, require("h5py").Dataset) and not (array.external or array.is_virtual):
                yield ArrayFile(path, name, array.shape or (), False, array.dtype, 0, is_unnamed=False)


@contextlib.contextmanager
def _opened_hdf5(path: Path) -> Iterator[Any]:
    h5py = require("h5py")
    try:
        with h5py.File(path, "r") as file:
            yield file
    except (OSError, RuntimeError) as error:
        raise DataError(f"{path}: {why_unreadable(path, 'HDF5', error)}. Fetch or save it again.") from None


def _in_numpy(path: Path) -> Iterator[ArrayFile]:
    sizes: dict[Any, int] = {None: path.stat().st_size}
    if path.suffix.lower() == ".npz":
        with _opened(path, None) as file, zipfile.ZipFile(file) as archive:
            sizes = {
                each.filename: each.file_size for each in archive.infolist() if each.filename.endswith(".npy")
            }
    for member, size in sizes.items():
        with _opened(path, member) as file:
            is_unnamed = list(sizes) in ([None], ["arr_0.npy"])
            array = ArrayFile(path, member, *npy_header(file), file.tell(), is_unnamed)
            end = array.start + math.prod(array.shape) * array.dtype.itemsize
            if end > size and not array.dtype.hasobject:
                raise EOFError(f"{array.key} is shorter than its header says")
        yield array


def are_images(files: Sequence[Path]) -> bool:
    """Whether each is a .npy file of one image, and not of many, by the shapes of the first few."""
    if len(files) < 2 or any(file.suffix.lower() != ".npy" for file in files):
        return False
    shapes = []
    for file in files[:_FILES_LOOKED_AT]:
        with contextlib.suppress(DataError):  # it is reported when it is read
            shapes += [array.shape for array in arrays_in(file)]
    return len(shapes) > 1 and all(map(_is_of_one_image, shapes))


def _is_of_one_image(shape: tuple[int, ...]) -> bool:
    if len(shape) == 2:
        return max(shape) <= 4 * min(shape)
    return len(shape) == 3 and shape[2] < min(shape[:2]) and (shape[2] <= _MOST_BANDS or shape[0] == shape[1])


@contextlib.contextmanager
def _opened(path: Path, member: str | None) -> Iterator[Any]:
    try:
        with contextlib.ExitStack() as stack:
            yield stack.enter_context(
                stack.enter_context(zipfile.ZipFile(path)).open(member) if member else path.open("rb")
            )
    except (*DAMAGE, ValueError, SyntaxError, RuntimeError, tokenize.TokenError) as error:
        raise DataError(f"{path}: {why_unreadable(path, 'NumPy', error)}. Fetch or save it again.") from None


# Arrays in .npz, .npy or HDF5 files, named as Keras, MedMNIST and most people name them.


_LABELS = ("y", "label", "labels", "target", "targets")

_log = logging.getLogger(__name__)


def recognise(request: Request) -> Dataset | Request | None:
    if not (request.path and may_be_the_data(request, files := request.files(ARRAYS))):
        return None
    if are_images([file for file in files if file.suffix.lower() == ".npy"] if request.listing else files):
        return None if request.listing else _as_folder(files, request)
    groups: dict[str, list[tuple[str, ArrayFile]]] = collections.defaultdict(list)
    for split, own in split_files(files, request).items():
        for array in (array for file in own for array in _arrays(file, request) if array.shape):
            if FLAG.fullmatch(plain(array.key)) and len(array.shape) == 1:
                groups[split].append((array.key, array))
            else:
                groups[around_split(array.key)[1] or split].append((_column_for(array.name, request), array))
    train = None
    if request.path.is_file() and request.path.suffix.lower() == ".npy":
        for group, file in itertools.product(groups.values(), _labels_beside(request.path, request.label)):
            group += [("label", array) for array in arrays_in(file)]
        train = _train_beside(request.path, request)
        request = dataclasses.replace(request, label="label" if request.label else request.label)
    elif isinstance(request.label, str) and request.label:
        request = dataclasses.replace(request, label=_column(request.label))
    request = dataclasses.replace(request, image=request.image and _column(request.image))
    arrays = {split: Arrays(groups[name], request) for split, name in named_splits(groups).items()}
    if not (tables := {split: table for split, table in arrays.items() if table.image}):
        if request.listing and request.listing.photos:
            return None
        shapes = ", ".join(f"{x.key} {x.shape}" for group in groups.values() for _, x in group)
        raise DataError(f"{request.name} has no array of images, (N, H, W, C) or (N, H, W), among: {shapes}.")
    unused = [
        x.key for split, name in named_splits(groups).items() if split not in tables for _, x in groups[name]
    ]
    if unused and request.splits != "" and not request.options.skip_bad_files:
        raise AmbiguityError(
            f"{request.name} has {', '.join(unused)}, but no images of that split. If they say which rows "
            "are in each split, apply them yourself with source.select.",
            ("To load all the rows", {"splits": ""}),
        )
    check_accounted_for("arrays", files, request)
    return ArrayFiles("arrays", with_split_columns(tables, request), request, train)


def _as_folder(files: list[Path], request: Request) -> Request:
    """Returns the request for a folder with only the .npy images that a pattern matched."""
    root = Path(os.path.commonpath(files))
    others = {*root.rglob("*")} - {*files}
    ignore = [escaped(file.relative_to(root).as_posix()) for file in sorted(others) if file.is_file()]
    return dataclasses.replace(request, name=str(root), path=root, ignore=ignore)


def _train_beside(images: Path, request: Request) -> Table | None:
    """Returns the train split beside a held-out .npy file, whose words are numbered as that one's are."""
    for file in train_beside(images)[:1]:
        with contextlib.suppress(DataError):
            labels = [("label", x) for each in _labels_beside(file, None) for x in arrays_in(each)]
            if labels and labels[0][1].dtype.kind in "SU" and request.label is None:
                return Arrays([*(("image", x) for x in arrays_in(file)), *labels], request)
    return None


def _arrays(file: Path, request: Request) -> list[ArrayFile]:
    """A .npy file cannot be skipped: the other columns' rows would be out of step."""
    try:
        return list(arrays_in(file))
    except DataError as error:
        if not (
            request.options.skip_bad_files and len(request.files((".npz",))) > 1 and file.suffix == ".npz"
        ):
            raise
        _log.warning("Left out %s", error)
        return []


def _column_for(key: str, request: Request) -> str:
    """One with a role keeps the name that it was given by."""
    return next((name for name in request.roles if _column(name) == _column(key)), _column(key))


def _column(key: str) -> str:
    """A key without its split."""
    name = plain("_".join(around_split(key)[::2])).removeprefix("set_") or "image"
    return "label" if name in _LABELS else "image" if name == "x" else name


def _labels_beside(images: Path, given: object) -> list[Path]:
    """Such as y_train.npy for x_train.npy, or pets_labels.npy for pets_images.npy."""
    own = plain(images.stem).split("_")

    def fits(file: Path) -> bool:
        words = plain(file.stem).split("_")
        if given is not None:
            return plain(str(given).removesuffix(".npy")) in (plain(file.stem), _column(file.stem))
        rest = [word for word in words if word not in _LABELS]
        is_of_its_split = around_split(file.stem)[1] == around_split(images.stem)[1]
        return len(rest) < len(words) and set(rest) <= set(own) and len(own) <= len(words) and is_of_its_split

    return [file for file in sorted(images.parent.glob("*.npy")) if file != images and fits(file)]


class Arrays(Table):
    """Arrays with a row for each example. A column may lie in several files, end to end."""

    def __init__(self, arrays: list[tuple[str, ArrayFile]], request: Request) -> None:
        self.sources = list(dict.fromkeys(array.file for _, array in arrays))
        self.columns = dict[str, list[ArrayFile]]()
        for column, array in arrays:
            self.columns.setdefault(column, []).append(array)
        fitting = [name for name in self.image_columns() if not columns.find(name, request.roles)]
        self.image = columns.image_column(fitting, request.image, self.sources[0]) if fitting else ""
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
        held = dict.fromkeys(names, np.empty(0))
        for part in self.columns[self.image]:
            start = 0
            while start < part.shape[0]:
                for name in names:
                    while not len(held[name]):
                        held[name] = next(streams[name])
                size = min([part.shape[0] - start, *map(len, held.values())])
                rows, held = {k: v[:size] for k, v in held.items()}, {k: v[size:] for k, v in held.items()}
                place = functools.partial(_place, part, start)
                files = {
                    name: [PhotoFile(place(row), x.nbytes, data=x) for row, x in enumerate(rows[name])]
                    for name in names
                    if name in images
                }
                yield Batch(
                    size, {name: nested(rows[name]) for name in names if name not in images}, place, files
                )
                start += size


def _place(array: ArrayFile, start: int, row: int) -> str:
    return f"{array.file}, {array.key}[{start + row}]"


class ArrayFiles(Tables):
    """Images that fill one .npy file are read where they lie."""

    def open(self, split: str, request: Request) -> Source:
        if isinstance(table := self.tables[split], Arrays) and not (
            request.roles or request.options.store_size
        ):
            images, *more = table.columns[table.image]
            if images.can_be_mapped and not more:
                source = self._mapped(table)
                check_finite(source.columns["image"].array)  # type: ignore[attr-defined]
                return source
        return super().open(split, request)

    def _mapped(self, table: Arrays) -> ArraySource:
        fields, file = self.fields(table), table.columns[table.image][0]
        checked_layout((images := file.mapped()).field, file.file)
        faults, parts, start = dict[int, str](), [], 0
        for batch in table.batches([table.image], with_files=False):
            rows, own = fields.read(batch)
            faults |= {start + row: f"{batch.place(row)}: {fault}" for row, fault in own.items()}
            parts.append(rows)
            start += batch.size
        refuse_bad_files(self._request.options, len(images), faults, "rows")
        others = stacked_rows(parts)
        info = Info(
            self.name,
            {"image": images.field, **fields_of(others)},
            fields.labels.num_classes if fields.labels else None,
            fields.label_names,
            origin=str(file.file),
            skipped=faults,
            label_column=fields.label_column,
        )
        return ArraySource({"image": images, **others}, info, functools.partial(self._mapped, table))
