"""Writing any rows out as a store that stands alone."""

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
from input_pipeline.io.files import UNFINISHED, StrPath, check_room, spread_rows
from input_pipeline.io.resources import in_threads, progress_bar, ranges
from input_pipeline.schema import DataError, Info, Rows
from input_pipeline.store.format import DATA_FILES, FORMAT_VERSION, MANIFEST, Manifest, as_text, is_manifest
from input_pipeline.store.shards import NO_STAMP, Chunk, Contents, Digester, Input, Piece, changed_form
from input_pipeline.store.staging import (
    LOCK,
    WORKSHOP,
    Receipt,
    Workshop,
    locked,
    locked_leaving_no_trace,
    remove_all_but,
)

# Writing a store, whole or not at all, while others read or write the same one.
#
# Shards are named by their content, so new ones can lie beside the old. The manifest goes in last,
# and that one step replaces the store, on a disk as in a bucket.


_SHARDS_WANTED, MOST_SHARD_BYTES = 32, 1 << 30
_FEWEST_SHARD_BYTES, _ROWS_THAT_WILL_DO = 8 << 20, 1024
_ARRAY_SHARD_BYTES = 2 << 30  # arrays are read fastest from one file
_WRITERS = ".writers"

_log = logging.getLogger(__name__)

# Given the pieces that are left, each with its shard's number, it writes those shards and yields their
# receipts in order. The last argument takes each count of rows that are done.
WriteShards = Callable[[Workshop, Iterable[tuple[int, Piece]], Callable[[int], object]], Iterator[Receipt]]


def by_threads(
    workshop: Workshop,
    pieces: Iterable[tuple[int, Piece]],
    done: Callable[[int], object],
    run: Any = in_threads,
) -> Iterator[Receipt]:
    def counted(numbered: tuple[int, Chunk]) -> Chunk:
        done(numbered[1].size)
        return numbered[1]

    chunks = run(functools.partial(lambda n, piece: (n, piece()), *pair) for pair in pieces)
    for number, own in itertools.groupby(chunks, key=lambda numbered: numbered[0]):
        yield workshop.write(number, map(counted, own))


class Writers(NamedTuple):
    write: WriteShards = by_threads
    cuts_arrays: bool = False  # into as many shards as photos, for the sake of many writers or of a restart


def check_holds_only_a_store(folder: Path) -> None:
    """No file of the user's is deleted from a bucket, so there only their manifest.json is in the way."""
    if buckets.address_of(folder):
        theirs = buckets.read_file(folder / MANIFEST)
        is_free = theirs is None or b'"input_stamp"' in theirs
    else:
        try:
            is_free = all(_belongs_to_a_store(folder / name) for name in buckets.names_in(folder))
        except NotADirectoryError:
            is_free = not folder.exists()
    if not is_free:
        raise ValueError(
            f"{buckets.shown(folder)} holds something other than a store. Choose a new or an empty folder."
        )


def _belongs_to_a_store(file: Path) -> bool:
    return any(map(file.match, (LOCK, WORKSHOP, DATA_FILES, UNFINISHED))) or is_manifest(file)


def write_store(path: Path, name: str, found: Input, writers: Writers = Writers()) -> None:  # noqa: B008
    """One that is killed or interrupted leaves its finished shards, and the next goes on from those."""
    is_remote = bool(buckets.address_of(path))  # if so its readers need its lock, and must not wait long
    with locked_leaving_no_trace(path / _WRITERS if is_remote else path):
        try:
            workshop, manifest = _write_shards(path, name, found, writers)
            shards = {path / shard["file"] for shard in manifest["shards"]}
            with locked(path) if is_remote else contextlib.nullcontext():
                for file in () if is_remote else shards:
                    (workshop.folder / file.name).replace(file)
                buckets.write_file(path / MANIFEST, as_text(manifest))
                remove_all_but(path, shards)
        except Exception as error:
            if not isinstance(error, WritersError):
                shutil.rmtree(path / WORKSHOP, ignore_errors=True)
            raise
        workshop.clear()


class WritersError(DataError):
    """Other machines failed, and what they had finished is kept."""


def _write_shards(path: Path, name: str, found: Input, writers: Writers) -> tuple[Workshop, Manifest]:
    contents = found.read()
    first = next(pieces := iter(contents.pieces), None)
    if not (first and (chunk := first()).size):
        raise DataError("The input holds no examples. Check that its files are whole.")
    expected = contents.expected_bytes(chunk.rows)
    rows_per_shard = _rows_per_shard(chunk, contents.size, expected, writers)
    per_shard = math.ceil(rows_per_shard / chunk.size)
    plan = digest_of(uuid.uuid4().hex if found.stamp == NO_STAMP else found.stamp, contents.size, per_shard)[
        :16
    ]
    (workshop := Workshop(buckets.shown(path), plan)).folder.mkdir(exist_ok=True)
    workshop.keep_only(finished := [x for x in workshop.finished() if _will_do(x, contents)])
    done, numbers = sum(x.shard["rows"] for x in finished), {x.number for x in finished}
    if finished:
        _log.info("Going on from %d finished shard(s), which hold %d examples.", len(finished), done)
    held = min(rows_per_shard if buckets.address_of(path) else math.inf, contents.size - done)
    what, has_photos = f"The store {buckets.shown(path)}", contents.bytes_per_photo is not None
    check_room(path, round(expected * held / contents.size), what, has_photos=has_photos)
    every: Iterable[Piece] = itertools.chain([_Made(first, chunk)], pieces)
    left = ((number // per_shard, piece) for number, piece in enumerate(every))
    with progress_bar(contents.activity, contents.size, initial=done) as bar:
        written = writers.write(workshop, (pair for pair in left if pair[0] not in numbers), bar.update)
        receipts, digest = _gathered(workshop, heapq.merge(finished, written), contents)
    about = {"version": FORMAT_VERSION, "name": name, "input_stamp": found.stamp, "digest": digest}
    return workshop, about | _described(contents, receipts)


def _will_do(receipt: Receipt, contents: Contents) -> bool:
    """Faults that would fail the store may have passed since, so their shard is written again."""
    with contextlib.suppress(DataError):
        contents.check_faults(dict(receipt.faults))
        return True
    return False


@dataclasses.dataclass(frozen=True)
class _Made:
    """A piece that has been run. Another process runs it again, as its rows may be views of this one's."""

    piece: Piece
    chunk: Chunk

    def __call__(self) -> Chunk:
        return self.chunk

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.piece,)


def _rows_per_shard(first: Chunk, size: int, expected: int, writers: Writers) -> float:
    row_bytes = max(expected / size, 1)
    if not (writers.cuts_arrays or any(rows.dtype == PHOTO for rows in first.rows.values())):
        return _ARRAY_SHARD_BYTES / row_bytes
    fewest = min(_FEWEST_SHARD_BYTES / row_bytes, _ROWS_THAT_WILL_DO)
    return min(max(size / _SHARDS_WANTED, fewest), MOST_SHARD_BYTES / row_bytes)


def _gathered(
    workshop: Workshop, receipts: Iterable[Receipt], contents: Contents
) -> tuple[list[Receipt], str]:
    """Returns the receipts and the digest. Unless that is known, it reads each shard as it comes."""
    digest = contents.digest
    gathered: list[Receipt] = []
    with tempfile.TemporaryFile(dir=workshop.folder) as scratch:
        digester = Digester(scratch)
        for receipt in receipts:
            gathered.append(receipt)
            if _forms(receipt) != _forms(gathered[0]):
                raise changed_form(_forms(gathered[0]), _forms(receipt))
            add = functools.partial(digester.add, shard=receipt.shard, fields=receipt.fields)
            workshop.use(receipt, None if digest else add)
        digested = {k: v for k, v in gathered[0].fields.items() if k not in contents.undigested}
        return gathered, digest or digester.finish(digested)


def _forms(receipt: Receipt) -> list[tuple[Any, ...]]:
    return [(name, entry["shape"], entry["dtype"]) for name, entry in receipt.fields.items()]


def _described(contents: Contents, receipts: Sequence[Receipt]) -> Manifest:
    """Raises if rows have faults that may not be passed over."""
    starts = list(itertools.accumulate((x.shard["rows"] for x in receipts), initial=0))
    faults = {
        start + row: fault for start, x in zip(starts, receipts, strict=False) for row, fault in x.faults
    }
    contents.check_faults(faults)
    fields = {}
    for name, entry in receipts[0].fields.items():
        extremes = [each for x in receipts for each in x.fields[name].get("bounds", ())]
        fields[name] = entry | ({"bounds": [min(extremes), max(extremes)]} if extremes else {})
    roles = {name: role.role for name, role in contents.roles.items() if name != "image"}
    optional = {"pixel_range": contents.pixel_range, "roles": roles, "label_column": contents.label_column}
    return {
        "origin": contents.origin,
        "generated": contents.generated,
        "skipped": {str(row): reason for row, reason in sorted({**contents.skipped, **faults}.items())},
        "label_names": {field: list(names) for field, names in contents.label_names.items()},
        "size": starts[-1],
        "num_classes": contents.num_classes,
        **{key: value for key, value in optional.items() if value},
        **({} if contents.group is None else {"group": contents.group}),
        "fields": fields,
        "shards": [receipt.shard for receipt in receipts],
    }


# Writing any rows out as a store that stands alone.


Read = Callable[[np.ndarray, Sequence[str]], Rows]

_ROWS_PER_PIECE, _BYTES_PER_PIECE, _TEXT_BYTES = 128, 4 << 20, 256
# A user's own object may not be thread-safe.
_IN_TURN = Writers(functools.partial(by_threads, run=functools.partial(map, operator.call)))


def save_rows(path: StrPath, read: Read, size: int, info: Info, digest: str, rows_at_once: int) -> None:
    check_holds_only_a_store(folder := buckets.local_path(path))
    contents = copy_of(read, size, info, digest, rows_at_once)
    try:
        write_store(folder, info.name, Input(NO_STAMP, lambda: contents), _IN_TURN)
    except OSError as error:
        raise DataError(f"Could not save to {path}: {error}. Free some space, or choose another.") from error


def copy_of(read: Read, size: int, info: Info, digest: str, rows_at_once: int) -> Contents:
    for name, field in info.fields.items():
        if field.dtype.kind in "OV" or (field.dtype.kind in "SU" and field.shape):
            raise ValueError(
                f"A store holds numbers and single strings, but {name!r} is {field}. Convert it."
            )
    copy, per_piece = (
        functools.partial(_copy, read, info.is_user_object),
        min(rows_at_once, _rows_per_piece(info)),
    )
    pieces = (functools.partial(copy, list(info.fields), ids) for ids in ranges(size, per_piece))
    about: Any = {"generated": info.generated, "num_classes": info.num_classes, "digest": digest}
    about |= {"pixel_range": info.pixel_range, "roles": info.kinds, "label_column": info.label_column}
    about["group"] = info.group
    if info.encoded:
        about["bytes_per_photo"] = mean_bytes(copy(["image"], spread_rows(size)[:per_piece]).rows["image"])
    return Contents(pieces, size, info.label_names, info.origin, "Saving", **about)


def _rows_per_piece(info: Info) -> int:
    if info.encoded or info.is_user_object:
        return _ROWS_PER_PIECE
    return max(
        _BYTES_PER_PIECE // sum(x.nbytes or _TEXT_BYTES for x in info.fields.values()), _ROWS_PER_PIECE
    )


def _copy(read: Read, in_place: bool, fields: Sequence[str], ids: range) -> Chunk:
    rows = read(np.arange(ids.start, ids.stop, ids.step), fields)
    photos = {
        k: stacked(map(as_file, unstacked(v))) for k, v in rows.items() if in_place and v.dtype == PHOTO
    }
    return Chunk(rows | photos)
