"""One array of a .npy, .npz or HDF5 file, read a few rows at a time. Nothing is unpickled."""

import contextlib
import math
import re
import tokenize
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.base.errors import DataError
from input_pipeline.base.packages import require
from input_pipeline.datasets.packed import DAMAGE
from input_pipeline.datasets.patterns import HDF5
from input_pipeline.datasets.photo_files import why_unreadable
from input_pipeline.photos.check import MOST_BYTES
from input_pipeline.photos.deep import npy_header
from input_pipeline.sources.fields import PIXEL_TYPES
from input_pipeline.stores.mapped_columns import MappedColumn
from input_pipeline.stores.mapping import mapped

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
