"""A source is examples that can be read by index; selecting or joining sources gives sources."""

import abc
import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.base.errors import DataError, unknown_name
from input_pipeline.base.folders import StrPath
from input_pipeline.photos.decode import FORM, PATH, Form, decode
from input_pipeline.sources import splits

MAX_EXAMPLES = 2**31 - 1  # ids are int32
_ROWS_PER_READ = 4096

Rows = dict[str, np.ndarray]


class Field(NamedTuple):
    """The shape and type of one example's value."""

    shape: tuple[Any, ...]  # None for the height and width of photos that differ in size
    dtype: np.dtype


class Picked(NamedTuple):
    """Stands for `array[rows]`."""

    array: np.ndarray
    rows: np.ndarray


ANY_PHOTO = Field((None, None, 3), np.dtype(np.uint8))


@dataclasses.dataclass(frozen=True)
class Info:
    """What a source holds.

    Attributes:
        name: The data set's name, for logs and results.
        fields: Each field's shape and dtype.
        num_classes: How many values "label" can take, or None where that is not known.
        label_names: The class names of each label field that has them.
        origin: Where the data came from.
        generated: Whether we made the data, instead of reading a publisher's.
        encoded: Whether the images are photos, which are decoded and cropped one by one when read.
        in_place: Whether the examples are read from a user's object, with nothing known ahead.
        skipped: The files left out and why, by their position in the whole split.
        store: The folder that the examples are read from, if any.
    """

    name: str
    fields: Mapping[str, Field]
    num_classes: int | None = None
    label_names: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    origin: str = ""
    generated: bool = False
    encoded: bool = False
    in_place: bool = False
    skipped: Mapping[int, str] = dataclasses.field(default_factory=dict)
    store: Path | None = None

    @property
    def class_names(self) -> list[str] | None:
        """The names of "label"'s classes, or their numbers where they have none."""
        if "label" in self.label_names:
            return list(self.label_names["label"])
        return None if self.num_classes is None else [str(n) for n in range(self.num_classes)]


def digest_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


class Source(abc.ABC):
    """Examples that can be read in any order. Make one with `load`, `from_arrays` or `as_source`."""

    def __init__(self, size: int, info: Info) -> None:
        if size > MAX_EXAMPLES:
            raise ValueError(f"A source holds at most {MAX_EXAMPLES:,} examples, not {size:,}. Split it.")
        if size == 0:
            raise ValueError("The source would be empty. Give it at least one example.")
        self._size, self.info = size, info

    @abc.abstractmethod
    def _read(self, ids: np.ndarray, fields: Sequence[str]) -> Rows:
        """Fresh arrays of `fields` for `ids`, which are known to be in range."""

    def _unread(self, name: str, ids: np.ndarray) -> "Picked":
        """A field of `ids`, left where it lies if that is one array."""
        return Picked(self._read(ids, [name])[name], np.arange(len(ids)))

    @functools.cached_property
    def digest(self) -> str:
        """Identifies the content and its order, wherever and whenever it was read."""
        return self._digest()

    @abc.abstractmethod
    def _digest(self) -> str: ...

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"<Source {self.info.name}: {len(self):,} examples of {', '.join(self.info.fields)}>"

    def __getitem__(self, index: Any) -> dict[str, Any]:
        """One example for an integer; a stack of examples for a slice or a list of integers.

        A stack's "image" is a list where the source's photos differ in size.
        """
        if not isinstance(index, slice) and np.ndim(index) == 0:
            return {name: rows[0] for name, rows in self[[index]].items()}
        ids = np.asarray(self._indices(index), np.int64)
        rows: dict[str, Any] = self._read(ids, [*self.info.fields, *[FORM] * self.info.encoded])
        if self.info.encoded:
            forms = map(Form._make, rows.pop(FORM).tolist())
            images = [decode(data, form) for data, form in zip(rows["image"], forms, strict=True)]
            shape = self.info.fields["image"].shape
            rows["image"] = images if None in shape else np.array(images, np.uint8).reshape(-1, *shape)
        return rows

    def paths(self, ids: Any) -> Any:
        """The file that an id came from, or a list of them for several ids."""
        if not self.info.encoded:
            raise ValueError(f"{self.info.name}'s examples are not separate files, so they have no paths.")
        if not isinstance(ids, slice) and np.ndim(ids) == 0:
            return self.paths([ids])[0]
        if not isinstance(ids, slice) and np.any(np.asarray(ids) < 0):
            raise ValueError(
                "A negative id marks padding, which has no file. Keep only the rows that 'mask' marks."
            )
        return [
            os.fsdecode(bytes(path))
            for path in self._read(np.asarray(self._indices(ids), np.int64), [PATH])[PATH]
        ]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[index] for index in range(len(self)))

    def column(self, name: str) -> Any:
        """One field of every example, without reading the others where that is possible."""
        if name not in self.info.fields:
            raise unknown_name("field", name, self.info.fields)
        return self[:][name] if name == "image" and self.info.encoded else self._column(name)

    def _column(self, name: str) -> np.ndarray:
        starts = range(0, len(self), _ROWS_PER_READ)
        chunks = (np.arange(start, min(start + _ROWS_PER_READ, len(self))) for start in starts)
        return np.concatenate([self._read(ids, [name])[name] for ids in chunks])

    def select(self, selection: Any) -> "Source":
        """The examples picked by a string such as "[:80%]", a slice, indices or a boolean mask."""
        if isinstance(selection, str):
            return self._select(splits.parse_slice(selection, len(self)))
        try:
            return self._select(self._indices(selection))
        except IndexError as error:
            raise ValueError(str(error)) from None

    def save(self, path: StrPath) -> None:
        """Writes a store, on a disk or at a gs:// path, that `load(path)` opens without the originals.

        It has this source's digest, so saved positions carry over.
        """
        from input_pipeline.stores.saving import save_source  # which builds on this module

        save_source(self, path)

    def _select(self, indices: range | np.ndarray) -> "Source":
        indices = _as_range_if_contiguous(indices)
        whole = isinstance(indices, range) and indices == range(len(self))
        return self if whole else Selection(self, indices)

    def _indices(self, index: Any) -> range | np.ndarray:
        if isinstance(index, slice):
            return range(len(self))[index]
        ids = np.asarray(index)
        if ids.dtype == bool and ids.shape == (len(self),):
            return np.flatnonzero(ids)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise ValueError(
                "Index a source with an integer, a slice, a list of integers or one boolean for each "
                f"example, not {ids.dtype} of shape {ids.shape}. For a whole field, use column(name)."
            )
        outside = ids[(ids < -len(self)) | (ids >= len(self))]
        if outside.size:
            raise IndexError(f"Index {outside[0]} is outside this source of {len(self):,} examples.")
        return ids.astype(np.int64) % len(self)


def _as_range_if_contiguous(indices: range | np.ndarray) -> range | np.ndarray:
    """Gives each selection one form, so that its digest does not depend on how it was written."""
    if isinstance(indices, range) and indices.step == 1:
        return indices
    array = np.asarray(indices, np.int64)
    return range(array[0], array[-1] + 1) if array.size and np.all(np.diff(array) == 1) else array


class Selection(Source):
    """Some of another source's examples. A range costs no memory, whatever its length."""

    def __init__(self, parent: Source, indices: range | np.ndarray) -> None:
        super().__init__(len(indices), parent.info)
        self._parent, self._chosen = parent, indices

    def _parent_ids(self, ids: np.ndarray) -> np.ndarray:
        return ids + self._chosen.start if isinstance(self._chosen, range) else self._chosen[ids]

    def _read(self, ids: np.ndarray, fields: Sequence[str]) -> Rows:
        return self._parent._read(self._parent_ids(ids), fields)

    def _unread(self, name: str, ids: np.ndarray) -> Picked:
        return self._parent._unread(name, self._parent_ids(ids))

    def _select(self, indices: range | np.ndarray) -> Source:
        if isinstance(indices, range) and indices.step == 1:
            return self._parent._select(self._chosen[indices.start : max(indices.start, indices.stop)])
        return self._parent._select(self._parent_ids(np.asarray(indices, np.int64)))

    def _digest(self) -> str:
        if isinstance(self._chosen, range):
            return digest_of(self._parent.digest, self._chosen.start, self._chosen.stop)
        return digest_of(self._parent.digest, hashlib.sha256(self._chosen.astype("<i8").data).hexdigest())


class Concatenation(Source):
    """Several sources with the same fields, end to end."""

    def __init__(self, parts: Sequence[Source]) -> None:
        info = parts[0].info
        if info.encoded and len({part.info.fields["image"] for part in parts}) > 1:
            info = dataclasses.replace(info, fields={**info.fields, "image": ANY_PHOTO})
        super().__init__(sum(map(len, parts)), info)
        for fields in (part.info.fields for part in parts):
            if ({**fields, "image": info.fields["image"]} if info.encoded else fields) != info.fields:
                raise DataError(
                    f"Cannot join splits whose fields differ: {info.fields} and {fields}. Load each alone."
                )
        self._parts = parts
        self._starts = np.cumsum([0, *map(len, parts[:-1])])

    def _read(self, ids: np.ndarray, fields: Sequence[str]) -> Rows:
        owners = np.searchsorted(self._starts, ids, side="right") - 1
        pieces = [
            part._read(ids[owners == number] - start, fields)
            for number, (part, start) in enumerate(zip(self._parts, self._starts, strict=True))
        ]
        back = np.argsort(np.argsort(owners, kind="stable"))
        return {name: np.concatenate([piece[name] for piece in pieces])[back] for name in fields}

    def _digest(self) -> str:
        return digest_of(*(part.digest for part in self._parts))
