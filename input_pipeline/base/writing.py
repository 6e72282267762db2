"""The one way that a file gets its name: whole, on the disk, and in a single step."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

UNFINISHED = f".{'[0-9a-f]' * 32}.partial"  # matches what a killed `replacing` leaves


@contextlib.contextmanager
def unfinished_name(folder: Path) -> Iterator[Path]:
    """Gives a name that is nobody else's to write to, and leaves no file under it."""
    partial = folder / f".{uuid.uuid4().hex}.partial"
    try:
        yield partial
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives such a name. If the block ends well, that file becomes `path`."""
    with unfinished_name(path.parent) as partial:
        yield partial
        put_in_place(partial, path)


def put_in_place(file: Path, path: Path) -> None:
    """Without the sync, a power cut could leave the new name over blocks that were never written."""
    with file.open("r+b") as handle:
        os.fsync(handle.fileno())
    file.replace(path)
