"""Rows with named values, as a format reads them."""

import abc
import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from input_pipeline.datasets.photo_files import PhotoFile
from input_pipeline.photos.causes import IS_LFS_POINTER, LFS_POINTER

SPLIT_COLUMNS = ("split", "set", "subset", "data_set", "dataset", "partition")
NO_SPLIT = "unassigned"  # that of a row whose cell there is empty


class Row(NamedTuple):
    """A value is a number, a text, a list, an array, a `PhotoFile`, or None where there is none."""

    place: str  # its file and row, for messages
    values: Mapping[str, Any]
    fault: str = ""


class Table(abc.ABC):
    """One split. It is read more than once, and never held whole."""

    files: Sequence[Path]
    class_names: Mapping[str, Sequence[str]] = {}  # of the columns that declare them
    image: str | None = None  # its column, where the format knows that
    is_text = False  # whether numbers come as text
    names_files = False  # whether its images are files of their own

    @abc.abstractmethod
    def rows(self, *, only: Collection[str] | None = None, without: Collection[str] = ()) -> Iterator[Row]:
        """A file that cannot be read gives one row with a fault. Other columns may come too."""

    def rows_with_files(self, columns: Sequence[str]) -> Iterator[Row]:
        """Where those columns name files, it has the files."""
        return self.rows()

    def files_named_in(self, columns: Sequence[str]) -> list[str]:
        return []

    def stamp(self) -> str:
        return stamp_of(map(str, self.files))


def stamp_of(paths: Iterable[str]) -> str:
    hasher = hashlib.sha256()
    for file in map(PhotoFile.at, paths):
        hasher.update(ascii(file[:3]).encode())
    return hasher.hexdigest()


def unreadable(file: Path, kind: str, error: Exception) -> Row:
    """What stands for a file, or for the rest of one."""
    try:
        with file.open("rb") as opened:
            is_pointer = opened.read(len(LFS_POINTER)) == LFS_POINTER
    except OSError as cause:
        return Row(str(file), {}, str(cause.strerror))
    return Row(str(file), {}, IS_LFS_POINTER if is_pointer else f"it is not a whole {kind} file ({error})")


def plain(name: str) -> str:
    """A column's name, without what varies in how people write it."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).casefold()).strip("_")
