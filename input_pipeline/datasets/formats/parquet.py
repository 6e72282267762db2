"""Parquet files, as Hugging Face or anything else writes them."""

import contextlib
import functools
import itertools
import json
import urllib.parse
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.base.packages import require
from input_pipeline.datasets.dataset import Dataset, Request
from input_pipeline.datasets.patterns import PARQUET
from input_pipeline.datasets.photo_files import PhotoFile
from input_pipeline.datasets.split_words import are_splits, named_splits
from input_pipeline.datasets.tables.table import NO_SPLIT, SPLIT_COLUMNS, Row, Table, plain, unreadable
from input_pipeline.datasets.tables.tables import Tables, tables_of

_BYTES_PER_READ, _MOST_ROWS_PER_READ = 8 << 20, 1024


def recognise(request: Request) -> Dataset | None:
    tars = {file.with_suffix("") for file in request.files((".tar",))}  # img2dataset puts notes beside them
    if not (files := [file for file in request.files(PARQUET) if file.with_suffix("") not in tars]):
        return None
    tables = tables_of(files, request, Parquet)
    return Tables("Parquet", (len(tables) == 1 and _by_split_column(files)) or tables, request)


def _by_split_column(files: Sequence[Path]) -> dict[str, Table]:
    with contextlib.suppress(OSError, ValueError, require("pyarrow").ArrowException):  # its rows report that
        columns = require("pyarrow.parquet").read_schema(files[0]).names
        for column in (name for name in columns if plain(name) in SPLIT_COLUMNS):
            rows = (row for row in Parquet(files).rows(only=[column]) if not row.fault)
            names = {_split_name(row.values.get(column)) for row in rows}
            if len(names) > 1 and are_splits(names - {NO_SPLIT}):
                return {k: Parquet(files, (column, name)) for k, name in named_splits(sorted(names)).items()}
    return {}


def _split_name(value: object) -> str:
    return str(value or NO_SPLIT).lower()


class Parquet(Table):
    """`where` is a column, and the split that it names in the rows to keep."""

    def __init__(self, files: Sequence[Path], where: tuple[str, str] | None = None) -> None:
        self.files, self._where = files, where

    @functools.cached_property
    def class_names(self) -> Mapping[str, Sequence[str]]:  # type: ignore[override]
        return next(filter(None, map(_class_names, self.files)), {})

    def rows(self, *, only: Collection[str] | None = None, without: Collection[str] = ()) -> Iterator[Row]:
        for file in self.files:
            try:
                if (own := _class_names(file)) and own != self.class_names:
                    yield Row(str(file), {}, "its class names are not those of the other files")
                    continue
                if not self._where:
                    yield from _rows(file, only, without)
                    continue
                column, name = self._where
                for row in _rows(file, only and [*only, column], without):
                    if _split_name(row.values.get(column)) == name:
                        yield row._replace(values={k: v for k, v in row.values.items() if k != column})
            except (OSError, ValueError, require("pyarrow").ArrowException) as error:
                yield unreadable(file, "Parquet", error)


def _rows(file: Path, only: Collection[str] | None, without: Collection[str]) -> Iterator[Row]:
    """With a buffer, a row group is read a page at a time, however large it is."""
    with require("pyarrow.parquet").ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as opened:
        names = [x for x in opened.schema_arrow.names if x not in without and (only is None or x in only)]
        per_read = _BYTES_PER_READ * opened.metadata.num_rows // file.stat().st_size
        start, partition = 0, _partition(file)
        for batch in opened.iter_batches(
            min(per_read + 1, _MOST_ROWS_PER_READ), columns=names, use_threads=False
        ):
            places, start = [f"{file}, row {start + n}" for n in range(len(batch))], start + len(batch)
            columns = {name: _values(batch[name], places, file.parent) for name in names}
            yield from (
                Row(place, partition | {k: v[n] for k, v in columns.items()})
                for n, place in enumerate(places)
            )


def _partition(file: Path) -> dict[str, Any]:
    """The columns that Spark and pyarrow keep in the names of folders, as in label=cat/."""
    pairs = (
        name.split("=", 1) for name in itertools.takewhile(lambda x: "=" in x, reversed(file.parent.parts))
    )
    values = {
        name: urllib.parse.unquote(text) for name, text in pairs if text != "__HIVE_DEFAULT_PARTITION__"
    }
    return {name: int(text) if text.isdecimal() else text for name, text in values.items()}


def _values(column: Any, places: list[str], folder: Path) -> list[Any]:
    types = require("pyarrow").types
    column = getattr(column, "storage", column)
    leaf, depth = column.type, 0
    while types.is_nested(leaf) and hasattr(leaf, "value_type"):
        leaf, depth = leaf.value_type, depth + 1
    values = column.to_pylist()
    if depth > 1 and (types.is_integer(leaf) or types.is_floating(leaf)):
        return [_array(value, leaf.to_pandas_dtype()) for value in values]
    if types.is_temporal(leaf) or types.is_decimal(leaf):
        return [value if value is None or depth else str(value) for value in values]
    return [_as_file(value, place, folder) for value, place in zip(values, places, strict=True)]


def _array(value: Any, dtype: Any) -> Any:
    with contextlib.suppress(ValueError, TypeError):  # lists of several lengths
        return value and np.array(value, dtype)
    return value


def _as_file(value: Any, place: str, folder: Path) -> Any:
    if isinstance(value, dict) and "bytes" in value:
        if value["bytes"] is None and value.get("path"):
            return PhotoFile.at(path := str(folder / value["path"]))._replace(place=f"{place} ({path})")
        value = value["bytes"]
    return PhotoFile(place, len(value), data=value) if isinstance(value, bytes) else value


def _class_names(file: Path) -> dict[str, list[str]]:
    """Those of each `ClassLabel`, or list of them, that Hugging Face's metadata declares."""
    arrow = require("pyarrow")
    try:
        metadata = require("pyarrow.parquet").read_schema(file).metadata
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        inner = {k: v[0] if isinstance(v, list) else v.get("feature", v) for k, v in features.items()}
        return {name: each["names"] for name, each in inner.items() if each.get("_type") == "ClassLabel"}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, arrow.ArrowException):
        return {}
