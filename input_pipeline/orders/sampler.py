"""From steps to their ids and random keys, for this process's rows alone."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.base import hashing
from input_pipeline.base.errors import whole_number
from input_pipeline.base.schema import Rows
from input_pipeline.orders.order import Fitted, Order, Stream, shuffled

_ROWS_PER_BLOCK = 16384  # enough to hide NumPy's cost per call, few enough to stay in cache
_LONGER_FOR_BURSTS = 4  # their threads vie for Python's lock, which NumPy lets go at each call

Stages = Sequence[Callable[[Rows, np.ndarray], Rows]]


class Plan(NamedTuple):
    """Some rows of a batch, before anything is read."""

    rows: Rows  # "id", as int32, and whatever the sampler's `stages` add
    keys: np.ndarray  # uint32, laid out as transforms/rng.py says


class Sampler:
    """Plans the given `rows` of each batch, many steps at a time. Any thread may call it.

    `stages` are work on the keys that is cheaper in bulk.
    """

    def __init__(
        self,
        order: Order,
        stream: Stream,
        rows: np.ndarray,
        training: bool = True,
        stages: Stages = (),
        fitted: Fitted | None = None,
    ) -> None:
        self._order, self._stream, self.rows, self._stages = order, stream, rows, stages
        self._draw, self.batch_size = fitted or order.fitted(stream), stream.batch_size
        purpose, self._least_id = ("train", 0) if training else ("eval", -1)
        self._example_key = hashing.named_key(f"{purpose}/example/{stream.seed}")
        self._batch_key = hashing.named_key(f"{purpose}/batch/{stream.seed}")
        self._lasting_key = hashing.named_key(f"{purpose}/lasting/{stream.seed}")
        self._steps_per_block = max(1, _ROWS_PER_BLOCK // len(rows))
        self._latest: dict[range, Plan] = {}
        self._lock = threading.Lock()

    def plan(self, steps: range) -> Plan:
        """Consecutive steps, end to end."""
        whole_number("step", steps[-1], below=2**62 // self._stream.batch_size)
        is_long = len(steps) > 1 and type(self._order) is shuffled  # another may not reach so far
        length = self._steps_per_block * (_LONGER_FOR_BURSTS if is_long else 1)
        blocks = [range(n, n + length) for n in range(steps[0] - steps[0] % length, steps.stop, length)]
        plans, size = list(map(self._block, blocks)), len(self.rows)
        wanted = [slice(max(steps.start - x.start, 0) * size, (steps.stop - x.start) * size) for x in blocks]

        def cut(parts: list[np.ndarray]) -> np.ndarray:
            return np.concatenate([part[own] for part, own in zip(parts, wanted, strict=True)])

        rows = {name: cut([plan.rows[name] for plan in plans]) for name in plans[0].rows}
        return Plan(rows, cut([plan.keys for plan in plans]))

    def _block(self, steps: range) -> Plan:
        with self._lock:
            if steps not in self._latest:  # the one before stays, as another thread may be behind
                self._latest = {**dict(list(self._latest.items())[-1:]), steps: self._plan_block(steps)}
            return self._latest[steps]

    def drawn(self, steps: range) -> np.ndarray:
        """Just the ids and visits."""
        positions = np.arange(steps.start, steps.stop)[:, None] * self._stream.batch_size + self.rows
        return self._checked(self._draw(positions.ravel()), positions.size)

    def _plan_block(self, block: range) -> Plan:
        steps, (ids, visits) = np.arange(block.start, block.stop, dtype=np.int64), self.drawn(block)
        example_key = hashing.fold(hashing.fold_wide(self._example_key, visits), ids.astype(np.uint32))
        batch_key = (word.repeat(len(self.rows)) for word in hashing.fold_wide(self._batch_key, steps))
        lasting = (self._lasting_key[0] ^ ids.astype(np.uint32)) << 1 | visits.astype(np.uint32) & 1
        rows, keys = {"id": ids.astype(np.int32)}, np.stack([*example_key, *batch_key, lasting], axis=-1)
        for stage in self._stages:
            rows = stage(rows, keys)
        return Plan(rows, keys)

    def _checked(self, found: Any, count: int) -> np.ndarray:
        pair, size = np.asarray(found), len(self._stream.source)
        if pair.shape != (2, count) or pair.dtype.kind not in "iu":
            raise ValueError(f"{self._order!r} must return (ids, visits), with integers for each position.")
        if pair[0].min() < self._least_id or pair[0].max() >= size:
            raise ValueError(f"{self._order!r} gave an id outside the source. Keep to 0 to {size - 1}.")
        return pair.astype(np.int64, copy=False)
