"""The two streams of batches: endless and shuffled for training, one exact pass for evaluation."""

from collections.abc import Iterator

from jax.sharding import Sharding

from input_pipeline.batches import BatchMaker, RawBatch
from input_pipeline.errors import whole_number
from input_pipeline.iterator import BatchIterator
from input_pipeline.source import Source
from input_pipeline.transforms.base import Batch, Transform


class _Stream:
    _training: bool

    def __init__(
        self,
        source: Source,
        batch_size: int = 256,
        *,
        seed: int = 0,
        transform: Transform | None = None,
        sharding: Sharding | None = None,
        num_threads: int | None = None,
    ) -> None:
        self._maker = BatchMaker(
            source,
            training=self._training,
            batch_size=batch_size,
            seed=seed,
            transform=transform,
            sharding=sharding,
            num_threads=num_threads,
        )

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


class Loader(_Stream):
    """An endless stream of training batches, each a pure function of (source, seed, step).

    Args:
        source: The examples.
        batch_size: Rows in a batch, over all devices and processes.
        seed: Sets the order and every random draw.
        transform: Applied to each batch, under `jit`.
        sharding: Where the rows go. The default splits them over all devices.
        num_threads: How many threads read: by default one, or for photos one a core. It
            never changes the batches.
    """

    _training = True

    @property
    def steps_per_epoch(self) -> int:
        """Steps needed to see every example, rounded up: a batch may span two epochs."""
        return self._steps_per_pass

    def __getitem__(self, step: int) -> Batch:
        """The batch at `step`: the source's numeric fields and "id", transformed."""
        return self._maker.finish(self._maker.fetch_to_finish(step))

    def raw(self, step: int) -> RawBatch:
        """The untransformed batch and its draws: `transform(batch, draws)` is `loader[step]`."""
        return self._maker.fetch(step)

    def iterate(self, start: int = 0, stop: int | None = None, *, raw: bool = False) -> BatchIterator:
        """Prefetches steps `start` to `stop`. With `raw`, it yields what `raw(step)` gives."""
        stop = None if stop is None else whole_number("stop", stop)
        return BatchIterator(self._maker, whole_number("start", start), stop, raw)

    def __iter__(self) -> BatchIterator:
        return self.iterate()

    def __len__(self) -> int:
        raise TypeError("A Loader is endless, so it has no len(). Use steps_per_epoch, or iterate(stop=...).")

    def __bool__(self) -> bool:
        return True


class EvalBatches(_Stream):
    """What `eval_batches` returns."""

    _training = False

    def __len__(self) -> int:
        return self._steps_per_pass

    def __iter__(self) -> Iterator[Batch]:
        with BatchIterator(self._maker, 0, len(self), raw=False) as batches:
            yield from batches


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

    Every batch is full-size. The boolean "mask" marks the real rows; the rest are zeros with id -1.
    The arguments are `Loader`'s.
    """
    return EvalBatches(
        source, batch_size, seed=seed, transform=transform, sharding=sharding, num_threads=num_threads
    )
