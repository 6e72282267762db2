"""The ranges of one store's files, from wherever is nearest: memory, this host's disk, or the bucket."""

import collections
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.base.buffers import Buffers
from input_pipeline.stores.manifest import CHECK
from input_pipeline.stores.remote.cache import RangeCache
from input_pipeline.stores.remote.fetching import MOST_BYTES_PER_REQUEST, Fetcher, Job
from input_pipeline.stores.remote.runs import Run, Runs
from input_pipeline.stores.shards import checksum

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
