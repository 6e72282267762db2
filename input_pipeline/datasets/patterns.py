"""The files that a path, a pattern or a folder stands for."""

import glob
import itertools
import os
import re
from pathlib import Path

from input_pipeline.base.errors import DataError
from input_pipeline.base.packages import require
from input_pipeline.datasets import folder_tree as tree

LISTS = (".csv", ".tsv", ".jsonl", ".ndjson")
PARQUET, ARRAYS = (".parquet", ".pq"), (".npz", ".npy")
TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
ARCHIVES = (".zip", *TARS)
SUFFIXES = (*LISTS, *PARQUET, *ARRAYS, *ARCHIVES)
SUBMISSIONS = re.compile(r"submission|prediction", re.IGNORECASE)  # lists that are no data

_MOST_IN_BRACES = 1_000_000
_MOST_PICTURES_BESIDE_DATA = 8  # such as a README's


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
        raise DataError(f"No file matches {', '.join(missing[:10])}{more}. Mend the pattern, or fetch them.")
    return list(dict.fromkeys(file_path(file) for files in found.values() for file in files))


def file_path(name: str) -> Path:
    """A link to a file is not followed: in Hugging Face's cache, that would lose its name."""
    return (path := Path(name).expanduser()).parent.resolve() / path.name


def data_files_in(folder: Path) -> list[Path]:
    """Its files of our other formats, unless it is a folder of photos that such files have strayed into."""
    photos, files = [], []
    for file in tree.glance(folder):
        if tree.is_photo(file):
            photos.append(Path(file))
            if (
                len(photos) > _MOST_PICTURES_BESIDE_DATA
                or len({each.parent for each in photos} - {folder}) > 1
            ):
                return []
        elif file.lower().endswith((*PARQUET, *ARRAYS, *ARCHIVES)):
            files.append(file)
    paths = [Path(file) for file in sorted(files, key=in_number_order)]
    if photos:
        paths = [path for path in paths if path.name.lower().endswith((*PARQUET, *TARS))]
    return paths if _bytes_in(paths) >= _bytes_in(photos) else []


def _bytes_in(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.exists())


def in_number_order(text: str) -> list[str]:
    """A key that puts "9" before "10"."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", text)]


def bare_name(file: Path) -> str:
    suffix = next((each for each in SUFFIXES if file.name.lower().endswith(each)), "")
    return file.name[: len(file.name) - len(suffix)]
