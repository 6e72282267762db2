"""Columns whose files are on this machine, and memory-mapped."""

import functools
import operator
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from input_pipeline.base.buffers import aligned_empty
from input_pipeline.base.schema import Field, Picked
from input_pipeline.stores.columns import BLOB, ArrayColumn, Column
from input_pipeline.stores.manifest import Layout, Section
from input_pipeline.stores.mapping import Hints, mapped, runs_of

_MOST_BYTES_JOINED = 64 << 20

Spans = tuple[np.ndarray, np.ndarray, np.ndarray]


class MappedFiles:
    """Raises ValueError if a file's length is not what the manifest says."""

    def __init__(self, folder: Path, layout: Layout) -> None:
        self._layout, self._files = layout, mapped([folder / entry["file"] for entry in layout.files])
        for entry, data in zip(layout.files, self._files, strict=True):
            if len(data) != entry["bytes"]:
                raise ValueError(f"{entry['file']} has {len(data):,} bytes, and not {entry['bytes']:,}")

    def array(self, section: Section, field: Field) -> Column:
        if len(section.files) > 1:
            return _ShardedColumn(self._files, self._layout, section, field)
        shape = (int(self._layout.first_rows[-1]), *field.shape)
        return MappedColumn(self._files[section.files[0]], shape, field.dtype, int(section.offsets[0]))

    def blobs(self, section: Section, ends: Column) -> Column:
        return _BlobColumn(self._files, self._layout, section, ends)


class MappedColumn(ArrayColumn):
    """Rows of one shape, which lie end to end in a file from `start` on."""

    def __init__(self, file: np.ndarray, shape: tuple[int, ...], dtype: np.dtype, start: int = 0) -> None:
        super().__init__(np.ndarray(shape, dtype, file, start))
        self._hints, self._start, self._row_bytes = Hints([file]), start, self.array[:1].nbytes

    def read(self, ids: np.ndarray) -> np.ndarray:
        self._hints.expect(ids, self._spans)
        return super().read(ids)

    def pick(self, ids: np.ndarray) -> np.ndarray | Picked:
        self._hints.expect(ids, self._spans)
        return super().pick(ids)

    def _spans(self, ids: np.ndarray) -> Spans:
        starts = self._start + ids * self._row_bytes
        return np.zeros_like(ids), starts, starts + self._row_bytes


class _ShardedColumn(Column):
    """The same in several files. A small one is joined in memory, as a batch may touch hundreds of shards."""

    def __init__(self, files: Sequence[np.ndarray], layout: Layout, section: Section, field: Field) -> None:
        self._layout, self._section, self.field, self._hints = layout, section, field, Hints(files)
        places = zip(np.diff(layout.first_rows), section.files, section.offsets, strict=True)
        self._parts = [np.ndarray((rows, *field.shape), field.dtype, files[n], at) for rows, n, at in places]

    def __len__(self) -> int:
        return int(self._layout.first_rows[-1])

    @functools.cached_property
    def _joined(self) -> ArrayColumn | None:
        if len(self) * self.field.nbytes > _MOST_BYTES_JOINED:
            return None
        files, starts, lengths, *_ = self._section
        self._hints.expect(np.arange(len(files)), lambda n: (files[n], starts[n], starts[n] + lengths[n]))
        return ArrayColumn(np.concatenate(self._parts, dtype=self.field.dtype))

    def read(self, ids: np.ndarray) -> np.ndarray:
        if self._joined:
            return self._joined.read(ids)
        self._hints.expect(ids, self._spans)
        shards, rows = self._layout.locate(ids)
        out, order = aligned_empty((len(ids), *self.field.shape), self.field.dtype), shards.argsort()
        for shard, own in runs_of(shards[order]):
            out[order[own]] = self._parts[shard][rows[order[own]]]
        return out

    def pick(self, ids: np.ndarray) -> np.ndarray | Picked:
        return self._joined.pick(ids) if self._joined else self.read(ids)

    def _spans(self, ids: np.ndarray) -> Spans:
        shards, rows = self._layout.locate(ids)
        starts = self._section.offsets[shards] + rows * self.field.nbytes
        return self._section.files[shards], starts, starts + self.field.nbytes


class _BlobColumn(Column):
    """Byte strings that lie end to end. They are read as views: nothing is copied."""

    field = BLOB

    def __init__(self, files: Sequence[np.ndarray], layout: Layout, section: Section, ends: Column) -> None:
        self._layout, self._section, self._ends, self._hints = layout, section, ends, Hints(files)
        self._views = [memoryview(data.data) for data in files]
        # Version 1 does not say how long its files are, but this tells.
        if isinstance(ends, MappedColumn) and ends.array[-1] != section.lengths[0]:
            raise ValueError(
                f"{layout.files[section.files[0]]['file']} does not hold {len(ends):,} whole rows"
            )

    def __len__(self) -> int:
        return len(self._ends)

    def read(self, ids: np.ndarray) -> np.ndarray:
        self._hints.expect(ids, self._spans)
        files, starts, stops = (each.tolist() for each in self._spans(ids))
        blobs = map(operator.getitem, map(self._views.__getitem__, files), map(slice, starts, stops))
        return np.fromiter(blobs, object, len(ids))

    def _spans(self, ids: np.ndarray) -> Spans:
        shards, rows = self._layout.locate(ids)
        before, ends = self._ends.read(np.concatenate([ids - (rows > 0), ids])).reshape(2, -1)
        offsets = self._section.offsets[shards]
        return self._section.files[shards], offsets + before * (rows > 0), offsets + ends
