"""A data set that comes as its publisher's files, or as TFDS's copy of them."""

import abc
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.formats import download
from input_pipeline.formats.dataset import Dataset, Request
from input_pipeline.formats.image_files import PhotoOptions
from input_pipeline.formats.tfds_files import Name, Prepared, fetch_metadata, find_prepared, tfds_order
from input_pipeline.hashing import digest_of
from input_pipeline.schema import DataError, Rows
from input_pipeline.sources.source import Source
from input_pipeline.store.shards import Chunk, Contents, Input

# A prepared TFDS folder as the input of a store. Only reading it imports TensorFlow.


def tfds_input(prepared: Prepared, split: str, options: PhotoOptions, shape: Any, only_labels: bool) -> Input:
    def read() -> Contents:
        from input_pipeline.formats.tfds_records import read_contents

        return read_contents(prepared, split, options, shape, only_labels)

    return Input(prepared.stamp, read)


# A data set that comes as its publisher's files, or as TFDS's copy of them.


class Published(Dataset):
    """A subclass says where a split's files are and how to read them; the store does the rest."""

    name: str
    splits: Sequence[str] = ("train", "test")
    options: PhotoOptions | None = None  # where its images are photos
    shape: tuple[int, int, int] | None = None  # its images', where TFDS does not declare it

    @abc.abstractmethod
    def find(self, split: str, folder: Path) -> list[Path] | None:
        """The files under `folder` that hold `split`, if all are there."""

    @abc.abstractmethod
    def read(self, split: str, files: list[Path]) -> Contents:
        """The examples in TFDS's order."""

    @abc.abstractmethod
    def remotes(self, split: str, folder: Path) -> Sequence[download.Remote]:
        """What to download, given that `folder` lacks the split."""

    def stamp(self, files: list[Path]) -> str:
        """Something cheap that changes whenever `files` do."""
        return digest_of([(file.name, (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files])

    def open(self, split: str, request: Request) -> Source:
        folder, options = request.data_dir, self.options or PhotoOptions()

        def find() -> Input | None:
            files = self.find(split, folder) or self.find(split, download.spare_folder(self.name))
            if files:
                return Input(self.stamp(files), functools.partial(self.read, split, files))
            prepared = find_prepared(Name(self.name), folder)
            if prepared and split in prepared.splits:
                return tfds_input(prepared, split, options, self.shape, only_labels=True)
            return None

        def fetch() -> Input:
            fetch_metadata(folder / self.name)
            if found := find():
                return found
            download.download(self.name, self.remotes(split, folder), folder)
            if found := find():
                return found
            raise DataError(f"The files downloaded to {folder} do not hold {self.name}'s {split} split.")

        identity = [str(folder), self.options and self.options.identity]
        return request.prepare(self.name, split, identity, find=find, fetch=fetch, check=request.check_input)


def indexed_contents(
    split: str, rows: Rows, label_names: Mapping[str, Sequence[str]], origin: Path
) -> Contents:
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
    return Contents([functools.partial(Chunk, chunk)], len(order), label_names, str(origin))
