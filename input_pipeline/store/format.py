"""Reads and writes a store's manifest, and works out from it where each column's bytes lie.

Both format versions are read. They are described in docs/formats.md.
"""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.hashing import digest_of
from input_pipeline.schema import DataError
from input_pipeline.store.columns import Layout, Section

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
DATA_FILES = f"[0-9]*-{'[0-9a-f]' * 16}.bin"
# Reading a damaged manifest or data file can raise any of these.
DAMAGE_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)

END_DTYPE = np.dtype("<i8")  # of the offset at which a blob ends
CHECKSUM_DTYPE = np.dtype("<u4")
BLOB_KINDS = {"text": "U", "bytes": "S", "blob": "O"}  # Each blob dtype of a manifest, and NumPy's kind.

_SMALL_ROW_BYTES = 512
_RANGE_BYTES = 16 << 10

Manifest = dict[str, Any]


def is_manifest(file: Path) -> bool:
    """Returns whether a file is a store's manifest, even a damaged one, and not a user's manifest.json."""
    if file.name != MANIFEST or not os.access(file, os.R_OK):
        return False
    return any(file.parent.glob(DATA_FILES)) or b'"input_stamp"' in file.read_bytes()


def parsed(text: bytes, place: object) -> Manifest:
    """Parses a manifest, and verifies its version and checksum.

    Args:
        text: The content of the file.
        place: The store's path or address, for messages.

    Raises:
        DataError: If a later release wrote it. A damaged manifest raises one of `DAMAGE_ERRORS` instead.
    """
    manifest = json.loads(text)
    if manifest["version"] not in (1, FORMAT_VERSION):
        raise DataError(
            f"The store {place} has format version {manifest['version']}, but this release reads up to "
            f"version {FORMAT_VERSION}. Upgrade flax-input-pipeline, or prepare the store again."
        )
    if manifest["checksum"] != digest_of({k: v for k, v in manifest.items() if k != "checksum"}):
        raise ValueError("its manifest does not match its checksum")
    return manifest


def as_text(manifest: Manifest) -> bytes:
    """Serializes a manifest as JSON with one line for each key, and adds its checksum."""
    items = (manifest | {"checksum": digest_of(manifest)}).items()
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in items)
    return f"{{\n{lines}\n}}\n".encode()


def damaged(place: object, error: object) -> DataError:
    """Builds the error for a store that cannot be read."""
    return DataError(f"The store {place} is damaged ({error}) and must be prepared again.")


def file_entries(manifest: Manifest) -> list[dict[str, Any]]:
    """Returns the entry of each data file. A file is a column in version 1, and a shard in version 2."""
    entries = manifest["fields"].values() if manifest["version"] == 1 else manifest["shards"]
    return [entry | {"file": Path(entry["file"]).name} for entry in entries]


def is_blob(entry: Mapping[str, Any]) -> bool:
    """Returns whether a column's manifest entry describes byte strings of varying length."""
    return entry["dtype"] in BLOB_KINDS


def rows_per_range(length: int, rows: int) -> int:
    """Returns how many rows of a section share a range, which is the unit that is fetched and checksummed."""
    return 1 if length >= _SMALL_ROW_BYTES * rows else _RANGE_BYTES * rows // max(length, rows)


def layout_of(manifest: Manifest, sizes_of: Callable[[Sequence[str]], Sequence[int]]) -> Layout:
    """Returns where the manifest says that each column's bytes lie.

    Args:
        manifest: A parsed manifest of either version.
        sizes_of: Returns the lengths of the named files. Only version 1, which does not record them, uses it.

    Raises:
        ValueError: If a section's length does not fit its number of rows.
    """
    files, fields = file_entries(manifest), manifest["fields"]
    # Both versions become a table of shape (shards, sections, members of Section).
    if manifest["version"] == 1:
        sizes = sizes_of([entry["file"] for entry in files])
        files = [entry | {"bytes": size} for entry, size in zip(files, sizes, strict=True)]
        rows = np.array([manifest["size"]])
        table = _version_1_table(files, manifest["size"])
    else:
        rows, extents = (np.array([shard[key] for shard in files]) for key in ("rows", "sections"))
        range_counts = -(-rows[:, None] // extents[..., 2])
        file_numbers = np.broadcast_to(np.arange(len(files))[:, None], range_counts.shape)
        table = np.dstack([file_numbers, extents, range_counts.cumsum(axis=1) - range_counts])
    in_order = (Section(*members) for members in np.ascontiguousarray(table.transpose(1, 2, 0)))
    sections = {}
    for name, entry in fields.items():
        first = next(in_order)
        sections[name] = [first, next(in_order)] if is_blob(entry) else [first]
        if (sections[name][-1].lengths != rows * _row_bytes(entry)).any() or first.lengths.min() < 0:
            raise ValueError(f"{files[first.files[0]]['file']} does not hold {rows[0]:,} whole rows")
    return Layout(files, np.r_[0, rows.cumsum()], sections)


def _row_bytes(entry: Mapping[str, Any]) -> int:
    """Returns the size of one row in a column's last section, which for blobs holds the end offsets."""
    dtype = END_DTYPE if is_blob(entry) else np.dtype(entry["dtype"])
    if dtype.hasobject:
        raise ValueError(f"a column cannot have the dtype {dtype}")
    return math.prod(entry["shape"]) * dtype.itemsize


def _version_1_table(columns: Sequence[Mapping[str, Any]], rows: int) -> np.ndarray:
    """Describes version 1's files as a single shard, in which each column has a file of its own."""
    table = []
    for number, entry in enumerate(columns):
        size, ends_size = entry["bytes"], rows * END_DTYPE.itemsize
        extents = [(0, size - ends_size), (size - ends_size, ends_size)] if is_blob(entry) else [(0, size)]
        table += [(number, start, length, rows_per_range(length, rows), 0) for start, length in extents]
    return np.array([table])
