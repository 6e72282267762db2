"""The one way that a file gets its name: whole, on the disk, and in a single step."""

import contextlib
import glob
import math
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import platformdirs

from input_pipeline.schema import DataError

# Where a user's files are looked for, and where our own go.


StrPath = str | os.PathLike[str]

_SEARCH_DEPTH = 4
_COMMON_PARENTS = ("data", "download", "manual", "raw", "keras", "torch")


def default_data_dir() -> str:
    return os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"


def cache_folder() -> Path:
    chosen = os.environ.get("INPUT_PIPELINE_CACHE") or platformdirs.user_cache_dir("input_pipeline")
    return Path(chosen).expanduser().resolve()


def matching(folder: Path, pattern: str) -> list[Path]:
    """Sorted, less broken links. Python 3.11's `Path.glob` fails if a writer removes a folder under it."""
    names = glob.glob(pattern, root_dir=folder, include_hidden=True)  # noqa: PTH207
    return sorted(filter(Path.exists, (folder / name for name in names)))


def likely_folders(root: Path, hints: Sequence[str]) -> Iterator[Path]:
    """`root`, then the folders below it whose names hold a hint, nearest first.

    Following hints alone keeps the search instant beside a folder of a million photos.
    """
    level = [root]
    for _ in range(_SEARCH_DEPTH + 1):
        yield from level
        level = [child for folder in level for child in _children(folder, (*hints, *_COMMON_PARENTS))]


def _children(folder: Path, hints: Sequence[str]) -> list[Path]:
    try:
        named = [child for child in folder.iterdir() if any(hint in child.name.lower() for hint in hints)]
    except OSError:  # missing, or somebody else's
        return []
    return sorted(child for child in named if os.access(child, os.R_OK | os.X_OK) and child.is_dir())


# Finding out that something will not fit before writing it.


_MOST_IN_SAMPLE, _ROWS_PER_SAMPLED = 64, 8


def spread_rows(size: int) -> range:
    """A few rows from all over, to judge the size of the rest by."""
    return range(0, size, max(size // _MOST_IN_SAMPLE, _ROWS_PER_SAMPLED))


def free_bytes(folder: Path) -> float:
    """`folder` must exist. Some network mounts report no size at all, and are trusted."""
    total, _, free = shutil.disk_usage(folder)
    return free if total else math.inf


def check_room(folder: Path, needed: int, what: str, *, has_photos: bool = False) -> None:
    if needed > (free := free_bytes(folder)):
        in_cache = folder.is_relative_to(cache_folder())
        elsewhere = "set INPUT_PIPELINE_CACHE to" if in_cache else "choose"
        shrink = " A smaller store_size also makes photos take less." if has_photos else ""
        raise DataError(
            f"{what} needs about {in_words(needed)}, but the disk of {folder} has {in_words(free)} free. "
            f"Free some space, or {elsewhere} a folder on a larger disk.{shrink}"
        )


def in_words(size: float) -> str:
    unit, name = (1e9, "GB") if size >= 1e9 else (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    return f"{size / unit:,.1f} {name}"


# The one way that a file gets its name: whole, on the disk, and in a single step.


UNFINISHED = f".{'[0-9a-f]' * 32}.partial"  # matches what a killed `replacing` leaves


@contextlib.contextmanager
def unfinished_name(folder: Path) -> Iterator[Path]:
    """Gives a name that is nobody else's to write to, and leaves no file under it."""
    partial = folder / f".{uuid.uuid4().hex}.partial"
    try:
        yield partial
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives such a name. If the block ends well, that file becomes `path`."""
    with unfinished_name(path.parent) as partial:
        yield partial
        put_in_place(partial, path)


def put_in_place(file: Path, path: Path) -> None:
    """Without the sync, a power cut could leave the new name over blocks that were never written."""
    with file.open("r+b") as handle:
        os.fsync(handle.fileno())
    file.replace(path)
