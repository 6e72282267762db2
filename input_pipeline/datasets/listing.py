"""Lists the files in a folder, without hidden files and other litter, and tells which are images."""

import contextlib
import functools
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from input_pipeline.base.errors import DataError
from input_pipeline.photos.viewing import is_image_file

_LITTER = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini", "lost+found"}
# Some of these cannot be decoded. They are listed so that they are reported, not passed over.
PHOTO_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png webp bmp tif tiff gif ppm pgm jp2 avif heic heif jxl".split()  # noqa: SIM905
)
_SUFFIX = re.compile(r"\.[a-z][a-z0-9]{0,7}$", re.IGNORECASE)


class Listing:
    """The files under a folder, as paths relative to it, with forward slashes.

    Attributes:
        root: The folder.
        photos: The image files, sorted within each folder.
        others: The other files.
    """

    def __init__(self, root: Path, is_ignored: Callable[[str], object] | None = None) -> None:
        self.root, self._start = root, os.path.join(root, "")  # noqa: PTH118
        self.photos, self.others = list[str](), list[str]()
        for file in _walk(self._start, is_ignored):
            is_image = has_photo_suffix(file) or is_photo(self._start + file)
            (self.photos if is_image else self.others).append(file)

    def path(self, file: str) -> str:
        return self._start + file

    def with_suffix(self, suffixes: tuple[str, ...]) -> list[str]:
        """Returns the files of these kinds, which are not images."""
        return [file for file in self.others if file.lower().endswith(suffixes)]

    def start_of(self, file: str, size: int = 1 << 16) -> bytes:
        """Returns a file's first bytes, or none if it cannot be read."""
        with contextlib.suppress(OSError):
            if (path := self.root / file).is_file():  # Opening a pipe would wait.
                with path.open("rb") as opened:
                    return opened.read(size)
        return b""

    @functools.cached_property
    def images(self) -> list[str]:
        """The photos, or where there are none the .npy files, which may hold an image each."""
        return self.photos or self.with_suffix((".npy",))

    @functools.cached_property
    def folders(self) -> set[str]:
        """The folders that have images in them."""
        return set(map(folder_of, self.images))

    @functools.cached_property
    def stems(self) -> set[str]:
        """The images' names, without suffixes and in small letters."""
        return {stem_of(file).casefold() for file in self.images}


def _walk(
    start: str, is_ignored: Callable[[str], object] | None = None, depth: int = -1, is_search: bool = False
) -> Iterator[str]:
    """Yields the files' paths after `start`, level by level, down to `depth` folders if that is given.

    Links are followed. Below the first level, no folder is entered twice from one of that level's folders,
    and a link to one of those folders, or to a parent, is not followed.
    """
    real = os.path.realpath(start)
    avoided = {real, *map(str, Path(real).parents)}
    level = [("", real, set[str]())]
    while level:
        below = []
        for folder, real, seen in level:
            for entry in _entries(start + folder, is_search):
                name = folder + entry.name
                if is_ignored and is_ignored(name):
                    continue
                if not _is_dir(entry):
                    yield name
                    continue
                # Resolving a path takes a call for each of its parts, so only links get that.
                target = os.path.realpath(entry) if entry.is_symlink() else f"{real}{os.sep}{entry.name}"
                if target not in avoided and target not in seen:
                    seen.add(target)
                    below.append((f"{name}/", target, seen if folder else set()))
        if level[0][0] == "":
            avoided |= {target for _, target, _ in below}
        level, depth = below if depth else [], depth - 1


def files_under(folder: str | Path, depth: int = -1, *, is_search: bool = False) -> Iterator[str]:
    """Yields the path of every file at any depth, or at most `depth` folders below.

    A search for particular files passes over the folders that it may not read.
    """
    start = os.path.join(folder, "")  # noqa: PTH118
    return (start + file for file in _walk(start, None, depth, is_search))


def photos_under(folder: str | Path, *, arrays: bool = False) -> list[str]:
    """Returns the sorted paths of the photos at any depth, or with `arrays`, of the .npy files."""
    is_wanted = (lambda path: path.lower().endswith(".npy")) if arrays else is_photo
    return sorted(filter(is_wanted, files_under(folder)))


def subfolders(folder: Path) -> dict[str, Path]:
    """Returns a folder's own folders by their names, sorted."""
    return {entry.name: folder / entry.name for entry in _entries(str(folder)) if _is_dir(entry)}


def composed(name: str) -> str:
    """Returns the name with its accents spelt one way, as macOS and Linux differ."""
    return unicodedata.normalize("NFC", name)


def folder_of(file: str) -> str:
    """Returns a relative path's folder with its last slash, or "" at the top."""
    return file[: file.rfind("/") + 1]


def name_of(file: str) -> str:
    return file[file.rfind("/") + 1 :]


def stem_of(file: str) -> str:
    name = name_of(file)
    return name.rpartition(".")[0] or name


def suffix_of(file: str) -> str:
    return name_of(file)[len(stem_of(file)) :]


def is_photo(path: str) -> bool:
    """Tells an image file by its suffix, or where it has none by its content."""
    return has_photo_suffix(path) or (not _SUFFIX.search(path) and is_image_file(path))


def has_photo_suffix(name: str) -> bool:
    return name.lower().endswith(PHOTO_SUFFIXES)


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith((*PHOTO_SUFFIXES, ".npy"))


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def _entries(folder: str, is_search: bool = True) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted((entry for entry in entries if not is_litter(entry.name)), key=lambda x: x.name)
    except FileNotFoundError:  # It has gone since it was listed, as a failed save's folder does.
        return []
    except PermissionError as error:
        if is_search:
            return []
        raise DataError(f"{folder} cannot be listed: {error.strerror}. Fix that, or pass ignore=.") from None


def _is_dir(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False
