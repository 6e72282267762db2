"""A store's digest, from its shards. It is that of version 1's files, so it does not depend on the cut."""

import collections
import contextlib
import dataclasses
import hashlib
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash

from input_pipeline.hashing import digest_of
from input_pipeline.images.photo import PHOTO, mean_bytes
from input_pipeline.schema import (
    DataError,
    Field,
    Kind,
    Range,
    Rows,
    fields_of,
)
from input_pipeline.store.columns import FORM, PATH, PhotoColumn, photo_columns
from input_pipeline.store.format import BLOB_KINDS, CHECK, END, is_blob, rows_per_range

# What goes into a store: pieces that are made apart from one another, and written in order.


NO_STAMP = "saved"  # of an input that may differ from one time to the next, unnoticed


class Chunk(NamedTuple):
    """Consecutive rows. One with a fault only holds a place, so that slices fall where the publisher's do."""

    rows: Rows
    faults: Mapping[int, str] = {}  # by the row's place in this chunk

    @property
    def size(self) -> int:
        return len(next(iter(self.rows.values())))


# It shares nothing with other pieces, and pickles, so any thread or process may run it, or run it again.
Piece = Callable[[], Chunk]


@dataclasses.dataclass(frozen=True)
class Contents:
    """Only a few pieces are held at once, so a store may be larger than memory."""

    pieces: Iterable[Piece]
    size: int
    label_names: Mapping[str, Sequence[str]]
    origin: str
    activity: str = "Preparing"  # the progress bar's title
    # Given every fault at the end, it raises unless those rows may be left out.
    check_faults: Callable[[Mapping[int, str]], None] = lambda _: None
    skipped: Mapping[int, str] = dataclasses.field(default_factory=dict)  # rows known ahead to be left out
    generated: bool = False
    num_classes: int | None = None  # where the classes have no names
    digest: str | None = None  # a copy keeps its source's
    # The mean of its stored photos, where the first piece's are no fair sample.
    bytes_per_photo: float | None = None
    pixel_range: Range | None = None
    roles: Mapping[str, Kind] = dataclasses.field(default_factory=dict)  # of other fields than "image"
    label_column: str | None = None
    group: str | None = None
    undigested: Sequence[str] = ()  # fields that may be added or edited without ending saved positions

    def expected_bytes(self, first: Rows) -> int:
        """About what the store will take, judged by its first piece. Text is too small to count."""
        row = 0.0
        for name, rows in first.items():
            if rows.dtype == PHOTO:
                row += (name == "image" and self.bytes_per_photo) or mean_bytes(rows)
            elif rows.dtype.kind not in "OSU":
                row += rows[:1].nbytes
        return round(row * self.size)


@dataclasses.dataclass(frozen=True)
class Input:
    """A store's input: `stamp` is cheap to take and changes when the input does."""

    stamp: str  # or NO_STAMP
    read: Callable[[], Contents]


# A shard: some consecutive rows of every column, in one file that ends in its ranges' checksums.


_ALIGNMENT, _BYTES_PER_READ = 64, 4 << 20


def checksum(data: Any, seed: int = 0) -> int:
    return xxhash.xxh3_64_intdigest(data, seed) & 0xFFFFFFFF


def is_intact(file: Path, entry: Mapping[str, Any]) -> bool:
    """Whether a file of either version is as it was written."""
    with file.open("rb") as handle:
        if "sha256" in entry:
            return hashlib.file_digest(handle, "sha256").hexdigest() == entry["sha256"]
        return entry["file"].endswith(_ending(handle))


def _ending(file: Any) -> str:
    """Named by content, so a reader racing a rebuild cannot pair an old manifest with new data."""
    file.seek(0)
    return f"-{hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()}.bin"


def write_shard(file: Path, number: int, chunks: Iterable[Rows]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns its entry for the manifest, with the name that it should get, and its columns' entries."""
    rows, writers = 0, dict[str, _Writer]()
    with contextlib.ExitStack() as stack:
        shard = stack.enter_context(file.open("w+b"))
        for chunk in map(_with_photos_apart, chunks):
            fields = fields_of(chunk)
            for name, field in () if writers else fields.items():  # the first, and largest, is not copied
                spool = stack.enter_context(tempfile.TemporaryFile(dir=file.parent)) if writers else shard
                writers[name] = _Writer(spool, field, is_form=name.endswith(FORM))
            if fields != (first := {name: writer.field for name, writer in writers.items()}):
                raise changed_form(first, fields)
            for name, writer in writers.items():
                writer.append(chunk[name])
            rows += len(next(iter(chunk.values())))
        placed = [section for writer in writers.values() for section in writer.join(shard, rows)]
        table = np.array([x for place, stops in placed for x in _checks(shard, place[0], stops)], CHECK)
        checks = [_aligned_end(shard), shard.write(table.tobytes()), checksum(table)]
        entry = {"rows": rows, "bytes": shard.tell(), "sections": [x for x, _ in placed], "checks": checks}
        return {"file": f"{number}{_ending(shard)}", **entry}, {k: v.entry() for k, v in writers.items()}


def changed_form(first: object, later: object) -> DataError:
    return DataError(f"The examples change form: from {first} to {later}.")


def _with_photos_apart(rows: Rows) -> Rows:
    """The image's come first."""
    parts: Rows = {}
    for name in sorted(rows, key=lambda name: name != "image" or rows[name].dtype != PHOTO):
        if (values := rows[name]).dtype == PHOTO:
            own = values["data"], PhotoColumn.forms_of(values), values["path"]
            parts |= zip(photo_columns(name), own, strict=True)
        else:
            parts[name] = values
    return parts


def _aligned_end(file: IO[bytes]) -> int:
    file.write(bytes(-file.seek(0, 2) % _ALIGNMENT))
    return file.tell()


def _checks(file: IO[bytes], offset: int, stops: np.ndarray) -> Iterator[int]:
    file.seek(offset)
    return map(checksum, map(file.read, np.diff(stops, prepend=0).tolist()))


class _Writer:
    def __init__(self, file: IO[bytes], field: Field, *, is_form: bool) -> None:
        self.field, self._file, self._is_form = field, file, is_form
        self._lengths, self._extremes = list[np.ndarray](), list[Any]()

    def append(self, rows: np.ndarray) -> None:
        if self._is_form:
            sizes = rows[rows[:, 0] > 0, :2].tolist()  # a skipped file has no size
            self._extremes += [min(sizes), max(sizes)] if sizes else []
        elif rows.dtype.kind in "iu" and 0 < rows.size == len(rows):
            self._extremes += [int(rows.min()), int(rows.max())]
        if rows.dtype.kind == "U":
            rows = np.char.encode(rows, errors="surrogateescape")
        rows = rows.astype(object) if rows.dtype.kind == "S" else rows
        if rows.dtype.hasobject:
            self._lengths.append(np.array([len(blob) for blob in rows], END))
        self._file.writelines(rows if rows.dtype.hasobject else [np.ascontiguousarray(rows).data])

    def join(self, shard: IO[bytes], rows: int) -> Iterator[tuple[list[int], np.ndarray]]:
        """Adds its sections to the shard. It gives each one's place, and where its ranges stop."""
        offset, length = 0, self._file.tell()
        if self._file is not shard:
            offset = _aligned_end(shard)
            self._file.seek(0)
            shutil.copyfileobj(self._file, shard, _BYTES_PER_READ)
        ends = np.concatenate(self._lengths).cumsum(dtype=END) if self._lengths else None
        yield _section(offset, length, rows, ends)
        if ends is not None:
            yield _section(_aligned_end(shard), shard.write(ends.tobytes()), rows, None)

    def entry(self) -> dict[str, Any]:
        names = {kind: name for name, kind in BLOB_KINDS.items()}
        dtype = names.get(self.field.dtype.kind, self.field.dtype.str)
        bounds = {"bounds": [min(self._extremes), max(self._extremes)]} if self._extremes else {}
        return {"shape": list(self.field.shape), "dtype": dtype, **bounds}


def _section(offset: int, length: int, rows: int, ends: np.ndarray | None) -> tuple[list[int], np.ndarray]:
    step = rows_per_range(length, rows)
    counts = np.arange(step, rows + step, step).clip(max=rows)
    return [offset, length, step], counts * (length // rows) if ends is None else ends[counts - 1]


# A store's digest, from its shards. It is that of version 1's files, so it does not depend on the cut.


_DIGESTING_BYTES_PER_READ = 1 << 20


class Digester:
    """Give it each shard in turn. `scratch` is an empty file for the ends of blobs, which go last."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch, self._hashers = scratch, collections.defaultdict[str, Any](hashlib.sha256)
        self._totals, self._ends = collections.Counter[str](), list[tuple[str, int, int]]()

    def add(self, file: Path, shard: Mapping[str, Any], fields: Mapping[str, Any]) -> None:
        sections = iter(shard["sections"])
        with file.open("rb") as handle:
            for name, field in fields.items():
                offset, length, _ = next(sections)
                self._hash(name, handle, offset, length)
                if is_blob(field):
                    start, size, _ = next(sections)
                    handle.seek(start)
                    self._ends.append((name, self._scratch.tell(), size))
                    self._scratch.write(
                        (np.frombuffer(handle.read(size), END) + self._totals[name]).tobytes()
                    )
                self._totals[name] += length

    def _hash(self, name: str, file: IO[bytes], offset: int, length: int) -> None:
        file.seek(offset)
        for done in range(0, length, _DIGESTING_BYTES_PER_READ):
            self._hashers[name].update(file.read(min(length - done, _DIGESTING_BYTES_PER_READ)))

    def finish(self, fields: Mapping[str, Any]) -> str:
        """A photo's path is not its content: a folder that has moved keeps its digest."""
        for name, offset, length in self._ends:
            self._hash(name, self._scratch, offset, length)
        kept = {name: field for name, field in fields.items() if not name.endswith(PATH)}
        return digest_of({k: (v["shape"], v["dtype"], self._hashers[k].hexdigest()) for k, v in kept.items()})
