"""Feeding batches to the train step, and keeping the devices busy meanwhile."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

import jax

from train.learning import metrics
from train.learning.clock import Clock
from train.learning.learner import Learner, Outcome, State

# The host reads a step's metrics this many steps late, so the devices never wait for it.
_STEPS_IN_FLIGHT = 2


class Stepper:
    """`inspect` is given each step's number, as its metrics arrive, and the means so far.

    Attributes:
        stop_signal: The number of one that any process has had, or 0.
        means: The metrics of the steps that have arrived since `take_means` was last called.
        learning_rate: That of the last step to arrive.
    """

    def __init__(
        self,
        learner: Learner,
        state: State,
        batches: Iterator[Any],
        clock: Clock,
        inspect: Callable[[int, metrics.Means], None] = lambda *_: None,
    ) -> None:
        self.state, self.step, self.stop_signal = state, int(state.step), 0
        self._learner, self._batches, self._clock, self._inspect = learner, batches, clock, inspect
        self._in_flight: collections.deque[tuple[int, Outcome]] = collections.deque()
        self.means: metrics.Means = {}
        self.learning_rate = 0.0

    def take_step(self, ballots: jax.Array) -> None:
        with self._clock.add_to("training"):
            with self._clock.add_to("waiting"):
                raw, draws = next(self._batches)
            with jax.profiler.StepTraceAnnotation("train", step_num=self.step):
                self.state, outcome = self._learner.train_step(self.state, raw, draws, ballots)
            self._in_flight.append((self.step, outcome))
            self._collect(leave=_STEPS_IN_FLIGHT)
        self.step += 1
        self._clock.steps += 1

    def settle(self) -> None:
        """Waits for the steps in flight."""
        with self._clock.add_to("training"):
            self._collect(leave=0)

    def take_means(self) -> dict[str, float]:
        """Those of the steps that have arrived since the last call."""
        means, self.means = self.means, {}
        return metrics.compute(means)

    def _collect(self, leave: int) -> None:
        while len(self._in_flight) > leave:
            step, (means, learning_rate, stop_signal) = self._in_flight.popleft()
            self.learning_rate = float(learning_rate)
            self.stop_signal = self.stop_signal or int(stop_signal)
            self.means = metrics.merge(self.means, means)
            self._inspect(step, self.means)
