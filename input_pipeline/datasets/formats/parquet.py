"""Parquet files, as Hugging Face or anything else writes them."""

import contextlib
import functools
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.base.packages import require
from input_pipeline.datasets.dataset import Dataset, Request
from input_pipeline.datasets.patterns import PARQUET
from input_pipeline.datasets.photo_files import PhotoFile
from input_pipeline.datasets.tables.table import Row, Table, unreadable
from input_pipeline.datasets.tables.tables import Tables, tables_of

_BYTES_PER_READ, _MOST_ROWS_PER_READ = 8 << 20, 1024


def recognise(request: Request) -> Dataset | None:
    files = request.files(PARQUET)
    return Tables("Parquet", tables_of(files, request, Parquet), request) if files else None


class Parquet(Table):
    def __init__(self, files: Sequence[Path]) -> None:
        self.files = files

    @functools.cached_property
    def class_names(self) -> Mapping[str, Sequence[str]]:  # type: ignore[override]
        return next(filter(None, map(_class_names, self.files)), {})

    def rows(self, *, only: Collection[str] | None = None, without: Collection[str] = ()) -> Iterator[Row]:
        for file in self.files:
            try:
                if (own := _class_names(file)) and own != self.class_names:
                    yield Row(str(file), {}, "its class names are not those of the other files")
                    continue
                yield from _rows(file, only, without)
            except (OSError, ValueError, require("pyarrow").ArrowException) as error:
                yield unreadable(file, "Parquet", error)


def _rows(file: Path, only: Collection[str] | None, without: Collection[str]) -> Iterator[Row]:
    """With a buffer, a row group is read a page at a time, however large it is."""
    with require("pyarrow.parquet").ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as opened:
        names = [x for x in opened.schema_arrow.names if x not in without and (only is None or x in only)]
        per_read = _BYTES_PER_READ * opened.metadata.num_rows // file.stat().st_size
        start = 0
        for batch in opened.iter_batches(
            min(per_read + 1, _MOST_ROWS_PER_READ), columns=names, use_threads=False
        ):
            places, start = [f"{file}, row {start + n}" for n in range(len(batch))], start + len(batch)
            columns = {name: _values(batch[name], places, file.parent) for name in names}
            yield from (Row(place, {k: v[n] for k, v in columns.items()}) for n, place in enumerate(places))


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
