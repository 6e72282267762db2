"""Data sets by name or by path."""

import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from input_pipeline.base import buckets
from input_pipeline.base.errors import DataError, unknown_name
from input_pipeline.base.folders import StrPath, default_data_dir
from input_pipeline.datasets.dataset import Dataset, Request
from input_pipeline.datasets.folder_tree import standard_split
from input_pipeline.datasets.named.catalogue import NAMES
from input_pipeline.datasets.photo_files import PhotoOptions
from input_pipeline.datasets.preparing import without_skipped
from input_pipeline.sources.concatenation import Concatenation
from input_pipeline.sources.source import Source
from input_pipeline.sources.splits import parse_slice, parse_split

# The files of formats/, in the order that they are asked. Each has `recognise(request) -> Dataset | None`.
FORMATS = ["known_name", "saved", "tfds_folder", "image_folder", "tfds_name"]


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
    options = PhotoOptions(store_size, skip_bad_files, use_exif).checked()
    request = _request(name, data_dir, options, class_names, check_input)
    dataset = _recognised(request)
    if class_names is not None and not dataset.takes_class_names:
        raise ValueError(f"class_names is for folders of photos; {name} has its own.")
    parts: dict[str, Source] = {}
    for split_name, selection in parse_split(split, dataset.splits, standard=standard_split):
        whole = dataset.open(split_name, request)
        parts[f"part {len(parts) + 1} ({split_name})"] = without_skipped(
            whole, parse_slice(selection, len(whole))
        )
    return Concatenation(parts) if len(parts) > 1 else parts.popitem()[1]


def split_names(name: StrPath, data_dir: StrPath | None = None) -> Sequence[str]:
    return _recognised(_request(name, data_dir)).every_split()


def is_path(name: StrPath) -> bool:
    """Whether `load` takes `name` for a path. A folder with a known data set's name is written "./mnist"."""
    if isinstance(name, os.PathLike):
        return True
    path = Path(name).expanduser()
    exists = path.is_dir() or (bool(path.suffix) and path.is_file())
    return name not in NAMES and bool(name) and ("://" in name or exists)


def _request(name: StrPath, data_dir: StrPath | None, *more: Any) -> Request:
    path = buckets.local_path(name) if is_path(name) else None
    return Request(str(name), path, buckets.local_path(data_dir or default_data_dir()), *more)


def _recognised(request: Request) -> Dataset:
    for each in FORMATS:
        if dataset := importlib.import_module(f"input_pipeline.datasets.formats.{each}").recognise(request):
            return dataset
    name = request.name
    if request.path and buckets.address_of(request.path):
        raise DataError(f"{name} is no saved store or TFDS folder. Copy photos to a disk to load them.")
    if request.path or os.sep in name:
        raise DataError(f"{name} is not a folder. Give a folder of photos, or a data set's name.")
    raise unknown_name("data set or folder", name, NAMES)
