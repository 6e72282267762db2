"""WebDataset's shards: tar files in which neighbouring members that share a name are one sample."""

import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from input_pipeline.datasets import folder_tree as tree
from input_pipeline.datasets.dataset import Dataset, Request
from input_pipeline.datasets.packed import DAMAGE, Member, tar_members
from input_pipeline.datasets.patterns import TARS, bare_name
from input_pipeline.datasets.photo_files import PhotoFile
from input_pipeline.datasets.split_words import split_in
from input_pipeline.datasets.tables.survey import number_in
from input_pipeline.datasets.tables.table import Row, Table, unreadable
from input_pipeline.datasets.tables.tables import Tables, tables_of
from input_pipeline.photos.check import MOST_BYTES
from input_pipeline.photos.deep import npy_array

_MEMBERS_LOOKED_AT = 200
_NUMBERS, _TEXTS = ("cls", "cls2", "class", "index", "inx", "id"), ("txt", "text", "transcript")


def recognise(request: Request) -> Dataset | None:
    files = request.files(TARS)
    if not files or not any(_is_shard(file, alone=len(files) == 1) for file in files[:2]):
        return None
    return Tables("WebDataset", tables_of(files, request, lambda own: Shards(own, request.image)), request)


def _is_shard(file: Path, *, alone: bool) -> bool:
    """A tar of a folder is none: its folders say something, which shards would lose."""
    names = _first_names(file)
    samples = [[_suffix(name) for name in own] for _, own in itertools.groupby(names, _key)]
    folders = {Path(name).parent.parts for name in names}
    is_flat = len(folders) == 1 and len(min(folders)) <= 1
    may_lose_nothing = is_flat or (not alone and bare_name(file)[-1:].isdecimal())
    has_splits = any(split_in(name) for folder in folders for name in folder)

    def is_sample(suffixes: list[str]) -> bool:
        pictures, kinds = list(filter(_is_picture, suffixes)), {x.rpartition(".")[2] for x in suffixes}
        if len(suffixes) < 2 or not (pictures or "npy" in kinds):
            return False
        if kinds & {*_NUMBERS} or (kinds & {"json", "npy"} and not has_splits):
            return True
        are_numbered = len(pictures) == len(suffixes) and re.search(r"\d.*\.", suffixes[0])  # as cat.0.jpg is
        return may_lose_nothing and not are_numbered

    if 2 * sum(map(is_sample, samples)) >= len(samples) > 0:
        return True
    are_bare = all(len(own) == 1 and (_is_picture(own[0]) or own[0].endswith("npy")) for own in samples)
    return are_bare and not alone and (folders <= {()} or (is_flat and bare_name(file)[-1:].isdecimal()))


def _first_names(file: Path) -> list[str]:
    names: list[str] = []
    with contextlib.suppress(*DAMAGE):
        for member in itertools.islice(_members(file), _MEMBERS_LOOKED_AT):
            names.append(member.name)
    return names


def _members(file: Path) -> Iterator[Member]:
    return (x for x in tar_members(file) if x.link is None and not tree.is_litter(os.path.basename(x.name)))  # noqa: PTH119


def _key(name: str) -> str:
    return re.sub(r"\.[^/]*$", "", name)


def _suffix(name: str) -> str:
    return name[len(_key(name)) + 1 :].lower()


def _is_picture(suffix: str) -> bool:
    return tree.has_photo_suffix(f".{suffix}")


class Shards(Table):
    """A member's suffix is its column. The keys of a JSON member are columns too."""

    def __init__(self, files: Sequence[Path], image: str | None) -> None:
        self.files, self._given = files, image

    @functools.cached_property
    def _has_one_picture(self) -> bool:
        """If so, JPEGs and PNGs are one column."""
        keys = [_key(name) for name in _first_names(self.files[0]) if _is_picture(_suffix(name))]
        return not self._given and len(keys) == len(set(keys))

    def rows(self, *, only: Collection[str] | None = None, without: Collection[str] = ()) -> Iterator[Row]:
        for file in self.files:
            try:
                for key, members in itertools.groupby(_members(file), lambda member: _key(member.name)):
                    yield self._sample(file, key, members, only, without)
            except DAMAGE as error:
                yield unreadable(file, "tar", error)

    def _sample(
        self,
        file: Path,
        key: str,
        members: Iterator[Member],
        only: Collection[str] | None,
        without: Collection[str],
    ) -> Row:
        values, nested, fault = dict[str, Any](), dict[str, Any](), ""
        for member in members:
            suffix = _suffix(member.name)
            column = "image" if _is_picture(suffix) and self._has_one_picture else suffix
            if column in values:
                fault = f"it has more than one {column!r}; choose a suffix with image=, or rename one"
            if column in without or (only is not None and column not in only):
                values[column] = None
                continue
            try:
                values[column] = _value(file, member, suffix)
            except (ValueError, OverflowError, RecursionError) as error:
                fault = f"its .{suffix} cannot be read ({error})"
            if isinstance(values.get(column), dict):
                nested |= values.pop(column)
        return Row(f"{file}, sample {key}", nested | values, fault)


def _value(file: Path, member: Member, suffix: str) -> Any:
    """A member of another kind, such as a pickle, is never opened."""
    kind = suffix.rpartition(".")[2]
    if member.size > MOST_BYTES:
        raise ValueError(f"it is larger than the limit of {MOST_BYTES >> 20} MB")
    if _is_picture(suffix):
        where: Any = (
            {"archive": str(file), "offset": member.offset}
            if member.offset
            else {"data": member.open().read()}
        )
        return PhotoFile(f"{file}/{member.name}", member.size, **where)
    if kind not in ("json", "npy", *_NUMBERS, *_TEXTS):
        return NotImplemented
    data = member.open().read()
    if kind == "npy":
        return array.item() if not (array := npy_array(data)).ndim else array
    text = data.decode("utf-8-sig")
    if kind == "json":
        return json.loads(text)
    return text if kind in _TEXTS else number if (number := number_in(text)) is not None else text.strip()
