"""Finds a user's files: lists a folder, expands a pattern, tells which files are images, and reads text.

Listings leave out hidden files and the junk that operating systems add.
"""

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

# The suffixes of the files that `load` takes.
TEXT_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson")
PARQUET = (".parquet", ".pq")
ARROW = (".arrow",)
HDF5 = (".h5", ".hdf5")
ARRAYS = (".npz", ".npy", *HDF5)
TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
ARCHIVES = (".zip", *TARS)
SUFFIXES = (*TEXT_TABLES, *PARQUET, *ARROW, *ARRAYS, *ARCHIVES)
# Some of these cannot be decoded. They are listed so that such files are reported instead of ignored.
PHOTO_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png webp bmp tif tiff gif ppm pgm jp2 avif heic heif jxl".split()  # noqa: SIM905
)

_ANY_SUFFIX = re.compile(r"\.[a-z][a-z0-9]{0,7}$", re.IGNORECASE)
_JUNK = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini", "lost+found"}
_MAX_BRACE_EXPANSIONS = 1_000_000
_MAX_TEXT_BYTES = 1 << 30
# The code pages in which spreadsheets save each script. The Western one is the only Latin one, because a few
# words cannot tell those apart, and choosing another would garble common files.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252", "cp1251", "cp1253", "cp1255", "cp1256")
_CJK_ENCODINGS = ("gb18030", "big5", "cp932", "cp949")

_log = logging.getLogger(__name__)


class Listing:
    """The files under a folder, as paths that are relative to it and use forward slashes.

    Attributes:
        root: The folder.
        photos: The image files, sorted within each folder.
        others: The other files.
    """

    def __init__(self, root: Path, is_ignored: Callable[[str], object] | None = None) -> None:
        self.root = root
        self._prefix = os.path.join(root, "")  # noqa: PTH118
        self.photos, self.others = list[str](), list[str]()
        for file in _walk(self._prefix, is_ignored):
            is_image = has_photo_suffix(file) or is_photo(self._prefix + file)
            (self.photos if is_image else self.others).append(file)

    def path(self, file: str) -> str:
        """Returns the full path of one of the files."""
        return self._prefix + file

    def with_suffix(self, suffixes: tuple[str, ...]) -> list[str]:
        """Returns the files, other than photos, that have one of these suffixes."""
        return [file for file in self.others if file.lower().endswith(suffixes)]

    def start_of(self, file: str, size: int = 1 << 16) -> bytes:
        """Returns a file's first bytes, or no bytes if it cannot be read."""
        with contextlib.suppress(OSError):
            if (path := self.root / file).is_file():  # Opening a pipe would block.
                with path.open("rb") as opened:
                    return opened.read(size)
        return b""

    @functools.cached_property
    def images(self) -> list[str]:
        """The photos. If there are none, the .npy files, which may hold one image each."""
        return self.photos or self.with_suffix((".npy",))

    @functools.cached_property
    def folders(self) -> set[str]:
        """The folders that have images in them."""
        return set(map(folder_of, self.images))

    @functools.cached_property
    def stems(self) -> set[str]:
        """The images' names, in lower case and without suffixes."""
        return {stem_of(file).casefold() for file in self.images}


def files_under(folder: str | Path, depth: int = -1, *, is_search: bool = False) -> Iterator[str]:
    """Yields the path of every file under a folder.

    Args:
        folder: Where to start.
        depth: How many levels of folders to enter. The default is all of them.
        is_search: Whether to pass over folders that may not be read, instead of raising a DataError.
    """
    prefix = os.path.join(folder, "")  # noqa: PTH118
    return (prefix + file for file in _walk(prefix, None, depth, is_search))


def photos_under(folder: str | Path, *, arrays: bool = False) -> list[str]:
    """Returns the sorted paths of the image files at any depth below a folder, without hidden files.

    Args:
        folder: The folder to search.
        arrays: Whether to return the `.npy` files instead of the encoded images.
    """
    if arrays:
        return sorted(path for path in files_under(folder) if path.lower().endswith(".npy"))
    return sorted(filter(is_photo, files_under(folder)))


def subfolders(folder: Path) -> dict[str, Path]:
    """Returns the folders directly inside a folder, by name and in sorted order."""
    return {entry.name: folder / entry.name for entry in _entries(str(folder)) if _is_dir(entry)}


def _walk(
    prefix: str, is_ignored: Callable[[str], object] | None = None, depth: int = -1, is_search: bool = False
) -> Iterator[str]:
    """Yields the paths of the files under `prefix`, relative to it, level by level.

    Links are followed, except those that lead to the root or one of its parents. Inside a top-level folder,
    no folder is entered twice, and a link to a top-level folder is not followed.
    """
    real_root = os.path.realpath(prefix)
    avoided = {real_root, *map(str, Path(real_root).parents)}
    level = [("", real_root, set[str]())]
    while level:
        below = []
        for folder, real, seen in level:
            for entry in _entries(prefix + folder, is_search):
                name = folder + entry.name
                if is_ignored and is_ignored(name):
                    continue
                if not _is_dir(entry):
                    yield name
                    continue
                # Resolving a path takes a system call for each of its parts, so only links are resolved.
                target = os.path.realpath(entry) if entry.is_symlink() else f"{real}{os.sep}{entry.name}"
                if target not in avoided and target not in seen:
                    seen.add(target)
                    below.append((f"{name}/", target, seen if folder else set()))
        if depth == 0:
            return
        if level[0][0] == "":
            avoided |= {target for _, target, _ in below}
        level, depth = below, depth - 1


def _entries(folder: str, is_search: bool = True) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted((entry for entry in entries if not is_junk(entry.name)), key=lambda x: x.name)
    except FileNotFoundError:  # It was deleted after it was listed, as the folder of a failed save is.
        return []
    except PermissionError as error:
        if is_search:
            return []
        raise DataError(f"{folder} cannot be listed: {error.strerror}. Fix that, or pass ignore=.") from None


def _is_dir(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # It is a link to itself.
        return False


def is_pattern(name: str) -> bool:
    """Returns whether a name has wildcards or braces. Stars in the version of a TFDS name do not count."""
    return bool(re.search(r"[*?]|\[.+\]|\{.+\}", name)) and not re.search(r":[\d*]+\.[\d*]+\.[\d*]+$", name)


def files_matching(pattern: str) -> list[Path]:
    """Returns a pattern's files, in the order of its braces and then of the numbers in their names.

    Raises:
        DataError: If any expansion of the braces matches no file, or there are too many expansions.
    """
    expanded = require("braceexpand").braceexpand(os.path.expanduser(pattern), escape=False)  # noqa: PTH111
    globs = list(itertools.islice(expanded, _MAX_BRACE_EXPANSIONS + 1))
    if len(globs) > _MAX_BRACE_EXPANSIONS:
        raise DataError(f"{pattern} names more than the limit of {_MAX_BRACE_EXPANSIONS:,} files. Narrow it.")
    found = {each: sorted(glob.glob(each, recursive=True), key=in_number_order) for each in globs}  # noqa: PTH207
    if missing := [each for each, files in found.items() if not files]:
        more = f" and {len(missing) - 10:,} more" if len(missing) > 10 else ""
        raise DataError(f"No file matches {', '.join(missing[:10])}{more}. Fix the pattern, or fetch them.")
    return list(dict.fromkeys(file_path(file) for files in found.values() for file in files))


def file_path(name: str) -> Path:
    """Resolves only a file's folder, as following a link in Hugging Face's cache would lose its name."""
    path = Path(name).expanduser()
    return path.parent.resolve() / path.name


def in_number_order(text: str) -> list[str]:
    """Returns a sort key that puts "9" before "10"."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", text)]


def composed(name: str) -> str:
    """Returns the name in Unicode's composed form, because macOS and Linux spell accents differently."""
    return unicodedata.normalize("NFC", name)


def folder_of(file: str) -> str:
    """Returns a relative path's folder with its last slash, or "" for a file at the top."""
    return file[: file.rfind("/") + 1]


def name_of(file: str) -> str:
    return file[file.rfind("/") + 1 :]


def stem_of(file: str) -> str:
    name = name_of(file)
    return name.rpartition(".")[0] or name


def suffix_of(file: str) -> str:
    return name_of(file)[len(stem_of(file)) :]


def bare_name(file: Path) -> str:
    """Returns a file's name without its suffix, such as ".tar.gz", if that is one that `load` takes."""
    suffix = next((each for each in SUFFIXES if file.name.lower().endswith(each)), "")
    return file.name[: len(file.name) - len(suffix)]


def is_photo(path: str) -> bool:
    """Returns whether a file is an image, judging by its suffix, or by its content if it has no suffix."""
    return has_photo_suffix(path) or (not _ANY_SUFFIX.search(path) and is_image_file(path))


def has_photo_suffix(name: str) -> bool:
    return name.lower().endswith(PHOTO_SUFFIXES)


def has_image_suffix(name: str) -> bool:
    """Returns whether the name is that of a photo or of a .npy file."""
    return name.lower().endswith((*PHOTO_SUFFIXES, ".npy"))


def is_junk(name: str) -> bool:
    """Returns whether a file or folder is hidden, or is one that an operating system or a tool adds."""
    return name.startswith(".") or name.lower() in _JUNK


def read_text(file: str | Path, encoding: str | None) -> str:
    """Returns a file's text. If `encoding` is None, chardet detects it.

    Raises:
        DataError: If the file is too large, is a Git LFS pointer, or is not text in that encoding.
    """
    path = Path(file)
    if path.stat().st_size > _MAX_TEXT_BYTES:
        raise DataError(f"{file} is larger than the limit of 1 GiB for text. Use Parquet or WebDataset.")
    data = path.read_bytes()
    if data.startswith(LFS_POINTER):
        raise DataError(f"{file}: {IS_LFS_POINTER}.")
    if not encoding:
        choices = (*_ENCODINGS, *_CJK_ENCODINGS)
        encoding = require("chardet").detect(data, max_bytes=len(data) + 1, include_encodings=choices)[
            "encoding"
        ]
        if not str(encoding).lower().startswith(("utf", "ascii")):
            _log.info("%s is read as %s. If that is wrong, pass encoding=.", file, encoding)
    try:
        return data.decode(encoding or "utf-8").removeprefix("\ufeff")
    except UnicodeError as error:
        raise DataError(
            f"{file} is not text in {encoding or 'a known encoding'} ({error}). Pass its encoding=, or save "
            "it as CSV or text in UTF-8."
        ) from None
