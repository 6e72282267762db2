"""Finding the splits, classes and photos in a folder, and none of the litter around them."""

import os
import unicodedata
from collections.abc import Iterator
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
    above = _with_parents(folder)
    found = (Path(entry.path) for entry in _entries(folder) if _is_dir(entry))
    return dict(sorted((composed(path.name), path) for path in found if path.resolve() not in above))


def composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def is_photo(path: str) -> bool:
    return path.lower().endswith(_PHOTO_SUFFIXES)


def photos_under(folder: Path) -> list[str]:
    """The paths of the photos at any depth, sorted."""
    return sorted(filter(is_photo, files_under(folder)))


def files_in(folder: Path) -> list[str]:
    return [entry.path for entry in _entries(folder) if not _is_dir(entry)]


def files_under(folder: Path, *, avoid: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Every file at any depth. Links are followed, but no folder is entered twice."""
    seen: set[Path] = set()
    pending = [folder]
    while pending:
        for entry in _entries(pending.pop()):
            if not _is_dir(entry):
                yield entry.path
                continue
            seen = seen or _with_parents(folder)  # only now, as most class folders hold no folder
            if (real := Path(entry.path).resolve()) not in seen and real not in avoid:
                seen.add(real)
                pending.append(Path(entry.path))


def _with_parents(folder: Path) -> set[Path]:
    return {each.resolve() for each in (folder, *folder.parents)}


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = (entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in _LITTER)
        return sorted(kept, key=lambda entry: entry.name)


def _is_dir(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False
