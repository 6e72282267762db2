"""Preparing a split straight into a store of the user's, on a disk or in a bucket, and not in the cache."""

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
from input_pipeline.io.files import free_bytes, in_words, matching, replacing
from input_pipeline.io.resources import in_threads
from input_pipeline.schema import DataError
from input_pipeline.sources.arrays import StreamedSource, stored_source
from input_pipeline.sources.classes import has_words, renamed
from input_pipeline.sources.source import Source
from input_pipeline.store import format as manifests
from input_pipeline.store import ranges as cache
from input_pipeline.store.format import DATA_FILES, MANIFEST, SIGNS_OF_DAMAGE, is_manifest, parsed
from input_pipeline.store.ranges import Caching
from input_pipeline.store.remote import copy_files, manifest_text, sizes_of
from input_pipeline.store.shards import NO_STAMP, Contents, Input
from input_pipeline.store.staging import WORKSHOP, locked, remove_all_but
from input_pipeline.store.writing import Writers, check_holds_only_a_store, copy_of, write_store

# Opening a store that lies in a bucket: as a copy on this host, or in place.


_SHARE_OF_FREE_DISK = 0.5

_log = logging.getLogger(__name__)


def open_in_bucket(folder: Path, root: Path, cache_limit: float | None) -> Source:
    """`folder` is a stand-in that has its manifest. `root` is that of the address that was loaded."""
    with locked(folder):
        if cache_limit is not None:
            if matching(folder, manifests.DATA_FILES):
                message = "cache_limit does not count the copy in %s, which is not read. You may delete it."
                _log.warning(message, folder)
            return in_place(folder, Caching(buckets.shown(root), cache_limit))
        with contextlib.suppress(DataError):
            return stored_source(folder)
        _, layout = _described(folder)
        sizes = {file.name: file.stat().st_size for file in matching(folder, manifests.DATA_FILES)}
        # Files are named by their content, so those that are here whole are right.
        absent = [entry for entry in layout.files if sizes.get(entry["file"]) != entry["bytes"]]
        remove_all_but(
            folder, {folder / x["file"] for x in layout.files} - {folder / x["file"] for x in absent}
        )
        if (needed := sum(entry["bytes"] for entry in absent)) <= (free := free_bytes(folder)):
            copy_files(folder, absent, folder)
            return stored_source(folder)
        limit = max(
            (free + (kept := cache.size_on_disk(root))) * _SHARE_OF_FREE_DISK, kept + cache.spare_bytes(root)
        )
        message = (
            "%s needs %s, but %s is free, so it is read in place. Set cache_limit to keep other than %s."
        )
        _log.warning(message, buckets.shown(folder), *map(in_words, (needed, free, limit)))
        return in_place(folder, Caching(buckets.shown(root), limit))


def in_place(folder: Path, caching: Caching | None) -> Source:
    return StreamedSource(buckets.shown(folder), *_described(folder), caching)


def _described(folder: Path) -> tuple[manifests.Manifest, manifests.Layout]:
    try:
        manifest = manifests.parsed((folder / manifests.MANIFEST).read_bytes(), buckets.shown(folder))
        return manifest, manifests.layout_of(manifest, functools.partial(sizes_of, folder))
    except manifests.SIGNS_OF_DAMAGE as error:
        raise manifests.damaged(buckets.shown(folder), error) from error


# Stores that `Source.save` wrote: one alone, or one for each split in a folder.


def recognise(request: Request) -> Dataset | None:
    if not (root := request.path) or (root / INFO).is_file():
        return None
    unconfirmed = None
    try:
        manifests = _in_bucket(root, request.check_input) if buckets.address_of(root) else _on_disk(root)
    except buckets.UnreachableError as error:
        if not (manifests := _earlier_copies(root, str(error))):
            raise
        unconfirmed = error
    if root / MANIFEST in manifests:
        return SavedStores({"train": root})
    folders = {file.parent.name: file.parent for file in manifests}
    if not folders:
        return None
    # A folder of photos stays one, though a store was saved beside its classes.
    others = (
        file for name, path in subfolders(root).items() if name not in folders for file in files_under(path)
    )
    return SavedStores(folders, unconfirmed) if not any(map(is_photo, others)) else None


class SavedStores(Dataset):
    reads_in_place = True

    def __init__(self, folders: dict[str, Path], unconfirmed: DataError | None = None) -> None:
        self._folders, self.splits, self._unconfirmed = folders, list(folders), unconfirmed

    def every_split(self) -> Sequence[str]:
        """A recipe would make up for a split that is only missing from this host's copy."""
        if self._unconfirmed and not {"validation", "test"} <= {*self.splits}:
            raise self._unconfirmed
        return self.splits

    def open(self, split: str, request: Request) -> Source:
        """Words are numbered as the train split's are."""
        if buckets.address_of(folder := self._folders[split]):
            source = open_in_bucket(folder, request.path or folder, request.cache_limit)
        else:
            source = stored_source(folder)
        if has_words(source.info) and split != "train" and "train" in self._folders:
            with contextlib.suppress(
                OSError, ValueError, LookupError, TypeError
            ):  # opening train says what is wrong
                return renamed(
                    source,
                    json.loads((self._folders["train"] / MANIFEST).read_bytes())["label_names"]["label"],
                )
        return source


def _on_disk(root: Path) -> list[Path]:
    whole = [file for file in (root / MANIFEST, *matching(root, f"*/{MANIFEST}")) if is_manifest(file)]
    return _with_unfinished(
        whole, matching(root, f"*/{DATA_FILES}") + matching(root, f"*/{WORKSHOP}") if whole else []
    )


def _with_unfinished(manifests: list[Path], parts: Iterable[Path]) -> list[Path]:
    """A split that lacks its manifest is still a split, and opening it says what is wrong."""
    return sorted({*manifests, *(part.with_name(MANIFEST) for part in parts)})


def _in_bucket(root: Path, check_input: bool) -> list[Path]:
    """The bucket says which splits there are, or hosts that had copied some at other times would differ.

    A folder that has its manifest is not listed, as it may hold a hundred thousand shards.
    """

    def has_manifest(folder: Path) -> bool:
        if not buckets.size_of(file := folder / MANIFEST):
            return False
        with locked(folder):
            if (check_input or not file.exists()) and (text := manifest_text(folder)):
                with replacing(file) as partial:
                    partial.write_bytes(text)
        return is_manifest(file)

    if has_manifest(root):
        return [root / MANIFEST]
    folders = [
        root / name for name, is_folder in buckets.children(root).items() if is_folder and name != WORKSHOP
    ]
    found = in_threads(functools.partial(has_manifest, folder) for folder in folders)
    if whole := list(itertools.compress(folders, found)):
        parts = (
            buckets.listed(x, lambda name: Path(name).match(DATA_FILES), depth=1)
            for x in {*folders} - {*whole}
        )
        return _with_unfinished([folder / MANIFEST for folder in whole], itertools.chain(*parts))
    if any(matching(file.parent, DATA_FILES) for file in _on_disk(root)):
        raise DataError(
            f"{buckets.shown(root)} no longer holds a store. To use this host's earlier copy, move {root} "
            "out of the cache and load it by its path."
        )
    return []


def _earlier_copies(root: Path, fault: str) -> list[Path]:
    """A store that was read in place has left only its manifest."""
    if not any(matching(file.parent, DATA_FILES) for file in _on_disk(root)):
        return []
    names = ", ".join(file.parent.name for file in _on_disk(root))
    _log.warning("%s This host's earlier copy is used, which has only: %s.", fault, names)
    return _on_disk(root)


# Preparing a split straight into a store of the user's, on a disk or in a bucket, and not in the cache.


def publish(dataset: OpenDataset, split: str, folder: Path, writers: Writers) -> Source:
    """Afterwards, loading `folder` gives what loading the split does."""
    check_holds_only_a_store(folder)
    request, written = dataset.request, list[Source]()

    def prepare(name: str, _: str, identity: object, *, fetch: Callable[[], Input], **how: object) -> Source:
        found = fetch()

        def read() -> Contents:
            return dataclasses.replace(found.read(), pixel_range=request.pixel_range)

        stamp = digest_of(found.stamp, identity, request.pixel_range)
        if not _is_up_to_date(folder, stamp):
            write_store(folder, name, Input(stamp, read), writers)
        written.append(in_place(folder, None) if buckets.address_of(folder) else stored_source(folder))
        return written[0]

    try:
        source = dataset.load(split, prepare)
        if not (written and written[0].info == source.info):  # it is read where it lies, or has more fields
            _copy(source, folder, writers, has_stamp=not written)
    except OSError as error:
        raise DataError(f"Could not prepare {buckets.shown(folder)}: {error}.") from error
    return source


def _copy(source: Source, folder: Path, writers: Writers, *, has_stamp: bool) -> None:
    """The rows that were skipped keep their places, so that slices fall where they did."""
    whole, info = source.unselected, source.info
    contents = copy_of(whole.read, len(whole), info, whole.digest, len(whole))
    # A saved object's digest may be the user's word, but its manifest names its shards by their content.
    content = (info.store / MANIFEST).read_text() if info.store else whole.digest
    stamp = (
        digest_of(
            content, info.label_names, info.pixel_range, sorted(info.kinds), *filter(None, [info.group])
        )
        if has_stamp
        else NO_STAMP
    )
    if not (has_stamp and _is_up_to_date(folder, stamp)):
        found = Input(stamp, lambda: dataclasses.replace(contents, skipped=info.skipped))
        write_store(folder, info.name, found, writers)


def _is_up_to_date(folder: Path, stamp: str) -> bool:
    """If so, this host has its manifest."""
    with contextlib.suppress(DataError, *SIGNS_OF_DAMAGE):
        if not buckets.address_of(folder):
            return bool(stored_source(folder, stamp=stamp))
        if buckets.fetch_file(file := folder / MANIFEST):
            manifest = parsed(file.read_bytes(), folder)
            present = buckets.children(folder).keys()
            return manifest["input_stamp"] == stamp and {x["file"] for x in manifest["shards"]} <= present
    return False
