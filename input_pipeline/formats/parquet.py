"""Parquet and Arrow files, as Hugging Face or anything else writes them, and folders from `save_to_disk`."""

import contextlib
import functools
import itertools
import json
import re
import urllib.parse
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.formats.dataset import Dataset, Request
from input_pipeline.formats.image_files import PhotoFile, stamp_of
from input_pipeline.formats.listing import ARROW, PARQUET, Listing
from input_pipeline.formats.split_names import named_splits
from input_pipeline.formats.tables.columns import is_named_label
from input_pipeline.formats.tables.shards import may_be_the_data, sharded
from input_pipeline.formats.tables.table import (
    ROWS_PER_BATCH,
    Array,
    Batch,
    Table,
    arrow,
    as_numpy,
    is_list,
    standard,
    unreadable,
)
from input_pipeline.formats.templates import any_of
from input_pipeline.io.packages import require
from input_pipeline.schema import AmbiguityError, DataError

# Reads which files are which split from a Hugging Face data set card, or from `save_to_disk`'s notes.


_FRONT_MATTER = re.compile(rb"\s*---\r?\n(.*?)\r?\n---", re.DOTALL)
_MOST_CARD_BYTES = 4 << 20


def is_saved_to_disk(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    )


def declared_splits(request: Request, files: Sequence[Path]) -> dict[str, list[Path]] | None:
    """Returns each split's files, if the folder declares them."""
    if not (listing := request.listing) or request.templates or request.split_patterns:
        return None
    splits = _saved(listing.root) if is_saved_to_disk(listing.root) else _in_card(listing, files)
    return {split: splits[name] for split, name in named_splits(splits).items()} or None


def _saved(root: Path) -> dict[str, list[Path]]:
    try:
        folders = {"train": root}
        if (root / "dataset_dict.json").is_file():
            folders = {x: root / x for x in json.loads((root / "dataset_dict.json").read_bytes())["splits"]}
        states = {name: json.loads((folder / "state.json").read_bytes()) for name, folder in folders.items()}
        return {
            k: [folders[k] / file["filename"] for file in state["_data_files"]] for k, state in states.items()
        }
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise DataError(
            f"{root} is not all that save_to_disk wrote ({error!r}). Save or copy it again."
        ) from None


def _in_card(listing: Listing, files: Sequence[Path]) -> dict[str, list[Path]]:
    paths = {file.relative_to(listing.root).as_posix(): file for file in files}
    tests = {split: any_of(texts) for split, texts in card_patterns(listing, paths).items()}
    return {split: [file for path, file in paths.items() if test(path)] for split, test in tests.items()}


def card_patterns(listing: Listing, files: Collection[str]) -> dict[str, list[str]]:
    """Returns each split's patterns from the `configs` of README.md, where they match any of `files`.

    Of several configs whose files are there, one must be the default.
    """
    front = _FRONT_MATTER.match(listing.start_of("README.md", _MOST_CARD_BYTES))
    if not front or b"configs:" not in front[1]:
        return {}
    yaml = require("yaml")
    try:
        configs = {x["config_name"]: x for x in yaml.safe_load(front[1]).get("configs") or ()}
        patterns = {name: _patterns(config) for name, config in configs.items()}
    except (yaml.YAMLError, LookupError, TypeError, AttributeError) as error:
        raise DataError(
            f"The configs in {listing.root / 'README.md'} cannot be read ({error!r}). Fix them."
        ) from None
    found = {
        k: {x: texts for x, texts in own.items() if any(map(any_of(texts), files))}
        for k, own in patterns.items()
    }
    present = [name for name in found if found[name]]
    chosen = [name for name in present if configs[name].get("default") or name == "default"] or present
    if len(chosen) > 1:
        fixes = [(f"For {x}", {"files": [text for own in found[x].values() for text in own]}) for x in chosen]
        raise AmbiguityError(f"{listing.root} holds several configs: {', '.join(chosen)}.", *fixes[:8])
    return found[chosen[0]] if chosen else {}


def _patterns(config: Any) -> dict[str, list[str]]:
    """`data_files` may be a pattern, a list of them, or a list of splits that each have one or a list."""
    start, given = f"{config['data_dir']}/" if config.get("data_dir") else "", config.get("data_files") or []
    entries = given if isinstance(given, list) else [given]
    splits = dict[str, list[str]]()
    for entry in entries:
        split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        splits.setdefault(split, []).extend(
            start + x for x in (paths if isinstance(paths, list) else [paths])
        )
    return splits


# Parquet and Arrow files, as Hugging Face or anything else writes them, and folders from `save_to_disk`.


_BYTES_PER_READ = 8 << 20
_OF_IMG2DATASET = {"key", "status", "url"}


def recognise(request: Request) -> Dataset | None:
    tars = {file.with_suffix("") for file in request.files((".tar",))}  # img2dataset puts notes beside them.
    files = [file for file in request.files((*PARQUET, *ARROW)) if file.with_suffix("") not in tars]
    with_images = [file for file in files[:1] + files[-1:] if Parquet([file]).may_have_images]
    if not with_images or (
        len(with_images) == 1 and len(files) > 1 and request.listing and request.listing.photos
    ):
        return None  # They may be lists of photos.
    declared = declared_splits(request, files)
    if not declared and not may_be_the_data(request, files):
        return None
    form = "Parquet" if files[0].suffix.lower() in PARQUET else "Arrow"
    return sharded(form, files, request, Parquet, declared)


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    """With a buffer, a row group is read a page at a time, however large it is."""
    if file.suffix.lower() in PARQUET:
        with require("pyarrow.parquet").ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as opened:
            yield opened
    else:
        with arrow().memory_map(str(file)) as mapped:
            is_file_format = mapped.read_at(6, 0) == b"ARROW1"
            yield arrow().ipc.open_file(mapped) if is_file_format else arrow().ipc.open_stream(mapped)


def _schema(file: Path) -> Any:
    """Returns None for a file that cannot be read. Its rows report that."""
    with contextlib.suppress(OSError, ValueError, arrow().ArrowException), _opened(file) as opened:
        return getattr(opened, "schema_arrow", None) or opened.schema
    return None


def _record_batches(file: Path, skipped: Collection[str]) -> Iterator[Any]:
    with _opened(file) as opened:
        if file.suffix.lower() in PARQUET:
            names = [name for name in opened.schema_arrow.names if name not in skipped]
            rows = 1 + _BYTES_PER_READ * opened.metadata.num_rows // file.stat().st_size
            yield from opened.iter_batches(min(rows, ROWS_PER_BATCH), columns=names, use_threads=False)
        elif hasattr(opened, "get_batch"):
            yield from map(opened.get_batch, range(opened.num_record_batches))
        else:
            yield from opened


def _holds_files(kind: Any) -> bool:
    types = arrow().types
    is_binary = types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind)
    return is_binary or (types.is_struct(kind) and kind.get_field_index("bytes") >= 0)


def _holds_pixels(kind: Any) -> bool:
    kind, depth, types = getattr(kind, "storage_type", kind), 0, arrow().types
    while is_list(kind):
        kind, depth = kind.value_type, depth + 1
    return depth in (2, 3) and (types.is_integer(kind) or types.is_floating(kind))


class Parquet(Table):
    """The rows of some Parquet or Arrow files."""

    keeps_types = True

    def __init__(self, files: Sequence[Path]) -> None:
        self.sources = files

    @functools.cached_property
    def _schema(self) -> Any:
        return next((schema for schema in map(_schema, self.sources) if schema is not None), None)

    @property
    def may_have_images(self) -> bool:
        return self._schema is None or bool(self.image_columns())

    @functools.cached_property
    def class_names(self) -> Mapping[str, Sequence[str]]:  # type: ignore[override]
        return next(filter(None, (_class_names(_schema(file)) for file in self.sources)), {})

    @property
    def label(self) -> Sequence[str] | None:  # type: ignore[override]
        return label_of_img2dataset(self._schema.names if self._schema else ())

    def image_columns(self) -> list[str]:
        if self._schema is None:
            return ["image"]
        files = [field.name for field in self._schema if _holds_files(field.type)]
        return files or [field.name for field in self._schema if _holds_pixels(field.type)]

    def stamp(self, images: Collection[str]) -> str:
        """Images that have only a path are files of their own, which may change."""
        paths = (x.path for name in images for x in itertools.takewhile(_is_on_disk, self.sample(name)))
        return stamp_of(itertools.chain(self.sources, paths))

    def batches(self, images: Collection[str], *, with_files: bool) -> Iterator[Batch]:
        for file in self.sources:
            try:
                yield from self._batches_of(file, images, with_files)
            except (OSError, ValueError, arrow().ArrowException) as error:
                yield unreadable(file, "Parquet" if file.suffix.lower() in PARQUET else "Arrow", error)

    def _batches_of(self, file: Path, images: Collection[str], with_files: bool) -> Iterator[Batch]:
        pa, schema, start = arrow(), _schema(file), 0
        if (own := _class_names(schema)) and own != self.class_names:
            yield Batch(
                1, {}, lambda _: str(file), faults={0: "its class names are not those of the other files"}
            )
            return
        unread = [
            field.name for field in schema or () if _holds_files(field.type) and field.name not in images
        ]
        for batch in _record_batches(file, [*unread, *(() if with_files else images)]):
            place = functools.partial(_place, file, start)
            names = [name for name in batch.schema.names if name not in (*images, *unread)]
            values = {name: pa.repeat(value, len(batch)) for name, value in _partition(file).items()}
            values |= {name: standard(batch[name]) for name in names}
            values |= {name: pa.nulls(len(batch), pa.binary()) for name in unread}
            wanted = [name for name in images if with_files and name in batch.schema.names]
            yield Batch(len(batch), values, place, {x: _files(batch[x], place, file.parent) for x in wanted})
            start += len(batch)


def label_of_img2dataset(names: Collection[str], *, is_known: bool = False) -> Sequence[str] | None:
    """Returns the label's columns if these are img2dataset's, which has none unless one is named so."""
    is_known = is_known or _OF_IMG2DATASET.issubset(names)
    return list(filter(is_named_label, names))[:1] if is_known else None


def _is_on_disk(file: PhotoFile) -> bool:
    return file.data is None


def _place(file: Path, start: int, row: int) -> str:
    return f"{file}, row {start + row}"


def _partition(file: Path) -> dict[str, Any]:
    """Returns the columns that Spark and pyarrow keep in the names of folders, as in label=cat/."""
    folders = itertools.takewhile(lambda name: "=" in name, reversed(file.parent.parts))
    pairs = (name.split("=", 1) for name in folders)
    values = {k: urllib.parse.unquote(text) for k, text in pairs if text != "__HIVE_DEFAULT_PARTITION__"}
    return {name: int(text) if text.isdecimal() else text for name, text in values.items()}


def _files(column: Array, place: Any, folder: Path) -> list[PhotoFile | None]:
    column = getattr(column, "storage", column)
    if is_list(column.type):
        whole = as_numpy(column)
        arrays = whole if whole is not None else [_one(column[row : row + 1]) for row in range(len(column))]
        return [x if x is None else PhotoFile(place(row), x.nbytes, data=x) for row, x in enumerate(arrays)]
    return [_as_file(value, place(row), folder) for row, value in enumerate(column.to_pylist())]


def _one(column: Array) -> np.ndarray | None:
    return None if (rows := as_numpy(column)) is None else rows[0]


def _as_file(value: Any, place: str, folder: Path) -> PhotoFile | None:
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str):
        return PhotoFile.at(path := str(folder / value))._replace(place=f"{place} ({path})")
    return PhotoFile(place, len(value), data=value) if isinstance(value, bytes) else None


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Returns those of each `ClassLabel`, or list of them, that Hugging Face's metadata declares."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        inner = {k: v[0] if isinstance(v, list) else v.get("feature", v) for k, v in features.items()}
        return {name: each["names"] for name, each in inner.items() if each.get("_type") == "ClassLabel"}
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}
