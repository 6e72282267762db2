"""Columns: each holds one field of every example, and knows how to read some of its rows."""

import abc

import numpy as np

from input_pipeline.base.buffers import aligned_empty
from input_pipeline.base.parallel import ranges
from input_pipeline.base.schema import ANY_PHOTO, Field, Picked, field_of
from input_pipeline.photos.photo import PHOTO, Kind
from input_pipeline.stores.mapping import MappedFile

_SIZES_PER_LOOK = 4096


class Column(abc.ABC):
    """Any thread may read it. The ids are known to be in range."""

    field: Field

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, ids: np.ndarray) -> np.ndarray:
        """A fresh array with a row for each id."""

    def pick(self, ids: np.ndarray) -> np.ndarray | Picked:
        """The same, left where it lies if that is one array."""
        return self.read(ids)

    def photo_sizes(self, ids: np.ndarray) -> np.ndarray | None:
        """Each photo's (height, width), without reading it."""
        return None


class ArrayColumn(Column):
    """A user's array."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.field = array, field_of(array)

    def __len__(self) -> int:
        return len(self.array)

    def read(self, ids: np.ndarray) -> np.ndarray:
        array = self.array
        if array.ndim < 3 or array.dtype.hasobject or not array.flags.c_contiguous:
            return array[ids]  # `take` would first copy the whole of a strided array
        out = aligned_empty((len(ids), *array.shape[1:]), array.dtype)
        return array.take(ids, axis=0, out=out, mode="clip")  # the default mode copies twice

    def pick(self, ids: np.ndarray) -> np.ndarray | Picked:
        return Picked(self.array, ids) if self.array.flags.c_contiguous else self.read(ids)


class MappedColumn(ArrayColumn):
    """Rows of one shape, which lie end to end in a file from `start` on."""

    def __init__(self, file: MappedFile, shape: tuple[int, ...], dtype: np.dtype, start: int = 0) -> None:
        super().__init__(np.ndarray(shape, dtype, file.data, start))
        self._file, self._start, self._row_bytes = file, start, self.array[:1].nbytes

    def read(self, ids: np.ndarray) -> np.ndarray:
        self._file.expect(ids, self._spans)
        return super().read(ids)

    def pick(self, ids: np.ndarray) -> np.ndarray | Picked:
        self._file.expect(ids, self._spans)
        return super().pick(ids)

    def _spans(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._start + ids * self._row_bytes, self._start + (ids + 1) * self._row_bytes


class BlobColumn(Column):
    """Byte strings that lie end to end in a file. They are read as views: nothing is copied."""

    field = Field((), np.dtype(object))

    def __init__(self, file: MappedFile, ends: np.ndarray) -> None:
        self._file, self._data, self._ends = file, memoryview(file.data.data), ends

    def __len__(self) -> int:
        return len(self._ends)

    def read(self, ids: np.ndarray) -> np.ndarray:
        self._file.expect(ids, self._spans)
        starts, ends = self._spans(ids)
        spans = map(slice, starts.tolist(), ends.tolist())
        return np.fromiter(map(self._data.__getitem__, spans), object, len(ids))

    def _spans(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.where(ids > 0, self._ends[ids - 1], 0), self._ends[ids]


class TextColumn(BlobColumn):
    """Blobs that are read as an array of strings."""

    def __init__(self, file: MappedFile, ends: np.ndarray, dtype: np.dtype) -> None:
        super().__init__(file, ends)
        self.field = Field((), dtype)

    def read(self, ids: np.ndarray) -> np.ndarray:
        texts = np.array(list(map(bytes, super().read(ids))), bytes)
        if self.field.dtype.kind == "U":
            return np.char.decode(texts, errors="surrogateescape").astype(str)
        return texts


class PhotoColumn(Column):
    """It is read as rows of `PHOTO`, still encoded. `field` is what they decode to.

    A form is a photo's height, width and orientation, then where its index starts, or else its kind.
    """

    def __init__(self, data: Column, forms: Column, paths: Column) -> None:
        self._data, self._forms, self._paths = data, forms, paths
        self.field = self._decoded_field()
        if forms.read(np.zeros(1, int))[0, -1] == Kind.RUNS:
            self.field = Field(self.field.shape[:2], np.dtype(np.int32))

    def __len__(self) -> int:
        return len(self._data)

    def read(self, ids: np.ndarray) -> np.ndarray:
        photos = np.empty(len(ids), PHOTO)
        photos["data"], photos["path"] = self._data.read(ids), self._paths.read(ids)
        photos["height"], photos["width"], photos["orientation"], last = self._forms.read(ids).T
        photos["kind"], photos["index_at"] = np.minimum(last, Kind.INDEXED_JPEG), np.maximum(last, 0)
        return photos

    @staticmethod
    def forms_of(photos: np.ndarray) -> np.ndarray:
        last = np.where(photos["kind"] == Kind.INDEXED_JPEG, photos["index_at"], photos["kind"])
        return np.column_stack([photos["height"], photos["width"], photos["orientation"], last])

    def photo_sizes(self, ids: np.ndarray) -> np.ndarray:
        return self._forms.read(ids)[:, :2]

    def _decoded_field(self) -> Field:
        """It looks only until two sizes differ."""
        shape = None
        for rows in ranges(len(self), _SIZES_PER_LOOK):
            sizes = self.photo_sizes(np.arange(rows.start, rows.stop))
            if len(sizes := sizes[sizes[:, 0] > 0]):  # a skipped file has no size
                shape = shape or (*sizes[0].tolist(), 3)
                if (sizes != shape[:2]).any():
                    return ANY_PHOTO
        return ANY_PHOTO._replace(shape=shape) if shape else ANY_PHOTO
