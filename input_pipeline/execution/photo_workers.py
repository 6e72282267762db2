"""The threads that decode and augment: a crew for compiled loops, and a pool for what is left to Python."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import PIL

from input_pipeline.io.resources import THREAD_NAME
from input_pipeline.native.binding import Argument, Crew, Loop, find_library
from input_pipeline.transforms.warp import Axis, Resampling

_AXIS = np.dtype([(name, np.int64) for name in Axis._fields])
_BYTES_FOR_A_BUFFER, _SPARE_BYTES = 256, 1 << 16
_PILLOW = int(PIL.__version__.partition(".")[0])

_find_bytes, _warp = Loop("photos.find_bytes", holds_lock=True), Loop("photos.warp")


class View(NamedTuple):
    """One thing to make of each photo."""

    axes: np.ndarray  # (photos, passes, 2, fields of an Axis)
    resamplings: Sequence[Resampling]
    out: np.ndarray


def as_loops_take(axes: np.ndarray, resamplings: Sequence[Resampling]) -> tuple[np.ndarray, np.ndarray, int]:
    """The passes, and the version of Pillow whose filters to match."""
    return axes.view(_AXIS)[..., 0], np.array([each.value for each in resamplings], np.int64), _PILLOW


def spans_of(photos: np.ndarray) -> tuple[np.ndarray, int]:
    """Where each one's bytes lie, and for how many of them a loop has any use."""
    spans = np.zeros((len(photos), 2), np.int64)
    return spans, _find_bytes(photos, spans, np.empty(_BYTES_FOR_A_BUFFER, np.uint8))


class PhotoWorkers:
    """Each kind starts when it is first needed. Any number of threads may give them work."""

    def __init__(self, cores: int) -> None:
        self._cores, self._starting = cores, threading.Lock()
        self._crew: Crew | None = None
        self._pool = ThreadPoolExecutor(cores, thread_name_prefix=THREAD_NAME)

    def warp_jpegs(
        self, photos: np.ndarray, views: Sequence[View], may_shrink: bool, scaling: np.ndarray
    ) -> list[int]:
        """Fills rows of the views without Python's lock, as native/photos.py says, and gives the others."""
        if isinstance(library := find_library(), str):
            return list(range(len(photos)))
        spans, count = spans_of(photos := np.ascontiguousarray(photos))
        if not count:
            return list(range(len(photos)))
        axes, stops = (
            np.concatenate([x.axes for x in views], axis=1),
            np.cumsum([x.axes.shape[1] for x in views]),
        )
        passes = as_loops_take(axes, [each for view in views for each in view.resamplings])
        table = np.column_stack([[0, *stops[:-1]], stops, [view.out.ctypes.data for view in views]])
        return self.run(_warp, len(photos), library, photos, spans, *passes, table, may_shrink, scaling)

    def run(self, loop: Loop, count: int, *arguments: Argument) -> list[int]:
        """As `Crew.run`."""
        with self._starting:
            self._crew = self._crew or Crew(self._cores)
        return sorted(self._crew.run(loop, count, *arguments).tolist())

    def run_all(self, loop: Loop, count: int, room: int, *arguments: Argument) -> None:
        """For a loop that raises only for lack of space, of which it needs about `room` bytes at most."""
        if large := self.run(loop, count, *arguments):
            self.in_python(lambda n: loop(np.empty(room + _SPARE_BYTES, np.uint8), n, *arguments), large)

    def in_python(self, job: Callable[[int], object], numbers: Sequence[int]) -> None:
        """The calling thread takes part."""
        shared = iter(numbers)

        def work() -> None:
            for number in shared:
                job(number)

        helpers = [self._pool.submit(work) for _ in range(min(self._cores, len(numbers)) - 1)]
        work()
        for helper in helpers:
            if not helper.cancel():
                helper.result()

    def close(self) -> None:
        """For when no thread is giving them work."""
        self._pool.shutdown(cancel_futures=True)
        if self._crew:
            self._crew.close()
