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
from input_pipeline.datasets import folder_tree as tree
from input_pipeline.datasets.dataset import Dataset, Request
from input_pipeline.datasets.photo_files import PhotoFile, PhotoOptions, photo_contents, stamps_of
from input_pipeline.datasets.preparing import open_or_prepare
from input_pipeline.datasets.tfds.order import tfds_order
from input_pipeline.sources.source import Source
from input_pipeline.stores.contents import Contents, Input

_log = logging.getLogger(__name__)


def recognise(request: Request) -> Dataset | None:
    if request.path and request.path.is_dir() and not buckets.address_of(request.path):
        return ImageFolder(request.path, request.options, request.class_names)
    return None


class ImageFolder(Dataset):
    takes_class_names = True

    def __init__(self, root: Path, options: PhotoOptions, class_names: Sequence[str] | None) -> None:
        self._root, self._options = root, options
        self._class_names = None if class_names is None else [tree.composed(name) for name in class_names]
        self._folders = tree.split_folders(root)
        self.splits = list(self._folders)

    def open(self, split: str, request: Request) -> Source:
        identity = [str(self._root), self._options.identity, self._class_names]
        listing = functools.partial(self._list, split)
        return open_or_prepare(self._root.name, split, identity, fetch=listing, check=request.check_input)

    def _list(self, split: str) -> Input:
        folder = self._folders[split]
        classes = _class_folders(folder)
        names = self._names(folder, classes) if classes else []
        numbers = {name: number for number, name in enumerate(names)}
        real = tree.real_paths(folder, classes.values())
        labelled = [
            (file, numbers[k]) for k, path in classes.items() for file in tree.files_under(path, avoid=real)
        ]
        # Photos that lie beside class folders have no label, so they cannot join them.
        listed = labelled + [(file, None if classes else 0) for file in tree.files_in(folder)]
        kept = [(file, label) for file, label in listed if label is not None and tree.is_photo(file)]
        if not kept:
            raise DataError(
                f"{folder} holds no photos. Put them in it, in a folder for each class if they have labels."
            )
        files = [PhotoFile.at(file) for file, _ in kept]

        def read() -> Contents:
            if others := sorted({file for file, _ in listed} - {file for file, _ in kept}):
                _log.warning(
                    "Left out %d file(s) that are not a class's photos, such as %s", len(others), others[0]
                )
            # In the order of a hash of their names, so that every slice mixes the classes.
            start = len(str(folder))
            order = tfds_order(
                split, (ascii(tree.composed(file.path[start:]).replace(os.sep, "/")) for file in files)
            )
            labels = np.array([label for _, label in kept])[order] if classes else None
            label_names = {"label": names} if classes else {}
            ordered = [files[row] for row in order]
            return photo_contents(
                ordered, self._options, origin=str(folder), labels=labels, label_names=label_names
            )

        return Input(digest_of(stamps_of(files), names), read)

    def _names(self, folder: Path, classes: dict[str, Path]) -> list[str]:
        """Every split numbers its classes as the train split does."""
        train = self._folders.get("train")
        names = self._class_names or list((train and train != folder and _class_folders(train)) or classes)
        if strangers := [str(classes[name]) for name in sorted(classes.keys() - names)]:
            owner = "in class_names" if self._class_names else f"a class of {train}"
            raise DataError(
                f"{', '.join(strangers)} is not {owner}. Remove the folder, or pass class_names=[...]."
            )
        return names


def _class_folders(folder: Path) -> dict[str, Path]:
    return {
        k: path
        for k, path in tree.subfolders(folder).items()
        if any(map(tree.is_photo, tree.files_under(path)))
    }
