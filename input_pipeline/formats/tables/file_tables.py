"""A CSV, JSON Lines or Parquet table can name an image file in each row. Load the table, or its folder.

**Finding the files.** A cell of the image column can be:

- A path that is absolute, or relative to the table's folder or to the parent of that folder. Either kind of
  slash works. Absolute paths from another machine work if removing the same prefix from all of them makes
  them relative to the table.
- A name or path, in any letter case, inside a folder up to four levels below the table. If there are no
  images there, two levels below the parent folder are searched instead.
- An id without an extension, with or without its leading zeros.

If two folders have a file of the same name, `train.csv` prefers the folder that is named for `train`, and a
folder of images is preferred to one of masks. If that does not decide it, `load` raises a `DataError`.

If one table names images in several split folders, each row belongs to the split of its image. An image that
several rows name is stored only once in the cache, but `save` and `prepare --out` store it in every row.

**Loading a folder.** `load` looks for tables anywhere in the folder. If there is a Hugging Face
`metadata.csv`, `metadata.jsonl` or `metadata.parquet`, other tables are not considered. Every image must be
named by a table, except in a split folder that no table refers to, which becomes a split without labels.

**A table beside class folders.** The labels could come from either, so the table's columns decide:

- If a column is named like a label and disagrees with the folders, the table gives the labels.
- If a column agrees with the folders, if no column could be the label, or if the table is a `metadata` file,
  the folders give the labels and the order. The table adds its other columns, and can give the splits.
- If any other column could be the label, `load` raises a `DataError` until you pass `label=` or `ignore=`.
"""

# `TableFile` reads one such file and finds its column of images. `FileFinder` resolves that column's cells to
# files on disk, and `tables_by_split` combines the rows into a table for each split.

import collections
import contextlib
import functools
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from input_pipeline.formats.dataset import Dataset, Request
from input_pipeline.formats.listing import (
    PARQUET,
    TEXT_TABLES,
    composed,
    files_under,
    has_image_suffix,
    is_photo,
)
from input_pipeline.formats.split_names import (
    UNASSIGNED,
    files_by_split,
    named_splits,
    split_in,
    split_names_among,
    train_beside,
)
from input_pipeline.formats.tables import columns
from input_pipeline.formats.tables.table import Missing, PathTable, arrow, plain
from input_pipeline.formats.tables.tables import Tables
from input_pipeline.formats.tables.text_tables import LINES_SAMPLED, read_table
from input_pipeline.schema import DataError

TABLE_FORM = "a list"  # This name of the format is part of a store's stamp, so it must not change.

_ROBOFLOW_FILE = "_classes.csv"  # Each of its columns is a class.
_SEARCH_DEPTH = 4  # How many levels of folders are searched below a table's own folder.
_PARENT_SEARCH_DEPTH = 2  # The same, below the parent of that folder.
_CELLS_SAMPLED = 200
_ABSOLUTE_PATH = re.compile(r"([A-Za-z]:)?/")
_IMAGE_FOLDER = re.compile(r"image|img|photo|jpe?g")
_NON_IMAGE_FOLDER = re.compile(r"mask|thumb|annotation|label|segment")


def recognise(request: Request) -> Dataset | None:
    """Returns the data set if the request's path or pattern names table files, and otherwise None."""
    if not (files := request.files((*TEXT_TABLES, *PARQUET, ".txt"))):
        return None
    by_split = files_by_split(files, Path(os.path.commonpath([file.parent for file in files])))
    names_give_splits = len(by_split) > 1 or split_in(files[0].stem)
    table_files = {
        split if names_give_splits else None: [TableFile(path, request) for path in paths]
        for split, paths in by_split.items()
    }
    tables = tables_by_split(table_files)
    train = None
    if len(tables) == 1 and (siblings := train_beside(files[0])):
        with contextlib.suppress(DataError, ValueError):  # Those files need not name images.
            train = tables_by_split({"train": [TableFile(file, request) for file in siblings]}).get("train")
    return Tables(TABLE_FORM, tables, request, train)


class NoImagesError(DataError):
    """A table file names no images, so it describes something else."""


class _Part(NamedTuple):
    """Some rows of a table file, and each row's image."""

    table: "TableFile"
    rows: np.ndarray
    files: Sequence[str | Missing]


class TableFile:
    """A table file whose rows name images.

    Args:
        file: The file, which is read at once.
        request: `load`'s arguments.
        images: The paths that it may name, if the caller has already listed them.

    Attributes:
        parsed: Its rows.
        image: The column that names the images.
        columns: Its other columns, apart from any that gives the splits.

    Raises:
        NoImagesError: If none of its columns names an image.
    """

    def __init__(self, file: Path, request: Request, images: Sequence[str] | None = None) -> None:
        self.file = file
        self.finder = FileFinder(file, images)
        self.parsed = read_table(file, request.encoding, self._first_data_line)
        self.image = self._image_column(request)
        values = self.parsed.values
        others = {name: values[name].combine_chunks() for name in values.column_names if name != self.image}
        self._splits = columns.split_column(others, lambda name: [others[name]], request, file)
        self.columns = [name for name in others if not (self._splits and name == self._splits.name)]

    def cells(self, column: str, rows: np.ndarray) -> list[str]:
        """Returns some rows of a column as strings."""
        return [
            "" if cell is None else str(cell) for cell in self.parsed.values[column].take(rows).to_pylist()
        ]

    def parts(self, split: str | None) -> dict[str | None, _Part]:
        """Returns its rows by split, as a column gives it, or else `split`, or else the images' folders."""
        if self._splits:
            row_splits = self._splits.row_splits(self.parsed.values[self._splits.name].combine_chunks())
            return {
                name: self._part(np.flatnonzero(row_splits == name), name) for name in self._splits.splits
            }
        whole = self._part(np.arange(len(self.parsed.line_numbers)), split)
        return {split: whole} if split else _divide_by_folder(whole)

    def _part(self, rows: np.ndarray, split: str | None) -> _Part:
        cells = self.cells(self.image, rows)
        return _Part(
            self, rows, self.finder.find_images(cells, split_in(split) if split else None, self.image)
        )

    def _first_data_line(self, lines: Sequence[Sequence[str]]) -> int:
        """Returns the index of the first line that names an image, by its path or else by its id."""
        filled = [list(filter(None, cells)) for cells in lines]
        for index, cells in enumerate(filled):
            if any(map(has_image_suffix, cells)):
                return index
        for index, cells in enumerate(filled):
            # A header may seem to hold an id, as it does if a class is called 0.
            if not any(map(columns.is_named_image, cells)) and self.finder.finds_any(cells):
                return index
        return min(1, len(lines))

    def _image_column(self, request: Request) -> str:
        """Returns the column that names the images. Columns of paths are tried before columns of ids."""
        values, line_numbers, faults = self.parsed.values, self.parsed.line_numbers, self.parsed.faults
        good_rows = (row for row in range(len(line_numbers)) if row not in faults)
        top = np.array(list(itertools.islice(good_rows, LINES_SAMPLED)))
        if not len(top):
            reasons = "".join(f"\n  line {line_numbers[row]}: {faults[row]}" for row in list(faults)[:3])
            raise NoImagesError(f"{self.file} has no rows. A table needs a row for each image.{reasons}")
        if request.image:
            return columns.find_or_raise(request.image, values.column_names, "image")
        names = [name for name in values.column_names if not columns.find(name, request.roles)]
        cells = {name: list(filter(None, self.cells(name, top))) for name in names}
        paths = [name for name in names if 2 * sum(map(has_image_suffix, cells[name])) > len(cells[name])]
        ids = [name for name in names if columns.is_named_image(name) or 2 * len(set(cells[name])) > len(top)]
        for group in (paths, [name for name in ids if not columns.is_named_label(name)]):
            if candidates := [name for name in group if self.finder.finds_any(cells[name])]:
                return columns.image_column(candidates, None, self.file)
        first = ", ".join(f"{name}={cells[name][0]!r:.60}" for name in names[:8] if cells[name])
        raise NoImagesError(
            f"No column of {self.file} names an image that is in {self.file.parent} or a folder there. Its "
            f"first row has {first}. Move the table beside the images, fix its paths, or separate its "
            "columns with a comma, a semicolon, a tab or a bar as the delimiter."
        )


def tables_by_split(table_files: Mapping[str | None, Sequence[TableFile]]) -> dict[str, PathTable]:
    """Returns a table for each split, given table files by the split in their names, or under None."""
    parts = collections.defaultdict(list)
    for split, files in table_files.items():
        for file in files:
            for name, part in file.parts(split).items():
                parts[name or "train"].append(part)
    return {split: _concatenate(group) for split, group in parts.items()}


def _divide_by_folder(whole: _Part) -> dict[str | None, _Part]:
    """Divides rows by the split folders that their images lie in, if they lie in several."""
    parts: dict[str | None, _Part] = {
        split: _Part(whole.table, whole.rows[chosen], [whole.files[row] for row in chosen])
        for split, chosen in rows_by_split_folder(whole.files).items()
    }
    return parts or {None: whole}


def rows_by_split_folder(files: Sequence[str | Missing]) -> dict[str, list[int]]:
    """Returns the indices of each split's files, or {} unless they lie in several split folders."""
    row_folders = [os.path.dirname(file) if isinstance(file, str) else None for file in files]  # noqa: PTH120
    folders = {folder for folder in row_folders if folder is not None}
    common = len(Path(os.path.commonpath(folders)).parts) if folders else 0
    below = {folder: Path(folder).parts[common:] for folder in folders}
    for depth in range(max(map(len, below.values()), default=0)):
        names = {folder: parts[depth] for folder, parts in below.items() if depth < len(parts)}
        splits = named_splits(split_names_among(sorted(set(names.values()))))
        split_by_name = {name: split for split, name in splits.items()}
        if len(split_by_name) > 1:
            # A row whose image is missing is reported when this split is loaded.
            fallback = "train" if "train" in split_by_name.values() else min(split_by_name.values())
            rows = collections.defaultdict(list)
            for row, folder in enumerate(row_folders):
                split = fallback if folder is None else split_by_name.get(names.get(folder, ""), UNASSIGNED)
                rows[split].append(row)
            return rows
    return {}


def _concatenate(parts: Sequence[_Part]) -> PathTable:
    """Returns the rows of some table files, end to end."""
    pa, first = arrow(), parts[0].table
    try:
        pieces = [
            table.parsed.values.select(table.columns).take(rows) for table, rows, _ in parts if table.columns
        ]
        values = pa.concat_tables(pieces, promote_options="permissive") if pieces else pa.table({})
    except pa.ArrowException as error:
        raise DataError(
            f"The tables beside {first.file} have different columns ({error}). Load one of them."
        ) from None
    starts = np.cumsum([0, *(len(part.rows) for part in parts)])
    if pieces and len(values) != starts[-1]:
        raise DataError(f"Some tables beside {first.file} have only a column of images. Load one of them.")

    def place(row: int) -> str:
        index = int(starts.searchsorted(row, "right")) - 1
        table, rows, _ = parts[index]
        unit = "row" if table.parsed.is_parquet else "line"
        return f"{table.file}, {unit} {table.parsed.line_numbers[rows[row - starts[index]]]}"

    def find_files(column: str) -> list[str | Missing]:
        found = (table.finder.find_paired(table.cells(column, rows), column) for table, rows, _ in parts)
        return list(itertools.chain.from_iterable(found))

    files = [file for part in parts for file in part.files]
    faults = {row: file.reason for row, file in enumerate(files) if isinstance(file, Missing)}
    for part, start in zip(parts, starts.tolist(), strict=False):
        bad_rows = part.table.parsed.faults
        faults |= {
            index: bad_rows[row] for index, row in enumerate(part.rows.tolist(), start) if row in bad_rows
        }
    sources = [part.table.file for part in parts]
    result = PathTable(values, {first.image: files}, sources, place, faults, find_files=find_files)
    result.is_text, result.keeps_types = first.parsed.is_text, first.parsed.is_parquet
    result.label = first.columns if first.file.name == _ROBOFLOW_FILE else None
    return result


class _FolderRank(NamedTuple):
    """Says how likely a folder is to hold a table's images. Earlier fields matter more.

    Attributes:
        split: 1 if it is named for the table's split, -1 if for another split, and otherwise 0.
        is_own_folder: Whether it is the table's own folder, or one above that.
        has_table_name: Whether it is named as the table's file is.
        content: Positive if its name suggests images, and negative if it suggests masks or thumbnails.
    """

    split: int
    is_own_folder: bool
    has_table_name: bool
    content: int


class FileFinder:
    """Finds the file that a table's cell names: by its path, or by its name in a folder near the table.

    A "base" is the folder that a cell's path is relative to.

    Args:
        file: The table's file.
        images: The paths that it may name, if the caller has already listed them.
    """

    def __init__(self, file: Path, images: Sequence[str] | None = None) -> None:
        self._file, self._images = file, images
        self._folder = str(file.parent)
        self._names_in = functools.cache(_file_names_in)

    def finds_any(self, cells: Sequence[str]) -> bool:
        """Returns whether any of the cells names a file."""
        cells = list(map(_as_posix, cells))
        return bool(self._find_base(cells) or any(map(self._search_by_name, cells)))

    def find_images(self, cells: Sequence[str], split: str | None, column: str) -> list[str | Missing]:
        """Returns each cell's file. If several folders have a name, the one for `split` is preferred."""
        cells = list(map(_as_posix, cells))
        if found := self._find_base(cells):
            base, prefix = found
            matches = []
            for cell in cells:
                path = self._existing(base, cell.removeprefix(prefix)) if cell else None
                matches.append([path] if path else self._search_by_name(cell).get(base, []))
        else:
            matches = self._choose_folders(list(map(self._search_by_name, cells)), split)
        return [
            paths[0] if len(paths) == 1 else _missing(paths, cell, column)
            for paths, cell in zip(matches, cells, strict=True)
        ]

    def find_paired(self, cells: Sequence[str], column: str) -> list[str | Missing]:
        """Returns the files of a column of masks or paired images, whose cells must be paths."""
        cells = list(map(_as_posix, cells))
        base, prefix = self._find_base(cells) or (self._folder, "")
        paths = (self._existing(base, cell.removeprefix(prefix)) if cell else None for cell in cells)
        return [path or _missing([], cell, column) for path, cell in zip(paths, cells, strict=True)]

    def _existing(self, base: str, cell: str) -> str | None:
        """Returns the cell's path below `base`, or None if there is no such file."""
        path = os.path.normpath(os.path.join(base, cell))  # noqa: PTH118
        folder, _, name = path.rpartition(os.sep)
        return path if name in self._names_in(folder or os.sep) else None

    def _find_base(self, cells: Sequence[str]) -> tuple[str, str] | None:
        """Returns the cells' base, and the prefix to remove from them if they are another machine's paths.

        One answer holds for the whole table, so that a missing image is never replaced by another file of the
        same name.
        """
        sample = cells[:: 1 + len(cells) // _CELLS_SAMPLED]
        if any(self._existing(self._folder, cell) for cell in sample):
            return self._folder, ""
        parent = str(self._file.parent.parent)
        if any(self._existing(parent, cell) for cell in sample if "/" in cell):
            return parent, ""
        prefixes = collections.Counter(
            cell[: slash.end()]
            for cell in filter(_ABSOLUTE_PATH.match, sample)
            for slash in re.finditer("/", cell)
            if self._existing(self._folder, cell[slash.end() :])
        )
        if not prefixes:
            return None
        return self._folder, max(prefixes, key=lambda prefix: (prefixes[prefix], -len(prefix)))

    @functools.cached_property
    def _index(self) -> dict[tuple[str, str], list[str]]:
        """The images below the table's folder, or else below its parent. It is built only if it is needed.

        Each image appears under (its folder's name, its `_name_key`), and under ("", its `_name_key`).
        """
        folder = self._file.parent
        paths = self._images_in(folder, _SEARCH_DEPTH) or self._images_in(folder.parent, _PARENT_SEARCH_DEPTH)
        index = collections.defaultdict(list)
        for path in paths:
            *_, parent, name = path.rsplit(os.sep, 2)
            index["", _name_key(name)].append(path)
            index[_casefolded(parent), _name_key(name)].append(path)
        return index

    def _images_in(self, folder: Path, depth: int) -> list[str]:
        if self._images is not None:
            return [path for path in self._images if path.startswith(f"{folder}{os.sep}")]
        paths = files_under(folder, depth, is_search=True)
        return [path for path in paths if has_image_suffix(path) or is_photo(path)]

    def _search_by_name(self, cell: str) -> dict[str, list[str]]:
        """Returns the files that a cell could mean, grouped by the base that each of them implies."""
        if not cell:
            return {}
        folders, _, name = _casefolded(os.path.normpath(f"/{cell}")).rpartition(os.sep)
        found = collections.defaultdict(list)
        for path in self._index.get((folders.rpartition(os.sep)[2], _name_key(name)), ()):
            parent, _, file_name = path.rpartition(os.sep)
            name_matches = _casefolded(file_name) == name or not has_image_suffix(name)
            if name_matches and _casefolded(parent).endswith(folders):
                found[parent.rsplit(os.sep, folders.count(os.sep))[0]].append(path)
        return {base: _prefer_exact(paths, cell) for base, paths in found.items()}

    def _choose_folders(self, matches: list[dict[str, list[str]]], split: str | None) -> list[list[str]]:
        """Returns each cell's files in the likeliest base, given `_search_by_name`'s result for each cell."""
        ranks = {base: self._rank(base, split) for base in set().union(*matches)}
        if not ranks:
            return [[] for _ in matches]
        # An image that one folder lacks must not be taken from another split's folder, or from the masks.
        best = max(ranks.values())
        excluded = {
            base
            for base, rank in ranks.items()
            if rank.split < min(best.split, 0) or rank.content < min(best.content, 0)
        }
        for by_base in matches:
            if len(by_base) > 1:
                first, *others = sorted(by_base, key=lambda base: (ranks[base], base), reverse=True)
                if ranks[first] == ranks[others[0]]:
                    raise DataError(
                        f"A row of {self._file} could mean {by_base[first][0]} or {by_base[others[0]][0]}. "
                        "Put the folder in its paths, or move the table into the folder that it means."
                    )
                excluded.update(others)
        return [next((by_base[base] for base in by_base if base not in excluded), []) for by_base in matches]

    def _rank(self, base: str, wanted_split: str | None) -> _FolderRank:
        name = os.path.relpath(base, self._folder).strip(f".{os.sep}")
        split = next(filter(None, map(split_in, reversed(Path(name).parts))), None)
        if split == (wanted_split or "train"):
            split_score = 1
        else:
            split_score = -1 if split is not None and wanted_split else 0
        content = 1 if _IMAGE_FOLDER.search(name.lower()) else 0
        if _NON_IMAGE_FOLDER.search(name.lower()):
            content -= 2
        return _FolderRank(split_score, not name, plain(name) == plain(self._file.stem), content)


def _file_names_in(folder: str) -> frozenset[str]:
    try:
        with os.scandir(folder) as entries:
            return frozenset(entry.name for entry in entries if not entry.is_dir())
    except (OSError, ValueError):
        return frozenset()


def _as_posix(cell: str) -> str:
    return cell.strip().replace("\\", "/")


def _casefolded(path: str) -> str:
    return composed(path).casefold()


def _image_stem(name: str) -> str:
    return name.rpartition(".")[0] if has_image_suffix(name) else name


def _name_key(name: str) -> str:
    """Returns a file's name without case or suffix, and without leading zeros, which spreadsheets drop."""
    stem = _image_stem(_casefolded(name))
    return stem.lstrip("0") if stem.isdecimal() else stem


def _prefer_exact(paths: list[str], cell: str) -> list[str]:
    """Returns the paths whose names are written as the cell is, if any. This tells 7.jpg from 007.jpg."""
    stem = _image_stem(cell.rpartition("/")[2])
    return sorted([path for path in paths if _image_stem(path.rpartition(os.sep)[2]) == stem] or paths)


def _missing(candidates: Sequence[str], cell: str, column: str) -> Missing:
    if candidates:
        return Missing(f"it could mean {' or '.join(candidates)}")
    return Missing(f"there is no file {cell!r}" if cell else f"it has no {column!r}")
