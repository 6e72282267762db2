"""A prepared TFDS folder as the input of a store. Only reading it imports TensorFlow."""

from typing import Any

from input_pipeline.datasets.photo_files import PhotoOptions
from input_pipeline.datasets.tfds.prepared import Prepared
from input_pipeline.stores.contents import Contents, Input


def tfds_input(prepared: Prepared, split: str, options: PhotoOptions, shape: Any, only_labels: bool) -> Input:
    def read() -> Contents:
        from input_pipeline.datasets.tfds.contents import read_contents

        return read_contents(prepared, split, options, shape, only_labels)

    return Input(prepared.stamp, read)
