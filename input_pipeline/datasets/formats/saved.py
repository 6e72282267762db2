"""Stores that `Source.save` wrote: one alone, or one for each split in a folder."""

import json
from pathlib import Path

import filelock

from input_pipeline.base import buckets
from input_pipeline.base.disk import check_room
from input_pipeline.base.errors import DataError
from input_pipeline.datasets.dataset import Dataset, Request
from input_pipeline.datasets.folder_tree import files_under, is_photo, subfolders
from input_pipeline.datasets.tfds.prepared import INFO
from input_pipeline.sources.source import Source
from input_pipeline.sources.stored import stored_source
from input_pipeline.stores.store import MANIFEST, is_manifest


def recognise(request: Request) -> Dataset | None:
    return _find_saved(request.path) if request.path and not (request.path / INFO).is_file() else None


class SavedStores(Dataset):
    def __init__(self, folders: dict[str, Path]) -> None:
        self._folders, self.splits = folders, list(folders)

    def open(self, split: str, request: Request) -> Source:
        folder = self._folders[split]
        if buckets.address_of(folder):
            _copy_from_bucket(folder, request.check_input)
        return stored_source(folder)


def _find_saved(root: Path) -> SavedStores | None:
    """In a bucket, it looks at the copies made so far, and asks only if there are none."""
    manifests = [file for file in (root / MANIFEST, *sorted(root.glob(f"*/{MANIFEST}"))) if is_manifest(file)]
    if not manifests:
        manifests = buckets.listed(root, lambda name: name == MANIFEST, depth=2)
        manifests = [file for file in manifests if buckets.fetch_file(file) and is_manifest(file)]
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


def _copy_from_bucket(folder: Path, check_input: bool) -> None:
    """Files are named by their content, so those already here are right."""
    with filelock.FileLock(folder / ".lock"):
        if check_input:
            buckets.fetch_file(folder / MANIFEST)
        try:
            entries = json.loads((folder / MANIFEST).read_bytes())["fields"].values()
            wanted = {folder / Path(entry["file"]).name for entry in entries}
        except (ValueError, LookupError, TypeError, AttributeError):
            return  # opening it says what is wrong
        for file in set(folder.glob("*.bin")) - wanted:
            file.unlink()
        missing = [file for file in wanted if not file.exists()]
        check_room(folder, sum(map(buckets.size_of, missing)), f"A copy of {buckets.shown(folder)}")
        for file in missing:
            if not buckets.fetch_file(file):
                raise DataError(f"{buckets.shown(file)} is missing. Save or copy the store again.")
