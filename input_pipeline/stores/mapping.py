"""Mapping a store's files so that, where it is not in memory, only the rows that are read leave the disk.

Left alone, the kernel reads up to megabytes around each page that is missing. With that off, it reads
one page at a time and waits for each. So while pages are going missing, a read first asks for all of its
rows at once. While none are, it makes no such calls.
"""

import contextlib
import functools
import mmap
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from input_pipeline.loops.calling import Loop

_CAN_ADVISE = sys.platform != "win32"
_FAULTS_WHEN_COLD, _READS_WHILE_COLD, _ROWS_TRIED = 8, 32, 16
_FEW_FILES = 8
_SECONDS_BETWEEN_LOOKS = 0.2  # a look holds Python's lock, and may cost the thread its core meanwhile

Spans = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]  # rows' files, starts and stops

ask_for = Loop("pages.ask_for")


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

    def expect(self, ids: np.ndarray, spans: Spans) -> None:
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

    def _is_cold(self, ids: np.ndarray, spans: Spans) -> bool:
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
