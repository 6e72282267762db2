"""Threads that stay inside compiled code between jobs, so that they never need Python's lock."""

import os
import threading
import weakref

import numpy as np

from input_pipeline.base import forking
from input_pipeline.base.memory import LEAST_COUNTED
from input_pipeline.base.pipe import Pipe
from input_pipeline.base.prefetch import THREAD_NAME
from input_pipeline.loops.calling import Argument, Loop, words_of

_serve, _share = Loop("jobs.serve"), Loop("jobs.share")
_STOP, _BYTES_FOR_A_JOB, _NO_BYTES = bytes(8), 1000, np.empty(0, np.uint8)


class Crew:
    """Its threads end when it is closed or dropped. Several may give it jobs, which are done in order."""

    def __init__(self, size: int) -> None:
        self._size = size
        _serve.address(0, _NO_BYTES, 0)  # a failure to compile is raised here, and not in a thread
        self._pipe = pipe = Pipe()
        name = f"{THREAD_NAME}_crew"
        threads = [threading.Thread(None, _help, name, (pipe,), daemon=True) for _ in range(size)]
        self._dismiss = weakref.finalize(self, _dismiss, threads, pipe, forking.process_id)
        self._dismiss.atexit = False  # a thread of the user's may be waiting for a job
        for thread in threads:
            thread.start()

    def close(self) -> None:
        self._dismiss()
        vars(self).pop("_pipe", None)

    def run(self, loop: Loop, count: int, *arguments: Argument) -> np.ndarray:
        """Calls `loop(workspace, n, *arguments)` for each n below `count`, and gives those that raised."""
        entry, words = loop.address(_NO_BYTES, 0, *arguments), np.array(words_of(arguments), np.int64)
        raised, space = np.empty(count, np.int64), np.empty(_BYTES_FOR_A_JOB, np.uint8)
        return raised[: _share(self._pipe.entrance, min(self._size, count), entry, words, raised, space)]


def _help(pipe: Pipe) -> None:
    workspace = np.empty(LEAST_COUNTED, np.uint8)  # pages that are never used cost nothing
    _serve(pipe.exit, np.empty(_BYTES_FOR_A_JOB, np.uint8), id(workspace))


def _dismiss(threads: list[threading.Thread], pipe: Pipe, process: int) -> None:
    if forking.process_id != process:  # a fork shares the pipe with the process that has the threads
        return
    for _ in threads:  # after Ctrl-C, one that is not yet alive may still start
        os.write(pipe.entrance, _STOP)
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join()
