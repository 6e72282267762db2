"""Data sets by name or by folder."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from input_pipeline.base import buckets
from input_pipeline.base.errors import DataError, unknown_name
from input_pipeline.base.folders import StrPath, default_data_dir
from input_pipeline.datasets.folder_tree import standard_split
from input_pipeline.datasets.formats.image_folder import ImageFolder
from input_pipeline.datasets.formats.saved import find_saved
from input_pipeline.datasets.named import cifar, idx
from input_pipeline.datasets.named.imagenet import ImageNet
from input_pipeline.datasets.named.pathfinder import RELEASES
from input_pipeline.datasets.named.published import without_skipped
from input_pipeline.datasets.photo_files import PhotoOptions
from input_pipeline.datasets.tfds.dataset import Reading, TfdsDataset, find_or_download
from input_pipeline.datasets.tfds.prepared import INFO, Name, Prepared, fetch_metadata
from input_pipeline.sources.source import Concatenation, Source
from input_pipeline.sources.splits import parse_slice, parse_split

_ARRAYS = {
    each.name: each for each in (cifar.CIFAR10, cifar.CIFAR100, idx.MNIST, idx.FASHION_MNIST, *RELEASES)
}
NAMES = (*_ARRAYS, ImageNet.name)


class Splits(Protocol):
    @property
    def splits(self) -> Sequence[str]: ...

    def open(self, split: str, data_dir: Path, check_input: bool, /) -> Source: ...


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
            "128" or "256", whose splits are its levels; any TFDS image data set, as
            "NAME[/CONFIG][:VERSION]"; or the path of a folder of photos, a prepared TFDS folder or
            a saved store.
        split: A TFDS split string, such as "test", "train[:90%]" or "train+test".
        data_dir: Where a named data set's files are looked for and downloads go; it may be a gs://
            path. The default is `$TFDS_DATA_DIR`, else `~/tensorflow_datasets`.
        check_input: Whether to prepare again if the files have changed since.
        class_names: A folder's classes, in label order. The default is its train split's, sorted.
        store_size: Stores larger photos once at this short side, as JPEG: lossy, but much faster.
        skip_bad_files: Leaves out photos that cannot be decoded, and lists them in `info.skipped`.
        use_exif: Whether to turn photos upright by their EXIF tag. The default does so for folders.
    """
    folder = buckets.local_path(data_dir or default_data_dir())
    dataset = _dataset(
        name, folder, PhotoOptions(store_size, skip_bad_files, use_exif).checked(), class_names
    )
    if class_names is not None and not isinstance(dataset, ImageFolder):
        raise ValueError(f"class_names is for folders of photos; {name} has its own.")
    parts = []
    for split_name, selection in parse_split(split, dataset.splits, standard=standard_split):
        whole = dataset.open(split_name, folder, check_input)
        parts.append(without_skipped(whole, parse_slice(selection, len(whole))))
    return parts[0] if len(parts) == 1 else Concatenation(parts)


def split_names(name: StrPath, data_dir: StrPath | None = None) -> Sequence[str]:
    return _dataset(name, buckets.local_path(data_dir or default_data_dir()), PhotoOptions(), None).splits


def is_path(name: StrPath) -> bool:
    """A folder that shares a known data set's name is written "./mnist"."""
    if isinstance(name, os.PathLike):
        return True
    return name not in NAMES and bool(name) and ("://" in name or Path(name).expanduser().is_dir())


def _dataset(
    name: StrPath, data_dir: Path, options: PhotoOptions, class_names: Sequence[str] | None
) -> Splits:
    if name in NAMES:
        return _ARRAYS.get(str(name)) or ImageNet(options)
    if is_path(name):
        folder = buckets.local_path(name)
        if not (folder / INFO).is_file():
            if saved := find_saved(folder):
                return saved
            fetch_metadata(folder, depth=1)
        if (folder / INFO).is_file():
            return _tfds(Prepared.at(folder), options)
        if buckets.address_of(folder):
            raise DataError(f"{name} is no saved store or TFDS folder. Copy photos to a disk to load them.")
        if folder.is_dir():
            return ImageFolder(folder, options, class_names)
    elif tfds_name := Name.parse(str(name)):
        return _tfds(find_or_download(tfds_name, data_dir), options)
    if isinstance(name, os.PathLike) or os.sep in name:
        raise DataError(f"{name} is not a folder. Give a folder of photos, or a data set's name.")
    raise unknown_name("data set or folder", name, NAMES)


def _tfds(prepared: Prepared, options: PhotoOptions) -> TfdsDataset:
    shape = _ARRAYS[prepared.name].tfds_reading.shape if prepared.name in _ARRAYS else None
    return TfdsDataset(prepared, Reading(options, shape=shape))
