"""The train loop can keep the training split in the memory of every device.

A small model's step can take less time than the host needs to make a batch, send it and launch the step. With
the data on the devices, they make their own batches with `Loader.on_device`, and one dispatch runs many
steps. The log says when this happens. Evaluation always takes its batches from the host.

`config.on_device` chooses the mode. `False` always makes batches on the host. `True` always uses the devices,
even on a CPU, and raises a `RunError` with the reason if that is impossible. If the field is unset, the data
goes on the devices when all of these hold:

- The devices are GPUs or TPUs.
- `Loader.on_device` supports the training loader.
- The data is not streamed from a bucket.
- The data needs at most 10% of the memory that JAX may use on a device.
- The compiled step, together with the data, needs at most 90% of that memory.
- Every variable of the model keeps its shape and dtype from step to step.

A dispatch lasts about a tenth of a second, or one step if that is longer. It has at most 256 steps, and it
ends at every step that logs, validates, saves or profiles. A run therefore still stops promptly, and a NaN is
reported at the step where it appeared. The result does not depend on where dispatches end, because one
compiled loop runs any number of steps.

On a CPU, a model with convolutions takes only one step per dispatch, because XLA computes their gradients far
more slowly inside a loop.

When the host makes the batches, it reads and decodes them ahead of the step, and the rest of the transform is
compiled into the train step. In both modes, metrics are read two dispatches late, so that the devices never
wait for the host.
"""

# This module launches train steps in either mode, and collects their metrics.

import collections
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import input_pipeline as ip
from input_pipeline import support
from train import hosts
from train.errors import RunError, is_out_of_memory
from train.learner import (
    Learner,
    Means,
    ShapeChangeError,
    StepOutput,
    compute_means,
    merge_means,
)
from train.reports import Clock
from train.state import State
from train.tasks.base import Task

READ_ERRORS = (ip.DataError, OSError)
# By default, the data goes on the devices if it takes at most the first fraction of their memory, and the
# data with the train step takes at most the second.
_MAX_DATA_FRACTION, _MAX_TOTAL_FRACTION = 0.1, 0.9

# The host reads a dispatch's metrics this many dispatches late, so the devices never wait for it.
_IN_FLIGHT = 2
# This hides the host's work, and still lets a run stop promptly.
_SECONDS_PER_DISPATCH = 0.1

_log = logging.getLogger(__name__)


class HostFeed:
    """Runs one step in each dispatch, on a batch that the host has made.

    It reads each batch before its step, so that a checkpoint can still be saved if the read fails. With
    several processes, news of a failure spreads through the train step, which takes a few steps. Every
    process must have the batches for those steps, so each reads that many ahead.

    Args:
        learner: Has the train step.
        batches: Yields each step's raw batch and random draws.
        count: How many batches will be needed.
    """

    max_steps = 1

    def __init__(self, learner: Learner, batches: Iterator[Any], count: int) -> None:
        self._learner, self._batches, self._left = learner, batches, count
        self._ready: collections.deque[Any] = collections.deque()
        self._size = 1 if jax.process_count() == 1 else _IN_FLIGHT + 2
        self.error: Exception | None = None

    def fill(self) -> None:
        """Takes batches until there are enough. After a failure, which it keeps as `error`, it takes none."""
        while self._left > 0 and len(self._ready) < self._size and not self.error:
            try:
                self._ready.append(next(self._batches))
                self._left -= 1
            except READ_ERRORS as error:
                self.error = error

    def dispatch(self, state: State, count: int, stop_flags: jax.Array) -> tuple[State, StepOutput]:
        return self._learner.train_step(state, *self._ready.popleft(), stop_flags)


class DeviceFeed:
    """Runs many steps in each dispatch, on batches that the devices make from their copy of the data.

    The constructor compiles the steps. Its `state` may be abstract.

    Attributes:
        max_steps: How many steps a dispatch may have.
        peak_memory: The bytes that a dispatch needs on each device.
    """

    error = None

    def __init__(self, learner: Learner, data: ip.DeviceData, state: State, stop_flags: jax.Array) -> None:
        self._learner, self._data = learner, data
        compiled = learner.train_steps.lower(state, data, np.int32(1), stop_flags).compile()
        self.max_steps, self.peak_memory = compiled.out_info[1].learning_rate.size, peak_memory(compiled)

    def fill(self) -> None:
        """Does nothing, as the data has been read."""

    def dispatch(self, state: State, count: int, stop_flags: jax.Array) -> tuple[State, StepOutput]:
        return self._learner.train_steps(state, self._data, np.int32(count), stop_flags)


Feed = HostFeed | DeviceFeed


def describe_device_data(task: Task) -> ip.DeviceData | None:
    """Returns the shapes of the training data on the devices, or None if it cannot go there.

    Raises:
        RunError: If it cannot, but `config.on_device` is True.
    """
    try:
        return task.data.train.describe_on_device()
    except ValueError as error:
        if task.config.on_device:
            raise RunError(f"{error} Or set config.on_device to False.") from None
        return None


def has_room(memory: int, data_bytes: int, step_bytes: int = 0) -> bool:
    """Returns whether a device with this memory should hold the data. The step's bytes include the data's."""
    return data_bytes <= _MAX_DATA_FRACTION * memory and step_bytes <= _MAX_TOTAL_FRACTION * memory


def open_device_feed(
    task: Task, learner: Learner, state: State, requests: hosts.StopRequests
) -> DeviceFeed | None:
    """Puts the data on the devices and compiles their steps, or returns None if the host should feed them.

    Every process must call this, and all come to the same decision.
    """
    loader, setting = task.data.train, task.config.on_device
    memory = support.device_memory(loader.sharding) or 0
    is_wanted = bool(setting)
    # A user who streams the data from a bucket has chosen not to fetch all of it.
    if setting is None and memory and not loader.source.remotes:
        described = describe_device_data(task)
        is_wanted = described is not None and has_room(memory, described.nbytes)
    if not all(hosts.gather(is_wanted)):
        return None

    loaded: list[ip.DeviceData] = []
    obstacle = "The run has been asked to stop."
    with hosts.together():
        try:
            requests.unless_signalled(lambda: loaded.append(loader.on_device()))
            if loaded:
                feed = DeviceFeed(learner, loaded[0], state, requests.stop_flags())
                fits = setting or has_room(memory, loaded[0].nbytes, feed.peak_memory)
                obstacle = "" if fits else "The train step needs the memory."
        except Exception as error:
            if setting or not (isinstance(error, ShapeChangeError) or is_out_of_memory(error)):
                raise
            obstacle = str(error).splitlines()[0]
    if obstacle := max(hosts.gather(obstacle)):
        _log.info("The data stays on the host. %s", obstacle)
        return None
    _log.info("The data is on the devices, and takes %s MB of each.", f"{loaded[0].nbytes / 1e6:,.1f}")
    return feed


def peak_memory(compiled: Any) -> int:
    """Returns the bytes that a compiled program needs on each device, or 0 if the backend does not say."""
    sizes = compiled.memory_analysis()
    if sizes is None:
        return 0
    new_outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + new_outputs + sizes.temp_size_in_bytes


class Stepper:
    """Dispatches steps, and reads their metrics a little later to keep the devices busy.

    Args:
        feed: Runs the steps. It may be replaced before the first.
        state: The state to start from.
        clock: Records the time that is spent training.
        on_not_finite: If a mean is not finite after a dispatch, this is called with each of its steps in
            turn, and the means up to that step.

    Attributes:
        stop_signal: The number of a signal that any process has received, or 0.
        means: The metrics of the steps that have arrived since `take_means` was last called.
        learning_rate: The learning rate of the last step to arrive.
    """

    def __init__(
        self,
        feed: Feed,
        state: State,
        clock: Clock,
        on_not_finite: Callable[[int, Means], None] = lambda *_: None,
    ) -> None:
        self._clock, self._on_not_finite = clock, on_not_finite
        self._in_flight: collections.deque[tuple[range, StepOutput]] = collections.deque()
        self._dispatches, self._steps_per_dispatch, self._clock_when_paced = 0, 1, dataclasses.replace(clock)
        self.feed, self.state, self.step = feed, state, int(state.step)
        self.stop_signal = 0
        self.means: Means = {}
        self.learning_rate = 0.0

    def wait_for_input(self, requests: hosts.StopRequests) -> None:
        """Fills the feed, unless a signal comes. A preempted run cannot wait for a bucket that is down."""
        with self._clock.add_to("training"), self._clock.add_to("waiting"):
            requests.unless_signalled(self.feed.fill)

    def take_steps(self, limit: int, stop_flags: jax.Array) -> None:
        """Dispatches at least one step, and at most `limit`. The feed must have been filled."""
        steps = range(self.step, self.step + min(limit, self._steps_per_dispatch))
        with self._clock.add_to("training"):
            with jax.profiler.StepTraceAnnotation("train", step_num=self.step):
                self.state, output = self.feed.dispatch(self.state, len(steps), stop_flags)
            self._in_flight.append((steps, output))
            self._collect(leave=_IN_FLIGHT)
        self.step = steps.stop
        self._clock.steps += len(steps)
        self._dispatches += 1
        if self.feed.max_steps > 1 and self._dispatches.bit_count() == 1:
            self._set_pace()

    def settle(self) -> None:
        """Waits for the steps in flight."""
        with self._clock.add_to("training"):
            self._collect(leave=0)

    def take_means(self) -> dict[str, float]:
        """Returns the mean metrics of the steps that have arrived since the last call."""
        means, self.means = self.means, {}
        return compute_means(means)

    def _set_pace(self) -> None:
        """Chooses the steps in a dispatch from the recent speed. One program runs any number of them.

        This waits for the devices and the other processes, so it is done at growing intervals.
        """
        self.settle()
        before, self._clock_when_paced = self._clock_when_paced, dataclasses.replace(self._clock)
        rate = (self._clock.steps - before.steps) / (self._clock.training - before.training)
        count = min(max(int(rate * _SECONDS_PER_DISPATCH), 1), self.feed.max_steps)
        self._steps_per_dispatch = hosts.gather(count)[0]

    def _collect(self, leave: int) -> None:
        while len(self._in_flight) > leave:
            steps, output = self._in_flight.popleft()
            self.learning_rate = float(np.asarray(output.learning_rate).flat[len(steps) - 1])
            self.stop_signal = self.stop_signal or int(output.stop_signal)
            before, added = self.means, jax.tree.map(np.asarray, output.means)
            self.means = merge_means(before, added, len(steps))
            if not all(math.isfinite(mean.total) for mean in self.means.values()):
                for count, step in enumerate(steps, 1):
                    self._on_not_finite(step, merge_means(before, added, count))
