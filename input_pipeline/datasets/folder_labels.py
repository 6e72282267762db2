"""The classes of photos that do not lie in class folders: from a file beside them, or from their names."""

import itertools
import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from input_pipeline.datasets import folder_tree as tree
from input_pipeline.datasets.named import imagenet_names


def classes_of(files: Sequence[str], folder: Path, known: Collection[str]) -> list[str | None] | None:
    """Each file's class, if anything tells them. `known` are the train split's."""
    names = list(map(os.path.basename, files))
    for file in (file for file in tree.files_in(folder) if file.lower().endswith("annotations.txt")):
        lines = Path(file).read_text("utf-8-sig", "replace").splitlines()  # as Tiny ImageNet has them
        annotated = {cells[0]: cells[1] for cells in map(str.split, lines) if len(cells) > 1}
        if known and annotated.keys() & names:
            return list(map(annotated.get, names))
    if all(map(imagenet_names.appended_wnid, names)):
        return list(map(imagenet_names.appended_wnid, names))
    if known and all(imagenet_names.is_of(name, "validation") for name in names):
        wnids = [imagenet_names.wnid_of(name, "validation") for name in names]
        return wnids if set(wnids) & set(known) else None
    return None


def appended_classes(files: Iterable[str]) -> set[str]:
    """The classes that their names end with. It stops at the first that has none."""
    wnids = map(imagenet_names.appended_wnid, map(os.path.basename, files))
    return set(filter(None, itertools.takewhile(bool, wnids)))
