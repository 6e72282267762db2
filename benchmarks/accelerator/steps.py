"""Measures a config's steps a second, taken as the train loop takes them."""

import itertools
from typing import NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from train import hosts
from train.hosts import StopRequests
from train.learner import Learner
from train.reports import Clock
from train.run import open_task
from train.state import State
from train.stepping import DeviceFeed, Feed, HostFeed, Stepper
from train.tasks.base import Task

_LEAST_STEPS, _MOST_STEPS = 3, 5000


class Rates(NamedTuple):
    """The time that some steps took in each mode.

    Attributes:
        fed: With batches from the host.
        held: With one batch that stays on the devices, and a dispatch for each step.
        on_device: With the data on the devices, or None if it cannot go there.
    """

    fed: Clock
    held: Clock
    on_device: Clock | None


def open_untrained_task(config: ConfigDict) -> Task:
    """Opens a config's task without the pretrained weights that it may name."""
    if config.task == "transfer":
        config.backbone = "resnet"  # Left unset, it would be read from weights that need a download.
    return open_task(config)


class Trial:
    """Times one config's train step, from random weights."""

    def __init__(self, config: ConfigDict) -> None:
        self.task = open_untrained_task(config)
        self._learner, self._stop_flags = Learner(self.task), StopRequests().stop_flags()
        self._batch = self.task.data.train.raw(0)
        self.data = None if self.task.data.info.encoded else self.task.data.train.on_device()

    def compile(self) -> None:
        """Compiles both modes. It runs nothing, so several trials may compile at once."""
        self._abstract_state = state = self._learner.initial_state.eval_shape()
        self._learner.train_step.lower(state, *self._batch, self._stop_flags).compile()
        self._device_feed = self.data and DeviceFeed(self._learner, self.data, state, self._stop_flags)

    def measure(self, seconds: float) -> Rates:
        """Runs each mode for about that long."""
        self._state = _random_state(self._abstract_state)
        try:
            held = HostFeed(self._learner, itertools.repeat(self._batch), 2 * _MOST_STEPS)
            # The first step loads the program, and the next few claim the memory of the steps in flight.
            self._run(held, 1)
            rate = self._run(held, _LEAST_STEPS).steps_per_second
            count = hosts.from_first(lambda: min(max(round(seconds * rate), _LEAST_STEPS), _MOST_STEPS))
            # Only the wait for the first batch is left out, so the loader has no head start.
            with self.task.data.train.iterate(raw=True) as batches:
                fed = self._run(
                    HostFeed(self._learner, itertools.chain([next(batches)], batches), count), count
                )
            on_device = None
            if self._device_feed:
                self._run(self._device_feed, 1)
                on_device = self._run(self._device_feed, count)
            return Rates(fed, self._run(held, count), on_device)
        finally:
            del self._state  # The next trial needs the memory.

    def _run(self, feed: Feed, count: int) -> Clock:
        stepper = Stepper(feed, self._state, clock := Clock())
        while clock.steps < count:
            stepper.wait_for_input(StopRequests())
            stepper.take_steps(count - clock.steps, self._stop_flags)
        stepper.settle()
        self._state = stepper.state
        return clock


def _random_state(abstract_state: State) -> State:
    """Fills a state with noise, which gives the same rate as a model's own start and compiles nothing."""
    normal = np.random.default_rng(0).normal
    params = jax.tree.map(lambda leaf: normal(0, 0.02, leaf.shape).astype(leaf.dtype), abstract_state.params)
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), abstract_state)
    return jax.device_put(
        zeros._replace(params=params), jax.tree.map(lambda leaf: leaf.sharding, abstract_state)
    )
