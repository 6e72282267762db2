"""A store is a folder that holds `manifest.json` and one or more shards.

A store in the cache is at `CACHE/stores/NAME/SPLIT-HASH/`. The hash covers the input's location and options,
and for your own files also the version of the reader. A saved store is wherever `Source.save` or
`prepare --out` put it. A reader rejects a format version that it does not know.

**The manifest** is a JSON object with these keys:

| Key | Holds |
|---|---|
| `version` | The format version, 2 or 3 |
| `name`, `origin`, `generated` | The attributes of `Info` with those names |
| `size` | The number of rows |
| `input_stamp` | A hash of the input files' names, sizes and times |
| `digest` | A hash of the content, without paths or times. A copy keeps the digest of its source |
| `label_names` | The class names of each label field |
| `num_classes` | The number of classes, if they have no names |
| `skipped` | The rows that are only placeholders, each with the reason |
| `fields` | For each column, the `shape` of one row, its NumPy `dtype`, and sometimes `bounds` |
| `shards` | An entry for each shard, in order |
| `checksum` | The SHA-256 of a JSON list that holds the rest of the manifest, with sorted keys |

These keys are optional:

| Key | Holds |
|---|---|
| `labels_digest` | In a copy of an `as_source` object, the hash of that object's labels |
| `pixel_range` | The values of black and white |
| `label_column` | The table's column that `label` was read from |
| `group` | The field whose values a held-out split never divides, or an empty string for none |
| `roles` | The role of each field that has one, other than `image` |
| `category_ids` | In version 3, COCO's id for each class of boxes |

A role is `label_map`, `image`, `value_map` or `tensor`. Version 3 adds `boxes`, `box_labels`, `keypoints` and
`per_box`. A column with one integer in each row has `bounds`, which are its smallest and largest values.
Skipped rows keep their places so that slices select the same examples as the publisher's do. The digest
hashes each column as the single file that version 1 kept, so it does not depend on the sharding.

**Shards.** A shard is the file `NUMBER-HASH.bin`, where the hash is the XXH3-64 of its content. It holds
consecutive rows of every column. Each column is a *section* that starts at a multiple of 64 bytes, and the
sections are in the order of `fields`. A section holds its rows in C order, with no header.

A column of the dtype `blob` has two sections. The first holds the byte strings end to end. The second holds a
little-endian int64 for the offset at which each one ends. The dtypes `text` (UTF-8) and `bytes` are blobs
that are read as strings.

| Key of a shard's entry | Holds |
|---|---|
| `file`, `rows`, `bytes` | The file's name, its number of rows, and its size |
| `sections` | For each section, `[offset, length, rows in a range]` |
| `checks` | `[offset, length, checksum]` of the table of checksums that ends the file |

A store of encoded images has about 32 shards, each of at most about 1 GiB. Arrays are read fastest from one
file, so their shards hold up to 2 GiB. `prepare --out` and `Source.map` divide arrays into smaller shards.

**Checksums.** A *range* is the unit that is fetched and verified. It is one row, or about 16 KiB of rows if
they are smaller than 512 bytes. Its checksum is the low 32 bits of its XXH3-64. The table at the end of a
shard holds the checksum of each range in turn, as a little-endian uint32.

Opening a store on a disk verifies the manifest and the lengths of the files. Each range is verified the first
time that a source reads it, and tracking this takes one byte of memory for each row of each column.
`python -m input_pipeline check` verifies every range. Bytes from a bucket are verified as they arrive.

**Encoded images** have three columns. `image` and `photo/path` are blobs. `photo/form` holds four int32
values: the upright height, the upright width, the EXIF orientation, and the offset in the blob at which the
JPEG index starts. The last value is 0 for a JPEG without an index, and -1 for a file that another library
decodes. The bytes before the index are the file's own, with an end marker added if a JPEG lacked one. The
`bounds` of `photo/form` are the smallest and the largest `[height, width]`.

A paired image or label map called NAME that belongs to encoded images has three such columns too: `NAME`,
`NAME/photo/path` and `NAME/photo/form`. A label map's form ends in -3, and its blob is run-length encoded.
The blob starts with a uint32 for each row of pixels, and one more, that counts the runs before that row. Each
run's length and label follow, as uint16. All of these are little-endian.

In the cache only, a table that names one image in several rows has the column `photo/row`. It gives the first
row with that image, and the image is empty in the other rows. To read such a store completely, load the
table, not the store's folder.

**Version 3** is version 2 with more values for a column's `dtype`. A store is written as version 3 only if it
uses one of them. Release 0.2 cannot read version 3, and asks to be upgraded.

- `texts`: Each row is a blob with any number of strings, such as an image's captions. Each string is in
  UTF-8, and is followed by the byte 0xFF. A lone surrogate takes three bytes, like any other code point in
  its range.
- `arrays`: Each row is a blob with a value for each of an image's boxes. The column's `item` gives the dtype
  of the numbers. Its `shape` starts with null, and its `bounds` are the smallest and the largest number of
  boxes.
- `bfloat16`, `float8_e4m3fn`, `int4`, or another name from `ml_dtypes`: Each row holds little-endian numbers
  of that type. A number of fewer than 8 bits takes one byte.

**Writing.** A writer holds the file `.lock` and works in the folder `.unfinished-store/`, both of which are
inside the store's folder. A file in `.unfinished-store/` records each finished shard. The manifest is written
last, so a single step replaces one whole store with another, both on a disk and in a bucket. A bucket keeps
the old shards.

`prepare --out` writes the shards of every split first, and then their manifests. While it writes the
manifests, the JSON file `.unfinished-splits` lies beside the splits' folders. It maps each split to the
SHA-256 of the manifest that is being replaced, or to null for a new split. Loading raises `DataError` as long
as any split still has that old manifest.
"""

# This module reads and writes the manifest, and works out from it where each column's bytes lie.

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
