"""Where a user's files are looked for, and where our own go."""

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import platformdirs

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
