"""Opens saved stores, and prepares data straight into one.

A saved store belongs to the user, and lies on a disk or in a bucket instead of in the cache. A path holds
either one store, or a folder with a store for each split. A store in a bucket has a local stand-in folder,
which holds its manifest, and a copy of its shards unless they are streamed.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from input_pipeline.formats.dataset import Dataset, Request
from input_pipeline.formats.listing import files_under, is_photo, subfolders
from input_pipeline.formats.load import OpenDataset
from input_pipeline.formats.tfds_files import INFO
from input_pipeline.hashing import digest_of
from input_pipeline.io import buckets
from input_pipeline.io.files import format_bytes, free_bytes, matching, replacing
from input_pipeline.io.resources import in_threads
from input_pipeline.schema import STORED_KINDS, DataError
from input_pipeline.sources.arrays import StreamedSource, stored_source
from input_pipeline.sources.classes import has_string_labels, renamed
from input_pipeline.sources.source import Source
from input_pipeline.store.format import (
    DAMAGE_ERRORS,
    DATA_FILES,
    MANIFEST,
    Layout,
    Manifest,
    damaged,
    is_manifest,
    layout_of,
    parsed,
)
from input_pipeline.store.ranges import Caching, reserved_bytes, size_on_disk
from input_pipeline.store.remote import copy_files, manifest_text, sizes_of
from input_pipeline.store.shards import NO_STAMP, Contents, Input
from input_pipeline.store.staging import STAGING, locked, remove_all_but
from input_pipeline.store.writing import Writers, check_holds_only_a_store, copy_of, write_store

_SHARE_OF_FREE_DISK = 0.5  # The cache of a store that is too large to copy may take this much.

_log = logging.getLogger(__name__)


def recognise(request: Request) -> Dataset | None:
    """Recognises a saved store, or a folder with one for each split."""
    root = request.path
    if not root or (root / INFO).is_file():
        return None
    unreachable = None
    try:
        if buckets.address_of(root):
            manifests = _manifests_in_bucket(root, request.check_input)
        else:
            manifests = _manifests_on_disk(root)
    except buckets.UnreachableError as error:
        if not _has_local_copy(root):
            raise
        manifests, unreachable = _manifests_on_disk(root), error
        names = ", ".join(file.parent.name for file in manifests)
        _log.warning("%s This host's earlier copy is used, which has only: %s.", str(error), names)
    if root / MANIFEST in manifests:
        return SavedStores({"train": root})
    folders = {file.parent.name: file.parent for file in manifests}
    if not folders:
        return None
    for name, path in subfolders(root).items():
        if name not in folders and any(map(is_photo, files_under(path))):
            return None  # It is a folder of photos, although a store was saved beside its classes.
    return SavedStores(folders, unreachable)


class SavedStores(Dataset):
    """A data set whose splits are saved stores.

    Args:
        folders: Each split's store.
        unreachable: The error from the bucket, if the splits are only those that this host copied earlier.
    """

    is_streamable = True

    def __init__(self, folders: dict[str, Path], unreachable: DataError | None = None) -> None:
        self._folders, self._unreachable = folders, unreachable
        self.splits = list(folders)

    def every_split(self) -> Sequence[str]:
        # A recipe would hold out a split of its own in place of one that only this host's copy lacks.
        if self._unreachable and not {"validation", "test"} <= {*self.splits}:
            raise self._unreachable
        return self.splits

    def open(self, split: str, request: Request) -> Source:
        """Returns a split, with string labels numbered as the train split's are."""
        folder = self._folders[split]
        if buckets.address_of(folder):
            source = _open_in_bucket(folder, request.path or folder, request.cache_limit)
        else:
            source = stored_source(folder)
        if has_string_labels(source.info) and split != "train" and "train" in self._folders:
            # If the train split is damaged, opening it reports that.
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                train = json.loads((self._folders["train"] / MANIFEST).read_bytes())
                return renamed(source, train["label_names"]["label"])
        return source


def _manifests_on_disk(root: Path) -> list[Path]:
    whole = [file for file in (root / MANIFEST, *matching(root, f"*/{MANIFEST}")) if is_manifest(file)]
    if not whole:
        return []
    return _with_unfinished(whole, matching(root, f"*/{DATA_FILES}") + matching(root, f"*/{STAGING}"))


def _manifests_in_bucket(root: Path, check_input: bool) -> list[Path]:
    """Fetches the manifests under a bucket's address, and returns their local paths.

    The bucket decides which splits exist. Otherwise hosts that copied splits at different times would
    disagree. A folder that has a manifest is never listed, as it may hold a hundred thousand shards.
    """

    def has_manifest(folder: Path) -> bool:
        file = folder / MANIFEST
        size = buckets.size_of(file)
        if not (size or file.exists()):
            return False
        with locked(folder):
            # Some file systems, such as memory://, show an object as empty while a writer holds this lock.
            if not (size or buckets.size_of(file)):
                return False
            if (check_input or not file.exists()) and (text := manifest_text(folder)):
                with replacing(file) as partial:
                    partial.write_bytes(text)
        return is_manifest(file)

    if has_manifest(root):
        return [root / MANIFEST]
    children = buckets.children(root)
    folders = [root / name for name, is_folder in children.items() if is_folder and name != STAGING]
    found = in_threads(functools.partial(has_manifest, folder) for folder in folders)
    if whole := list(itertools.compress(folders, found)):
        shards: list[Path] = []
        for folder in {*folders} - {*whole}:
            shards += buckets.listed(folder, lambda name: Path(name).match(DATA_FILES), depth=1)
        return _with_unfinished([folder / MANIFEST for folder in whole], shards)
    if _has_local_copy(root):
        raise DataError(
            f"{buckets.shown(root)} no longer holds a store. To use this host's earlier copy, move {root} "
            "out of the cache and load it by its path."
        )
    return []


def _with_unfinished(manifests: list[Path], parts: Iterable[Path]) -> list[Path]:
    """Adds the missing manifests of folders that hold parts of a store. Opening them says what is wrong."""
    return sorted({*manifests, *(part.with_name(MANIFEST) for part in parts)})


def _has_local_copy(root: Path) -> bool:
    """Returns whether shards were copied to this host. A streamed store leaves only its manifest."""
    return any(matching(file.parent, DATA_FILES) for file in _manifests_on_disk(root))


def _open_in_bucket(folder: Path, root: Path, cache_limit: float | None) -> Source:
    """Copies a store to this host and opens it. With a `cache_limit`, or if it does not fit, streams it.

    Args:
        folder: The store's local stand-in, which holds its manifest.
        root: The stand-in for the address that was loaded. All the splits under it share one cache.
        cache_limit: As for `load`.
    """
    with locked(folder):
        if cache_limit is not None:
            if matching(folder, DATA_FILES):
                message = "cache_limit does not count the copy in %s, which is not read. You may delete it."
                _log.warning(message, folder)
            return _streamed(folder, Caching(buckets.shown(root), cache_limit))
        with contextlib.suppress(DataError):
            return stored_source(folder)

        _, layout = _read_manifest(folder)
        sizes = {file.name: file.stat().st_size for file in matching(folder, DATA_FILES)}
        # Files are named by their content, so a local file of the right name and size is correct.
        absent = [entry for entry in layout.files if sizes.get(entry["file"]) != entry["bytes"]]
        remove_all_but(
            folder, {folder / x["file"] for x in layout.files} - {folder / x["file"] for x in absent}
        )
        needed, free = sum(entry["bytes"] for entry in absent), free_bytes(folder)
        if needed <= free:
            copy_files(folder, absent, folder)
            return stored_source(folder)

        cached = size_on_disk(root)
        limit = max((free + cached) * _SHARE_OF_FREE_DISK, cached + reserved_bytes(root))
        message = (
            "%s needs %s, but %s is free, so it is read in place. Set cache_limit to keep other than %s."
        )
        _log.warning(message, buckets.shown(folder), *map(format_bytes, (needed, free, limit)))
        return _streamed(folder, Caching(buckets.shown(root), limit))


def _streamed(folder: Path, caching: Caching | None) -> Source:
    return StreamedSource(buckets.shown(folder), *_read_manifest(folder), caching)


def _read_manifest(folder: Path) -> tuple[Manifest, Layout]:
    try:
        manifest = parsed((folder / MANIFEST).read_bytes(), buckets.shown(folder))
        return manifest, layout_of(manifest, functools.partial(sizes_of, folder))
    except DAMAGE_ERRORS as error:
        raise damaged(buckets.shown(folder), error) from error


def publish(dataset: OpenDataset, split: str, folder: Path, writers: Writers) -> Source:
    """Prepares a split straight into a saved store, so that loading `folder` gives what the split does.

    Args:
        dataset: The data set.
        split: The name of a whole split.
        folder: Where the store goes. A store that is already there and up to date is kept.
        writers: What writes the shards, such as threads or Beam.

    Returns:
        The split's examples.

    Raises:
        ValueError: If the folder holds something other than a store.
        DataError: If the data cannot be read, or the store cannot be written.
    """
    check_holds_only_a_store(folder)
    pixel_range = dataset.request.pixel_range
    written: Source | None = None

    def prepare(
        name: str, _: str, identity: object, *, fetch: Callable[[], Input], **unused: object
    ) -> Source:
        nonlocal written
        found = fetch()

        def read() -> Contents:
            return dataclasses.replace(found.read(), pixel_range=pixel_range)

        stamp = digest_of(found.stamp, identity, pixel_range)
        if not _is_up_to_date(folder, stamp):
            write_store(folder, name, Input(stamp, read), writers)
        written = _streamed(folder, None) if buckets.address_of(folder) else stored_source(folder)
        return written

    try:
        source = dataset.load(split, prepare)
        # A format may read its files without a store, and loading may add fields or kinds to a store's.
        if written is None or (written.info, written.info.kinds) != (source.info, source.info.kinds):
            _copy(source, folder, writers, has_stamp=written is None)
    except OSError as error:
        raise DataError(f"Could not prepare {buckets.shown(folder)}: {error}.") from error
    return source


def _copy(source: Source, folder: Path, writers: Writers, *, has_stamp: bool) -> None:
    """Writes a source as a store. Skipped rows keep their places, so that a slice selects the same rows."""
    whole, info = source.unselected, source.info
    stamp = NO_STAMP
    if has_stamp:
        # A saved object's digest may be one that the user chose, but its manifest names shards by content.
        content = (info.store / MANIFEST).read_text() if info.store else whole.digest
        roles = sorted((name, kind.role) for name, kind in info.kinds.items() if kind not in STORED_KINDS)
        optional = filter(None, [info.group, roles])
        stamp = digest_of(content, info.label_names, info.pixel_range, sorted(info.kinds), *optional)
        if _is_up_to_date(folder, stamp):
            return
    contents = copy_of(whole.read, len(whole), info, whole.digest, len(whole))
    found = Input(stamp, lambda: dataclasses.replace(contents, skipped=info.skipped))
    write_store(folder, info.name, found, writers)


def _is_up_to_date(folder: Path, stamp: str) -> bool:
    """Returns whether `folder` holds a whole store with this stamp. If so, this host has its manifest."""
    with contextlib.suppress(DataError, *DAMAGE_ERRORS):
        if not buckets.address_of(folder):
            return bool(stored_source(folder, stamp=stamp))
        if buckets.fetch_file(file := folder / MANIFEST):
            manifest = parsed(file.read_bytes(), folder)
            present = buckets.children(folder).keys()
            return manifest["input_stamp"] == stamp and {x["file"] for x in manifest["shards"]} <= present
    return False
