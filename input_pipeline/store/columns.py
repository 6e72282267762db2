"""Reads rows from columns. A column holds one field of every example, in memory or in a store's files.

This file has all that a batch needs from a local store: where each row lies (`Layout`), the memory-mapped
columns, the verifying of each range when it is first read, and the read-ahead hints for a cold disk.
remote.py has the columns for buckets.
"""

import abc
import contextlib
import functools
import mmap
import operator
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from input_pipeline.images.photo import PHOTO, Encoding, LocatedPhotos, Photo
from input_pipeline.io.resources import aligned_empty
from input_pipeline.native.binding import Job
from input_pipeline.schema import (
    ANY_LABEL_MAP,
    ANY_PHOTO,
    TEXT_LIST,
    DataError,
    Field,
    PerBoxField,
    Picked,
    field_of,
)

BLOB = Field((), np.dtype(object))
CHECKSUM_DTYPE = np.dtype("<u4")
FORM, PATH = "photo/form", "photo/path"

_END_OF_TEXT = b"\xff"  # This byte never occurs in UTF-8.
_CAN_ADVISE = sys.platform != "win32"
_MAPPINGS = weakref.WeakValueDictionary[int, mmap.mmap]()
_MAX_JOINED_BYTES = 64 << 20
_FEW_FILES = 8  # A store with more files than this raises the process's limit on open files.
_FAULTS_WHEN_COLD = 8
_READS_WHILE_COLD = 32
_PROBED_ROWS = 16
_SECONDS_BETWEEN_POLLS = 0.2  # Counting page faults holds the GIL, and may cost the thread its core.


Spans = tuple[np.ndarray, np.ndarray, np.ndarray]  # Each row's file number, start offset and stop offset.


class Section(NamedTuple):
    """Locates a column's rows, or the end offsets of its blobs. Each array has one entry for each shard."""

    files: np.ndarray
    offsets: np.ndarray
    lengths: np.ndarray
    rows_per_range: np.ndarray
    first_checksums: np.ndarray  # The index of its first range in the file's table of checksums.


class Layout(NamedTuple):
    """Says where each column's bytes lie in a store's files.

    Attributes:
        files: The manifest's entry for each file. Each has the keys "file" and "bytes".
        first_rows: The first row of each shard, followed by the total number of rows.
        sections: Each column's section. A column of blobs has a second one, for their end offsets.
        has_checksums: Whether each file ends in a table of its ranges' checksums.
    """

    files: list[dict[str, Any]]
    first_rows: np.ndarray
    sections: dict[str, list[Section]]
    has_checksums: bool

    def locate(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's shard, and its index within that shard."""
        shards = self.first_rows.searchsorted(ids, side="right") - 1
        return shards, ids - self.first_rows[shards]

    def range_starts(self, section: Section) -> np.ndarray:
        """Returns the first row of each of a section's ranges."""
        firsts = self.first_rows.tolist()
        return np.concatenate(list(map(np.arange, firsts, firsts[1:], section.rows_per_range.tolist())))


def checksum(data: Any, seed: int = 0) -> int:
    """Returns a range's checksum: the low 32 bits of its XXH3-64."""
    return xxhash.xxh3_64_intdigest(data, seed) & 0xFFFFFFFF


class Column(abc.ABC):
    """Holds one field of every example. It is thread-safe, and assumes that ids are in range."""

    field: Field
    bounds: Any = None  # The least and the greatest value, or number of boxes, if those are recorded.

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, ids: np.ndarray) -> np.ndarray:
        """Returns a new array with one row for each id."""

    def pick(self, ids: np.ndarray) -> np.ndarray | Picked | LocatedPhotos | list[np.ndarray]:
        """Returns the rows as `read` does, or only their location if that saves copying them."""
        return self.read(ids)

    def fetch_ahead(self, ids: np.ndarray) -> object:
        """Starts to fetch remote rows. They stay in memory while the caller keeps the result."""
        return None

    def photo_sizes(self, ids: np.ndarray) -> np.ndarray | None:
        """Returns each photo's (height, width) without reading it, or None if these are not photos."""
        return None


class ArrayColumn(Column):
    """Reads rows from a NumPy array, such as a user's."""

    def __init__(self, array: np.ndarray, name: str = "") -> None:
        self.array, self.field = array, field_of(array, name)
        if isinstance(self.field, PerBoxField):
            self.bounds = min(map(len, array)), max(map(len, array))

    def __len__(self) -> int:
        return len(self.array)

    def read(self, ids: np.ndarray) -> np.ndarray:
        array = self.array
        if array.ndim < 3 or array.dtype.hasobject or not array.flags.c_contiguous:
            return array[ids]  # `take` would first copy the whole of a strided array.
        out = aligned_empty((len(ids), *array.shape[1:]), array.dtype)
        return array.take(ids, axis=0, out=out, mode="clip")  # The default mode copies twice.

    def pick(self, ids: np.ndarray) -> np.ndarray | Picked:
        return Picked(self.array, ids) if self.array.flags.c_contiguous else self.read(ids)


class TextColumn(Column):
    """Reads a column of blobs as an array of strings or bytes."""

    def __init__(self, blobs: Column, dtype: np.dtype) -> None:
        self._blobs, self.field = blobs, Field((), dtype)

    def __len__(self) -> int:
        return len(self._blobs)

    def read(self, ids: np.ndarray) -> np.ndarray:
        blobs = self._blobs.read(ids)
        if self.field.dtype.kind == "U":
            return np.array([str(blob, "utf-8", "surrogateescape") for blob in blobs], str)
        return np.array(list(map(bytes, blobs)), bytes)

    def fetch_ahead(self, ids: np.ndarray) -> object:
        return self._blobs.fetch_ahead(ids)


class TextListColumn(TextColumn):
    """Reads a column of blobs that `text_list_blob` made, as an array of tuples of strings."""

    def __init__(self, blobs: Column) -> None:
        self._blobs, self.field = blobs, TEXT_LIST

    def read(self, ids: np.ndarray) -> np.ndarray:
        return np.fromiter(map(_texts_in, self._blobs.read(ids)), object, len(ids))


class PerBoxColumn(TextColumn):
    """Reads a column of blobs as an array of read-only arrays, each with a value for every box."""

    def __init__(self, blobs: Column, field: Field) -> None:
        self._blobs, self.field = blobs, field

    def read(self, ids: np.ndarray) -> np.ndarray:
        item = np.dtype((self.field.dtype, self.field.shape[1:]))
        return np.fromiter((np.frombuffer(blob, item) for blob in self._blobs.read(ids)), object, len(ids))


def text_list_blob(texts: Sequence[str]) -> bytes:
    """Returns one example's texts as they are stored: each in UTF-8, followed by the byte 0xFF."""
    return b"".join(text.encode("utf-8", "surrogatepass") + _END_OF_TEXT for text in texts)


def _texts_in(blob: memoryview) -> tuple[str, ...]:
    texts = bytes(blob).split(_END_OF_TEXT)[:-1]
    return tuple([text.decode("utf-8", "surrogatepass") for text in texts])


def photo_columns(name: str) -> tuple[str, str, str]:
    """Returns the names of the three columns that store a field of photos: bytes, forms and paths."""
    prefix = "" if name == "image" else f"{name}/"
    return name, prefix + FORM, prefix + PATH


class PhotoColumn(Column):
    """Reads encoded images or label maps as rows of the dtype `PHOTO`. `field` is what they decode to."""

    def __init__(self, data: Column, forms: Column, paths: Column) -> None:
        self._data, self._forms, self._paths = data, forms, paths
        has_one_size = forms.bounds and forms.bounds[0] == forms.bounds[1]
        self.field = ANY_PHOTO._replace(shape=(*forms.bounds[0], 3)) if has_one_size else ANY_PHOTO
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

    def pick(self, ids: np.ndarray) -> np.ndarray | LocatedPhotos:
        if not isinstance(self._data, _BlobColumn):
            return self.read(ids)
        # Most batches need no photo in Python. One that does reads them together, which is much cheaper.
        read_all = functools.cache(lambda: self.read(ids))
        return LocatedPhotos(
            self._data.locate(ids), self._forms.read(ids), lambda row: Photo(*read_all()[row].item())
        )

    def fetch_ahead(self, ids: np.ndarray) -> object:
        return [column.fetch_ahead(ids) for column in (self._forms, self._paths, self._data)]

    def photo_sizes(self, ids: np.ndarray) -> np.ndarray:
        return self._forms.read(ids)[:, :2]


class MappedFiles:
    """Memory-maps a local store's files, and makes columns over them.

    Raises:
        ValueError: If a file's length is not what the manifest says.
    """

    def __init__(self, folder: Path, layout: Layout) -> None:
        self._layout = layout
        self._files = mapped([folder / entry["file"] for entry in layout.files])
        for entry, data in zip(layout.files, self._files, strict=True):
            if len(data) != entry["bytes"]:
                raise ValueError(f"{entry['file']} has {len(data):,} bytes instead of {entry['bytes']:,}")
        self._checksums = _Checksums(folder, layout, self._files) if layout.has_checksums else None

    def array(self, section: Section, field: Field) -> Column:
        verifier = self._verifier(section)
        if len(section.files) > 1:
            return _ShardedColumn(self._files, self._layout, section, field, verifier)
        file, shape = self._files[section.files[0]], (int(self._layout.first_rows[-1]), *field.shape)
        return MappedColumn(file, shape, field.dtype, int(section.offsets[0]), verifier)

    def blobs(self, section: Section, ends: Column) -> Column:
        return _BlobColumn(self._files, self._layout, section, ends, self._verifier(section))

    def _verifier(self, section: Section) -> "_Verifier | None":
        return _Verifier(self._checksums, section) if self._checksums else None


class _Access:
    """Prepares rows of a mapped column for reading: asks the system to load them, and verifies them."""

    def __init__(self, files: Sequence[np.ndarray], verifier: "_Verifier | None") -> None:
        self.read_ahead, self._verifier = _ReadAhead(files), verifier

    def prepare(self, ids: np.ndarray, spans: Callable[[np.ndarray], Spans]) -> None:
        self.read_ahead.request(ids, spans)
        if self._verifier:
            self._verifier.verify(ids, spans)


class MappedColumn(ArrayColumn):
    """Reads rows of one shape that lie end to end in a mapped file, from the offset `start`."""

    def __init__(
        self,
        file: np.ndarray,
        shape: tuple[int, ...],
        dtype: np.dtype,
        start: int = 0,
        verifier: "_Verifier | None" = None,
    ) -> None:
        super().__init__(np.ndarray(shape, dtype, file, start))
        self._start, self._row_bytes = start, self.array[:1].nbytes
        self._access = _Access([file], verifier)

    def read(self, ids: np.ndarray) -> np.ndarray:
        self._access.prepare(ids, self._spans)
        return super().read(ids)

    def pick(self, ids: np.ndarray) -> np.ndarray | Picked:
        self._access.prepare(ids, self._spans)
        return super().pick(ids)

    def _spans(self, ids: np.ndarray) -> Spans:
        starts = self._start + ids * self._row_bytes
        return np.zeros_like(ids), starts, starts + self._row_bytes


class _ShardedColumn(Column):
    """Reads rows of one shape from several mapped files.

    A small column is joined in memory when it is first read, because a batch may touch hundreds of shards.
    """

    def __init__(
        self,
        files: Sequence[np.ndarray],
        layout: Layout,
        section: Section,
        field: Field,
        verifier: "_Verifier | None",
    ) -> None:
        self._layout, self._section, self.field = layout, section, field
        self._access = _Access(files, verifier)
        shards = zip(np.diff(layout.first_rows), section.files, section.offsets, strict=True)
        self._parts = [np.ndarray((rows, *field.shape), field.dtype, files[n], at) for rows, n, at in shards]

    def __len__(self) -> int:
        return int(self._layout.first_rows[-1])

    @functools.cached_property
    def _joined(self) -> ArrayColumn | None:
        if len(self) * self.field.nbytes > _MAX_JOINED_BYTES:
            return None
        files, starts, sizes, *_ = self._section
        self._access.read_ahead.request(
            np.arange(len(files)), lambda n: (files[n], starts[n], starts[n] + sizes[n])
        )
        self._access.prepare(self._layout.range_starts(self._section), self._spans)
        return ArrayColumn(np.concatenate(self._parts, dtype=self.field.dtype))

    def read(self, ids: np.ndarray) -> np.ndarray:
        if self._joined:
            return self._joined.read(ids)
        self._access.prepare(ids, self._spans)
        shards, rows = self._layout.locate(ids)
        order = shards.argsort()
        out = aligned_empty((len(ids), *self.field.shape), self.field.dtype)
        for shard, group in _groups(shards[order]):
            out[order[group]] = self._parts[shard][rows[order[group]]]
        return out

    def pick(self, ids: np.ndarray) -> np.ndarray | Picked | list[np.ndarray]:
        if self._joined:
            return self._joined.pick(ids)
        if self.field.dtype.itemsize == 1:  # The kernels for images take their rows from one array.
            return self.read(ids)
        self._access.prepare(ids, self._spans)
        shards, rows = self._layout.locate(ids)
        return [self._parts[shard][row] for shard, row in zip(shards.tolist(), rows.tolist(), strict=True)]

    def _spans(self, ids: np.ndarray) -> Spans:
        shards, rows = self._layout.locate(ids)
        starts = self._section.offsets[shards] + rows * self.field.nbytes
        return self._section.files[shards], starts, starts + self.field.nbytes


class _BlobColumn(Column):
    """Reads byte strings that lie end to end in mapped files. It returns views, and copies nothing."""

    field = BLOB

    def __init__(
        self,
        files: Sequence[np.ndarray],
        layout: Layout,
        section: Section,
        ends: Column,
        verifier: "_Verifier | None",
    ) -> None:
        self._layout, self._section, self._ends = layout, section, ends
        self._access = _Access(files, verifier)
        self._views = [memoryview(data.data) for data in files]
        self._files = np.array([(data.ctypes.data, len(data)) for data in files])  # Each address and size.

    def __len__(self) -> int:
        return len(self._ends)

    def read(self, ids: np.ndarray) -> np.ndarray:
        self._access.prepare(ids, self._spans)
        files, starts, stops = (each.tolist() for each in self._spans(ids))
        blobs = map(operator.getitem, map(self._views.__getitem__, files), map(slice, starts, stops))
        return np.fromiter(blobs, object, len(ids))

    def locate(self, ids: np.ndarray) -> np.ndarray:
        """Returns each blob's address and size. One that a damaged offset puts outside its file is empty."""
        self._access.prepare(ids, self._spans)
        files, starts, stops = self._spans(ids)
        found = self._files.take(files, axis=0)
        is_inside = (starts >= 0) & (starts <= stops) & (stops <= found[:, 1])
        found[:, 0] += starts * is_inside
        found[:, 1] = (stops - starts) * is_inside
        return found

    def _spans(self, ids: np.ndarray) -> Spans:
        shards, rows = self._layout.locate(ids)
        has_previous = rows > 0  # A blob starts where the previous one in its shard ends.
        previous_ends, ends = self._ends.read(np.concatenate([ids - has_previous, ids])).reshape(2, -1)
        offsets = self._section.offsets[shards]
        return self._section.files[shards], offsets + previous_ends * has_previous, offsets + ends


def mapped(paths: Sequence[Path]) -> list[np.ndarray]:
    """Memory-maps each file as a read-only array of bytes, with the kernel's read-ahead turned off."""
    if _CAN_ADVISE and len(paths) > _FEW_FILES:  # Each mapping keeps its file open.
        import resource

        with contextlib.suppress(ValueError, OSError):
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            raised = min(soft + len(paths), hard if hard > 0 else sys.maxsize)
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
    return list(map(_map_file, paths))


def _map_file(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if _CAN_ADVISE:
        mapping.madvise(mmap.MADV_RANDOM)
        _MAPPINGS[id(mapping)] = mapping
    return np.frombuffer(mapping, np.uint8)


def release_mapped_pages() -> None:
    """Takes every open store's pages out of this process's resident size. They stay in the page cache."""
    for reference in _MAPPINGS.valuerefs():  # This is a copy, so other threads may open stores meanwhile.
        if (mapping := reference()) is not None:
            mapping.madvise(mmap.MADV_DONTNEED)


class _Checksums:
    """The mapped files of a store, with the table of checksums that ends each of them."""

    def __init__(self, folder: Path, layout: Layout, files: Sequence[np.ndarray]) -> None:
        self._folder, self.layout = folder, layout
        self._views = [memoryview(data.data) for data in files]
        self._tables = []
        for data, entry in zip(files, layout.files, strict=True):
            offset, length, _ = entry["checks"]
            self._tables.append(data[offset : offset + length].view(CHECKSUM_DTYPE))

    def verify(self, files: np.ndarray, starts: np.ndarray, stops: np.ndarray, indices: np.ndarray) -> None:
        """Raises DataError unless each range has the checksum at its index in its file's table."""
        views, tables = self._views, self._tables
        for file, start, stop, index in zip(
            *(x.tolist() for x in (files, starts, stops, indices)), strict=True
        ):
            if checksum(views[file][start:stop]) != tables[file].item(index):
                raise DataError(
                    f"The store {self._folder} is damaged: bytes {start:,} to {stop:,} of "
                    f"{self.layout.files[file]['file']} do not match their checksum. Delete that folder, and "
                    "then load, prepare or save the data again."
                )


class _Verifier:
    """Remembers which rows of one section have been verified. Any thread may use it.

    Two threads may verify the same range at once, which costs only time.
    """

    def __init__(self, checksums: _Checksums, section: Section) -> None:
        self._checksums, self._section, self._layout = checksums, section, checksums.layout
        self._rows_left = int(self._layout.first_rows[-1])
        self._is_verified = np.zeros(self._rows_left, bool)  # By row, as ranges take longer to look up.
        self._has_shared_ranges = bool((section.rows_per_range > 1).any())
        self._lock = threading.Lock()

    def verify(self, ids: np.ndarray, spans: Callable[[np.ndarray], Spans]) -> None:
        """Verifies the ranges that hold these rows, unless that has been done. `spans` locates any rows."""
        if not self._rows_left:
            return
        is_verified = self._is_verified.take(ids)
        if is_verified.all():
            return
        firsts = np.unique(ids[~is_verified]).astype(np.int64)
        shards, rows = self._layout.locate(firsts)
        if self._has_shared_ranges:
            firsts = np.unique(firsts - rows % self._section.rows_per_range[shards])
            shards, rows = self._layout.locate(firsts)
        steps = self._section.rows_per_range[shards]
        stop_rows = np.minimum(firsts + steps, self._layout.first_rows[shards + 1])
        files, starts, stops = spans(firsts)
        if self._has_shared_ranges:
            stops = spans(stop_rows - 1)[2]
        self._checksums.verify(files, starts, stops, self._section.first_checksums[shards] + rows // steps)
        self._mark(firsts, stop_rows)

    def _mark(self, firsts: np.ndarray, stop_rows: np.ndarray) -> None:
        with self._lock:
            count = int((stop_rows - firsts)[~self._is_verified[firsts]].sum())
            if self._has_shared_ranges:
                for first, stop in zip(firsts.tolist(), stop_rows.tolist(), strict=True):
                    self._is_verified[first:stop] = True
            else:
                self._is_verified[firsts] = True
            self._rows_left -= count


class _ReadAhead:
    """Makes sure that only the rows which are read leave the disk, when a column is not in the page cache.

    By default the kernel reads up to megabytes around each missing page. `mapped` turns that off, but then
    the kernel reads one page at a time and waits for each. So while page faults are occurring, each read
    first asks for all of its rows at once. While there are none, it makes no such system calls.

    Any thread may use it, because a race costs only a hint.
    """

    def __init__(self, files: Sequence[np.ndarray]) -> None:
        self._files = files
        self._faults: int | None = None
        self._reads_since_faults = _READS_WHILE_COLD

    def request(self, ids: np.ndarray, spans: Callable[[np.ndarray], Spans]) -> None:
        """Tells the kernel that these rows are about to be read, if the column is cold."""
        if not (_CAN_ADVISE and len(ids) and self._is_cold(ids, spans)):
            return
        files, starts, stops = spans(np.sort(ids).astype(np.int64))
        starts = starts // mmap.PAGESIZE * mmap.PAGESIZE
        has_gap = (starts[1:] > stops[:-1]) | (files[1:] != files[:-1])  # Spans that touch are merged.
        firsts, lasts = np.r_[True, has_gap], np.r_[has_gap, True]
        files, starts, stops = files[firsts], starts[firsts], stops[lasts]
        for number, group in _groups(files):
            ask_for(self._files[number], starts[group], stops[group])

    def _is_cold(self, ids: np.ndarray, spans: Callable[[np.ndarray], Spans]) -> bool:
        """Returns whether page faults were seen recently.

        After a cold spell, every read counts the faults. If those find none, it goes back to rare polls.
        """
        if self._faults is None:  # There is no earlier read to judge by, so touch a few rows.
            self._faults = _disk_faults()
            probed = ids[:: max(len(ids) // _PROBED_ROWS, 1)].astype(np.int64)
            for number, start, _ in zip(*spans(probed), strict=True):
                self._files[number].take(start, mode="clip")
        self._reads_since_faults += 1
        is_watched = _READS_WHILE_COLD <= self._reads_since_faults < 2 * _READS_WHILE_COLD
        faults = _disk_faults() if is_watched else _disk_faults_at(time.monotonic() // _SECONDS_BETWEEN_POLLS)
        if faults - self._faults >= _FAULTS_WHEN_COLD:
            self._reads_since_faults = 0
        self._faults = max(faults, self._faults)
        return self._reads_since_faults < _READS_WHILE_COLD


def ask_for(file: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> bool:
    """Asks the system to load page-aligned spans of a mapped file. Returns whether it accepted."""
    return Job("read_ahead", file, starts, stops).attempt()


def _groups(numbers: np.ndarray) -> list[tuple[int, slice]]:
    """Returns each distinct value in a sorted array, with the slice that holds it."""
    values, firsts = (each.tolist() for each in np.unique(numbers, return_index=True))
    return list(zip(values, map(slice, firsts, [*firsts[1:], None]), strict=False))


@functools.lru_cache(1)
def _disk_faults_at(moment: float) -> int:
    """Counts the page faults only once for each `moment`, so that one poll serves every file."""
    return _disk_faults()


def _disk_faults() -> int:
    """Returns how often this process has waited for a page. Pages that were requested ahead do not count."""
    import resource  # Windows lacks this module.

    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt
