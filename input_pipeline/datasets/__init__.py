"""Data sets by name."""

from input_pipeline.datasets import cifar, idx
from input_pipeline.datasets.base import Dataset
from input_pipeline.datasets.pathfinder.release import RELEASES
from input_pipeline.errors import unknown_name
from input_pipeline.folders import StrPath, data_folder
from input_pipeline.source import Concatenation, Source
from input_pipeline.splits import parse_split

_DATASETS: dict[str, Dataset] = {
    each.name: each for each in (cifar.CIFAR10, cifar.CIFAR100, idx.MNIST, idx.FASHION_MNIST, *RELEASES)
}


def load(
    name: str, split: str = "train", *, data_dir: StrPath | None = None, check_input: bool = True
) -> Source:
    """Opens a data set in TFDS's order, downloading and preparing it the first time.

    Args:
        name: "cifar10", "cifar100", "mnist", "fashion_mnist", or "pathfinder32", "64", "128" or
            "256", whose splits are "easy", "intermediate" and "hard".
        split: A TFDS split string, such as "test", "train[:90%]" or "train+test".
        data_dir: Where your files are looked for and downloads go. The default is
            `$TFDS_DATA_DIR`, else `~/tensorflow_datasets`.
        check_input: Whether to prepare again if the files have changed since.
    """
    if name not in _DATASETS:
        raise unknown_name("data set", name, _DATASETS)
    dataset, folder = _DATASETS[name], data_folder(data_dir)
    parts = [
        dataset.open(split_name, folder, check_input, selection)
        for split_name, selection in parse_split(split, dataset.splits)
    ]
    return parts[0] if len(parts) == 1 else Concatenation(parts)
