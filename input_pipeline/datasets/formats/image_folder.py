"""A user's folder of photos: class folders or none, under split folders or none."""

import functools
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from input_pipeline.base import buckets
from input_pipeline.base.errors import DataError
from input_pipeline.base.hashing import digest_of
from input_pipeline.base.schema import NO_LABEL
from input_pipeline.datasets import folder_layout as layout
from input_pipeline.datasets import folder_tree as tree
from input_pipeline.datasets.dataset import Dataset, Request, say_understood
from input_pipeline.datasets.folder_labels import appended_classes, classes_of
from input_pipeline.datasets.image_contents import file_contents
from input_pipeline.datasets.patterns import LISTS, SUBMISSIONS
from input_pipeline.datasets.photo_files import PhotoFile, stamps_of
from input_pipeline.datasets.split_words import spelt, split_in
from input_pipeline.datasets.tfds.order import tfds_order
from input_pipeline.sources.labels import in_class_order
from input_pipeline.sources.source import Source
from input_pipeline.stores.contents import Contents, Input

# In a held-out split, a lone folder of such a name is there because other loaders need one.
_NO_CLASS = {"unknown", "unlabeled", "unlabelled", "images", "image", "imgs", "img", "all", "data", "none"}

_log = logging.getLogger(__name__)


def recognise(request: Request) -> Dataset | None:
    if request.path and request.path.is_dir() and not buckets.address_of(request.path):
        return ImageFolder(request.path, request)
    return None


class ImageFolder(Dataset):
    takes_class_names = True

    def __init__(self, root: Path, request: Request) -> None:
        self._root, self._options, given = root, request.file_options, request.class_names
        self._class_names = None if given is None else list(map(tree.composed, given))
        self._folders = layout.split_folders(root)
        self.splits, self.lists_in_use = list(self._folders), set[str]()
        self.aliases = {spelt(folder.name): split for split, folder in self._folders.items()}

    def open(self, split: str, request: Request) -> Source:
        identity = [str(self._root), self._options.identity, self._class_names]
        listing = functools.partial(self._list, split)
        return request.prepare(self._root.name, split, identity, fetch=listing, check=request.check_input)

    @functools.cached_property
    def train_classes(self) -> dict[str, list[Path]]:
        return layout.class_folders(self._unwrapped("train")) if "train" in self._folders else {}

    @functools.cached_property
    def _known(self) -> Sequence[str]:
        """Every split numbers its classes as the train split does."""
        if self._class_names or self.train_classes or "train" not in self._folders:
            return self._class_names or list(self.train_classes)
        return sorted(appended_classes(filter(tree.has_photo_suffix, tree.glance(self._folders["train"], 0))))

    def _unwrapped(self, split: str) -> Path:
        known = (self._class_names or ()) if split == "train" else self._known
        return layout.unwrapped(self._folders[split], lambda name: name in known)

    def _list(self, split: str) -> Input:
        folder = self._unwrapped(split)
        classes = self.train_classes if split == "train" else layout.class_folders(folder)
        if split != "train" and len(classes) == 1 and (name := min(classes)) not in self._known:
            classes = {} if name.lower() in _NO_CLASS or split_in(name) else classes
        listed = _files_by_class(folder, classes)
        # Photos that lie beside class folders have no label, so they cannot join them.
        kept = [(file, name) for file, name in listed if (name or not classes) and tree.is_photo(file)]
        if not kept:
            raise DataError(
                f"{folder} holds no photos, and no Parquet, WebDataset or NumPy files. Put photos in it, in "
                "a folder for each class if they have labels."
            )
        paths = [file for file, _ in kept]
        told = None if classes else classes_of(paths, folder, self._known)
        places = {name: str(own[0]) for name, own in classes.items()}
        places |= {name: f"{name}, the class of {file}," for name, file in zip(told or (), paths) if name}  # noqa: B905
        files, names = list(map(PhotoFile.at, paths)), self._names(places) if places else []

        def read() -> Contents:
            source = "the folders' names" if classes else "the files' names or annotations"
            self._report(split, sorted({file for file, _ in listed} - {*paths}), names and source, len(names))
            # In the order of a hash of their names, so that every slice mixes the classes.
            start = len(str(folder))
            order = tfds_order(split, (ascii(tree.composed(x[start:]).replace(os.sep, "/")) for x in paths))
            numbers: dict[str | None, int] = {name: number for number, name in enumerate(names)}
            labels = np.array([numbers.get(x, NO_LABEL) for x in told or (name for _, name in kept)])[order]
            about = {"labels": labels, "label_names": {"label": names}} if names else {}
            return file_contents([files[row] for row in order], self._options, origin=str(folder), **about)

        return Input(digest_of(stamps_of(files), names, *([told] if told else [])), read)

    def _names(self, places: dict[str, str]) -> list[str]:
        names = list(self._known or sorted(places))
        if strangers := [places[name] for name in sorted(places.keys() - names)]:
            owner = "in class_names" if self._class_names else f"a class of {self._folders['train']}"
            raise DataError(
                f"{', '.join(strangers[:10])} is not {owner}. Remove it, or pass class_names=[...]."
            )
        if not self._class_names and names != (by_value := in_class_order(names)):
            number, name = next((n, name) for n, name in enumerate(names) if name != by_value[n])
            wanted = f"range({len(names)})" if by_value == list(map(str, range(len(names)))) else "[...]"
            message = (
                "Classes are sorted as text, so the folder %r is label %d. Pass class_names=%s to choose."
            )
            _log.warning(message, name, number, wanted)
        return names

    def _report(self, split: str, left_out: list[str], labels: object, count: int) -> None:
        splits = (
            name if path == self._root else f"{name} ({path.name})" for name, path in self._folders.items()
        )
        say_understood(self._root, "a folder of photos", splits, "its files", labels, count)
        used, own = [self._unwrapped(each) for each in self._folders], self._unwrapped(split)
        above = (
            file for each in own.parents if each.is_relative_to(self._root) for file in tree.files_in(each)
        )
        lists = [file for file in (*left_out, *above) if file.lower().endswith(LISTS)]
        if left_out := sorted({*left_out} - {*lists}):
            _log.warning(
                "Left out %d file(s) that are not a class's photos, such as %s", len(left_out), left_out[0]
            )
        if lists := sorted({x for x in lists if not SUBMISSIONS.search(Path(x).name)} - self.lists_in_use):
            _log.warning(
                "Not used: %s. For a list's labels, pass label=, or load it by its own path.",
                ", ".join(lists[:10]),
            )
        if split == "train" and (others := layout.passed_over(self._root, used)):
            _log.warning("Left out, as in no split or class: %s. Load those by path.", ", ".join(others[:10]))
        if count == 1:
            _log.warning(
                "%s has only one class. For labels, give each class a folder, or load a list.", used[0]
            )


def _files_by_class(folder: Path, classes: dict[str, list[Path]]) -> list[tuple[str, str | None]]:
    if not classes:
        return [(file, None) for file in sorted(tree.files_under(folder))]
    real = tree.real_paths(folder, (path for own in classes.values() for path in own))
    labelled = ((name, path) for name, own in classes.items() for path in own)
    listed = [(file, name) for name, path in labelled for file in tree.files_under(path, avoid=real)]
    return [*listed, *((file, None) for file in tree.files_in(folder))]
