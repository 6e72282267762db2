"""Changing a store's folder while others read or write the same one."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from input_pipeline.base.writing import UNFINISHED
from input_pipeline.stores.manifest import DATA_FILES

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
