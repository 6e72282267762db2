"""Gets byte ranges of a remote store's files from the nearest place: memory, the local disk, or the bucket.

A range is the unit that has a checksum: one large row, or several small ones. A position is a file's number
and an offset within that file, packed into one integer so that NumPy can sort and search all files at once.
"""

import collections
import contextlib
import functools
import itertools
import logging
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import filelock
import numpy as np

from input_pipeline.io.fetching import MAX_REQUEST_BYTES, Fetcher, Job
from input_pipeline.io.files import matching
from input_pipeline.io.paths import local_folder
from input_pipeline.io.resources import THREAD_NAME
from input_pipeline.store.columns import CHECKSUM_DTYPE, Layout, checksum

if TYPE_CHECKING:
    from upath import UPath

CACHE_FILE = ".ranges.sqlite"
MAX_SHARED_BYTES = 256 << 20  # The memory for ranges that hold several rows.
RESERVED_BYTES = 64 << 10  # This much of a cache's limit is for its folders.

_FILE_SPAN = 1 << 42  # The positions of consecutive files start this far apart.

_PAGE_BYTES, _MIN_PAGES = 16 << 10, 8
_MAX_QUEUED_BYTES = 256 << 20  # Ranges beyond this are not cached, so a slow disk delays nothing.
# The journal is in memory, so only the one file takes disk space. What a kill corrupts fails its checksum.
_SETTINGS = f"PRAGMA page_size = {_PAGE_BYTES}; PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF;"
_TABLES = """
CREATE TABLE IF NOT EXISTS stores (name TEXT PRIMARY KEY, edition TEXT);
CREATE TABLE IF NOT EXISTS ranges (file TEXT, start INT, checksum INT, data BLOB, UNIQUE (file, start));
"""

_log = logging.getLogger(__name__)


def positions_of(files: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Packs file numbers and byte offsets into positions."""
    return files * _FILE_SPAN + offsets


class Ranges(NamedTuple):
    """Several byte ranges. Each array has one entry for each range.

    Attributes:
        starts: The position of the first byte.
        stops: The position just after the last byte.
        checksums: The index into the file's table of checksums. `RangeReader` replaces it with the value.
    """

    starts: np.ndarray
    stops: np.ndarray
    checksums: np.ndarray

    def select(self, chosen: np.ndarray) -> "Ranges":
        return Ranges(*(member[chosen] for member in self))

    def adjacent_groups(self) -> list[slice]:
        """Returns the groups of sorted ranges that lie end to end, each cut to about one request's size."""
        is_first = np.r_[True, self.starts[1:] != self.stops[:-1]][: len(self.starts)]
        parts = (self.starts - np.maximum.accumulate(self.starts * is_first)) // MAX_REQUEST_BYTES
        firsts = np.flatnonzero(is_first | (np.diff(parts, prepend=0) > 0)).tolist()
        return list(itertools.starmap(slice, itertools.pairwise([*firsts, len(self.starts)])))


class Segment:
    """Adjacent ranges that are in memory, or on their way there, as one buffer.

    Dropping the last reference to a segment frees its memory, or cancels its request.
    """

    __slots__ = ("__weakref__", "_data", "size", "start")

    def __init__(self, start: int, size: int, data: memoryview | Job) -> None:
        self.start, self.size, self._data = start, size, data

    def data(self) -> memoryview:
        """Waits for the bytes and returns them. Raises DataError if they could not be fetched."""
        data = self._data
        if isinstance(data, Job):
            self._data = data = data.result()
        return data

    @property
    def has_failed(self) -> bool:
        data = self._data
        return isinstance(data, Job) and isinstance(data.outcome, Exception)

    def __del__(self) -> None:
        if isinstance(self._data, Job):
            self._data.is_wanted = False


class _SegmentIndex:
    """Finds the live segments by position. It runs Python for each segment, but not for each row.

    Any number of threads may call `find`, but only one at a time may call `add`.
    """

    def __init__(self) -> None:
        # Sorted starts, stops and weak references. Entry 0 stands for "no segment".
        self._table: tuple[Any, Any, Any] = np.array([-1]), np.array([-1]), np.array([lambda: None])

    def find(self, positions: np.ndarray) -> tuple[list[Any], np.ndarray]:
        """Returns some segments, and which of them holds each position. A missing or failed one is None."""
        starts, stops, references = self._table
        entries = starts.searchsorted(positions, side="right") - 1
        entries, which = np.unique(entries * (positions < stops[entries]), return_inverse=True)
        segments = (reference() for reference in references[entries].tolist())
        return [None if segment and segment.has_failed else segment for segment in segments], which

    def add(self, segments: Sequence[Segment]) -> None:
        """Adds sorted segments. They replace any that they overlap."""
        if not segments:
            return
        starts, sizes = np.array([(segment.start, segment.size) for segment in segments]).T
        stops, references = starts + sizes, np.fromiter(map(weakref.ref, segments), object)
        old_starts, old_stops, old_references = self._table
        is_disjoint = stops.searchsorted(old_starts, side="right") == starts.searchsorted(old_stops)
        kept = is_disjoint & np.array([reference() is not None for reference in old_references.tolist()])
        kept[0] = True
        pairs = zip(self._table, (starts, stops, references), strict=True)
        starts, stops, references = (np.concatenate([old[kept], new]) for old, new in pairs)
        order = starts.argsort(kind="stable")
        self._table = starts[order], stops[order], references[order]


class RangeReader:
    """Gets the ranges of one store, and verifies their checksums. All threads of a process may share it.

    Args:
        folder: The store's folder in the bucket.
        layout: The store's layout.
        cache: The cache on the local disk, if there is one.
    """

    def __init__(self, folder: "UPath", layout: Layout, cache: "RangeCache | None") -> None:
        self._files, self._has_checksums, self._cache = layout.files, layout.has_checksums, cache
        self._fetcher = Fetcher(folder)
        self._index, self._lock = _SegmentIndex(), threading.Lock()
        self._shared, self._shared_bytes = collections.deque[Segment](), 0

    def request(self, ranges: Ranges, *, shared: bool) -> tuple[list[Segment], np.ndarray]:
        """Starts to fetch the ranges that are not in memory, in the order given.

        Args:
            ranges: The ranges. None of them may be empty.
            shared: Whether each holds many rows. If so, they stay in memory for a while after their use.

        Returns:
            Some segments, and for each range the index of the segment that holds it.
        """
        return self._request(ranges, shared, self._look_up_checksums)

    def _request(
        self, ranges: Ranges, shared: bool, checksums_of: Callable[[Ranges], np.ndarray]
    ) -> tuple[list[Segment], np.ndarray]:
        segments, which = self._index.find(ranges.starts)
        if None not in segments:
            return segments, which
        absent = np.flatnonzero(_is_absent(segments, which))
        # Each absent range once, sorted by position. Its index in `ranges` is its rank in the queue.
        ranks = absent[np.unique(ranges.starts[absent], return_index=True)[1]]
        wanted = ranges.select(ranks)
        wanted = wanted._replace(checksums=checksums_of(wanted))  # This may block, so it is outside the lock.
        with self._lock:
            recent, which = self._index.find(wanted.starts)  # Another thread may have requested some since.
            remaining = _is_absent(recent, which)
            new = self._load(wanted.select(remaining), ranks[remaining], shared)
            self._index.add(sorted(new, key=lambda segment: segment.start))
        segments = sorted(filter(None, {*segments, *recent, *new}), key=lambda segment: segment.start)
        return segments, np.searchsorted([each.start for each in segments], ranges.starts, side="right") - 1

    def _look_up_checksums(self, ranges: Ranges) -> np.ndarray:
        """Returns the checksums of sorted ranges, from the table at the end of each file."""
        if not self._has_checksums:
            return np.full(len(ranges.starts), -1)
        files, firsts = np.unique(ranges.starts // _FILE_SPAN, return_index=True)
        offsets, lengths, checksums = np.array([self._files[file]["checks"] for file in files.tolist()]).T
        starts = positions_of(files, offsets)
        # The tables are ranges too, and the manifest holds their checksums.
        table_ranges = Ranges(starts, starts + lengths, checksums)
        segments, which = self._request(table_ranges, True, lambda known: known.checksums)
        tables = (np.frombuffer(segments[number].data(), CHECKSUM_DTYPE) for number in which.tolist())
        return np.concatenate(list(map(np.take, tables, np.split(ranges.checksums, firsts[1:]))))

    def _load(self, ranges: Ranges, ranks: np.ndarray, shared: bool) -> list[Segment]:
        """Returns segments for sorted ranges with known checksums, from the disk or else from the bucket."""
        segments = self._from_disk(ranges)
        is_uncached = ~np.isin(ranges.starts, [segment.start for segment in segments])
        uncached, rank_of = ranges.select(is_uncached), ranks[is_uncached].tolist()
        starts, stops, checksums = (tuple(member.tolist()) for member in uncached)
        jobs = []
        for group in sorted(uncached.adjacent_groups(), key=lambda group: min(rank_of[group])):
            start = starts[group.start]
            edges = (0, *(stop - start for stop in stops[group]))
            name, offset = self._file_and_offset(start)
            accept = functools.partial(_accept, self._cache, name, offset, edges, checksums[group])
            jobs.append(Job(name, offset, edges[-1], accept))
            segments.append(Segment(start, edges[-1], jobs[-1]))
        self._fetcher.start(jobs)
        if shared:
            self._retain(segments)
        return segments

    def _file_and_offset(self, position: int) -> tuple[str, int]:
        return self._files[position // _FILE_SPAN]["file"], position % _FILE_SPAN

    def _from_disk(self, ranges: Ranges) -> list[Segment]:
        if not self._cache:
            return []
        starts, stops = ranges.starts.tolist(), ranges.stops.tolist()
        spans = [(starts[group.start], stops[group.stop - 1]) for group in ranges.adjacent_groups()]
        found = self._cache.get([(*self._file_and_offset(start), stop - start) for start, stop in spans])
        segments = []
        for (start, _), cached in zip(spans, found, strict=True):
            segments += [Segment(start + offset, len(data), memoryview(data)) for offset, data in cached]
        stop_of = dict(zip(starts, stops, strict=True))
        return [each for each in segments if stop_of.get(each.start) == each.start + each.size]

    def _retain(self, segments: Sequence[Segment]) -> None:
        """Keeps the segments alive, and drops the oldest ones that exceed the limit."""
        self._shared.extend(segments)
        self._shared_bytes += sum(segment.size for segment in segments)
        while self._shared_bytes > MAX_SHARED_BYTES:
            self._shared_bytes -= self._shared.popleft().size


def _is_absent(segments: Sequence[Segment | None], which: np.ndarray) -> np.ndarray:
    return np.array([segment is None for segment in segments])[which]


def _accept(
    cache: "RangeCache | None",
    file: str,
    offset: int,
    edges: tuple[int, ...],
    checksums: tuple[int, ...],
    data: memoryview,
) -> bool:
    """Returns whether the ranges between `edges` match their checksums, and caches them if they do."""
    parts = [data[start:stop] for start, stop in itertools.pairwise(edges)]
    if checksums[0] >= 0 and tuple(map(checksum, parts)) != checksums:
        return False
    if cache:
        cache.put(file, [(offset + edge, part) for edge, part in zip(edges, parts, strict=False)])
    return True


class Caching(NamedTuple):
    """The settings of a disk cache.

    Attributes:
        address: The address that was loaded. All of its splits share the limit.
        limit: The most bytes that the cache may take.
    """

    address: "UPath"
    limit: float


def size_on_disk(root: Path) -> int:
    """Returns the bytes that the range cache in a folder takes, or 0 if there is none."""
    return sum(file.stat().st_size for file in matching(root, CACHE_FILE))


class RangeCache:
    """Keeps fetched ranges in an SQLite file, within a size limit that all of this host's processes share.

    It fills once and evicts nothing. An epoch reads each row once, so no policy could save more than the
    cache's size in an epoch. This one saves that much, and then writes no more.

    It is thread-safe, and starts empty if the file exceeds the limit or the store has changed. If the disk
    fails, the ranges are simply fetched.

    Args:
        caching: The cache's location and limit.
        store: The store's address.
        edition: The checksum of the store's manifest.
    """

    def __init__(self, caching: Caching, store: str, edition: str) -> None:
        root = local_folder(caching.address)
        root.mkdir(parents=True, exist_ok=True)
        self._file = root / CACHE_FILE
        self._max_pages = int(min((caching.limit - RESERVED_BYTES) // _PAGE_BYTES, 2**31))
        self._database: sqlite3.Connection | None = None
        self._lock = threading.Lock()
        self._writer = ThreadPoolExecutor(1, thread_name_prefix=THREAD_NAME)
        self._queued_sizes: collections.deque[int] = collections.deque()
        self._is_full = False
        with filelock.FileLock(f"{self._file}.lock"):
            if size_on_disk(root) > max(self._max_pages, 0) * _PAGE_BYTES or not self._open(store, edition):
                self._remove()
                self._open(store, edition)

    def get(self, spans: Sequence[tuple[str, int, int]]) -> list[list[tuple[int, bytes]]]:
        """Returns the cached ranges in each (file, start, length), as (offset from that start, bytes)."""
        found: list[list[tuple[int, bytes]]] = [[] for _ in spans]
        query = "SELECT start, data, checksum FROM ranges WHERE file = ? AND start BETWEEN ? AND ?"
        with self._lock:
            if database := self._connection():
                with self._transaction():
                    for hits, (file, start, length) in zip(found, spans, strict=True):
                        rows = database.execute(query, (file, start, start + length - 1))
                        hits += [(at - start, data) for at, data, check in rows if _is_valid(at, data, check)]
        return found

    def put(self, file: str, ranges: Sequence[tuple[int, memoryview]]) -> None:
        """Writes each (offset, bytes) in the background, if there is room."""
        if self._database and not self._is_full and sum(self._queued_sizes.copy()) < _MAX_QUEUED_BYTES:
            self._queued_sizes.append(sum(len(data) for _, data in ranges))
            with contextlib.suppress(RuntimeError):  # Python is exiting.
                self._writer.submit(self._write, file, ranges)

    def _write(self, file: str, ranges: Sequence[tuple[int, memoryview]]) -> None:
        with self._lock:
            database = self._connection()
            if database and not self._is_full:
                with self._transaction("IMMEDIATE"):
                    # Insert only what fits, because an overflow would roll back the whole transaction.
                    (pages,) = database.execute("PRAGMA page_count").fetchone()
                    room = (self._max_pages - pages - 2) * _PAGE_BYTES
                    totals = itertools.accumulate(len(data) * 1.1 for _, data in ranges)
                    fitting = ranges[: sum(total <= room for total in totals)]
                    rows = ((file, start, checksum(data, seed=start), data) for start, data in fitting)
                    database.executemany("INSERT OR REPLACE INTO ranges VALUES (?, ?, ?, ?)", rows)
                    self._is_full = not fitting
        self._queued_sizes.popleft()

    def _open(self, store: str, edition: str) -> bool:
        """Opens the database, and returns whether it is usable for this edition of the store."""
        if self._max_pages < _MIN_PAGES:
            return False
        with contextlib.suppress(sqlite3.DatabaseError):
            self._database = database = sqlite3.connect(self._file, timeout=30, check_same_thread=False)
            database.executescript(f"{_SETTINGS} PRAGMA max_page_count = {self._max_pages}; {_TABLES}")
            self._inode = _inode_of(self._file)
            with database:
                database.execute("INSERT OR IGNORE INTO stores VALUES (?, ?)", (store, edition))
            editions = database.execute("SELECT edition FROM stores WHERE name = ?", (store,)).fetchall()
            return (edition,) in editions
        self._close()
        return False

    def _connection(self) -> sqlite3.Connection | None:
        """Returns the open database, if any. One that was deleted is closed, to free its disk space."""
        if self._database and self._inode != _inode_of(self._file):
            self._close()
        return self._database

    def _close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    def _remove(self) -> None:
        self._close()
        with contextlib.suppress(OSError):  # Windows cannot delete a file that is open.
            self._file.unlink()

    @contextlib.contextmanager
    def _transaction(self, mode: str = "DEFERRED") -> Iterator[None]:
        """Runs the block in a transaction, and absorbs database errors. The caller must hold the lock."""
        assert self._database
        try:
            with self._database:
                self._database.execute(f"BEGIN {mode}")
                yield
        except sqlite3.OperationalError as error:  # For example, another process held its lock too long.
            self._is_full |= error.sqlite_errorcode == sqlite3.SQLITE_FULL
        except sqlite3.DatabaseError as error:
            _log.warning("The cache %s is damaged (%s). The next run starts a new one.", self._file, error)
            self._remove()


def _inode_of(file: Path) -> int | None:
    with contextlib.suppress(OSError):
        return file.stat().st_ino
    return None


def _is_valid(start: object, data: object, expected: object) -> bool:
    """Returns whether a cached range is intact. A damaged database may return values of any type."""
    return isinstance(start, int) and isinstance(data, bytes) and expected == checksum(data, seed=start)
