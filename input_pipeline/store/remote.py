"""`load` either copies a store from its bucket to the cache, or streams it. The batches are the same.

```python
source = ip.load("gs://my-bucket/imagenet", "train", cache_limit=20 * 2**30)
loader = ip.Loader(source, 256, order=ip.orders.blocks())
```

For a recipe, pass it `ip.recipes.split_sources(address, cache_limit=...)`.

| Situation | `cache_limit` | Order |
|---|---|---|
| The store fits each host's disk, and the run is long | None, which copies it | The default |
| The store does not fit, or hosts come and go | What the disk can spare | `blocks` |
| The same, but you need another order | What the disk can spare | Any. Each row is then one request |
| The store is on a network disk or a spinning disk | It has no effect | `blocks` |

You need another order if the run must match one that used the default order on a local copy, or if it uses
`weighted`, `balanced` or `mixture`.

**Copying.** Without `cache_limit`, each split is copied to the cache once, and its checksums are verified. A
store that does not fit the disk is streamed instead, with a warning, and with half of the free space as its
limit. If the disk fills up during a copy, a `DataError` names the cache.

Every `load` asks the bucket which splits it has. If the bucket cannot be reached after the retries, `load`
logs a warning and uses the local copy. It raises `DataError` if there is no copy. A recipe also raises it if
the copy lacks a held-out split that the bucket might have.

**Streaming.** An iterator knows which rows it will need, so it fetches the next window of steps while the
current one is in use. The windows stay in memory, within `INPUT_PIPELINE_PREFETCH_BYTES`. Neighbouring rows
are joined into requests of up to about 4 MiB, and a process has at most 256 requests open.

Columns with small rows, such as labels, stay in memory too. Such a column is kept whole if it is under
32 MiB. Of larger ones, the most recently fetched 256 MiB are kept.

When a loader is made for a streamed store, it checks the sizes of only 256 images. If a later image is too
small for a crop, the error is raised when that image is read.

**The cache file.** Streamed bytes are kept in one file in `INPUT_PIPELINE_CACHE`, which must be on a local
disk. `cache_limit` covers all the splits of an address, and all the processes that share the cache.

- The file fills once and evicts nothing. An epoch reads each row once, so no eviction policy would save more.
  A cache that holds a tenth of the store saves a tenth of each later epoch's downloads.
- It is emptied if the store is replaced, or if the limit is lowered below its size.
- If it is damaged or its disk is full, the bytes are fetched from the bucket instead.
- `cache_limit=0` keeps nothing, which suits a disk that is slower than the network.

**If the store is replaced** while it is being streamed, rows from the two stores are never mixed.
`Source.save` and `prepare` leave the old shards in the bucket, so the process continues with the old store
and logs a warning. It checks for a replacement every 10 seconds, or less often if the store has more than 500
shards. After a restart, the saved position is rejected because the data has changed. If the old shards have
been deleted, reading raises `DataError`.
"""

import abc
import contextlib
import functools
import logging
import operator
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from input_pipeline.io import paths, resources
from input_pipeline.io.fetching import BadObjectError, Fetcher, NoRangesError
from input_pipeline.io.files import put_in_place, temporary_path
from input_pipeline.io.resources import THREAD_NAME, in_threads
from input_pipeline.io.retry import WrongBytesError, with_retries
from input_pipeline.schema import DataError, Field
from input_pipeline.store.columns import BLOB, Column, Layout, Section
from input_pipeline.store.format import DAMAGE_ERRORS, MANIFEST, Manifest, damaged, is_ours, parsed
from input_pipeline.store.ranges import Caching, RangeCache, RangeReader, Ranges, Segment, positions_of
from input_pipeline.store.reading import is_intact, read_layout

if TYPE_CHECKING:
    from upath import UPath

SMALL_SECTION_BYTES = 32 << 20  # A smaller section of small rows is fetched whole, and kept in memory.

_SECONDS_BETWEEN_POLLS, _FILES_PER_SECOND = 10, 50  # A manifest of many files is polled less often.

_log = logging.getLogger(__name__)


class Remote:
    """Makes columns that stream from a store's files in a bucket, and notices if that store is replaced.

    Attributes:
        layout: Where each column's bytes lie.
        row_bytes: About how much memory it takes to fetch one row, in the worst order.
    """

    def __init__(self, folder: "UPath", manifest: Manifest, layout: Layout, caching: Caching | None) -> None:
        self._folder, self.layout, self._caching = folder, layout, caching
        self._checksum = manifest["checksum"]
        self._readers: dict[int, RangeReader] = {}
        self._schedule_poll()
        sections = [section for of_column in layout.sections.values() for section in of_column]
        self.row_bytes = sum(map(_worst_case_bytes, sections)) / manifest["size"]
        self._reader()  # This opens the disk cache, which brings it within its limit at once.

    def array(self, section: Section, field: Field) -> Column:
        is_small = section.rows_per_range[0] > 1 and section.lengths.sum() < SMALL_SECTION_BYTES
        return (_SmallRemoteArray if is_small else _RemoteArray)(self, section, field)

    def blobs(self, section: Section, ends: Column) -> Column:
        return _RemoteBlobs(self, section, ends)

    def request(self, section: Section, ranges: Ranges) -> tuple[list[Segment], np.ndarray]:
        """Starts to fetch the ranges that are not empty, and returns what `RangeReader.request` does."""
        if time.monotonic() > self._next_poll:
            self._schedule_poll()
            threading.Thread(target=self._warn_if_replaced, name=THREAD_NAME, daemon=True).start()
        with self._explain_replacement():
            is_shared = bool(section.rows_per_range[0] > 1)
            return self._reader().request(ranges.select(ranges.starts < ranges.stops), shared=is_shared)

    def read(
        self, section: Section, ranges: Ranges, starts: np.ndarray, stops: np.ndarray
    ) -> list[memoryview]:
        """Waits for the ranges, and returns the bytes from the start to the stop that lie within each."""
        segments, found = self.request(section, ranges)
        with self._explain_replacement():
            views: list[Any] = [*(segment.data() for segment in segments), memoryview(b"")]
        which = np.full(len(starts), len(segments))  # An empty range gets the last, empty view.
        which[ranges.starts < ranges.stops] = found
        origins = np.array([*(segment.start for segment in segments), 0])[which]
        slices = map(slice, (starts - origins).tolist(), (stops - origins).tolist())
        return list(map(operator.getitem, map(views.__getitem__, which.tolist()), slices))

    def _reader(self) -> RangeReader:
        """Returns this process's reader. A forked child makes its own."""
        if resources.process_id not in self._readers:
            cache = self._caching and RangeCache(self._caching, str(self._folder), self._checksum)
            self._readers[resources.process_id] = RangeReader(self._folder, self.layout, cache)
        return self._readers[resources.process_id]

    @contextlib.contextmanager
    def _explain_replacement(self) -> Iterator[None]:
        """Gives the true cause for a missing or damaged file, if the store has been replaced."""
        try:
            yield
        except BadObjectError as error:
            if not self._is_replaced():
                raise
            raise DataError(
                f"The store {self._folder} was replaced or removed while it was being read, "
                f"and the old one is incomplete: {error.problem}. Load it again."
            ) from None

    def _is_replaced(self) -> bool:
        """Returns whether the manifest has changed or gone, or False if that cannot be determined."""
        try:
            text = manifest_text(self._folder)
            return text is None or parsed(text, self._folder)["checksum"] != self._checksum
        except (*DAMAGE_ERRORS, DataError):
            return False

    def _schedule_poll(self) -> None:
        seconds = max(_SECONDS_BETWEEN_POLLS, len(self.layout.files) / _FILES_PER_SECOND)
        self._next_poll = time.monotonic() + seconds

    def _warn_if_replaced(self) -> None:
        if self._is_replaced():
            self._next_poll = np.inf
            _log.warning(
                "The store %s has been replaced or removed. This process keeps reading the one that it "
                "opened, for as long as those files exist. A restart will see the change.",
                self._folder,
            )


def _worst_case_bytes(section: Section) -> int:
    """Returns the bytes fetched if each row brought its whole range. A small section is fetched once."""
    is_small = section.lengths.sum() < SMALL_SECTION_BYTES
    return int((section.lengths * (1 if is_small else section.rows_per_range)).sum())


class _RemoteColumn(Column):
    def __init__(self, remote: Remote, section: Section) -> None:
        self._remote, self._section, self._layout = remote, section, remote.layout

    def __len__(self) -> int:
        return int(self._layout.first_rows[-1])

    @abc.abstractmethod
    def _offsets(self, shards: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Returns each row's byte offset within its shard's section. A row may be one past the last."""

    def _locate(self, ids: np.ndarray) -> tuple[Ranges, np.ndarray, np.ndarray]:
        """Returns the range that holds each row, and the row's own start and stop positions."""
        shards, rows = self._layout.locate(ids)
        files, offsets, _, per_range, first_checksums = (member[shards] for member in self._section)
        edges = [rows, rows + 1]
        if (per_range > 1).any():  # Otherwise each row's edges are also those of its range.
            shard_rows = self._layout.first_rows[shards + 1] - self._layout.first_rows[shards]
            first = rows - rows % per_range
            edges += [first, np.minimum(first + per_range, shard_rows)]
        positions = positions_of(files, offsets) + self._offsets(shards, np.array(edges))
        ranges = Ranges(positions[-2], positions[-1], first_checksums + rows // per_range)
        return ranges, positions[0], positions[1]

    def _views(self, ids: np.ndarray) -> Sequence[memoryview]:
        return self._remote.read(self._section, *self._locate(ids))

    def fetch_ahead(self, ids: np.ndarray) -> object:
        return self._remote.request(self._section, self._locate(ids)[0])


class _RemoteArray(_RemoteColumn):
    def __init__(self, remote: Remote, section: Section, field: Field) -> None:
        super().__init__(remote, section)
        self.field = field

    def _offsets(self, shards: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return rows * self.field.nbytes

    def read(self, ids: np.ndarray) -> np.ndarray:
        rows = np.frombuffer(bytearray().join(self._views(ids)), self.field.dtype)
        return rows.reshape(len(ids), *self.field.shape)


class _SmallRemoteArray(_RemoteArray):
    """Fetches the whole column when it is first needed, so that later reads run no Python for each row."""

    _whole: np.ndarray | None = None

    def _all_ranges(self) -> Ranges:
        return self._locate(self._layout.range_starts(self._section))[0]

    def fetch_ahead(self, ids: np.ndarray) -> object:
        return self._remote.request(self._section, self._all_ranges()) if self._whole is None else None

    def read(self, ids: np.ndarray) -> np.ndarray:
        if self._whole is None:
            ranges = self._all_ranges()
            data = b"".join(self._remote.read(self._section, ranges, ranges.starts, ranges.stops))
            self._whole = np.frombuffer(data, self.field.dtype).reshape(len(self), *self.field.shape)
        return self._whole[ids]


class _RemoteBlobs(_RemoteColumn):
    field = BLOB

    def __init__(self, remote: Remote, section: Section, ends: Column) -> None:
        super().__init__(remote, section)
        self._ends = ends

    def _offsets(self, shards: np.ndarray, rows: np.ndarray) -> np.ndarray:
        previous = self._layout.first_rows[shards] + np.maximum(rows - 1, 0)
        return self._ends.read(previous.ravel()).reshape(rows.shape) * (rows > 0)

    def read(self, ids: np.ndarray) -> np.ndarray:
        return np.fromiter(self._views(ids), object, len(ids))


def manifest_text(folder: "UPath") -> bytes | None:
    """Returns the content of the manifest in a bucket, or None if the folder has no manifest of ours.

    A manifest that looks damaged is fetched again, as the damage may have happened in transit.
    """
    text = None

    def fetch() -> None:
        nonlocal text
        text = paths.read_file(folder / MANIFEST)
        if text and not is_ours(text):
            text = None
        try:
            if text is not None:
                parsed(text, folder)
        except DAMAGE_ERRORS as error:
            raise WrongBytesError from error

    with contextlib.suppress(WrongBytesError):
        with_retries(fetch, folder, only=WrongBytesError)
    return text


def read_manifest(folder: "UPath", text: bytes) -> tuple[Manifest, Layout]:
    """Parses the manifest of a store in a bucket. Raises DataError if it is damaged."""

    def sizes_of(names: Sequence[str]) -> list[int]:
        sizes = list(in_threads(functools.partial(paths.size_of, folder / name) for name in names))
        if None in sizes:
            raise BadObjectError(f"{folder / names[sizes.index(None)]} is missing")
        return [size or 0 for size in sizes]

    try:
        manifest = parsed(text, folder)
        return manifest, read_layout(manifest, sizes_of)
    except DAMAGE_ERRORS as error:
        raise damaged(folder, error) from error


def copy_files(folder: "UPath", entries: Sequence[Mapping[str, Any]], target: Path) -> None:
    """Downloads a store's data files. Each gets its final name only after it has passed its checksum.

    Args:
        folder: The store's folder in the bucket.
        entries: The manifest's entries for the files.
        target: The local folder to put them in.

    Raises:
        DataError: If a file is missing or damaged, or the bucket cannot be reached.
    """
    fetcher = Fetcher(folder)

    def try_to_copy(entry: Mapping[str, Any]) -> None:
        with temporary_path(target) as partial:
            try:
                with partial.open("wb") as file:
                    fetcher.download(entry["file"], entry["bytes"], file)
            except NoRangesError:
                paths.download_file(folder / entry["file"], partial)
            if not is_intact(partial, entry):
                raise WrongBytesError("it does not match its checksum")
            put_in_place(partial, target / entry["file"])

    def copy(entry: Mapping[str, Any]) -> None:
        try:
            with_retries(functools.partial(try_to_copy, entry), folder, only=WrongBytesError)
        except WrongBytesError as error:
            raise BadObjectError(f"{folder / entry['file']} is damaged: {error}") from None

    list(in_threads(functools.partial(copy, entry) for entry in entries))
