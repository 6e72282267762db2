"""A list as a table: which column names the photos, and its rows with their files."""

import collections
import dataclasses
import functools
import itertools
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from input_pipeline.base.errors import DataError
from input_pipeline.datasets import folder_tree as tree
from input_pipeline.datasets.folder_layout import split_folders
from input_pipeline.datasets.lists.cells import LINES_LOOKED_AT, Line, read_sheet
from input_pipeline.datasets.lists.finding import Finder, Found, has_image_suffix
from input_pipeline.datasets.photo_files import PhotoFile
from input_pipeline.datasets.split_words import are_splits, named_splits, split_in
from input_pipeline.datasets.tables import choosing
from input_pipeline.datasets.tables.table import NO_SPLIT, SPLIT_COLUMNS, Row, Table, plain, stamp_of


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

    def whole(self) -> "Part":
        return Part(self, self.sheet.lines, split_in(self.file.stem))

    def splits(self) -> dict[str, "Part"]:
        """Its rows by their split, if a column or their photos' folders give that."""
        for column in (name for name in self.sheet.columns if plain(name) in SPLIT_COLUMNS):
            names = [self.cell(line, column).lower() or NO_SPLIT for line in self.sheet.lines]
            if are_splits({*names} - {NO_SPLIT}):
                return self._parted(names, column)
        children = tree.subfolders(self.file.parent)
        if split_in(self.file.stem) or not (len(children) == 1 or any(map(split_in, children))):
            return {}
        if len(folders := split_folders(self.file.parent)) < 2:
            return {}
        starts = {f"{folder}{os.sep}": split for split, folder in folders.items()}

        def split_of(file: Found) -> str:
            if not isinstance(file, str):
                return "train" if "train" in folders else min(folders)  # where it is reported
            return next((split for start, split in starts.items() if file.startswith(start)), NO_SPLIT)

        names = list(map(split_of, self.whole().files))
        return {} if NO_SPLIT in names and "train" not in names else self._parted(names, None)

    def _parted(self, names: Sequence[str], column: str | None) -> dict[str, "Part"]:
        groups = collections.defaultdict(list)
        for name, line in zip(names, self.sheet.lines, strict=True):
            groups[name].append(line)
        return {k: Part(self, groups[name], split_in(k), column) for k, name in named_splits(groups).items()}


@dataclasses.dataclass
class Part:
    """Some rows of a list."""

    of: PhotoList
    lines: Sequence[Line]
    split: str | None
    split_column: str | None = None

    @functools.cached_property
    def files(self) -> list[Found]:
        return self.of.finder.find_all((self.of.cell(line, self.of.image) for line in self.lines), self.split)

    def row(self, line: Line, found: Found, image: str | None) -> Row:
        """`image` is the column to put its file in, if any."""
        own = self.of
        cells = zip(own.sheet.columns, itertools.chain(line.cells, itertools.repeat(None)), strict=False)
        values: dict[str, Any] = {
            k: tree.composed(v) if isinstance(v, str) else v
            for k, v in cells
            if k not in (own.image, self.split_column)
        }
        place, cell = f"{own.file}, line {line.number}", own.cell(line, own.image)
        if not isinstance(found, str):
            missing = f"there is no file {cell!r}" if cell else f"it has no {own.image!r}"
            return Row(
                place, values, line.fault or (f"it could mean {' or '.join(found)}" if found else missing)
            )
        if image is not None:
            values[image] = PhotoFile.at(found)._replace(place=f"{place} ({cell})")
        return Row(place, values, line.fault)


class Listed(Table):
    names_files = True

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts, self.files = parts, [part.of.file for part in parts]
        self.image, self.is_text = parts[0].of.image, parts[0].of.sheet.is_text

    def photos(self) -> Iterator[Found]:
        return itertools.chain.from_iterable(part.files for part in self._parts)

    def stamp(self) -> str:
        return stamp_of(map(str, itertools.chain(self.files, self.photos())))

    def rows(self, *, only: Collection[str] | None = None, without: Collection[str] = ()) -> Iterator[Row]:
        image = None if self.image in without else self.image
        for part in self._parts:
            yield from map(part.row, part.lines, part.files, itertools.repeat(image))

    def rows_with_files(self, columns: Sequence[str]) -> Iterator[Row]:
        """Their paths are from the list's folder."""
        for part in self._parts:
            for line, found in zip(part.lines, part.files, strict=True):
                row, cells = part.row(line, found, self.image), {x: part.of.cell(line, x) for x in columns}
                files = {k: PhotoFile.at(_beside(part.of.file, cell)) for k, cell in cells.items() if cell}
                named = {k: file._replace(place=f"{row.place} ({cells[k]})") for k, file in files.items()}
                yield row._replace(values={**row.values, **named})

    def files_named_in(self, columns: Sequence[str]) -> list[str]:
        return [
            _beside(part.of.file, part.of.cell(line, choosing.named(name, part.of.sheet.columns, "role's")))
            for part in self._parts
            for name in columns
            for line in part.lines
        ]


def _beside(file: Path, cell: str) -> str:
    return str(file.parent / cell.strip().replace("\\", "/"))
