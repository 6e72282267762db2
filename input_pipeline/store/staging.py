"""Where a store's shards are made. Each finished one has a receipt, so writers can share the work."""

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
from input_pipeline.io.files import UNFINISHED, put_in_place, unfinished_name
from input_pipeline.io.resources import in_threads
from input_pipeline.schema import DataError, Rows
from input_pipeline.store.format import DATA_FILES, SIGNS_OF_DAMAGE
from input_pipeline.store.remote import copy_files
from input_pipeline.store.shards import Chunk, is_intact, write_shard

# Changing a store's folder while others read or write the same one.


LOCK = ".lock"  # inside the store, as any name beside it may be the user's
_LOCK_TRIES = 10


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Whoever changes a store's files holds this."""
    lock = filelock.FileLock(path / LOCK)
    for tries_left in reversed(range(_LOCK_TRIES)):
        try:
            path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
            break
        except (FileNotFoundError, FileExistsError):  # a writer that failed took its folder away just then
            if not tries_left:
                raise
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def locked_leaving_no_trace(path: Path) -> Iterator[None]:
    """If the work fails, a folder that was made for it goes again, unless another writer has come."""
    is_new = not path.exists()
    try:
        with locked(path):
            try:
                yield
            except Exception:
                with contextlib.suppress(OSError):
                    if is_new and list(path.iterdir()) == [path / LOCK]:
                        (path / LOCK).unlink()  # only its holder may, or two would hold it
                raise
    except Exception:
        if is_new:
            with contextlib.suppress(OSError):  # it holds another writer's lock or store
                path.rmdir()
        raise


def remove_all_but(path: Path, kept: set[Path]) -> None:
    """Removes other data files, and what a killed writer left. Call it under the lock."""
    for file in {*path.glob(DATA_FILES), *path.glob(UNFINISHED)} - kept:
        with contextlib.suppress(PermissionError):  # Windows keeps a file that is mapped
            file.unlink()


# Where a store's shards are made. Each finished one has a receipt, so writers can share the work.


WORKSHOP = ".unfinished-store"  # inside the store, as any name beside it may be the user's


class Receipt(NamedTuple):
    number: int
    shard: dict[str, Any]
    fields: dict[str, Any]
    faults: list[tuple[int, str]]  # with the row's place in this shard


@dataclasses.dataclass(frozen=True)
class Workshop:
    """It pickles. A bucket's shards go straight to their places, and a disk's wait here."""

    address: str  # the store's, or its path
    plan: str  # names the input and its cut

    @property
    def store(self) -> Path:
        return buckets.local_path(self.address)

    @property
    def folder(self) -> Path:
        return self.store / WORKSHOP

    def write(self, number: int, chunks: Iterable[Chunk]) -> Receipt:
        """Doing so again, even at the same time, changes nothing."""
        faults = list[tuple[int, str]]()

        def rows() -> Iterator[Rows]:
            start = 0
            for chunk in chunks:
                faults.extend((start + row, fault) for row, fault in chunk.faults.items())
                start += chunk.size
                yield chunk.rows

        self.folder.mkdir(parents=True, exist_ok=True)
        with unfinished_name(self.folder) as partial:
            shard, fields = write_shard(partial, number, rows())
            buckets.publish_file(self.store / shard["file"], partial)
            put_in_place(partial, self.folder / shard["file"])
        receipt = Receipt(number, shard, fields, faults)
        buckets.write_file(self._receipt_of(number), json.dumps(receipt).encode())
        return receipt

    def _receipt_of(self, number: int) -> Path:
        return self.folder / f"{self.plan}-{number}.json"

    def finished(self) -> list[Receipt]:
        """In order."""
        names = (x for x in buckets.names_in(self.folder) if x.startswith(self.plan) and x.endswith(".json"))
        found = in_threads(functools.partial(self._if_finished, self.folder / name) for name in names)
        return sorted(filter(None, found), key=lambda receipt: receipt.number)

    def _if_finished(self, file: Path) -> Receipt | None:
        with contextlib.suppress(*SIGNS_OF_DAMAGE):
            receipt = Receipt(*json.loads(buckets.read_file(file) or b""))
            name, is_remote = receipt.shard["file"], buckets.address_of(file)
            size = buckets.size_of(self.store / name) if is_remote else (self.folder / name).stat().st_size
            is_whole = size == receipt.shard["bytes"]
            return (
                receipt if is_whole and (is_remote or is_intact(self.folder / name, receipt.shard)) else None
            )
        return None

    def keep_only(self, receipts: Iterable[Receipt]) -> None:
        """Frees this disk of whatever else an earlier writer left."""
        kept = {name for x in receipts for name in (x.shard["file"], self._receipt_of(x.number).name)}
        for file in (each for each in self.folder.glob("*") if each.name not in kept):
            file.unlink()

    def use(self, receipt: Receipt, read: Callable[[Path], object] | None = None) -> None:
        """Gives the shard's file to `read`. A bucket's is fetched for that, and no copy of it stays."""
        file = self.folder / receipt.shard["file"]
        if read and not file.exists():
            try:
                copy_files(self.store, [receipt.shard], self.folder)
            except DataError as error:
                if not isinstance(error, buckets.UnreachableError):
                    buckets.remove_file(self._receipt_of(receipt.number))  # so that it is written again
                raise
        if read:
            read(file)
        if buckets.address_of(file):
            file.unlink(missing_ok=True)

    def clear(self) -> None:
        """A writer may lack the right to delete from its bucket."""
        with contextlib.suppress(buckets.UnreachableError):
            names = buckets.names_in(self.folder) if buckets.address_of(self.folder) else ()
            list(in_threads(functools.partial(buckets.remove_file, self.folder / name) for name in names))
        shutil.rmtree(self.folder, ignore_errors=True)
