"""A list as a table: which column names the photos, and its rows with their files."""

import functools
import itertools
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from input_pipeline.base.errors import DataError
from input_pipeline.datasets.folder_tree import composed
from input_pipeline.datasets.lists.cells import LINES_LOOKED_AT, Line, read_sheet
from input_pipeline.datasets.lists.finding import Finder, has_image_suffix
from input_pipeline.datasets.photo_files import PhotoFile
from input_pipeline.datasets.split_words import named_splits, split_in
from input_pipeline.datasets.tables import choosing
from input_pipeline.datasets.tables.table import FOLDER, Row, Table, plain, stamp_of

_SPLIT_COLUMNS = ("split", "set", "subset", "data_set", "dataset", "partition")


class NoPhotosError(DataError):
    """The list is of something else."""


class PhotoList:
    def __init__(self, file: Path, image: str | None) -> None:
        self.file, self.finder = file, Finder(file)
        self.sheet = read_sheet(file, self._first_row)
        self.image = self._image_column(image)

    def cell(self, line: Line, column: str) -> str:
        place = self.sheet.columns.index(column)
        return "" if place >= len(line.cells) or line.cells[place] is None else str(line.cells[place])

    def _first_row(self, lines: list[Line]) -> int:
        """The first that names a photo. A header may seem to, as with a class called 0."""
        rows = [(place, list(filter(None, line.cells))) for place, line in enumerate(lines)]
        by_path = (place for place, cells in rows if any(map(has_image_suffix, cells)))
        others = ((place, cells) for place, cells in rows if not any(map(choosing.is_named_image, cells)))
        by_id = (place for place, cells in others if any(map(self.finder.places, cells)))
        return next(itertools.chain(by_path, by_id), min(1, len(lines)))

    def _image_column(self, given: str | None) -> str:
        if not (top := [line for line in self.sheet.lines if line.cells][:LINES_LOOKED_AT]):
            faults = "".join(f"\n  line {line.number}: {line.fault}" for line in self.sheet.lines[:3])
            raise NoPhotosError(f"{self.file} has no rows. A list needs one for each photo.{faults}")
        if given:
            return choosing.named(given, self.sheet.columns, "image")
        columns = {name: [x for line in top if (x := self.cell(line, name))] for name in self.sheet.columns}
        paths = [
            name for name, cells in columns.items() if 2 * sum(map(has_image_suffix, cells)) > len(cells)
        ]
        ids = [k for k, v in columns.items() if choosing.is_named_image(k) or 2 * len(set(v)) > len(top)]
        for names in (paths, [name for name in ids if not choosing.is_named_label(name)]):
            if fitting := [name for name in names if any(map(self.finder.places, columns[name]))]:
                return choosing.one_image_column(fitting, self.file)
        cells = ", ".join(f"{name}={cells[0]!r:.60}" for name, cells in list(columns.items())[:8] if cells)
        raise NoPhotosError(
            f"No column of {self.file} names a photo that is in {self.file.parent} or a folder there. Its "
            f"first row has {cells}. Move the list beside the photos, or mend its paths."
        )

    def splits(self) -> dict[str, list[Line]]:
        """Its rows by their split, if a column gives that."""
        for column in (name for name in self.sheet.columns if plain(name) in _SPLIT_COLUMNS):
            groups: dict[str, list[Line]] = {}
            for line in self.sheet.lines:
                groups.setdefault(self.cell(line, column).lower() or "unassigned", []).append(line)
            if any(map(split_in, groups)):
                return {split: groups[name] for split, name in named_splits(groups).items()}
        return {}


class Listed(Table):
    """Some rows of one or more lists. With `by_folder`, photos in class folders keep those as labels."""

    names_files = True

    def __init__(self, parts: Sequence[tuple[PhotoList, Sequence[Line]]], *, by_folder: bool = False) -> None:
        self._parts, self._by_folder, self.files = parts, by_folder, [each.file for each, _ in parts]
        self.image, self.is_text = parts[0][0].image, parts[0][0].sheet.is_text

    @functools.cached_property
    def _found(self) -> list[list[str | list[str]]]:
        return [own.finder.find_all(own.cell(x, own.image) for x in lines) for own, lines in self._parts]

    def stamp(self) -> str:
        return stamp_of(map(str, itertools.chain(self.files, *self._found)))

    def rows(self, *, only: Collection[str] | None = None, without: Collection[str] = ()) -> Iterator[Row]:
        for (own, lines), files in zip(self._parts, self._found, strict=True):
            yield from map(functools.partial(self._row, own, self.image not in without), lines, files)

    def _row(self, own: PhotoList, with_image: bool, line: Line, found: str | list[str]) -> Row:
        cells = zip(own.sheet.columns, itertools.chain(line.cells, itertools.repeat(None)), strict=False)
        values: dict[str, Any] = {
            k: composed(v) if isinstance(v, str) else v for k, v in cells if k != own.image
        }
        place, cell = f"{own.file}, line {line.number}", own.cell(line, own.image)
        if not isinstance(found, str):
            missing = f"there is no file {cell!r}" if cell else f"it has no {own.image!r}"
            return Row(
                place, values, line.fault or (f"it could mean {' or '.join(found)}" if found else missing)
            )
        if with_image:
            values[str(self.image)] = PhotoFile.at(found)._replace(place=f"{place} ({cell})")
        if self._by_folder:
            folder, is_within, _ = os.path.relpath(found, own.file.parent).partition(os.sep)
            values[FOLDER] = folder if is_within else None
        return Row(place, values, line.fault)
