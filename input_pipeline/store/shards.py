"""Describes what goes into a store, writes it as shards, and computes the store's digest.

A format gives an `Input`. Reading that gives `Contents`, which lists pieces, and running a piece gives a
`Chunk` of rows. A shard is one file with some consecutive rows of every column, followed by their checksums.
"""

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
from input_pipeline.images.photo import PHOTO, forms_of, mean_bytes
from input_pipeline.schema import (
    DataError,
    Field,
    Kind,
    PerBoxField,
    Range,
    Rows,
    TextListField,
    dtype_name,
    fields_of,
    is_extension,
    text_lists,
)
from input_pipeline.store.columns import CHECKSUM_DTYPE, FORM, PATH, checksum, photo_columns, text_list_blob
from input_pipeline.store.format import ARRAYS, BLOB_KINDS, END_DTYPE, TEXTS, is_blob, rows_per_range

NO_STAMP = "saved"  # The stamp of an input that can change without anyone noticing.

_ALIGNMENT = 64
_BYTES_PER_COPY = 4 << 20
_BYTES_PER_HASH_UPDATE = 1 << 20


class Chunk(NamedTuple):
    """Some consecutive rows.

    Attributes:
        rows: The values of each field.
        faults: Why a row could not be read, by its index in this chunk. Such a row stays as a placeholder,
            so that slices of the split fall where the publisher's do.
    """

    rows: Rows
    faults: Mapping[int, str] = {}

    @property
    def size(self) -> int:
        return len(next(iter(self.rows.values())))


# A piece can be pickled and shares nothing with others, so any thread or process may run it, even twice.
Piece = Callable[[], Chunk]


@dataclasses.dataclass(frozen=True)
class Contents:
    """Everything that goes into a store. The attributes that are not listed here are those of `Info`.

    Attributes:
        pieces: Functions that make the rows, in order. Only a few run at once, so a store may exceed memory.
        size: The total number of rows.
        activity: The title of the progress bar.
        check_faults: Gets every fault at the end, and raises DataError unless those rows may be skipped.
        skipped: The rows that are known in advance to be left out, each with the reason.
        num_classes: The number of classes, where they have no names.
        digest: The digest, if it is already known. A copy keeps the digest of its source.
        labels_digest: The `labels_digest` of the source that is being copied.
        bytes_per_photo: The mean size of the stored photos, if those of the first piece are not typical.
        roles: The kinds of the fields other than "image".
        undigested: Fields to leave out of the digest, so that adding or editing them keeps saved positions.
    """

    pieces: Iterable[Piece]
    size: int
    label_names: Mapping[str, Sequence[str]]
    origin: str
    activity: str = "Preparing"
    check_faults: Callable[[Mapping[int, str]], None] = lambda _: None
    skipped: Mapping[int, str] = dataclasses.field(default_factory=dict)
    generated: bool = False
    num_classes: int | None = None
    digest: str | None = None
    labels_digest: str | None = None
    bytes_per_photo: float | None = None
    pixel_range: Range | None = None
    roles: Mapping[str, Kind] = dataclasses.field(default_factory=dict)
    label_column: str | None = None
    group: str | None = None
    undigested: Sequence[str] = ()
    category_ids: Sequence[int | str] | None = None

    def expected_bytes(self, first: Rows) -> int:
        """Estimates the store's size from the rows of its first piece. Text is too small to count."""
        row_bytes = 0.0
        for name, rows in first.items():
            if rows.dtype == PHOTO:
                known = self.bytes_per_photo if name == "image" else None
                row_bytes += known or mean_bytes(rows)
            elif rows.dtype.kind not in "OSU":
                row_bytes += rows[:1].nbytes
        return round(row_bytes * self.size)


@dataclasses.dataclass(frozen=True)
class Input:
    """The input from which a store is made.

    Attributes:
        stamp: A value that is cheap to compute and changes whenever the input does, or `NO_STAMP`.
        read: Returns the contents. It is called only if the store must be written.
    """

    stamp: str
    read: Callable[[], Contents]


def matches_its_name(file: Path, name: str) -> bool:
    """Returns whether a file has the content of the shard with this name."""
    with file.open("rb") as handle:
        return name.endswith(_name_suffix(handle))


def _name_suffix(file: Any) -> str:
    """Returns the end of a shard's name, which is the hash of its content.

    That way a reader that races with a rebuild cannot pair an old manifest with new data.
    """
    file.seek(0)
    return f"-{hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()}.bin"


def write_shard(file: Path, number: int, chunks: Iterable[Rows]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Writes rows as one shard.

    Args:
        file: Where to write it.
        number: The shard's index in the store.
        chunks: The rows, in order.

    Returns:
        The manifest's entry for the shard, with the name that the file should get, and those for its columns.

    Raises:
        ValueError: If a store cannot hold one of the fields.
        DataError: If the chunks differ in their fields, shapes or dtypes.
    """
    rows = 0
    writers: dict[str, _Writer] = {}
    with contextlib.ExitStack() as stack:
        shard = stack.enter_context(file.open("w+b"))
        for chunk in map(_split_photo_columns, chunks):
            fields = fields_of(chunk)
            if not writers:
                first_fields = fields
                for name, field in fields.items():
                    # The first column is the largest, so it goes straight into the shard and is not copied.
                    spool = stack.enter_context(tempfile.TemporaryFile(dir=file.parent)) if writers else shard
                    writers[name] = _Writer(spool, name, field)
            if fields != first_fields:
                raise mismatch_error(first_fields, fields)
            for name, writer in writers.items():
                writer.append(chunk[name])
            rows += len(next(iter(chunk.values())))
        sections = [section for writer in writers.values() for section in writer.finish(shard, rows)]
        table = np.array([x for section in sections for x in section.checksums(shard)], CHECKSUM_DTYPE)
        checks = [_pad_to_alignment(shard), shard.write(table.tobytes()), checksum(table)]
        extents = [[section.offset, section.length, section.rows_per_range] for section in sections]
        entry = {"rows": rows, "bytes": shard.tell(), "sections": extents, "checks": checks}
        columns = {name: writer.entry() for name, writer in writers.items()}
        return {"file": f"{number}{_name_suffix(shard)}", **entry}, columns


def mismatch_error(first: object, later: object) -> DataError:
    """Builds the error for rows whose fields differ from those of the first rows."""
    return DataError(
        f"The examples change form: from {first} to {later}. Give all the same fields, shapes and dtypes."
    )


def check_storable(name: str, field: Field) -> None:
    """Raises ValueError for a field that a store would not give back as it is, such as one of records."""
    is_opaque = field.dtype.kind == "V" and not is_extension(field.dtype)
    if is_opaque or (field.dtype.kind in "OSTU" and field.shape):
        raise unstorable_error(name, field)


def unstorable_error(name: str, field: Field) -> ValueError:
    """Builds the error for a field that a store cannot hold."""
    return ValueError(
        f"A store holds numbers, single strings and lists of strings, but {name!r} is {field}. Convert it."
    )


def _split_photo_columns(rows: Rows) -> Rows:
    """Replaces each field of photos with its three stored columns. Those of "image" come first."""
    columns: Rows = {}
    for name in sorted(rows, key=lambda name: name != "image" or rows[name].dtype != PHOTO):
        values = rows[name]
        if values.dtype == PHOTO:
            parts = values["data"], forms_of(values), values["path"]
            columns |= zip(photo_columns(name), parts, strict=True)
        else:
            columns[name] = values
    return columns


def _pad_to_alignment(file: IO[bytes]) -> int:
    """Pads the end of the file with zeros, and returns the offset at which the next section starts."""
    file.write(bytes(-file.seek(0, 2) % _ALIGNMENT))
    return file.tell()


class _WrittenSection:
    """A section that is in the shard. `ends` has the end offset of each row, if the rows differ in length."""

    def __init__(self, offset: int, length: int, rows: int, ends: np.ndarray | None = None) -> None:
        self.offset, self.length = offset, length
        self.rows_per_range = step = rows_per_range(length, rows)
        stop_rows = np.arange(step, rows + step, step).clip(max=rows)
        self._range_stops = stop_rows * (length // rows) if ends is None else ends[stop_rows - 1]

    def checksums(self, shard: IO[bytes]) -> Iterator[int]:
        shard.seek(self.offset)
        return map(checksum, map(shard.read, np.diff(self._range_stops, prepend=0).tolist()))


class _Writer:
    """Writes one column of a shard to `file`, and tracks its bounds: of integers, sizes or box counts."""

    def __init__(self, file: IO[bytes], name: str, field: Field) -> None:
        check_storable(name, field)
        self._file, self._name, self._field = file, name, field
        self._blob_lengths: list[np.ndarray] = []
        self._extremes: list[Any] = []

    def append(self, rows: np.ndarray) -> None:
        if self._name.endswith(FORM):
            sizes = rows[rows[:, 0] > 0, :2].tolist()  # A skipped file has no size.
            self._extremes += [min(sizes), max(sizes)] if sizes else []
        elif isinstance(self._field, PerBoxField):
            self._extremes += [min(map(len, rows)), max(map(len, rows))]
        elif rows.dtype.kind in "iu" and 0 < rows.size == len(rows):
            self._extremes += [int(rows.min()), int(rows.max())]
        if rows.dtype.kind in BLOB_KINDS.values():
            blobs = self._as_blobs(rows)
            self._blob_lengths.append(np.array([len(blob) for blob in blobs], END_DTYPE))
            self._file.writelines(blobs)
        else:  # The view is needed because Python's buffers have no code for bfloat16.
            self._file.write(np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data)

    def _as_blobs(self, rows: np.ndarray) -> list[Any]:
        if isinstance(self._field, TextListField):
            return list(map(text_list_blob, text_lists(self._name, rows)))
        if isinstance(self._field, PerBoxField):
            return [values.tobytes() for values in rows]
        if rows.dtype.kind == "U":
            return [text.encode(errors="surrogateescape") for text in rows.tolist()]
        return rows.tolist()

    def finish(self, shard: IO[bytes], rows: int) -> Iterator[_WrittenSection]:
        """Appends the column's one or two sections to the shard, and yields each."""
        offset, length = 0, self._file.tell()
        if self._file is not shard:
            offset = _pad_to_alignment(shard)
            self._file.seek(0)
            shutil.copyfileobj(self._file, shard, _BYTES_PER_COPY)
        ends = np.concatenate(self._blob_lengths).cumsum(dtype=END_DTYPE) if self._blob_lengths else None
        yield _WrittenSection(offset, length, rows, ends)
        if ends is not None:
            yield _WrittenSection(_pad_to_alignment(shard), shard.write(ends.tobytes()), rows)

    def entry(self) -> dict[str, Any]:
        """Returns the column's entry for the manifest."""
        blob_dtypes = {kind: name for name, kind in BLOB_KINDS.items()}
        dtype = blob_dtypes.get(self._field.dtype.kind, dtype_name(self._field.dtype))
        if isinstance(self._field, TextListField):
            dtype = TEXTS
        bounds = {"bounds": [min(self._extremes), max(self._extremes)]} if self._extremes else {}
        if isinstance(self._field, PerBoxField):
            return {"shape": list(self._field.shape), "dtype": ARRAYS, "item": dtype, **bounds}
        return {"shape": list(self._field.shape), "dtype": dtype, **bounds}


class Digester:
    """Computes a store's digest from its shards, which must be added in order.

    It hashes each column as if it were one file, so the digest does not depend on how the rows are sharded.

    Args:
        scratch: An empty file. It holds the end offsets of blobs, which are hashed after all of the blobs.
    """

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._hashers: dict[str, Any] = collections.defaultdict(hashlib.sha256)
        self._bytes_hashed: dict[str, int] = collections.defaultdict(int)
        self._ends: list[tuple[str, int, int]] = []  # A column's name, and an offset and length in scratch.

    def add(self, file: Path, shard: Mapping[str, Any], fields: Mapping[str, Any]) -> None:
        """Hashes the next shard. `shard` and `fields` are the entries that `write_shard` returned."""
        sections = iter(shard["sections"])
        with file.open("rb") as handle:
            for name, entry in fields.items():
                offset, length, _ = next(sections)
                self._hash(name, handle, offset, length)
                if is_blob(entry):
                    start, size, _ = next(sections)
                    handle.seek(start)
                    ends = np.frombuffer(handle.read(size), END_DTYPE) + self._bytes_hashed[name]
                    self._ends.append((name, self._scratch.tell(), size))
                    self._scratch.write(ends.tobytes())
                self._bytes_hashed[name] += length

    def finish(self, fields: Mapping[str, Any]) -> str:
        """Returns the digest of these columns. Photos' paths are left out, so moving a folder keeps it."""
        for name, offset, length in self._ends:
            self._hash(name, self._scratch, offset, length)
        kept = {name: entry for name, entry in fields.items() if not name.endswith(PATH)}
        return digest_of({k: (v["shape"], v["dtype"], self._hashers[k].hexdigest()) for k, v in kept.items()})

    def _hash(self, name: str, file: IO[bytes], offset: int, length: int) -> None:
        file.seek(offset)
        for done in range(0, length, _BYTES_PER_HASH_UPDATE):
            self._hashers[name].update(file.read(min(length - done, _BYTES_PER_HASH_UPDATE)))
