"""A config's steps a second, taken as the train loop takes them."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from train import hosts
from train.hosts import StopRequests
from train.learner import Learner, State
from train.loop import Stepper
from train.reports import Clock
from train.run import open_task

_LEAST_STEPS, _MOST_STEPS = 3, 5000


class Rates(NamedTuple):
    fed: Clock  # by the loader
    held: Clock  # with one batch that stays on the devices


class Trial:
    """Its model starts from random weights, even where the config names others."""

    def __init__(self, config: ConfigDict) -> None:
        if config.task == "transfer":
            config.backbone = "resnet"  # Left unset, it would be read from weights that need a download.
        self.config, self.task = config, open_task(config)
        self._learner, self._stop_flags = Learner(self.task), StopRequests().stop_flags()
        self._batch = self.task.data.train.raw(0)

    def compile(self) -> None:
        """It runs nothing, so several trials may compile at once."""
        self._outline = self._learner.initial_state.eval_shape()
        self._learner.train_step.lower(self._outline, *self._batch, self._stop_flags).compile()

    def measure(self, seconds: float) -> Rates:
        """Each rate gets about that long."""
        self._state = _random_state(self._outline)
        try:
            held = itertools.repeat(self._batch)
            self._run(held, 1)  # the first step loads the program
            rate = self._run(held, _LEAST_STEPS).steps_per_second  # these claim the memory of steps in flight
            count = hosts.from_first(lambda: min(max(round(seconds * rate), _LEAST_STEPS), _MOST_STEPS))
            # Only the wait for the first batch is left out, so the loader has no head start.
            with self.task.data.train.iterate(raw=True) as batches:
                fed = self._run(itertools.chain([next(batches)], batches), count)
            return Rates(fed, self._run(held, count))
        finally:
            del self._state  # the next trial needs the memory

    def _run(self, batches: Iterator[Any], count: int) -> Clock:
        stepper = Stepper(self._learner, self._state, batches, clock := Clock())
        for _ in range(count):
            stepper.take_step(self._stop_flags)
        stepper.settle()
        self._state = stepper.state
        return clock


def _random_state(abstract_state: State) -> State:
    """A model's own start takes as long to compile as its step, and would give the same rate."""
    normal = np.random.default_rng(0).normal
    params = jax.tree.map(lambda leaf: normal(0, 0.02, leaf.shape).astype(leaf.dtype), abstract_state.params)
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), abstract_state)
    return jax.device_put(
        zeros._replace(params=params), jax.tree.map(lambda leaf: leaf.sharding, abstract_state)
    )
