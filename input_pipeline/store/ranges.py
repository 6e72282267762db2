"""The ranges of one store's files, from wherever is nearest: memory, this host's disk, or the bucket."""

import collections
import contextlib
import functools
import itertools
import logging
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np

from input_pipeline.io import buckets
from input_pipeline.io.files import matching
from input_pipeline.io.resources import THREAD_NAME, Buffers
from input_pipeline.store.client import MOST_BYTES_PER_REQUEST, Fetcher, Job
from input_pipeline.store.format import CHECK, MANIFEST
from input_pipeline.store.shards import checksum

# Keeping fetched ranges on this host's disk, within a limit that all its processes share.
#
# It fills once and evicts nothing. An epoch reads each row once, so no policy saves more than the cache's
# size in an epoch. This one saves that much, and then writes no more.


FILE = ".ranges.sqlite"

_PAGE_BYTES, _FEWEST_PAGES, _BYTES_FOR_FOLDERS = 16 << 10, 8, 64 << 10
_MOST_BYTES_WAITING = 256 << 20  # a slow disk then misses some ranges, and holds up nothing
# The journal is in memory, so the file is all that is on the disk. What a kill may leave fails a check.
_SETTINGS = f"PRAGMA page_size = {_PAGE_BYTES}; PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF;"
_TABLES = """
CREATE TABLE IF NOT EXISTS stores (name TEXT PRIMARY KEY, edition TEXT);
CREATE TABLE IF NOT EXISTS ranges (file TEXT, start INT, checksum INT, data BLOB, UNIQUE (file, start));
"""

_log = logging.getLogger(__name__)


class Caching(NamedTuple):
    address: str  # the one that was loaded, whose splits share the limit
    limit: float


def size_on_disk(root: Path) -> int:
    return sum(file.stat().st_size for file in matching(root, FILE))


def spare_bytes(root: Path) -> int:
    """What a limit must leave for the folders and their manifests, of which a load brings a second."""
    manifests = [*matching(root, MANIFEST), *matching(root, f"*/{MANIFEST}")]
    return _BYTES_FOR_FOLDERS + 2 * sum(file.stat().st_size for file in manifests)


def _identity_of(file: Path) -> int | None:
    with contextlib.suppress(OSError):
        return file.stat().st_ino
    return None


class RangeCache:
    """It starts afresh if it is too large, or if `store` has changed.

    Any thread may use it. If the disk fails it, the ranges are simply fetched.
    """

    def __init__(self, caching: Caching, store: str, edition: str) -> None:
        root, limit = buckets.local_path(caching.address), caching.limit
        root.mkdir(parents=True, exist_ok=True)
        self._file, self._pages = root / FILE, int(min((limit - spare_bytes(root)) // _PAGE_BYTES, 2**31))
        self._database: sqlite3.Connection | None = None
        self._lock, self._writer = threading.Lock(), ThreadPoolExecutor(1, thread_name_prefix=THREAD_NAME)
        self._waiting, self._is_full = collections.deque[int](), False
        with filelock.FileLock(f"{self._file}.lock"):
            if size_on_disk(root) > max(self._pages, 0) * _PAGE_BYTES or not self._open(store, edition):
                self._remove()
                self._open(store, edition)

    def _open(self, store: str, edition: str) -> bool:
        if self._pages < _FEWEST_PAGES:
            return False
        with contextlib.suppress(sqlite3.DatabaseError):
            self._database = database = sqlite3.connect(self._file, timeout=30, check_same_thread=False)
            database.executescript(f"{_SETTINGS} PRAGMA max_page_count = {self._pages}; {_TABLES}")
            self._identity = _identity_of(self._file)
            with database:
                database.execute("INSERT OR IGNORE INTO stores VALUES (?, ?)", (store, edition))
            return (edition,) in database.execute(
                "SELECT edition FROM stores WHERE name = ?", (store,)
            ).fetchall()
        self._close()
        return False

    def _current(self) -> sqlite3.Connection | None:
        """It lets go of a file that another has removed, which would otherwise keep its room."""
        if self._database and self._identity != _identity_of(self._file):
            self._close()
        return self._database

    def _close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    def _remove(self) -> None:
        self._close()
        with contextlib.suppress(OSError):  # Windows keeps a file that is open
            self._file.unlink()

    @contextlib.contextmanager
    def _transaction(self, kind: str = "DEFERRED") -> Iterator[None]:
        """Call it under the lock."""
        assert self._database
        try:
            with self._database:
                self._database.execute(f"BEGIN {kind}")
                yield
        except sqlite3.OperationalError as error:  # such as a lock that stayed held
            self._is_full |= error.sqlite_errorcode == sqlite3.SQLITE_FULL
        except sqlite3.DatabaseError as error:
            _log.warning("The cache %s is damaged (%s). The next run starts a new one.", self._file, error)
            self._remove()

    def within(self, spans: Sequence[tuple[str, int, int]]) -> list[list[tuple[int, bytes]]]:
        """For each (file, start, length), the ranges that are kept of it, with how far into it they start."""
        found: list[list[tuple[int, bytes]]] = [[] for _ in spans]
        query = "SELECT start, data, checksum FROM ranges WHERE file = ? AND start BETWEEN ? AND ?"
        with self._lock:
            if database := self._current():
                with self._transaction():
                    for own, (file, start, length) in zip(found, spans, strict=True):
                        rows = database.execute(query, (file, start, start + length - 1))
                        own += [(at - start, data) for at, data, check in rows if _is_sound(at, data, check)]
        return found

    def offer(self, file: str, ranges: Sequence[tuple[int, memoryview]]) -> None:
        """They are written in the background, if there is room."""
        if self._database and not self._is_full and sum(self._waiting.copy()) < _MOST_BYTES_WAITING:
            self._waiting.append(sum(len(data) for _, data in ranges))
            with contextlib.suppress(RuntimeError):  # Python is exiting
                self._writer.submit(self._write, file, ranges)

    def _write(self, file: str, ranges: Sequence[tuple[int, memoryview]]) -> None:
        with self._lock:
            if (database := self._current()) and not self._is_full:
                with self._transaction("IMMEDIATE"):
                    (pages,) = database.execute("PRAGMA page_count").fetchone()
                    room = (self._pages - pages - 2) * _PAGE_BYTES  # or all would be rolled back
                    sizes = itertools.accumulate(len(data) * 1.1 for _, data in ranges)
                    fitting = ranges[: sum(size <= room for size in sizes)]
                    rows = ((file, start, checksum(data, seed=start), data) for start, data in fitting)
                    database.executemany("INSERT OR REPLACE INTO ranges VALUES (?, ?, ?, ?)", rows)
                    self._is_full = not fitting
        self._waiting.popleft()


def _is_sound(start: object, data: object, check: object) -> bool:
    """A damaged file may give anything."""
    return isinstance(start, int) and isinstance(data, bytes) and check == checksum(data, seed=start)


# Runs: stretches of a store's files that are in memory, or on their way.


class Run:
    """Neighbouring ranges that come as one. It is kept, or fetched, for as long as it is referred to.

    A place is a file's number and an offset in it, as one integer.
    """

    __slots__ = ("__weakref__", "_data", "_done", "size", "start")

    def __init__(self, start: int, data: memoryview, done: Future[None] | None = None) -> None:
        self.start, self.size, self._data, self._done = start, len(data), data, done

    def data(self) -> memoryview:
        if done := self._done:
            if error := done.exception():
                raise type(error)(*error.args)
            self._done = None
        return self._data

    @property
    def has_failed(self) -> bool:
        return bool((done := self._done) and done.done() and done.exception())

    def __del__(self) -> None:
        if self._done:
            self._done.cancel()


class Runs:
    """Finds the runs that are still referred to. Python's work is for each run, and not for each row.

    Any thread may look. One at a time may add.
    """

    def __init__(self) -> None:
        self._table: tuple[Any, Any, Any] = np.array([-1]), np.array([-1]), np.array([lambda: None])

    def holding(self, places: np.ndarray) -> tuple[list[Any], np.ndarray]:
        """Some runs, and which of them holds each place. That is None where none does, or where it failed."""
        starts, stops, references = self._table
        numbers = starts.searchsorted(places, side="right") - 1
        numbers, which = np.unique(numbers * (places < stops[numbers]), return_inverse=True)
        runs = (reference() for reference in references[numbers].tolist())
        return [None if run and run.has_failed else run for run in runs], which

    def add(self, runs: Sequence[Run]) -> None:
        """They are sorted, and take the place of any that they overlap."""
        if not runs:
            return
        starts, sizes = np.array([(run.start, run.size) for run in runs]).T
        new, old = (starts, starts + sizes, np.fromiter(map(weakref.ref, runs), object)), self._table
        is_apart = new[1].searchsorted(old[0], side="right") == new[0].searchsorted(old[1])
        kept = is_apart & np.array([reference() is not None for reference in old[2].tolist()])
        kept[0] = True  # it stands for none
        joined = [np.concatenate([before[kept], added]) for before, added in zip(old, new, strict=True)]
        order = joined[0].argsort(kind="stable")
        self._table = joined[0][order], joined[1][order], joined[2][order]


# The ranges of one store's files, from wherever is nearest: memory, this host's disk, or the bucket.


MOST_BYTES_SHARED = 256 << 20

_FILE_SPAN = 1 << 42
_SLAB_BYTES, _SLABS_KEPT = 16 << 20, 32


def places_of(files: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return files * _FILE_SPAN + offsets


class Ranges(NamedTuple):
    """Each member has an entry for each range."""

    starts: np.ndarray  # places
    stops: np.ndarray
    checks: np.ndarray  # where its checksum is, in its file's table

    def only(self, chosen: np.ndarray) -> "Ranges":
        return Ranges(*(member[chosen] for member in self))

    def neighbours(self) -> list[slice]:
        """The groups of sorted ranges that lie end to end, cut to about a request's size."""
        is_first = np.r_[True, self.starts[1:] != self.stops[:-1]][: len(self.starts)]
        parts = (self.starts - np.maximum.accumulate(self.starts * is_first)) // MOST_BYTES_PER_REQUEST
        firsts = np.flatnonzero(is_first | (np.diff(parts, prepend=0) > 0)).tolist()
        return list(itertools.starmap(slice, itertools.pairwise([*firsts, len(self.starts)])))


class RangeReader:
    """For one process, and any thread. `files` are the manifest's entries."""

    def __init__(self, folder: Path, files: Sequence[dict[str, Any]], cache: RangeCache | None) -> None:
        self._files, self._cache, self._fetcher = files, cache, Fetcher(folder)
        self._runs, self._lock = Runs(), threading.Lock()
        self._shared, self._shared_bytes = collections.deque[Run](), 0
        self._slabs, self._slab = Buffers(_SLABS_KEPT), memoryview(b"")

    def ask(self, ranges: Ranges, *, shared: bool) -> tuple[list[Run], np.ndarray]:
        """Some runs, and which holds each range, none of which is empty. The missing are fetched, in turn.

        Ranges that many rows have `shared` stay in memory for a while, even once they are dropped.
        """
        return self._ask(ranges, shared, self._checks_of)

    def _ask(
        self, ranges: Ranges, shared: bool, checks_of: Callable[[Ranges], np.ndarray]
    ) -> tuple[list[Run], np.ndarray]:
        runs, which = self._runs.holding(ranges.starts)
        if None not in runs:
            return runs, which
        absent = np.flatnonzero(_are_absent(runs, which))
        turns = absent[np.unique(ranges.starts[absent], return_index=True)[1]]
        checks = checks_of(wanted := ranges.only(turns))  # it may wait, so not under the lock
        with self._lock:
            others, theirs = self._runs.holding(wanted.starts)  # another thread may have asked since
            left = _are_absent(others, theirs)
            new = self._brought(wanted._replace(checks=checks).only(left), turns[left], shared)
            self._runs.add(sorted(new, key=lambda run: run.start))
        runs = sorted({run for run in (*runs, *others, *new) if run}, key=lambda run: run.start)
        return runs, np.searchsorted([run.start for run in runs], ranges.starts, side="right") - 1

    def _checks_of(self, ranges: Ranges) -> np.ndarray:
        if "checks" not in self._files[0]:  # version 1
            return np.full(len(ranges.starts), -1)
        files, firsts = np.unique(ranges.starts // _FILE_SPAN, return_index=True)
        offsets, lengths, own = np.array([self._files[file]["checks"] for file in files.tolist()]).T
        starts = places_of(files, offsets)
        runs, which = self._ask(Ranges(starts, starts + lengths, own), True, lambda tables: tables.checks)
        tables = (np.frombuffer(runs[number].data(), CHECK) for number in which.tolist())
        return np.concatenate(list(map(np.take, tables, np.split(ranges.checks, firsts[1:]))))

    def _brought(self, ranges: Ranges, turns: np.ndarray, shared: bool) -> list[Run]:
        """They are sorted, and have their checksums."""
        runs = self._from_disk(ranges)
        left = ~np.isin(ranges.starts, [run.start for run in runs])
        groups, turn_of = ranges.only(left).neighbours(), turns[left].tolist()
        (starts, stops, checks), jobs = (member.tolist() for member in ranges.only(left)), []
        for own in sorted(groups, key=lambda own: min(turn_of[own])):
            start, size = starts[own.start], stops[own.stop - 1] - starts[own.start]
            (name, offset), out = (
                self._at(start),
                memoryview(bytearray(size)) if shared else self._buffer(size),
            )
            cuts = [0, *(stop - start for stop in stops[own])]
            accept = functools.partial(_accept, self._cache, name, offset, out, cuts, checks[own])
            jobs.append(Job(name, offset, out, Future(), accept))
            runs.append(Run(start, out, jobs[-1].done))
        self._fetcher.start(jobs)
        self._keep(runs if shared else ())
        return runs

    def _at(self, place: int) -> tuple[str, int]:
        return self._files[place // _FILE_SPAN]["file"], place % _FILE_SPAN

    def _from_disk(self, ranges: Ranges) -> list[Run]:
        if not self._cache:
            return []
        starts, stops = ranges.starts.tolist(), ranges.stops.tolist()
        spans = [(starts[own.start], stops[own.stop - 1]) for own in ranges.neighbours()]
        found = self._cache.within([(*self._at(start), stop - start) for start, stop in spans])
        runs = (
            Run(start + at, memoryview(data))
            for (start, _), own in zip(spans, found, strict=True)
            for at, data in own
        )
        stop_of = dict(zip(starts, stops, strict=True))
        return [run for run in runs if stop_of.get(run.start) == run.start + run.size]

    def _keep(self, runs: Sequence[Run]) -> None:
        self._shared.extend(runs)
        self._shared_bytes += sum(run.size for run in runs)
        while self._shared_bytes > MOST_BYTES_SHARED:
            self._shared_bytes -= self._shared.popleft().size

    def _buffer(self, size: int) -> memoryview:
        """From memory that is reused, as fresh pages cost more than receiving into them does."""
        if size > len(self._slab):
            self._slab = memoryview(self._slabs.take((max(size, _SLAB_BYTES),), np.uint8).data)
        out, self._slab = self._slab[:size], self._slab[size:]
        return out


def _are_absent(runs: Sequence[Run | None], which: np.ndarray) -> np.ndarray:
    return np.array([run is None for run in runs])[which]


def _accept(
    cache: RangeCache | None, file: str, offset: int, data: memoryview, cuts: list[int], checks: list[int]
) -> bool:
    parts = [data[start:stop] for start, stop in itertools.pairwise(cuts)]
    if checks[0] >= 0 and list(map(checksum, parts)) != checks:
        return False
    if cache:
        cache.offer(file, [(offset + cut, part) for cut, part in zip(cuts, parts, strict=False)])
    return True
