"""A prepared TFDS folder as the input of a store."""

from typing import NamedTuple

from input_pipeline.datasets.photo_files import PhotoOptions
from input_pipeline.datasets.tfds.prepared import Prepared
from input_pipeline.stores.contents import Contents, Input


class Reading(NamedTuple):
    """How to read a TFDS copy. A data set that we know sets these so as to match its own files."""

    options: PhotoOptions
    only_labels: bool = False  # whether to leave out the other fields
    shape: tuple[int, int, int] | None = None  # where TFDS does not declare it; empty files are skipped


def tfds_input(prepared: Prepared, split: str, reading: Reading) -> Input:
    def read() -> Contents:
        from input_pipeline.datasets.tfds.contents import read_contents  # which imports TensorFlow

        return read_contents(prepared, split, *reading)

    return Input(prepared.stamp, read)
