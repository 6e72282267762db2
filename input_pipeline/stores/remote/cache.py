"""Keeping fetched ranges on this host's disk, within a limit that all its processes share.

It fills once and evicts nothing. An epoch reads each row once, so no policy saves more than the cache's
size in an epoch. This one saves that much, and then writes no more.
"""

import collections
import contextlib
import itertools
import logging
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import filelock

from input_pipeline.base import buckets
from input_pipeline.base.folders import matching
from input_pipeline.base.prefetch import THREAD_NAME
from input_pipeline.stores.manifest import MANIFEST
from input_pipeline.stores.shards import checksum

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
