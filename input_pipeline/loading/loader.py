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
    """The base class of `Loader` and `EvalBatches`. It is stateless: only its iterators have a position."""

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
        """The source that the examples are read from."""
        return self._source

    @property
    def batch_size(self) -> int:
        """The global batch size, over all devices and processes."""
        return self._stream.batch_size

    @property
    def seed(self) -> int:
        """The seed of the order and of every random draw."""
        return self._stream.seed

    @property
    def order(self) -> Order:
        """The order in which the examples are drawn."""
        return self._order

    @property
    def transform(self) -> Transform:
        """The transform that is applied to each batch. It is an empty chain if none was given."""
        return self._transform

    @property
    def sharding(self) -> Sharding:
        """The sharding of a batch's arrays. If none was given, it follows the current mesh."""
        return self._placement().sharding

    def runner(self, *, raw: bool = False) -> Runner:
        """Returns the `Runner` for the current devices. It is not part of the public interface."""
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
    """An endless stream of training batches.

    Each batch is a pure function of (source, order, seed, step). Ids, random draws and integer pixels are the
    same for any number of threads, devices or hosts, apart from the rounding differences described under
    "Where transforms run". By default the stream goes through the source epoch after epoch, with a new
    permutation for each. No examples are dropped, so a batch may span two epochs.

    Iterating over a loader is the same as calling `iterate()`, and `loader[step]` returns any batch in
    constant time. A loader has no `len()`. It prints as the call that made it.

    **Batches.** A batch is a dict of `jax.Array`. It holds the source's numeric fields after the transform,
    and `"id"`, the index of each row's example in the source. String labels become class numbers, and other
    text fields are left out.

    **Several hosts.** Each process reads only the rows of its own devices. All processes must ask for the
    same steps.

    **Memory.** `INPUT_PIPELINE_PREFETCH_BYTES` and `INPUT_PIPELINE_DECODING_BYTES` limit its memory. See
    "Memory budgets".

    **Pickling.** A loader can be pickled if its source and its transform can. A store or a `.npy` file is
    pickled as its path, and reopening it raises `DataError` if it has been replaced by other data. A loader
    with no `sharding` uses the devices of the process that unpickles it. A pickle is meant for another
    process that runs the same release, and not for storage.

    Start other processes with multiprocessing's `spawn` method, and pass them the loader. A forked process
    has neither JAX's threads nor an iterator's, so it gets a `RuntimeError` wherever it would otherwise hang.

    Args:
        source: The examples.
        batch_size: The global batch size, over all devices and processes. It must divide evenly among the
            sharding's shards.
        seed: The seed of the order and of every random draw.
        transform: The transform to apply to each batch. It is checked against the source when the loader is
            made.
        sharding: Any `jax.sharding.Sharding` that splits only the batch axis. By default, batches are split
            over all devices, or under `jax.set_mesh` over all axes of that mesh. An iterator keeps the mesh
            of its first batch.
        num_threads: The number of threads that decode and transform images. The default is one per core. An
            `as_source` object may not be thread-safe, so it is read on one thread unless this is set. The
            number never changes a batch.
        shuffle: If False, every epoch follows the source's own order. This cannot be combined with `order`.
        order: An order from `ip.orders`, such as `ip.orders.balanced()`, or your own `Order`. It replaces the
            default shuffle.

    Raises:
        ValueError: If an argument is invalid, or if the transform or the order does not fit the source.

    Example:
        source = ip.load("cifar10", "train")
        augment = ip.chain(ip.random_crop(32, pad=4), ip.random_flip(), ip.normalize())
        loader = ip.Loader(source, batch_size=256, seed=0, transform=augment)
        for batch in loader.iterate(stop=10):
            print(batch["image"].shape, batch["label"].shape)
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
        """The number of steps that cover `len(source)` examples, rounded up."""
        return self._steps_per_pass

    def __getitem__(self, step: int) -> Batch:
        """Returns the batch at any step, in constant time and without prefetching.

        Args:
            step: The step, counted from 0. `step * batch_size` must be below `2**62`.
        """
        return self.runner().make(whole_number("step", step))

    def raw(self, step: int) -> RawBatch:
        """Returns a batch as it leaves the host, so that the transform can run inside your own `jit`.

        The transform is then compiled together with your train step, and uint8 images cross to the device as
        uint8. The steps that always run on the host, such as the leading crops of encoded images and the
        augmentation policies, have already been applied to the raw batch, and the transform skips them.

        You may call a different transform on a raw batch. If the host has applied any steps, that transform
        must either start with the same steps, or contain no geometric step and no step that runs on the host.

        Args:
            step: The step, counted from 0.

        Returns:
            A pair `(batch, draws)`, where `draws` is a pytree of the batch's random keys.
            `loader.transform(batch, draws)` gives `loader[step]`, to within one pixel level after a resize.

        Example:
            @jax.jit
            def train_step(raw, draws):
                batch = loader.transform(raw, draws)
                return batch["image"].mean()

            train_step(*loader.raw(0))
        """
        return self.runner(raw=True).make(whole_number("step", step))

    def iterate(
        self, start: int = 0, stop: int | None = None, *, raw: bool = False, stack: int | None = None
    ) -> BatchIterator:
        """Returns an iterator that prefetches batches on background threads.

        Args:
            start: The first step.
            stop: The step before which to stop. By default the iterator is endless.
            raw: Whether to yield the `(batch, draws)` pairs that the method `raw` returns.
            stack: If given, each element holds this many consecutive steps, as arrays of shape
                `(stack, batch_size, ...)` for `lax.scan`. The second axis is the sharded one. The last stack
                before `stop` may be shorter. `start`, `stop` and saved positions still count single steps.
        """
        stop = None if stop is None else whole_number("stop", stop)
        stack = None if stack is None else whole_number("stack", stack, least=1)
        return BatchIterator(self, whole_number("start", start), stop, raw, stack)

    def epoch(self, number: int, *, raw: bool = False, stack: int | None = None) -> BatchIterator:
        """Returns an iterator over the steps that start in one epoch.

        An epoch is `len(source)` examples, whatever the order. Its last batch is filled up from the next
        epoch. So `epoch(0)`, `epoch(1)` and so on make up the whole stream, and each has `steps_per_epoch`
        steps or one fewer.

        Args:
            number: The epoch, counted from 0.
            raw: As for `iterate`.
            stack: As for `iterate`.
        """
        first = whole_number("The epoch", number) * len(self.source)
        start, stop = (-(-position // self.batch_size) for position in (first, first + len(self.source)))
        return self.iterate(start, stop, raw=raw, stack=stack)

    def on_device(self) -> DeviceData:
        """Copies the whole source to each device, so that batches can be made with no work on the host.

        Call this once, and pass the result to your jitted functions as an argument. With several processes,
        each must call it, and each reads the whole source.

        These cannot be put on the devices:

        - Encoded images, which only the host can decode. Bring them to one size, and pass them to
          `from_arrays`.
        - An `as_source` object, which may return a different example at each read. Store it with
          `source.save(path)`, and load that.
        - A transform that contains `map_numpy`. Use `map_examples` instead.
        - The order `blocks`, or an order of your own that cannot be traced.
        - A source that is larger than a GPU's or TPU's memory.
        - A value that `loader[step]` would reject, such as an integer that does not fit int32. All examples
          are read here, so that error is raised at once.

        Returns:
            A `DeviceData`, whose `batch(step)` gives `loader[step]` under `jit`.

        Raises:
            ValueError: If the source, the order or the transform cannot be put on the devices.

        Example:
            data = loader.on_device()
            batch = jax.jit(lambda data, step: data.batch(step))(data, 7)
        """
        return device_data.load(self.describe_on_device(), self._chain_plan)

    def describe_on_device(self) -> DeviceData:
        """Returns what `on_device` would, but with a `jax.ShapeDtypeStruct` in place of each field's array.

        No image is read, so the result cannot make batches. Use it to learn `nbytes`, or to find out whether
        `on_device` accepts the kind of source, the order and the transform.

        Raises:
            ValueError: As `on_device` does, except that neither the data's size nor its values are checked.
        """
        return device_data.describe(self._stream, self.order, self._fitted, self._chain_plan, self.sharding)

    def as_numpy(self, start: int = 0, stop: int | None = None) -> Iterator[Rows]:
        """Iterates over the batches as dicts of writable NumPy arrays, for PyTorch or Keras.

        With several processes, each gets only its own rows.

        Args:
            start: The first step.
            stop: The step before which to stop. By default the iterator is endless.
        """
        return numpy_batches(self.iterate(start, stop))

    def as_tf_dataset(self, start: int = 0, stop: int | None = None) -> Any:
        """Returns the batches as a `tf.data.Dataset` with a static element spec.

        This needs the package's `tf` extra. If TensorFlow has not been imported yet, it is imported with the
        GPUs hidden from it. To train a Keras model on the GPUs, import TensorFlow first.

        With several processes, each gets only its own rows, and the transform must not contain `mixup` or
        `cutmix`. Those need the processes to stay in step, and tf.data's threads do not.

        Args:
            start: The first step.
            stop: The step before which to stop. By default the data set is endless.

        Example:
            epoch = loader.as_tf_dataset(stop=loader.steps_per_epoch)
            pairs = epoch.map(lambda batch: (batch["image"], batch["label"]))  # for model.fit
        """
        return tf_dataset(lambda step: to_numpy(self[step]), start, stop)

    def __iter__(self) -> BatchIterator:
        return self.iterate()

    def __len__(self) -> int:
        raise TypeError("A Loader is endless, so it has no len(). Use steps_per_epoch, or iterate(stop=...).")

    def __bool__(self) -> bool:
        return True


class EvalBatches(Batches):
    """One pass over a source in order, as `eval_batches` returns it.

    It can be iterated any number of times, and gives the same batches each time. Its `len()` is the number of
    batches. It pickles and prints as a `Loader` does.
    """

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
        """Iterates over this process's rows of each batch, as dicts of writable NumPy arrays."""
        return numpy_batches(iter(self))

    def as_tf_dataset(self) -> Any:
        """Returns this process's rows as a `tf.data.Dataset`. See `Loader.as_tf_dataset`."""
        return tf_dataset(lambda step: to_numpy(self.runner().make(step)), 0, len(self))

    def original_boxes(self, boxes: Any, ids: Any) -> np.ndarray:
        """Maps boxes from a batch's images back to the original image files.

        This undoes the transform's geometric steps and any `store_size`, and clips the boxes to the images.

        Args:
            boxes: An array of shape `(B, N, 4)` with left, top, right and bottom, such as a model's
                predictions.
            ids: The `"id"` of each of the `B` rows.

        Returns:
            A NumPy array of shape `(B, N, 4)`. The result for a padding row is meaningless.

        Raises:
            ValueError: If the transform contains a policy, a function of your own, or geometric steps inside
                `views`, `maybe` or `one_of`. If that step moves no pixels, call this method on a second
                `eval_batches` that lacks the step.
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
    """Returns the factors that undo `store_size`, by scaling boxes from stored pixels to the file's own.

    Args:
        source: The source that the boxes belong to.
        ids: The indices of `n` examples.

    Returns:
        A float32 array of shape `(n, 4)`, to multiply left, top, right and bottom by. It is all ones if the
        source has no `"original_size"` field.
    """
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
    """Returns one pass over a source in order, for evaluation.

    Every batch has the full size, so a jitted function compiles only once. The last batch is filled up with
    padding rows, and the boolean field `"mask"` is True for the real rows. Weight your metrics by it, and
    each example counts exactly once.

    In a padding row, `"id"`, integer class labels and box labels are -1, so they match no prediction. Label
    maps are 255, and all other fields are zero. The transform may then change these values.

    Args:
        source: The examples.
        batch_size: The global batch size, over all devices and processes.
        transform: The transform to apply to each batch.
        sharding: As for `Loader`.
        seed: The seed of any random steps in the transform. Every pass makes the same draws.
        num_threads: As for `Loader`.

    Returns:
        An `EvalBatches`, which is iterable and has a `len()`.

    Raises:
        ValueError: If an argument is invalid, or if the transform does not fit the source.

    Example:
        correct = 0
        for batch in ip.eval_batches(ip.load("cifar10", "test"), 256, transform=ip.normalize()):
            predictions = model(batch["image"]).argmax(axis=-1)
            correct += ((predictions == batch["label"]) & batch["mask"]).sum()
    """
    return EvalBatches(source, batch_size, seed, transform, sharding, num_threads, one_pass())
