"""Finds the file that a list's cell names: by its path, or by its name in a folder beside the list."""

import collections
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from input_pipeline.base.errors import DataError
from input_pipeline.datasets.listing import composed, files_under, has_image_suffix, is_photo
from input_pipeline.datasets.split_words import split_in
from input_pipeline.datasets.tables.table import Missing, plain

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
