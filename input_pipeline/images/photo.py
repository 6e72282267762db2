"""Label maps beside photos. They are kept as runs, which are small and quick to read a row at a time."""

import enum
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

# A photo that is still encoded, alone or as a row of an array.


Box = tuple[int, int, int, int]  # top, left, bottom, right


class Encoding(enum.IntEnum):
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


# Label maps beside photos. They are kept as runs, which are small and quick to read a row at a time.
#
# The bytes are a uint32 for each row, and one more, that count the runs before it; then a uint16 length and a
# uint16 label for each run.


_MOST = 2**16 - 1


def as_runs(labels: np.ndarray, path: bytes = b"") -> Photo:
    labels = labels[..., 0] if labels.shape[2:] == (1,) else labels
    if labels.ndim != 2 or not labels.size or labels.shape[1] > _MOST:
        raise ValueError(f"its shape is {labels.shape}, but a label map is (H, W), at most {_MOST:,} wide")
    (height, width), is_first = labels.shape, np.ones(labels.shape, bool)
    np.not_equal(labels[:, 1:], labels[:, :-1], out=is_first[:, 1:])
    values = labels.ravel()[firsts := np.flatnonzero(is_first)]
    if values.dtype.kind not in "buif" or not np.array_equal(values, np.floor(values + 0.0).clip(0, _MOST)):
        raise ValueError(f"its labels are not all whole numbers on 0 to {_MOST:,}. Use 255 for unlabelled")
    starts = np.searchsorted(firsts, np.arange(height + 1) * width).astype("<u4")
    runs = np.column_stack([np.diff(firsts, append=labels.size), values]).astype("<u2")
    return Photo(starts.tobytes() + runs.tobytes(), height, width, 1, Encoding.RUNS, path=path)


def shrunk(labels: np.ndarray, height: int, width: int) -> np.ndarray:
    """To the label under each new pixel's centre."""
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for new, old in zip((height, width), labels.shape, strict=False)
    )
    return labels[rows][:, columns]
