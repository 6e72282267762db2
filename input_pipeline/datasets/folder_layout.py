"""What the folders in a folder of photos are: wrappers, splits or classes."""

import itertools
from collections.abc import Callable
from pathlib import Path

from input_pipeline.datasets import folder_tree as tree
from input_pipeline.datasets.split_words import around_split, is_split, named_splits, split_in

_MOST_STRAY_PHOTOS = 2  # such as a preview beside the data


def split_folders(root: Path) -> dict[str, Path]:
    """A folder with no split folders in it is all "train"."""
    root = unwrapped(root, is_split)
    children = tree.subfolders(root)
    named = {
        k: path for k, path in children.items() if is_split(k) or (split_in(k) and tree.holds_photos(path))
    }
    if named and _are_splits(
        named, [v for k, v in children.items() if k not in named and tree.holds_photos(v)]
    ):
        return {split: named[name] for split, name in named_splits(named).items()}
    return {"train": root}


def _are_splits(named: dict[str, Path], others: list[Path]) -> bool:
    """A class may be called "train", "test" or "bullet_train" too."""
    trains = [name for name in named if split_in(name) == "train"]
    if not trains:
        return not others and all(map(is_split, named))
    train, are_most = named[max(trains, key=is_split)], len(named) > len(others)
    classes = 0 if _is_flat(train) else len(tree.subfolders(train))
    if is_split(train.name):
        return are_most or classes > 1 or (classes == 1 and len(others) == 1)
    held_out = [name for name in named if name not in trains]
    if classes > 1 and len(named) >= len(others):
        return bool(held_out) or all(map(_is_flat, others))
    trimmings = ({around_split(name)[::2] for name in names} for names in (trains, held_out))
    return are_most and bool(set.intersection(*trimmings) or any(map(is_split, held_out)))


def unwrapped(folder: Path, is_content: Callable[[str], bool] = lambda _: False) -> Path:
    """Past the folders that only hold one other, if that leads to several, or to one that `is_content`."""
    inner = folder
    while not _is_flat(inner):
        children = list(itertools.islice(filter(tree.holds_photos, tree.subfolders(inner).values()), 2))
        if len(children) > 1 or (children and is_content(tree.composed(children[0].name))):
            return inner
        if not children:
            break
        inner = children[0]
    return folder


def _is_flat(folder: Path) -> bool:
    """Whether its photos lie in it, and not in folders."""
    loose = len(list(itertools.islice(filter(tree.is_photo, tree.glance(folder, 0)), _MOST_STRAY_PHOTOS + 1)))
    return loose > _MOST_STRAY_PHOTOS or (loose > 0 and not tree.subfolders(folder))


def class_folders(folder: Path) -> dict[str, list[Path]]:
    """Sorted by name. A name with accents may be that of two folders, spelt in two ways."""
    classes: dict[str, list[Path]] = {}
    for name, path in tree.subfolders(folder).items():
        if any(map(tree.is_photo, tree.files_under(path))):
            classes.setdefault(tree.composed(name), []).append(path)
    return classes


def passed_over(root: Path, used: list[Path]) -> list[str]:
    """The photos, and folders of them, that lie on the way from `root` to those that are `used`."""
    way = {parent for folder in used for parent in folder.parents if parent.is_relative_to(root)}
    folders = (path for each in way for path in tree.subfolders(each).values() if path not in {*way, *used})
    photos = (file for each in way for file in tree.files_in(each))
    return sorted([*map(str, filter(tree.holds_photos, folders)), *filter(tree.is_photo, photos)])
