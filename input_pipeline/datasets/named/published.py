"""What `load` needs to know about a data set."""

import abc
import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.base.errors import DataError
from input_pipeline.datasets import download
from input_pipeline.datasets.tfds.dataset import Reading
from input_pipeline.datasets.tfds.prepared import Name, fetch_metadata, find_prepared
from input_pipeline.sources.source import Rows, Source, digest_of
from input_pipeline.sources.splits import tfds_order
from input_pipeline.stores import store

_log = logging.getLogger(__name__)


class Dataset(abc.ABC):
    """A subclass says where a split's files are and how to read them; the store does the rest."""

    name: str
    splits: Sequence[str] = ("train", "test")
    options: Any = None  # whatever else changes the store
    tfds_reading = Reading(only_labels=True)

    @abc.abstractmethod
    def find(self, split: str, folder: Path) -> list[Path] | None:
        """The files under `folder` that hold `split`, if all are there."""

    @abc.abstractmethod
    def read(self, split: str, files: list[Path]) -> store.Contents:
        """The examples in TFDS's order."""

    @abc.abstractmethod
    def remotes(self, split: str, folder: Path) -> Sequence[download.Remote]:
        """What to download, given that `folder` lacks the split."""

    def stamp(self, files: list[Path]) -> str:
        """Something cheap that changes whenever `files` do."""
        return digest_of([(file.name, (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files])

    def open(self, split: str, folder: Path, check_input: bool) -> Source:
        def find() -> store.Input | None:
            files = self.find(split, folder) or self.find(split, download.spare_folder(self.name))
            if files:
                return store.Input(self.stamp(files), functools.partial(self.read, split, files))
            prepared = find_prepared(Name(self.name), folder)
            return self.tfds_reading.input(prepared, split) if prepared and split in prepared.splits else None

        def fetch() -> store.Input:
            fetch_metadata(folder / self.name)
            if found := find():
                return found
            download.download(self.name, self.remotes(split, folder), folder)
            if found := find():
                return found
            raise DataError(f"The files downloaded to {folder} do not hold {self.name}'s {split} split.")

        path = store.store_path(self.name, split, [str(folder), self.options])
        return store.open_or_prepare(path, self.name, find=find, fetch=fetch, check=check_input)


def without_skipped(whole: Source, rows: range) -> Source:
    skipped = {row: file for row, file in whole.info.skipped.items() if row in rows}
    if not skipped:
        return whole.select(slice(rows.start, rows.stop))
    _log.warning(
        "%s: left out %d file(s), listed in info.skipped, such as %s",
        whole.info.name,
        len(skipped),
        min(skipped.values()),
    )
    return whole.select(np.setdiff1d(rows, list(skipped)))


def indexed_contents(
    split: str, rows: Rows, label_names: Mapping[str, Sequence[str]], origin: Path
) -> store.Contents:
    """Checks the labels of rows in the publisher's order, and puts the rows in TFDS's."""
    for name, names in label_names.items():
        wrong = rows[name][(rows[name] < 0) | (rows[name] >= len(names))]
        if wrong.size:
            raise DataError(
                f"{origin} has the {name} {wrong[0]}, but there are {len(names)} classes. "
                "Replace it with a fresh copy."
            )
    order = tfds_order(split, range(len(rows["image"])))
    chunk = {k: v[order].astype(np.int32) if k in label_names else v[order] for k, v in rows.items()}
    return store.Contents([chunk], label_names, str(origin))
