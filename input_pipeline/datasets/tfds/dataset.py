"""A prepared TFDS folder as the input of a store."""

import dataclasses
from pathlib import Path

from input_pipeline.datasets.download import spare_folder
from input_pipeline.datasets.photo_files import PhotoOptions
from input_pipeline.datasets.tfds.prepared import Name, Prepared, fetch_metadata, find_prepared
from input_pipeline.sources.source import Source
from input_pipeline.stores import store


@dataclasses.dataclass(frozen=True)
class Reading:
    """How to read a TFDS copy. A data set that we know sets these so as to match its own files."""

    options: PhotoOptions = dataclasses.field(default_factory=PhotoOptions)
    only_labels: bool = False  # whether to leave out the other fields
    shape: tuple[int, int, int] | None = None  # where TFDS does not declare it; empty files are skipped

    def input(self, prepared: Prepared, split: str) -> store.Input:
        def read() -> store.Contents:
            from input_pipeline.datasets.tfds.contents import read_contents

            return read_contents(prepared, split, self)

        return store.Input(prepared.stamp, read)


class TfdsDataset:
    def __init__(self, prepared: Prepared, reading: Reading) -> None:
        self._prepared, self._reading, self.splits = prepared, reading, prepared.splits

    def open(self, split: str, _: Path, check_input: bool) -> Source:
        found, name = self._reading.input(self._prepared, split), self._prepared.name
        path = store.store_path(name, split, [str(self._prepared.folder), self._reading.options])
        return store.open_or_prepare(path, name, find=lambda: found, fetch=lambda: found, check=check_input)


def find_or_download(name: Name, data_dir: Path) -> Prepared:
    if found := find_prepared(name, data_dir) or find_prepared(name, spare_folder("tfds")):
        return found
    fetch_metadata(data_dir / name.dataset)
    if found := find_prepared(name, data_dir):
        return found
    from input_pipeline.datasets.tfds.builders import download_and_prepare

    return Prepared.at(download_and_prepare(name, data_dir))
