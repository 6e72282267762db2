"""A CSV, TSV, JSON Lines or text file that names photos, by its own path or by a pattern."""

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
from input_pipeline.formats.listing import LISTS, PARQUET, composed, files_under, has_image_suffix, is_photo
from input_pipeline.formats.split_names import (
    UNASSIGNED,
    among_siblings,
    files_by_split,
    named_splits,
    split_in,
    train_beside,
)
from input_pipeline.formats.tables import columns
from input_pipeline.formats.tables.columns import split_column
from input_pipeline.formats.tables.table import Missing, PathTable, arrow, plain
from input_pipeline.formats.tables.tables import Tables
from input_pipeline.formats.tables.text_tables import LINES_LOOKED_AT, read_sheet
from input_pipeline.schema import DataError

# Finds the file that a list's cell names: by its path, or by its name in a folder beside the list.


_DEPTH, _DEPTH_ABOVE = 4, 2  # of the folders that are searched below the list, and below its parent
_CELLS_LOOKED_AT = 200
_ABSOLUTE = re.compile(r"([A-Za-z]:)?/")
_OF_IMAGES = re.compile(r"image|img|photo|jpe?g")
_OF_OTHERS = re.compile(r"mask|thumb|annotation|label|segment")


def _folded(path: str) -> str:
    return composed(path).casefold()


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if has_image_suffix(name) else name


def _key(name: str) -> str:
    """A spreadsheet drops an id's leading zeros."""
    return stem.lstrip("0") if (stem := _stem(_folded(name))).isdecimal() else stem


def _files_in(folder: str) -> frozenset[str]:
    try:
        with os.scandir(folder) as entries:
            return frozenset(entry.name for entry in entries if not entry.is_dir())
    except (OSError, ValueError):
        return frozenset()


class Finder:
    """Finds the files of one list. `photos` are those that it may name, where the caller has listed them."""

    def __init__(self, file: Path, photos: Sequence[str] | None = None) -> None:
        self._file, self._folder, self._photos = file, str(file.parent), photos
        self._names_in = functools.cache(_files_in)

    def _at(self, base: str, cell: str) -> str | None:
        path = os.path.normpath(os.path.join(base, cell))  # noqa: PTH118
        folder, _, name = path.rpartition(os.sep)
        return path if name in self._names_in(folder or os.sep) else None

    @functools.cached_property
    def _by_key(self) -> dict[tuple[str, str], list[str]]:
        """The images below the list, or below its parent if there are none. It is made only if needed."""
        index = collections.defaultdict(list)
        for path in self._images_in(self._file.parent, _DEPTH) or self._images_in(
            self._file.parent.parent, _DEPTH_ABOVE
        ):
            *_, parent, name = path.rsplit(os.sep, 2)
            index["", _key(name)].append(path)
            index[_folded(parent), _key(name)].append(path)
        return index

    def _images_in(self, folder: Path, depth: int) -> list[str]:
        if self._photos is not None:
            return [path for path in self._photos if path.startswith(f"{folder}{os.sep}")]
        return [x for x in files_under(folder, depth, is_search=True) if has_image_suffix(x) or is_photo(x)]

    def _base_of(self, cells: Sequence[str]) -> tuple[str, str] | None:
        """Returns the folder that the cells are paths from, and what to cut from another machine's.

        One answer holds for the whole list, so that a missing photo is never replaced by a namesake.
        """
        sample = cells[:: 1 + len(cells) // _CELLS_LOOKED_AT]
        if any(self._at(self._folder, cell) for cell in sample):
            return self._folder, ""
        if any(self._at(parent := str(self._file.parent.parent), cell) for cell in sample if "/" in cell):
            return parent, ""
        starts = collections.Counter(
            cell[: slash.end()]
            for cell in filter(_ABSOLUTE.match, sample)
            for slash in re.finditer("/", cell)
            if self._at(self._folder, cell[slash.end() :])
        )
        return (self._folder, max(starts, key=lambda start: (starts[start], -len(start)))) if starts else None

    def _by_name(self, cell: str) -> dict[str, list[str]]:
        """Returns the files that a cell could mean, by the folder that it would be relative to."""
        if not cell:
            return {}
        tail, _, name = _folded(os.path.normpath(f"/{cell}")).rpartition(os.sep)
        found = collections.defaultdict(list)
        for path in self._by_key.get((tail.rpartition(os.sep)[2], _key(name)), ()):
            parent, _, own = path.rpartition(os.sep)
            if _folded(parent).endswith(tail) and (_folded(own) == name or not has_image_suffix(name)):
                found[parent.rsplit(os.sep, tail.count(os.sep))[0]].append(path)
        return {base: _closest(paths, cell) for base, paths in found.items()}

    def finds_any(self, cells: Sequence[str]) -> bool:
        cells = list(map(_cleaned, cells))
        return bool(self._base_of(cells) or any(map(self._by_name, cells)))

    def find_all(self, cells: Sequence[str], split: str | None, column: str) -> list[str | Missing]:
        """Returns each cell's file. Where several folders have a name, that of the `split` is meant."""
        cells = list(map(_cleaned, cells))
        if found := self._base_of(cells):
            base, start = found
            direct = (self._at(base, cell.removeprefix(start)) if cell else None for cell in cells)
            files = [[x] if x else self._by_name(c).get(base, []) for x, c in zip(direct, cells, strict=True)]
        else:
            files = self._in_best_folders(list(map(self._by_name, cells)), split)
        return [
            own[0] if len(own) == 1 else _missing(own, cell, column)
            for own, cell in zip(files, cells, strict=True)
        ]

    def _in_best_folders(self, places: list[dict[str, list[str]]], split: str | None) -> list[list[str]]:
        ranks = {base: self._rank(base, split) for base in {base for each in places for base in each}}
        # A photo that one folder lacks must not be taken from another split's, or from a folder of masks.
        best = max(ranks.values(), default=())
        shadowed = {
            base for base, rank in ranks.items() if rank[0] < min(best[0], 0) or rank[-1] < min(best[-1], 0)
        }
        for each in (each for each in places if len(each) > 1):
            first, *others = sorted(each, key=lambda base: (ranks[base], base), reverse=True)
            if ranks[first] == ranks[others[0]]:
                raise DataError(
                    f"A row of {self._file} could mean {each[first][0]} or {each[others[0]][0]}. "
                    "Put the folder in its paths, or move the list into the folder that it means."
                )
            shadowed.update(others)
        return [next((paths for base, paths in each.items() if base not in shadowed), []) for each in places]

    def _rank(self, base: str, wanted: str | None) -> tuple[int, ...]:
        """Returns how well a folder suits the list: by its split, and then by its name."""
        name = os.path.relpath(base, self._folder).strip(f".{os.sep}")
        split = next(filter(None, map(split_in, reversed(Path(name).parts))), None)
        fits = 0 if split is None else 1 if split == (wanted or "train") else -1 if wanted else 0
        kind = bool(_OF_IMAGES.search(name.lower())) - 2 * bool(_OF_OTHERS.search(name.lower()))
        return fits, not name, plain(name) == plain(self._file.stem), kind

    def beside(self, cells: Sequence[str], column: str) -> list[str | Missing]:
        """Returns the files of a column of masks or paired images, whose cells must be paths."""
        cells = list(map(_cleaned, cells))
        base, start = self._base_of(cells) or (self._folder, "")
        return [
            (cell and self._at(base, cell.removeprefix(start))) or _missing([], cell, column)
            for cell in cells
        ]


def _cleaned(cell: str) -> str:
    return cell.strip().replace("\\", "/")


def _missing(files: Sequence[str], cell: str, column: str) -> Missing:
    if files:
        return Missing(f"it could mean {' or '.join(files)}")
    return Missing(f"there is no file {cell!r}" if cell else f"it has no {column!r}")


def _closest(paths: list[str], cell: str) -> list[str]:
    """Of 7.jpg and 007.jpg, returns the one that is written as the cell is."""
    name = _stem(cell.rpartition("/")[2])
    return sorted([path for path in paths if _stem(path.rpartition(os.sep)[2]) == name] or paths)


# Makes a table for each split from lists that name photos.


_ROBOFLOW = "_classes.csv"  # Each of its columns is a class.


class NoPhotosError(DataError):
    """The list is of something else."""


class Part(NamedTuple):
    """Some rows of a list, with their photos."""

    of: "PhotoList"
    rows: np.ndarray
    files: Sequence[str | Missing]


class PhotoList:
    """A list that has been read. `photos` are the paths that it may name, where they are known.

    Raises:
        NoPhotosError: If none of its columns names a photo.
    """

    def __init__(self, file: Path, request: Request, photos: Sequence[str] | None = None) -> None:
        self.file, self.finder = file, Finder(file, photos)
        self.sheet = read_sheet(file, request.encoding, self._first_row)
        self.image = self._image_column(request)
        values = self.sheet.values
        others = {name: values[name].combine_chunks() for name in values.column_names if name != self.image}
        self._splits = split_column(others, lambda name: [others[name]], request, file)
        self.columns = [name for name in others if not (self._splits and name == self._splits.name)]

    def cells(self, column: str, rows: np.ndarray) -> list[str]:
        return ["" if x is None else str(x) for x in self.sheet.values[column].take(rows).to_pylist()]

    def _first_row(self, lines: Sequence[Sequence[str]]) -> int:
        """Returns the first line that names a photo. A header may seem to, as with a class called 0."""
        rows = [(place, list(filter(None, cells))) for place, cells in enumerate(lines)]
        by_path = (place for place, cells in rows if any(map(has_image_suffix, cells)))
        others = ((place, cells) for place, cells in rows if not any(map(columns.is_named_image, cells)))
        by_id = (place for place, cells in others if self.finder.finds_any(cells))
        return next(itertools.chain(by_path, by_id), min(1, len(lines)))

    def _image_column(self, request: Request) -> str:
        sheet = self.sheet
        top = list(
            itertools.islice((x for x in range(len(sheet.lines)) if x not in sheet.faults), LINES_LOOKED_AT)
        )
        if not top:
            faults = "".join(f"\n  line {sheet.lines[x]}: {why}" for x, why in list(sheet.faults.items())[:3])
            raise NoPhotosError(f"{self.file} has no rows. A list needs one for each photo.{faults}")
        if request.image:
            return columns.named(request.image, sheet.values.column_names, "image")
        names = [name for name in sheet.values.column_names if not columns.find(name, request.roles)]
        cells = {name: list(filter(None, self.cells(name, np.array(top)))) for name in names}
        paths = [name for name, own in cells.items() if 2 * sum(map(has_image_suffix, own)) > len(own)]
        ids = [k for k, v in cells.items() if columns.is_named_image(k) or 2 * len(set(v)) > len(top)]
        for names in (paths, [name for name in ids if not columns.is_named_label(name)]):
            if fitting := [name for name in names if self.finder.finds_any(cells[name])]:
                return columns.image_column(fitting, None, self.file)
        first = ", ".join(f"{name}={own[0]!r:.60}" for name, own in list(cells.items())[:8] if own)
        raise NoPhotosError(
            f"No column of {self.file} names a photo that is in {self.file.parent} or a folder there. Its "
            f"first row has {first}. Move the list beside the photos, fix its paths, or separate its columns "
            "with a comma, a semicolon, a tab or a bar as the delimiter."
        )

    def _part(self, rows: np.ndarray, split: str | None) -> Part:
        return Part(self, rows, self.finder.find_all(self.cells(self.image, rows), split, self.image))

    def parts(self, split: str | None) -> dict[str | None, Part]:
        """Returns its rows by their split: from a column, or else `split`, or else their photos' folders."""
        if self._splits:
            names = self._splits.of_rows(self.sheet.values[self._splits.name].combine_chunks())
            return {x: self._part(np.flatnonzero(names == x), split_in(x)) for x in self._splits.splits}
        whole = self._part(np.arange(len(self.sheet.lines)), split and split_in(split))
        return {split: whole} if split else _by_folder(whole)


def _by_folder(whole: Part) -> dict[str | None, Part]:
    """Divides rows by the split folders that their photos lie in, if they lie in several."""
    folders = {os.path.dirname(file) for file in whole.files if isinstance(file, str)}  # noqa: PTH120
    start = len(Path(os.path.commonpath(folders)).parts) if folders else 0
    below = {folder: Path(folder).parts[start:] for folder in folders}
    for depth in range(max(map(len, below.values()), default=0)):
        names = {folder: parts[depth] for folder, parts in below.items() if depth < len(parts)}
        splits = {
            name: split for split, name in named_splits(among_siblings(sorted({*names.values()}))).items()
        }
        if len(splits) > 1:
            rows = collections.defaultdict(list)
            for row, file in enumerate(whole.files):
                if isinstance(file, str):
                    rows[splits.get(names.get(os.path.dirname(file), ""), UNASSIGNED)].append(row)  # noqa: PTH120
                else:  # It is reported there.
                    rows["train" if "train" in splits.values() else min(splits.values())].append(row)
            return {
                k: Part(whole.of, whole.rows[v], [whole.files[row] for row in v]) for k, v in rows.items()
            }
    return {None: whole}


def _table_of(parts: Sequence[Part]) -> PathTable:
    """Returns the rows of some lists, end to end."""
    pa, first = arrow(), parts[0].of
    try:
        own = [
            part.of.sheet.values.select(part.of.columns).take(part.rows) for part in parts if part.of.columns
        ]
        values = pa.concat_tables(own, promote_options="permissive") if own else pa.table({})
    except pa.ArrowException as error:
        raise DataError(
            f"The lists beside {first.file} have different columns ({error}). Load one."
        ) from None
    size = sum(len(part.rows) for part in parts)
    if own and len(values) != size:
        raise DataError(f"Some of the lists beside {first.file} have only the photos' column. Load one.")
    starts = np.cumsum([0, *(len(part.rows) for part in parts)])

    def place(row: int) -> str:
        part = parts[number := int(starts.searchsorted(row, "right")) - 1]
        return f"{part.of.file}, {part.of.sheet.unit} {part.of.sheet.lines[part.rows[row - starts[number]]]}"

    def find(column: str) -> list[str | Missing]:
        return [x for part in parts for x in part.of.finder.beside(part.of.cells(column, part.rows), column)]

    faults = {
        int(start) + place: part.of.sheet.faults[row]
        for part, start in zip(parts, starts, strict=False)
        for place, row in enumerate(part.rows.tolist())
        if row in part.of.sheet.faults
    }
    files = [file for part in parts for file in part.files]
    faults = {row: file.reason for row, file in enumerate(files) if isinstance(file, Missing)} | faults
    table = PathTable(
        values, {first.image: files}, [part.of.file for part in parts], place, faults, find=find
    )
    table.is_text, table.keeps_types = first.sheet.is_text, first.sheet.unit == "row"
    table.label = first.columns if first.file.name == _ROBOFLOW else None
    return table


def tables_of(lists: Mapping[str | None, Sequence[PhotoList]]) -> dict[str, PathTable]:
    """Returns a table for each split. It takes the lists by the split in their names, or None for none."""
    parts = collections.defaultdict(list)
    for split, own in lists.items():
        for each in own:
            for name, part in each.parts(split).items():
                parts[name or "train"].append(part)
    return {split: _table_of(own) for split, own in parts.items()}


# A CSV, TSV, JSON Lines or text file that names photos, by its own path or by a pattern.


def recognise(request: Request) -> Dataset | None:
    if not (files := request.files((*LISTS, *PARQUET, ".txt"))):
        return None
    by_split = files_by_split(files, Path(os.path.commonpath([file.parent for file in files])))
    is_named = len(by_split) > 1 or split_in(files[0].stem)
    lists = {k if is_named else None: [PhotoList(x, request) for x in own] for k, own in by_split.items()}
    tables, train = tables_of(lists), None
    if len(tables) == 1 and (siblings := train_beside(files[0])):
        with contextlib.suppress(DataError, ValueError):  # It need not be a list of photos.
            train = tables_of({"train": [PhotoList(file, request) for file in siblings]}).get("train")
    return Tables("a list", tables, request, train)
