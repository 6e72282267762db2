"""Prepared examples on disk: written once, whole or not at all, then memory-mapped.

The format is described in docs/formats.md.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from input_pipeline.base.errors import DataError
from input_pipeline.base.folders import cache_folder
from input_pipeline.photos.decode import FORM, PATH
from input_pipeline.sources.arrays import ArraySource, fields_of
from input_pipeline.sources.source import ANY_PHOTO, Field, Info, Rows, digest_of
from input_pipeline.stores.columns import map_column, write_columns

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_LEAST_TO_PRECOMPILE_FOR = 1000  # examples; preparing fewer is otherwise instant

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Contents:
    """What goes into a store. It arrives in chunks, so a store may be larger than memory."""

    chunks: Iterable[Rows]
    label_names: Mapping[str, Sequence[str]]
    origin: str
    generated: bool = False
    # Rows that only hold a place, so that slices fall where the publisher's do.
    skipped: Mapping[int, str] = dataclasses.field(default_factory=dict)
    num_classes: int | None = None  # where the classes have no names
    digest: str | None = None  # a copy keeps its source's


@dataclasses.dataclass(frozen=True)
class Input:
    """A store's input: `stamp` is cheap to take and changes when the input does."""

    stamp: str
    read: Callable[[], Contents]


def store_path(name: str, split: str, identity: object) -> Path:
    """`identity` tells apart inputs of one name, such as two users' folders."""
    return cache_folder() / "stores" / name / f"{split}-{digest_of(identity)[:16]}"


def open_or_prepare(
    path: Path, name: str, *, find: Callable[[], Input | None], fetch: Callable[[], Input], check: bool = True
) -> ArraySource:
    """Opens the store at `path`, first building it if it is missing, damaged or out of date.

    Args:
        path: The store's folder.
        name: The data set's name.
        find: Looks for the input on disk. A whole store outlives its input.
        fetch: Gets an input that `find` did not, or says how to.
        check: Whether to compare an existing store with its input.
    """
    found = find() if check else None
    with contextlib.suppress(DataError):
        return open_store(path, stamp=found.stamp if found else None)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{path}.lock"):
            found = found or find()  # whoever held the lock may have downloaded it
            try:
                return open_store(path, stamp=found.stamp if found else None)
            except DataError as error:
                fault = f"{error} " if path.exists() else ""
            try:
                found = found or fetch()
            except DataError as error:
                raise DataError(f"{fault}{error}") from None
            _log.info("%sPreparing %s in %s", fault, name, path)
            write_store(path, name, found)
            source = open_store(path)
    except OSError as error:
        raise DataError(
            f"Could not prepare {name} in {path.parent}: {error}. If the disk is full or read-only, "
            "set INPUT_PIPELINE_CACHE to another folder."
        ) from error
    if len(source) >= _LEAST_TO_PRECOMPILE_FOR:
        from input_pipeline.execution.fused.precompiling import precompile  # Numba is slow to import

        precompile(source)
    return source


def is_manifest(file: Path) -> bool:
    """Whether it is a store's, even a damaged one. A user's folder may have a manifest.json too."""
    if file.name != MANIFEST or not os.access(file, os.R_OK):
        return False
    return any(file.parent.glob(f"0-{'[0-9a-f]' * 16}.bin")) or b'"input_stamp"' in file.read_bytes()


def open_store(path: Path, *, stamp: str | None = None) -> ArraySource:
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
        columns = {
            name: map_column(path, entry, manifest["size"]) for name, entry in manifest["fields"].items()
        }
        names = manifest["label_names"]
        num_classes = len(names["label"]) if "label" in names else manifest["num_classes"]
        skipped = {int(row): file for row, file in manifest["skipped"].items()}
        about = {"origin": manifest["origin"], "generated": manifest["generated"], "skipped": skipped}
        info = Info(
            manifest["name"],
            _fields(columns),
            num_classes,
            names,
            encoded=FORM in columns,
            store=path,
            **about,
        )
        return ArraySource(columns, info, manifest["digest"], reopen=functools.partial(open_store, path))
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        StopIteration,
        RecursionError,
    ) as error:
        raise DataError(f"The store {path} is damaged ({error}) and must be prepared again.") from error


def damaged_files(path: Path) -> list[str]:
    """Reads all of a store that opens, and names the files that are not as they were written."""

    def sha256(name: str) -> str:
        with (path / Path(name).name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    entries = json.loads((path / MANIFEST).read_bytes())["fields"].values()
    return [entry["file"] for entry in entries if sha256(entry["file"]) != entry["sha256"]]


def _fields(columns: Mapping[str, Any]) -> dict[str, Field]:
    if FORM not in columns:
        return fields_of(columns)
    sizes = columns[FORM][columns[FORM][:, 0] > 0, :2]  # a skipped file has no size
    image = ANY_PHOTO._replace(shape=(*sizes[0].tolist(), 3)) if (sizes == sizes[0]).all() else ANY_PHOTO
    return {"image": image, **fields_of({k: v for k, v in columns.items() if k not in ("image", FORM, PATH)})}


def write_store(path: Path, name: str, found: Input) -> None:
    """Call it under the lock: that is what makes a fixed temporary name safe to reuse."""
    partial = path.with_name(f"{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        contents = found.read()
        size, entries = write_columns(partial, contents.chunks)
        # A photo's path is not its content: a folder that has moved keeps its digest.
        content = {k: (v["shape"], v["dtype"], v["sha256"]) for k, v in entries.items() if k != PATH}
        manifest = {
            "version": FORMAT_VERSION,
            "name": name,
            "origin": contents.origin,
            "generated": contents.generated,
            "skipped": {str(row): reason for row, reason in sorted(contents.skipped.items())},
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
