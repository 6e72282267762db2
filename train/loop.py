"""Runs the train loop: it takes steps, and logs, validates and saves at their intervals."""

import collections
import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import jax
from clu import parameter_overview
from flax import nnx

from input_pipeline import DataError, support
from input_pipeline.support import AnyPath
from train import cluster, hosts, reports, task_spec, workdir
from train.checkpoints import Checkpoints
from train.errors import RunError
from train.learner import (
    Learner,
    Means,
    State,
    StepOutput,
    compute_means,
    goal_of,
    means_from_json,
    means_to_json,
    merge_means,
    scored_splits,
)
from train.reports import Clock, Reports
from train.tasks.base import Scores, Task

# The host reads a step's metrics this many steps late, so the devices never wait for it.
_STEPS_IN_FLIGHT = 2
_PROFILED_STEPS = 5
_READ_ERRORS = (DataError, OSError)

_log = logging.getLogger(__name__)


class Loop:
    """Trains a task in its workdir, from the latest checkpoint if there is one. Close it when done.

    Args:
        task: What to train.
        folder: The workdir.
        writers: The user's objects with the methods of CLU's `MetricWriter`.
        check_claim: Raises if another run has taken the workdir over.
    """

    def __init__(
        self, task: Task, folder: AnyPath, writers: Sequence[Any], check_claim: Callable[[], None]
    ) -> None:
        self._task, self._config, self._folder = task, task.config, folder
        self._goal = goal_of(task)
        self._splits = scored_splits(task)
        self._learner = Learner(task)
        self._profiling = contextlib.ExitStack()
        self._batches = task.data.train.iterate(raw=True)
        self._checkpoints = Checkpoints(folder)
        restored = self._checkpoints.restore(like=self._learner.initial_state.eval_shape())
        state, progress = restored or (self._new_state(), {})
        if restored:
            task_spec.restore_position(self._batches, progress["input"])
        self._clock = Clock(**progress.get("clock", {}))
        self._reports = Reports(folder, int(state.step), progress.get("metrics"), writers, check_claim)
        self._feed = _Feed(self._batches, self._config.num_steps - int(state.step))
        self._is_validation_due = progress.get("is_validation_due", False)
        self._stepper = Stepper(self._learner, state, self._feed, self._clock, self._check_finite)
        self._stepper.means = means_from_json(progress.get("means", {}))
        self._pending_scalars: dict[str, float] = {}

    @property
    def step(self) -> int:
        return self._stepper.step

    @property
    def _state(self) -> State:
        return self._stepper.state

    def train(self) -> dict[str, Any]:
        """Trains to `num_steps`, and returns the results on every held-out split.

        Raises:
            Stopped: If any process gets SIGTERM or Ctrl-C. A checkpoint is saved first.
            DataError: If the data cannot be read. A checkpoint is saved first.
            RunError: If the loss or the gradient's norm is not finite, or a checkpoint cannot be saved.
        """
        self._describe_run()
        with hosts.StopRequests() as requests:
            with hosts.together():
                if self.step < self._config.num_steps:
                    raw, draws = self._task.data.train.raw(self.step)
                    self._learner.train_step.lower(self._state, raw, draws, requests.stop_flags()).compile()
                if jax.process_count() > 1:
                    self._feed.fill()
                    if self._feed.error:
                        raise self._feed.error
            if self._is_validation_due:
                self._validate()
                self._save()
            with reports.training_bar(self.step, self._config.num_steps) as bar:
                while self.step < self._config.num_steps:
                    self._take_step(requests)
                    bar.update()
                    self._run_periodic_actions()
                    self._write_scalars()
                    self._stop_if_asked(self._stepper.stop_signal)
            if self._checkpoints.latest_step is None:  # A linear probe takes no steps.
                self._save()
            self._checkpoints.wait()
        return {"step": self.step, "input_wait": self._clock.input_wait, **self._final_scores()}

    def close(self) -> None:
        with contextlib.closing(self._reports), contextlib.closing(self._checkpoints), self._profiling:
            self._batches.close()

    def _take_step(self, requests: hosts.StopRequests) -> None:
        with self._clock.add_to("training"), self._clock.add_to("waiting"):
            # A preempted run cannot wait for a bucket that is down.
            requests.unless_signalled(self._feed.fill)
        has_lost_data = self._feed.error is not None
        if jax.process_count() == 1:  # It has no batch in hand, and nobody to tell.
            self._stop_if_asked(hosts.DATA_LOST if has_lost_data else requests.received)
        self._stepper.take_step(requests.stop_flags(has_lost_data=has_lost_data))

    def _stop_if_asked(self, flag: int) -> None:
        """Saves a checkpoint and raises, unless the stop flag is 0."""
        if flag == hosts.DATA_LOST:
            self._stop_for_lost_data(self._feed.error)
        elif flag:
            self._stepper.stop_signal = flag
            self._save_now()
            raise hosts.Stopped(flag, self.step)

    def _new_state(self) -> State:
        state = self._learner.with_starting_weights(self._learner.initial_state())
        if self._goal:  # Scoring here refuses a mistyped metric at once, instead of after an hour.
            score = self._goal.score(self._learner.evaluate(state, ["validation"])["validation"])
            if self._task.starts_fitted:
                state = self._learner.keep_as_best(state, score)
        return state

    def _describe_run(self) -> None:
        cluster.log_topology()
        if not self._splits:
            _log.warning("Warning: there is no held-out split, so this run will have no scores.")
        params = hosts.to_host(nnx.to_pure_dict(self._state.params))
        overview = parameter_overview.get_parameter_overview(params)
        workdir.write(self._folder / "parameters.txt", overview + "\n")
        action = "Training" if self._config.num_steps else "Fitted the head of a model with"
        _log.info(
            "%s %s parameters on %s examples of %s.",
            f"Resuming at step {self.step}:" if self.step else action,
            f"{parameter_overview.count_parameters(params):,}",
            f"{len(self._task.data.train.source):,}",
            self._task.data.info.name,
        )

    def _run_periodic_actions(self) -> None:
        """Logs, validates and saves at their intervals and after the last step, and runs the profiler."""
        config, step = self._config, self.step
        for interval, action in (
            (config.log_every, self._log_progress),
            (config.eval_every, self._validate),
            (config.checkpoint_every, self._save),
        ):
            if step % interval == 0 or step == config.num_steps:
                self._stepper.settle()
                with reports.above_the_bar():
                    action()
        if step == config.profile_step and hosts.is_first():
            self._profiling.enter_context(jax.profiler.trace(self._reports.local_folder))
        elif step == config.profile_step + _PROFILED_STEPS:
            self._profiling.close()

    def _log_progress(self) -> None:
        values = self._stepper.take_means()
        self._pending_scalars |= {f"train/{name}": value for name, value in values.items()}
        self._pending_scalars["learning_rate"] = self._stepper.learning_rate
        self._pending_scalars["examples_per_second"] = self._clock.steps_per_second * self._config.batch_size
        self._pending_scalars["input_wait"] = self._clock.input_wait
        reports.log_step(self._config, self.step, values, self._clock)

    def _validate(self) -> None:
        """Scores the validation split. Without `keep_best`, the last step is left to the final scores."""
        if "validation" in self._task.data.eval_splits and (self._goal or self.step < self._config.num_steps):
            self._is_validation_due = True
            if self._stepper.stop_signal == hosts.DATA_LOST:
                return
            try:
                scores = self._evaluate(self._state, ("validation",))["validation"]
            except _READ_ERRORS as error:
                if jax.process_count() > 1:  # The others are waiting inside a step, so nothing can be saved.
                    raise
                self._stop_for_lost_data(error)
            self._is_validation_due = False
            self._pending_scalars |= _scalars(scores, "validation/")
            if self._goal and (score := self._goal.score(scores)) > float(self._state.best["merit"]):
                self._stepper.state = self._learner.keep_as_best(self._state, score)

    def _save(self) -> None:
        self._write_scalars()  # This comes first, so that no checkpoint is ahead of metrics.jsonl.
        progress = {
            "input": self._batches.get_state() | {"step": self.step},  # The feed may have taken more.
            "clock": dataclasses.asdict(self._clock),
            "metrics": hosts.from_first(self._reports.flush),
            "means": means_to_json(self._stepper.means),  # These cover the steps since the last log line.
        }
        if self._is_validation_due:
            progress["is_validation_due"] = True
        self._checkpoints.save(self.step, self._state, progress)
        if self.step < self._config.num_steps and not self._stepper.stop_signal:
            self._reports.draw_curves()

    def _save_now(self) -> None:
        self._stepper.settle()
        if self._checkpoints.latest_step != self.step:
            self._save()
        self._checkpoints.wait()

    def _stop_for_lost_data(self, error: Exception | None) -> NoReturn:
        """Saves a checkpoint, and raises the error. Where that is None, another process has the error."""
        if self.step:
            try:
                self._save_now()
            except (DataError, RunError) as failure:  # The workdir may be in the same bucket as the data.
                raise RunError(
                    f"{error or 'Another process lost its data.'} Then saving failed: {failure}"
                ) from error
            _log.warning(
                "The data cannot be read. A checkpoint at step %d is saved, to resume from.", self.step
            )
        with hosts.together():
            if error:
                raise error
        raise AssertionError("No process has an error.")

    def _write_scalars(self) -> None:
        if self._pending_scalars:
            self._reports.write_scalars(self.step, self._pending_scalars)
            self._pending_scalars = {}

    def _final_scores(self) -> dict[str, Any]:
        state = self._state.best_or_latest()
        results: dict[str, Any] = {}
        if self._goal:
            metric = self._goal.metric
            results["best"] = {"step": int(state.step), "metric": metric}
            extreme = "lowest" if self._goal.direction == "min" else "highest"
            _log.info("The weights of step %d had the %s validation %s.", state.step, extreme, metric)
        scores = self._evaluate(state, self._splits)
        final = {k: v for split in scores for k, v in _scalars(scores[split], f"results/{split}/").items()}
        self._reports.send_to_writers(self.step, final)
        last_point = _scalars(scores.get("validation", {}), "validation/")
        self._reports.draw_curves({"step": int(state.step), **last_point})
        return {**results, "eval": scores}

    def _evaluate(self, state: State, splits: tuple[str, ...]) -> dict[str, Scores]:
        """Scores the model on `splits`, and draws the task's pictures."""
        scores = self._learner.evaluate(state, splits)
        for split in splits:
            _log.info("%s at step %d: %s", split, state.step, reports.format_metrics(_scalars(scores[split])))
        drawn_split = splits[-1] if splits else "train"
        pictures = self._task.pictures(self._learner.model(state), drawn_split, scores.get(drawn_split, {}))
        for name, picture in pictures.items():
            self._reports.write_picture(self.step, name, picture)
        return scores

    def _check_finite(self, step: int, means: Means) -> None:
        """Raises a RunError that shows the step's batch, if the loss or the gradient's norm is not finite."""
        for name in ("loss", "gradient_norm"):
            value = means[name].total
            if not math.isfinite(value):
                raise RunError(
                    f"The {name} became {'NaN' if math.isnan(value) else 'infinite'} at step {step}, "
                    f"counting from 0. {self._write_batch(step)} shows that batch with its example ids. If "
                    "it looks right, lower --config.optimizer.learning_rate."
                )

    def _write_batch(self, step: int) -> AnyPath:
        """Writes a training batch's ids, and a picture if it has images. Returns the file to look at."""
        batch = hosts.to_host(self._task.data.train[step])
        ids = batch["id"].tolist()
        path = self._folder / f"nan_step_{step}.json"
        workdir.write_json(path, {"step": step, "ids": ids})
        with contextlib.suppress(KeyError):  # A task may have no images.
            sheet = support.contact_sheet(self._task.images(batch), [f"id {each}" for each in ids])
            path = self._reports.write_picture(step, path.stem, sheet)
        return path


class _Feed(Iterator[Any]):
    """Takes batches before their steps, so that a failure to read one comes while a checkpoint can be saved.

    Several processes learn of one's failure through the train step, which takes a few steps. Each of them
    must have the batches for those, so they take that many ahead.
    """

    def __init__(self, batches: Iterator[Any], count: int) -> None:
        self._batches, self._left = batches, count
        self._ready: collections.deque[Any] = collections.deque()
        self._size = 1 if jax.process_count() == 1 else _STEPS_IN_FLIGHT + 2
        self.error: Exception | None = None

    def fill(self) -> None:
        """Takes batches until there are enough. After a failure, which it keeps as `error`, it takes none."""
        while self._left > 0 and len(self._ready) < self._size and not self.error:
            try:
                self._ready.append(next(self._batches))
                self._left -= 1
            except _READ_ERRORS as error:
                self.error = error

    def __next__(self) -> Any:
        return self._ready.popleft()


class Stepper:
    """Feeds batches to the train step, and reads its metrics a little later to keep the devices busy.

    Args:
        learner: Has the train step.
        state: The state to start from.
        batches: Yields each step's raw batch and random draws.
        clock: Records the time that is spent training and waiting for input.
        on_metrics: Is called when a step's metrics arrive, with its number and the means so far.

    Attributes:
        stop_signal: The number of a signal that any process has received, or 0.
        means: The metrics of the steps that have arrived since `take_means` was last called.
        learning_rate: The learning rate of the last step to arrive.
    """

    def __init__(
        self,
        learner: Learner,
        state: State,
        batches: Iterator[Any],
        clock: Clock,
        on_metrics: Callable[[int, Means], None] = lambda *_: None,
    ) -> None:
        self._learner, self._batches, self._clock, self._on_metrics = learner, batches, clock, on_metrics
        self._in_flight: collections.deque[tuple[int, StepOutput]] = collections.deque()
        self.state, self.step = state, int(state.step)
        self.stop_signal = 0
        self.means: Means = {}
        self.learning_rate = 0.0

    def take_step(self, stop_flags: jax.Array) -> None:
        with self._clock.add_to("training"):
            with self._clock.add_to("waiting"):
                raw, draws = next(self._batches)
            with jax.profiler.StepTraceAnnotation("train", step_num=self.step):
                self.state, output = self._learner.train_step(self.state, raw, draws, stop_flags)
            self._in_flight.append((self.step, output))
            self._collect(leave=_STEPS_IN_FLIGHT)
        self.step += 1
        self._clock.steps += 1

    def settle(self) -> None:
        """Waits for the steps in flight."""
        with self._clock.add_to("training"):
            self._collect(leave=0)

    def take_means(self) -> dict[str, float]:
        """Returns the mean metrics of the steps that have arrived since the last call."""
        means, self.means = self.means, {}
        return compute_means(means)

    def _collect(self, leave: int) -> None:
        while len(self._in_flight) > leave:
            step, output = self._in_flight.popleft()
            self.learning_rate = float(output.learning_rate)
            self.stop_signal = self.stop_signal or int(output.stop_signal)
            self.means = merge_means(self.means, output.means)
            self._on_metrics(step, self.means)


def _scalars(scores: Scores, prefix: str = "") -> dict[str, float]:
    """Returns the scores that are single numbers, with `prefix` before each name."""
    return {prefix + name: value for name, value in scores.items() if isinstance(value, int | float)}
