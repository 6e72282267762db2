"""Finding the folders and photos in a folder, and none of the litter around them."""

import contextlib
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from input_pipeline.photos.viewing import is_image_file

_LITTER = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini"}
# Some of these cannot be decoded. They are listed so that they are reported, not passed over.
PHOTO_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png webp bmp tif tiff gif ppm pgm jp2 avif heic heif jxl".split()  # noqa: SIM905
)
_SUFFIX = re.compile(r"\.[a-z][a-z0-9]{0,7}$", re.IGNORECASE)
_DEEPEST_GLANCE = 6


def subfolders(folder: Path) -> dict[str, Path]:
    """By their own names, sorted."""
    above, real = _with_parents(folder), os.path.realpath(folder)
    found = (entry.name for entry in _entries(folder) if _is_dir(entry) and _real(entry, real) not in above)
    return {name: folder / name for name in sorted(found, key=composed)}


def real_paths(folder: Path, children: Iterable[Path]) -> frozenset[str]:
    """Where some of a folder's own entries lead."""
    real, names = os.path.realpath(folder), {child.name for child in children}
    return frozenset(_real(entry, real) for entry in _entries(folder) if entry.name in names)


def _real(entry: os.DirEntry[str], real_parent: str) -> str:
    """Resolving takes a call for each part of the path, so only links get it."""
    return os.path.realpath(entry) if entry.is_symlink() else os.path.join(real_parent, entry.name)  # noqa: PTH118


def composed(name: str) -> str:
    """Accents spelt one way, as macOS and Linux differ."""
    return unicodedata.normalize("NFC", name)


def is_photo(path: str) -> bool:
    """By its suffix, or where it has none by its content."""
    return has_photo_suffix(path) or (not _SUFFIX.search(path) and is_image_file(path))


def has_photo_suffix(name: str) -> bool:
    return name.lower().endswith(PHOTO_SUFFIXES)


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def holds_photos(folder: Path) -> bool:
    return any(map(is_photo, glance(folder)))


def glance(folder: Path | str, depth: int = _DEEPEST_GLANCE) -> Iterator[str]:
    """The files down to `depth` folders below, in no set order. Taking only a few costs little."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in (entry for entry in entries if not is_litter(entry.name)):
            if not _is_dir(entry):
                yield entry.path
            elif depth and not (
                entry.is_symlink() and os.path.realpath(entry) in _with_parents(Path(folder))
            ):
                yield from glance(entry.path, depth - 1)


def photos_under(folder: str | Path, *, arrays: bool = False) -> list[str]:
    """Returns the sorted paths of the photos at any depth, or with `arrays`, of the .npy files."""
    is_wanted = (lambda path: path.lower().endswith(".npy")) if arrays else is_photo
    return sorted(filter(is_wanted, files_under(Path(folder))))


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
    """A folder that has gone since it was listed, as a failed save's does, holds nothing."""
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        kept = (entry for entry in entries if not is_litter(entry.name))
        return sorted(kept, key=lambda entry: entry.name)
    return []


def _is_dir(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False
