"""Reusing large arrays' memory, which the kernel would otherwise map and zero for every batch."""

import collections
import contextlib
import math
import weakref

import numpy as np
from numpy.typing import DTypeLike

_ALIGNMENT = 64  # XLA's CPU client adopts a buffer with this alignment instead of copying it
_MOST_KEPT = 4


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)


class Buffers:
    """Memory comes back here when the last array over it, NumPy's or JAX's, is dropped."""

    def __init__(self, most_kept: int = _MOST_KEPT) -> None:
        self._free: collections.deque[np.ndarray] = collections.deque(maxlen=most_kept)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Buffers, ()

    def take(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size, memory = math.prod(shape) * np.dtype(dtype).itemsize, None
        with contextlib.suppress(IndexError):
            memory = self._free.pop()  # the latest, which is likeliest to be in cache
        if memory is None or len(memory) != size:
            memory = aligned_empty((size,), np.dtype(np.uint8))
        # Through a memoryview, so that every later view holds on to `lease` and not to `memory`.
        lease = np.frombuffer(memory.data, dtype)
        weakref.finalize(lease, self._free.append, memory).atexit = False
        return lease.reshape(shape)
