"""Loops that Numba compiles on first use, and caches on disk. Import this late: Numba is slow to."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., Any]) -> Any:
    """It runs without the interpreter's lock, and checks no index."""
    try:
        return numba.njit(function, nogil=True, cache=True, error_model="numpy")
    except RuntimeError:  # no folder can take the cache
        return numba.njit(function, nogil=True, error_model="numpy")
