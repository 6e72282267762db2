"""`load` opens a store that `source.save`, `source.map` or `prepare --out` wrote, on a disk or in a bucket.

The path holds either one store, which loads as `train`, or a folder with a store for each split. For example,
after `source.save("set/train")` and `source.save("set/test")`, `ip.load("set", "test")` opens the second.
String labels in every split are numbered as in the train split.

**In a bucket,** `load` asks which splits exist every time, and copies each split to the cache once. Saving to
a bucket does not make such a copy. With `cache_limit`, the store is streamed instead. A store that does not
fit on the disk is streamed too, with a warning, and with half of the free space as its cache limit.

If the bucket cannot be reached after all retries, `load` logs a warning and uses the copy. Without a copy, it
raises a `DataError`. So does a recipe, unless both `validation` and `test` have been copied, because it would
otherwise hold out different data.

**On a web server,** folders need not be listable. `load` requests `SPLIT/manifest.json` for the split that
you name, and for `train`, `training`, `val`, `valid`, `validation`, `test` and `testing`.
"""

import contextlib
import functools
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from input_pipeline.formats.dataset import Dataset, Request
from input_pipeline.formats.listing import files_under, is_photo, subfolders
from input_pipeline.formats.split_names import STANDARD_SPLITS
from input_pipeline.formats.tfds_files import INFO
from input_pipeline.io import paths
from input_pipeline.io.files import explaining_write_errors, format_bytes, free_bytes, matching
from input_pipeline.io.paths import AnyPath
from input_pipeline.io.resources import in_threads
from input_pipeline.io.retry import Failure
from input_pipeline.schema import DataError
from input_pipeline.sources.arrays import StreamedSource, stored_source
from input_pipeline.sources.classes import has_string_labels, renamed
from input_pipeline.sources.source import Source
from input_pipeline.store.format import DATA_FILES, MANIFEST, is_manifest
from input_pipeline.store.ranges import RESERVED_BYTES, Caching, size_on_disk
from input_pipeline.store.remote import copy_files, manifest_text, read_manifest
from input_pipeline.store.staging import LOCK, STAGING, locked, remove_unlisted_files
from input_pipeline.store.writing import JOURNAL, check_is_committed

if TYPE_CHECKING:
    from upath import UPath

_SHARE_OF_FREE_DISK = 0.5  # The cache of a store that is too large to copy may take this much.

_log = logging.getLogger(__name__)


class _Found(NamedTuple):
    """A store's folder, and the content of its manifest, which is None if the store is unfinished."""

    folder: AnyPath
    manifest: bytes | None


def recognise(request: Request) -> Dataset | None:
    """Recognises a saved store, or a folder with one for each split."""
    root = request.path or request.address
    if root is None or (paths.local_folder(root) / INFO).is_file():
        return None
    unreachable = None
    if isinstance(root, Path):
        stores = _stores_on_disk(root)
    else:
        try:
            stores = _stores_in_bucket(root, request.expected_splits)
        except paths.UnreachableError as error:
            stores, unreachable = _copies_of(root), error
            if not stores or not stores.keys() >= {*request.expected_splits}:
                raise
            _log.warning("%s This host's earlier copy is used, which has only: %s.", error, ", ".join(stores))
    if not stores:
        return None
    if not any(store.manifest is not None for store in stores.values()):
        raise _unfinished(next(iter(stores.values())).folder)
    if not unreachable and all(store.folder != root for store in stores.values()):
        journal = None
        with _unless_a_web_server_refuses(root):  # Many refuse any name that starts with a dot.
            journal = paths.read_file(root / JOURNAL)
        check_is_committed(root, journal, lambda name: stores[name].manifest if name in stores else None)
    return SavedStores(stores, unreachable)


class SavedStores(Dataset):
    """A data set whose splits are saved stores.

    Args:
        stores: Each split's store.
        unreachable: The error from the bucket, if the splits are only those that this host copied earlier.
    """

    is_streamable = True

    def __init__(self, stores: Mapping[str, _Found], unreachable: DataError | None = None) -> None:
        self._stores, self._unreachable = stores, unreachable
        self.splits = sorted(stores)

    def every_split(self) -> Sequence[str]:
        # A recipe would hold out a split of its own in place of one that only this host's copy lacks.
        if self._unreachable and not {"validation", "test"} <= {*self.splits}:
            raise self._unreachable
        return self.splits

    def open(self, split: str, request: Request) -> Source:
        """Returns a split, with string labels numbered as the train split's are."""
        folder, manifest = self._stores[split]
        if manifest is None:
            raise _unfinished(folder)
        source = (
            stored_source(folder) if isinstance(folder, Path) else _open_remote(folder, manifest, request)
        )
        if has_string_labels(source.info) and split != "train" and "train" in self._stores:
            # If the train split is damaged, opening it reports that.
            with contextlib.suppress(ValueError, LookupError, TypeError):
                train = json.loads(self._stores["train"].manifest or b"")
                return renamed(source, train["label_names"]["label"])
        return source


def _unfinished(folder: AnyPath) -> DataError:
    return DataError(
        f"The store {folder} is damaged or unfinished: {folder / MANIFEST} is missing. If prepare, save or "
        "map failed or was interrupted, run it again. To do without this split, delete its folder."
    )


def _stores_on_disk(root: Path) -> dict[str, _Found]:
    """Returns each split's store, or nothing if the folder is one of other data, with a store saved in it."""
    if is_manifest(root / MANIFEST):
        return {"train": _Found(root, paths.read_file(root / MANIFEST))}
    if (root / LOCK).is_file() and _has_only_shards(root):
        return {"train": _Found(root, None)}
    whole = [file.parent for file in matching(root, f"*/{MANIFEST}") if is_manifest(file)]
    parts = matching(root, f"*/{STAGING}") + (matching(root, f"*/{DATA_FILES}") if whole else [])
    parts += [lock for lock in matching(root, f"*/{LOCK}") if _has_only_shards(lock.parent)]
    stores = {part.parent.name: _Found(part.parent, None) for part in parts}
    stores |= {folder.name: _Found(folder, paths.read_file(folder / MANIFEST)) for folder in whole}
    if not stores or (not whole and not all(x.name in stores or _has_only_shards(x) for x in _visible(root))):
        return {}
    for name, folder in subfolders(root).items():
        if name not in stores and any(map(is_photo, files_under(folder))):
            return {}
    return stores


def _has_only_shards(folder: Path) -> bool:
    return folder.is_dir() and all(file.match(DATA_FILES) for file in _visible(folder))


def _visible(folder: Path) -> list[Path]:
    return [folder / name for name in paths.names_in(folder) if not name.startswith(".")]


def _stores_in_bucket(root: "UPath", expected: Sequence[str]) -> dict[str, _Found]:
    """Fetches the manifests under an address.

    The bucket decides which splits exist. Otherwise hosts that copied splits at different times would
    disagree. A folder that has a manifest is never listed, as it may hold a hundred thousand shards.
    """
    with _unless_a_web_server_refuses(root) as refusals:
        if (text := manifest_text(root)) is not None:
            return {"train": _Found(root, text)}
    children = _children(root)
    names = {name for name, is_folder in children.items() if is_folder and name != STAGING}
    if _is_http(root):  # A web server need not list its folders, so it is asked for the likely ones.
        names |= {*STANDARD_SPLITS, *expected}

    def find(folder: "UPath") -> _Found | None:
        # A server that refused the root's manifest, and serves a split's, says 403 for any missing file.
        with _unless_a_web_server_refuses(folder) if refusals else contextlib.nullcontext():
            text = manifest_text(folder)
            if text is not None or _has_parts_of_a_store(_children(folder)):
                return _Found(folder, text)
        return None

    found = in_threads(functools.partial(find, root / name) for name in sorted(names))
    if stores := {store.folder.name: store for store in found if store}:
        return stores
    if refusals:
        raise refusals[0]
    if _has_parts_of_a_store(children):
        return {"train": _Found(root, None)}
    if _copies_of(root):
        raise DataError(
            f"{root} no longer holds a store. To use this host's earlier copy, move "
            f"{paths.local_folder(root)} out of the cache and load it by its path."
        )
    return {}


def _is_http(folder: AnyPath) -> bool:
    return not isinstance(folder, Path) and folder.protocol in ("http", "https")


@contextlib.contextmanager
def _unless_a_web_server_refuses(folder: AnyPath) -> Iterator[list[DataError]]:
    """Ends the block if an HTTP server refuses a request, and adds that error to the list that it yields."""
    refusals: list[DataError] = []
    try:
        yield refusals
    except paths.UnreachableError as error:
        if not (_is_http(folder) and Failure.of(error.__cause__ or error) is Failure.REFUSED):
            raise
        refusals.append(error)


def _children(folder: "UPath") -> dict[str, bool]:
    """Lists a folder. A web server that has no index page for it may refuse, which then means nothing."""
    with _unless_a_web_server_refuses(folder):
        return paths.children(folder)
    return {}


def _has_parts_of_a_store(children: Mapping[str, bool]) -> bool:
    return STAGING in children or any(Path(name).match(DATA_FILES) for name in children)


def _copies_of(root: "UPath") -> dict[str, _Found]:
    """Returns the stores under an address that have been copied to this host."""
    stores = _stores_on_disk(paths.local_folder(root))
    return {
        k: v for k, v in stores.items() if v.manifest and matching(paths.local_folder(v.folder), DATA_FILES)
    }


def _open_remote(folder: "UPath", text: bytes, request: Request) -> Source:
    """Copies a store to this host and opens it. With a `cache_limit`, or if it does not fit, streams it.

    Args:
        folder: The store's folder in the bucket.
        text: Its manifest.
        request: The arguments of `load`. All the splits under its address share one cache.
    """
    root, copy = request.address or folder, paths.local_folder(folder)
    with explaining_write_errors(f"keep {folder} in the cache, in {copy}", copy):
        if request.cache_limit is not None:
            if matching(copy, DATA_FILES):
                message = "cache_limit does not count the copy in %s, which is not read. You may delete it."
                _log.warning(message, copy)
            return StreamedSource(folder, *read_manifest(folder, text), Caching(root, request.cache_limit))
        with locked(copy):
            if not request.check_input or paths.read_file(copy / MANIFEST) == text:
                with contextlib.suppress(DataError):
                    return stored_source(copy)
            manifest, layout = read_manifest(folder, text)
            # Files are named by their content, so a local file of the right name and size is correct.
            present = {x["file"] for x in layout.files if paths.size_of(copy / x["file"]) == x["bytes"]}
            (copy / MANIFEST).unlink(missing_ok=True)
            remove_unlisted_files(copy, present)
            absent = [entry for entry in layout.files if entry["file"] not in present]
            needed, free = sum(entry["bytes"] for entry in absent), free_bytes(copy)
            if needed <= free:
                copy_files(folder, absent, copy)
                paths.write_file(copy / MANIFEST, text)
                return stored_source(copy)
        cached = size_on_disk(paths.local_folder(root))
        limit = max((free + cached) * _SHARE_OF_FREE_DISK, cached + RESERVED_BYTES)
        message = "%s needs %s, but %s is free, so it is streamed with a cache of %s. cache_limit sets that."
        _log.warning(message, folder, *map(format_bytes, (needed, free, limit)))
        return StreamedSource(folder, manifest, layout, Caching(root, limit))
