"""Threads that stay inside compiled code between jobs, so that they never need Python's lock."""

import os
import threading
import weakref

import numpy as np

from input_pipeline.base import forking
from input_pipeline.base.memory import LEAST_COUNTED
from input_pipeline.base.prefetch import THREAD_NAME
from input_pipeline.loops.calling import Argument, Loop, words_of

_serve, _share = Loop("jobs.serve"), Loop("jobs.share")
_STOP, _BYTES_FOR_A_JOB, _NO_BYTES = bytes(8), 1000, np.empty(0, np.uint8)


class Crew:
    """Its threads end when it is closed or dropped. Several may give it jobs, which are done in order."""

    def __init__(self, size: int) -> None:
        self._size = size
        _serve.address(0, _NO_BYTES, 0)  # a failure to compile is raised here, and not in a thread
        taking, self._giving = os.pipe()
        threads: list[threading.Thread] = []
        self.close = weakref.finalize(self, _dismiss, threads, taking, self._giving, forking.process_id)
        self.close.atexit = False  # a thread of the user's may be waiting for a job
        for _ in range(size):
            thread = threading.Thread(None, _help, f"{THREAD_NAME}_crew", (taking,), daemon=True)
            thread.start()
            threads.append(thread)

    def run(self, loop: Loop, count: int, *arguments: Argument) -> np.ndarray:
        """Calls `loop(workspace, n, *arguments)` for each n below `count`, and gives those that raised."""
        entry, words = loop.address(_NO_BYTES, 0, *arguments), np.array(words_of(arguments), np.int64)
        raised, space = np.empty(count, np.int64), np.empty(_BYTES_FOR_A_JOB, np.uint8)
        return raised[: _share(self._giving, min(self._size, count), entry, words, raised, space)]


def _help(taking: int) -> None:
    workspace = np.empty(LEAST_COUNTED, np.uint8)  # pages that are never used cost nothing
    _serve(taking, np.empty(_BYTES_FOR_A_JOB, np.uint8), id(workspace))


def _dismiss(threads: list[threading.Thread], taking: int, giving: int, process: int) -> None:
    if forking.process_id == process:  # a fork shares the pipe with the process that has the threads
        for _ in threads:
            os.write(giving, _STOP)
        if threading.current_thread() in threads:  # the garbage collector ran as it began; it needs the pipe
            return
        for thread in threads:
            thread.join()
    os.close(taking)
    os.close(giving)
