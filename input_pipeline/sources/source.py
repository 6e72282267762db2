"""A source is examples that can be read by index, and a selection of its examples is one too."""

import abc
import functools
import hashlib
import os
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from input_pipeline.hashing import digest_of
from input_pipeline.images.decode import decode
from input_pipeline.images.photo import PHOTO, unstacked
from input_pipeline.io.files import StrPath
from input_pipeline.io.resources import decoding_budget
from input_pipeline.schema import Info, Rows, unknown_name
from input_pipeline.store.remote import Remote
from input_pipeline.store.writing import save_rows

# TFDS's split strings, without TFDS.


_PART = re.compile(r"([\w-]+)\s*(\[.*\])?", re.ASCII)
_BOUND = r"\s*(-?\d{1,18}(?:_\d{3})*|-?(?:\d{1,3}(?:\.\d{0,18})?|\.\d{1,18})%)?\s*"
_SLICE = re.compile(rf"\[{_BOUND}:{_BOUND}\]", re.ASCII)


def parse_split(
    split: str, names: Sequence[str], *, standard: Callable[[str], str] = str
) -> list[tuple[str, str]]:
    """Cuts "train[:90%]+test" into [("train", "[:90%]"), ("test", "[:]")]; `standard` respells names."""
    parts = []
    for part in str(split).split("+"):
        match = _PART.fullmatch(part.strip())
        if not match:
            raise ValueError(
                f"Cannot read the split {split!r}. Write it like 'train', 'train[:90%]', "
                "'train[100:200]' or 'train+test'."
            )
        name, selection = match[1] if match[1] in names else standard(match[1]), match[2] or "[:]"
        _bounds(selection)  # a typing mistake should not have to wait for a download
        if name == "all" and not match[2]:
            parts += [(each, selection) for each in names]
        elif name in names:
            parts.append((name, selection))
        else:
            raise unknown_name("split", name, names)
    return parts


def is_split_string(text: object) -> bool:
    """Whether it is written as "train[:90%]+test" is, and not as a path or a pattern."""
    return isinstance(text, str) and all(_PART.fullmatch(part.strip()) for part in text.split("+"))


def parse_slice(selection: str, size: int) -> range:
    """The indices that a slice such as "[-10%:]" picks out of `size` examples."""
    start, stop = _bounds(selection)
    indices = range(_index(start, size, default=0), _index(stop, size, default=size))
    if not (0 <= indices.start <= size and 0 <= indices.stop <= size):
        raise ValueError(f"The slice {selection} reaches outside the {size:,} examples. Narrow it.")
    if not indices:
        raise ValueError(f"The slice {selection} of {size:,} examples is empty. Widen it.")
    return indices


def _bounds(selection: str) -> tuple[str | None, str | None]:
    match = _SLICE.fullmatch(selection.strip())
    if not match:
        raise ValueError(
            f"Cannot read the slice {selection!r}. Write it like '[:90%]', '[-10%:]' or '[100:200]'."
        )
    if len({bound.endswith("%") for bound in match.groups() if bound and bound != "0"}) > 1:
        raise ValueError(f"The slice {selection} mixes a percentage with a count. Use one for both ends.")
    return match[1], match[2]


def _index(bound: str | None, size: int, default: int) -> int:
    if bound is None:
        return default
    index = round(float(bound[:-1]) * size / 100) if bound.endswith("%") else int(bound)
    # The sign is read before rounding, or "[-1%:]" of 40 examples would be all of them.
    return size + index if float(bound.rstrip("%")) < 0 else index


# A source is examples that can be read by index, and a selection of its examples is one too.


MAX_EXAMPLES = 2**31 - 1  # ids are int32
_ROWS_PER_READ, _ROWS_PER_REMOTE_READ = 4096, 1 << 18
_READS_IN_BUDGET, _SMALL_ROW_BYTES = 4, 256


class Source(abc.ABC):
    """Examples that can be read in any order. Make one with `load`, `from_arrays` or `as_source`."""

    bytes_held = 0  # by reading one example, where that is not just a view of a mapped file
    part_sizes: tuple[int, ...] = ()  # of what `concat` joined

    def __init__(self, size: int, info: Info) -> None:
        if size > MAX_EXAMPLES:
            raise ValueError(f"A source holds at most {MAX_EXAMPLES:,} examples, not {size:,}. Split it.")
        if size == 0:
            raise ValueError("The source would be empty. Give it at least one example.")
        self._size, self.info = size, info

    @abc.abstractmethod
    def read(self, ids: np.ndarray, fields: Sequence[str], leave: Collection[str] = ()) -> Rows:
        """Fresh arrays of `fields` for `ids`, which must be in range. Photos are still encoded.

        Every other way to read a source goes through this. A field in `leave` may come back as
        `Picked`: left where it lies, and not copied.
        """

    def photo_sizes(self, ids: np.ndarray) -> np.ndarray | None:
        """Each photo's (height, width), or None if they cannot be had without reading it."""
        return None

    @property
    def remotes(self) -> Sequence[Remote]:
        """The stores in buckets that it is read from in place."""
        return ()

    def fetch_ahead(self, ids: np.ndarray, fields: Sequence[str]) -> object:
        """Starts to fetch these rows from its `remotes`. They stay at hand while the result is kept."""
        return None

    def bounds(self, name: str) -> tuple[int, int] | None:
        """Two numbers that all of an integer field's values lie between, if known without reading them."""
        return None

    def rows_at_once(self, most: int) -> int:
        """How many examples, up to `most`, one `read` should ask for to keep to the memory budget."""
        return max(1, min(most, decoding_budget() // (_READS_IN_BUDGET * self.bytes_held or 1)))

    @property
    def unselected(self) -> "Source":
        """The source that this one was selected from, or else itself."""
        return self

    def origins(self, ids: np.ndarray) -> list[tuple[Hashable, np.ndarray]]:
        """Returns a key for each store or object that these examples are read from, with their ids there."""
        return [(self.info.store or id(self), ids)]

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

        A stack's "image", and what moves with it, is a list where the source's photos differ in size.
        """
        if not isinstance(index, slice) and np.ndim(index) == 0:
            return {name: rows[0] for name, rows in self[[index]].items()}
        ids = np.asarray(self._indices(index), np.int64)
        rows: dict[str, Any] = self.read(ids, list(self.info.fields))
        return {name: self._decoded(name, values) for name, values in rows.items()}

    def _decoded(self, name: str, rows: np.ndarray) -> Any:
        if rows.dtype != PHOTO:
            return rows
        images, (shape, dtype) = list(map(decode, unstacked(rows))), self.info.fields[name]
        return images if None in shape else np.array(images, dtype).reshape(-1, *shape)

    def paths(self, ids: Any) -> Any:
        """The file that an id came from, or a list of them for several ids."""
        if not self.info.encoded:
            raise ValueError(f"{self.info.name}'s examples are not separate files, so they have no paths.")
        if not isinstance(ids, slice) and np.ndim(ids) == 0:
            return self.paths([ids])[0]
        photos = self.read(self._real_ids(ids, "file"), ["image"])["image"]
        return [os.fsdecode(bytes(path)) for path in photos["path"]]

    def _real_ids(self, ids: Any, wanted: str) -> np.ndarray:
        if not isinstance(ids, slice) and np.any(np.asarray(ids) < 0):
            raise ValueError(
                f"A negative id marks padding, which has no {wanted}. Keep only the rows that 'mask' marks."
            )
        return np.asarray(self._indices(ids), np.int64)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[index] for index in range(len(self)))

    def column(self, name: str, ids: Any = slice(None)) -> Any:
        """One field of every example, or of a batch's `ids`, without reading the others if it can."""
        if name not in self.info.fields:
            raise unknown_name("field", name, self.info.fields)
        if not isinstance(ids, slice) and np.ndim(ids) == 0:
            return self.column(name, [ids])[0]
        ids = self._real_ids(ids, name)
        if self.info.fields[name].is_encoded:
            return self._decoded(name, self.read(ids, [name])[name])
        is_small = self.remotes and self.info.fields[name].nbytes <= _SMALL_ROW_BYTES
        step = _ROWS_PER_REMOTE_READ if is_small else _ROWS_PER_READ
        chunks = np.split(ids, range(step, len(ids), step))
        return np.concatenate([self.read(some, [name])[name] for some in chunks])

    def select(self, selection: Any) -> "Source":
        """The examples picked by a string such as "[:80%]", a slice, indices or a boolean mask."""
        if isinstance(selection, str):
            return self._select(parse_slice(selection, len(self)))
        try:
            return self._select(self._indices(selection, shortest_mask=3))
        except IndexError as error:
            raise ValueError(str(error)) from None

    def save(self, path: StrPath) -> None:
        """Writes a store, on a disk or at a gs:// path, that `load(path)` opens without the originals.

        It has this source's digest, so saved positions carry over.
        """
        save_rows(path, self.read, len(self), self.info, self.digest, self.rows_at_once(len(self)))

    def _select(self, indices: range | np.ndarray) -> "Source":
        return _selected(self, indices)

    def _indices(self, index: Any, shortest_mask: int = 16) -> range | np.ndarray:
        """Returns the ids that an index means. A few ids to read may well be all zeros and ones by chance."""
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
        if len(ids) == len(self) >= shortest_mask and ids.min() >= 0 and ids.max() <= 1:
            raise ValueError(
                f"These {len(ids):,} zeros and ones, one for each example, could be a mask or indices. For a "
                "mask, pass np.asarray(values, bool). To repeat the first two examples, use the same "
                "indices on source.select(slice(2))."
            )
        return ids.astype(np.int64) % len(self)


def _selected(source: Source, indices: range | np.ndarray) -> Source:
    indices = _as_range_if_contiguous(indices)
    whole = isinstance(indices, range) and indices == range(len(source))
    return source if whole else Selection(source, indices)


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
        self._parent, self._chosen, self.bytes_held = parent, indices, parent.bytes_held

    @property
    def unselected(self) -> Source:
        return self._parent.unselected

    def origins(self, ids: np.ndarray) -> list[tuple[Hashable, np.ndarray]]:
        return self._parent.origins(self._parent_ids(ids))

    @property
    def remotes(self) -> Sequence[Remote]:
        return self._parent.remotes

    def _parent_ids(self, ids: np.ndarray) -> np.ndarray:
        return ids + self._chosen.start if isinstance(self._chosen, range) else self._chosen[ids]

    def read(self, ids: np.ndarray, fields: Sequence[str], leave: Collection[str] = ()) -> Rows:
        return self._parent.read(self._parent_ids(ids), fields, leave)

    def photo_sizes(self, ids: np.ndarray) -> np.ndarray | None:
        return self._parent.photo_sizes(self._parent_ids(ids))

    def fetch_ahead(self, ids: np.ndarray, fields: Sequence[str]) -> object:
        return self._parent.fetch_ahead(self._parent_ids(ids), fields)

    def bounds(self, name: str) -> tuple[int, int] | None:
        return self._parent.bounds(name)

    def _select(self, indices: range | np.ndarray) -> Source:
        if isinstance(indices, range) and indices.step == 1:
            return _selected(self._parent, self._chosen[indices.start : max(indices.start, indices.stop)])
        return _selected(self._parent, self._parent_ids(np.asarray(indices, np.int64)))

    def _digest(self) -> str:
        if isinstance(self._chosen, range):
            return digest_of(self._parent.digest, self._chosen.start, self._chosen.stop)
        return digest_of(self._parent.digest, hashlib.sha256(self._chosen.astype("<i8").data).hexdigest())


class Redescribed(Selection):
    """All of a source, with another `info`."""

    def __init__(self, parent: Source, info: Info) -> None:
        super().__init__(parent, range(len(parent)))
        self.info, self.part_sizes = info, parent.part_sizes

    _select = Source._select  # noqa: SLF001 (a selection of the parent would lose the info)

    def _digest(self) -> str:
        return self._parent.digest
