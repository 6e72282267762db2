"""A folder that TFDS has prepared, by its path."""

from pathlib import Path

from input_pipeline.base.errors import DataError
from input_pipeline.datasets.dataset import Dataset, Request
from input_pipeline.datasets.folder_tree import glance
from input_pipeline.datasets.named.catalogue import KNOWN
from input_pipeline.datasets.tfds.input import tfds_input
from input_pipeline.datasets.tfds.prepared import INFO, Prepared, fetch_metadata
from input_pipeline.sources.source import Source


def recognise(request: Request) -> Dataset | None:
    if (folder := request.path) and _is_saved_by_datasets(folder):
        raise DataError(f"{folder} was saved by datasets. Use ip.as_source(datasets.load_from_disk(...)).")
    if folder and not (folder / INFO).is_file():
        fetch_metadata(folder, depth=1)
    return TfdsFolder(Prepared.at(folder)) if folder and (folder / INFO).is_file() else None


def _is_saved_by_datasets(folder: Path) -> bool:
    """It has a dataset_info.json too."""
    has_record = any((folder / name).is_file() for name in ("state.json", "dataset_dict.json"))
    return has_record and any(file.endswith(".arrow") for file in glance(folder, 1))


class TfdsFolder(Dataset):
    def __init__(self, prepared: Prepared) -> None:
        self._prepared, self.splits = prepared, prepared.splits

    def open(self, split: str, request: Request) -> Source:
        name, identity = self._prepared.name, [str(self._prepared.folder), request.options.identity]
        shape = KNOWN[name].shape if name in KNOWN else None
        found = tfds_input(self._prepared, split, request.options, shape, only_labels=False)
        return request.prepare(name, split, identity, fetch=lambda: found, check=request.check_input)
