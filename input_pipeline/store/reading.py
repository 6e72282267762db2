"""Opening prepared examples: the columns and the description that a manifest gives."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from input_pipeline.schema import (
    KINDS,
    DataError,
    Field,
    Info,
    checked_range,
)
from input_pipeline.store import format as manifests
from input_pipeline.store.columns import Column, MappedFiles, PhotoColumn, TextColumn, photo_columns
from input_pipeline.store.format import BLOB_KINDS, END, MANIFEST, Layout, Manifest, Section
from input_pipeline.store.shards import is_intact


class Store(NamedTuple):
    columns: Mapping[str, Column]
    info: Info
    digest: str


class Files(Protocol):
    """A store's files, on this machine or in a bucket."""

    def array(self, section: Section, field: Field) -> Column: ...

    def blobs(self, section: Section, ends: Column) -> Column: ...


def open_store(path: Path, *, stamp: str | None = None) -> Store:
    """One that is on this machine."""
    edition = _edition(path)
    try:
        manifest = manifests.parsed((path / MANIFEST).read_bytes(), path)
        if stamp is not None and stamp != manifest["input_stamp"]:
            raise DataError(f"The input of the store {path} has changed.")
        layout = manifests.layout_of(manifest, lambda names: [(path / x).stat().st_size for x in names])
        return store_of(path, manifest, layout, MappedFiles(path, layout))
    except manifests.SIGNS_OF_DAMAGE as error:
        if isinstance(error, FileNotFoundError) and _is_replaced(path, edition):
            return open_store(path, stamp=stamp)
        raise manifests.damaged(path, error) from error


def store_of(path: Path, manifest: Manifest, layout: Layout, files: Files) -> Store:
    columns, names = _columns(manifest, layout, files), manifest["label_names"]
    fields = {name: column.field for name, column in columns.items()}
    for name, role in manifest.get("roles", {}).items():
        fields[name] = fields[name].as_kind(KINDS[role])
    info = Info(
        manifest["name"],
        fields,
        len(names["label"]) if "label" in names else manifest["num_classes"],
        names,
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
            blobs, kind = files.blobs(rows, files.array(ends[0], Field((), END))), BLOB_KINDS[entry["dtype"]]
            columns[name] = blobs if kind == "O" else TextColumn(blobs, np.dtype(kind))
        else:
            columns[name] = files.array(rows, Field(tuple(entry["shape"]), np.dtype(entry["dtype"])))
        columns[name].bounds = entry.get("bounds")
    for name in [name for name in columns if photo_columns(name)[1] in columns]:
        columns[name] = PhotoColumn(columns[name], *map(columns.pop, photo_columns(name)[1:]))
    return columns


def _edition(path: Path) -> tuple[int, int] | None:
    """It differs after every write, even one that brings the same content back."""
    with contextlib.suppress(OSError):
        status = (path / MANIFEST).stat()
        return status.st_ino, status.st_mtime_ns
    return None


def _is_replaced(path: Path, edition: tuple[int, int] | None) -> bool:
    """A writer deletes the old files just after it has replaced the manifest."""
    return _edition(path) not in (edition, None)


def damaged_files(path: Path) -> list[str]:
    """Reads all of a store that opens, and names the files that are not as they were written."""
    edition = _edition(path)
    entries = manifests.files_of(manifests.parsed((path / MANIFEST).read_bytes(), path))
    try:
        return [entry["file"] for entry in entries if not is_intact(path / entry["file"], entry)]
    except FileNotFoundError:
        if not _is_replaced(path, edition):
            raise
        return damaged_files(path)
