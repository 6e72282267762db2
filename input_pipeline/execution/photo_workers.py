"""The threads that decode photos: a crew for the compiled loop, and a pool for what it leaves to Python."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL

from input_pipeline.base.prefetch import THREAD_NAME
from input_pipeline.loops.calling import Loop
from input_pipeline.loops.crew import Crew
from input_pipeline.photos.libjpeg import find_library
from input_pipeline.transforms.warp import Axis, Resampling

_AXIS = np.dtype([(name, np.int64) for name in Axis._fields])
_BYTES_FOR_A_BUFFER = 256
_PILLOW = int(PIL.__version__.partition(".")[0])

_find_bytes, _warp = Loop("photos.find_bytes", holds_lock=True), Loop("photos.warp")


class PhotoWorkers:
    """Each kind starts when it is first needed. Any number of threads may give them work."""

    def __init__(self, cores: int) -> None:
        self._cores, self._starting = cores, threading.Lock()
        self._crew: Crew | None = None
        self._pool = ThreadPoolExecutor(cores, thread_name_prefix=THREAD_NAME)

    def warp_jpegs(
        self,
        photos: np.ndarray,
        axes: np.ndarray,
        resamplings: Sequence[Resampling],
        may_shrink: bool,
        scaling: np.ndarray,
        out: np.ndarray,
    ) -> list[int]:
        """Fills rows of `out` without Python's lock, as loops/photos.py says, and gives the others."""
        if isinstance(library := find_library(), str):
            return list(range(len(photos)))
        spans, photos = np.empty((len(photos), 2), np.int64), np.ascontiguousarray(photos)
        if not _find_bytes(photos, spans, np.empty(_BYTES_FOR_A_BUFFER, np.uint8)):
            return list(range(len(photos)))
        with self._starting:
            self._crew = self._crew or Crew(self._cores)
        passes = axes.view(_AXIS)[..., 0], np.array([each.value for each in resamplings], np.int64)
        rows = out.reshape(*out.shape[:2], -1).view(np.uint8)
        settings = may_shrink, _PILLOW, scaling
        left = self._crew.run(_warp, len(photos), library, photos, spans, *passes, *settings, rows)
        return sorted(left.tolist())

    def in_python(self, job: Callable[[int], None], numbers: Sequence[int]) -> None:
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
