"""Data sets by name or by folder."""

import os
from collections.abc import Sequence
from pathlib import Path

from input_pipeline.datasets import cifar, idx
from input_pipeline.datasets.base import Dataset, without_skipped
from input_pipeline.datasets.folder_tree import standard_split
from input_pipeline.datasets.image_folder import ImageFolder
from input_pipeline.datasets.imagenet import ImageNet
from input_pipeline.datasets.pathfinder.release import RELEASES
from input_pipeline.errors import DataError, unknown_name
from input_pipeline.folders import StrPath, data_folder
from input_pipeline.photos.prepare import PhotoOptions
from input_pipeline.source import Concatenation, Source
from input_pipeline.splits import parse_slice, parse_split

_ARRAYS = {
    each.name: each for each in (cifar.CIFAR10, cifar.CIFAR100, idx.MNIST, idx.FASHION_MNIST, *RELEASES)
}
NAMES = (*_ARRAYS, ImageNet.name)


def load(
    name: StrPath,
    split: str = "train",
    *,
    data_dir: StrPath | None = None,
    check_input: bool = True,
    class_names: Sequence[str] | None = None,
    store_size: int | None = None,
    skip_bad_files: bool = False,
    use_exif: bool | None = None,
) -> Source:
    """Opens a data set in TFDS's order, downloading and preparing it the first time.

    Args:
        name: "cifar10", "cifar100", "mnist", "fashion_mnist", "imagenet2012"; "pathfinder32", "64",
            "128" or "256", whose splits are its levels; or the path of a folder of photos.
        split: A TFDS split string, such as "test", "train[:90%]" or "train+test".
        data_dir: Where a named data set's files are looked for and downloads go. The default is
            `$TFDS_DATA_DIR`, else `~/tensorflow_datasets`.
        check_input: Whether to prepare again if the files have changed since.
        class_names: A folder's classes, in label order. The default is its train split's, sorted.
        store_size: Stores larger photos once at this short side, as JPEG: lossy, but much faster.
        skip_bad_files: Leaves out photos that cannot be decoded, and lists them in `info.skipped`.
        use_exif: Whether to turn photos upright by their EXIF tag. The default does, except on ImageNet.
    """
    dataset = _dataset(name, PhotoOptions(store_size, skip_bad_files, use_exif).checked(), class_names)
    parts = []
    for split_name, selection in parse_split(split, dataset.splits, standard=standard_split):
        whole = dataset.open(split_name, data_folder(data_dir), check_input)
        parts.append(without_skipped(whole, parse_slice(selection, len(whole))))
    return parts[0] if len(parts) == 1 else Concatenation(parts)


def split_names(name: StrPath) -> Sequence[str]:
    return _dataset(name, PhotoOptions(), None).splits


def _dataset(
    name: StrPath, options: PhotoOptions, class_names: Sequence[str] | None
) -> Dataset | ImageFolder:
    if name in NAMES:  # a folder of the same name is written "./mnist"
        if class_names is not None:
            raise ValueError(f"class_names is for folders; {name} has its own.")
        return _ARRAYS.get(str(name)) or ImageNet(options)
    if name and Path(name).expanduser().is_dir():
        return ImageFolder(Path(name).expanduser().resolve(), options, class_names)
    if isinstance(name, os.PathLike) or os.sep in name:
        raise DataError(f"{name} is not a folder. Give a folder of photos, or one of: {', '.join(NAMES)}.")
    raise unknown_name("data set or folder", name, NAMES)
