"""Arrays in .npz or .npy files, named as Keras, MedMNIST and most people name them."""

import collections
import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.base.errors import DataError
from input_pipeline.base.schema import Info, fields_of
from input_pipeline.datasets.array_readers import ArrayFile, are_images, arrays_in
from input_pipeline.datasets.dataset import Dataset, Request
from input_pipeline.datasets.patterns import ARRAYS
from input_pipeline.datasets.photo_files import refuse_bad_files
from input_pipeline.datasets.split_words import around_split, files_by_split, named_splits
from input_pipeline.datasets.tables import choosing
from input_pipeline.datasets.tables.table import Row, Table, plain
from input_pipeline.datasets.tables.tables import Tables, checked_layout
from input_pipeline.sources.arrays import ArraySource
from input_pipeline.sources.source import Source

_LABELS = ("y", "label", "labels", "target", "targets")
_ROWS_PER_CHUNK = 4096

_log = logging.getLogger(__name__)


def recognise(request: Request) -> Dataset | None:
    if not (request.path and (files := request.files(ARRAYS))) or are_images(files):
        return None
    root = request.path if request.path.is_dir() else Path(os.path.commonpath([x.parent for x in files]))
    groups: dict[str, list[tuple[str, ArrayFile]]] = collections.defaultdict(list)
    for split, own in files_by_split(files, root).items():
        for array in (array for file in own for array in _arrays(file, request) if array.shape):
            groups[around_split(array.key)[1] or split].append((_column_for(array.name, request), array))
    if request.path.is_file() and request.path.suffix.lower() == ".npy":
        for group, file in itertools.product(groups.values(), _labels_beside(request.path, request.label)):
            group += [("label", array) for array in arrays_in(file)]
        request = dataclasses.replace(request, label="label" if request.label else request.label)
    elif isinstance(request.label, str) and request.label:
        request = dataclasses.replace(request, label=_column(request.label))
    tables = {split: Arrays(groups[name], request) for split, name in named_splits(groups).items()}
    if not (tables := {split: table for split, table in tables.items() if table.image}):
        shapes = ", ".join(f"{x.key} {x.shape}" for group in groups.values() for _, x in group)
        raise DataError(f"{request.name} has no array of images, (N, H, W, C) or (N, H, W), among: {shapes}.")
    return ArrayFiles("NumPy arrays", tables, request)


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
    name = plain("_".join(around_split(key)[::2])) or "image"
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
    """A column may lie in several files, end to end."""

    def __init__(self, arrays: list[tuple[str, ArrayFile]], request: Request) -> None:
        self.files = list(dict.fromkeys(array.file for _, array in arrays))
        self.columns = dict[str, list[ArrayFile]]()
        for column, array in arrays:
            self.columns.setdefault(column, []).append(array)
        images = [name for name, parts in self.columns.items() if len(parts[0].shape) in (3, 4)]
        images = [name for name in images if not any(choosing.is_same_name(name, x) for x in request.roles)]
        if request.image and images:
            self.image = choosing.named(_column(request.image), self.columns, "image")
        elif images:
            self.image = choosing.one_image_column(images, self.files[0])
        sizes = {name: sum(part.shape[0] for part in parts) for name, parts in self.columns.items()}
        size = sizes.get(self.image or "")
        if size is not None and (size != sizes.get("label", size) or not size):
            raise DataError(f"{self.files[0]} needs a label for each image, but its lengths are {sizes}.")
        self.columns = {name: parts for name, parts in self.columns.items() if sizes[name] == size}

    def rows(self, *, only: Collection[str] | None = None, without: Collection[str] = ()) -> Iterator[Row]:
        names = [name for name in self.columns if name not in without and (only is None or name in only)]
        columns = [
            itertools.chain.from_iterable(part.rows() for part in self.columns[name]) for name in names
        ]
        places = (f"{x.file}, {x.key}[{n}]" for x in self.columns[str(self.image)] for n in range(x.shape[0]))
        for place, *values in zip(places, *columns, strict=True):
            yield Row(place, dict(zip(names, values, strict=True)))


class ArrayFiles(Tables):
    """Images that fill one .npy file are read where they lie."""

    def open(self, split: str, request: Request) -> Source:
        table: Any = self.tables[split]
        images, *more = table.columns[table.image]
        is_mapped = images.can_be_mapped and not (more or request.roles)
        return self._mapped(split) if is_mapped else super().open(split, request)

    def _mapped(self, split: str) -> Source:
        table: Any = self.tables[split]
        fields, images = self.fields(split), table.columns[table.image][0].mapped()
        checked_layout(images.field, table)
        faults, chunks = dict[int, str](), []
        rows = enumerate(fields.read(table.rows(without=[table.image]), images=False))
        while some := list(itertools.islice(rows, _ROWS_PER_CHUNK)):
            faults |= {row: file.blamed(file.fault) for row, (file, _) in some if file.fault}
            chunks.append(fields.stack([values for _, (_, values) in some]))
        refuse_bad_files(self._request.options, len(images), faults, "rows")
        others = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
        info = Info(
            self.name,
            {"image": images.field, **fields_of(others)},
            fields.labels.num_classes if fields.labels else None,
            self.label_names(split, fields),
            origin=str(table.columns[table.image][0].file),
            skipped=faults,
            label_column=fields.label_column,
        )
        return ArraySource({"image": images, **others}, info, functools.partial(self._mapped, split))
