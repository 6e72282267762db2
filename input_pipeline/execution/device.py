"""The stages that take a step's rows to the devices, and transform them there."""

import collections
from typing import Any

import jax
import numpy as np

from input_pipeline.execution.placement import Placement
from input_pipeline.execution.stage import Runs, Stage
from input_pipeline.io.resources import SPAWN_INSTEAD
from input_pipeline.schema import Rows
from input_pipeline.transforms.base import Batch, Transform
from input_pipeline.transforms.rng import Draws

RawBatch = tuple[Batch, Draws]

# XLA's CPU devices share a few threads, and deadlock once these all wait in later batches' collectives.
_MOST_IN_FLIGHT = 4


class Transfer(Stage):
    """For rows that the host has finished."""

    name, runs = "transfer", Runs.TRANSFER

    def __init__(self, placement: Placement) -> None:
        self._placement = placement

    def __call__(self, rows: Rows, keys: np.ndarray) -> Any:
        return {name: self._placement.put(values) for name, values in rows.items()}


class TransferWhenTaken(Transfer):
    """On a CPU a transfer does little but let go of Python's lock, which is dear while threads vie for it."""

    runs = Runs.DEVICE

    def __call__(self, rows: Rows, keys: np.ndarray) -> Any:
        with jax.transfer_guard_host_to_device("allow"):  # the thread's guard is for the user's own transfers
            return super().__call__(rows, keys)


class TransferRaw(Stage):
    """Gives the pair that a transform takes. With no `placement`, it leaves the transfer to `jit`."""

    name, runs = "transfer", Runs.TRANSFER

    def __init__(self, placement: Placement | None, *about: Any) -> None:
        """`about` is all of the `Draws` but their keys."""
        self._placement, self._about = placement, about

    def __call__(self, rows: Rows, keys: np.ndarray) -> Any:
        pair = rows, Draws(keys, *self._about)
        return jax.tree.map(self._placement.put, pair) if self._placement else pair


class OnDevice(Stage):
    """The rest of the chain, under `jit`."""

    name, runs = "transform", Runs.DEVICE
    advice = "On an accelerator it runs there; use loader.raw to fuse it into your step."

    def __init__(self, transform: Transform, placement: Placement) -> None:
        self._transform, self._placement = transform, placement
        self.jitted = jax.jit(transform.__call__, out_shardings=placement.sharding)
        self._with_receipt = jax.jit(self._transform_with_receipt, out_shardings=placement.sharding)
        self._in_flight: collections.deque[jax.Array] = collections.deque()

    def __reduce__(self) -> tuple[Any, ...]:
        return OnDevice, (self._transform, self._placement)

    def _transform_with_receipt(self, rows: Batch, draws: Draws) -> tuple[Batch, jax.Array]:
        """The receipt is ready when the batch is. The batch may be donated, and is too large to keep."""
        return self._transform(rows, draws), draws.keys[:, 0]

    def __call__(self, rows: Batch, keys: Draws) -> Batch:
        if self._placement.is_inherited:
            raise RuntimeError(
                f"JAX cannot run this chain in a forked process, and would hang. {SPAWN_INSTEAD}"
            )
        if not self._placement.is_several_cpus:
            return self.jitted(rows, keys)
        batch, receipt = self._with_receipt(rows, keys)
        self._in_flight.append(receipt)
        if len(self._in_flight) > _MOST_IN_FLIGHT:
            self._in_flight.popleft().block_until_ready()
        return batch
