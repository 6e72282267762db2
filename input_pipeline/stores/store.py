"""Prepared examples on disk: written once, whole or not at all, then memory-mapped.

The format is described in docs/formats.md.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from input_pipeline.base import buckets
from input_pipeline.base.disk import check_room
from input_pipeline.base.errors import DataError
from input_pipeline.base.hashing import digest_of
from input_pipeline.base.parallel import in_threads, progress_bar
from input_pipeline.base.schema import Info, Rows
from input_pipeline.stores.column_files import PATH, open_columns, write_columns
from input_pipeline.stores.columns import Column, PhotoColumn
from input_pipeline.stores.contents import Contents, Input, RunPieces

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
    return any(file.parent.glob(f"0-{'[0-9a-f]' * 16}.bin")) or b'"input_stamp"' in file.read_bytes()


def open_store(path: Path, *, stamp: str | None = None) -> Store:
    try:
        manifest = json.loads((path / MANIFEST).read_text())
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
        )
        return Store(columns, info, manifest["digest"])
    except _SIGNS_OF_DAMAGE as error:
        raise DataError(f"The store {path} is damaged ({error}) and must be prepared again.") from error


def damaged_files(path: Path) -> list[str]:
    """Reads all of a store that opens, and names the files that are not as they were written."""

    def sha256(name: str) -> str:
        with (path / Path(name).name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    entries = json.loads((path / MANIFEST).read_bytes())["fields"].values()
    return [entry["file"] for entry in entries if sha256(entry["file"]) != entry["sha256"]]


def write_store(path: Path, name: str, found: Input, run: RunPieces = in_threads) -> None:
    """Call it under the lock: that is what makes a fixed temporary name safe to reuse."""
    partial = path.with_name(f"{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        contents = found.read()
        faults: dict[int, str] = {}
        chunks = _if_they_fit(_rows(contents, run, faults), contents, path)
        size, entries = write_columns(partial, chunks)
        contents.check_faults(faults)
        # A photo's path is not its content: a folder that has moved keeps its digest.
        content = {k: (v["shape"], v["dtype"], v["sha256"]) for k, v in entries.items() if k != PATH}
        manifest = {
            "version": FORMAT_VERSION,
            "name": name,
            "origin": contents.origin,
            "generated": contents.generated,
            "skipped": {str(row): reason for row, reason in sorted({**contents.skipped, **faults}.items())},
            "input_stamp": found.stamp,
            "label_names": {field: list(names) for field, names in contents.label_names.items()},
            "size": size,
            "num_classes": contents.num_classes,
            "digest": contents.digest or digest_of(content),
            "fields": entries,
        }
        (partial / MANIFEST).write_text(json.dumps({**manifest, "checksum": digest_of(manifest)}, indent=1))
        for file in partial.iterdir():
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())
        shutil.rmtree(path, ignore_errors=True)
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _rows(contents: Contents, run: RunPieces, faults: dict[int, str]) -> Iterator[Rows]:
    """Each piece's rows. Their faults go into `faults`, by the row's place in the store."""
    start = 0
    with progress_bar(contents.activity, contents.size) as bar:
        for chunk in run(contents.pieces):
            faults |= {start + row: fault for row, fault in chunk.faults.items()}
            start += (count := len(next(iter(chunk.rows.values()))))
            bar.update(count)
            yield chunk.rows


def _if_they_fit(chunks: Iterator[Rows], contents: Contents, path: Path) -> Iterator[Rows]:
    for number, rows in enumerate(chunks):
        if not number:
            what, has_photos = f"The store {buckets.shown(path)}", contents.bytes_per_photo is not None
            check_room(path.parent, contents.expected_bytes(rows), what, has_photos=has_photos)
        yield rows
