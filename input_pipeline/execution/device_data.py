"""Makes batches wholly on the devices, from a copy of the source that each of them holds.

The order, the random keys and the transform are the host's own code, traced. Every device works out the ids
of the whole batch, which costs little, and gathers its own rows from its own copy. So nothing moves between
devices, unless a step of the transform mixes rows.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.tree_util import Partial

from input_pipeline.execution import host
from input_pipeline.execution.plan import ChainPlan
from input_pipeline.execution.text import from_table
from input_pipeline.io import resources
from input_pipeline.orders.blocks import blocks
from input_pipeline.orders.order import (
    MAX_POSITIONS,
    Examples,
    Fitted,
    Order,
    Plan,
    Stream,
    low_words,
    random_keys,
)
from input_pipeline.orders.wide import Wide
from input_pipeline.schema import Field, is_numeric, whole_number
from input_pipeline.sources.source import Source
from input_pipeline.transforms.base import Batch, Transform, call_on_auto_axes, steps_within
from input_pipeline.transforms.functions import map_numpy
from input_pipeline.transforms.rng import KEY_WORDS, Draws, computed_once
from input_pipeline.transforms.state import Meaning
from input_pipeline.transforms.text import tokenize

_BYTES_PER_READ = 64 << 20


class Spec(NamedTuple):
    """The static part of a `DeviceData`, which `jit` compiles into the program.

    Attributes:
        fields: The name and field of each column.
        meaning: The kinds and pixel ranges of those fields.
        batch_size: The size of the global batch.
        seed: The loader's seed.
        transform: The loader's transform.
        sharding: The sharding of a batch.
    """

    fields: tuple[tuple[str, Field], ...]
    meaning: Meaning
    batch_size: int
    seed: int
    transform: Transform
    sharding: Sharding


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DeviceData:
    """A loader whose source has been copied to the devices. `Loader.on_device` returns one.

    The order, the random draws and the whole transform run on the devices, so `lax.scan` can take many steps
    with no work on the host.

    It is a pytree. Always pass it to a jitted function as an argument: if the function closes over it, JAX
    compiles the whole data set into the program. It cannot be pickled, so send its loader to other processes
    instead. To resume, save the step. `loader.iterate(start=step)` continues from the same step on the host.

    **Batches.** A batch has the same ids, random draws, dtypes and sharding as the loader's, and 64-bit mode
    is not needed. Floats may differ in their last bits. Crops, flips and `cutout` give exactly the same
    pixels. A resize, a rotation, a policy or `color_jitter` may round differently than on the host. Each such
    step is within one pixel level, but a later step can enlarge the difference.

    **Memory.** Every device holds a whole copy of the source. So no data moves between devices, except that
    `mixup` and `cutmix` exchange one batch.

    **On a CPU,** XLA runs the training steps of a convolutional network far more slowly inside `lax.scan`.
    Call `batch` in a jitted function that takes one step instead.

    Example:
        @jax.jit
        def many_steps(data, start):
            def one_step(total, step):
                return total + data.batch(step)["image"].mean(), None

            return jax.lax.scan(one_step, 0.0, start + jnp.arange(100))[0]

        many_steps(loader.on_device(), 0)
    """

    # These attributes are not part of the public interface.
    columns: dict[str, Any]  # Each example is one flat row, because a TPU would pad the short axes of images.
    order: Partial  # This is the fitted order, whose leaves are its tables.
    spec: Spec = dataclasses.field(metadata={"static": True})

    def __repr__(self) -> str:
        return f"<DeviceData of {', '.join(self.columns)}, in batches of {self.spec.batch_size:,}>"

    @property
    def nbytes(self) -> int:
        """The number of bytes that the data takes on each device."""
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def batch(self, step: int | jax.Array) -> Batch:
        """Returns `loader[step]`. It can be called under `jit`, `lax.scan` and `vmap`.

        Args:
            step: An integer, or a traced integer scalar. A traced step must be from 0 to `2**31 - 1`, or to
                `2**32 - 1` if it is a uint32. A device cannot check this, and outside 64-bit mode `jit`
                silently truncates an `np.int64` to 32 bits. A step that is not traced may be any that the
                loader accepts.
        """
        if np.ndim(step):
            raise ValueError(f"batch takes one step, not an array of {np.shape(step)}. Use jax.vmap or scan.")
        return _batch(self, _as_steps(step, self.spec.batch_size))

    def plan(self, steps: Any) -> Plan:
        """Computes the ids and random keys of many steps at once.

        When a train step is very short, `plan` followed by `gather` is faster than calling `batch` for each
        step.

        Args:
            steps: A vector of steps, which may be traced. The limits are those of `batch`.

        Returns:
            A pytree whose arrays have a row for each step. To get one step's plan for `gather`, scan over it,
            or call its method `at(index)`, where `index` counts from the first of `steps`.

        Example:
            @jax.jit
            def many_steps(data, start):
                def one_step(total, plan):
                    return total + data.gather(plan)["image"].mean(), None

                return jax.lax.scan(one_step, 0.0, data.plan(start + jnp.arange(100)))[0]
        """
        if any(isinstance(step, jax.core.Tracer) for step in jax.tree.leaves(steps)):
            steps = jnp.asarray(steps)
        if np.ndim(steps) != 1 or not len(steps):
            raise ValueError("plan takes a vector of steps, such as start + jnp.arange(100).")
        return _plan(self, _as_steps(steps, self.spec.batch_size))

    def gather(self, plan: Plan) -> Batch:
        """Returns the batch for a step that has been planned.

        Args:
            plan: One step's row of what the method `plan` returned.
        """
        if not isinstance(plan, Plan) or plan.rows["id"].shape != (self.spec.batch_size,):
            raise ValueError(
                "gather takes one step's row of this data's plan, as plan.at(index) or lax.scan gives. For a "
                "step, use batch."
            )
        return _gather(self, plan)


def _as_steps(steps: Any, batch_size: int) -> Wide:
    """Converts steps to a vector. Its bounds do not depend on the values, as each would then be compiled."""
    limit = MAX_POSITIONS // batch_size
    if not isinstance(steps, jax.core.Tracer):
        steps = np.array([whole_number("step", step, below=limit) for step in np.ravel(steps).tolist()])
    elif steps.dtype.kind not in "iu":
        raise ValueError(f"A step must be an integer, not {steps.dtype}.")
    else:
        steps = steps.astype(np.int64 if steps.dtype.itemsize == 8 else np.uint32)
    wide = Wide.of(steps.reshape(-1))
    return Wide(wide.high, wide.low, (0, limit - 1))


@jax.jit
def _batch(data: DeviceData, steps: Wide) -> Batch:
    return _gather(data, _plan(data, steps).at(0))


@jax.jit
def _plan(data: DeviceData, steps: Wide) -> Plan:
    spec, replicated = data.spec, _replicated(data.spec.sharding)
    _check_context(spec)

    def plan(order: Partial, steps: Wide) -> Plan:
        drawn = _draw(order, steps, spec.batch_size)
        shape = len(steps), spec.batch_size
        ids = low_words(drawn[0]).astype(np.int32).reshape(shape)
        keys = random_keys(drawn, steps, spec.seed).reshape(*shape, KEY_WORDS)
        # If the devices split this work, they would have to agree at each turn of the permutation's loop.
        whole = _constrained(Plan({"id": ids}, keys), replicated)
        # XLA would otherwise fuse a row's hashes into the loop over its pixels.
        return jax.lax.optimization_barrier(jax.tree.map(computed_once, whole))

    return call_on_auto_axes(plan, replicated, data.order, steps)


@jax.jit
def _gather(data: DeviceData, plan: Plan) -> Batch:
    spec = data.spec
    _check_context(spec)

    def gather(columns: dict[str, jax.Array], plan: Plan) -> Batch:
        rows, keys = _constrained(plan, spec.sharding)
        for name, field in spec.fields:
            flat = columns[name].at[rows["id"]].get(mode="promise_in_bounds", wrap_negative_indices=False)
            rows[name] = _constrained(flat.reshape(spec.batch_size, *field.shape), spec.sharding)
        for step in spec.transform.steps:
            if isinstance(step, tokenize):
                rows = from_table(step, rows, keys)
        return _constrained(spec.transform(rows, Draws(keys, (), spec.meaning)), spec.sharding)

    return call_on_auto_axes(gather, spec.sharding, data.columns, plan)


def _draw(order: Partial, steps: Wide, batch_size: int) -> list[Wide]:
    """Calls the order on every position of the steps."""
    firsts = jax.tree.map(lambda word: word.repeat(batch_size), steps * batch_size)
    rows = jnp.arange(len(firsts), dtype=np.uint32) % batch_size
    return list(map(Wide.of, order(firsts + Wide.below(batch_size, rows))))


def _constrained(tree: Any, sharding: Sharding) -> Any:
    if not isinstance(sharding, NamedSharding):
        return tree
    if sharding.mesh.explicit_axes:  # This is inside `call_on_auto_axes`, which has set the mesh.
        return jax.lax.with_sharding_constraint(tree, sharding.spec)
    return jax.lax.with_sharding_constraint(tree, sharding)


def _replicated(sharding: Sharding) -> Sharding:
    return sharding.update(spec=PartitionSpec()) if isinstance(sharding, NamedSharding) else sharding


def describe(
    stream: Stream, order: Order, fitted: Fitted, chain: ChainPlan, sharding: Sharding
) -> DeviceData:
    """Returns a loader's data with only the shape and dtype of each array, without reading any image.

    Raises:
        ValueError: If the source, the order or the transform cannot work on a device.
    """
    source = chain.source
    _check_source_and_transform(source, chain.transform)
    fields = {name: field for name, field in chain.read_fields.items() if is_numeric(field.dtype)}
    for operation in chain.tokenizing:
        fields |= operation.table_fields
    columns = {
        name: jax.ShapeDtypeStruct((len(source), math.prod(field.shape)), field.dtype)
        for name, field in fields.items()
    }
    spec = Spec(
        tuple(fields.items()), chain.start_meaning, stream.batch_size, stream.seed, chain.transform, sharding
    )
    _check_context(spec)
    return DeviceData(columns, _traceable_order(order, fitted, stream), spec)


def load(described: DeviceData, chain: ChainPlan) -> DeviceData:
    """Reads the source of the chain that `describe` was given, and puts a copy on each device.

    Every caption is tokenized now, and the devices then draw among the tokens.

    Raises:
        ValueError: If it does not fit.
    """
    source, sharding = chain.source, _replicated(described.spec.sharding)
    limit = device_memory(sharding)
    if limit is not None and described.nbytes > limit:
        raise ValueError(
            f"on_device needs {described.nbytes / 1e9:,.1f} GB on each device for {source.info.name}, but a "
            f"device has {limit / 1e9:,.1f} GB. Select fewer examples, or iterate on the host."
        )
    read = host.Read(source, chain.read_fields)
    columns = {
        name: resources.aligned_empty(each.shape, each.dtype) for name, each in described.columns.items()
    }
    row_bytes = host.bytes_in(dict(described.spec.fields))
    rows_at_once = source.rows_at_once(1 + _BYTES_PER_READ // (1 + row_bytes))
    with resources.progress_bar("Copying to the devices", len(source), unit=" examples") as bar:
        for part in resources.ranges(len(source), rows_at_once):
            ids = np.arange(part.start, part.stop, dtype=np.int32)
            rows = read.fields_of(ids)
            for operation in chain.tokenizing:
                rows |= operation.table(rows[operation.step.field], ids)
            for name, column in columns.items():
                column[part.start : part.stop] = rows[name].reshape(len(part), column.shape[1])
            bar.update(len(part))

    def put(array: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(array.shape, sharding, lambda _: np.asarray(array))

    return jax.tree.map(put, dataclasses.replace(described, columns=columns))


def device_memory(sharding: Sharding) -> int | None:
    """Returns the number of bytes that JAX may use on each device, or None for a CPU.

    Args:
        sharding: A sharding, such as a loader's. The first of its devices in this process is queried.
    """
    device: Any = next(iter(sharding.addressable_devices))
    return (device.memory_stats() or {}).get("bytes_limit")


def _check_context(spec: Spec) -> None:
    """Refuses a mesh or a 64-bit mode under which JAX cannot use the data as it is."""
    mesh = jax.sharding.get_abstract_mesh()
    if (
        mesh.explicit_axes
        and isinstance(spec.sharding, NamedSharding)
        and mesh != spec.sharding.mesh.abstract_mesh
    ):
        raise ValueError(
            "The mesh that is set has explicit axes, so JAX cannot use data that lies on another. Call "
            "on_device() inside jax.set_mesh, on a loader with no sharding or one on that mesh."
        )
    for name, field in spec.fields:
        if jax.dtypes.canonicalize_dtype(field.dtype) != field.dtype:
            raise ValueError(
                f"The loader was made in 64-bit mode, so {name!r} is {field.dtype}, which jit would now cut "
                "to 32 bits. Call on_device, and use its result, in that mode too."
            )


def _check_source_and_transform(source: Source, transform: Transform) -> None:
    if source.info.encoded:
        raise ValueError(
            f"on_device cannot take {source.info.name}, because its images are encoded, and only "
            "the host can decode them. Bring them to one size, and give them to from_arrays."
        )
    if source.info.is_user_object:
        raise ValueError(
            "on_device cannot take an as_source object, because it would read each example only once, and "
            "an object may give another at each read. Store it with source.save(path), and load that."
        )
    for step in steps_within(transform):
        if isinstance(step, map_numpy):
            raise ValueError(
                f"on_device cannot take {step}, because NumPy runs only on the host. Write the function in "
                "JAX, and use map_examples."
            )


class _SourceWithoutData:
    """Stands for the source in a traced order, where JAX's caches would keep the real one in memory."""

    def __init__(self, source: Examples) -> None:
        self.info, self.part_sizes, self._size = source.info, source.part_sizes, len(source)

    def __len__(self) -> int:
        return self._size

    def column(self, name: str) -> NoReturn:
        raise TypeError(f"It reads {name!r} at every call, instead of once in its method fitted.")


def _traceable_order(order: Order, fitted: Fitted, stream: Stream) -> Partial:
    """Returns the fitted order with its tables as `Wide` arrays, once tracing has shown that it works."""
    if isinstance(order, blocks):
        raise ValueError(
            f"on_device cannot take the order {order.name}, which is for buckets and slow disks. Leave it "
            "out, because on a device a full shuffle costs nothing."
        )
    if type(order).fitted is Order.fitted:
        fitted = order.fitted(stream._replace(source=_SourceWithoutData(stream.source)))
    try:
        traceable = jax.tree.map(Wide.of, fitted if isinstance(fitted, Partial) else Partial(fitted))
        draw = functools.partial(_draw, batch_size=stream.batch_size)
        drawn = jax.eval_shape(draw, traceable, _as_steps(0, stream.batch_size))
    except Exception as error:  # A user's NumPy code can fail in any way on positions that are not NumPy's.
        raise ValueError(
            f"on_device cannot trace the order {order.name}. {str(error).rstrip('.')}. On a device, an order "
            "may use int64 arithmetic, comparisons and np.where. Any other works only on the host."
        ) from error
    if len(drawn) not in (2, 3) or any(each.shape != (stream.batch_size,) for each in drawn):
        raise ValueError(f"{order.name} must return (ids, visits), with integers for each position.")
    if not drawn[0].is_within(0, len(stream.source) - 1):
        raise ValueError(
            f"on_device cannot prove that the order {order.name} gives only ids of the source, and a device "
            "could not report one that is not. Keep the ids in int64, and end with "
            "ids % len(stream.source)."
        )
    return traceable
