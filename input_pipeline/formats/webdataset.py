"""WebDataset's shards: tar files in which neighbouring members that share a name are one sample."""

import collections
import contextlib
import functools
import itertools
import json
import operator
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.formats.archive import DAMAGE, Member, tar_members
from input_pipeline.formats.dataset import Dataset, Request
from input_pipeline.formats.image_files import PhotoFile
from input_pipeline.formats.listing import TARS, bare_name, has_photo_suffix, is_litter, name_of
from input_pipeline.formats.parquet import declared_splits, label_of_img2dataset
from input_pipeline.formats.split_names import among_siblings, split_in
from input_pipeline.formats.tables.shards import may_be_the_data, sharded
from input_pipeline.formats.tables.survey import number_in
from input_pipeline.formats.tables.table import FOLDER_SPLIT, Batch, Table, array_of, arrow, unreadable
from input_pipeline.images.check import MOST_BYTES
from input_pipeline.images.decode import npy_array

_MEMBERS_LOOKED_AT, _SAMPLES_PER_BATCH, _BYTES_PER_BATCH = 200, 256, 16 << 20
_NUMBERS = ("cls", "cls2", "class", "label", "labels", "target", "index", "inx", "id")
_TEXTS = ("txt", "text", "transcript", "caption")
# The library passes over __meta__ members and names with no suffix. A README is no sample either.
_NO_SAMPLE = re.compile(r"(\./)?__[^/]*__($|/)")
_NOTES = {"readme.md", "readme.txt", "license.md", "license.txt"}

Parting = Callable[[str], tuple[str, str]]  # from a member's name to its sample's key and its suffix


def recognise(request: Request) -> Dataset | None:
    files = request.files(TARS) if request.listing or not request.templates else []
    if not may_be_the_data(request, files) or not any(_is_shard(x, alone=len(files) == 1) for x in files[:2]):
        return None
    return sharded(
        "WebDataset", files, request, lambda own: Shards(own, request), declared_splits(request, files)
    )


def _is_shard(file: Path, *, alone: bool) -> bool:
    """A tar of a folder is none: its folders say something, which shards would lose."""
    names = _first_names(file)
    samples, folders = _suffixes_by_sample(names, _parting_for(names)), {Path(x).parent.parts for x in names}
    is_flat = len(folders) == 1 and len(min(folders)) <= 1
    may_lose_nothing = is_flat or (not alone and bare_name(file)[-1:].isdecimal())
    has_splits = any(split_in(name) for folder in folders for name in folder)

    def is_sample(suffixes: list[str]) -> bool:
        kinds = set(map(_kind, suffixes))
        if len(suffixes) < 2 or not (any(map(_is_picture, suffixes)) or "npy" in kinds):
            return False
        return bool(kinds & {*_NUMBERS} or (kinds & {"json", "npy"} and not has_splits) or may_lose_nothing)

    if 2 * sum(map(is_sample, samples)) >= len(samples) > 0:
        return True
    are_bare = all(len(own) == 1 and (_is_picture(own[0]) or _kind(own[0]) == "npy") for own in samples)
    return are_bare and not alone and (folders <= {()} or (is_flat and bare_name(file)[-1:].isdecimal()))


def _first_names(file: Path) -> list[str]:
    names: list[str] = []
    with contextlib.suppress(*DAMAGE):
        for member in itertools.islice(_members(file), _MEMBERS_LOOKED_AT):
            names.append(member.name)
    return names


def _members(file: Path) -> Iterator[Member]:
    for member in tar_members(file):
        name = name_of(member.name)
        is_a_sample = "." in name and not _NO_SAMPLE.match(member.name) and name.lower() not in _NOTES
        if is_a_sample and member.link is None and not is_litter(name):
            yield member


def _at_first_dot(name: str) -> tuple[str, str]:
    suffix = name_of(name).partition(".")[2]
    return name[: -len(suffix) - 1], suffix.lower()


def _at_last_dot(name: str) -> tuple[str, str]:
    key, _, suffix = name.removesuffix(".gz").rpartition(".")
    return key, name[len(key) + 1 :].lower() if suffix else ""


def _parting_for(names: Sequence[str]) -> Parting:
    """A suffix starts at the first dot, unless names have dots, so that such suffixes hardly repeat."""
    counts = collections.Counter(_at_first_dot(name)[1] for name in names)
    lone = [suffix for suffix, count in counts.items() if count == 1 and "." in suffix.removesuffix(".gz")]
    has_several = len({_at_last_dot(name)[0] for name in names if _is_picture(_at_last_dot(name)[1])}) > 1
    is_one_sample = len({_at_first_dot(name)[0] for name in names}) == 1 and not re.search(
        r"\d", "".join(lone)
    )
    return _at_last_dot if 2 * len(lone) > len(names) and has_several and not is_one_sample else _at_first_dot


def _suffixes_by_sample(names: Sequence[str], parting: Parting) -> list[list[str]]:
    return [[x for _, x in own] for _, own in itertools.groupby(map(parting, names), lambda pair: pair[0])]


@functools.lru_cache(256)
def _kind(suffix: str) -> str:
    return suffix.removesuffix(".gz").rpartition(".")[2]


@functools.lru_cache(256)
def _is_picture(suffix: str) -> bool:
    return has_photo_suffix(f".{_kind(suffix)}")


class Shards(Table):
    """A member's suffix is its column, and so is each key of a JSON member."""

    def __init__(self, files: Sequence[Path], request: Request) -> None:
        self.sources, self._request = files, request

    @functools.cached_property
    def _names(self) -> list[str]:
        return next(filter(None, map(_first_names, self.sources)), [])

    @functools.cached_property
    def _has_one_picture(self) -> bool:
        """If so, JPEGs and PNGs are one column."""
        samples = _suffixes_by_sample(self._names, _parting_for(self._names))
        return not self._request.image and all(sum(map(_is_picture, own)) <= 1 for own in samples)

    def _column(self, suffix: str) -> str:
        return "image" if _is_picture(suffix) and self._has_one_picture else suffix.removesuffix(".gz")

    @functools.cached_property
    def label(self) -> Sequence[str] | None:  # type: ignore[override]
        first = next(self.batches(self.image_columns(), with_files=False), None)
        names = list(first.values) if first else []
        has_notes = self.sources[0].with_suffix(".parquet").exists()
        return None if "cls" in names else label_of_img2dataset(names, is_known=has_notes)

    def image_columns(self) -> list[str]:
        suffixes = dict.fromkeys(map(_parting_for(self._names), self._names))
        pictures = [self._column(suffix) for _, suffix in suffixes if _is_picture(suffix)]
        arrays = [self._column(suffix) for _, suffix in suffixes if _kind(suffix) == "npy"]
        if not pictures and len(set(arrays)) > 1:
            first = next(self.batches((), with_files=False)).values
            arrays = [x for x in arrays if x in first and np.ndim(first[x].drop_null()[0].as_py()) in (2, 3)]
        given = [name for name in arrays if name == self._request.image]
        return list(dict.fromkeys(pictures + given or arrays or ["image"]))

    def batches(self, images: Collection[str], *, with_files: bool) -> Iterator[Batch]:
        parting, folders = _parting_for(self._names), "".join(self._names[:1]).split("/")[:-1]
        has_split_folders = bool(among_siblings(folders)) and not split_in(self.sources[0].name)
        for file in self.sources:
            samples, size, damage = list[tuple[str, dict[str, Any], str]](), 0, None
            try:
                parted = ((*parting(member.name), member) for member in _members(file))
                for key, members in itertools.groupby(parted, operator.itemgetter(0)):
                    values, fault, held = self._sample(file, members, images, with_files)
                    if has_split_folders:
                        values[FOLDER_SPLIT] = next(iter(among_siblings(key.split("/")[:-1])), None)
                    samples.append((f"{file}, sample {key}", values, fault))
                    size += held
                    if len(samples) == _SAMPLES_PER_BATCH or size >= _BYTES_PER_BATCH:
                        yield _batch(samples, images, with_files)
                        samples, size = [], 0
            except DAMAGE as error:
                damage = unreadable(file, "tar", error)
            if samples:
                yield _batch(samples, images, with_files)
            if damage:
                yield damage

    def _sample(
        self,
        file: Path,
        members: Iterator[tuple[str, str, Member]],
        images: Collection[str],
        with_files: bool,
    ) -> tuple[dict[str, Any], str, int]:
        """Returns a sample's values, its fault if it has one, and how many bytes it holds."""
        values, nested, fault, held = dict[str, Any](), dict[str, Any](), "", 0
        for _, suffix, member in members:
            column = self._column(suffix)
            if column in values:
                fault = f"it has more than one {column!r}; choose a suffix with image=, or rename one"
            if (column in images and not with_files) or (column not in images and _is_picture(suffix)):
                values[column] = b""
                continue
            try:
                values[column] = _value(file, member, suffix, self._request.encoding)
            except (ValueError, OverflowError, RecursionError, zlib.error) as error:
                fault = f"its .{suffix} cannot be read ({error})"
            held += 0 if member.offset and _is_picture(suffix) else member.size
            if isinstance(values.get(column), dict):
                nested |= values.pop(column)
        return nested | values, fault, held


def _batch(
    samples: Sequence[tuple[str, dict[str, Any], str]], images: Collection[str], with_files: bool
) -> Batch:
    places, records, faults = zip(*samples, strict=True)
    values, files = {}, {}
    for name in dict.fromkeys(name for record in records for name in record):
        column = [record.get(name) for record in records]
        if name not in images:
            is_file = any(isinstance(value, bytes) for value in column)
            values[name] = arrow().nulls(len(column), arrow().binary()) if is_file else array_of(column)
        elif with_files:
            files[name] = list(map(_as_file, column, places))
    return Batch(len(samples), values, places.__getitem__, files, {n: x for n, x in enumerate(faults) if x})


def _as_file(value: Any, place: str) -> PhotoFile | None:
    if isinstance(value, np.ndarray):
        return PhotoFile(place, value.nbytes, data=value)
    return value._replace(place=place) if isinstance(value, PhotoFile) else None


def _value(file: Path, member: Member, suffix: str, encoding: str | None) -> Any:
    """Decodes a member as the library does. One of another kind, such as a pickle, is never opened."""
    kind, is_packed = _kind(suffix), suffix.endswith(".gz")
    if member.size > MOST_BYTES:
        raise ValueError(f"it is larger than the limit of {MOST_BYTES >> 20} MB")
    if not _is_picture(suffix) and kind not in ("json", "npy", *_NUMBERS, *_TEXTS):
        return [{"unread": suffix}]
    if _is_picture(suffix) and member.offset and not is_packed:
        return PhotoFile(f"{file}/{member.name}", member.size, archive=str(file), offset=member.offset)
    data = member.open().read(member.size)
    if is_packed:
        gzip = zlib.decompressobj(wbits=zlib.MAX_WBITS | 16)
        data = gzip.decompress(data, MOST_BYTES)
        if not gzip.eof:
            raise ValueError(f"it is cut off, or unpacks to more than the limit of {MOST_BYTES >> 20} MB")
    if _is_picture(suffix):
        return PhotoFile(f"{file}/{member.name}", len(data), data=data)
    if kind == "npy":
        return array.item() if not (array := npy_array(data)).ndim else array
    text = data.decode(encoding or "utf-8-sig")
    if kind == "json":
        return json.loads(text)
    return text if kind in _TEXTS else number if (number := number_in(text)) is not None else text.strip()
