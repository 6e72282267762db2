"""The file that a list's cell names: by its path, or by its name in a folder beside the list."""

import collections
import functools
import os
import re
from collections.abc import Iterable
from pathlib import Path

from input_pipeline.base.errors import DataError
from input_pipeline.datasets import folder_tree as tree
from input_pipeline.datasets.split_words import split_in
from input_pipeline.datasets.tables.table import plain

Found = str | list[str]  # a cell's file, or the files that it could mean if those are not one

_DEPTH = 4  # of the folders below the list that are searched
_OF_IMAGES, _OF_OTHERS = (
    re.compile(r"image|img|photo|jpe?g"),
    re.compile(r"mask|thumb|annotation|label|segment"),
)


def has_image_suffix(name: str) -> bool:
    return tree.has_photo_suffix(name) or name.lower().endswith(".npy")


def _folded(path: str) -> str:
    return tree.composed(path).casefold()


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if has_image_suffix(name) else name


def _key(name: str) -> str:
    """A spreadsheet drops an id's leading zeros."""
    return stem.lstrip("0") if (stem := _stem(_folded(name))).isdecimal() else stem


class Finder:
    def __init__(self, file: Path) -> None:
        self._file, self._folder = file, str(file.parent)

    @functools.cached_property
    def _by_key(self) -> dict[str, list[str]]:
        """Made only if some cell is no path."""
        index = collections.defaultdict(list)
        for path in tree.glance(self._folder, _DEPTH):
            if has_image_suffix(path) or tree.is_photo(path):
                index[_key(path.rpartition(os.sep)[2])].append(path)
        return index

    def places(self, cell: str) -> dict[str, list[str]]:
        """The files that it could mean, by the folder that it would be relative to."""
        cell = cell.strip().replace("\\", "/")
        for base in (self._folder, str(self._file.parent.parent))[: 1 + ("/" in cell)]:
            if os.path.isfile(path := os.path.normpath(os.path.join(base, cell))):  # noqa: PTH113, PTH118
                return {"": [path]}
        parts = cell.split("/") if re.match(r"([A-Za-z]:)?/", cell) else []  # from another machine
        for start in range(1, len(parts)):
            if os.path.isfile(path := os.path.normpath(os.sep.join([self._folder, *parts[start:]]))):  # noqa: PTH113, PTH118
                return {"": [path]}
        tail, _, name = _folded(os.path.normpath(f"/{cell}")).rpartition(os.sep)
        found = collections.defaultdict(list)
        for path in self._by_key.get(_key(name), ()):
            parent, _, own = path.rpartition(os.sep)
            if _folded(parent).endswith(tail) and (_folded(own) == name or not has_image_suffix(name)):
                found[parent.rsplit(os.sep, tail.count(os.sep))[0]].append(path)
        return {base: _closest(paths, cell) for base, paths in found.items()}

    def find_all(self, cells: Iterable[str], split: str | None) -> list[Found]:
        places = [self.places(cell) if cell else {} for cell in cells]
        ranks = {base: self._rank(base, split) for base in {base for each in places for base in each}}
        # A photo that one folder lacks must not be taken from another split's, or from a folder of masks.
        shadowed = {base for base in ranks if ranks[base][0] < max(ranks.values())[0] and ranks[base][0] < 0}
        for each in (each for each in places if len(each) > 1):
            first, *others = sorted(each, key=lambda base: (ranks[base], base), reverse=True)
            if ranks[first] == ranks[others[0]]:
                raise DataError(
                    f"A row of {self._file} could mean {each[first][0]} or {each[others[0]][0]}. "
                    "Put the folder in its paths, or move the list into the folder that it means."
                )
            shadowed.update(others)
        files = (next((paths for base, paths in each.items() if base not in shadowed), []) for each in places)
        return [paths[0] if len(paths) == 1 else paths for paths in files]

    def _rank(self, base: str, wanted: str | None) -> tuple[int, ...]:
        """How well a folder suits the list: by its split, then by its name."""
        name = base[len(self._folder) :]
        split = next(filter(None, map(split_in, reversed(Path(name).parts))), None)
        fits = 0 if split is None else 1 if split == (wanted or "train") else -1 if wanted else 0
        kind = bool(_OF_IMAGES.search(name.lower())) - 2 * bool(_OF_OTHERS.search(name.lower()))
        return fits, not name, plain(name) == plain(self._file.stem), kind


def _closest(paths: list[str], cell: str) -> list[str]:
    """Of 7.jpg and 007.jpg, the one that is written as the cell is."""
    name = _stem(cell.rpartition("/")[2])
    return sorted([path for path in paths if _stem(path.rpartition(os.sep)[2]) == name] or paths)
