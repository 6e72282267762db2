"""A store's manifest, in either version, and where it says that each column's bytes lie.

The formats are described in docs/formats.md.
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
SIGNS_OF_DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)

END, CHECK = np.dtype("<i8"), np.dtype("<u4")
BLOB_KINDS = {"text": "U", "bytes": "S", "blob": "O"}

_LEAST_ALONE, _RANGE_BYTES = 512, 16 << 10

Manifest = dict[str, Any]


def is_manifest(file: Path) -> bool:
    """Whether it is a store's, even a damaged one. A user's folder may have a manifest.json too."""
    if file.name != MANIFEST or not os.access(file, os.R_OK):
        return False
    return any(file.parent.glob(DATA_FILES)) or b'"input_stamp"' in file.read_bytes()


def parsed(text: bytes, place: object) -> Manifest:
    """Raises one of SIGNS_OF_DAMAGE, or DataError for a later release's."""
    manifest = json.loads(text)
    if manifest["version"] not in (1, FORMAT_VERSION):
        raise DataError(
            f"The store {place} has format version {manifest['version']}, but this release reads up to "
            f"version {FORMAT_VERSION}. Upgrade flax-input-pipeline, or prepare it again."
        )
    if manifest["checksum"] != digest_of({k: v for k, v in manifest.items() if k != "checksum"}):
        raise ValueError("its manifest does not match its checksum")
    return manifest


def as_text(manifest: Manifest) -> bytes:
    """With its checksum, and a line for each key."""
    items = (manifest | {"checksum": digest_of(manifest)}).items()
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in items)
    return f"{{\n{lines}\n}}\n".encode()


def damaged(place: object, error: object) -> DataError:
    return DataError(f"The store {place} is damaged ({error}) and must be prepared again.")


def files_of(manifest: Manifest) -> list[dict[str, Any]]:
    """Their entries. In version 1 a file is a column, and in version 2 a shard."""
    entries = manifest["fields"].values() if manifest["version"] == 1 else manifest["shards"]
    return [entry | {"file": Path(entry["file"]).name} for entry in entries]


def rows_per_range(length: int, rows: int) -> int:
    """A range is what is fetched and checked as one. Small rows share theirs."""
    return 1 if length >= _LEAST_ALONE * rows else _RANGE_BYTES * rows // max(length, rows)


def layout_of(manifest: Manifest, sizes_of: Callable[[Sequence[str]], Sequence[int]]) -> Layout:
    """Version 1 does not say how long its files are, so for that `sizes_of` is asked."""
    files, fields = files_of(manifest), manifest["fields"]
    if manifest["version"] == 1:
        sizes = sizes_of([entry["file"] for entry in files])
        files = [entry | {"bytes": size} for entry, size in zip(files, sizes, strict=True)]
        rows, table = np.array([manifest["size"]]), _as_one_shard(files, manifest["size"])
    else:
        rows, places = (np.array([shard[key] for shard in files]) for key in ("rows", "sections"))
        ranges = -(-rows[:, None] // places[..., 2])
        numbers = np.broadcast_to(np.arange(len(files))[:, None], ranges.shape)
        table = np.dstack([numbers, places, ranges.cumsum(axis=1) - ranges])
    each = (Section(*members) for members in np.ascontiguousarray(table.transpose(1, 2, 0)))
    sections = {name: [next(each) for _ in range(1 + is_blob(entry))] for name, entry in fields.items()}
    for name, own in sections.items():
        if (own[-1].lengths != rows * _width(fields[name])).any() or own[0].lengths.min() < 0:
            raise ValueError(f"{files[own[0].files[0]]['file']} does not hold {rows[0]:,} whole rows")
    return Layout(files, np.r_[0, rows.cumsum()], sections)


def is_blob(field: Mapping[str, Any]) -> bool:
    return field["dtype"] in BLOB_KINDS


def _width(field: Mapping[str, Any]) -> int:
    """Of a row in its last section."""
    dtype = END if is_blob(field) else np.dtype(field["dtype"])
    if dtype.hasobject:
        raise ValueError(f"{dtype} is no column's type")
    return math.prod(field["shape"]) * dtype.itemsize


def _as_one_shard(columns: Sequence[Mapping[str, Any]], rows: int) -> np.ndarray:
    table = []
    for number, entry in enumerate(columns):
        ends = rows * END.itemsize * is_blob(entry)
        places = [(0, entry["bytes"] - ends), (entry["bytes"] - ends, ends)][: 1 + is_blob(entry)]
        table += [(number, start, length, rows_per_range(length, rows), 0) for start, length in places]
    return np.array([table])
