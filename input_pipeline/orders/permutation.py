"""A random permutation that needs no memory, so any entry costs what the first does."""

import numpy as np

from input_pipeline.base import hashing

_ROUNDS = 8


def permute(indices: np.ndarray, size: int | np.ndarray, key: hashing.Key) -> np.ndarray:
    """Maps each index through the bijection on range(size) that its key chooses. Each may have its own size.

    A Feistel network shuffles the cells of a near-square grid that just covers `size`. The few
    indices that land on a spare cell go through again, which keeps the map a bijection.
    """
    heights = np.maximum(4, np.sqrt(size - 1).astype(np.int64) + 1)  # a smaller grid would favour some orders
    grids = np.array([heights, np.maximum(4, -(-size // heights)), size], np.uint32)
    cells = indices.astype(np.uint32)
    key_a, key_b = (np.broadcast_to(word, cells.shape) for word in key)
    pending = np.arange(len(cells))
    while len(pending):
        height, width, sizes = grids if grids.ndim == 1 else grids[:, pending]
        row, column = np.divmod(cells[pending], width)
        own_key = key_a[pending], key_b[pending]
        for turn in range(0, _ROUNDS, 2):
            row += hashing.bits(own_key, column + (turn << 16)) >> 1
            row -= row // height * height  # NumPy divides in vectors, but not for `%`
            column += hashing.bits(own_key, row + ((turn + 1) << 16)) >> 1
            column -= column // width * width
        cells[pending] = row * width + column
        pending = pending[cells[pending] >= sizes]
    return cells.astype(np.int32)
