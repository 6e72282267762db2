"""Asking the kernel for a mapped file's pages, which Python's own call does holding its lock."""

import mmap

import numpy as np
from numpy import ndarray

from input_pipeline.loops.compiling import compiled
from input_pipeline.loops.machine import address, c_function

_BYTES_PER_REQUEST = 128 << 10  # Linux may cut a longer one short

_advise = c_function("madvise")


@compiled
def ask_for(data: ndarray, starts: ndarray, stops: ndarray) -> int:
    """Each span starts at a page. It gives how many bytes the kernel agreed to."""
    agreed = 0
    for n in range(len(starts)):
        for at in range(max(starts[n], 0), stops[n], _BYTES_PER_REQUEST):
            length = min(stops[n] - at, _BYTES_PER_REQUEST)
            agreed += length * (np.int32(_advise(address(data) + at, length, mmap.MADV_WILLNEED)) == 0)
    return agreed
