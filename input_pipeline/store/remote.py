"""A store that is read in place from its bucket, and its columns."""

import abc
import collections
import contextlib
import functools
import logging
import operator
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Any

import numpy as np

from input_pipeline.io import buckets
from input_pipeline.io import resources as forking
from input_pipeline.io.files import put_in_place, unfinished_name
from input_pipeline.io.resources import THREAD_NAME, in_threads, ranges
from input_pipeline.schema import DataError, Field
from input_pipeline.store.client import (
    MOST_BYTES_PER_REQUEST,
    Fetcher,
    Job,
    MissingObjectError,
    WrongBytesError,
    missing,
)
from input_pipeline.store.columns import BLOB, Column
from input_pipeline.store.format import MANIFEST, SIGNS_OF_DAMAGE, Layout, Manifest, Section, parsed
from input_pipeline.store.ranges import Caching, RangeCache, RangeReader, Ranges, Run, places_of
from input_pipeline.store.shards import is_intact

# Copying a store's files from its bucket to this machine.


_TRIES, _REQUESTS_PER_FILE = 4, 8


def manifest_text(folder: Path) -> bytes | None:
    """The bucket's. One that looks damaged is asked for again, as that may have happened on its way."""
    for _ in range(_TRIES):
        text = buckets.read_file(folder / MANIFEST)
        with contextlib.suppress(*SIGNS_OF_DAMAGE):
            if text is None or parsed(text, buckets.shown(folder)):
                break
    return text


def sizes_of(folder: Path, names: Sequence[str]) -> list[int]:
    sizes = list(in_threads(functools.partial(buckets.size_of, folder / name) for name in names))
    for name in (name for name, size in zip(names, sizes, strict=True) if not size):
        raise missing(folder / name)
    return sizes


def copy_files(folder: Path, entries: Sequence[Mapping[str, Any]], target: Path) -> None:
    """Each is checked before it gets its name in `target`."""
    fetcher = Fetcher(folder)

    def copy(entry: Mapping[str, Any]) -> None:
        with unfinished_name(target) as partial:
            for _ in range(_TRIES):
                with partial.open("wb") as file:
                    _receive(fetcher, entry["file"], entry["bytes"], file)
                if is_intact(partial, entry):
                    return put_in_place(partial, target / entry["file"])
        fault = f"{buckets.shown(folder / entry['file'])} is damaged: it does not match its checksum."
        raise WrongBytesError(f"{fault} Save or copy the store again.")

    list(in_threads(functools.partial(copy, entry) for entry in entries))


def _receive(fetcher: Fetcher, name: str, size: int, file: IO[bytes]) -> None:
    started = collections.deque[Job]()

    def write_first() -> memoryview:
        (job := started.popleft()).done.result()
        file.write(job.out)
        return job.out

    for span in ranges(size, MOST_BYTES_PER_REQUEST):
        buffer = write_first() if len(started) == _REQUESTS_PER_FILE else memoryview(bytearray(len(span)))
        started.append(Job(name, span.start, buffer[: len(span)], Future()))
        fetcher.start([started[-1]])
    while started:
        write_first()


# A store that is read in place from its bucket, and its columns.


_SECONDS_BETWEEN_LOOKS, _FILES_PER_SECOND = 10, 50  # a long manifest is read less often
SMALL_SECTION_BYTES = 32 << 20

_log = logging.getLogger(__name__)


class Remote:
    """A store's `Files`, in a bucket.

    Attributes:
        row_bytes: About how much memory fetching one row takes, in the worst order.
    """

    def __init__(self, folder: Path, manifest: Manifest, layout: Layout, caching: Caching | None) -> None:
        self.layout, self._folder, self._edition = layout, folder, manifest["checksum"]
        self._caching, self._readers = caching, dict[int, RangeReader]()
        self._wait_to_look()
        sections = [section for own in layout.sections.values() for section in own]
        self.row_bytes = sum(_bytes_fetched(section) for section in sections) / manifest["size"]
        self._reader()  # now, so that the cache is within its limit at once

    def array(self, section: Section, field: Field) -> Column:
        is_small = section.rows_per_range[0] > 1 and section.lengths.sum() < SMALL_SECTION_BYTES
        return (_SmallArray if is_small else _Array)(self, section, field)

    def blobs(self, section: Section, ends: Column) -> Column:
        return _Blobs(self, section, ends)

    def _reader(self) -> RangeReader:
        """A fork starts its own."""
        if forking.process_id not in self._readers:
            cache = self._caching and RangeCache(self._caching, buckets.shown(self._folder), self._edition)
            self._readers[forking.process_id] = RangeReader(self._folder, self.layout.files, cache)
        return self._readers[forking.process_id]

    def ask(self, section: Section, ranges: Ranges) -> tuple[list[Run], np.ndarray]:
        """As `RangeReader.ask`, for the ranges that are not empty."""
        if time.monotonic() > self._next_look:
            self._wait_to_look()
            threading.Thread(target=self._look, name=THREAD_NAME, daemon=True).start()
        with self._blaming_a_replacement():
            is_shared = bool(section.rows_per_range[0] > 1)
            return self._reader().ask(ranges.only(ranges.starts < ranges.stops), shared=is_shared)

    def read(
        self, section: Section, ranges: Ranges, starts: np.ndarray, stops: np.ndarray
    ) -> list[memoryview]:
        """The bytes from each start to its stop, which lie within its range."""
        runs, found = self.ask(section, ranges)
        with self._blaming_a_replacement():
            views: list[Any] = [*(run.data() for run in runs), memoryview(b"")]
        (which := np.full(len(starts), len(runs)))[ranges.starts < ranges.stops] = found
        firsts = np.array([*(run.start for run in runs), 0])[which]
        cuts = map(slice, (starts - firsts).tolist(), (stops - firsts).tolist())
        return list(map(operator.getitem, map(views.__getitem__, which.tolist()), cuts))

    @contextlib.contextmanager
    def _blaming_a_replacement(self) -> Iterator[None]:
        try:
            yield
        except (MissingObjectError, WrongBytesError) as error:
            if not self._is_replaced():
                raise
            raise DataError(
                f"The store {buckets.shown(self._folder)} was replaced or removed while it was being read, "
                f"and the old one is no longer whole: {str(error).partition('. Save')[0]}. Load it again."
            ) from None

    def _is_replaced(self) -> bool:
        """False where that cannot be told."""
        try:
            text = manifest_text(self._folder)
            return text is None or parsed(text, self._folder)["checksum"] != self._edition
        except (*SIGNS_OF_DAMAGE, DataError):
            return False

    def _wait_to_look(self) -> None:
        seconds = max(_SECONDS_BETWEEN_LOOKS, len(self.layout.files) / _FILES_PER_SECOND)
        self._next_look = time.monotonic() + seconds

    def _look(self) -> None:
        if self._is_replaced():
            self._next_look = np.inf
            _log.warning(
                "The store %s has been replaced or removed. This process goes on with the one that it "
                "opened, for as long as those files stay. A restart will find the change.",
                buckets.shown(self._folder),
            )


def _bytes_fetched(section: Section) -> int:
    """If each row came with all of its range. A small section is all in memory."""
    is_small = section.lengths.sum() < SMALL_SECTION_BYTES
    return int((section.lengths * (1 if is_small else section.rows_per_range)).sum())


class _Streamed(Column):
    def __init__(self, remote: Remote, section: Section) -> None:
        self._remote, self._section, self._layout = remote, section, remote.layout

    def __len__(self) -> int:
        return int(self._layout.first_rows[-1])

    @abc.abstractmethod
    def _offsets(self, shards: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """How many bytes come before each row in its shard's section. A row may be one past the last."""

    def _placed(self, ids: np.ndarray) -> tuple[Ranges, np.ndarray, np.ndarray]:
        """Each row's range, and its own start and stop."""
        shards, rows = self._layout.locate(ids)
        files, offsets, _, step, first_checks = (member[shards] for member in self._section)
        sizes = self._layout.first_rows[shards + 1] - self._layout.first_rows[shards]
        first = rows - rows % step
        edges = [rows, rows + 1] + ([first, np.minimum(first + step, sizes)] if (step > 1).any() else [])
        places = places_of(files, offsets) + self._offsets(shards, np.array(edges))
        return Ranges(places[-2], places[-1], first_checks + rows // step), places[0], places[1]

    def _views(self, ids: np.ndarray) -> Sequence[memoryview]:
        return self._remote.read(self._section, *self._placed(ids))

    def fetch_ahead(self, ids: np.ndarray) -> object:
        return self._remote.ask(self._section, self._placed(ids)[0])


class _Array(_Streamed):
    def __init__(self, remote: Remote, section: Section, field: Field) -> None:
        super().__init__(remote, section)
        self.field = field

    def _offsets(self, shards: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return rows * self.field.nbytes

    def read(self, ids: np.ndarray) -> np.ndarray:
        rows = np.frombuffer(bytearray().join(self._views(ids)), self.field.dtype)
        return rows.reshape(len(ids), *self.field.shape)


class _SmallArray(_Array):
    """It is fetched whole when it is first wanted, and then costs no Python for each row."""

    _whole: np.ndarray | None = None

    def _everything(self) -> Ranges:
        firsts = self._layout.first_rows.tolist()
        steps = self._section.rows_per_range.tolist()
        return self._placed(np.concatenate(list(map(np.arange, firsts, firsts[1:], steps))))[0]

    def fetch_ahead(self, ids: np.ndarray) -> object:
        return self._remote.ask(self._section, self._everything()) if self._whole is None else None

    def read(self, ids: np.ndarray) -> np.ndarray:
        if self._whole is None:
            ranges = self._everything()
            data = b"".join(self._remote.read(self._section, ranges, ranges.starts, ranges.stops))
            self._whole = np.frombuffer(data, self.field.dtype).reshape(len(self), *self.field.shape)
        return self._whole[ids]


class _Blobs(_Streamed):
    field = BLOB

    def __init__(self, remote: Remote, section: Section, ends: Column) -> None:
        super().__init__(remote, section)
        self._ends = ends

    def _offsets(self, shards: np.ndarray, rows: np.ndarray) -> np.ndarray:
        before = self._layout.first_rows[shards] + np.maximum(rows - 1, 0)
        return self._ends.read(before.ravel()).reshape(rows.shape) * (rows > 0)

    def read(self, ids: np.ndarray) -> np.ndarray:
        return np.fromiter(self._views(ids), object, len(ids))
