"""The base class of the named data sets, which are read from their publisher's files or from TFDS's copy."""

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
from input_pipeline.io.paths import local_folder
from input_pipeline.schema import DataError, Rows
from input_pipeline.sources.source import Source
from input_pipeline.store.shards import Chunk, Contents, Input


class Published(Dataset):
    """A data set that is known by name.

    A subclass says where a split's files are, how to download them and how to read them. This class uses
    those methods to prepare the split's store.

    Attributes:
        name: The name that `load` takes.
        splits: The names of its splits.
        options: How its images are stored, if they are kept encoded.
        shape: The shape of its images, if TFDS does not declare it.
    """

    name: str
    splits: Sequence[str] = ("train", "test")
    options: PhotoOptions | None = None
    shape: tuple[int, int, int] | None = None

    @abc.abstractmethod
    def find(self, split: str, folder: Path) -> list[Path] | None:
        """Returns the files under `folder` that hold `split`, or None if any of them is missing."""

    @abc.abstractmethod
    def read(self, split: str, files: list[Path]) -> Contents:
        """Returns the examples in the files that `find` gave, in TFDS's order."""

    @abc.abstractmethod
    def remotes(self, split: str, folder: Path) -> Sequence[download.Remote]:
        """Returns the files to download when `folder` lacks the split.

        Raises:
            DataError: If the user must download the data set by hand.
        """

    def stamp(self, files: list[Path]) -> str:
        """Returns a string that is quick to compute and changes whenever `files` change."""
        stats = [(file.name, file.stat()) for file in files]
        return digest_of([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats])

    def open(self, split: str, request: Request) -> Source:
        data_dir, folder = request.data_dir, local_folder(request.data_dir)

        def find() -> Input | None:
            files = self.find(split, folder) or self.find(split, download.spare_folder(self.name))
            if files:
                return Input(self.stamp(files), functools.partial(self.read, split, files))
            prepared = find_prepared(Name(self.name), data_dir)
            if prepared and split in prepared.splits:
                options = self.options or PhotoOptions()
                return tfds_input(prepared, split, options, self.shape, only_labels=True)
            return None

        def fetch() -> Input:
            fetch_metadata(data_dir / self.name)
            if found := find():
                return found
            download.download(self.name, self.remotes(split, folder), data_dir)
            if found := find():
                return found
            raise DataError(f"The files downloaded to {folder} do not hold {self.name}'s {split} split.")

        identity = [str(folder), self.options.identity if self.options else None]
        return request.prepare(self.name, split, identity, find=find, fetch=fetch, check=request.check_input)


def tfds_input(
    prepared: Prepared,
    split: str,
    options: PhotoOptions,
    shape: Any,
    only_labels: bool,
    with_boxes: bool = False,
) -> Input:
    """Returns a split of a prepared TFDS folder as a store's input. Only reading it imports TensorFlow."""

    def read() -> Contents:
        from input_pipeline.formats.tfds_records import read_contents

        return read_contents(prepared, split, options, shape, only_labels, with_boxes)

    return Input(prepared.stamp, read)


def contents_in_tfds_order(
    split: str, rows: Rows, label_names: Mapping[str, Sequence[str]], origin: Path
) -> Contents:
    """Checks the labels of a split that is held in memory, and puts its rows in TFDS's order.

    Args:
        split: The split's name, on which TFDS's order depends.
        rows: All the examples, in the publisher's order.
        label_names: The class names of each label field.
        origin: Where the rows were read from.

    Raises:
        DataError: If a label is not the number of a class.
    """
    for field, names in label_names.items():
        labels = rows[field]
        invalid = labels[(labels < 0) | (labels >= len(names))]
        if invalid.size:
            raise DataError(
                f"{origin} has the {field} {invalid[0]}, but there are {len(names)} classes. "
                "Replace it with a fresh copy."
            )
    order = tfds_order(split, range(len(rows["image"])))
    ordered = {field: values[order] for field, values in rows.items()}
    for field in label_names:
        ordered[field] = ordered[field].astype(np.int32)
    return Contents([functools.partial(Chunk, ordered)], len(order), label_names, str(origin))
