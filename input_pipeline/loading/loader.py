"""The two streams of batches: endless and shuffled for training, one exact pass for evaluation."""

import copy
from collections.abc import Iterator
from typing import Any

from jax.sharding import Sharding

from input_pipeline.execution.device import RawBatch
from input_pipeline.execution.runner import Runner
from input_pipeline.loading.export import numpy_batches, tf_dataset, to_numpy
from input_pipeline.loading.iterator import BatchIterator
from input_pipeline.loading.maker import BatchMaker
from input_pipeline.orders.order import Order, one_pass, shuffled, unshuffled
from input_pipeline.schema import Rows, whole_number
from input_pipeline.sources.source import Source
from input_pipeline.transforms.base import Batch, Transform


class _Stream:
    _maker: BatchMaker

    @property
    def source(self) -> Source:
        return self._maker.source

    @property
    def batch_size(self) -> int:
        return self._maker.batch_size

    @property
    def transform(self) -> Transform:
        return self._maker.transform

    @property
    def sharding(self) -> Sharding:
        return self._maker.placement.sharding

    @property
    def _steps_per_pass(self) -> int:
        return -(-len(self.source) // self.batch_size)

    def _as_call(self, name: str, **more: Any) -> str:
        maker = self._maker
        arguments = {
            "batch_size": maker.batch_size,
            "seed": maker.seed,
            "transform": maker.transform if maker.transform.steps else None,
            "sharding": maker.placement.chosen,
            "num_threads": maker.num_threads,
        }
        given = (f"{key}={value!r}" for key, value in (arguments | more).items() if value is not None)
        return f"{name}({maker.source!r}, {', '.join(given)})"


def runner_of(stream: _Stream, *, num_threads: int | None = None) -> Runner:
    """What makes its batches, for timing its stages. With `num_threads`, one like it that has so many."""
    maker = stream._maker  # noqa: SLF001
    if num_threads:
        (maker := copy.copy(maker)).num_threads = num_threads  # a copy cuts its stages afresh
    return maker.runner()


class Loader(_Stream):
    """An endless stream of training batches, each a pure function of (source, order, seed, step).

    It pickles if its source and transform do, and prints as the call that made it.

    Args:
        source: The examples.
        batch_size: Rows in a batch, over all devices and processes.
        seed: Sets the order and every random draw.
        transform: Applied to each batch.
        sharding: Where the rows go. The default splits them over all devices, or those of `jax.set_mesh`.
        num_threads: How many threads make batches. The default suits the source and the
            transform. It never changes the batches.
        shuffle: Without it, every epoch is in the source's order.
        order: One of `orders`, such as `orders.balanced()`, in place of a fresh permutation each epoch.
    """

    def __init__(
        self,
        source: Source,
        batch_size: int = 256,
        *,
        seed: int = 0,
        transform: Transform | None = None,
        sharding: Sharding | None = None,
        num_threads: int | None = None,
        shuffle: bool = True,
        order: Order | None = None,
    ) -> None:
        if order is None:
            order = shuffled() if shuffle else unshuffled()
        elif not isinstance(order, Order):
            raise ValueError(f"order must be an instance of an orders.Order, not {order!r}.")
        elif not shuffle:
            raise ValueError("shuffle=False is an order of its own. Give either it or order, not both.")
        self._maker = BatchMaker(source, batch_size, seed, transform, sharding, num_threads, order)

    def __repr__(self) -> str:
        if (order := self._maker.order) == unshuffled():
            return self._as_call(type(self).__name__, shuffle=False)
        return self._as_call(type(self).__name__, order=None if order == shuffled() else order)

    @property
    def order(self) -> Order:
        return self._maker.order

    @property
    def steps_per_epoch(self) -> int:
        """Steps that take `len(source)` examples, rounded up: a batch may span two epochs."""
        return self._steps_per_pass

    def __getitem__(self, step: int) -> Batch:
        """The batch at `step`: the source's numeric fields and "id", transformed."""
        return self._maker.make(step)

    def raw(self, step: int) -> RawBatch:
        """The batch as it leaves the host, and its draws: `transform(batch, draws)` is `loader[step]`.

        It has been through a photo's leading crops, and the steps that run on the host, such as policies.
        """
        return self._maker.make(step, raw=True)

    def iterate(
        self, start: int = 0, stop: int | None = None, *, raw: bool = False, stack: int | None = None
    ) -> BatchIterator:
        """Prefetches steps `start` to `stop`. With `raw`, it yields what `raw(step)` gives.

        With `stack`, it yields that many steps at a time, as arrays of (stack, batch, ...) for `lax.scan`.
        The last before `stop` may be fewer.
        """
        stop = None if stop is None else whole_number("stop", stop)
        stack = None if stack is None else whole_number("stack", stack, least=1)
        return BatchIterator(self._maker, whole_number("start", start), stop, raw, stack)

    def epoch(self, number: int, *, raw: bool = False, stack: int | None = None) -> BatchIterator:
        """`iterate` over the steps that start in that epoch, from 0. Epoch after epoch, they make the stream.

        In any order, an epoch is `len(source)` examples. Its last batch is filled from the next.
        """
        first = whole_number("The epoch", number) * len(self.source)
        start, stop = (-(-position // self.batch_size) for position in (first, first + len(self.source)))
        return self.iterate(start, stop, raw=raw, stack=stack)

    def as_numpy(self, start: int = 0, stop: int | None = None) -> Iterator[Rows]:
        """As `iterate`, with this process's rows as writable NumPy arrays, for PyTorch or Keras."""
        return numpy_batches(self.iterate(start, stop))

    def as_tf_dataset(self, start: int = 0, stop: int | None = None) -> Any:
        """The same as a `tf.data.Dataset`, with a static element spec."""
        return tf_dataset(lambda step: to_numpy(self[step]), start, stop)

    def __iter__(self) -> BatchIterator:
        return self.iterate()

    def __len__(self) -> int:
        raise TypeError("A Loader is endless, so it has no len(). Use steps_per_epoch, or iterate(stop=...).")

    def __bool__(self) -> bool:
        return True


class EvalBatches(_Stream):
    """What `eval_batches` returns."""

    def __init__(self, maker: BatchMaker) -> None:
        self._maker = maker

    def __repr__(self) -> str:
        return self._as_call("eval_batches")

    def __len__(self) -> int:
        return self._steps_per_pass

    def __iter__(self) -> Iterator[Batch]:
        with BatchIterator(self._maker, 0, len(self), raw=False) as batches:
            yield from batches

    def as_numpy(self) -> Iterator[Rows]:
        """The pass, with this process's rows as writable NumPy arrays."""
        return numpy_batches(iter(self))

    def as_tf_dataset(self) -> Any:
        """The same as a `tf.data.Dataset`, with a static element spec."""
        return tf_dataset(lambda step: to_numpy(self._maker.make(step)), 0, len(self))


def eval_batches(
    source: Source,
    batch_size: int = 256,
    *,
    transform: Transform | None = None,
    sharding: Sharding | None = None,
    seed: int = 0,
    num_threads: int | None = None,
) -> EvalBatches:
    """One pass over `source` in order, the same each time it is iterated.

    Every batch is full-size. The boolean "mask" marks the real rows; the rest have id -1, and are
    zeros until the transform changes them. The arguments are `Loader`'s.
    """
    return EvalBatches(BatchMaker(source, batch_size, seed, transform, sharding, num_threads, one_pass()))
