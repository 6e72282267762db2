"""Lets several writers work on one store: the lock on its folder, and the folder where shards are staged.

Each finished shard has a record in the staging folder, so writers can share the work, and can resume it.
"""

import contextlib
import dataclasses
import functools
import json
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
import xxhash

from input_pipeline.images.photo import PHOTO
from input_pipeline.io import paths
from input_pipeline.io.files import TEMPORARY_FILES, put_in_place, temporary_path
from input_pipeline.io.paths import AnyPath
from input_pipeline.io.resources import in_threads
from input_pipeline.schema import DataError, PerBoxField, Rows, field_of
from input_pipeline.store.format import DAMAGE_ERRORS, DATA_FILES, MANIFEST
from input_pipeline.store.remote import copy_files
from input_pipeline.store.shards import Chunk, matches_its_name, write_shard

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


def remove_unlisted_files(path: Path, kept: Collection[str] = ()) -> None:
    """Removes the data files that neither a store's manifest nor `kept` names, and what a killed writer left.

    The caller must hold the lock.
    """
    listed = {*kept, *re.findall(r"[\w-]+\.bin", (paths.read_file(path / MANIFEST) or b"").decode("latin-1"))}
    for file in (*path.glob(DATA_FILES), *path.glob(TEMPORARY_FILES)):
        if file.name in listed:
            continue
        with contextlib.suppress(PermissionError):  # Windows cannot delete a file that is mapped.
            file.unlink()


class ShardRecord(NamedTuple):
    """Describes a finished shard.

    Attributes:
        number: Its index in the store.
        shard: Its entry for the manifest.
        fields: The manifest's entry for each of its columns.
        faults: The rows that could not be read, each as its index in this shard and the reason.
        sample: The `hash_of_rows` of its first chunk, if the writer asked for that.
    """

    number: int
    shard: dict[str, Any]
    fields: dict[str, Any]
    faults: list[tuple[int, str]]
    sample: str = ""


def bytes_to_hash(objects: np.ndarray, name: str) -> bytes:
    """Returns the bytes that stand for an array of objects. The `repr` of an array would leave out digits."""
    is_per_box = isinstance(field_of(objects, name), PerBoxField)
    return repr([values.tobytes() for values in objects] if is_per_box else objects.tolist()).encode()


def hash_of_rows(rows: Rows) -> str:
    """Returns a hash of some rows' names, shapes, dtypes and values. It leaves out encoded images."""
    hasher = xxhash.xxh3_128()
    for name, values in sorted(rows.items()):
        hasher.update(repr((name, values.shape, str(values.dtype))).encode())
        if not values.dtype.hasobject:
            hasher.update(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
        elif values.dtype != PHOTO:
            hasher.update(bytes_to_hash(values, name))
    return hasher.hexdigest()


@dataclasses.dataclass(frozen=True)
class StagingDir:
    """Writes a store's shards, and records each one. It can be pickled and sent to other machines.

    A shard goes straight to its place in the store, where no reader looks at it until the manifest names it.

    Attributes:
        store: The store's folder.
        plan: A key for the input and for how it is sharded. Records with another key are not reused.
        takes_samples: Whether each record gets a `sample`.
    """

    store: AnyPath
    plan: str = ""
    takes_samples: bool = False

    @property
    def folder(self) -> AnyPath:
        """The folder of the records, which is also the sign that a write has not finished."""
        return self.store / STAGING

    @property
    def scratch(self) -> Path:
        """The folder on this machine in which a shard is made."""
        return paths.local_folder(self.store) / STAGING

    def write(self, number: int, chunks: Iterable[Chunk]) -> ShardRecord:
        """Writes a shard and its record. Writing the same one again, even concurrently, changes nothing."""
        faults: list[tuple[int, str]] = []
        sample = ""

        def rows() -> Iterator[Rows]:
            nonlocal sample
            start = 0
            for chunk in chunks:
                if self.takes_samples and not start:
                    sample = hash_of_rows(chunk.rows)
                faults.extend((start + row, fault) for row, fault in chunk.faults.items())
                start += chunk.size
                yield chunk.rows

        self.scratch.mkdir(parents=True, exist_ok=True)
        with temporary_path(self.scratch) as partial:
            shard, fields = write_shard(partial, number, rows())
            if not isinstance(self.store, Path):
                paths.upload_file(partial, self.store / shard["file"])
            put_in_place(partial, self._local_file(shard["file"]))
        record = ShardRecord(number, shard, fields, faults, sample)
        paths.write_file(self._record_file(number), json.dumps(record).encode())
        return record

    def finished(self) -> list[ShardRecord]:
        """Returns the records of this plan's complete shards, in order."""
        names = (x for x in paths.names_in(self.folder) if x.startswith(self.plan) and x.endswith(".json"))
        records = in_threads(functools.partial(self._read_record, self.folder / name) for name in names)
        return sorted(filter(None, records), key=lambda record: record.number)

    def has_records(self) -> bool:
        """Returns whether a local store has finished shards of any plan. Those in a bucket need no disk."""
        return any(self.scratch.glob("*.json"))

    def keep_only(self, records: Collection[ShardRecord]) -> None:
        """Deletes everything else that an earlier writer left on this machine."""
        shards = {record.shard["file"] for record in records}
        kept = shards | {self._record_file(record.number).name for record in records}
        for file in self.scratch.glob("*"):
            if file.name not in kept:
                file.unlink()
        if isinstance(self.store, Path):
            remove_unlisted_files(self.store, shards)

    def consume(self, record: ShardRecord, read: Callable[[Path], object] | None = None) -> None:
        """Calls `read` on the shard's file. A remote shard is downloaded if needed, and is not kept."""
        file = self._local_file(record.shard["file"])
        if read and not (isinstance(self.store, Path) or file.exists()):
            try:
                copy_files(self.store, [record.shard], self.scratch)
            except DataError as error:
                if not isinstance(error, paths.UnreachableError):
                    paths.remove_file(self._record_file(record.number))  # The next run writes it again.
                raise
        if read:
            read(file)
        if paths.is_remote(self.store):
            file.unlink(missing_ok=True)

    def clear(self) -> None:
        """Deletes the records. It is not an error if the writer may not delete from its bucket."""
        with contextlib.suppress(paths.UnreachableError):
            names = paths.names_in(self.folder) if paths.is_remote(self.store) else ()
            list(in_threads(functools.partial(paths.remove_file, self.folder / name) for name in names))
        self.clear_locally()

    def clear_locally(self) -> None:
        """Deletes what this machine holds, other than the shards that a local store's manifest names."""
        shutil.rmtree(self.scratch, ignore_errors=True)
        if isinstance(self.store, Path):
            remove_unlisted_files(self.store)

    def _local_file(self, name: str) -> Path:
        return self.store / name if isinstance(self.store, Path) else self.scratch / name

    def _record_file(self, number: int) -> AnyPath:
        return self.folder / f"{self.plan}-{number}.json"

    def _read_record(self, file: AnyPath) -> ShardRecord | None:
        """Returns the record in a file, or None if it or its shard is missing or damaged."""
        with contextlib.suppress(*DAMAGE_ERRORS):
            record = ShardRecord(*json.loads(paths.read_file(file) or b""))
            shard = self.store / record.shard["file"]
            is_whole = paths.size_of(shard) == record.shard["bytes"]
            if is_whole and (not isinstance(shard, Path) or matches_its_name(shard, shard.name)):
                return record
        return None
