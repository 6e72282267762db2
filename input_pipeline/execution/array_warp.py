"""Arrays and label maps through their warps, in compiled loops.

`axes` is (examples, passes, 2, fields of an Axis).
"""

from collections.abc import Sequence

import numpy as np

from input_pipeline.execution.photo_workers import PhotoWorkers, as_loops_take, spans_of
from input_pipeline.native.binding import Loop
from input_pipeline.schema import DataError
from input_pipeline.transforms.kernels import nearest_places
from input_pipeline.transforms.warp import Axis, Resampling

_warp_array = Loop("warp.warp_array")
_warp_label_array, _warp_runs = Loop("warp.warp_label_array"), Loop("warp.warp_runs")
_BYTES_FOR_A_SIDES_PIXEL = 256


def warp_arrays(
    workers: PhotoWorkers | None,
    images: np.ndarray,
    axes: np.ndarray,
    resamplings: Sequence[Resampling],
    out: np.ndarray,
) -> None:
    """For uint8 images with any number of channels. Without `workers`, this thread does it."""
    count, height, width, channels = images.shape
    height, width = np.maximum(Axis(*axes.max(axis=(0, 1)).T).length, (height, width)).tolist()
    room = (axes.shape[1] + 3) * height * width * channels + _BYTES_FOR_A_SIDES_PIXEL * (height + width)
    arguments = _flat(images), channels, *as_loops_take(axes, resamplings), _flat(out)
    if workers:
        return workers.run_all(_warp_array, count, room, *arguments)
    for n in range(count):
        _warp_array(np.empty(room + (1 << 16), np.uint8), n, *arguments)


def warp_label_arrays(workers: PhotoWorkers, maps: np.ndarray, axes: np.ndarray, out: np.ndarray) -> None:
    (rows, columns), channels = _places(axes, out), out[0, 0, 0].size
    each = np.where(
        columns[..., None] < 0, -1, channels * columns[..., None] + np.arange(channels, dtype=np.int32)
    )
    workers.run_all(
        _warp_label_array, len(maps), 0, _flat(maps), rows, each.reshape(len(maps), -1), _flat(out)
    )


def warp_runs(workers: PhotoWorkers, maps: np.ndarray, axes: np.ndarray, out: np.ndarray) -> None:
    """For label maps beside photos."""
    maps = np.ascontiguousarray(maps)
    if damaged := workers.run(_warp_runs, len(maps), maps, spans_of(maps)[0], *_places(axes, out), out):
        path = bytes(maps["path"][damaged[0]]).decode(errors="replace")
        raise DataError(f"The stored label map of {path} is damaged. Prepare the store again.")


def _places(axes: np.ndarray, out: np.ndarray) -> list[np.ndarray]:
    by_side = ([Axis(*each) for each in side] for side in axes.transpose(2, 1, 3, 0))
    return [
        nearest_places(x, count, np).astype(np.int32)
        for x, count in zip(by_side, out.shape[1:3], strict=True)
    ]


def _flat(pictures: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(pictures).reshape(*pictures.shape[:2], -1)
