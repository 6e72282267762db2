"""Label maps beside photos. They are kept as runs, which are small and quick to read a row at a time.

The bytes are a uint32 for each row, and one more, that count the runs before it; then a uint16 length and a
uint16 label for each run.
"""

import contextlib
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from input_pipeline.base.memory import room_to_decode
from input_pipeline.photos import deep
from input_pipeline.photos.causes import cause_of
from input_pipeline.photos.check import MOST_PIXELS
from input_pipeline.photos.photo import Kind, Photo
from input_pipeline.photos.viewing import BYTES_TO_VIEW_A_PIXEL, open_image

_MOST = 2**16 - 1


def labels_in(held: Any, *, use_exif: bool = False) -> np.ndarray:
    """Of an array, a Pillow image or a file's bytes. A palette gives its indices. Raises ValueError."""
    if isinstance(held, bytes | bytearray | memoryview):
        with contextlib.ExitStack() as stack:
            try:
                if bytes(held[: len(deep.NPY)]) == deep.NPY:
                    return deep.npy_array(held)
                image = open_image(held)
                if image.width * image.height > MOST_PIXELS:
                    raise Image.DecompressionBombError
                stack.enter_context(room_to_decode(BYTES_TO_VIEW_A_PIXEL * image.width * image.height))
                image.load()
            except Exception as error:  # decoders raise many kinds
                raise ValueError(cause_of(held, error)) from None
            if image.format in ("JPEG", "MPO"):
                raise ValueError(
                    "it is a JPEG, which blends labels at their edges. Save the original as a PNG"
                )
            return labels_in(ImageOps.exif_transpose(image) if use_exif else image)
    if not isinstance(held, Image.Image):
        return np.asarray(held)
    if (labels := np.asarray(held)).ndim == 2:
        return labels
    if held.mode in ("LA", "RGBA") and np.ptp(labels[..., -1]) and not np.ptp(labels[..., :-1]):
        return labels[..., -1]  # drawn in the alpha channel
    if held.mode not in ("LA", "PA") and (labels[..., 1:3] != labels[..., :1]).any():
        raise ValueError(
            "it holds colours, not class numbers. Save it as a gray PNG, or with one palette for all"
        )
    return labels[..., 0]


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
