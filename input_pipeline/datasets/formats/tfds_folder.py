"""A folder that TFDS has prepared, by its path."""

from input_pipeline.datasets.dataset import Dataset, Request
from input_pipeline.datasets.hub import is_saved_to_disk
from input_pipeline.datasets.named.catalogue import KNOWN
from input_pipeline.datasets.tfds.input import tfds_input
from input_pipeline.datasets.tfds.prepared import INFO, Prepared, fetch_metadata
from input_pipeline.sources.source import Source


def recognise(request: Request) -> Dataset | None:
    if (folder := request.path) and is_saved_to_disk(folder):  # It has a dataset_info.json too.
        return None
    if folder and not (folder / INFO).is_file():
        fetch_metadata(folder, depth=1)
    return TfdsFolder(Prepared.at(folder)) if folder and (folder / INFO).is_file() else None


class TfdsFolder(Dataset):
    def __init__(self, prepared: Prepared) -> None:
        self._prepared, self.splits = prepared, prepared.splits

    def open(self, split: str, request: Request) -> Source:
        name, identity = self._prepared.name, [str(self._prepared.folder), request.options.identity]
        shape = KNOWN[name].shape if name in KNOWN else None
        found = tfds_input(self._prepared, split, request.options, shape, only_labels=False)
        return request.prepare(name, split, identity, fetch=lambda: found, check=request.check_input)
