"""The first `load` of a split copies it into a store in the cache. Later calls open that store.

**The cache** is the folder that `INPUT_PIPELINE_CACHE` names. The default is `input_pipeline` in your user
cache folder. Its subfolders hold copies of your data, so only you can open them (mode 700). To share prepared
data, use `prepare --out` or `Source.save`. It is always safe to delete a store from the cache while its input
exists.

If a store will not fit its disk, `DataError` is raised before it is written. For encoded images, the size is
estimated from a sample.

**Rebuilding.** A store in the cache is rebuilt when the name, size or modification time of an input file
changes. For your own files, it is also rebuilt after a `chmod`, or after an edit that preserves the
modification time. This check takes a `stat` of every file. `check_input=False` skips it, although a folder is
still listed. A store that cannot be opened is rebuilt too, if its input is available.

**Checksums.** Every store has checksums. Each row is verified the first time that it is read, and damage
raises `DataError`. Delete a store that is damaged in this way, and then load, prepare or save the data again.

**Do not edit the files of an open store.** A store on a disk is memory-mapped, and a row that has been
verified is not verified again. Reading a file that was truncated ends the process with `Bus error`. Replacing
or deleting an open store is safe.
"""

# Every store is written by a `Transaction`, completely or not at all, while others may be reading or writing
# it. Shards are named by their content, so new ones can lie beside the old. The manifest is written last, and
# that single step replaces the store, both on a disk and in a bucket.

import contextlib
import dataclasses
import functools
import hashlib
import heapq
import itertools
import json
import logging
import math
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from input_pipeline.hashing import digest_of
from input_pipeline.images.photo import PHOTO
from input_pipeline.io import paths
from input_pipeline.io.files import TEMPORARY_FILES, cache_folder, check_space, explaining_write_errors
from input_pipeline.io.paths import AnyPath
from input_pipeline.io.resources import in_threads, progress_bar
from input_pipeline.schema import DataError
from input_pipeline.store.format import (
    DATA_FILES,
    MANIFEST,
    Manifest,
    as_text,
    is_manifest,
    is_ours,
    parsed,
    version_for,
)
from input_pipeline.store.shards import NO_STAMP, Chunk, Contents, Digester, Input, Piece, mismatch_error
from input_pipeline.store.staging import (
    LOCK,
    STAGING,
    ShardRecord,
    StagingDir,
    hash_of_rows,
    locked_with_cleanup,
)

JOURNAL = ".unfinished-splits"
MAX_SHARD_BYTES = 1 << 30

_TARGET_SHARDS = 32
_MIN_SHARD_BYTES, _MIN_SHARD_ROWS = 8 << 20, 1024  # A shard is large enough once it reaches either.
_ARRAY_SHARD_BYTES = 2 << 30  # Arrays are read fastest from one file.
# Rows that a user's function computes may take hours, and resuming runs one piece of each shard again.
_MAX_COMPUTED_SHARD_BYTES, _MIN_COMPUTED_SHARD_PIECES = 256 << 20, 4
_WRITERS_LOCK_DIR = ".writers"
_USUAL_SPLITS = ("train", "val", "valid", "validation", "test")

WriteShards = Callable[
    [StagingDir, Iterable[tuple[int, Piece]], Callable[[int], object]], Iterator[ShardRecord]
]

_log = logging.getLogger(__name__)


class WorkerError(DataError):
    """Other machines failed while writing shards. The shards that they finished are kept."""


def by_threads(
    staging: StagingDir,
    pieces: Iterable[tuple[int, Piece]],
    on_progress: Callable[[int], object],
    run: Any = in_threads,
) -> Iterator[ShardRecord]:
    """Writes shards in this process, and yields their records in order.

    Args:
        staging: Where to write them.
        pieces: The pieces that remain to be written, each with the number of its shard.
        on_progress: Is called with each number of rows that are done.
        run: Calls some functions, and yields their results in order.
    """

    def run_piece(number: int, piece: Piece) -> tuple[int, Chunk]:
        return number, piece()

    def count(number: int, chunk: Chunk) -> Chunk:
        on_progress(chunk.size)
        return chunk

    chunks = run(functools.partial(run_piece, *pair) for pair in pieces)
    for number, group in itertools.groupby(chunks, key=lambda pair: pair[0]):
        yield staging.write(number, itertools.starmap(count, group))


class Writers(NamedTuple):
    """Says how a store's shards are written.

    Attributes:
        write: Writes the shards. It has the first three arguments and the result of `by_threads`.
        shard_arrays: Whether arrays get as many shards as photos do, which suits many workers or a restart.
        rerun: Runs the piece with a given index. Give it where the rows come from a user's function, which
            may be slow, and may have changed without changing the stamp. Shards are then small and survive
            any error, and they are reused only if the first piece of each gives the same rows again.
    """

    write: WriteShards = by_threads
    shard_arrays: bool = False
    rerun: Callable[[int], Chunk] | None = None


class Transaction:
    """Writes several stores, such as a data set's splits, so that they appear together or not at all.

    `stage` writes a store's shards, and `commit` writes all the manifests. A transaction that is killed or
    interrupted leaves its finished shards, and the next one resumes from them. Use it in a `with` block,
    which holds each store's lock.
    """

    def __init__(self) -> None:
        self._locks = contextlib.ExitStack()
        self._locked = set[AnyPath]()
        self._staged = dict[AnyPath, bytes]()
        self._kept = set[AnyPath]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._locks.__exit__(*error)

    def stage(self, folder: AnyPath, name: str, source: Input, writers: Writers = Writers()) -> bytes:  # noqa: B008
        """Writes a store's shards. Any store that is already in the folder can still be read.

        Args:
            folder: The store's folder, on a disk or in a bucket.
            name: The data set's name.
            source: What to write.
            writers: How to write the shards.

        Returns:
            The manifest that `commit` will write.

        Raises:
            ValueError: If the folder holds something other than a store.
            DataError: If the input is empty or faulty, or the store cannot be written.
        """
        with _explaining_errors(folder):
            self._lock(folder)
            self._staged.pop(folder, None)
            try:
                self._staged[folder] = as_text(_write_shards(folder, name, source, writers))
            except Exception as error:
                staging = StagingDir(folder)
                if not (isinstance(error, WorkerError) or (writers.rerun and staging.has_records())):
                    staging.clear_locally()
                raise
        return self._staged[folder]

    def describe(self, folder: AnyPath, description: Manifest) -> None:
        """Updates a staged manifest with a `description_of` that could only be made from the staged rows."""
        manifest = parsed(self._staged[folder], folder)
        del manifest["checksum"]
        self._staged[folder] = as_text(manifest | description)

    def keep(self, folder: AnyPath) -> None:
        """Includes a store that is up to date, so that `commit` tidies up after the attempt that wrote it."""
        self._kept.add(folder)
        if paths.names_in(folder / STAGING):
            with _explaining_errors(folder):
                self._lock(folder)

    def commit(self, root: AnyPath | None = None) -> None:
        """Replaces each store with the one that was staged. Several must lie in the folder `root`."""
        unfinished = {}
        if root:
            unfinished = _splits_left(
                paths.read_file(root / JOURNAL), lambda x: paths.read_file(root / x / MANIFEST)
            )
        if root and len(self._staged) > 1:  # No disk or bucket can replace several files in one step.
            old = {folder: paths.read_file(folder / MANIFEST) for folder in self._staged}
            replaced = {k.name: _fingerprint(text) for k, text in old.items() if text != self._staged[k]}
            _write_journal(root, unfinished | replaced)
        for folder, manifest in self._staged.items():
            with _explaining_errors(folder):
                paths.write_file(folder / MANIFEST, manifest)
        if root:
            done = {folder.name for folder in (*self._staged, *self._kept)}
            _write_journal(root, {name: old for name, old in unfinished.items() if name not in done})
        for folder in self._locked:
            StagingDir(folder).clear()

    def _lock(self, folder: AnyPath) -> None:
        if folder not in self._locked:
            _check_holds_only_a_store(folder)
            local = paths.local_folder(folder)
            # The readers of a bucket's store need the local copy's lock, so its writers use another.
            self._locks.enter_context(
                locked_with_cleanup(local / _WRITERS_LOCK_DIR if paths.is_remote(folder) else local)
            )
            self._locked.add(folder)


def write_store(folder: AnyPath, name: str, source: Input, writers: Writers = Writers()) -> None:  # noqa: B008
    """Writes one store, and replaces any that is already there. See `Transaction.stage`."""
    with Transaction() as transaction:
        transaction.stage(folder, name, source, writers)
        transaction.commit()


def _explaining_errors(folder: AnyPath) -> contextlib.AbstractContextManager[None]:
    return explaining_write_errors(f"write the store {folder}", paths.local_folder(folder))


def _write_journal(root: AnyPath, replaced: Mapping[str, str | None]) -> None:
    """Records each split whose manifest has yet to be replaced, with that manifest's fingerprint."""
    with _explaining_errors(root):
        if replaced:
            paths.write_file(root / JOURNAL, json.dumps(replaced).encode())
        elif paths.size_of(root / JOURNAL) is not None:
            with contextlib.suppress(paths.UnreachableError):  # It no longer matches any manifest.
                paths.remove_file(root / JOURNAL)


def _splits_left(journal: bytes | None, manifest_of: Callable[[str], bytes | None]) -> dict[str, str | None]:
    """Returns the journal's entries for the splits that still have their old manifests."""
    try:
        replaced = dict(json.loads(journal or "{}"))
    except (ValueError, TypeError):  # A web server may answer any address with a page.
        return {}
    return {name: old for name, old in replaced.items() if _fingerprint(manifest_of(name)) == old}


def check_is_committed(
    root: AnyPath, journal: bytes | None, manifest_of: Callable[[str], bytes | None]
) -> None:
    """Raises DataError if a transaction stopped while it was replacing the manifests of a folder's stores.

    Args:
        root: The folder that holds the stores.
        journal: The content of its `JOURNAL`, if it has one.
        manifest_of: Returns the manifest of the store with a given name, or None if it has none.
    """
    if left := _splits_left(journal, manifest_of):
        raise DataError(
            f"Preparing {root} is unfinished: {', '.join(left)} has not been replaced along with the other "
            f"splits. Run the same prepare command again, or delete {JOURNAL} there to use them as they are."
        )


def _fingerprint(manifest: bytes | None) -> str | None:
    return hashlib.sha256(manifest).hexdigest() if manifest else None


def _check_holds_only_a_store(folder: AnyPath) -> None:
    """Raises ValueError if writing a store to the folder could harm the user's files.

    Nothing of the user's is ever deleted from a bucket, so the only problems there are a manifest.json
    of theirs, and stores for splits, which the new store would hide.
    """
    if folder.name in _USUAL_SPLITS and _has_a_store(folder.parent):
        raise ValueError(
            f"{folder.parent} is itself a store, so load would not find the split {folder.name!r} in it. "
            "Save each split to a subfolder of a new folder."
        )
    if not isinstance(folder, Path):
        if manifest := paths.read_file(folder / MANIFEST):
            is_safe = is_ours(manifest)
        else:
            subfolders = (folder / name for name, is_folder in paths.children(folder).items() if is_folder)
            is_safe = not any(map(_has_a_store, subfolders))
    elif folder.is_relative_to(cache_folder() / "stores"):
        is_safe = True
    else:
        try:
            is_safe = all(_belongs_to_a_store(folder / name) for name in paths.names_in(folder))
        except NotADirectoryError:
            is_safe = not folder.exists()
    if not is_safe:
        raise ValueError(f"{folder} holds something other than a store. Choose a new or an empty folder.")


def _has_a_store(folder: AnyPath) -> bool:
    # The user may have access to a subfolder alone.
    with contextlib.suppress(OSError, paths.UnreachableError):
        return is_ours(paths.read_file(folder / MANIFEST) or b"")
    return False


def _belongs_to_a_store(file: Path) -> bool:
    return any(map(file.match, (LOCK, STAGING, DATA_FILES, TEMPORARY_FILES))) or is_manifest(file)


def _write_shards(folder: AnyPath, name: str, source: Input, writers: Writers) -> Manifest:
    """Writes the shards that an earlier attempt did not finish, and returns the manifest for all of them."""
    contents = source.read()
    pieces = iter(contents.pieces)
    first = next(pieces, None)
    if not (first and (chunk := first()).size):
        raise DataError("The input holds no examples. Check that its files are complete.")
    expected_bytes = contents.expected_bytes(chunk.rows)
    rows_per_shard = _rows_per_shard(chunk, contents.size, expected_bytes, writers)
    pieces_per_shard = math.ceil(rows_per_shard / chunk.size)

    stamp = uuid.uuid4().hex if source.stamp == NO_STAMP else source.stamp
    plan = digest_of(stamp, contents.size, pieces_per_shard)[:16]
    staging = StagingDir(folder, plan, takes_samples=writers.rerun is not None)
    finished = [record for record in staging.finished() if _is_reusable(record, contents)]
    if writers.rerun:
        finished = _if_repeatable(staging, finished, chunk, writers.rerun, pieces_per_shard)
    staging.scratch.mkdir(exist_ok=True)
    staging.keep_only(finished)
    rows_done = sum(record.shard["rows"] for record in finished)
    if finished:
        _log.info("Resuming from %d finished shard(s), which hold %d examples.", len(finished), rows_done)

    # A bucket's shards pass through the local disk one at a time.
    rows_on_disk = min(rows_per_shard if paths.is_remote(folder) else math.inf, contents.size - rows_done)
    needed = round(expected_bytes * rows_on_disk / contents.size)
    check_space(
        staging.scratch.parent, needed, f"The store {folder}", has_photos=contents.bytes_per_photo is not None
    )

    all_pieces: Iterable[Piece] = itertools.chain([_CachedPiece(first, chunk)], pieces)
    numbered = ((index // pieces_per_shard, piece) for index, piece in enumerate(all_pieces))
    shards_done = {record.number for record in finished}
    remaining = ((number, piece) for number, piece in numbered if number not in shards_done)
    with progress_bar(contents.activity, contents.size, initial=rows_done) as bar:
        written = writers.write(staging, remaining, bar.update)
        records, digest = _collect(staging, heapq.merge(finished, written), contents)
    version = version_for(records[0].fields)
    header = {"version": version, "name": name, "input_stamp": source.stamp, "digest": digest}
    return header | _manifest_body(contents, records)


def _is_reusable(record: ShardRecord, contents: Contents) -> bool:
    """Returns False for a shard whose faults would fail the store, because they may have been temporary."""
    with contextlib.suppress(DataError):
        contents.check_faults(dict(record.faults))
        return True
    return False


def _if_repeatable(
    staging: StagingDir,
    finished: list[ShardRecord],
    first: Chunk,
    rerun: Callable[[int], Chunk],
    pieces_per_shard: int,
) -> list[ShardRecord]:
    """Returns the finished shards if the first piece of each gives the same rows again, or else none."""
    chunks = (rerun(record.number * pieces_per_shard) if record.number else first for record in finished)
    if finished and all(hash_of_rows(x.rows) == y.sample for x, y in zip(chunks, finished, strict=True)):
        return finished
    if any(name.endswith(".json") for name in paths.names_in(staging.folder)):
        reason = "gave other rows than this one" if finished else "had another function, source or arguments"
        _log.warning("The unfinished run in %s %s, so this run starts afresh.", staging.store, reason)
        staging.clear()
    return []


@dataclasses.dataclass(frozen=True)
class _CachedPiece:
    """A piece that has already run. It pickles without its rows, which may be views of local memory."""

    piece: Piece
    chunk: Chunk

    def __call__(self) -> Chunk:
        return self.chunk

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.piece,)


def _rows_per_shard(first: Chunk, size: int, expected_bytes: int, writers: Writers) -> float:
    row_bytes = max(expected_bytes / size, 1)
    if writers.rerun:
        rows = max(size / _TARGET_SHARDS, _MIN_COMPUTED_SHARD_PIECES * first.size)
        return min(rows, _MAX_COMPUTED_SHARD_BYTES / row_bytes)
    if not (writers.shard_arrays or any(rows.dtype == PHOTO for rows in first.rows.values())):
        return _ARRAY_SHARD_BYTES / row_bytes
    min_rows = min(_MIN_SHARD_BYTES / row_bytes, _MIN_SHARD_ROWS)
    return min(max(size / _TARGET_SHARDS, min_rows), MAX_SHARD_BYTES / row_bytes)


def _collect(
    staging: StagingDir, records: Iterable[ShardRecord], contents: Contents
) -> tuple[list[ShardRecord], str]:
    """Returns all the records, and the digest. Unless that is known, it hashes each shard as it arrives."""
    collected: list[ShardRecord] = []
    with tempfile.TemporaryFile(dir=staging.scratch) as scratch:
        digester = Digester(scratch)
        for record in records:
            collected.append(record)
            if _column_types(record) != _column_types(collected[0]):
                raise mismatch_error(_column_types(collected[0]), _column_types(record))
            add = functools.partial(digester.add, shard=record.shard, fields=record.fields)
            staging.consume(record, None if contents.digest else add)
        digested = {k: v for k, v in collected[0].fields.items() if k not in contents.undigested}
        return collected, contents.digest or digester.finish(digested)


def _column_types(record: ShardRecord) -> list[tuple[Any, ...]]:
    return [(name, entry["shape"], entry["dtype"]) for name, entry in record.fields.items()]


def _manifest_body(contents: Contents, records: Sequence[ShardRecord]) -> Manifest:
    """Describes the rows for the manifest. Raises DataError if some have faults that may not be skipped."""
    size = 0
    faults: dict[int, str] = {}
    for record in records:
        faults |= {size + row: fault for row, fault in record.faults}
        size += record.shard["rows"]
    contents.check_faults(faults)
    fields = {}
    for name, entry in records[0].fields.items():
        extremes = [bound for record in records for bound in record.fields[name].get("bounds", ())]
        fields[name] = entry | ({"bounds": [min(extremes), max(extremes)]} if extremes else {})
    return {
        **description_of(contents),
        "skipped": {str(row): reason for row, reason in sorted({**contents.skipped, **faults}.items())},
        "size": size,
        "fields": fields,
        "shards": [record.shard for record in records],
    }


def description_of(contents: Contents) -> Manifest:
    """Returns the manifest's entries that say what the rows mean, such as their classes and their roles."""
    roles = {name: kind.role for name, kind in contents.roles.items() if name != "image"}
    optional = {
        "pixel_range": contents.pixel_range,
        "roles": roles,
        "label_column": contents.label_column,
        "labels_digest": contents.labels_digest,
        "category_ids": contents.category_ids,
    }
    return {
        "origin": contents.origin,
        "generated": contents.generated,
        "label_names": {field: list(names) for field, names in contents.label_names.items()},
        "num_classes": contents.num_classes,
        **{key: value for key, value in optional.items() if value},
        **({} if contents.group is None else {"group": contents.group}),
    }
