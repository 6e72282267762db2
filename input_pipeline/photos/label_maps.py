"""Label maps beside photos. They are kept as runs, which are small and quick to read a row at a time.

The bytes are a uint32 for each row, and one more, that count the runs before it; then a uint16 length and a
uint16 label for each run.
"""

import numpy as np

from input_pipeline.photos.photo import Kind, Photo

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
    return Photo(starts.tobytes() + runs.tobytes(), height, width, 1, Kind.RUNS, path=path)


def shrunk(labels: np.ndarray, height: int, width: int) -> np.ndarray:
    """To the label under each new pixel's centre."""
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for new, old in zip((height, width), labels.shape, strict=False)
    )
    return labels[rows][:, columns]
