"""Opens a store: builds its columns and its `Info` from the manifest, and checks its files for damage."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from input_pipeline.hashing import digest_of
from input_pipeline.io.paths import AnyPath
from input_pipeline.schema import KINDS, DataError, Field, Info, PerBoxField, checked_range
from input_pipeline.store import version1
from input_pipeline.store.columns import (
    Column,
    Layout,
    MappedFiles,
    PerBoxColumn,
    PhotoColumn,
    Section,
    TextColumn,
    TextListColumn,
    photo_columns,
)
from input_pipeline.store.format import (
    ARRAYS,
    BLOB_KINDS,
    DAMAGE_ERRORS,
    END_DTYPE,
    MANIFEST,
    TEXTS,
    Manifest,
    damaged,
    is_blob,
    layout_of,
    parsed,
)
from input_pipeline.store.shards import matches_its_name

_KEYS_OF_FINGERPRINT = (
    "digest",
    "fields",
    "shards",
    "label_names",
    "num_classes",
    "pixel_range",
    "roles",
    "skipped",
)


class Store(NamedTuple):
    """An open store.

    Attributes:
        fingerprint: A hash of everything that affects what is read. Rebuilding from the same data keeps it.
    """

    columns: Mapping[str, Column]
    info: Info
    digest: str
    labels_digest: str | None
    fingerprint: str


class Files(Protocol):
    """Makes columns over a store's files. `MappedFiles` does so for a disk, and `Remote` for a bucket."""

    def array(self, section: Section, field: Field) -> Column: ...

    def blobs(self, section: Section, ends: Column) -> Column: ...


def read_layout(manifest: Manifest, sizes_of: Callable[[Sequence[str]], Sequence[int]]) -> Layout:
    """Returns the layout of a store of any version. `sizes_of` returns the lengths of the named files."""
    return (
        version1.layout_of(manifest, sizes_of)
        if manifest["version"] == version1.VERSION
        else layout_of(manifest)
    )


def is_intact(file: Path, entry: Mapping[str, Any]) -> bool:
    """Returns whether a whole data file matches the hash in its entry of the layout."""
    return (
        version1.is_intact(file, entry)
        if version1.describes(entry)
        else matches_its_name(file, entry["file"])
    )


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
        return mapped_store(path, manifest)
    except DAMAGE_ERRORS as error:
        if isinstance(error, FileNotFoundError) and _is_replaced(path, revision):
            return open_store(path, stamp=stamp)
        raise damaged(path, error) from error


def mapped_store(path: Path, manifest: Manifest) -> Store:
    """Returns the local store that a manifest describes, whether or not that manifest has been written."""
    layout = _local_layout(path, manifest)
    return store_of(path, manifest, layout, MappedFiles(path, layout))


def _local_layout(path: Path, manifest: Manifest) -> Layout:
    return read_layout(manifest, lambda names: [(path / name).stat().st_size for name in names])


def store_of(path: AnyPath, manifest: Manifest, layout: Layout, files: Files) -> Store:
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
        category_ids=manifest.get("category_ids"),
    )
    fingerprint = digest_of([manifest.get(key) for key in _KEYS_OF_FINGERPRINT])
    return Store(columns, info, manifest["digest"], manifest.get("labels_digest"), fingerprint)


def _columns(manifest: Manifest, layout: Layout, files: Files) -> dict[str, Column]:
    columns, ends = dict[str, Column](), dict[str, Column]()
    for name, entry in manifest["fields"].items():
        rows = layout.sections[name][0]
        if is_blob(entry):
            ends[name] = files.array(layout.sections[name][1], Field((), END_DTYPE))
            columns[name] = _blobs_as(entry, files.blobs(rows, ends[name]))
        else:
            columns[name] = files.array(rows, Field(tuple(entry["shape"]), np.dtype(entry["dtype"])))
        columns[name].bounds = entry.get("bounds")
    if manifest["version"] == version1.VERSION:
        version1.complete(columns, ends, layout)
    for name, forms, paths in map(photo_columns, manifest["fields"]):
        if forms in columns:
            columns[name] = PhotoColumn(columns[name], columns.pop(forms), columns.pop(paths))
    return columns


def _blobs_as(entry: Mapping[str, Any], blobs: Column) -> Column:
    """Returns a column that reads blobs as the values that the manifest's dtype stands for."""
    if entry["dtype"] == ARRAYS:
        return PerBoxColumn(blobs, PerBoxField(tuple(entry["shape"]), np.dtype(entry["item"])))
    if entry["dtype"] == TEXTS:
        return TextListColumn(blobs)
    dtype = np.dtype(BLOB_KINDS[entry["dtype"]])
    return blobs if dtype.hasobject else TextColumn(blobs, dtype)


def damaged_files(path: Path) -> list[str]:
    """Reads the whole of a store that opens, and returns the names of the files that fail their checksums."""
    revision = _revision(path)
    manifest = parsed((path / MANIFEST).read_bytes(), path)
    try:
        entries = _local_layout(path, manifest).files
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
