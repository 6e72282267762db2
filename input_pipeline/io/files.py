"""Works with local files: finds a user's data, checks for free space, and writes files atomically."""

import contextlib
import errno
import glob
import math
import os
import shutil
import stat
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import platformdirs

from input_pipeline.schema import DataError

StrPath = str | os.PathLike[str]

TEMPORARY_FILES = f".{'[0-9a-f]' * 32}.partial"  # Matches what `temporary_path` leaves if it is killed.

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_PRIVATE = 0o700
_SEARCH_DEPTH = 4
_COMMON_PARENTS = ("data", "download", "manual", "raw", "keras", "torch")
_SAMPLE_SIZE, _MIN_SAMPLE_STEP = 64, 8


def default_data_dir() -> str:
    """Returns the folder in which named data sets are looked for. It is the same as TFDS's."""
    return os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"


def cache_folder(part: str = "") -> Path:
    """Returns the folder for this library's own files, or one of its parts, such as "stores".

    A part holds copies of the user's data, so this creates it, and closes it to other users. The folder above
    it is left as it is, because the user may have chosen one that holds other things.
    """
    chosen = os.environ.get("INPUT_PIPELINE_CACHE") or platformdirs.user_cache_dir("input_pipeline")
    folder = Path(chosen).expanduser().resolve() / part
    if part:
        with contextlib.suppress(OSError):  # A read-only cache can still be read. Writing to it reports that.
            folder.mkdir(_PRIVATE, parents=True, exist_ok=True)
            if stat.S_IMODE(folder.stat().st_mode) & (stat.S_IRWXG | stat.S_IRWXO):
                folder.chmod(_PRIVATE)
    return folder


def matching(folder: Path, pattern: str) -> list[Path]:
    """Returns the sorted paths under a folder that match a glob pattern, without broken links."""
    # Python 3.11's `Path.glob` would fail if a writer removed a subfolder meanwhile.
    names = glob.glob(pattern, root_dir=folder, include_hidden=True)  # noqa: PTH207
    return sorted(filter(Path.exists, (folder / name for name in names)))


def likely_folders(root: Path, hints: Sequence[str]) -> Iterator[Path]:
    """Yields `root`, and then the folders below it whose names contain a hint, nearest first.

    Common names such as "data" count as hints too. Following only those keeps the search fast, even beside a
    folder of a million photos.
    """
    level = [root]
    for _ in range(_SEARCH_DEPTH + 1):
        yield from level
        level = [child for folder in level for child in _subfolders(folder, (*hints, *_COMMON_PARENTS))]


def _subfolders(folder: Path, hints: Sequence[str]) -> list[Path]:
    try:
        named = [child for child in folder.iterdir() if any(hint in child.name.lower() for hint in hints)]
    except OSError:  # The folder is missing, or belongs to somebody else.
        return []
    return sorted(child for child in named if os.access(child, os.R_OK | os.X_OK) and child.is_dir())


def spread_rows(size: int) -> range:
    """Returns a few evenly spaced rows, from which to estimate the size of all the rows."""
    return range(0, size, max(size // _SAMPLE_SIZE, _MIN_SAMPLE_STEP))


def free_bytes(folder: Path) -> float:
    """Returns the free space for an existing folder, or infinity on a network mount that reports no size."""
    total, _, free = shutil.disk_usage(folder)
    return free if total else math.inf


def check_space(folder: Path, needed: int, what: str, *, has_photos: bool = False) -> None:
    """Raises DataError if something will not fit on a folder's disk.

    Args:
        folder: The existing folder that will be written to.
        needed: About how many bytes will be written.
        what: The subject of the error message, such as "The store PATH".
        has_photos: Whether the message should suggest a smaller `store_size`.
    """
    free = free_bytes(folder)
    if needed > free:
        hint = " A smaller store_size also makes photos take less space." if has_photos else ""
        raise DataError(
            f"{what} needs about {format_bytes(needed)}, but the disk of {folder} has {format_bytes(free)} "
            f"free. Free some space, or {_how_to_move(folder)} a folder on a larger disk.{hint}"
        )


@contextlib.contextmanager
def explaining_write_errors(action: str, folder: Path) -> Iterator[None]:
    """Turns an OSError into a DataError whose advice fits the cause.

    Args:
        action: What the block does, to follow "Could not".
        folder: The local folder that it writes to.
    """
    try:
        yield
    except OSError as error:
        advice = ""
        if error.errno in DISK_FULL:
            advice = f" Free some space, or {_how_to_move(folder)} a folder on a larger disk."
        elif isinstance(error.filename, str | Path):
            file = Path(error.filename)
            if file.is_relative_to(folder) or folder.is_relative_to(file):  # The input may be at fault too.
                advice = f" That folder cannot be written to, so {_how_to_move(folder)} another."
        raise DataError(f"Could not {action}: {error}.{advice}") from error


def _how_to_move(folder: Path) -> str:
    return "set INPUT_PIPELINE_CACHE to" if folder.is_relative_to(cache_folder()) else "choose"


def format_bytes(size: float) -> str:
    """Formats a number of bytes, such as "1.5 GB"."""
    if size >= 1e9:
        return f"{size / 1e9:,.1f} GB"
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:,.1f} kB"


@contextlib.contextmanager
def temporary_path(folder: Path) -> Iterator[Path]:
    """Yields a unique path in the folder, and afterwards deletes any file that is still there."""
    partial = folder / f".{uuid.uuid4().hex}.partial"
    try:
        yield partial
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to. If the block succeeds, that file atomically becomes `path`."""
    with temporary_path(path.parent) as partial:
        yield partial
        put_in_place(partial, path)


def put_in_place(file: Path, path: Path) -> None:
    """Syncs a file to the disk, and then atomically renames it to `path`.

    Without the sync, a power cut could leave the new name over blocks that were never written.
    """
    with file.open("r+b") as handle:
        os.fsync(handle.fileno())
    file.replace(path)
