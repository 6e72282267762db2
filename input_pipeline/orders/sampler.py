"""Which examples a step holds, and their draws: pure functions of (size, seed, step)."""

import abc
import dataclasses
import math
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from input_pipeline.base import hashing
from input_pipeline.base.errors import whole_number

_ROUNDS = 8
_ROWS_PER_BLOCK = 16384  # enough to hide NumPy's cost per call, few enough to stay in cache


class Plan(NamedTuple):
    """Some rows of a batch, before anything is read."""

    ids: np.ndarray  # int32 (rows,); -1 marks padding
    draws: np.ndarray  # uint32 (rows, 4): the example's key, then the whole batch's
    derived: np.ndarray  # a row for each, made from the draws by the sampler's `derive`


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


def _nothing(draws: np.ndarray) -> np.ndarray:
    return draws[:, :0]


@dataclasses.dataclass
class Sampler(abc.ABC):
    """Plans the given `rows` of each batch. `derive` is work on the draws that is cheaper in bulk."""

    size: int
    batch_size: int
    seed: int
    rows: np.ndarray
    derive: Callable[[np.ndarray], np.ndarray] = dataclasses.field(default=_nothing, kw_only=True)

    @abc.abstractmethod
    def __call__(self, step: int) -> Plan: ...

    def plan(self, steps: range) -> Plan:
        """Several steps, end to end."""
        plans = list(map(self, steps))
        return plans[0] if len(plans) == 1 else Plan(*map(np.concatenate, zip(*plans, strict=True)))


@dataclasses.dataclass
class TrainSampler(Sampler):
    """Epoch after epoch, each a fresh permutation, cut into batches with nothing dropped."""

    shuffle: bool = True

    def __post_init__(self) -> None:
        self._steps_per_block = max(1, _ROWS_PER_BLOCK // len(self.rows))
        self._latest: dict[int, Plan] = {}
        self._lock = threading.Lock()

    def __call__(self, step: int) -> Plan:
        if not 0 <= step < (limit := 2**62 // self.batch_size):
            whole_number("step", step, below=limit)
        block, offset = divmod(step, self._steps_per_block)
        with self._lock:
            if block not in self._latest:  # the one before stays, as another thread may be behind
                self._latest = {**dict(list(self._latest.items())[-1:]), block: self._plan_block(block)}
            ids, draws, derived = self._latest[block]
        rows = slice(offset * len(self.rows), (offset + 1) * len(self.rows))
        return Plan(ids[rows], draws[rows], derived[rows])

    def _plan_block(self, block: int) -> Plan:
        steps = block * self._steps_per_block + np.arange(self._steps_per_block, dtype=np.int64)
        positions = (steps[:, None] * self.batch_size + self.rows).ravel()
        epochs, indices = np.divmod(positions, self.size)
        order_key = hashing.fold_wide(_root_key("order", self.seed), epochs)
        ids = permute(indices, self.size, order_key) if self.shuffle else indices.astype(np.int32)
        draws = _draws("train", self.seed, steps.repeat(len(self.rows)), epochs, ids)
        return Plan(ids, draws, self.derive(draws))


class EvalSampler(Sampler):
    """One visit to each example, in order, with the last batch padded."""

    def __call__(self, step: int) -> Plan:
        positions = step * self.batch_size + self.rows
        ids = np.where(positions < self.size, positions, -1).astype(np.int32)
        only_visit = np.zeros(1, np.int64)
        draws = _draws("eval", self.seed, np.array([step], np.int64), only_visit, ids)
        return Plan(ids, draws, self.derive(draws))
