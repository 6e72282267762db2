"""Lets several writers work on one store: the lock on its folder, and the folder where shards are staged.

Each finished shard has a record in the staging folder, so writers can share the work, and can resume it.
"""

import contextlib
import dataclasses
import functools
import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from input_pipeline.io import buckets
from input_pipeline.io.files import TEMPORARY_FILES, put_in_place, temporary_path
from input_pipeline.io.resources import in_threads
from input_pipeline.schema import DataError, Rows
from input_pipeline.store.format import DAMAGE_ERRORS, DATA_FILES
from input_pipeline.store.remote import copy_files
from input_pipeline.store.shards import Chunk, is_intact, write_shard

# Both are inside the store's folder, because any name beside it may be the user's.
LOCK = ".lock"
STAGING = ".unfinished-store"

_LOCK_TRIES = 10


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Creates a store's folder if necessary, and holds the lock that is required to change its files."""
    lock = filelock.FileLock(path / LOCK)
    for tries_left in reversed(range(_LOCK_TRIES)):
        try:
            path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
            break
        except (FileNotFoundError, FileExistsError):  # A writer that failed has just removed the folder.
            if not tries_left:
                raise
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def locked_with_cleanup(path: Path) -> Iterator[None]:
    """Holds the lock. If the block fails, it removes a folder that it created and no other writer uses."""
    is_new = not path.exists()
    try:
        with locked(path):
            try:
                yield
            except Exception:
                with contextlib.suppress(OSError):
                    if is_new and list(path.iterdir()) == [path / LOCK]:
                        (path / LOCK).unlink()  # Only its holder may delete it, or two could hold it at once.
                raise
    except Exception:
        if is_new:
            with contextlib.suppress(OSError):  # It holds another writer's lock or store.
                path.rmdir()
        raise


def remove_all_but(path: Path, kept: set[Path]) -> None:
    """Removes a store's other data files, and what a killed writer left. The caller must hold the lock."""
    for file in {*path.glob(DATA_FILES), *path.glob(TEMPORARY_FILES)} - kept:
        with contextlib.suppress(PermissionError):  # Windows cannot delete a file that is mapped.
            file.unlink()


class ShardRecord(NamedTuple):
    """Describes a finished shard.

    Attributes:
        number: Its index in the store.
        shard: Its entry for the manifest.
        fields: The manifest's entry for each of its columns.
        faults: The rows that could not be read, each as its index in this shard and the reason.
    """

    number: int
    shard: dict[str, Any]
    fields: dict[str, Any]
    faults: list[tuple[int, str]]


@dataclasses.dataclass(frozen=True)
class StagingDir:
    """The folder in which a store's shards are written. It can be pickled and sent to other machines.

    A local store's shards wait here until all are finished. A bucket's are uploaded to their final places.

    Attributes:
        address: The store's address or path.
        plan: A key for the input and for how it is sharded. Records with another key are not reused.
    """

    address: str
    plan: str

    @property
    def store(self) -> Path:
        return buckets.local_path(self.address)

    @property
    def folder(self) -> Path:
        return self.store / STAGING

    def write(self, number: int, chunks: Iterable[Chunk]) -> ShardRecord:
        """Writes a shard and its record. Writing the same one again, even concurrently, changes nothing."""
        faults: list[tuple[int, str]] = []

        def rows() -> Iterator[Rows]:
            start = 0
            for chunk in chunks:
                faults.extend((start + row, fault) for row, fault in chunk.faults.items())
                start += chunk.size
                yield chunk.rows

        self.folder.mkdir(parents=True, exist_ok=True)
        with temporary_path(self.folder) as partial:
            shard, fields = write_shard(partial, number, rows())
            buckets.publish_file(self.store / shard["file"], partial)
            put_in_place(partial, self.folder / shard["file"])
        record = ShardRecord(number, shard, fields, faults)
        buckets.write_file(self._record_file(number), json.dumps(record).encode())
        return record

    def finished(self) -> list[ShardRecord]:
        """Returns the records of this plan's complete shards, in order."""
        names = (x for x in buckets.names_in(self.folder) if x.startswith(self.plan) and x.endswith(".json"))
        records = in_threads(functools.partial(self._read_record, self.folder / name) for name in names)
        return sorted(filter(None, records), key=lambda record: record.number)

    def keep_only(self, records: Iterable[ShardRecord]) -> None:
        """Deletes everything else that an earlier writer left in the local folder."""
        kept = {name for x in records for name in (x.shard["file"], self._record_file(x.number).name)}
        for file in self.folder.glob("*"):
            if file.name not in kept:
                file.unlink()

    def consume(self, record: ShardRecord, read: Callable[[Path], object] | None = None) -> None:
        """Calls `read` on the shard's file. A remote shard is downloaded if needed, and is not kept."""
        file = self.folder / record.shard["file"]
        if read and not file.exists():
            try:
                copy_files(self.store, [record.shard], self.folder)
            except DataError as error:
                if not isinstance(error, buckets.UnreachableError):
                    buckets.remove_file(self._record_file(record.number))  # The next run writes it again.
                raise
        if read:
            read(file)
        if buckets.address_of(file):
            file.unlink(missing_ok=True)

    def clear(self) -> None:
        """Deletes the folder. It is not an error if the writer may not delete from its bucket."""
        with contextlib.suppress(buckets.UnreachableError):
            names = buckets.names_in(self.folder) if buckets.address_of(self.folder) else ()
            list(in_threads(functools.partial(buckets.remove_file, self.folder / name) for name in names))
        shutil.rmtree(self.folder, ignore_errors=True)

    def _record_file(self, number: int) -> Path:
        return self.folder / f"{self.plan}-{number}.json"

    def _read_record(self, file: Path) -> ShardRecord | None:
        """Returns the record in a file, or None if it or its shard is missing or damaged."""
        with contextlib.suppress(*DAMAGE_ERRORS):
            record = ShardRecord(*json.loads(buckets.read_file(file) or b""))
            name, size = record.shard["file"], record.shard["bytes"]
            if buckets.address_of(file):
                return record if buckets.size_of(self.store / name) == size else None
            if (self.folder / name).stat().st_size == size and is_intact(self.folder / name, record.shard):
                return record
        return None
