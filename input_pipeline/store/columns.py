"""Columns whose files are on this machine, and memory-mapped."""

import abc
import contextlib
import functools
import mmap
import operator
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.images.photo import PHOTO, Encoding
from input_pipeline.io.resources import aligned_empty, ranges
from input_pipeline.native.binding import Loop
from input_pipeline.schema import ANY_LABEL_MAP, ANY_PHOTO, Field, Picked, field_of

# Mapping a store's files so that, where it is not in memory, only the rows that are read leave the disk.
#
# Left alone, the kernel reads up to megabytes around each page that is missing. With that off, it reads
# one page at a time and waits for each. So while pages are going missing, a read first asks for all of its
# rows at once. While none are, it makes no such calls.


_CAN_ADVISE = sys.platform != "win32"
_FAULTS_WHEN_COLD, _READS_WHILE_COLD, _ROWS_TRIED = 8, 32, 16
_FEW_FILES = 8
_SECONDS_BETWEEN_LOOKS = 0.2  # a look holds Python's lock, and may cost the thread its core meanwhile

FindSpans = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]  # rows' files, starts and stops

ask_for = Loop("system.ask_for")


class Section(NamedTuple):
    """A column's rows, or the ends of its blobs. Each member has an entry for each shard."""

    files: np.ndarray
    offsets: np.ndarray
    lengths: np.ndarray
    rows_per_range: np.ndarray
    first_checks: np.ndarray  # the place of its first range's checksum, in its file's table


class Layout(NamedTuple):
    files: list[dict[str, Any]]  # with "bytes" in either version
    first_rows: np.ndarray  # of each shard, and then the number of rows
    sections: dict[str, list[Section]]  # of each column: one, or for blobs two

    def locate(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's shard, and its place there."""
        shards = self.first_rows.searchsorted(ids, side="right") - 1
        return shards, ids - self.first_rows[shards]


def mapped(paths: Sequence[Path]) -> list[np.ndarray]:
    """Each file's bytes."""
    if _CAN_ADVISE and len(paths) > _FEW_FILES:  # each mapping keeps its file open
        import resource

        with contextlib.suppress(ValueError, OSError):
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            more = min(soft + len(paths), hard if hard > 0 else sys.maxsize)
            resource.setrlimit(resource.RLIMIT_NOFILE, (more, hard))
    return list(map(_mapped, paths))


def _mapped(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if _CAN_ADVISE:
        mapping.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(mapping, np.uint8)


class Hints:
    """For one column of mapped `files`. Any thread may use it: a race only costs a hint."""

    def __init__(self, files: Sequence[np.ndarray]) -> None:
        self._files = files
        self._faults: int | None = None
        self._reads_since_faults = _READS_WHILE_COLD

    def expect(self, ids: np.ndarray, spans: FindSpans) -> None:
        """Says that these rows are about to be read."""
        if not (_CAN_ADVISE and len(ids) and self._is_cold(ids, spans)):
            return
        files, starts, stops = spans(np.sort(ids).astype(np.int64))
        starts = starts // mmap.PAGESIZE * mmap.PAGESIZE
        apart = (starts[1:] > stops[:-1]) | (files[1:] != files[:-1])
        firsts, lasts = np.r_[True, apart], np.r_[apart, True]
        files, starts, stops = files[firsts], starts[firsts], stops[lasts]
        for number, own in runs_of(files):
            ask_for(data := self._files[number], starts[own], np.minimum(stops[own], len(data)))

    def _is_cold(self, ids: np.ndarray, spans: FindSpans) -> bool:
        """After a cold spell each read looks for faults. Once those have found none, looks are rare."""
        if self._faults is None:  # there is no earlier read to go by, so a few rows are tried
            self._faults, some = _disk_faults(), ids[:: max(len(ids) // _ROWS_TRIED, 1)].astype(np.int64)
            for number, start, _ in zip(*spans(some), strict=True):
                self._files[number].take(start, mode="clip")
        self._reads_since_faults += 1
        is_watched = _READS_WHILE_COLD <= self._reads_since_faults < 2 * _READS_WHILE_COLD
        faults = _disk_faults() if is_watched else _disk_faults_at(time.monotonic() // _SECONDS_BETWEEN_LOOKS)
        if faults - self._faults >= _FAULTS_WHEN_COLD:
            self._reads_since_faults = 0
        self._faults = max(faults, self._faults)
        return self._reads_since_faults < _READS_WHILE_COLD


def runs_of(numbers: np.ndarray) -> list[tuple[int, slice]]:
    """Each of some sorted numbers, and where it lies among them."""
    values, firsts = (each.tolist() for each in np.unique(numbers, return_index=True))
    return list(zip(values, map(slice, firsts, [*firsts[1:], None]), strict=False))


@functools.lru_cache(1)
def _disk_faults_at(moment: float) -> int:
    """One look serves every file."""
    return _disk_faults()


def _disk_faults() -> int:
    """How often this process has waited for a page. Pages that were asked for ahead do not count."""
    import resource  # Windows lacks it

    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt


# Columns: each holds one field of every example, and knows how to read some of its rows.


BLOB = Field((), np.dtype(object))
FORM, PATH = "photo/form", "photo/path"

_SIZES_PER_LOOK = 1 << 16


class Column(abc.ABC):
    """Any thread may read it. The ids are known to be in range."""

    field: Field
    bounds: Any = None  # its least and greatest row, where the store says

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, ids: np.ndarray) -> np.ndarray:
        """A fresh array with a row for each id."""

    def pick(self, ids: np.ndarray) -> np.ndarray | Picked:
        """The same, left where it lies if that is one array."""
        return self.read(ids)

    def fetch_ahead(self, ids: np.ndarray) -> object:
        """As `Source.fetch_ahead`."""
        return None

    def photo_sizes(self, ids: np.ndarray) -> np.ndarray | None:
        """Each photo's (height, width), without reading it."""
        return None


class ArrayColumn(Column):
    """A user's array."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.field = array, field_of(array)

    def __len__(self) -> int:
        return len(self.array)

    def read(self, ids: np.ndarray) -> np.ndarray:
        array = self.array
        if array.ndim < 3 or array.dtype.hasobject or not array.flags.c_contiguous:
            return array[ids]  # `take` would first copy the whole of a strided array
        out = aligned_empty((len(ids), *array.shape[1:]), array.dtype)
        return array.take(ids, axis=0, out=out, mode="clip")  # the default mode copies twice

    def pick(self, ids: np.ndarray) -> np.ndarray | Picked:
        return Picked(self.array, ids) if self.array.flags.c_contiguous else self.read(ids)


class TextColumn(Column):
    """Blobs that are read as an array of strings."""

    def __init__(self, blobs: Column, dtype: np.dtype) -> None:
        self._blobs, self.field = blobs, Field((), dtype)

    def __len__(self) -> int:
        return len(self._blobs)

    def read(self, ids: np.ndarray) -> np.ndarray:
        texts = np.array(list(map(bytes, self._blobs.read(ids))), bytes)
        if self.field.dtype.kind == "U":
            return np.char.decode(texts, errors="surrogateescape").astype(str)
        return texts

    def fetch_ahead(self, ids: np.ndarray) -> object:
        return self._blobs.fetch_ahead(ids)


def photo_columns(name: str) -> tuple[str, str, str]:
    """Photos are stored as three columns: their bytes, their forms and their paths."""
    start = "" if name == "image" else f"{name}/"
    return name, start + FORM, start + PATH


class PhotoColumn(Column):
    """It is read as rows of `PHOTO`, still encoded. `field` is what they decode to.

    A form is a photo's height, width and orientation, then where its index starts, or else its kind.
    """

    def __init__(self, data: Column, forms: Column, paths: Column) -> None:
        self._data, self._forms, self._paths = data, forms, paths
        self.field = self._decoded_field()
        if forms.read(np.zeros(1, int))[0, -1] == Encoding.RUNS:
            self.field = ANY_LABEL_MAP._replace(shape=self.field.shape[:2])

    def __len__(self) -> int:
        return len(self._data)

    def read(self, ids: np.ndarray) -> np.ndarray:
        photos = np.empty(len(ids), PHOTO)
        photos["data"], photos["path"] = self._data.read(ids), self._paths.read(ids)
        photos["height"], photos["width"], photos["orientation"], last = self._forms.read(ids).T
        photos["kind"], photos["index_at"] = np.minimum(last, Encoding.INDEXED_JPEG), np.maximum(last, 0)
        return photos

    def fetch_ahead(self, ids: np.ndarray) -> object:
        return [column.fetch_ahead(ids) for column in (self._forms, self._paths, self._data)]

    @staticmethod
    def forms_of(photos: np.ndarray) -> np.ndarray:
        last = np.where(photos["kind"] == Encoding.INDEXED_JPEG, photos["index_at"], photos["kind"])
        return np.column_stack([photos["height"], photos["width"], photos["orientation"], last])

    def photo_sizes(self, ids: np.ndarray) -> np.ndarray:
        return self._forms.read(ids)[:, :2]

    def _decoded_field(self) -> Field:
        """It looks only until two sizes differ."""
        if bounds := self._forms.bounds:
            return ANY_PHOTO._replace(shape=(*bounds[0], 3)) if bounds[0] == bounds[1] else ANY_PHOTO
        shape = None
        for rows in ranges(len(self), _SIZES_PER_LOOK):
            sizes = self.photo_sizes(np.arange(rows.start, rows.stop))
            if len(sizes := sizes[sizes[:, 0] > 0]):  # a skipped file has no size
                shape = shape or (*sizes[0].tolist(), 3)
                if (sizes != shape[:2]).any():
                    return ANY_PHOTO
        return ANY_PHOTO._replace(shape=shape) if shape else ANY_PHOTO


# Columns whose files are on this machine, and memory-mapped.


_MOST_BYTES_JOINED = 64 << 20

Spans = tuple[np.ndarray, np.ndarray, np.ndarray]


class MappedFiles:
    """Raises ValueError if a file's length is not what the manifest says."""

    def __init__(self, folder: Path, layout: Layout) -> None:
        self._layout, self._files = layout, mapped([folder / entry["file"] for entry in layout.files])
        for entry, data in zip(layout.files, self._files, strict=True):
            if len(data) != entry["bytes"]:
                raise ValueError(f"{entry['file']} has {len(data):,} bytes, and not {entry['bytes']:,}")

    def array(self, section: Section, field: Field) -> Column:
        if len(section.files) > 1:
            return _ShardedColumn(self._files, self._layout, section, field)
        shape = (int(self._layout.first_rows[-1]), *field.shape)
        return MappedColumn(self._files[section.files[0]], shape, field.dtype, int(section.offsets[0]))

    def blobs(self, section: Section, ends: Column) -> Column:
        return _BlobColumn(self._files, self._layout, section, ends)


class MappedColumn(ArrayColumn):
    """Rows of one shape, which lie end to end in a file from `start` on."""

    def __init__(self, file: np.ndarray, shape: tuple[int, ...], dtype: np.dtype, start: int = 0) -> None:
        super().__init__(np.ndarray(shape, dtype, file, start))
        self._hints, self._start, self._row_bytes = Hints([file]), start, self.array[:1].nbytes

    def read(self, ids: np.ndarray) -> np.ndarray:
        self._hints.expect(ids, self._spans)
        return super().read(ids)

    def pick(self, ids: np.ndarray) -> np.ndarray | Picked:
        self._hints.expect(ids, self._spans)
        return super().pick(ids)

    def _spans(self, ids: np.ndarray) -> Spans:
        starts = self._start + ids * self._row_bytes
        return np.zeros_like(ids), starts, starts + self._row_bytes


class _ShardedColumn(Column):
    """The same in several files. A small one is joined in memory, as a batch may touch hundreds of shards."""

    def __init__(self, files: Sequence[np.ndarray], layout: Layout, section: Section, field: Field) -> None:
        self._layout, self._section, self.field, self._hints = layout, section, field, Hints(files)
        places = zip(np.diff(layout.first_rows), section.files, section.offsets, strict=True)
        self._parts = [np.ndarray((rows, *field.shape), field.dtype, files[n], at) for rows, n, at in places]

    def __len__(self) -> int:
        return int(self._layout.first_rows[-1])

    @functools.cached_property
    def _joined(self) -> ArrayColumn | None:
        if len(self) * self.field.nbytes > _MOST_BYTES_JOINED:
            return None
        files, starts, lengths, *_ = self._section
        self._hints.expect(np.arange(len(files)), lambda n: (files[n], starts[n], starts[n] + lengths[n]))
        return ArrayColumn(np.concatenate(self._parts, dtype=self.field.dtype))

    def read(self, ids: np.ndarray) -> np.ndarray:
        if self._joined:
            return self._joined.read(ids)
        self._hints.expect(ids, self._spans)
        shards, rows = self._layout.locate(ids)
        out, order = aligned_empty((len(ids), *self.field.shape), self.field.dtype), shards.argsort()
        for shard, own in runs_of(shards[order]):
            out[order[own]] = self._parts[shard][rows[order[own]]]
        return out

    def pick(self, ids: np.ndarray) -> np.ndarray | Picked:
        return self._joined.pick(ids) if self._joined else self.read(ids)

    def _spans(self, ids: np.ndarray) -> Spans:
        shards, rows = self._layout.locate(ids)
        starts = self._section.offsets[shards] + rows * self.field.nbytes
        return self._section.files[shards], starts, starts + self.field.nbytes


class _BlobColumn(Column):
    """Byte strings that lie end to end. They are read as views: nothing is copied."""

    field = BLOB

    def __init__(self, files: Sequence[np.ndarray], layout: Layout, section: Section, ends: Column) -> None:
        self._layout, self._section, self._ends, self._hints = layout, section, ends, Hints(files)
        self._views = [memoryview(data.data) for data in files]
        # Version 1 does not say how long its files are, but this tells.
        if isinstance(ends, MappedColumn) and ends.array[-1] != section.lengths[0]:
            raise ValueError(
                f"{layout.files[section.files[0]]['file']} does not hold {len(ends):,} whole rows"
            )

    def __len__(self) -> int:
        return len(self._ends)

    def read(self, ids: np.ndarray) -> np.ndarray:
        self._hints.expect(ids, self._spans)
        files, starts, stops = (each.tolist() for each in self._spans(ids))
        blobs = map(operator.getitem, map(self._views.__getitem__, files), map(slice, starts, stops))
        return np.fromiter(blobs, object, len(ids))

    def _spans(self, ids: np.ndarray) -> Spans:
        shards, rows = self._layout.locate(ids)
        before, ends = self._ends.read(np.concatenate([ids - (rows > 0), ids])).reshape(2, -1)
        offsets = self._section.offsets[shards]
        return self._section.files[shards], offsets + before * (rows > 0), offsets + ends
