"""Makes a table for each split from lists that name photos."""

import collections
import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from input_pipeline.base.errors import DataError
from input_pipeline.datasets.dataset import Request
from input_pipeline.datasets.listing import has_image_suffix
from input_pipeline.datasets.lists.finding import Finder
from input_pipeline.datasets.lists.sheets import LINES_LOOKED_AT, read_sheet
from input_pipeline.datasets.split_words import UNASSIGNED, among_siblings, named_splits, split_in
from input_pipeline.datasets.tables import columns
from input_pipeline.datasets.tables.split_column import split_column
from input_pipeline.datasets.tables.table import Missing, PathTable, arrow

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
