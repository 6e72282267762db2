"""WebDataset shards are tar files in which consecutive members with the same name form one sample.

**Columns.** Each suffix is a column, such as `txt` or `latent.npy`, and so is each key of a `.json` member.
If every sample has one image file, that is the image, whatever its suffix. If the samples have no image file,
a `.npy` member is the image. Captions come from the key `caption` or `captions` of a `.json` member, which
can be a list. If the data set has neither key, they come from `.txt`.

**Missing members.** A sample without a `.cls` member gets the label -1, and one without a `.txt` member gets
an empty text. A sample that lacks its image or an array is a bad row.

**Names.** As in the `webdataset` package, `.gz` members are decompressed, and `__meta__` members and names
without a suffix are skipped. A suffix starts at the first dot, or at the last one if the samples' own names
contain dots. Split folders inside a shard give the splits. Pickles and members of unknown types are never
opened. The shards themselves can be compressed.

**Shard or archive.** A single tar file is unpacked as an archive instead if its images have no other members
beside them, or if they lie in split or class folders with only files such as `.txt` or `.xml`.
"""

# A member's name is a key and a suffix, such as "0001" and "left.jpg". The last part of the suffix, here
# "jpg", is its extension, which says how to decode it.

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
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.formats.archive import ARCHIVE_ERRORS, Member, tar_members
from input_pipeline.formats.dataset import Dataset, Request
from input_pipeline.formats.image_files import PhotoFile
from input_pipeline.formats.listing import TARS, bare_name, has_photo_suffix, is_junk, name_of
from input_pipeline.formats.parquet import declared_splits, label_of_img2dataset
from input_pipeline.formats.split_names import split_in, split_names_among
from input_pipeline.formats.tables.shards import may_be_the_data, sharded
from input_pipeline.formats.tables.summary import parse_number
from input_pipeline.formats.tables.table import FOLDER_SPLIT, Batch, Table, array_of, arrow, unreadable
from input_pipeline.images.check import MAX_BYTES
from input_pipeline.images.decode import npy_array

NameSplitter = Callable[[str], tuple[str, str]]  # Turns a member's name into its key and its suffix.

_MEMBERS_SAMPLED = 200
_SAMPLES_PER_BATCH = 256
_BYTES_PER_BATCH = 16 << 20
_NUMBER_EXTENSIONS = ("cls", "cls2", "class", "label", "labels", "target", "index", "inx", "id")
_TEXT_EXTENSIONS = ("txt", "text", "transcript", "caption")
# The webdataset library skips __meta__ members and names with no suffix. READMEs are not samples either.
_META_MEMBER = re.compile(r"(\./)?__[^/]*__($|/)")
_README_NAMES = {"readme.md", "readme.txt", "license.md", "license.txt"}


class _Sample(NamedTuple):
    place: str  # Names the sample in messages.
    values: dict[str, Any]
    fault: str
    bytes_held: int


def recognise(request: Request) -> Dataset | None:
    """Recognises tar files of samples. Other tars are left to be unpacked."""
    files = request.files(TARS) if request.listing or not request.templates else []
    if not may_be_the_data(request, files) or not any(
        _is_shard(x, is_alone=len(files) == 1) for x in files[:2]
    ):
        return None
    table_of = functools.partial(Shards, request=request)
    return sharded("WebDataset", files, request, table_of, declared_splits(request, files))


def _is_shard(file: Path, *, is_alone: bool) -> bool:
    """Returns whether a tar holds samples, as opposed to a folder tree whose names would be lost."""
    names = _first_names(file)
    samples = _suffixes_by_sample(names)
    folders = {Path(name).parent.parts for name in names}
    is_flat = len(folders) == 1 and len(min(folders)) <= 1
    is_numbered = not is_alone and bare_name(file)[-1:].isdecimal()
    has_splits = any(split_in(name) for folder in folders for name in folder)

    def is_sample(suffixes: list[str]) -> bool:
        extensions = set(map(_extension, suffixes))
        if len(suffixes) < 2 or not any(map(_may_be_image, suffixes)):
            return False
        has_annotation = extensions & {*_NUMBER_EXTENSIONS} or (
            extensions & {"json", "npy"} and not has_splits
        )
        return bool(has_annotation) or is_flat or is_numbered

    if samples and sum(map(is_sample, samples)) >= len(samples) / 2:
        return True
    are_bare_images = all(len(suffixes) == 1 and _may_be_image(suffixes[0]) for suffixes in samples)
    return are_bare_images and not is_alone and (folders <= {()} or (is_flat and is_numbered))


class Shards(Table):
    """The samples of some tar files. Each suffix is a column, and so is each key of a JSON member."""

    def __init__(self, files: Sequence[Path], request: Request) -> None:
        self.sources, self._request = files, request

    @functools.cached_property
    def _names(self) -> list[str]:
        """The first few members' names, from the first file that can be read."""
        return next(filter(None, map(_first_names, self.sources)), [])

    @functools.cached_property
    def _has_one_photo(self) -> bool:
        """Whether a sample has at most one photo, so that JPEGs and PNGs can share a column."""
        samples = _suffixes_by_sample(self._names)
        return not self._request.image and all(sum(map(_is_photo, suffixes)) <= 1 for suffixes in samples)

    def _column(self, suffix: str) -> str:
        return "image" if _is_photo(suffix) and self._has_one_photo else suffix.removesuffix(".gz")

    @functools.cached_property
    def label(self) -> Sequence[str] | None:  # type: ignore[override]
        first = next(self.batches(self.image_columns(), with_files=False), None)
        names = list(first.values) if first else []
        has_parquet_beside = self.sources[0].with_suffix(".parquet").exists()
        return None if "cls" in names else label_of_img2dataset(names, is_known=has_parquet_beside)

    def image_columns(self) -> list[str]:
        suffixes = [suffix for _, suffix in map(_splitter_for(self._names), self._names)]
        photos = [self._column(suffix) for suffix in suffixes if _is_photo(suffix)]
        arrays = list(dict.fromkeys(self._column(x) for x in suffixes if _extension(x) == "npy"))
        if not photos and len(arrays) > 1:
            first = next(self.batches((), with_files=False)).values
            arrays = [x for x in arrays if x in first and np.ndim(first[x].drop_null()[0].as_py()) in (2, 3)]
        given = [name for name in arrays if name == self._request.image]
        return list(dict.fromkeys(photos + given or arrays or ["image"]))

    def batches(self, images: Collection[str], *, with_files: bool) -> Iterator[Batch]:
        split_name = _splitter_for(self._names)
        first_folders = self._names[0].split("/")[:-1] if self._names else []
        has_split_folders = bool(split_names_among(first_folders)) and not split_in(self.sources[0].name)
        for file in self.sources:
            samples, size, damage = list[_Sample](), 0, None
            try:
                named = ((*split_name(member.name), member) for member in _sample_members(file))
                for key, members in itertools.groupby(named, operator.itemgetter(0)):
                    sample = self._read_sample(file, key, members, images, with_files)
                    if has_split_folders:
                        sample.values[FOLDER_SPLIT] = next(iter(split_names_among(key.split("/")[:-1])), None)
                    samples.append(sample)
                    size += sample.bytes_held
                    if len(samples) == _SAMPLES_PER_BATCH or size >= _BYTES_PER_BATCH:
                        yield _as_batch(samples, images, with_files)
                        samples, size = [], 0
            except ARCHIVE_ERRORS as error:
                damage = unreadable(file, "tar", error)
            if samples:
                yield _as_batch(samples, images, with_files)
            if damage:
                yield damage

    def _read_sample(
        self,
        file: Path,
        key: str,
        members: Iterator[tuple[str, str, Member]],
        images: Collection[str],
        with_files: bool,
    ) -> _Sample:
        values, json_values = dict[str, Any](), dict[str, Any]()
        fault, bytes_held = "", 0
        for _, suffix, member in members:
            column = self._column(suffix)
            if column in values:
                fault = f"it has more than one {column!r}; choose a suffix with image=, or rename one"
            is_wanted = with_files if column in images else not _is_photo(suffix)
            if not is_wanted:
                values[column] = b""
                continue
            try:
                values[column] = _decode(file, member, suffix, self._request.encoding)
            except (ValueError, OverflowError, RecursionError, zlib.error) as error:
                fault = f"its .{suffix} cannot be read ({error})"
            if not (member.offset and _is_photo(suffix)):  # Such a photo is read later, from its offset.
                bytes_held += member.size
            if isinstance(values.get(column), dict):
                json_values |= values.pop(column)
        return _Sample(f"{file}, sample {key}", json_values | values, fault, bytes_held)


def _as_batch(samples: Sequence[_Sample], images: Collection[str], with_files: bool) -> Batch:
    places = [sample.place for sample in samples]
    values, files = {}, {}
    for name in dict.fromkeys(name for sample in samples for name in sample.values):
        column = [sample.values.get(name) for sample in samples]
        if name not in images:
            is_file = any(isinstance(value, bytes) for value in column)
            values[name] = arrow().nulls(len(column), arrow().binary()) if is_file else array_of(column)
        elif with_files:
            files[name] = list(map(_as_file, column, places))
    faults = {row: sample.fault for row, sample in enumerate(samples) if sample.fault}
    return Batch(len(samples), values, places.__getitem__, files, faults)


def _as_file(value: Any, place: str) -> PhotoFile | None:
    if isinstance(value, np.ndarray):
        return PhotoFile(place, value.nbytes, data=value)
    return value._replace(place=place) if isinstance(value, PhotoFile) else None


def _decode(file: Path, member: Member, suffix: str, encoding: str | None) -> Any:
    """Decodes a member as the webdataset library does. Other kinds, such as pickles, are never opened."""
    extension, is_gzipped = _extension(suffix), suffix.endswith(".gz")
    if member.size > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MB")
    if not _is_photo(suffix) and extension not in ("json", "npy", *_NUMBER_EXTENSIONS, *_TEXT_EXTENSIONS):
        return [{"unread": suffix}]  # A store cannot hold this value, so its column is left out.
    if _is_photo(suffix) and member.offset and not is_gzipped:
        return PhotoFile(f"{file}/{member.name}", member.size, archive=str(file), offset=member.offset)
    data = member.open().read(member.size)
    if is_gzipped:
        gzip = zlib.decompressobj(wbits=zlib.MAX_WBITS | 16)
        data = gzip.decompress(data, MAX_BYTES)
        if not gzip.eof:
            raise ValueError(f"it is cut off, or unpacks to more than the limit of {MAX_BYTES >> 20} MB")
    if _is_photo(suffix):
        return PhotoFile(f"{file}/{member.name}", len(data), data=data)
    if extension == "npy":
        array = npy_array(data)
        return array if array.ndim else array.item()
    text = data.decode(encoding or "utf-8-sig")
    if extension == "json":
        return json.loads(text)
    if extension in _TEXT_EXTENSIONS:
        return text
    number = parse_number(text)
    return text.strip() if number is None else number


def _sample_members(file: Path) -> Iterator[Member]:
    """Yields the members of a tar that belong to samples."""
    for member in tar_members(file):
        name = name_of(member.name)
        is_of_a_sample = (
            "." in name and not _META_MEMBER.match(member.name) and name.lower() not in _README_NAMES
        )
        if is_of_a_sample and member.link is None and not is_junk(name):
            yield member


def _first_names(file: Path) -> list[str]:
    """Returns the names of a tar's first few members, or of those before any damage."""
    names: list[str] = []
    with contextlib.suppress(*ARCHIVE_ERRORS):
        for member in itertools.islice(_sample_members(file), _MEMBERS_SAMPLED):
            names.append(member.name)
    return names


def _suffixes_by_sample(names: Sequence[str]) -> list[list[str]]:
    samples = itertools.groupby(map(_splitter_for(names), names), operator.itemgetter(0))
    return [[suffix for _, suffix in members] for _, members in samples]


def _splitter_for(names: Sequence[str]) -> NameSplitter:
    """Chooses where suffixes start: at the first dot, unless the keys seem to contain dots.

    Keys with dots show as suffixes that hardly ever repeat.
    """
    counts = collections.Counter(_at_first_dot(name)[1] for name in names)
    unique = [suffix for suffix, count in counts.items() if count == 1 and "." in suffix.removesuffix(".gz")]
    photo_keys = {key for key, suffix in map(_at_last_dot, names) if _is_photo(suffix)}
    has_one_key = len({_at_first_dot(name)[0] for name in names}) == 1
    is_one_sample = has_one_key and not re.search(r"\d", "".join(unique))
    keys_have_dots = len(unique) > len(names) / 2 and len(photo_keys) > 1 and not is_one_sample
    return _at_last_dot if keys_have_dots else _at_first_dot


def _at_first_dot(name: str) -> tuple[str, str]:
    suffix = name_of(name).partition(".")[2]
    return name[: -len(suffix) - 1], suffix.lower()


def _at_last_dot(name: str) -> tuple[str, str]:
    key, _, suffix = name.removesuffix(".gz").rpartition(".")
    return key, name[len(key) + 1 :].lower() if suffix else ""


@functools.lru_cache(256)
def _extension(suffix: str) -> str:
    return suffix.removesuffix(".gz").rpartition(".")[2]


@functools.lru_cache(256)
def _is_photo(suffix: str) -> bool:
    return has_photo_suffix(f".{_extension(suffix)}")


def _may_be_image(suffix: str) -> bool:
    return _is_photo(suffix) or _extension(suffix) == "npy"
