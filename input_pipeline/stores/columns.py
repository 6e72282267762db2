"""Columns: each holds one field of every example, and knows how to read some of its rows."""

import abc
from typing import Any

import numpy as np

from input_pipeline.base.buffers import aligned_empty
from input_pipeline.base.parallel import ranges
from input_pipeline.base.schema import ANY_PHOTO, Field, Picked, field_of
from input_pipeline.photos.photo import PHOTO, Kind

BLOB = Field((), np.dtype(object))
FORM, PATH = "photo/form", "photo/path"

_SIZES_PER_LOOK = 1 << 16


class Column(abc.ABC):
    """Any thread may read it. The ids are known to be in range."""

    field: Field
    bounds: Any = None  # its least and greatest row, where the store says

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, ids: np.ndarray) -> np.ndarray:
        """A fresh array with a row for each id."""

    def pick(self, ids: np.ndarray) -> np.ndarray | Picked:
        """The same, left where it lies if that is one array."""
        return self.read(ids)

    def fetch_ahead(self, ids: np.ndarray) -> object:
        """As `Source.fetch_ahead`."""
        return None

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


class TextColumn(Column):
    """Blobs that are read as an array of strings."""

    def __init__(self, blobs: Column, dtype: np.dtype) -> None:
        self._blobs, self.field = blobs, Field((), dtype)

    def __len__(self) -> int:
        return len(self._blobs)

    def read(self, ids: np.ndarray) -> np.ndarray:
        texts = np.array(list(map(bytes, self._blobs.read(ids))), bytes)
        if self.field.dtype.kind == "U":
            return np.char.decode(texts, errors="surrogateescape").astype(str)
        return texts

    def fetch_ahead(self, ids: np.ndarray) -> object:
        return self._blobs.fetch_ahead(ids)


def photo_columns(name: str) -> tuple[str, str, str]:
    """Photos are stored as three columns: their bytes, their forms and their paths."""
    start = "" if name == "image" else f"{name}/"
    return name, start + FORM, start + PATH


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

    def fetch_ahead(self, ids: np.ndarray) -> object:
        return [column.fetch_ahead(ids) for column in (self._forms, self._paths, self._data)]

    @staticmethod
    def forms_of(photos: np.ndarray) -> np.ndarray:
        last = np.where(photos["kind"] == Kind.INDEXED_JPEG, photos["index_at"], photos["kind"])
        return np.column_stack([photos["height"], photos["width"], photos["orientation"], last])

    def photo_sizes(self, ids: np.ndarray) -> np.ndarray:
        return self._forms.read(ids)[:, :2]

    def _decoded_field(self) -> Field:
        """It looks only until two sizes differ."""
        if bounds := self._forms.bounds:
            return ANY_PHOTO._replace(shape=(*bounds[0], 3)) if bounds[0] == bounds[1] else ANY_PHOTO
        shape = None
        for rows in ranges(len(self), _SIZES_PER_LOOK):
            sizes = self.photo_sizes(np.arange(rows.start, rows.stop))
            if len(sizes := sizes[sizes[:, 0] > 0]):  # a skipped file has no size
                shape = shape or (*sizes[0].tolist(), 3)
                if (sizes != shape[:2]).any():
                    return ANY_PHOTO
        return ANY_PHOTO._replace(shape=shape) if shape else ANY_PHOTO
