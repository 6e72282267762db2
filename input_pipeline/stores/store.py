"""Opening prepared examples on disk, which are memory-mapped.

The format is described in docs/formats.md.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from input_pipeline.base.errors import DataError
from input_pipeline.base.hashing import digest_of
from input_pipeline.base.schema import Info, Role, checked_range
from input_pipeline.stores.column_files import COLUMN_FILES, open_columns
from input_pipeline.stores.columns import Column, PhotoColumn

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_SIGNS_OF_DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)


class Store(NamedTuple):
    columns: Mapping[str, Column]
    info: Info
    digest: str


def is_manifest(file: Path) -> bool:
    """Whether it is a store's, even a damaged one. A user's folder may have a manifest.json too."""
    if file.name != MANIFEST or not os.access(file, os.R_OK):
        return False
    return any(file.parent.glob(COLUMN_FILES)) or b'"input_stamp"' in file.read_bytes()


def open_store(path: Path, *, stamp: str | None = None) -> Store:
    edition = _edition(path)
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest["version"] != FORMAT_VERSION:
            raise DataError(
                f"The store {path} has format version {manifest['version']}, but this release reads "
                f"version {FORMAT_VERSION}. Upgrade flax-input-pipeline, or prepare it again."
            )
        if manifest.pop("checksum") != digest_of(manifest):
            raise ValueError("its manifest does not match its checksum")
        if stamp is not None and stamp != manifest["input_stamp"]:
            raise DataError(f"The input of the store {path} has changed.")
        columns, names = open_columns(path, manifest["fields"], manifest["size"]), manifest["label_names"]
        info = Info(
            manifest["name"],
            {name: column.field for name, column in columns.items()},
            len(names["label"]) if "label" in names else manifest["num_classes"],
            names,
            origin=manifest["origin"],
            generated=manifest["generated"],
            encoded=isinstance(columns.get("image"), PhotoColumn),
            skipped={int(row): file for row, file in manifest["skipped"].items()},
            store=path,
            roles={"image": Role.IMAGE} | {k: Role(v) for k, v in manifest.get("roles", {}).items()},
            pixel_range=checked_range(manifest.get("pixel_range")),
        )
        return Store(columns, info, manifest["digest"])
    except _SIGNS_OF_DAMAGE as error:
        if isinstance(error, FileNotFoundError) and _is_replaced(path, edition):
            return open_store(path, stamp=stamp)
        raise DataError(f"The store {path} is damaged ({error}) and must be prepared again.") from error


def _edition(path: Path) -> tuple[int, int] | None:
    """It differs after every write, even one that brings the same content back."""
    with contextlib.suppress(OSError):
        status = (path / MANIFEST).stat()
        return status.st_ino, status.st_mtime_ns
    return None


def _is_replaced(path: Path, edition: tuple[int, int] | None) -> bool:
    """A writer deletes the old columns just after it has replaced the manifest."""
    return _edition(path) not in (edition, None)


def damaged_files(path: Path) -> list[str]:
    """Reads all of a store that opens, and names the files that are not as they were written."""

    def sha256(name: str) -> str:
        with (path / Path(name).name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    edition = _edition(path)
    entries = json.loads((path / MANIFEST).read_bytes())["fields"].values()
    try:
        return [entry["file"] for entry in entries if sha256(entry["file"]) != entry["sha256"]]
    except FileNotFoundError:
        if not _is_replaced(path, edition):
            raise
        return damaged_files(path)
