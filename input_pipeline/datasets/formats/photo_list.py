"""A CSV, TSV or JSON Lines file that names photos: by its own path, or in a folder of them."""

import collections
import contextlib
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
from input_pipeline.datasets.lists.annotated import Annotated
from input_pipeline.datasets.lists.finding import has_image_suffix
from input_pipeline.datasets.lists.listed import Listed, NoPhotosError, PhotoList
from input_pipeline.datasets.patterns import LISTS, SUBMISSIONS
from input_pipeline.datasets.split_words import files_by_split, split_in
from input_pipeline.datasets.tables.fields import Fields
from input_pipeline.datasets.tables.tables import Tables
from input_pipeline.sources.source import Source

_OF_LABELS = re.compile(r"label|metadata|annotation|class|truth|caption", re.IGNORECASE)

_log = logging.getLogger(__name__)


def recognise(request: Request) -> Dataset | None:
    if not request.path or buckets.address_of(request.path):
        return None
    if not request.path.is_dir():
        lists = [PhotoList(file, request.image) for file in request.files(LISTS)]
        return Lists(lists, request) if lists else None
    if not (files := _lists_in(request.path)):
        return None
    folder, is_asked = ImageFolder(request.path, request), bool(request.image or request.label)
    classes, metadata = list(folder.train_classes), [x for x in files if x.stem.lower() == "metadata"]
    if len(classes) > 1 and metadata and not request.label:
        return _beside_classes(folder, metadata, request)
    # The more that the folders say by themselves, the plainer a list's name must be to replace them.
    if not (is_asked or len(classes) == 1 or not tree.holds_photos(request.path)):
        files = [] if classes else [x for x in files if split_in(x.stem) or _OF_LABELS.search(x.stem)]
    lists = _of_photos(metadata or files, request.image, NoPhotosError)
    return Lists(lists, request, folder) if lists else None


def _beside_classes(folder: ImageFolder, metadata: list[Path], request: Request) -> Dataset | None:
    """Class folders are whole without a list, so one replaces them only if it has other labels."""
    if not (lists := _of_photos(metadata, request.image, DataError)):
        return None
    annotated, folder.lists_in_use = Annotated(folder, lists), {str(each.file) for each in lists}
    if request.label == "" or annotated.has_other_labels(list(folder.train_classes)):
        return Lists(lists, request, folder)
    return annotated


def _lists_in(folder: Path) -> list[Path]:
    """Those in it or in its split folders, past any wrapper."""
    children = list(tree.subfolders(folder).values())
    places = [folder, *(child for child in children if split_in(child.name))]
    files = [Path(file) for place in places for file in tree.glance(place, 0) if file.lower().endswith(LISTS)]
    files = sorted(file for file in files if not SUBMISSIONS.search(file.name))
    return _lists_in(children[0]) if not files and len(children) == 1 else files


def _of_photos(files: list[Path], image: str | None, excused: type[DataError]) -> list[PhotoList]:
    lists, faults = [], []
    for file in files:
        try:
            lists.append(PhotoList(file, image))
        except excused as error:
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
        parts, by_split = collections.defaultdict(list), files_by_split(by_file, root)
        if folder and "train" not in by_split and len([x for x in by_split if not split_in(x)]) > 1:
            by_split = {"train": list(by_file)}  # they are not splits
        for split, files in by_split.items():
            if folder and len(files) > 1:
                raise DataError(f"{', '.join(map(str, files))} all name photos. Load one by its own path.")
            for each in (by_file[file] for file in files):
                for own, part in (each.splits() or {split: each.whole()}).items():
                    parts[own].append(part)
        self._listed = {split: Listed(own) for split, own in parts.items()}
        super().__init__("a list", self._listed, request)
        self._folder = folder
        if folder and len(folder.splits) > 1:
            folder.lists_in_use = set(map(str, by_file))
            self.splits = list(dict.fromkeys([*self.splits, *folder.splits]))

    def open(self, split: str, request: Request) -> Source:
        if self._folder and split not in self.tables:
            return self._folder.open(split, request)
        return super().open(split, request)

    def fields(self, split: str) -> Fields:
        if self._folder and (unlisted := self._unlisted(split)):
            message = "Left out %d photo(s) that no list names, such as %s. For all, move the list away."
            _log.warning(message, len(unlisted), min(unlisted))
        return super().fields(split)

    def _unlisted(self, split: str) -> set[str]:
        """Among the photos that lie beside this split's."""
        folders = {os.path.dirname(x) for x in self._listed[split].photos() if isinstance(x, str)}  # noqa: PTH120
        beside = {file for folder in folders for file in tree.glance(folder, 0) if has_image_suffix(file)}
        for name in sorted(self._listed, key=lambda name: name != split):
            with contextlib.suppress(DataError):  # loading that split says what is wrong
                beside.difference_update(map(str, self._listed[name].photos()) if beside else ())
        return beside
