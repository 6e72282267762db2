"""Release 0.1 wrote stores of version 1. They can still be opened and streamed without converting them.

The manifest has no `shards` and no `bounds`. Instead, each entry of `fields` has a `file` that holds that
column's sections end to end, and the `sha256` of that file.

Byte ranges have no checksums in this version. Altered bytes are therefore noticed only by
`python -m input_pipeline check`, and when the store is copied from a bucket.

`python -m input_pipeline prepare OLD --out NEW` converts a store to version 2, and keeps its digest. Release
0.1 cannot read version 2.
"""

# The manifest records neither the files' lengths nor the bounds of the images' sizes, so this module works
# them out. reading.py hands it every store of this version.

import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.io.resources import ranges
from input_pipeline.store.columns import FORM, Column, Layout
from input_pipeline.store.format import END_DTYPE, Manifest, checked_layout, is_blob, rows_per_range

VERSION = 1

_SIZES_PER_READ = 1 << 16


def layout_of(manifest: Manifest, sizes_of: Callable[[Sequence[str]], Sequence[int]]) -> Layout:
    """Describes the files as a single shard. `sizes_of` returns the lengths of the named files."""
    rows = manifest["size"]
    files = [entry | {"file": Path(entry["file"]).name} for entry in manifest["fields"].values()]
    sections = []
    for number, size in enumerate(sizes_of([entry["file"] for entry in files])):
        files[number]["bytes"] = size
        ends_size = rows * END_DTYPE.itemsize
        extents = [(0, size)]
        if is_blob(files[number]):
            extents = [(0, size - ends_size), (size - ends_size, ends_size)]
        sections += [(number, start, length, rows_per_range(length, rows), 0) for start, length in extents]
    return checked_layout(manifest, files, np.array([rows]), np.array([sections]), has_checksums=False)


def describes(entry: Mapping[str, Any]) -> bool:
    """Returns whether a file's entry in a layout is of this version."""
    return "sha256" in entry


def is_intact(file: Path, entry: Mapping[str, Any]) -> bool:
    """Returns whether a whole file matches the SHA-256 in its entry."""
    with file.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest() == entry["sha256"]


def complete(columns: Mapping[str, Column], ends: Mapping[str, Column], layout: Layout) -> None:
    """Works out from the columns what the manifest leaves out.

    Args:
        columns: The stored columns. That of the photos' forms gets its bounds.
        ends: The end offsets of each column of blobs.
        layout: The store's layout.

    Raises:
        ValueError: If a file of blobs has the wrong length, which its last end offset reveals.
    """
    for name, offsets in ends.items():
        blobs = layout.sections[name][0]
        if offsets.read(np.array([len(offsets) - 1]))[0] != blobs.lengths[0]:
            file = layout.files[blobs.files[0]]["file"]
            raise ValueError(f"{file} does not hold {len(offsets):,} whole rows")
    if FORM in columns:
        columns[FORM].bounds = _size_bounds(columns[FORM])


def _size_bounds(forms: Column) -> list[list[int]] | None:
    """Returns two sizes that are equal only if all the photos have that size. It reads until two differ."""
    first = None
    for rows in ranges(len(forms), _SIZES_PER_READ):
        sizes = forms.read(np.asarray(rows))[:, :2]
        sizes = sizes[sizes[:, 0] > 0]  # A skipped file has no size.
        if len(sizes):
            first = first or sizes[0].tolist()
            others = sizes[(sizes != first).any(axis=1)]
            if len(others):
                return [first, others[0].tolist()]
    return [first, first] if first else None
