"""Stores that `Source.save` wrote: one alone, or one for each split in a folder."""

import json
import logging
from pathlib import Path

from input_pipeline.base import buckets
from input_pipeline.base.disk import check_room
from input_pipeline.base.errors import DataError
from input_pipeline.datasets.dataset import Dataset, Request
from input_pipeline.datasets.folder_tree import files_under, is_photo, subfolders
from input_pipeline.datasets.tfds.prepared import INFO
from input_pipeline.sources.source import Source
from input_pipeline.sources.stored import stored_source
from input_pipeline.stores.store import MANIFEST, is_manifest
from input_pipeline.stores.writing import locked, remove_all_but

_log = logging.getLogger(__name__)


def recognise(request: Request) -> Dataset | None:
    if not (root := request.path) or (root / INFO).is_file():
        return None
    manifests = _in_bucket(root, request.check_input) if buckets.address_of(root) else _on_disk(root)
    if root / MANIFEST in manifests:
        return SavedStores({"train": root})
    folders = {file.parent.name: file.parent for file in manifests}
    if not folders:
        return None
    # A folder of photos stays one, though a store was saved beside its classes.
    others = (
        file for name, path in subfolders(root).items() if name not in folders for file in files_under(path)
    )
    return SavedStores(folders) if not any(map(is_photo, others)) else None


class SavedStores(Dataset):
    def __init__(self, folders: dict[str, Path]) -> None:
        self._folders, self.splits = folders, list(folders)

    def open(self, split: str, request: Request) -> Source:
        if not buckets.address_of(folder := self._folders[split]):
            return stored_source(folder)
        with locked(folder):
            _copy_columns(folder)
            return stored_source(folder)


def _on_disk(root: Path) -> list[Path]:
    return [file for file in (root / MANIFEST, *sorted(root.glob(f"*/{MANIFEST}"))) if is_manifest(file)]


def _in_bucket(root: Path, check_input: bool) -> list[Path]:
    """The bucket says which splits there are, or hosts that had copied some at other times would differ."""
    try:
        manifests = buckets.listed(root, lambda name: name == MANIFEST, depth=2)
        for file in (file for file in manifests if check_input or not file.exists()):
            with locked(file.parent):
                buckets.fetch_file(file)
        if manifests := list(filter(is_manifest, manifests)):
            return manifests
        fault = f"{buckets.shown(root)} no longer holds a store."
    except buckets.UnreachableError as error:
        if not _on_disk(root):
            raise
        fault = str(error)
    if copies := _on_disk(root):
        names = ", ".join(file.parent.name for file in copies)
        _log.warning("%s This host's earlier copy is used, which has only: %s.", fault, names)
    return copies


def _copy_columns(folder: Path) -> None:
    """Files are named by their content, so those already here are right."""
    try:
        entries = json.loads((folder / MANIFEST).read_bytes())["fields"].values()
        wanted = {folder / Path(entry["file"]).name for entry in entries}
    except (ValueError, LookupError, TypeError, AttributeError):
        return  # opening it says what is wrong
    remove_all_but(folder, wanted)
    missing = [file for file in wanted if not file.exists()]
    check_room(folder, sum(map(buckets.size_of, missing)), f"A copy of {buckets.shown(folder)}")
    for file in missing:
        if not buckets.fetch_file(file):
            raise DataError(f"{buckets.shown(file)} is missing. Save or copy the store again.")
