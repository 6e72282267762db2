"""Reads and writes a store's manifest, and works out from it where each column's bytes lie.

The format is described in docs/formats.md. version1.py reads its first version.
"""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.hashing import digest_of
from input_pipeline.schema import DataError, is_extension
from input_pipeline.store.columns import Layout, Section

LATEST_VERSION = 3
MANIFEST = "manifest.json"
DATA_FILES = f"[0-9]*-{'[0-9a-f]' * 16}.bin"
# Reading a damaged manifest or data file can raise any of these.
DAMAGE_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)

END_DTYPE = np.dtype("<i8")  # of the offset at which a blob ends
BLOB_KINDS = {"text": "U", "bytes": "S", "blob": "O"}  # Each blob dtype of a manifest, and NumPy's kind.
TEXTS = "texts"  # The manifest's dtype for a `TextListField`, which is stored as blobs too.
ARRAYS = "arrays"  # The same for a `PerBoxField`. Its entry's "item" is the dtype of the numbers.

_USUAL_VERSION = 2
_SMALL_ROW_BYTES = 512
_RANGE_BYTES = 16 << 10

Manifest = dict[str, Any]


def is_ours(text: bytes) -> bool:
    """Returns whether the content of a manifest.json is a store's, and not a user's."""
    return b'"input_stamp"' in text


def is_manifest(file: Path) -> bool:
    """Returns whether a file is a store's manifest, even a damaged one, and not a user's manifest.json."""
    if file.name != MANIFEST or not os.access(file, os.R_OK):
        return False
    return any(file.parent.glob(DATA_FILES)) or is_ours(file.read_bytes())


def parsed(text: bytes, place: object) -> Manifest:
    """Parses a manifest, and verifies its version and checksum.

    Args:
        text: The content of the file.
        place: The store's path or address, for messages.

    Raises:
        DataError: If a later release wrote it. A damaged manifest raises one of `DAMAGE_ERRORS` instead.
    """
    manifest = json.loads(text)
    if manifest["version"] not in range(1, LATEST_VERSION + 1):
        raise DataError(
            f"The store {place} has format version {manifest['version']}, but this release reads up to "
            f"version {LATEST_VERSION}. Upgrade flax-input-pipeline, or prepare the store again."
        )
    if manifest["checksum"] != digest_of({k: v for k, v in manifest.items() if k != "checksum"}):
        raise ValueError("its manifest does not match its checksum")
    return manifest


def version_for(fields: Mapping[str, Mapping[str, Any]]) -> int:
    """Returns the version of a store whose manifest has these "fields".

    Version 3 only adds dtypes. A store that has none of them stays at 2, so that earlier releases open it.
    """
    dtypes = {entry["dtype"] for entry in fields.values()} - BLOB_KINDS.keys()
    has_new_dtype = bool(dtypes & {TEXTS, ARRAYS}) or any(is_extension(np.dtype(dtype)) for dtype in dtypes)
    return LATEST_VERSION if has_new_dtype else _USUAL_VERSION


def as_text(manifest: Manifest) -> bytes:
    """Serializes a manifest as JSON with one line for each key, and adds its checksum."""
    items = (manifest | {"checksum": digest_of(manifest)}).items()
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in items)
    return f"{{\n{lines}\n}}\n".encode()


def damaged(place: object, error: object) -> DataError:
    """Builds the error for a store that cannot be read."""
    return DataError(f"The store {place} is damaged ({error}) and must be prepared again.")


def is_blob(entry: Mapping[str, Any]) -> bool:
    """Returns whether a column's manifest entry describes byte strings of varying length."""
    return entry["dtype"] in BLOB_KINDS or entry["dtype"] in (TEXTS, ARRAYS)


def rows_per_range(length: int, rows: int) -> int:
    """Returns how many rows of a section share a range, which is the unit that is fetched and checksummed."""
    return 1 if length >= _SMALL_ROW_BYTES * rows else _RANGE_BYTES * rows // max(length, rows)


def layout_of(manifest: Manifest) -> Layout:
    """Returns where a manifest of version 2 or later says that each column's bytes lie."""
    files = [shard | {"file": Path(shard["file"]).name} for shard in manifest["shards"]]
    rows, extents = (np.array([shard[key] for shard in files]) for key in ("rows", "sections"))
    range_counts = -(-rows[:, None] // extents[..., 2])
    file_numbers = np.broadcast_to(np.arange(len(files))[:, None], range_counts.shape)
    table = np.dstack([file_numbers, extents, range_counts.cumsum(axis=1) - range_counts])
    return checked_layout(manifest, files, rows, table, has_checksums=True)


def checked_layout(
    manifest: Manifest,
    files: list[dict[str, Any]],
    rows: np.ndarray,
    table: np.ndarray,
    *,
    has_checksums: bool,
) -> Layout:
    """Builds a layout.

    Args:
        manifest: The store's manifest.
        files: The entry of each file.
        rows: The number of rows in each shard.
        table: The sections, in an array of shape (shards, sections, members of `Section`).
        has_checksums: As in `Layout`.

    Raises:
        ValueError: If a section's length does not fit its number of rows.
    """
    in_order = (Section(*members) for members in np.ascontiguousarray(table.transpose(1, 2, 0)))
    sections = {}
    for name, entry in manifest["fields"].items():
        first = next(in_order)
        sections[name] = [first, next(in_order)] if is_blob(entry) else [first]
        if (sections[name][-1].lengths != rows * _row_bytes(entry)).any() or first.lengths.min() < 0:
            raise ValueError(f"{files[first.files[0]]['file']} does not hold {rows[0]:,} whole rows")
    return Layout(files, np.r_[0, rows.cumsum()], sections, has_checksums)


def _row_bytes(entry: Mapping[str, Any]) -> int:
    """Returns the size of one row in a column's last section, which for blobs holds the end offsets."""
    if is_blob(entry):
        return END_DTYPE.itemsize
    dtype = np.dtype(entry["dtype"])
    if dtype.hasobject:
        raise ValueError(f"a column cannot have the dtype {dtype}")
    return math.prod(entry["shape"]) * dtype.itemsize
