"""The stages that take a step's rows to the devices, and transform them there."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from input_pipeline.base.schema import Role, Rows
from input_pipeline.execution.placement import Placement
from input_pipeline.execution.stage import Runs, Stage
from input_pipeline.transforms.base import Batch, Transform
from input_pipeline.transforms.rng import Draws

RawBatch = tuple[Batch, Draws]


class Transfer(Stage):
    """For rows that the host has finished."""

    name, runs = "transfer", Runs.TRANSFER

    def __init__(self, placement: Placement) -> None:
        self._placement = placement

    def __call__(self, rows: Rows, keys: np.ndarray) -> Any:
        return {name: self._placement.put(values) for name, values in rows.items()}


class TransferRaw(Stage):
    """Gives the pair that a transform takes. With no `placement`, it leaves the transfer to `jit`."""

    name, runs = "transfer", Runs.TRANSFER

    def __init__(self, placement: Placement | None, steps_done: int, roles: Mapping[str, Role]) -> None:
        self._placement, self._steps_done, self._roles = placement, steps_done, tuple(roles.items())

    def __call__(self, rows: Rows, keys: np.ndarray) -> Any:
        pair = rows, Draws(keys, self._steps_done, self._roles)
        return jax.tree.map(self._placement.put, pair) if self._placement else pair


class OnDevice(Stage):
    """The rest of the chain, under `jit`."""

    name, runs = "transform", Runs.DEVICE
    advice = "On an accelerator it runs there; use loader.raw to fuse it into your step."

    def __init__(self, transform: Transform, placement: Placement) -> None:
        self._transform, self._placement = transform, placement
        self.jitted = jax.jit(transform.__call__, out_shardings=placement.sharding)

    def __reduce__(self) -> tuple[Any, ...]:
        return OnDevice, (self._transform, self._placement)

    def __call__(self, rows: Batch, keys: Draws) -> Batch:
        return self.jitted(rows, keys)
