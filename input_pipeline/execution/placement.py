"""Which rows of a global batch this process holds, and how they reach its devices."""

import contextlib
import io
import pickle
from typing import Any, ClassVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from input_pipeline.io import resources as forking


class Placement:
    """Lays batches out as `sharding` says; by default, split evenly over the current mesh, or all devices."""

    _first_process: ClassVar[int] = 0  # the one that started JAX's threads

    def __init__(self, sharding: Sharding | None, batch_size: int) -> None:
        Placement._first_process = Placement._first_process or forking.process_id
        self.chosen, self.sharding = sharding, _for_any_rank(sharding)
        devices: list[Any] = list(self.sharding.device_set)
        self.is_one_cpu = [device.platform for device in devices] == ["cpu"]
        self.is_several_cpus = len(devices) > 1 and devices[0].platform == "cpu"
        self.batch_size, self._devices = batch_size, devices
        self._kinds: dict[Any, Any] = {}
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
        starts = {span.start: int(np.searchsorted(self.rows, span.start)) for span in spans.values()}
        self._local = {
            span.start: slice(starts[span.start], starts[span.start] + len(span)) for span in spans.values()
        }

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork, which has JAX's devices without their threads."""
        return forking.process_id != self._first_process

    def __reduce__(self) -> tuple[Any, ...]:
        """JAX's devices do not pickle, so they go by their numbers."""
        pickler = pickle.Pickler(file := io.BytesIO())
        pickler.dispatch_table = {jax.Device: lambda device: (_device, (device.platform, device.id))}
        pickler.dump(self.chosen)
        return _unpickled, (file.getvalue(), self.batch_size)

    def put(self, local: np.ndarray) -> jax.Array:
        """Turns this process's rows into a global array. It launches no computation."""
        if self.is_one_cpu:
            # JAX's checks cost five times the transfer, and more than the rest of a small batch.
            # What they lead to is private, so they are the way back if a release changes it.
            try:
                if (kind := self._kinds.get(form := (local.shape, local.dtype))) is None:
                    kind = self._kinds[form] = jax.typeof(self._assemble(local))
                put = jax._src.interpreters.pxla.batched_device_put
                return put(kind, self.sharding, [local], self._devices)
            except (AttributeError, TypeError):
                pass
        return self._assemble(local)

    def _assemble(self, local: np.ndarray) -> jax.Array:
        shape = (self.batch_size, *local.shape[1:])

        def rows_at(index: Any) -> np.ndarray:
            return local[self._local[index[0].start or 0]]

        return jax.make_array_from_callback(shape, self.sharding, rows_at)


def _unpickled(sharding: bytes, batch_size: int) -> Placement:
    return Placement(pickle.loads(sharding), batch_size)


def _device(platform: str, number: int) -> Any:
    with contextlib.suppress(RuntimeError, StopIteration):
        return next(device for device in jax.devices(platform) if device.id == number)
    raise ValueError(
        f"The loader's sharding names {platform} device {number}, which this process lacks. "
        "Pickle one made without a sharding: it uses the devices that it finds."
    )


def users_mesh() -> Mesh | None:
    """The one that `jax.set_mesh` has set. Under it, JAX refuses arrays that lie on another."""
    with contextlib.suppress(ValueError):  # raised under `jit`
        return None if (mesh := jax.sharding.get_mesh()).empty else mesh
    return None


def _for_any_rank(sharding: Sharding | None) -> Sharding:
    if sharding is None and (mesh := users_mesh()):
        return NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    if sharding is None:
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
