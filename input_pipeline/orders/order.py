"""From steps to their ids and random keys, for this process's rows alone."""

import abc
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from input_pipeline import hashing
from input_pipeline.hashing import Value
from input_pipeline.schema import Info, Rows, whole_number

# A random permutation that needs no memory, so any entry costs what the first does.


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


# What an order is, and those that go through the examples epoch by epoch.


Drawn = tuple[np.ndarray, np.ndarray]  # ids, and their visits
Fitted = Callable[[np.ndarray], Drawn]


class Examples(Protocol):
    """What an order may ask of a source."""

    info: Info
    part_sizes: tuple[int, ...]

    def __len__(self) -> int: ...

    def column(self, name: str) -> Any: ...


class Stream(NamedTuple):
    """All that an order may depend on, beside the position."""

    source: Examples
    batch_size: int
    seed: int


class Order(Value, abc.ABC):
    """A pure function of the position. Row r of step s is position `s * batch_size + r`."""

    depends_on_batch_size: ClassVar[bool] = False

    @abc.abstractmethod
    def __call__(self, positions: np.ndarray, stream: Stream) -> Drawn:
        """The id at each position, and its visit: a number that differs each time that id comes.

        An example's draws follow from its id and visit.
        """

    def fitted(self, stream: Stream) -> Fitted:
        """The function for one stream. A loader asks once, so this is the place to read the source."""
        return functools.partial(_drawn, self, stream)

    @property
    def name(self) -> str:
        """What a saved position calls it."""
        return f"{self!r:.200}"

    def digest(self, source_digest: str) -> str:
        """Names the source in this order, in a saved position."""
        try:
            return hashing.digest_of(source_digest, type(self).__name__, self._compared())
        except TypeError:
            raise ValueError(f"{self!r} holds more than data. Give it its own digest method.") from None


def _drawn(order: Order, stream: Stream, positions: np.ndarray) -> Drawn:
    return order(positions, stream)


class shuffled(Order):
    """Epoch after epoch, each a fresh permutation."""

    def __call__(self, positions: np.ndarray, stream: Stream) -> Drawn:
        epochs, indices = np.divmod(positions, len(stream.source))
        key = hashing.fold_wide(hashing.named_key(f"order/{stream.seed}"), epochs)
        return permute(indices, len(stream.source), key), epochs

    def digest(self, source_digest: str) -> str:
        return source_digest


class unshuffled(Order):
    """Epoch after epoch, each as the source has it."""

    def __call__(self, positions: np.ndarray, stream: Stream) -> Drawn:
        epochs, indices = np.divmod(positions, len(stream.source))
        return indices, epochs

    def digest(self, source_digest: str) -> str:
        return hashing.digest_of(source_digest, "in order")


class one_pass(Order):
    """Each example once, and then padding, whose id is -1."""

    def __call__(self, positions: np.ndarray, stream: Stream) -> Drawn:
        return np.where(positions < len(stream.source), positions, -1), np.zeros_like(positions)


# From steps to their ids and random keys, for this process's rows alone.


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
