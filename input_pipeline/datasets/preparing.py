"""The cache of stores: finding an input's store there, or preparing it once for all processes."""

import contextlib
import logging
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock
import numpy as np

from input_pipeline.base.errors import DataError
from input_pipeline.base.folders import cache_folder
from input_pipeline.base.hashing import digest_of
from input_pipeline.datasets.photo_files import MAY_PASS
from input_pipeline.execution.fused.precompiling import precompile
from input_pipeline.sources.source import Source
from input_pipeline.sources.stored import ColumnSource, stored_source
from input_pipeline.stores.contents import Input
from input_pipeline.stores.manifest import MANIFEST
from input_pipeline.stores.writing import write_store

# It is part of the key of every store of a user's own files. Raise it whenever a reader is corrected.
READER_VERSION = 2

_LEAST_TO_PRECOMPILE_FOR = 1000  # examples; preparing fewer is otherwise instant

_log = logging.getLogger(__name__)


def open_or_prepare(
    name: str,
    split: str,
    identity: object,
    *,
    fetch: Callable[[], Input],
    find: Callable[[], Input | None] | None = None,
    check: bool = True,
) -> ColumnSource:
    """Opens a split's store, first building it if it is missing, damaged or out of date.

    Args:
        name: The data set's name.
        split: The split's.
        identity: Tells apart inputs of one name, such as two users' folders. It is hashed as JSON
            into the store's path, so a change in its form orphans every store that users have.
        fetch: Gets the input, or says how to.
        find: Looks for the input on disk, where `fetch` would do more. A whole store outlives its input.
        check: Whether to compare an existing store with its input.
    """
    path, find = cache_folder() / "stores" / name / f"{split}-{digest_of(identity)[:16]}", find or fetch
    found = find() if check else None
    with contextlib.suppress(DataError):
        return _current_store(path, found)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{path}.lock"):
            found = found or find()  # whoever held the lock may have downloaded it
            try:
                return _current_store(path, found)
            except DataError as error:
                fault = f"{error} " if (path / MANIFEST).exists() else ""
            try:
                found = found or fetch()
            except DataError as error:
                if not fault:
                    raise
                raise DataError(f"{fault}{error}") from None
            _log.info("%sPreparing %s in %s", fault, name, path)
            write_store(path, name, found)
            source = stored_source(path)
    except OSError as error:
        raise DataError(
            f"Could not prepare {name} in {path.parent}: {error}. If the disk is full or read-only, "
            "set INPUT_PIPELINE_CACHE to another folder."
        ) from error
    if len(source) >= _LEAST_TO_PRECOMPILE_FOR:
        precompile(source)
    return source


def _current_store(path: Path, found: Input | None) -> ColumnSource:
    """Opens a store. Raises a DataError if it is damaged, or if its input could now give another."""
    source = stored_source(path, stamp=found.stamp if found else None)
    if found and any(reason.endswith(MAY_PASS) for reason in source.info.skipped.values()):
        raise DataError(f"Some files could not be read when the store {path} was made.")
    return source


def remove_from_cache(source: Source) -> None:
    """Deletes the store that was prepared for a source, for one that will not be wanted again."""
    if (store := source.info.store) and Path(store).is_relative_to(cache_folder() / "stores"):
        with filelock.FileLock(lock := Path(f"{store}.lock")):
            shutil.rmtree(store, ignore_errors=True)
            with contextlib.suppress(OSError):  # Windows keeps a file that is open
                lock.unlink()


def without_skipped(whole: Source, rows: range) -> Source:
    skipped = {row: file for row, file in whole.info.skipped.items() if row in rows}
    if not skipped:
        return whole.select(slice(rows.start, rows.stop))
    message = "%s: left out %d file(s), listed in info.skipped, such as %s"
    _log.warning(message, whole.info.name, len(skipped), min(skipped.values()))
    return whole.select(np.setdiff1d(rows, list(skipped)))
