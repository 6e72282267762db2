"""Label maps through their warps.

`rows` and `columns` have, for each map, the old place of each new pixel, or -1 for padding.
"""

import numpy as np
from numpy import ndarray

from input_pipeline.loops.compiling import compiled
from input_pipeline.loops.machine import copy_bytes
from input_pipeline.loops.space import array_at, take

_UNLABELLED = 255


@compiled
def _gather(line: ndarray, columns: ndarray, out: ndarray) -> None:
    for x in range(len(out)):
        out[x] = _UNLABELLED if columns[x] < 0 else line[np.uint64(columns[x])]


@compiled
def warp_array(space: ndarray, n: int, maps: ndarray, rows: ndarray, columns: ndarray, out: ndarray) -> None:
    for y in range(out.shape[1]):
        if rows[n, y] < 0:
            out[n, y].fill(_UNLABELLED)
        else:
            _gather(maps[n, rows[n, y]], columns[n], out[n, y])


@compiled
def warp_runs(
    space: ndarray, n: int, photos: ndarray, spans: ndarray, rows: ndarray, columns: ndarray, out: ndarray
) -> None:
    """For maps as photos/label_maps.py keeps them. It raises for damaged ones, and reads only within them."""
    height, width = photos[n].height, photos[n].width
    starts = array_at(spans[n, 0], height + 1, np.uint32)
    runs = array_at(spans[n, 0] + starts.nbytes, ((spans[n, 1] - starts.nbytes) // 4, 2), np.uint16)
    if spans[n, 1] < starts.nbytes:
        raise ValueError
    line, space = take(space, width, np.int32)
    for y in range(out.shape[1]):
        row = rows[n, y]
        if row < 0:
            out[n, y].fill(_UNLABELLED)
        elif y > 0 and row == rows[n, y - 1]:
            copy_bytes(out[n, y], out[n, y - 1], out[n, y].nbytes)
        else:
            _expand(runs[starts[row] : starts[row + 1]], line)
            _gather(line, columns[n], out[n, y])


@compiled
def _expand(runs: ndarray, line: ndarray) -> None:
    start = np.int64(0)
    for run in range(len(runs)):
        stop = start + np.int64(runs[run, 0])
        line[start:stop].fill(runs[run, 1])
        start = stop
    if start != len(line):
        raise ValueError
