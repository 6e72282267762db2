"""The ranges of one store's files, from wherever is nearest: memory, this host's disk, or the bucket."""

import collections
import functools
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.base.buffers import Buffers
from input_pipeline.stores.manifest import CHECK
from input_pipeline.stores.remote.cache import RangeCache
from input_pipeline.stores.remote.fetching import MOST_BYTES_PER_REQUEST, Fetcher, Job
from input_pipeline.stores.shards import checksum

_OFFSET_BITS = 42
_SLAB_BYTES, _SLABS_KEPT = 16 << 20, 32
MOST_BYTES_SHARED = 256 << 20


class Ranges(NamedTuple):
    """Each member has an entry for each range."""

    files: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    checks: np.ndarray  # the place of its checksum in its file's table


class Run:
    """Neighbouring ranges that come as one. They stay in memory, or on their way, while it is referred to."""

    __slots__ = ("__weakref__", "_data", "_done", "start")

    def __init__(self, start: int, data: memoryview, done: Future[None] | None = None) -> None:
        self.start, self._data, self._done = start, data, done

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


class RangeReader:
    """For one process, and any thread. `files` are the manifest's entries."""

    def __init__(self, folder: Path, files: Sequence[dict[str, Any]], cache: RangeCache | None) -> None:
        self._files, self._cache, self._fetcher = files, cache, Fetcher(folder)
        self._runs, self._lock = weakref.WeakValueDictionary[int, Run](), threading.Lock()
        self._shared, self._shared_bytes = collections.deque[tuple[Run, int]](), 0
        self._slabs, self._slab = Buffers(_SLABS_KEPT), memoryview(b"")

    def ask(self, ranges: Ranges, *, shared: bool, checks_of: Any = None) -> list[Run]:
        """The run that holds each range. Those that are missing are fetched, the first first.

        Ranges that many rows have `shared` stay in memory for a while, even once they are dropped.
        """
        keys = ranges.files << _OFFSET_BITS | ranges.starts
        keys[ranges.starts == ranges.stops] = -1  # an empty range may start where the next does
        keys, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
        runs = self._present(keys.tolist())
        if absent := [number for number, run in enumerate(runs) if run is None]:
            wanted = Ranges(*(member[firsts[absent]] for member in ranges))
            checks = (checks_of or self._checks_of)(wanted)  # it may wait, so not under the lock
            with self._lock:
                found = self._brought(keys[absent], wanted, checks, firsts[absent], shared)
            for number, run in zip(absent, found, strict=True):
                runs[number] = run
        return list(map(runs.__getitem__, places.tolist()))

    def _present(self, keys: Sequence[int]) -> list[Any]:
        """One that has failed is asked for again, as that may have been long ago."""
        runs = [None if run and run.has_failed else run for run in map(self._runs.get, keys)]
        return [_NOTHING, *runs[1:]] if keys and keys[0] < 0 else runs

    def _checks_of(self, ranges: Ranges) -> list[int | None]:
        if "checks" not in self._files[0]:  # version 1
            return [None] * len(ranges.files)
        files, places = np.unique(ranges.files, return_inverse=True)
        starts, lengths, own = np.array([self._files[file]["checks"] for file in files.tolist()]).T
        tables = Ranges(files, starts, starts + lengths, own)
        runs = self.ask(tables, shared=True, checks_of=lambda tables: tables.checks.tolist())
        views = [np.frombuffer(run.data(), CHECK) for run in runs]
        return [views[n].item(at) for n, at in zip(places.tolist(), ranges.checks.tolist(), strict=True)]

    def _brought(
        self, keys: np.ndarray, ranges: Ranges, checks: Sequence[int | None], turns: np.ndarray, shared: bool
    ) -> list[Run]:
        """They are sorted. Another thread may have asked for some since."""
        files, starts, stops, _ = (member.tolist() for member in ranges)
        runs, names = self._present(keys.tolist()), [self._files[file]["file"] for file in files]
        kept = self._cache.get(list(zip(names, starts, strict=True))) if self._cache else [None] * len(files)
        groups: list[list[int]] = []
        for n in (n for n, run in enumerate(runs) if run is None):
            if (data := kept[n]) and len(data) == stops[n] - starts[n]:
                runs[n] = self._held(Run(starts[n], memoryview(data)), len(data) * shared)
                continue
            is_next = (
                groups and groups[-1][-1] == n - 1 and (files[n], starts[n]) == (files[n - 1], stops[n - 1])
            )
            if is_next and stops[n] - starts[groups[-1][0]] <= MOST_BYTES_PER_REQUEST:
                groups[-1].append(n)
            else:
                groups.append([n])
        jobs, turn_of = [], turns.tolist().__getitem__
        for group in sorted(groups, key=lambda group: min(map(turn_of, group))):
            own = slice(group[0], group[-1] + 1)
            name, start, size = names[own.start], starts[own.start], stops[group[-1]] - starts[own.start]
            out = memoryview(bytearray(size)) if shared else self._buffer(size)
            accept = functools.partial(_accept, self._cache, name, out, starts[own], stops[own], checks[own])
            jobs.append(Job(name, start, out, Future(), accept))
            runs[own] = [self._held(Run(start, out, jobs[-1].done), size * shared)] * len(group)
        self._runs.update(zip(keys.tolist(), runs, strict=True))
        self._fetcher.start(jobs)
        return runs

    def _held(self, run: Run, size: int) -> Run:
        if size:
            self._shared.append((run, size))
            self._shared_bytes += size
        while self._shared_bytes > MOST_BYTES_SHARED:
            self._shared_bytes -= self._shared.popleft()[1]
        return run

    def _buffer(self, size: int) -> memoryview:
        """From memory that is reused, as fresh pages cost more than receiving into them does."""
        if size > len(self._slab):
            self._slab = memoryview(self._slabs.take((max(size, _SLAB_BYTES),), np.uint8).data)
        out, self._slab = self._slab[:size], self._slab[size:]
        return out


_NOTHING = Run(0, memoryview(b""))


def _accept(
    cache: RangeCache | None,
    file: str,
    data: memoryview,
    starts: Sequence[int],
    stops: Sequence[int],
    checks: Sequence[int | None],
) -> bool:
    parts = [data[start - starts[0] : stop - starts[0]] for start, stop in zip(starts, stops, strict=True)]
    if checks[0] is not None and list(map(checksum, parts)) != checks:
        return False
    if cache:
        cache.offer(file, list(zip(starts, parts, strict=True)))
    return True
