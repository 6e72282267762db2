"""The two streams of batches: endless and shuffled for training, and one exact pass for evaluation."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh, Sharding

from input_pipeline.execution import device_data
from input_pipeline.execution.device import Placement, RawBatch, current_mesh
from input_pipeline.execution.device_data import DeviceData
from input_pipeline.execution.plan import ChainPlan
from input_pipeline.execution.prefetch import Runner
from input_pipeline.loading.export import numpy_batches, tf_dataset, to_numpy
from input_pipeline.loading.iterator import BatchIterator
from input_pipeline.orders.order import Fitted, Order, Sampler, Stream, one_pass, shuffled, unshuffled
from input_pipeline.schema import ORIGINAL_SIZE, Info, Rows, whole_number
from input_pipeline.sources.source import Source
from input_pipeline.transforms.base import Batch, Transform, boxes_before, chain


class Batches:
    """The base of `Loader` and of what `eval_batches` returns. Only its iterators have a position."""

    def __init__(
        self,
        source: Source,
        batch_size: int,
        seed: int,
        transform: Transform | None,
        sharding: Sharding | None,
        num_threads: int | None,
        order: Order,
    ) -> None:
        if not isinstance(source, Source):
            raise ValueError(
                f"Expected a source, not a {type(source).__name__}. Make one with load(name, split=...), "
                "from_arrays(dict) or as_source(object)."
            )
        self._stream = Stream(
            source, whole_number("batch_size", batch_size, least=1), whole_number("seed", seed)
        )
        self._source, self._order = source, order
        self._transform = chain() if transform is None else transform
        chain(self._transform)  # This refuses what is not a transform.
        self._num_threads = None if num_threads is None else whole_number("num_threads", num_threads, least=1)
        placement = Placement(sharding, self.batch_size)
        self._chosen_placement = None if sharding is None else placement
        self._placements: dict[Mesh | None, Placement] = {current_mesh(): placement}
        self._runners: dict[tuple[Placement, bool], Runner] = {}
        self.runner(raw=True)  # This refuses at once a chain or an order that does not fit the source.

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the plans, which the process that unpickles this makes for its own devices."""
        kept = {name: value for name, value in vars(self).items() if name not in ("_chain_plan", "_fitted")}
        return kept | {"_placements": {}, "_runners": {}}

    @property
    def source(self) -> Source:
        return self._source

    @property
    def batch_size(self) -> int:
        return self._stream.batch_size

    @property
    def seed(self) -> int:
        return self._stream.seed

    @property
    def order(self) -> Order:
        return self._order

    @property
    def transform(self) -> Transform:
        return self._transform

    @property
    def sharding(self) -> Sharding:
        return self._placement().sharding

    def runner(self, *, raw: bool = False) -> Runner:
        """Returns what makes the batches on the present devices. It is not part of the public interface."""
        placement = self._placement()
        if (placement, raw) not in self._runners:
            plan, is_training = self._chain_plan, self.order != one_pass()
            make_sampler = functools.partial(
                Sampler, self.order, self._stream, training=is_training, fitted=self._fitted
            )
            self._runners[placement, raw] = Runner(plan, placement, make_sampler, self._num_threads, raw=raw)
        return self._runners[placement, raw]

    @functools.cached_property
    def _chain_plan(self) -> ChainPlan:
        return ChainPlan(self.source, self.transform, self.batch_size, is_padded=self.order == one_pass())

    @functools.cached_property
    def _fitted(self) -> Fitted:
        return self.order.fitted(self._stream)

    def _placement(self) -> Placement:
        """Returns the user's placement, or else one that follows the mesh that is set now."""
        if self._chosen_placement:
            return self._chosen_placement
        mesh = current_mesh()
        if mesh not in self._placements:
            self._placements[mesh] = Placement(None, self.batch_size)
        return self._placements[mesh]

    @property
    def _steps_per_pass(self) -> int:
        return -(-len(self.source) // self.batch_size)

    def as_html(
        self,
        title: str,
        *,
        size: str | None = None,
        info: Info | None = None,
        more: Sequence[tuple[str, str]] = (),
    ) -> str:
        """Returns a summary and the start of the first batch. It is not part of the public interface.

        Args:
            title: The words before the source's name in the title.
            size: Replaces the text that says how many examples there are.
            info: Replaces the source's info in the summary.
            more: The headings and texts of further lines.
        """
        # Only notebooks pay for these imports.
        from input_pipeline.display.notebook import summary_html
        from input_pipeline.display.summary import describe
        from input_pipeline.loading.preview import draw_first_rows

        is_training = self.order != one_pass()

        def draw() -> Any:
            rows = np.arange(self.batch_size)
            sampler = Sampler(self.order, self._stream, rows, training=is_training, fitted=self._fitted)
            batch = "training step 0" if is_training else "the first batch"
            return draw_first_rows(self._chain_plan, sampler.plan(range(1)), batch)

        steps = f"{self._steps_per_pass:,} {'per epoch' if is_training else 'in all'}"
        lines = [
            ("examples", size or f"{len(self.source):,}"),
            *describe(info or self.source.info),
            ("batches", f"{steps}, of size {self.batch_size:,}"),
            ("order", repr(self.order)),
            ("seed", str(self.seed)),
            ("transform", repr(self.transform)),
            *more,
        ]
        return summary_html(f"{title} {self.source.info.name}", lines, draw)

    def _as_call(self, name: str, **more: Any) -> str:
        arguments = {
            "batch_size": self.batch_size,
            "seed": self.seed,
            "transform": self.transform if self.transform.steps else None,
            "sharding": self._placement().chosen,
            "num_threads": self._num_threads,
        }
        given = (f"{key}={value!r}" for key, value in (arguments | more).items() if value is not None)
        return f"{name}({self.source!r}, {', '.join(given)})"


class Loader(Batches):
    """An endless stream of training batches, each a pure function of (source, order, seed, step).

    It pickles if its source and transform do, and prints as the call that made it. A notebook shows its
    settings and the first rows of step 0.

    Args:
        source: The examples.
        batch_size: The number of rows in a batch, over all devices and processes.
        seed: Sets the order and every random draw.
        transform: The transform to apply to each batch.
        sharding: Where the rows go. The default splits them over all devices, or those of `jax.set_mesh`.
        num_threads: How many threads make batches. The default suits the source and the
            transform. It never changes the batches.
        shuffle: If False, every epoch is in the source's order.
        order: One of `orders`, such as `orders.balanced()`, in place of a fresh permutation each epoch.

    Raises:
        ValueError: An argument is wrong, or a step of the transform cannot take the source's examples.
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
        super().__init__(source, batch_size, seed, transform, sharding, num_threads, order)

    def __repr__(self) -> str:
        if self.order == unshuffled():
            return self._as_call(type(self).__name__, shuffle=False)
        return self._as_call(type(self).__name__, order=None if self.order == shuffled() else self.order)

    def _repr_html_(self) -> str:
        return self.as_html("Loader of")

    @property
    def steps_per_epoch(self) -> int:
        """How many steps take `len(source)` examples, rounded up. A batch may span two epochs."""
        return self._steps_per_pass

    def __getitem__(self, step: int) -> Batch:
        """Returns the batch at `step`: the source's numeric fields and "id", transformed."""
        return self.runner().make(whole_number("step", step))

    def raw(self, step: int) -> RawBatch:
        """Returns the batch at `step` as it leaves the host, and its random draws.

        `loader.transform(batch, draws)` then gives `loader[step]`, and can be part of your own `jit`. The
        batch has been through a photo's leading crops, and through the steps that run on the host, such as
        policies.
        """
        return self.runner(raw=True).make(whole_number("step", step))

    def iterate(
        self, start: int = 0, stop: int | None = None, *, raw: bool = False, stack: int | None = None
    ) -> BatchIterator:
        """Returns an iterator that prefetches the batches.

        Args:
            start: The first step.
            stop: The step at which to stop. By default the iterator is endless.
            raw: Whether to yield what `raw(step)` returns.
            stack: Yields this many steps at a time, as arrays of shape (stack, batch, ...) for `lax.scan`.
                The last stack before `stop` may be shorter.
        """
        stop = None if stop is None else whole_number("stop", stop)
        stack = None if stack is None else whole_number("stack", stack, least=1)
        return BatchIterator(self, whole_number("start", start), stop, raw, stack)

    def epoch(self, number: int, *, raw: bool = False, stack: int | None = None) -> BatchIterator:
        """Iterates over the steps that start in an epoch. The first epoch is number 0.

        In any order, an epoch is `len(source)` examples. Its last batch is filled from the next epoch, so
        that the epochs together make up the whole stream.
        """
        first = whole_number("The epoch", number) * len(self.source)
        start, stop = (-(-position // self.batch_size) for position in (first, first + len(self.source)))
        return self.iterate(start, stop, raw=raw, stack=stack)

    def on_device(self) -> DeviceData:
        """Copies the source to each device, so that batches can be made there, with no help from the host.

        Pass the result to a jitted function as an argument, and call its `batch(step)` inside:

            data = loader.on_device()
            batch = jax.jit(lambda data, step: data.batch(step))(data, 7)  # This is loader[7].

        With several processes, each must call this, and each reads the whole source.

        Raises:
            ValueError: If the source, the order or the transform cannot work there. The message says why.
        """
        return device_data.load(self.describe_on_device(), self._chain_plan)

    def describe_on_device(self) -> DeviceData:
        """Returns what `on_device` would, with a `jax.ShapeDtypeStruct` for each field. It reads no image.

        Raises:
            ValueError: As `on_device` does, except that it does not check whether the data fits.
        """
        return device_data.describe(self._stream, self.order, self._fitted, self._chain_plan, self.sharding)

    def as_numpy(self, start: int = 0, stop: int | None = None) -> Iterator[Rows]:
        """Iterates over this process's rows as writable NumPy arrays, for PyTorch or Keras."""
        return numpy_batches(self.iterate(start, stop))

    def as_tf_dataset(self, start: int = 0, stop: int | None = None) -> Any:
        """Returns this process's rows as a `tf.data.Dataset` with a static element spec."""
        return tf_dataset(lambda step: to_numpy(self[step]), start, stop)

    def __iter__(self) -> BatchIterator:
        return self.iterate()

    def __len__(self) -> int:
        raise TypeError("A Loader is endless, so it has no len(). Use steps_per_epoch, or iterate(stop=...).")

    def __bool__(self) -> bool:
        return True


class EvalBatches(Batches):
    """One pass over a source. See `eval_batches`."""

    def __repr__(self) -> str:
        return self._as_call("eval_batches")

    def _repr_html_(self) -> str:
        return self.as_html("Evaluation batches of")

    def __len__(self) -> int:
        return self._steps_per_pass

    def __iter__(self) -> Iterator[Batch]:
        with BatchIterator(self, 0, len(self), raw=False) as batches:
            yield from batches

    def as_numpy(self) -> Iterator[Rows]:
        """Iterates over this process's rows as writable NumPy arrays."""
        return numpy_batches(iter(self))

    def as_tf_dataset(self) -> Any:
        """Returns this process's rows as a `tf.data.Dataset` with a static element spec."""
        return tf_dataset(lambda step: to_numpy(self.runner().make(step)), 0, len(self))

    def original_boxes(self, boxes: Any, ids: Any) -> np.ndarray:
        """Maps boxes from a batch's images back to the original images, and clips them to those.

        Args:
            boxes: Left, top, right and bottom, in an array of shape (B, N, 4), such as a model's predictions.
            ids: The "id" of each of those rows. The result for a padding row means nothing.

        Raises:
            ValueError: If the transform has a policy, views, your function, or a choice of geometric steps.
        """
        if np.ndim(boxes) != 3 or np.shape(boxes)[::2] != (np.size(ids), 4):
            raise ValueError(
                f"Give boxes of shape (B, N, 4) and B ids, not {np.shape(boxes)} and {np.shape(ids)}."
            )
        ids, size = np.maximum(np.asarray(ids, np.int64), 0), self.batch_size
        sampler = Sampler(self.order, self._stream, np.arange(size), training=False, fitted=self._fitted)
        steps = range(ids.min() // size, ids.max() // size + 1)
        keys = sampler.plan(steps).keys[ids - steps.start * size]
        heights, widths = self.source.image_sizes(ids).T
        boxes = boxes_before(self.transform, np.asarray(boxes, np.float32), heights, widths, keys)
        return boxes * original_scales(self.source, ids)[:, None]


def original_scales(source: Source, ids: np.ndarray) -> np.ndarray:
    """Returns the factors, of shape (n, 4), that take each example's boxes to its file's own pixels."""
    if ORIGINAL_SIZE not in source.info.fields:
        return np.ones((len(ids), 4), np.float32)
    return np.tile(source.column(ORIGINAL_SIZE, ids) / source.image_sizes(ids), 2)[:, ::-1].astype(np.float32)


def eval_batches(
    source: Source,
    batch_size: int = 256,
    *,
    transform: Transform | None = None,
    sharding: Sharding | None = None,
    seed: int = 0,
    num_threads: int | None = None,
) -> EvalBatches:
    """Returns one pass over `source` in order, which is the same each time that it is iterated.

    Every batch is full-size, and the boolean "mask" marks its real rows. The other rows are padding: their
    "id" and integer labels are -1, their label maps are 255, and the rest is zero until the transform changes
    it.
    The arguments are those of `Loader`.
    """
    return EvalBatches(source, batch_size, seed, transform, sharding, num_threads, one_pass())
