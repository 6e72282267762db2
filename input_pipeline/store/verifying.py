"""Verifies the ranges of a local store against their checksums, each the first time that it is read."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from input_pipeline.schema import DataError
from input_pipeline.store.format import CHECKSUM_DTYPE, Layout, Section, checksum

Spans = tuple[np.ndarray, np.ndarray, np.ndarray]  # Each row's file number, start offset and stop offset.


class Checksums:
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


class Verifier:
    """Remembers which rows of one section have been verified. Any thread may use it.

    Two threads may verify the same range at once, which costs only time.
    """

    def __init__(self, checksums: Checksums, section: Section) -> None:
        self._checksums, self._section, self._layout = checksums, section, checksums.layout
        self._rows_left = int(self._layout.first_rows[-1])
        self._is_verified = np.zeros(self._rows_left, bool)  # Its pages take memory only once they are set.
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
