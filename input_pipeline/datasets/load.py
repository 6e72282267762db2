"""Data sets by name or by path."""

import importlib
import numbers
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from input_pipeline.base import buckets
from input_pipeline.base.errors import DataError, unknown_name
from input_pipeline.base.folders import StrPath, default_data_dir
from input_pipeline.base.schema import Range, checked_range
from input_pipeline.datasets import patterns
from input_pipeline.datasets.dataset import Dataset, Request
from input_pipeline.datasets.named.catalogue import NAMES
from input_pipeline.datasets.photo_files import PhotoOptions
from input_pipeline.datasets.preparing import without_skipped
from input_pipeline.datasets.split_words import standard_split
from input_pipeline.sources.concatenation import Concatenation
from input_pipeline.sources.roles import Roles, checked_roles, with_roles
from input_pipeline.sources.source import Source
from input_pipeline.sources.splits import parse_slice, parse_split
from input_pipeline.sources.stored import with_pixel_range

# The files of formats/, in the order that they are asked. Each has `recognise(request)`, which gives a
# Dataset, None, or another Request to ask them all.
FORMATS = [
    "known_name",
    "saved",
    "tfds_folder",
    "parquet",
    "webdataset",
    "numpy_files",
    "archive",
    "photo_list",
    "npy_images",
    "mask_folder",
    "image_folder",
    "tfds_name",
]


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
    image: str | None = None,
    label: str | Sequence[str] | None = None,
    pixel_range: Range | None = None,
    roles: Roles | None = None,
    cache_limit: float | None = None,
) -> Source:
    """Opens a data set, downloading and preparing it the first time.

    Args:
        name: "cifar10", "cifar100", "mnist", "fashion_mnist", "imagenet2012"; "pathfinder32", "64",
            "128" or "256", whose splits are its levels, or as in "pathfinder32_s5", S5's; any TFDS image
            data set, as "NAME[/CONFIG][:VERSION]"; or a path. That may be a folder of photos, a prepared
            TFDS folder or a saved store; Parquet, WebDataset, CSV, TSV, JSON Lines or NumPy files, as one,
            a pattern or a folder; or a zip or tar of any of those.
        split: A TFDS split string, such as "test", "train[:90%]" or "train+test".
        data_dir: Where a named data set's files are looked for and downloads go; it may be a gs://
            path. The default is `$TFDS_DATA_DIR`, else `~/tensorflow_datasets`.
        check_input: Whether to prepare again if the files have changed since.
        class_names: Your files' classes, in label order. The default is the train split's, sorted.
        store_size: Stores larger photos once at this short side, as JPEG: lossy, but much faster.
        skip_bad_files: Leaves out the photos and rows that cannot be used, and lists them in `info.skipped`.
        use_exif: Whether to turn photos upright by their EXIF tag. The default does so for your own files.
        image: The column, member or array that holds the images, where that is not evident.
        label: The one that holds the labels; several, in a list or between commas; or "" for none.
        pixel_range: The values of black and white, as for `from_arrays`. With it, image files keep
            their own depth and bands, and must have one size or a `store_size`.
        roles: The columns or fields that move with the image, as for `from_arrays`. A folder with
            images/ and masks/ needs none: it has the label map "segmentation".
        cache_limit: Reads a saved store in place from its bucket, and keeps at most this many bytes of it on
            disk, for all its splits and processes together. Without it, a store that fits is copied.
    """
    request = request_for(
        name,
        data_dir=data_dir,
        check_input=check_input,
        class_names=class_names,
        store_size=store_size,
        skip_bad_files=skip_bad_files,
        use_exif=use_exif,
        image=image,
        label=label,
        pixel_range=pixel_range,
        roles=roles,
        cache_limit=cache_limit,
    )
    return load_split(request, split)


def load_split(request: Request, split: str) -> Source:
    name, (dataset, request) = request.name, _recognised(request)
    if request.cache_limit is not None and not dataset.reads_in_place:
        raise ValueError(
            f"cache_limit is for a saved store, and {name} would be prepared whole on this disk. Leave it "
            "out, or write a store with `python -m input_pipeline prepare INPUT --out gs://...` to load."
        )
    if request.class_names is not None and not dataset.takes_class_names:
        raise ValueError(f"class_names is for your own files; {name} has its own.")
    if (request.image or request.label is not None) and not dataset.takes_columns:
        raise ValueError(f"image and label name the columns of a list or a table, and {name} is neither.")
    parts: dict[str, Source] = {}
    for split_name, selection in parse_split(split, dataset.splits, standard=_respelling(dataset)):
        whole = dataset.open(split_name, request)
        parts[f"part {len(parts) + 1} ({split_name})"] = without_skipped(
            whole, parse_slice(selection, len(whole))
        )
    source = Concatenation(parts) if len(parts) > 1 else parts.popitem()[1]
    return with_pixel_range(with_roles(source, request.roles), request.pixel_range)


def split_names(name: StrPath, **load_options: Any) -> Sequence[str]:
    return _recognised(request_for(name, **load_options))[0].every_split()


def is_path(name: StrPath) -> bool:
    """Whether `load` takes `name` for a path. A folder with a known data set's name is written "./mnist"."""
    if isinstance(name, os.PathLike):
        return True
    path = Path(name).expanduser()
    exists = path.is_dir() or (bool(path.suffix) and path.is_file())
    is_like_one = "://" in name or name.lower().endswith(patterns.SUFFIXES) or patterns.is_pattern(name)
    return name not in NAMES and bool(name) and (is_like_one or exists)


def _respelling(dataset: Dataset) -> Callable[[str], str]:
    return lambda name: (
        dataset.aliases.get(name) or dataset.aliases.get(standard_split(name), standard_split(name))
    )


def request_for(
    name: StrPath,
    *,
    data_dir: StrPath | None = None,
    class_names: Iterable[Any] | None = None,
    store_size: int | None = None,
    skip_bad_files: bool = False,
    use_exif: bool | None = None,
    pixel_range: Range | None = None,
    roles: Roles | None = None,
    cache_limit: float | None = None,
    **others: Any,
) -> Request:
    if not isinstance(name, str | os.PathLike):
        raise ValueError(f"load takes a name or a path. For a {type(name).__name__}, use as_source.")
    path = buckets.local_path(name) if is_path(name) else None
    if path and path.is_file() and not buckets.address_of(path):
        path = patterns.file_path(os.fspath(name))
    return Request(
        os.fspath(name) if path else str(name),
        path,
        buckets.local_path(data_dir or default_data_dir()),
        PhotoOptions(store_size, skip_bad_files, use_exif).checked(),
        None if class_names is None else list(map(str, class_names)),
        pixel_range=checked_range(pixel_range),
        roles=checked_roles(roles),
        cache_limit=_checked_limit(cache_limit),
        **others,
    )


def _checked_limit(limit: Any) -> float | None:
    if limit is None or (
        isinstance(limit, numbers.Real) and not isinstance(limit, bool) and 0 <= float(limit) < 2**63
    ):
        return None if limit is None else float(limit)
    raise ValueError(f"cache_limit must be a number of bytes, such as 20 * 2**30 or 20e9, not {limit!r}.")


def _recognised(request: Request) -> tuple[Dataset, Request]:
    for each in FORMATS:
        if found := importlib.import_module(f"input_pipeline.datasets.formats.{each}").recognise(request):
            return _recognised(found) if isinstance(found, Request) else (found, request)
    name, kinds = request.name, f"a folder, or {', '.join(patterns.SUFFIXES)} files"
    if request.path and buckets.address_of(request.path):
        raise DataError(f"{name} is no saved store or TFDS folder. Copy other data to a disk to load it.")
    if request.files(("",)):
        raise DataError(f"{name} is not data that load reads: {kinds}, with one archive at a time.")
    if request.path or os.sep in name:
        raise DataError(f"{name} is not a folder or a file. Give a data set's name, {kinds}.")
    raise unknown_name("data set or folder", name, NAMES)
