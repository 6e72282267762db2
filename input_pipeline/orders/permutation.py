"""A random permutation that needs no memory, so any entry costs what the first does."""

import math

import numpy as np

from input_pipeline.base import hashing

_ROUNDS = 8


def permute(indices: np.ndarray, size: int, key: hashing.Key) -> np.ndarray:
    """Maps each index through the bijection on range(size) that its key chooses.

    A Feistel network shuffles the cells of a near-square grid that just covers `size`. The few
    indices that land on a spare cell go through again, which keeps the map a bijection.
    """
    height = max(4, math.isqrt(size - 1) + 1)  # a smaller grid would favour some orders
    width = max(4, -(-size // height))
    cells = indices.astype(np.uint32)
    key_a, key_b = (np.broadcast_to(word, cells.shape) for word in key)
    pending = np.arange(len(cells))
    while len(pending):
        row, column = np.divmod(cells[pending], np.uint32(width))
        own_key = key_a[pending], key_b[pending]
        for turn in range(0, _ROUNDS, 2):
            row += hashing.bits(own_key, column + (turn << 16)) >> 1
            row -= row // height * height  # NumPy divides in vectors, but not for `%`
            column += hashing.bits(own_key, row + ((turn + 1) << 16)) >> 1
            column -= column // width * width
        cells[pending] = row * width + column
        pending = pending[cells[pending] >= size]
    return cells.astype(np.int32)
