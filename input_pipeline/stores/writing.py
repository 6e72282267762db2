"""Writing a store, whole or not at all, while others read or write the same one.

Columns are named by their content, so new ones can lie beside the old. The manifest goes in last,
and that one step replaces the store, on a disk as in a bucket.
"""

import contextlib
import json
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from input_pipeline.base import buckets
from input_pipeline.base.disk import check_room
from input_pipeline.base.hashing import digest_of
from input_pipeline.base.parallel import in_threads, progress_bar
from input_pipeline.base.schema import Rows
from input_pipeline.base.writing import UNFINISHED, put_in_place
from input_pipeline.stores.column_files import COLUMN_FILES, PATH, write_columns
from input_pipeline.stores.contents import Contents, Input, RunPieces
from input_pipeline.stores.store import FORMAT_VERSION, MANIFEST, is_manifest

# Both lie inside the store, as any name beside it may be the user's.
_LOCK, WORKSHOP = ".lock", ".unfinished-store"
_LOCK_TRIES = 10
_DOUBTS_SHOWN = 3

_log = logging.getLogger(__name__)


def belongs_to_a_store(file: Path) -> bool:
    return any(map(file.match, (_LOCK, WORKSHOP, COLUMN_FILES, UNFINISHED))) or is_manifest(file)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Whoever changes a store's files holds this."""
    lock = filelock.FileLock(path / _LOCK)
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
def _locked_leaving_no_trace(path: Path) -> Iterator[None]:
    """If the work fails, a folder that was made for it goes again, unless another writer has come."""
    is_new = not path.exists()
    try:
        with locked(path):
            try:
                yield
            except Exception:
                with contextlib.suppress(OSError):
                    if is_new and list(path.iterdir()) == [path / _LOCK]:
                        (path / _LOCK).unlink()  # only its holder may, or two would hold it
                raise
    except Exception:
        if is_new:
            with contextlib.suppress(OSError):  # it holds another writer's lock or store
                path.rmdir()
        raise


def remove_all_but(path: Path, kept: set[Path]) -> None:
    """Removes other columns, and what a killed writer left. Call it under the lock."""
    for file in {*path.glob(COLUMN_FILES), *path.glob(UNFINISHED)} - kept:
        with contextlib.suppress(PermissionError):  # Windows keeps a file that is mapped
            file.unlink()


def write_store(path: Path, name: str, found: Input, run: RunPieces = in_threads) -> None:
    workshop = path / WORKSHOP
    with _locked_leaving_no_trace(path):
        shutil.rmtree(workshop, ignore_errors=True)
        workshop.mkdir()
        try:
            manifest = write_contents(workshop, name, found, run)
            columns = [path / entry["file"] for entry in manifest["fields"].values()]
            for file in columns:
                put_in_place(workshop / file.name, file)
                buckets.publish_file(file)
            text = json.dumps({**manifest, "checksum": digest_of(manifest)}, indent=1)
            buckets.write_file(path / MANIFEST, text.encode())
        finally:
            shutil.rmtree(workshop, ignore_errors=True)
        remove_all_but(path, set(columns))


def write_contents(workshop: Path, name: str, found: Input, run: RunPieces) -> dict[str, Any]:
    """Writes the columns, and returns their manifest."""
    contents = found.read()
    faults: dict[int, str] = {}
    chunks = _if_they_fit(_rows(contents, run, faults), contents, workshop.parent)
    size, entries = write_columns(workshop, chunks)
    contents.check_faults(faults)
    # A photo's path is not its content: a folder that has moved keeps its digest.
    content = {k: (v["shape"], v["dtype"], v["sha256"]) for k, v in entries.items() if not k.endswith(PATH)}
    roles = {name: role.value for name, role in contents.roles.items() if name != "image"}
    optional = {"pixel_range": contents.pixel_range, "roles": roles}
    return {
        "version": FORMAT_VERSION,
        "name": name,
        "origin": contents.origin,
        "generated": contents.generated,
        "skipped": {str(row): reason for row, reason in sorted({**contents.skipped, **faults}.items())},
        "input_stamp": found.stamp,
        "label_names": {field: list(names) for field, names in contents.label_names.items()},
        "size": size,
        "num_classes": contents.num_classes,
        "digest": contents.digest or digest_of(content),
        "fields": entries,
    } | {key: value for key, value in optional.items() if value}


def _rows(contents: Contents, run: RunPieces, faults: dict[int, str]) -> Iterator[Rows]:
    """Each piece's rows. Their faults go into `faults`, by the row's place in the store."""
    start, doubted, examples = 0, 0, list[str]()
    with progress_bar(contents.activity, contents.size) as bar:
        for chunk in run(contents.pieces):
            faults |= {start + row: fault for row, fault in chunk.faults.items()}
            start += (count := len(next(iter(chunk.rows.values()))))
            doubted, examples = doubted + len(chunk.doubts), [*examples, *chunk.doubts][:_DOUBTS_SHOWN]
            bar.update(count)
            yield chunk.rows
    if doubted:
        message = "%d file(s) are not read whole. `python -m input_pipeline check` lists them all:\n  %s"
        _log.warning(message, doubted, "\n  ".join(examples))


def _if_they_fit(chunks: Iterator[Rows], contents: Contents, path: Path) -> Iterator[Rows]:
    for number, rows in enumerate(chunks):
        if not number:
            what, has_photos = f"The store {buckets.shown(path)}", contents.bytes_per_photo is not None
            check_room(path, contents.expected_bytes(rows), what, has_photos=has_photos)
        yield rows
