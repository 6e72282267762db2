"""Parquet and Arrow files can contain images, as the data sets on the Hugging Face Hub do.

An image is a Hugging Face `{bytes, path}` struct, a binary value, or nested lists of numbers. If a struct has
only a `path`, the image is read from that file. Partition folders such as `label=cat/` become columns. Error
messages count rows from 0.

**Splits.** What the folder contains decides its splits:

- A `README.md` with `configs` declares them. If it has several configs, one must be the default. Otherwise,
  choose one with `files=`.
- Shards called `NAME-00000-of-00002.parquet` or `CONFIG/NAME/0000.parquet` give a split for each `NAME`. A
  missing shard of the first kind is an error, unless you list the shards that you want in braces.
- A folder that `save_to_disk` wrote has the splits of its `DatasetDict`, or else only `train`.
- Other files get their splits from their names, from a template such as `files="{split}/*.parquet"`, or from
  patterns in `splits`.

**Small images.** In Parquet, Arrow and WebDataset files, PNGs that all have the same size, with fewer pixels
than 96 x 96, are stored decoded, which loads much faster. If all of them are gray, they keep one channel.
CIFAR-10 and MNIST from Hugging Face therefore behave like the named data sets.
"""

import contextlib
import functools
import itertools
import json
import re
import urllib.parse
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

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
from input_pipeline.schema import BOX_LABELS, AmbiguityError, DataError
from input_pipeline.sources.boxes import keys_in

_BYTES_PER_READ = 8 << 20
_IMG2DATASET_COLUMNS = {"key", "status", "url"}
_FRONT_MATTER = re.compile(rb"\s*---\r?\n(.*?)\r?\n---", re.DOTALL)
_MAX_CARD_BYTES = 4 << 20
_MAX_SUGGESTIONS = 8


def recognise(request: Request) -> Dataset | None:
    """Recognises Parquet or Arrow files that hold images. Tables of image paths are left to others."""
    # img2dataset writes a Parquet file of metadata beside each tar.
    tars = {file.with_suffix("") for file in request.files((".tar",))}
    files = [file for file in request.files((*PARQUET, *ARROW)) if file.with_suffix("") not in tars]
    with_images = [file for file in files[:1] + files[-1:] if Parquet([file]).may_have_images]
    has_photos = request.listing and request.listing.photos
    if not with_images or (len(with_images) == 1 and len(files) > 1 and has_photos):
        return None
    declared = declared_splits(request, files)
    if not declared and not may_be_the_data(request, files):
        return None
    return sharded(_format_of(files[0]), files, request, Parquet, declared)


class Parquet(Table):
    """The rows of some Parquet or Arrow files."""

    keeps_types = may_have_row_per_caption = True

    def __init__(self, files: Sequence[Path]) -> None:
        self.sources = files

    @functools.cached_property
    def _schema(self) -> Any:
        return next((schema for schema in map(_read_schema, self.sources) if schema is not None), None)

    @property
    def may_have_images(self) -> bool:
        return self._schema is None or bool(self.image_columns())

    @functools.cached_property
    def class_names(self) -> Mapping[str, Sequence[str]]:  # type: ignore[override]
        return next(filter(None, (_class_names(_read_schema(file)) for file in self.sources)), {})

    @property
    def label(self) -> Sequence[str] | None:  # type: ignore[override]
        return label_of_img2dataset(self._schema.names if self._schema else ())

    def image_columns(self) -> list[str]:
        if self._schema is None:
            return ["image"]
        files = [field.name for field in self._schema if _holds_files(field.type)]
        return files or [field.name for field in self._schema if _holds_pixels(field.type)]

    def stamp(self, images: Collection[str]) -> str:
        """Returns a stamp that also covers the image files of rows that hold a path instead of bytes."""
        paths = (x.path for name in images for x in itertools.takewhile(_is_on_disk, self.sample(name)))
        return stamp_of(itertools.chain(self.sources, paths))

    def batches(self, images: Collection[str], *, with_files: bool) -> Iterator[Batch]:
        for file in self.sources:
            try:
                yield from self._batches_of(file, images, with_files)
            except (OSError, ValueError, arrow().ArrowException) as error:
                yield unreadable(file, _format_of(file), error)

    def _batches_of(self, file: Path, images: Collection[str], with_files: bool) -> Iterator[Batch]:
        pa, schema = arrow(), _read_schema(file)
        class_names = _class_names(schema)
        if class_names and class_names != self.class_names:
            fault = "its class names are not those of the other files"
            yield Batch(1, {}, lambda _: str(file), faults={0: fault})
            return
        unread = [x.name for x in schema or () if _holds_files(x.type) and x.name not in images]
        start = 0
        for batch in _record_batches(file, skipped=unread if with_files else [*unread, *images]):
            place = functools.partial(_place, file, start)
            names = [name for name in batch.schema.names if name not in (*images, *unread)]
            values = {name: pa.repeat(value, len(batch)) for name, value in _partition_values(file).items()}
            values |= {name: standard(batch[name]) for name in names}
            values |= {name: pa.nulls(len(batch), pa.binary()) for name in unread}
            wanted = [name for name in images if with_files and name in batch.schema.names]
            files = {name: _image_files(batch[name], place, file.parent) for name in wanted}
            yield Batch(len(batch), values, place, files)
            start += len(batch)


def label_of_img2dataset(names: Collection[str], *, is_known: bool = False) -> Sequence[str] | None:
    """Returns the label columns of a table that img2dataset wrote, or None for any other table.

    Such a table has no label unless a column is named like one. `is_known` says that img2dataset wrote it,
    whatever its columns are.
    """
    if is_known or _IMG2DATASET_COLUMNS.issubset(names):
        return list(filter(is_named_label, names))[:1]
    return None


def _format_of(file: Path) -> str:
    return "Parquet" if file.suffix.lower() in PARQUET else "Arrow"


@contextlib.contextmanager
def _open(file: Path) -> Iterator[Any]:
    if file.suffix.lower() in PARQUET:
        # With a buffer, a row group is read a page at a time, however large it is.
        with require("pyarrow.parquet").ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as opened:
            yield opened
    else:
        with arrow().memory_map(str(file)) as mapped:
            is_file_format = mapped.read_at(6, 0) == b"ARROW1"
            yield arrow().ipc.open_file(mapped) if is_file_format else arrow().ipc.open_stream(mapped)


def _read_schema(file: Path) -> Any:
    """Returns a file's schema, or None if it cannot be read. Reading its rows then reports why."""
    with contextlib.suppress(OSError, ValueError, arrow().ArrowException), _open(file) as opened:
        return getattr(opened, "schema_arrow", None) or opened.schema
    return None


def _record_batches(file: Path, skipped: Collection[str]) -> Iterator[Any]:
    """Yields a file's record batches. A Parquet file's `skipped` columns are not read."""
    with _open(file) as opened:
        if file.suffix.lower() in PARQUET:
            names = [name for name in opened.schema_arrow.names if name not in skipped]
            rows = 1 + _BYTES_PER_READ * opened.metadata.num_rows // file.stat().st_size
            yield from opened.iter_batches(min(rows, ROWS_PER_BATCH), columns=names, use_threads=False)
        elif hasattr(opened, "get_batch"):
            yield from map(opened.get_batch, range(opened.num_record_batches))
        else:
            yield from opened


def _holds_files(dtype: Any) -> bool:
    """Returns whether an Arrow type is bytes, or a struct with bytes as Hugging Face's `Image` is."""
    types = arrow().types
    is_binary = types.is_binary(dtype) or types.is_large_binary(dtype) or types.is_binary_view(dtype)
    return is_binary or (types.is_struct(dtype) and dtype.get_field_index("bytes") >= 0)


def _holds_pixels(dtype: Any) -> bool:
    """Returns whether an Arrow type is numbers in two or three levels of lists."""
    dtype = getattr(dtype, "storage_type", dtype)
    depth = 0
    while is_list(dtype):
        dtype = dtype.value_type
        depth += 1
    return depth in (2, 3) and (arrow().types.is_integer(dtype) or arrow().types.is_floating(dtype))


def _is_on_disk(file: PhotoFile) -> bool:
    return file.data is None


def _place(file: Path, start: int, row: int) -> str:
    return f"{file}, row {start + row}"


def _partition_values(file: Path) -> dict[str, Any]:
    """Returns the columns that Spark and pyarrow keep in the names of folders, as in label=cat/."""
    folders = itertools.takewhile(lambda name: "=" in name, reversed(file.parent.parts))
    pairs = (name.split("=", 1) for name in folders)
    values = {k: urllib.parse.unquote(text) for k, text in pairs if text != "__HIVE_DEFAULT_PARTITION__"}
    return {name: int(text) if text.isdecimal() else text for name, text in values.items()}


def _image_files(column: Array, place: Any, folder: Path) -> list[PhotoFile | None]:
    """Returns each row's image, or None for a row that has none. Paths are relative to `folder`."""
    column = getattr(column, "storage", column)
    if not is_list(column.type):
        return [_as_file(value, place(row), folder) for row, value in enumerate(column.to_pylist())]
    arrays: Any = as_numpy(column)
    if arrays is None:  # The rows differ in shape, or some are missing.
        singles = (as_numpy(column[row : row + 1]) for row in range(len(column)))
        arrays = [None if single is None else single[0] for single in singles]
    return [None if x is None else PhotoFile(place(row), x.nbytes, data=x) for row, x in enumerate(arrays)]


def _as_file(value: Any, place: str, folder: Path) -> PhotoFile | None:
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str):
        path = str(folder / value)
        return PhotoFile.at(path)._replace(place=f"{place} ({path})")
    return PhotoFile(place, len(value), data=value) if isinstance(value, bytes) else None


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Returns the class names of each `ClassLabel` column, or list of them, in Hugging Face's metadata."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        inner = {name: _item_of(feature) for name, feature in features.items()}
        for name, record in list(inner.items()):  # A column of objects names its boxes' classes.
            if key := keys_in(record).get(BOX_LABELS):
                inner[f"{name}/{BOX_LABELS}"] = _item_of(record[key])
        return {name: each["names"] for name, each in inner.items() if each.get("_type") == "ClassLabel"}
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}


def _item_of(feature: Any) -> Any:
    """Returns the feature of a list's items, or any other feature as it is."""
    return feature[0] if isinstance(feature, list) else feature.get("feature", feature)


def is_saved_to_disk(folder: Path) -> bool:
    """Returns whether Hugging Face's `save_to_disk` wrote the folder."""
    has_one_split = (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    return has_one_split or (folder / "dataset_dict.json").is_file()


def declared_splits(request: Request, files: Sequence[Path]) -> dict[str, list[Path]] | None:
    """Returns each split's files, if the folder declares its splits and the user has not."""
    listing = request.listing
    if not listing or request.templates or request.split_patterns:
        return None
    splits = _saved_splits(listing.root) if is_saved_to_disk(listing.root) else _card_splits(listing, files)
    return {split: splits[name] for split, name in named_splits(splits).items()} or None


def _saved_splits(root: Path) -> dict[str, list[Path]]:
    try:
        folders = {"train": root}
        if (root / "dataset_dict.json").is_file():
            folders = {x: root / x for x in json.loads((root / "dataset_dict.json").read_bytes())["splits"]}
        splits = {}
        for name, folder in folders.items():
            state = json.loads((folder / "state.json").read_bytes())
            splits[name] = [folder / file["filename"] for file in state["_data_files"]]
        return splits
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise DataError(
            f"{root} lacks part of what save_to_disk wrote ({error!r}). Save or copy it again."
        ) from None


def _card_splits(listing: Listing, files: Sequence[Path]) -> dict[str, list[Path]]:
    paths = {file.relative_to(listing.root).as_posix(): file for file in files}
    patterns = card_patterns(listing, paths)
    return {split: [paths[x] for x in filter(any_of(own), paths)] for split, own in patterns.items()}


def card_patterns(listing: Listing, files: Collection[str]) -> dict[str, list[str]]:
    """Returns each split's patterns from the `configs` in README.md, if they match any of `files`.

    Raises:
        AmbiguityError: If the files of several configs are there, and none of those is the default.
        DataError: If the configs cannot be parsed.
    """
    front = _FRONT_MATTER.match(listing.start_of("README.md", _MAX_CARD_BYTES))
    if not front or b"configs:" not in front[1]:
        return {}
    yaml = require("yaml")
    try:
        configs = {x["config_name"]: x for x in yaml.safe_load(front[1]).get("configs") or ()}
        declared = {name: _config_patterns(config) for name, config in configs.items()}
    except (yaml.YAMLError, LookupError, TypeError, AttributeError) as error:
        raise DataError(
            f"The configs in {listing.root / 'README.md'} cannot be read ({error!r}). Fix them."
        ) from None
    found = {}
    for name, splits in declared.items():
        if present := {split: own for split, own in splits.items() if any(map(any_of(own), files))}:
            found[name] = present
    chosen = [name for name in found if configs[name].get("default") or name == "default"] or list(found)
    if len(chosen) > 1:
        fixes = [(f"For {x}", {"files": list(itertools.chain(*found[x].values()))}) for x in chosen]
        cause = f"{listing.root} holds several configs: {', '.join(chosen)}."
        raise AmbiguityError(cause, *fixes[:_MAX_SUGGESTIONS])
    return found[chosen[0]] if chosen else {}


def _config_patterns(config: Any) -> dict[str, list[str]]:
    """Returns a config's patterns by split. `data_files` holds patterns, or splits with their patterns."""
    prefix = f"{config['data_dir']}/" if config.get("data_dir") else ""
    splits = dict[str, list[str]]()
    for entry in _as_list(config.get("data_files") or []):
        split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        splits.setdefault(split, []).extend(prefix + path for path in _as_list(paths))
    return splits


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
