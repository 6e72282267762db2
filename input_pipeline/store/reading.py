"""Opens a store: builds its columns and its `Info` from the manifest, and checks its files for damage."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from input_pipeline.schema import KINDS, DataError, Field, Info, checked_range
from input_pipeline.store.columns import (
    Column,
    Layout,
    MappedFiles,
    PhotoColumn,
    Section,
    TextColumn,
    photo_columns,
)
from input_pipeline.store.format import (
    BLOB_KINDS,
    DAMAGE_ERRORS,
    END_DTYPE,
    MANIFEST,
    Manifest,
    damaged,
    file_entries,
    layout_of,
    parsed,
)
from input_pipeline.store.shards import is_intact


class Store(NamedTuple):
    columns: Mapping[str, Column]
    info: Info
    digest: str


class Files(Protocol):
    """Makes columns over a store's files. `MappedFiles` does so for a disk, and `Remote` for a bucket."""

    def array(self, section: Section, field: Field) -> Column: ...

    def blobs(self, section: Section, ends: Column) -> Column: ...


def open_store(path: Path, *, stamp: str | None = None) -> Store:
    """Opens a local store. If a writer replaces it meanwhile, the new one is opened.

    Args:
        path: The store's folder.
        stamp: If given, the stamp of the input that the store must have been made from.

    Raises:
        DataError: If the store is damaged, or was made from another input.
    """
    revision = _revision(path)
    try:
        manifest = parsed((path / MANIFEST).read_bytes(), path)
        if stamp is not None and stamp != manifest["input_stamp"]:
            raise DataError(f"The input of the store {path} has changed.")
        layout = layout_of(manifest, lambda names: [(path / name).stat().st_size for name in names])
        return store_of(path, manifest, layout, MappedFiles(path, layout))
    except DAMAGE_ERRORS as error:
        if isinstance(error, FileNotFoundError) and _is_replaced(path, revision):
            return open_store(path, stamp=stamp)
        raise damaged(path, error) from error


def store_of(path: Path, manifest: Manifest, layout: Layout, files: Files) -> Store:
    """Returns the store that a manifest describes, with columns that read from `files`."""
    columns = _columns(manifest, layout, files)
    fields = {name: column.field for name, column in columns.items()}
    for name, role in manifest.get("roles", {}).items():
        fields[name] = fields[name].as_kind(KINDS[role])
    label_names = manifest["label_names"]
    info = Info(
        manifest["name"],
        fields,
        len(label_names["label"]) if "label" in label_names else manifest["num_classes"],
        label_names,
        origin=manifest["origin"],
        generated=manifest["generated"],
        skipped={int(row): file for row, file in manifest["skipped"].items()},
        store=path,
        pixel_range=checked_range(manifest.get("pixel_range")),
        label_column=manifest.get("label_column"),
        group=manifest.get("group"),
    )
    return Store(columns, info, manifest["digest"])


def _columns(manifest: Manifest, layout: Layout, files: Files) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    for name, entry in manifest["fields"].items():
        rows, *ends = layout.sections[name]
        if ends:
            blobs = files.blobs(rows, files.array(ends[0], Field((), END_DTYPE)))
            dtype = np.dtype(BLOB_KINDS[entry["dtype"]])
            columns[name] = blobs if dtype.hasobject else TextColumn(blobs, dtype)
        else:
            columns[name] = files.array(rows, Field(tuple(entry["shape"]), np.dtype(entry["dtype"])))
        columns[name].bounds = entry.get("bounds")
    for name, forms, paths in map(photo_columns, manifest["fields"]):
        if forms in columns:
            columns[name] = PhotoColumn(columns[name], columns.pop(forms), columns.pop(paths))
    return columns


def damaged_files(path: Path) -> list[str]:
    """Reads the whole of a store that opens, and returns the names of the files that fail their checksums."""
    revision = _revision(path)
    entries = file_entries(parsed((path / MANIFEST).read_bytes(), path))
    try:
        return [entry["file"] for entry in entries if not is_intact(path / entry["file"], entry)]
    except FileNotFoundError:
        if not _is_replaced(path, revision):
            raise
        return damaged_files(path)


def _revision(path: Path) -> tuple[int, int] | None:
    """Returns a value that differs after every write of the store, even one that restores its content."""
    with contextlib.suppress(OSError):
        status = (path / MANIFEST).stat()
        return status.st_ino, status.st_mtime_ns
    return None


def _is_replaced(path: Path, revision: tuple[int, int] | None) -> bool:
    """Returns whether a writer has replaced the manifest. It deletes the old data files just afterwards."""
    return _revision(path) not in (revision, None)
