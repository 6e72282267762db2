"""Stores that `Source.save` wrote: one alone, or one for each split in a folder."""

import contextlib
import functools
import itertools
import json
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from input_pipeline.base import buckets
from input_pipeline.base.errors import DataError
from input_pipeline.base.folders import matching
from input_pipeline.base.parallel import in_threads
from input_pipeline.base.writing import replacing
from input_pipeline.datasets.bucket_stores import open_in_bucket
from input_pipeline.datasets.dataset import Dataset, Request
from input_pipeline.datasets.listing import files_under, is_photo, subfolders
from input_pipeline.datasets.tfds.prepared import INFO
from input_pipeline.sources.classes import renamed
from input_pipeline.sources.labels import has_words
from input_pipeline.sources.source import Source
from input_pipeline.sources.stored import stored_source
from input_pipeline.stores.locking import locked
from input_pipeline.stores.manifest import DATA_FILES, MANIFEST, is_manifest
from input_pipeline.stores.remote.copying import manifest_text
from input_pipeline.stores.workshop import WORKSHOP

_log = logging.getLogger(__name__)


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
