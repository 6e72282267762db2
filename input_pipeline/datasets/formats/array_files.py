"""Arrays in .npz, .npy or HDF5 files, named as Keras, MedMNIST and most people name them."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from input_pipeline.base.errors import AmbiguityError, DataError
from input_pipeline.base.schema import Info, fields_of
from input_pipeline.datasets.array_readers import ArrayFile, are_images, arrays_in
from input_pipeline.datasets.dataset import Dataset, Request
from input_pipeline.datasets.patterns import ARRAYS
from input_pipeline.datasets.photo_files import PhotoFile, refuse_bad_files
from input_pipeline.datasets.split_words import around_split, named_splits, train_beside
from input_pipeline.datasets.tables import columns
from input_pipeline.datasets.tables.shards import check_accounted_for, may_be_the_data, split_files
from input_pipeline.datasets.tables.split_column import FLAG, with_split_columns
from input_pipeline.datasets.tables.table import Batch, Table, nested, plain
from input_pipeline.datasets.tables.tables import Tables, checked_layout, stacked_rows
from input_pipeline.datasets.templates import escaped
from input_pipeline.sources.arrays import ArraySource
from input_pipeline.sources.fields import check_finite
from input_pipeline.sources.source import Source

_LABELS = ("y", "label", "labels", "target", "targets")

_log = logging.getLogger(__name__)


def recognise(request: Request) -> Dataset | Request | None:
    if not (request.path and may_be_the_data(request, files := request.files(ARRAYS))):
        return None
    if are_images([file for file in files if file.suffix.lower() == ".npy"] if request.listing else files):
        return None if request.listing else _as_folder(files, request)
    groups: dict[str, list[tuple[str, ArrayFile]]] = collections.defaultdict(list)
    for split, own in split_files(files, request).items():
        for array in (array for file in own for array in _arrays(file, request) if array.shape):
            if FLAG.fullmatch(plain(array.key)) and len(array.shape) == 1:
                groups[split].append((array.key, array))
            else:
                groups[around_split(array.key)[1] or split].append((_column_for(array.name, request), array))
    train = None
    if request.path.is_file() and request.path.suffix.lower() == ".npy":
        for group, file in itertools.product(groups.values(), _labels_beside(request.path, request.label)):
            group += [("label", array) for array in arrays_in(file)]
        train = _train_beside(request.path, request)
        request = dataclasses.replace(request, label="label" if request.label else request.label)
    elif isinstance(request.label, str) and request.label:
        request = dataclasses.replace(request, label=_column(request.label))
    request = dataclasses.replace(request, image=request.image and _column(request.image))
    arrays = {split: Arrays(groups[name], request) for split, name in named_splits(groups).items()}
    if not (tables := {split: table for split, table in arrays.items() if table.image}):
        if request.listing and request.listing.photos:
            return None
        shapes = ", ".join(f"{x.key} {x.shape}" for group in groups.values() for _, x in group)
        raise DataError(f"{request.name} has no array of images, (N, H, W, C) or (N, H, W), among: {shapes}.")
    unused = [
        x.key for split, name in named_splits(groups).items() if split not in tables for _, x in groups[name]
    ]
    if unused and request.splits != "" and not request.options.skip_bad_files:
        raise AmbiguityError(
            f"{request.name} has {', '.join(unused)}, but no images of that split. If they say which rows "
            "are in each split, apply them yourself with source.select.",
            ("To load all the rows", {"splits": ""}),
        )
    check_accounted_for("arrays", files, request)
    return ArrayFiles("arrays", with_split_columns(tables, request), request, train)


def _as_folder(files: list[Path], request: Request) -> Request:
    """Returns the request for a folder with only the .npy images that a pattern matched."""
    root = Path(os.path.commonpath(files))
    others = {*root.rglob("*")} - {*files}
    ignore = [escaped(file.relative_to(root).as_posix()) for file in sorted(others) if file.is_file()]
    return dataclasses.replace(request, name=str(root), path=root, ignore=ignore)


def _train_beside(images: Path, request: Request) -> Table | None:
    """Returns the train split beside a held-out .npy file, whose words are numbered as that one's are."""
    for file in train_beside(images)[:1]:
        with contextlib.suppress(DataError):
            labels = [("label", x) for each in _labels_beside(file, None) for x in arrays_in(each)]
            if labels and labels[0][1].dtype.kind in "SU" and request.label is None:
                return Arrays([*(("image", x) for x in arrays_in(file)), *labels], request)
    return None


def _arrays(file: Path, request: Request) -> list[ArrayFile]:
    """A .npy file cannot be skipped: the other columns' rows would be out of step."""
    try:
        return list(arrays_in(file))
    except DataError as error:
        if not (
            request.options.skip_bad_files and len(request.files((".npz",))) > 1 and file.suffix == ".npz"
        ):
            raise
        _log.warning("Left out %s", error)
        return []


def _column_for(key: str, request: Request) -> str:
    """One with a role keeps the name that it was given by."""
    return next((name for name in request.roles if _column(name) == _column(key)), _column(key))


def _column(key: str) -> str:
    """A key without its split."""
    name = plain("_".join(around_split(key)[::2])).removeprefix("set_") or "image"
    return "label" if name in _LABELS else "image" if name == "x" else name


def _labels_beside(images: Path, given: object) -> list[Path]:
    """Such as y_train.npy for x_train.npy, or pets_labels.npy for pets_images.npy."""
    own = plain(images.stem).split("_")

    def fits(file: Path) -> bool:
        words = plain(file.stem).split("_")
        if given is not None:
            return plain(str(given).removesuffix(".npy")) in (plain(file.stem), _column(file.stem))
        rest = [word for word in words if word not in _LABELS]
        is_of_its_split = around_split(file.stem)[1] == around_split(images.stem)[1]
        return len(rest) < len(words) and set(rest) <= set(own) and len(own) <= len(words) and is_of_its_split

    return [file for file in sorted(images.parent.glob("*.npy")) if file != images and fits(file)]


class Arrays(Table):
    """Arrays with a row for each example. A column may lie in several files, end to end."""

    def __init__(self, arrays: list[tuple[str, ArrayFile]], request: Request) -> None:
        self.sources = list(dict.fromkeys(array.file for _, array in arrays))
        self.columns = dict[str, list[ArrayFile]]()
        for column, array in arrays:
            self.columns.setdefault(column, []).append(array)
        fitting = [name for name in self.image_columns() if not columns.find(name, request.roles)]
        self.image = columns.image_column(fitting, request.image, self.sources[0]) if fitting else ""
        sizes = {name: sum(part.shape[0] for part in parts) for name, parts in self.columns.items()}
        size = sizes.get(self.image)
        if size is not None and (size != sizes.get("label", size) or not size):
            raise DataError(f"{self.sources[0]} needs a label for each image, but its lengths are {sizes}.")
        self.columns = {name: parts for name, parts in self.columns.items() if sizes[name] == size}

    def image_columns(self) -> list[str]:
        shapes = {name: parts[0].shape for name, parts in self.columns.items()}
        return [name for name, shape in shapes.items() if len(shape) in (3, 4) and max(shape[1:]) > 1]

    def batches(self, images: Collection[str], *, with_files: bool) -> Iterator[Batch]:
        names = [name for name in self.columns if with_files or name not in images]
        streams = {x: itertools.chain.from_iterable(part.chunks() for part in self.columns[x]) for x in names}
        held = dict.fromkeys(names, np.empty(0))
        for part in self.columns[self.image]:
            start = 0
            while start < part.shape[0]:
                for name in names:
                    while not len(held[name]):
                        held[name] = next(streams[name])
                size = min([part.shape[0] - start, *map(len, held.values())])
                rows, held = {k: v[:size] for k, v in held.items()}, {k: v[size:] for k, v in held.items()}
                place = functools.partial(_place, part, start)
                files = {
                    name: [PhotoFile(place(row), x.nbytes, data=x) for row, x in enumerate(rows[name])]
                    for name in names
                    if name in images
                }
                yield Batch(
                    size, {name: nested(rows[name]) for name in names if name not in images}, place, files
                )
                start += size


def _place(array: ArrayFile, start: int, row: int) -> str:
    return f"{array.file}, {array.key}[{start + row}]"


class ArrayFiles(Tables):
    """Images that fill one .npy file are read where they lie."""

    def open(self, split: str, request: Request) -> Source:
        if isinstance(table := self.tables[split], Arrays) and not (
            request.roles or request.options.store_size
        ):
            images, *more = table.columns[table.image]
            if images.can_be_mapped and not more:
                source = self._mapped(table)
                check_finite(source.columns["image"].array)  # type: ignore[attr-defined]
                return source
        return super().open(split, request)

    def _mapped(self, table: Arrays) -> ArraySource:
        fields, file = self.fields(table), table.columns[table.image][0]
        checked_layout((images := file.mapped()).field, file.file)
        faults, parts, start = dict[int, str](), [], 0
        for batch in table.batches([table.image], with_files=False):
            rows, own = fields.read(batch)
            faults |= {start + row: f"{batch.place(row)}: {fault}" for row, fault in own.items()}
            parts.append(rows)
            start += batch.size
        refuse_bad_files(self._request.options, len(images), faults, "rows")
        others = stacked_rows(parts)
        info = Info(
            self.name,
            {"image": images.field, **fields_of(others)},
            fields.labels.num_classes if fields.labels else None,
            fields.label_names,
            origin=str(file.file),
            skipped=faults,
            label_column=fields.label_column,
        )
        return ArraySource({"image": images, **others}, info, functools.partial(self._mapped, table))
