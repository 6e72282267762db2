"""A photo that is still encoded, alone or as a row of an array."""

import enum
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

Box = tuple[int, int, int, int]  # top, left, bottom, right


class Kind(enum.IntEnum):
    """What a photo's data is. Stores hold these numbers."""

    RUNS = -3  # a label map, as label_maps.py keeps it
    PIXELS = -2  # an RGB array already
    OTHER = -1  # a file that Pillow decodes
    JPEG = 0
    INDEXED_JPEG = 1


class Photo(NamedTuple):
    """The size is the upright one."""

    data: Any
    height: int
    width: int
    orientation: int  # EXIF's 1 to 8
    kind: int
    index_at: int = 0  # where in `data` an indexed JPEG's index starts
    path: Any = b""  # bytes, for messages


PHOTO = np.dtype([(name, object if name in ("data", "path") else np.int32) for name in Photo._fields])


def stacked(photos: Iterable[Photo]) -> np.ndarray:
    return np.fromiter(photos, PHOTO)


def unstacked(rows: np.ndarray) -> list[Photo]:
    return list(map(Photo._make, rows.tolist()))


def runs_of(photo: Photo) -> np.ndarray:
    """A label map's (length, label) pairs."""
    return np.frombuffer(photo.data, "<u2", offset=4 * (photo.height + 1)).reshape(-1, 2)


def mean_bytes(rows: np.ndarray) -> float:
    return sum(map(len, rows["data"])) / max(len(rows), 1)
