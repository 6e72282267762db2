"""A .npy file for each image, as latents often are: in split and class folders, or in none."""

import collections
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from input_pipeline.datasets.array_readers import are_images
from input_pipeline.datasets.dataset import Dataset, Request
from input_pipeline.datasets.folder_tree import composed
from input_pipeline.datasets.patterns import ARRAYS
from input_pipeline.datasets.photo_files import PhotoFile
from input_pipeline.datasets.split_words import named_splits, split_in
from input_pipeline.datasets.tables.table import Row, Table
from input_pipeline.datasets.tables.tables import Tables


def recognise(request: Request) -> Dataset | None:
    if not are_images(files := request.files(ARRAYS)):
        return None
    root, groups = Path(os.path.commonpath(files)), collections.defaultdict(list)
    for file in files:
        groups[file.relative_to(root).parts[0]].append(file)
    if not all(map(split_in, groups)) or any(root / name in files for name in groups):
        return Tables("NumPy images", {"train": NpyImages(files, root)}, request)
    tables = {split: NpyImages(groups[name], root / name) for split, name in named_splits(groups).items()}
    return Tables("NumPy images", tables, request)


class NpyImages(Table):
    image, names_files, is_text = "image", True, True

    def __init__(self, files: Sequence[Path], folder: Path) -> None:
        self.files, self._folder = files, folder

    def rows(self, *, only: Collection[str] | None = None, without: Collection[str] = ()) -> Iterator[Row]:
        for file in self.files:
            first, *below = file.relative_to(self._folder).parts
            label = {"label": composed(first)} if below else {}
            yield Row(str(file), {"image": PhotoFile.at(str(file)), **label})
