"""Defines `Photo`, an image or label map that is still encoded, and the run-length encoding of label maps.

Runs are small, and quick to read one row at a time. Their bytes start with a uint32 for each row, and one
more, that counts the runs before it. Then each run has a uint16 length and a uint16 label.
"""

import enum
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

Box = tuple[int, int, int, int]  # top, left, bottom, right

_MAX_UINT16 = 2**16 - 1


class Encoding(enum.IntEnum):
    """Says what a photo's data is. Stores hold these numbers, so they must not change."""

    RUNS = -3  # A run-length encoded label map.
    PIXELS = -2  # An RGB array that needs no decoding.
    OTHER = -1  # A file that Pillow decodes.
    JPEG = 0
    INDEXED_JPEG = 1  # A JPEG followed by the index of jpeg_index.py.


class Photo(NamedTuple):
    """An encoded image or label map.

    Attributes:
        data: The encoded bytes, or an array for `Encoding.PIXELS`.
        height: The height when it is upright.
        width: The width when it is upright.
        orientation: The EXIF orientation, from 1 to 8.
        kind: Its `Encoding`.
        index_at: The offset in `data` at which an indexed JPEG's index starts.
        path: The file's path as bytes, for messages.
    """

    data: Any
    height: int
    width: int
    orientation: int
    kind: int
    index_at: int = 0
    path: Any = b""


# The dtype of an array whose rows are photos.
PHOTO = np.dtype([(name, object if name in ("data", "path") else np.int32) for name in Photo._fields])


def stacked(photos: Iterable[Photo]) -> np.ndarray:
    """Returns the photos as an array of the dtype `PHOTO`."""
    return np.fromiter(photos, PHOTO)


def unstacked(rows: np.ndarray) -> list[Photo]:
    """Returns the photos in an array of the dtype `PHOTO`."""
    return list(map(Photo._make, rows.tolist()))


def forms_of(photos: np.ndarray) -> np.ndarray:
    """Returns each photo's form, as a store holds it.

    A form is four int32: the height, width and EXIF orientation, and then the offset of the index if it is an
    indexed JPEG, or else the `Encoding`.
    """
    last = np.where(photos["kind"] == Encoding.INDEXED_JPEG, photos["index_at"], photos["kind"])
    return np.column_stack([photos["height"], photos["width"], photos["orientation"], last])


class LocatedPhotos(NamedTuple):
    """Photos as the kernels take them. A store can give these without making a Python object for each.

    Attributes:
        files: The memory address and the size of each photo's bytes.
        forms: Each photo's form, as `forms_of` gives it.
        read: Returns the photo in a row. It also keeps all their bytes alive.
    """

    files: np.ndarray
    forms: np.ndarray
    read: Callable[[int], Photo]


def mean_bytes(rows: np.ndarray) -> float:
    """Returns the mean encoded size of an array of photos, or 0 if it is empty."""
    return sum(map(len, rows["data"])) / max(len(rows), 1)


def as_runs(labels: np.ndarray, path: bytes = b"") -> Photo:
    """Run-length encodes a label map.

    Args:
        labels: Class numbers, of shape (H, W) or (H, W, 1).
        path: The file's path, for messages.

    Raises:
        ValueError: If the shape is wrong, or the width or a label does not fit a uint16.
    """
    labels = labels[..., 0] if labels.shape[2:] == (1,) else labels
    if labels.ndim != 2 or not labels.size or labels.shape[1] > _MAX_UINT16:
        raise ValueError(f"its shape is {labels.shape}, but a label map is (H, W), at most 65,535 wide")
    height, width = labels.shape
    starts_a_run = np.ones(labels.shape, bool)
    np.not_equal(labels[:, 1:], labels[:, :-1], out=starts_a_run[:, 1:])
    starts = np.flatnonzero(starts_a_run)
    values = labels.ravel()[starts]
    is_numeric = values.dtype.kind in "buif"
    if not is_numeric or not np.array_equal(values, np.floor(values + 0.0).clip(0, _MAX_UINT16)):
        raise ValueError("its labels are not all whole numbers from 0 to 65,535. Use 255 for unlabelled")
    runs_before_row = np.searchsorted(starts, np.arange(height + 1) * width).astype("<u4")
    runs = np.column_stack([np.diff(starts, append=labels.size), values]).astype("<u2")
    return Photo(runs_before_row.tobytes() + runs.tobytes(), height, width, 1, Encoding.RUNS, path=path)


def runs_of(photo: Photo) -> np.ndarray:
    """Returns the (length, label) pairs of a run-length encoded label map."""
    return np.frombuffer(photo.data, "<u2", offset=4 * (photo.height + 1)).reshape(-1, 2)


def shrunk(labels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resizes a label map by taking the label under the centre of each new pixel."""
    rows = (2 * np.arange(height) + 1) * labels.shape[0] // (2 * height)
    columns = (2 * np.arange(width) + 1) * labels.shape[1] // (2 * width)
    return labels[rows][:, columns]
