"""The kinds of files that `load` reads, and the files that a pattern stands for."""

import contextlib
import functools
import glob
import itertools
import logging
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from input_pipeline.images.decode import IS_LFS_POINTER, LFS_POINTER, is_image_file
from input_pipeline.io.packages import require
from input_pipeline.schema import DataError

# Turns a user's text file into a string.


_MOST_BYTES = 1 << 30
# The code pages in which spreadsheets save each script. Of the Latin ones it has only the Western, as a few
# words cannot tell them apart, and the others would garble common files.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252", "cp1251", "cp1253", "cp1255", "cp1256")
_CJK_ENCODINGS = ("gb18030", "big5", "cp932", "cp949")

_log = logging.getLogger(__name__)


def read_text(file: str | Path, encoding: str | None) -> str:
    """Returns a file's text. Without an `encoding`, chardet chooses one."""
    if (path := Path(file)).stat().st_size > _MOST_BYTES:
        raise DataError(f"{file} is larger than the limit of 1 GiB for text. Use Parquet or WebDataset.")
    if (data := path.read_bytes()).startswith(LFS_POINTER):
        raise DataError(f"{file}: {IS_LFS_POINTER}.")
    chosen = (
        encoding
        or require("chardet").detect(
            data, max_bytes=len(data) + 1, include_encodings=(*_ENCODINGS, *_CJK_ENCODINGS)
        )["encoding"]
    )
    if not (encoding or str(chosen).lower().startswith(("utf", "ascii"))):
        _log.info("%s is read as %s. If that is wrong, pass encoding=.", file, chosen)
    try:
        return data.decode(chosen or "utf-8").removeprefix("\ufeff")
    except UnicodeError as error:
        raise DataError(
            f"{file} is not text in {chosen or 'a known encoding'} ({error}). Pass its encoding=, or save it "
            "as CSV or text in UTF-8."
        ) from None


# Lists the files in a folder, without hidden files and other litter, and tells which are images.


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


# The kinds of files that `load` reads, and the files that a pattern stands for.


LISTS = (".csv", ".tsv", ".jsonl", ".ndjson")
PARQUET, ARROW = (".parquet", ".pq"), (".arrow",)
HDF5 = (".h5", ".hdf5")
ARRAYS = (".npz", ".npy", *HDF5)
TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
ARCHIVES = (".zip", *TARS)
SUFFIXES = (*LISTS, *PARQUET, *ARROW, *ARRAYS, *ARCHIVES)

_MOST_IN_BRACES = 1_000_000


def is_pattern(name: str) -> bool:
    """A TFDS name may have stars in its version."""
    return bool(re.search(r"[*?]|\[.+\]|\{.+\}", name)) and not re.search(r":[\d*]+\.[\d*]+\.[\d*]+$", name)


def matches(pattern: str) -> list[Path]:
    """Braces in the order that they give, and each glob's files in the order of their numbers."""
    expanded = require("braceexpand").braceexpand(os.path.expanduser(pattern), escape=False)  # noqa: PTH111
    if len(parts := list(itertools.islice(expanded, _MOST_IN_BRACES + 1))) > _MOST_IN_BRACES:
        raise DataError(f"{pattern} names more than the limit of {_MOST_IN_BRACES:,} files. Narrow it.")
    found = {part: sorted(glob.glob(part, recursive=True), key=in_number_order) for part in parts}  # noqa: PTH207
    if missing := [part for part, files in found.items() if not files]:
        more = f" and {len(missing) - 10:,} more" if len(missing) > 10 else ""
        raise DataError(f"No file matches {', '.join(missing[:10])}{more}. Fix the pattern, or fetch them.")
    return list(dict.fromkeys(file_path(file) for files in found.values() for file in files))


def file_path(name: str) -> Path:
    """A link to a file is not followed: in Hugging Face's cache, that would lose its name."""
    return (path := Path(name).expanduser()).parent.resolve() / path.name


def in_number_order(text: str) -> list[str]:
    """A key that puts "9" before "10"."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", text)]


def bare_name(file: Path) -> str:
    suffix = next((each for each in SUFFIXES if file.name.lower().endswith(each)), "")
    return file.name[: len(file.name) - len(suffix)]
