"""Finding the splits, classes and photos in a folder, and none of the litter around them."""

import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_LITTER = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini"}
# Some of these cannot be decoded. They are listed so that they are reported, not passed over.
_PHOTO_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png webp bmp tif tiff gif ppm pgm jp2 avif heic heif jxl".split()  # noqa: SIM905
)


def standard_split(name: str) -> str:
    return _SPLITS.get(name.lower(), name)


def split_folders(root: Path) -> dict[str, Path]:
    """A folder with no split folders in it is all "train"."""
    children = subfolders(root)
    splits = {_SPLITS[name.lower()]: path for name, path in children.items() if name.lower() in _SPLITS}
    # A class may be called "test", so split folders need "train" among them, or to be alone.
    return splits if "train" in splits or 0 < len(splits) == len(children) else {"train": root}


def subfolders(folder: Path) -> dict[str, Path]:
    """By name, sorted. Accents are spelt one way, as macOS and Linux differ."""
    above, real = _with_parents(folder), os.path.realpath(folder)
    found = (entry for entry in _entries(folder) if _is_dir(entry) and _real(entry, real) not in above)
    return {name: folder / own for name, own in sorted((composed(entry.name), entry.name) for entry in found)}


def real_paths(folder: Path, children: Iterable[Path]) -> frozenset[str]:
    """Where some of a folder's own entries lead."""
    real, names = os.path.realpath(folder), {child.name for child in children}
    return frozenset(_real(entry, real) for entry in _entries(folder) if entry.name in names)


def _real(entry: os.DirEntry[str], real_parent: str) -> str:
    """Resolving takes a call for each part of the path, so only links get it."""
    return os.path.realpath(entry) if entry.is_symlink() else os.path.join(real_parent, entry.name)  # noqa: PTH118


def composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def is_photo(path: str) -> bool:
    return path.lower().endswith(_PHOTO_SUFFIXES)


def photos_under(folder: Path) -> list[str]:
    """The paths of the photos at any depth, sorted."""
    return sorted(filter(is_photo, files_under(folder)))


def files_in(folder: Path) -> list[str]:
    return [entry.path for entry in _entries(folder) if not _is_dir(entry)]


def files_under(folder: Path, *, avoid: frozenset[str] = frozenset()) -> Iterator[str]:
    """Every file at any depth. Links are followed, but no folder is entered twice."""
    seen: set[str] = set()
    pending = [folder]
    while pending:
        for entry in _entries(pending.pop()):
            if not _is_dir(entry):
                yield entry.path
                continue
            seen = seen or _with_parents(folder)  # only now, as most class folders hold no folder
            if (real := os.path.realpath(entry)) not in seen and real not in avoid:
                seen.add(real)
                pending.append(Path(entry.path))


def _with_parents(folder: Path) -> set[str]:
    return {os.path.realpath(each) for each in (folder, *folder.parents)}


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = (entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in _LITTER)
        return sorted(kept, key=lambda entry: entry.name)


def _is_dir(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False
