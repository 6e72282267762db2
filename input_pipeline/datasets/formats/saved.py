"""Stores that `Source.save` wrote: one alone, or one for each split in a folder."""

import contextlib
import json
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from input_pipeline.base import buckets
from input_pipeline.base.disk import check_room
from input_pipeline.base.errors import DataError
from input_pipeline.base.folders import matching
from input_pipeline.datasets.dataset import Dataset, Request
from input_pipeline.datasets.folder_tree import files_under, is_photo, subfolders
from input_pipeline.datasets.tfds.prepared import INFO
from input_pipeline.sources.classes import renamed
from input_pipeline.sources.labels import has_words
from input_pipeline.sources.source import Source
from input_pipeline.sources.stored import stored_source
from input_pipeline.stores.column_files import COLUMN_FILES
from input_pipeline.stores.store import MANIFEST, is_manifest
from input_pipeline.stores.writing import WORKSHOP, locked, remove_all_but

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
    def __init__(self, folders: dict[str, Path], unconfirmed: DataError | None = None) -> None:
        self._folders, self.splits, self._unconfirmed = folders, list(folders), unconfirmed

    def every_split(self) -> Sequence[str]:
        """A recipe would make up for a test split that is only missing from this host's copy."""
        if self._unconfirmed and "test" not in self.splits:
            raise self._unconfirmed
        return self.splits

    def open(self, split: str, request: Request) -> Source:
        """Words are numbered as the train split's are."""
        source = _opened(self._folders[split])
        if has_words(source.info) and split != "train" and "train" in self._folders:
            with contextlib.suppress(
                OSError, ValueError, LookupError, TypeError
            ):  # opening train says what is wrong
                return renamed(
                    source,
                    json.loads((self._folders["train"] / MANIFEST).read_bytes())["label_names"]["label"],
                )
        return source


def _opened(folder: Path) -> Source:
    if not buckets.address_of(folder):
        return stored_source(folder)
    with locked(folder):
        _copy_columns(folder)
        with contextlib.suppress(DataError):
            return stored_source(folder)
        for file in folder.glob(COLUMN_FILES):  # it may be only this copy that is damaged
            if file.stat().st_size != buckets.size_of(file):
                buckets.fetch_file(file)
        return stored_source(folder)


def _on_disk(root: Path) -> list[Path]:
    whole = [file for file in (root / MANIFEST, *matching(root, f"*/{MANIFEST}")) if is_manifest(file)]
    return _with_unfinished(
        whole, matching(root, f"*/{COLUMN_FILES}") + matching(root, f"*/{WORKSHOP}") if whole else []
    )


def _with_unfinished(manifests: list[Path], parts: Iterable[Path]) -> list[Path]:
    """A split that lacks its manifest is still a split, and opening it says what is wrong."""
    return sorted({*manifests, *(part.with_name(MANIFEST) for part in parts)})


def _in_bucket(root: Path, check_input: bool) -> list[Path]:
    """The bucket says which splits there are, or hosts that had copied some at other times would differ."""
    files = buckets.listed(root, lambda name: name == MANIFEST or Path(name).match(COLUMN_FILES), depth=2)
    manifests = [file for file in files if file.name == MANIFEST]
    for file in (file for file in manifests if check_input or not file.exists()):
        with locked(file.parent):
            buckets.fetch_file(file)
    if manifests := list(filter(is_manifest, manifests)):
        return _with_unfinished(manifests, (x for x in files if x.name != MANIFEST and x.parent != root))
    return _earlier_copies(root, f"{buckets.shown(root)} no longer holds a store.")


def _earlier_copies(root: Path, fault: str) -> list[Path]:
    if copies := _on_disk(root):
        names = ", ".join(file.parent.name for file in copies)
        _log.warning("%s This host's earlier copy is used, which has only: %s.", fault, names)
    return copies


def _copy_columns(folder: Path) -> None:
    """Files are named by their content, so those already here are right."""
    try:
        entries = json.loads((folder / MANIFEST).read_bytes())["fields"].values()
        wanted = {folder / Path(entry["file"]).name for entry in entries}
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
        return  # opening it says what is wrong
    remove_all_but(folder, wanted)
    missing = [file for file in wanted if not file.exists()]
    check_room(folder, sum(map(buckets.size_of, missing)), f"A copy of {buckets.shown(folder)}")
    for file in missing:
        if not buckets.fetch_file(file):
            raise DataError(f"{buckets.shown(file)} is missing. Save or copy the store again.")
