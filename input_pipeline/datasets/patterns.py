"""The kinds of files that `load` reads, and the files that a pattern stands for."""

import glob
import itertools
import os
import re
from pathlib import Path

from input_pipeline.base.errors import DataError
from input_pipeline.base.packages import require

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
