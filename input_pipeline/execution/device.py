"""Takes a step's rows to the devices, and runs the rest of the chain there under `jit`."""

import collections
import contextlib
import io
import logging
import pickle
from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from input_pipeline.io import resources
from input_pipeline.schema import Rows
from input_pipeline.transforms.base import Batch, Step, Transform
from input_pipeline.transforms.rng import Draws
from input_pipeline.transforms.state import Meaning

RawBatch = tuple[Batch, Draws]

# XLA's CPU devices share a few threads, and deadlock once these all wait in later batches' collectives.
_MOST_IN_FLIGHT = 4

_log = logging.getLogger(__name__)


class Placement:
    """Knows which rows of a global batch this process holds, and puts them on its devices.

    Args:
        sharding: How to lay batches out. By default they are split over the current mesh, or all devices.
        batch_size: The size of the global batch.

    Attributes:
        chosen: The sharding that the user gave, if any.
        sharding: The sharding of a batch's arrays, which suits any rank.
        rows: The rows that this process's devices hold, in order.
    """

    _first_process: ClassVar[int] = 0  # The process that started JAX's threads.

    def __init__(self, sharding: Sharding | None, batch_size: int) -> None:
        Placement._first_process = Placement._first_process or resources.process_id
        self.chosen, self.sharding, self.batch_size = sharding, _for_any_rank(sharding), batch_size
        devices: list[Any] = list(self.sharding.device_set)
        self.is_one_cpu = [device.platform for device in devices] == ["cpu"]
        self.is_several_cpus = len(devices) > 1 and devices[0].platform == "cpu"
        self._devices, self._may_skip_checks = devices, self.is_one_cpu
        self._array_types: dict[Any, Any] = {}
        try:
            self.sharding.shard_shape((batch_size,))
        except ValueError:
            raise ValueError(
                f"batch_size={batch_size} cannot be split evenly over the sharding's {len(devices)} devices. "
                f"It is the global size: use a multiple of {len(devices)}."
            ) from None
        slices = self.sharding.addressable_devices_indices_map((batch_size,))
        spans = {device: range(batch_size)[index[0]] for device, index in slices.items() if index}
        if not spans:
            raise ValueError("The sharding has no device in this process. Build it from jax.devices().")
        # Devices that replicate one another share their rows, which are read once.
        self.rows = np.unique(np.concatenate([np.arange(s.start, s.stop) for s in spans.values()]))
        self._local_rows = {}
        for span in spans.values():
            start = int(np.searchsorted(self.rows, span.start))
            self._local_rows[span.start] = slice(start, start + len(span))

    @classmethod
    def require_first_process(cls) -> None:
        """Raises RuntimeError in a fork, which has JAX's devices without their threads."""
        if resources.process_id != cls._first_process:
            raise RuntimeError(
                f"JAX cannot run this chain in a forked process, and would hang. {resources.SPAWN_INSTEAD}"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles devices by their numbers, because JAX's own objects do not pickle."""
        file = io.BytesIO()
        pickler = pickle.Pickler(file)
        pickler.dispatch_table = {jax.Device: lambda device: (_find_device, (device.platform, device.id))}
        pickler.dump(self.chosen)
        return _unpickle_placement, (file.getvalue(), self.batch_size)

    def put(self, local: np.ndarray) -> jax.Array:
        """Turns this process's rows into a global array. It launches no computation."""
        if local.dtype.itemsize > 4:  # The loader was made in 64-bit mode, but this thread may not be in it.
            with jax.enable_x64(True):
                return self._assemble(local)
        if self._may_skip_checks:
            # On one CPU device, the argument checks of JAX's public calls take longer than all the rest of a
            # small batch: with them, MNIST's batches of 32 come at 0.38 of the rate. The function behind them
            # is private, so a JAX release that changes it gets a warning and the public call.
            form = local.shape, local.dtype
            if form not in self._array_types:
                self._array_types[form] = jax.typeof(self._assemble(local))
            try:
                put = jax._src.interpreters.pxla.batched_device_put
                return put(self._array_types[form], self.sharding, [local], self._devices)
            except (AttributeError, TypeError):
                self._may_skip_checks = False
                _log.warning(
                    "JAX %s lacks a shortcut that we use, so small batches are slower.", jax.__version__
                )
        return self._assemble(local)

    def _assemble(self, local: np.ndarray) -> jax.Array:
        def rows_at(index: Any) -> np.ndarray:
            return local[self._local_rows[index[0].start or 0]]

        return jax.make_array_from_callback((self.batch_size, *local.shape[1:]), self.sharding, rows_at)


class DeviceExecutor:
    """Turns the host's rows into a batch, in two parts.

    Any thread may call `transfer`. Only the thread that takes the batches may call `finish`, because all
    processes must launch their computations in the same order.

    Args:
        transform: The whole chain.
        placement: Where the rows go.
        steps_done: The steps that the host applies on every platform.
        meaning: What the fields mean after those.
        is_finished: Whether the host has applied the whole chain.
        raw: Whether to give the pair that the transform takes, instead of the batch.
    """

    def __init__(
        self,
        transform: Transform,
        placement: Placement,
        steps_done: tuple[Step, ...],
        meaning: Meaning,
        *,
        is_finished: bool,
        raw: bool,
    ) -> None:
        self._transform, self._placement = transform, placement
        self._steps_done, self._meaning, self._raw = steps_done, meaning, raw
        self.runs_jit = not (raw or is_finished)
        # On one CPU device a transfer does little but release the GIL, which is expensive while threads
        # contend for it. So it is left to `finish`, or to `jit`, which takes NumPy arrays faster still.
        self._transfers_late = placement.is_one_cpu and not raw
        self.jitted = jax.jit(transform.__call__, out_shardings=placement.sharding)
        self._jitted_with_marker = jax.jit(self._transform_with_marker, out_shardings=placement.sharding)
        self._in_flight: collections.deque[jax.Array] = collections.deque()

    def transfer(self, rows: Rows, keys: np.ndarray) -> Any:
        """Returns what `finish` takes."""
        if not (self._raw or self.runs_jit):
            return rows if self._transfers_late else self._put(rows)
        if self._transfers_late and all(values.dtype.itemsize <= 4 for values in rows.values()):
            return rows, Draws(keys, self._steps_done, self._meaning)
        return self._put(rows), Draws(self._placement.put(keys), self._steps_done, self._meaning)

    def finish(self, transferred: Any) -> Any:
        """Returns the batch, or with `raw` the pair."""
        if self.runs_jit:
            return self._run(*transferred)
        if not self._transfers_late:
            return transferred
        with jax.transfer_guard_host_to_device("allow"):  # This thread's guard is for the user's transfers.
            return self._put(transferred)

    def _put(self, rows: Rows) -> Batch:
        return {name: self._placement.put(values) for name, values in rows.items()}

    def _run(self, rows: Batch, draws: Draws) -> Batch:
        Placement.require_first_process()
        if not self._placement.is_several_cpus:
            return self.jitted(rows, draws)
        batch, marker = self._jitted_with_marker(rows, draws)
        self._in_flight.append(marker)
        if len(self._in_flight) > _MOST_IN_FLIGHT:
            self._in_flight.popleft().block_until_ready()
        return batch

    def _transform_with_marker(self, rows: Batch, draws: Draws) -> tuple[Batch, jax.Array]:
        """Also returns a small array that is ready when the batch is. The batch itself may be donated."""
        return self._transform(rows, draws), draws.keys[:, 0]


@contextlib.contextmanager
def on_host_cpu() -> Iterator[None]:
    """Makes JAX compute on this process's first CPU device, whatever mesh or guard the user has set."""
    Placement.require_first_process()
    try:
        device = jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        device = jax.local_devices()[0]
    with jax.set_mesh(Mesh([device], ("host",))), jax.transfer_guard("allow"):
        yield


def current_mesh() -> Mesh | None:
    """Returns the mesh that `jax.set_mesh` has set, under which JAX refuses arrays that lie on another."""
    try:
        mesh = jax.sharding.get_mesh()
    except ValueError:  # This is raised under `jit`.
        return None
    return None if mesh.empty else mesh


def _unpickle_placement(sharding: bytes, batch_size: int) -> Placement:
    return Placement(pickle.loads(sharding), batch_size)


def _find_device(platform: str, number: int) -> Any:
    with contextlib.suppress(RuntimeError, StopIteration):
        return next(device for device in jax.devices(platform) if device.id == number)
    raise ValueError(
        f"The loader's sharding names {platform} device {number}, which this process lacks. "
        "Pickle one made without a sharding: it uses the devices that it finds."
    )


def _for_any_rank(sharding: Sharding | None) -> Sharding:
    """Returns the sharding to use, with a spec for only the batch axis."""
    if sharding is None:
        mesh = current_mesh()
        if mesh:
            return NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        return NamedSharding(Mesh(np.array(jax.devices()), ("batch",)), PartitionSpec("batch"))
    if not isinstance(sharding, Sharding):
        raise ValueError(
            f"sharding must be a jax.sharding.Sharding, not a {type(sharding).__name__}. "
            "For a mesh, pass NamedSharding(mesh, PartitionSpec('your batch axis'))."
        )
    if not isinstance(sharding, NamedSharding):
        return sharding
    axes = tuple(sharding.spec)
    if any(axis is not None for axis in axes[1:]):
        raise ValueError(f"The sharding may split only the batch axis, but its spec is {sharding.spec}.")
    return sharding.update(spec=PartitionSpec(*axes[:1]))
