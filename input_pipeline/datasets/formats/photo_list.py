"""A CSV, TSV or JSON Lines file that names photos: by its own path, or in a folder of them."""

import collections
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from input_pipeline.base import buckets
from input_pipeline.base.errors import DataError
from input_pipeline.datasets import folder_tree as tree
from input_pipeline.datasets.dataset import Dataset, Request
from input_pipeline.datasets.formats.image_folder import ImageFolder
from input_pipeline.datasets.lists.cells import Line
from input_pipeline.datasets.lists.listed import Listed, NoPhotosError, PhotoList
from input_pipeline.datasets.patterns import LISTS
from input_pipeline.datasets.split_words import files_by_split, split_in
from input_pipeline.datasets.tables.tables import Tables
from input_pipeline.sources.source import Source

_OF_LABELS = re.compile(r"label|metadata|annotation|class|truth|caption", re.IGNORECASE)
_NOT_DATA = re.compile(r"submission|prediction", re.IGNORECASE)

_log = logging.getLogger(__name__)


def recognise(request: Request) -> Dataset | None:
    if not request.path or buckets.address_of(request.path):
        return None
    if not request.path.is_dir():
        lists = [PhotoList(file, request.image) for file in request.files(LISTS)]
        return Lists(lists, request) if lists else None
    if not (files := _lists_in(request.path)):
        return None
    folder = ImageFolder(request.path, request)
    lists = _of_photos(_likely(files, len(folder.train_classes), request), request.image)
    return Lists(lists, request, folder) if lists else None


def _lists_in(folder: Path) -> list[Path]:
    """Those in it or in its split folders, past any wrapper."""
    children = list(tree.subfolders(folder).values())
    places = [folder, *(child for child in children if split_in(child.name))]
    files = [Path(file) for place in places for file in tree.glance(place, 0) if file.lower().endswith(LISTS)]
    files = sorted(file for file in files if not _NOT_DATA.search(file.name))
    return _lists_in(children[0]) if not files and len(children) == 1 else files


def _likely(files: list[Path], classes: int, request: Request) -> list[Path]:
    """The more that the folders say by themselves, the plainer a list's name must be to replace them."""
    if metadata := [file for file in files if file.stem.lower() == "metadata"]:
        return metadata
    if request.image or request.label or classes == 1:
        return files
    return [] if classes else [file for file in files if split_in(file.stem) or _OF_LABELS.search(file.stem)]


def _of_photos(files: list[Path], image: str | None) -> list[PhotoList]:
    lists, faults = [], []
    for file in files:
        try:
            lists.append(PhotoList(file, image))
        except NoPhotosError as error:
            faults.append(error)
    for fault in () if lists else faults:
        _log.warning("A list is not used. %s", fault)
    return lists


class Lists(Tables):
    """A split folder that has no list, such as a competition's test photos, is a split too."""

    def __init__(
        self, lists: Sequence[PhotoList], request: Request, folder: ImageFolder | None = None
    ) -> None:
        by_file = {each.file: each for each in lists}
        root = Path(str(request.path) if folder else os.path.commonpath([file.parent for file in by_file]))
        parts: dict[str, list[tuple[PhotoList, Sequence[Line]]]] = collections.defaultdict(list)
        for split, files in files_by_split(by_file, root).items():
            if folder and len(files) > 1:
                raise DataError(f"{', '.join(map(str, files))} all name photos. Load one by its own path.")
            for each in (by_file[file] for file in files):
                for own, lines in (each.splits() or {split: each.sheet.lines}).items():
                    parts[own].append((each, lines))
        by_folder = bool(folder and len(folder.train_classes) > 1)
        super().__init__("a list", {k: Listed(v, by_folder=by_folder) for k, v in parts.items()}, request)
        self._folder = folder
        if folder and len(folder.splits) > 1:
            self.splits = list(dict.fromkeys([*self.splits, *folder.splits]))

    def open(self, split: str, request: Request) -> Source:
        if self._folder and split not in self.tables:
            return self._folder.open(split, request)
        return super().open(split, request)
