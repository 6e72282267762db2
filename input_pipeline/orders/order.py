"""To add an order, subclass `ip.orders.Order` and define `__call__`.

The method receives a NumPy array of int64 positions, and a `stream` that has the attributes `source`,
`batch_size` and `seed`. It returns an id and a visit for each position. The result may depend only on those
arguments, because positions arrive in any grouping and on any thread.

```python
import numpy as np

import input_pipeline as ip


class backwards(ip.orders.Order):
    def __call__(self, positions, stream):
        epochs, places = np.divmod(positions, len(stream.source))
        return len(stream.source) - 1 - places, epochs  # the ids, and their visits


batch = ip.Loader(ip.load("mnist"), 8, order=backwards())[0]
```

- The subclass becomes a frozen dataclass, so declare its arguments as fields. Override `check` to validate
  them.
- The class's name and its arguments identify the order in a saved position. If an argument is anything other
  than numbers, strings and arrays, override `digest`.
- To read the source, override `fitted`, which a loader calls once.
- If the result depends on the batch size, set `depends_on_batch_size = True`.

**On the devices.** `Loader.on_device` traces the same code. A position needs 64 bits, but JAX's integers have
32 by default. So the positions are then `Wide` arrays, which hold each number in two 32-bit words. They
support these operations:

- `+`, `-`, `*`, `//`, `%` and `>>`, in int64. A divisor must be from 1 to `2**32 - 1`, and a shift must be by
  a constant.
- Comparisons, and `&`, `|` and `~` on their results.
- `np.divmod`, `np.where`, `np.minimum`, `np.maximum`, `np.searchsorted` and `np.zeros_like`.

They do not support floats, in-place operations, or `astype` to any type but int64.

A device cannot raise an error, so the range of every value is tracked while tracing. `on_device` rejects an
order unless those ranges prove that every id and every index is valid. A final `%` is enough for that.

To look positions up in a table of integers, make the table an argument of a `jax.tree_util.Partial`.
`on_device` then copies it to the devices.

```python
from jax.tree_util import Partial


def cycle(table, positions):
    return table[positions % len(table)], positions // len(table)


class only_zeros(ip.orders.Order):
    def __call__(self, positions, stream):
        return self.fitted(stream)(positions)

    def fitted(self, stream):
        return Partial(cycle, np.flatnonzero(stream.source.column("label") == 0))


batch = ip.Loader(ip.load("mnist"), 8, order=only_zeros()).on_device().batch(0)
```
"""

# This module also holds the default orders, and the sampler that turns steps into ids and random keys.

import abc
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from input_pipeline import hashing
from input_pipeline.orders.wide import Wide
from input_pipeline.schema import Info, Rows, whole_number

Drawn = tuple[np.ndarray, ...]  # (ids, visits) or (ids, visits, flips), as `Order.__call__` describes.
Fitted = Callable[[np.ndarray], Drawn]  # An order that is bound to one stream, and takes only positions.
Stages = Sequence[Callable[[Rows, np.ndarray], Rows]]

MAX_POSITIONS = 2**62

_FEISTEL_ROUNDS = 8
_ROWS_PER_BLOCK = 16384  # This is enough to hide NumPy's cost per call, and few enough to stay in cache.
# Threads that fetch several steps at once contend for the GIL, which NumPy releases at each call.
_MULTI_STEP_BLOCK_FACTOR = 4
_BLOCKS_KEPT = 3  # Threads may be in two blocks while a third is planned ahead.


class Examples(Protocol):
    """The part of a source that an order may use."""

    info: Info
    part_sizes: tuple[int, ...]

    def __len__(self) -> int: ...

    def column(self, name: str) -> Any: ...


class Stream(NamedTuple):
    """Everything that an order may depend on, apart from the position."""

    source: Examples
    batch_size: int
    seed: int


class Order(hashing.Value, abc.ABC):
    """The base class of orders. An order is a pure function from positions to examples.

    Row `r` of step `s` is position `s * batch_size + r`. Orders are frozen values: they compare by their
    arguments, can be pickled, and print as the call that made them.

    Attributes:
        depends_on_batch_size: Whether a different batch size would put different examples at the same
            positions.
    """

    depends_on_batch_size: ClassVar[bool] = False

    @abc.abstractmethod
    def __call__(self, positions: np.ndarray, stream: Stream) -> Drawn:
        """Returns the example at each position.

        Args:
            positions: A vector of int64 positions.
            stream: An object with the loader's `source`, `batch_size` and `seed`.

        Returns:
            `(ids, visits)`, two integer arrays with an entry for each position. A visit is a number that
            differs each time that an id appears, such as the epoch. An example's random draws depend on its
            id and visit.

            `alternating_flip` shows one side on odd visits and the other on even visits. If an id's visits do
            not alternate between odd and even, return a third array, `flips`, whose parity is used instead.
        """

    def fitted(self, stream: Stream) -> Fitted:
        """Binds this order to one stream. A loader calls this once, so override it to read the source.

        Args:
            stream: An object with the loader's `source`, `batch_size` and `seed`.

        Returns:
            A function that takes only the positions, and returns what `__call__` does. If it is a
            `jax.tree_util.Partial`, `Loader.on_device` copies its arguments to the devices. They must then be
            integers or arrays of integers.
        """
        return functools.partial(_call_order, self, stream)

    @property
    def name(self) -> str:
        """The name under which a saved position records this order, for error messages."""
        return f"{self!r:.200}"

    def digest(self, source_digest: str) -> str:
        """Returns the hash by which a saved position identifies a source in this order.

        Args:
            source_digest: The source's `digest`.

        Raises:
            ValueError: If an argument of the order is not plain data. Override this method for such an order.
        """
        try:
            return hashing.digest_of(source_digest, type(self).__name__, self._compared())
        except TypeError:
            raise ValueError(
                f"{self!r} has an argument that is not plain data. Give it its own digest method."
            ) from None


def _call_order(order: Order, stream: Stream, positions: np.ndarray) -> Drawn:
    return order(positions, stream)


class shuffled(Order):
    """Goes through the source epoch after epoch, with a new permutation for each. This is the default."""

    def __call__(self, positions: np.ndarray, stream: Stream) -> Drawn:
        epochs, indices = np.divmod(positions, len(stream.source))
        key = fold_wide(hashing.named_key(f"order/{stream.seed}"), epochs)
        return permute(indices, len(stream.source), key), epochs

    def digest(self, source_digest: str) -> str:
        return source_digest


class unshuffled(Order):
    """Goes through the source epoch after epoch, in the source's own order."""

    def __call__(self, positions: np.ndarray, stream: Stream) -> Drawn:
        epochs, indices = np.divmod(positions, len(stream.source))
        return indices, epochs

    def digest(self, source_digest: str) -> str:
        return hashing.digest_of(source_digest, "in order")


class one_pass(Order):
    """Gives each example once, and then padding, whose id is -1."""

    def __call__(self, positions: np.ndarray, stream: Stream) -> Drawn:
        return np.where(positions < len(stream.source), positions, -1), np.zeros_like(positions)


def low_words(numbers: Any) -> hashing.Words:
    """Returns the lower 32 bits of each of a NumPy or `Wide` array's integers."""
    return jnp.asarray(numbers.low) if isinstance(numbers, Wide) else numbers.astype(np.uint32)


def fold_wide(key: hashing.Key, numbers: Any) -> hashing.Key:
    """Derives a new key from `key` and each of a NumPy or `Wide` array's integers, which may have 64 bits."""
    return hashing.fold(key, low_words(numbers), low_words(numbers >> 32))


def permute(indices: Any, size: Any, key: hashing.Key) -> Any:
    """Maps each index through the random permutation of `range(size)` that its key chooses.

    The permutation needs no memory. A Feistel network shuffles the cells of a near-square grid that just
    covers `size`. The few indices that land on a spare cell go through again, which keeps it a bijection.

    Args:
        indices: Integers below `size`.
        size: One size, or one for each index.
        key: One key, or one for each index.
    """
    if isinstance(indices, Wide):
        return _permute_on_device(indices, Wide.of(size), key)
    grids = np.array(_grid(np, np.asarray(size, np.uint32)))
    cells = indices.astype(np.uint32)
    key_a, key_b = (np.broadcast_to(word, cells.shape) for word in key)
    pending = np.arange(len(cells))
    while len(pending):
        height, width, sizes = grids if grids.ndim == 1 else grids[:, pending]
        cells[pending] = _shuffle_cells(cells[pending], height, width, (key_a[pending], key_b[pending]))
        pending = pending[cells[pending] >= sizes]
    return cells.astype(np.int32)


def _permute_on_device(indices: Wide, size: Wide, key: hashing.Key) -> Wide:
    """Does what `permute` does with arrays of a fixed shape, in which the finished cells are masked."""
    height, width, sizes = _grid(jnp, low_words(size))

    def shuffle_pending(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        cells, is_pending = state
        cells = jnp.where(is_pending, _shuffle_cells(cells, height, width, key), cells)
        return cells, cells >= sizes

    start = low_words(indices), jnp.ones(indices.shape, bool)
    cells, _ = jax.lax.while_loop(lambda state: state[1].any(), shuffle_pending, start)
    return Wide.below(size.bounds[1], cells)


def _grid(xp: Any, size: Any) -> tuple[Any, Any, Any]:
    """Returns the height and width of the grid that covers a uint32 size, and the size."""
    root = xp.round(xp.sqrt((size - 1).astype(np.float32))).astype(np.uint32)
    height = xp.maximum(4, root + (root * root < size))  # A smaller grid would be biased.
    return height, xp.maximum(4, (size + height - 1) // height), size


def _shuffle_cells(cells: Any, height: Any, width: Any, key: hashing.Key) -> Any:
    row, column = divmod(cells, width)
    for turn in range(0, _FEISTEL_ROUNDS, 2):
        row += hashing.bits(key, column + (turn << 16)) >> 1
        row -= row // height * height  # NumPy vectorizes `//`, but not `%`.
        column += hashing.bits(key, row + ((turn + 1) << 16)) >> 1
        column -= column // width * width
    return row * width + column


def random_keys(drawn: Sequence[Any], steps: Any, seed: int, *, training: bool = True) -> Any:
    """Returns the `Plan.keys` of some steps' rows.

    Args:
        drawn: What the order gave for the rows, step after step.
        steps: The steps.
        seed: The stream's seed.
        training: Whether to use training's keys. Evaluation has its own.
    """
    xp: Any = jnp if isinstance(steps, Wide) else np
    example, batch, lasting = (
        hashing.named_key(f"{'train' if training else 'eval'}/{name}/{seed}")
        for name in ("example", "batch", "lasting")
    )
    ids, visits = low_words(drawn[0]), drawn[1]
    flips = low_words(drawn[-1])  # These are the visits, unless the order gave a third array.
    example_key = hashing.fold(fold_wide(example, visits), ids)
    batch_key = [word.repeat(len(ids) // len(word)) for word in fold_wide(batch, steps)]
    return xp.stack([*example_key, *batch_key, (lasting[0] ^ ids) << 1 | flips & 1], axis=-1)


class Plan(NamedTuple):
    """What is known about some rows of a batch before anything is read.

    Attributes:
        rows: "id", as int32, and any fields that the sampler's `stages` add.
        keys: Five uint32 for each row. Two are the key of this visit of the example, and two are the key of
            the batch. The last is the same at each visit, except for its lowest bit, which alternates.
    """

    rows: Rows
    keys: np.ndarray

    def at(self, index: int | jax.Array) -> "Plan":
        """Returns one step's plan, from a plan whose arrays have a first axis of steps."""
        count = len(self.keys)
        if not isinstance(index, jax.core.Tracer) and not -count <= index < count:
            raise IndexError(
                f"The plan has {count} steps, so it has no row {index}. Count from its first step."
            )
        return jax.tree.map(lambda steps: steps[index], self)


class Sampler:
    """Computes the ids and random keys of this process's rows. It is thread-safe.

    It plans a block of thousands of rows at once and caches it, so a batch pays for few calls into NumPy.

    Args:
        order: The order of the examples.
        stream: The source, the global batch size and the seed.
        rows: The rows of each global batch to plan.
        training: Whether to use training's keys. Evaluation has its own, and allows the id -1 for padding.
        stages: Functions of `(rows, keys)` that add fields to a plan, for work that is cheaper in bulk.
        fitted: The result of `order.fitted(stream)`, if the caller has it already.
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
        self.rows = rows
        self.batch_size = stream.batch_size
        self._order = order
        self._source = stream.source
        self._stages = stages
        self._fitted = fitted or order.fitted(stream)
        self._seed, self._training = stream.seed, training
        self._steps_per_block = max(1, _ROWS_PER_BLOCK // len(rows))
        self._recent_blocks: dict[range, Plan] = {}
        self._lock = threading.Lock()

    def plan(self, steps: range) -> Plan:
        """Returns the plans of consecutive steps, joined end to end."""
        whole_number("step", steps[-1], below=MAX_POSITIONS // self.batch_size)
        length, pieces = self._block_length(steps), []
        for start in range(steps[0] - steps[0] % length, steps.stop, length):
            wanted = slice(
                max(steps.start - start, 0) * len(self.rows), (steps.stop - start) * len(self.rows)
            )
            pieces.append((self._cached_block(range(start, start + length)), wanted))
        names = pieces[0][0].rows
        rows = {name: np.concatenate([plan.rows[name][wanted] for plan, wanted in pieces]) for name in names}
        return Plan(rows, np.concatenate([plan.keys[wanted] for plan, wanted in pieces]))

    def steps_to_plan_ahead(self, steps: range) -> range | None:
        """Returns the first `len(steps)` steps of the next block, or None if it is not time to plan that.

        It is time when a quarter of this block has gone by, which keeps the work out of a run's start. A
        block that lasts for fewer than four such fetches is never planned ahead.
        """
        length = self._block_length(steps)
        start = steps[-1] - steps[-1] % length
        is_time = 4 * len(steps) <= length and start + length // 4 in steps
        return range(start + length, start + length + len(steps)) if is_time else None

    def drawn(self, steps: range) -> np.ndarray:
        """Returns only the ids and the visits of these steps, as the two rows of an int64 array."""
        return self._draw(steps)[:2]

    def _block_length(self, steps: range) -> int:
        """Returns the steps in a block. A user's order may fail far ahead, so it never gets long ones."""
        is_long = len(steps) > 1 and type(self._order) is shuffled
        return self._steps_per_block * (_MULTI_STEP_BLOCK_FACTOR if is_long else 1)

    def _cached_block(self, steps: range) -> Plan:
        if plan := self._recent_blocks.get(steps):  # The lock may be held while the next block is planned.
            return plan
        with self._lock:
            if steps not in self._recent_blocks:
                blocks = [*self._recent_blocks.items(), (steps, self._plan_block(steps))]
                self._recent_blocks = dict(blocks[-_BLOCKS_KEPT:])
            return self._recent_blocks[steps]

    def _plan_block(self, block: range) -> Plan:
        drawn = self._draw(block)
        steps = np.arange(block.start, block.stop, dtype=np.int64)
        keys = random_keys(list(drawn), steps, self._seed, training=self._training)
        rows = {"id": drawn[0].astype(np.int32)}
        for stage in self._stages:
            rows = stage(rows, keys)
        return Plan(rows, keys)

    def _draw(self, steps: range) -> np.ndarray:
        """Calls the order, which may be a user's, and checks its result."""
        positions = np.arange(steps.start, steps.stop)[:, None] * self.batch_size + self.rows
        drawn = np.asarray(self._fitted(positions.ravel()))
        if drawn.shape not in ((2, positions.size), (3, positions.size)) or drawn.dtype.kind not in "iu":
            raise ValueError(f"{self._order!r} must return (ids, visits), with integers for each position.")
        size = len(self._source)
        if drawn[0].min() < (0 if self._training else -1) or drawn[0].max() >= size:
            raise ValueError(f"{self._order!r} gave an id outside the source. Use ids from 0 to {size - 1}.")
        return drawn.astype(np.int64, copy=False)
