"""Writes a store, completely or not at all, while others may be reading or writing the same one.

Shards are named by their content, so new ones can lie beside the old. The manifest is written last, and that
single step replaces the store, both on a disk and in a bucket.
"""

import contextlib
import dataclasses
import functools
import heapq
import itertools
import logging
import math
import operator
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.hashing import digest_of
from input_pipeline.images.check import as_file
from input_pipeline.images.photo import PHOTO, mean_bytes, stacked, unstacked
from input_pipeline.io import buckets
from input_pipeline.io.files import TEMPORARY_FILES, StrPath, check_space, spread_rows
from input_pipeline.io.resources import in_threads, progress_bar, ranges
from input_pipeline.schema import DataError, Info, Rows
from input_pipeline.store.format import DATA_FILES, FORMAT_VERSION, MANIFEST, Manifest, as_text, is_manifest
from input_pipeline.store.shards import NO_STAMP, Chunk, Contents, Digester, Input, Piece, mismatch_error
from input_pipeline.store.staging import (
    LOCK,
    STAGING,
    ShardRecord,
    StagingDir,
    locked,
    locked_with_cleanup,
    remove_all_but,
)

MAX_SHARD_BYTES = 1 << 30

_TARGET_SHARDS = 32
_MIN_SHARD_BYTES, _MIN_SHARD_ROWS = 8 << 20, 1024  # A shard is large enough once it reaches either.
_ARRAY_SHARD_BYTES = 2 << 30  # Arrays are read fastest from one file.
_ROWS_PER_PIECE, _BYTES_PER_PIECE = 128, 4 << 20
_BYTES_PER_STRING = 256  # An estimate, for choosing the size of a piece.
_WRITERS_LOCK_DIR = ".writers"

ReadRows = Callable[[np.ndarray, Sequence[str]], Rows]  # Returns the named fields for some ids.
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
    """

    write: WriteShards = by_threads
    shard_arrays: bool = False


def check_holds_only_a_store(folder: Path) -> None:
    """Raises ValueError if writing a store to the folder could harm the user's files.

    Nothing of the user's is ever deleted from a bucket, so only a manifest.json of theirs is a problem there.
    """
    if buckets.address_of(folder):
        manifest = buckets.read_file(folder / MANIFEST)
        is_safe = manifest is None or b'"input_stamp"' in manifest
    else:
        try:
            is_safe = all(_belongs_to_a_store(folder / name) for name in buckets.names_in(folder))
        except NotADirectoryError:
            is_safe = not folder.exists()
    if not is_safe:
        raise ValueError(
            f"{buckets.shown(folder)} holds something other than a store. Choose a new or an empty folder."
        )


def _belongs_to_a_store(file: Path) -> bool:
    return any(map(file.match, (LOCK, STAGING, DATA_FILES, TEMPORARY_FILES))) or is_manifest(file)


def write_store(path: Path, name: str, source: Input, writers: Writers = Writers()) -> None:  # noqa: B008
    """Writes a store, and replaces any that is already there.

    A write that is killed or interrupted leaves its finished shards, and the next one resumes from them.

    Args:
        path: The store's folder, or the local stand-in for its address.
        name: The data set's name.
        source: What to write.
        writers: How to write the shards.

    Raises:
        DataError: If the input is empty or faulty, or the store would not fit on the disk.
    """
    is_remote = bool(buckets.address_of(path))
    # The readers of a bucket's store need its lock and must not wait long, so its writers use another.
    with locked_with_cleanup(path / _WRITERS_LOCK_DIR if is_remote else path):
        try:
            staging, manifest = _write_shards(path, name, source, writers)
            shards = {path / shard["file"] for shard in manifest["shards"]}
            if not is_remote:
                for file in shards:
                    (staging.folder / file.name).replace(file)
            with locked(path) if is_remote else contextlib.nullcontext():
                buckets.write_file(path / MANIFEST, as_text(manifest))
                remove_all_but(path, shards)
        except Exception as error:
            if not isinstance(error, WorkerError):
                shutil.rmtree(path / STAGING, ignore_errors=True)
            raise
        staging.clear()


def _write_shards(path: Path, name: str, source: Input, writers: Writers) -> tuple[StagingDir, Manifest]:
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
    staging = StagingDir(buckets.shown(path), digest_of(stamp, contents.size, pieces_per_shard)[:16])
    staging.folder.mkdir(exist_ok=True)
    finished = [record for record in staging.finished() if _is_reusable(record, contents)]
    staging.keep_only(finished)
    rows_done = sum(record.shard["rows"] for record in finished)
    if finished:
        _log.info("Resuming from %d finished shard(s), which hold %d examples.", len(finished), rows_done)

    # A bucket's shards pass through the local disk one at a time.
    rows_on_disk = min(rows_per_shard if buckets.address_of(path) else math.inf, contents.size - rows_done)
    needed = round(expected_bytes * rows_on_disk / contents.size)
    check_space(path, needed, f"The store {staging.address}", has_photos=contents.bytes_per_photo is not None)

    all_pieces: Iterable[Piece] = itertools.chain([_CachedPiece(first, chunk)], pieces)
    numbered = ((index // pieces_per_shard, piece) for index, piece in enumerate(all_pieces))
    shards_done = {record.number for record in finished}
    remaining = ((number, piece) for number, piece in numbered if number not in shards_done)
    with progress_bar(contents.activity, contents.size, initial=rows_done) as bar:
        written = writers.write(staging, remaining, bar.update)
        records, digest = _collect(staging, heapq.merge(finished, written), contents)
    header = {"version": FORMAT_VERSION, "name": name, "input_stamp": source.stamp, "digest": digest}
    return staging, header | _manifest_body(contents, records)


def _is_reusable(record: ShardRecord, contents: Contents) -> bool:
    """Returns False for a shard whose faults would fail the store, because they may have been temporary."""
    with contextlib.suppress(DataError):
        contents.check_faults(dict(record.faults))
        return True
    return False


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
    if not (writers.shard_arrays or any(rows.dtype == PHOTO for rows in first.rows.values())):
        return _ARRAY_SHARD_BYTES / row_bytes
    min_rows = min(_MIN_SHARD_BYTES / row_bytes, _MIN_SHARD_ROWS)
    return min(max(size / _TARGET_SHARDS, min_rows), MAX_SHARD_BYTES / row_bytes)


def _collect(
    staging: StagingDir, records: Iterable[ShardRecord], contents: Contents
) -> tuple[list[ShardRecord], str]:
    """Returns all the records, and the digest. Unless that is known, it hashes each shard as it arrives."""
    collected: list[ShardRecord] = []
    with tempfile.TemporaryFile(dir=staging.folder) as scratch:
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
    roles = {name: kind.role for name, kind in contents.roles.items() if name != "image"}
    optional = {"pixel_range": contents.pixel_range, "roles": roles, "label_column": contents.label_column}
    return {
        "origin": contents.origin,
        "generated": contents.generated,
        "skipped": {str(row): reason for row, reason in sorted({**contents.skipped, **faults}.items())},
        "label_names": {field: list(names) for field, names in contents.label_names.items()},
        "size": size,
        "num_classes": contents.num_classes,
        **{key: value for key, value in optional.items() if value},
        **({} if contents.group is None else {"group": contents.group}),
        "fields": fields,
        "shards": [record.shard for record in records],
    }


def save_rows(path: StrPath, read: ReadRows, size: int, info: Info, digest: str, rows_at_once: int) -> None:
    """Saves a source's rows as a self-contained store at `path`. The other arguments are those of `copy_of`.

    Raises:
        ValueError: If the folder holds other files, or a field cannot be stored.
        DataError: If writing fails.
    """
    folder = buckets.local_path(path)
    check_holds_only_a_store(folder)
    contents = copy_of(read, size, info, digest, rows_at_once)
    # The pieces run one at a time in this thread, because a user's own object may not be thread-safe.
    serial = Writers(functools.partial(by_threads, run=functools.partial(map, operator.call)))
    try:
        write_store(folder, info.name, Input(NO_STAMP, lambda: contents), serial)
    except OSError as error:
        raise DataError(f"Could not save to {path}: {error}. Free some space, or save elsewhere.") from error


def copy_of(read: ReadRows, size: int, info: Info, digest: str, rows_at_once: int) -> Contents:
    """Returns the contents of a store that is a copy of a source.

    Args:
        read: The source's `read` method.
        size: Its number of rows.
        info: Its description.
        digest: Its digest, which the copy keeps.
        rows_at_once: The most rows to ask `read` for in one call.

    Raises:
        ValueError: If a field holds something other than numbers or single strings.
    """
    for name, field in info.fields.items():
        if field.dtype.kind in "OV" or (field.dtype.kind in "SU" and field.shape):
            raise ValueError(
                f"A store holds numbers and single strings, but {name!r} is {field}. Convert it."
            )
    copy = functools.partial(_copy_rows, read, info.is_user_object)
    per_piece = min(rows_at_once, _rows_per_piece(info))
    bytes_per_photo = None
    if info.encoded:
        bytes_per_photo = mean_bytes(copy(["image"], spread_rows(size)[:per_piece]).rows["image"])
    return Contents(
        (functools.partial(copy, list(info.fields), ids) for ids in ranges(size, per_piece)),
        size,
        info.label_names,
        info.origin,
        activity="Saving",
        generated=info.generated,
        num_classes=info.num_classes,
        digest=digest,
        bytes_per_photo=bytes_per_photo,
        pixel_range=info.pixel_range,
        roles=info.kinds,
        label_column=info.label_column,
        group=info.group,
    )


def _rows_per_piece(info: Info) -> int:
    if info.encoded or info.is_user_object:
        return _ROWS_PER_PIECE
    row_bytes = sum(field.nbytes or _BYTES_PER_STRING for field in info.fields.values())
    return max(_BYTES_PER_PIECE // row_bytes, _ROWS_PER_PIECE)


def _copy_rows(read: ReadRows, is_user_object: bool, fields: Sequence[str], ids: range) -> Chunk:
    rows = read(np.arange(ids.start, ids.stop, ids.step), fields)
    if is_user_object:  # Its photos are unchecked, and may be bare pixels.
        rows = rows | {k: stacked(map(as_file, unstacked(v))) for k, v in rows.items() if v.dtype == PHOTO}
    return Chunk(rows)
