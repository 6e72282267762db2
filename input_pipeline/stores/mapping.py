"""Mapping a column's file so that, where it is not in memory, only the rows that are read leave the disk.

Left alone, the kernel reads up to megabytes around each page that is missing. With that off, it reads
one page at a time and waits for each. So while pages are going missing, a read first asks for all of its
rows at once. While none are, it makes no such calls.
"""

import mmap
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

_CAN_ADVISE = sys.platform != "win32"
_BYTES_PER_REQUEST = 128 << 10  # Linux may cut a longer one short
_FAULTS_WHEN_COLD, _READS_WHILE_COLD = 8, 32

Spans = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class MappedFile:
    """Any thread may use it: a race only costs a hint."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.data = np.frombuffer(self._map, np.uint8)
        if _CAN_ADVISE:
            self._map.madvise(mmap.MADV_RANDOM)
            self._faults, self._cold_reads = _disk_faults(), 1

    def expect(self, ids: np.ndarray, spans: Spans) -> None:
        """Says that these rows are about to be read. `spans` gives where rows start and stop."""
        if not (_CAN_ADVISE and len(ids) and self._is_cold()):
            return
        starts, stops = spans(np.sort(ids).astype(np.int64))
        starts, stops = starts // mmap.PAGESIZE * mmap.PAGESIZE, np.minimum(stops, len(self.data))
        apart = starts[1:] > stops[:-1]
        for start, stop in zip(
            starts[np.r_[True, apart]].tolist(), stops[np.r_[apart, True]].tolist(), strict=True
        ):
            for at in range(max(start, 0), stop, _BYTES_PER_REQUEST):
                self._map.madvise(mmap.MADV_WILLNEED, at, min(stop - at, _BYTES_PER_REQUEST))

    def _is_cold(self) -> bool:
        before, self._faults = self._faults, _disk_faults()
        left = _READS_WHILE_COLD if self._faults - before >= _FAULTS_WHEN_COLD else self._cold_reads
        self._cold_reads = max(left - 1, 0)
        return left > 0


def _disk_faults() -> int:
    """How often this process has waited for a page. Pages that were asked for ahead do not count."""
    import resource  # Windows lacks it

    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt
