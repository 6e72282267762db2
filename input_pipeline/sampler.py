"""Which examples a step holds, and their draws: pure functions of (size, seed, step)."""

import math
from typing import NamedTuple

import numpy as np

from input_pipeline import hashing
from input_pipeline.errors import whole_number

_ROUNDS = 8
_ROWS_PER_BLOCK = 8192  # enough to hide NumPy's cost per call, few enough to stay in cache


class Plan(NamedTuple):
    """Some rows of a batch, before anything is read."""

    ids: np.ndarray  # int32 (rows,); -1 marks padding
    draws: np.ndarray  # uint32 (rows, 4): the example's key, then the whole batch's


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
            row = (row + (hashing.bits(own_key, column + (turn << 16)) >> 1)) % height
            column = (column + (hashing.bits(own_key, row + ((turn + 1) << 16)) >> 1)) % width
        cells[pending] = row * width + column
        pending = pending[cells[pending] >= size]
    return cells.astype(np.int32)


def _root_key(purpose: str, seed: int) -> hashing.Key:
    return hashing.named_key(f"{purpose}/{seed}")


def _draws(stream: str, seed: int, steps: np.ndarray, visits: np.ndarray, ids: np.ndarray) -> np.ndarray:
    visit_key = hashing.fold_wide(_root_key(f"{stream}/example", seed), visits)
    example_key = hashing.fold(visit_key, ids.astype(np.uint32))
    batch_key = hashing.fold_wide(_root_key(f"{stream}/batch", seed), steps)
    return np.stack(np.broadcast_arrays(*example_key, *batch_key), axis=-1)


class TrainSampler:
    """Epoch after epoch, each a fresh permutation, cut into batches with nothing dropped."""

    def __init__(self, size: int, batch_size: int, seed: int, rows: np.ndarray, shuffle: bool = True) -> None:
        self._size, self._batch_size, self._seed, self._rows = size, batch_size, seed, rows
        self._shuffle = shuffle
        self._steps_per_block = max(1, _ROWS_PER_BLOCK // len(rows))
        self._latest: tuple[int, Plan] | None = None

    def __call__(self, step: int) -> Plan:
        step = whole_number("step", step, below=2**62 // self._batch_size)
        block, offset = divmod(step, self._steps_per_block)
        latest = self._latest  # read once: another thread may replace it
        if latest is None or latest[0] != block:
            latest = self._latest = block, self._plan_block(block)
        rows = slice(offset * len(self._rows), (offset + 1) * len(self._rows))
        return Plan(latest[1].ids[rows], latest[1].draws[rows])

    def _plan_block(self, block: int) -> Plan:
        steps = block * self._steps_per_block + np.arange(self._steps_per_block, dtype=np.int64)
        positions = (steps[:, None] * self._batch_size + self._rows).ravel()
        epochs, indices = np.divmod(positions, self._size)
        order_key = hashing.fold_wide(_root_key("order", self._seed), epochs)
        ids = permute(indices, self._size, order_key) if self._shuffle else indices.astype(np.int32)
        return Plan(ids, _draws("train", self._seed, steps.repeat(len(self._rows)), epochs, ids))


class EvalSampler:
    """One visit to each example, in order, with the last batch padded."""

    def __init__(self, size: int, batch_size: int, seed: int, rows: np.ndarray) -> None:
        self._size, self._batch_size, self._seed, self._rows = size, batch_size, seed, rows

    def __call__(self, step: int) -> Plan:
        positions = step * self._batch_size + self._rows
        ids = np.where(positions < self._size, positions, -1).astype(np.int32)
        only_visit = np.zeros(1, np.int64)
        return Plan(ids, _draws("eval", self._seed, np.array([step], np.int64), only_visit, ids))
