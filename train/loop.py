"""The train loop."""

import collections
import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from clu import parameter_overview
from flax import nnx

from input_pipeline import support
from train import cluster, hosts, task_spec, workdir
from train import hosts as mesh
from train import learner as metrics
from train import reports as progress
from train.checkpoints import Checkpoints
from train.errors import RunError
from train.hosts import Stopped, StopRequests
from train.learner import Learner, Means, Outcome, State, goal_of, scored_splits
from train.reports import Clock, Reports
from train.tasks.base import Scores, Task

# Feeding batches to the train step, and keeping the devices busy meanwhile.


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


# Stopping a run whose loss is no longer finite, with the batch on which that happened.


def check_finite(task: Task, reports: Reports, step: int, means: Means) -> None:
    for name in ("loss", "gradient_norm"):
        if not math.isfinite(value := means[name].total):
            raise RunError(
                f"The {name} became {'NaN' if math.isnan(value) else 'infinite'} at step {step}, counting "
                f"from 0. {_batch_shown(task, reports, step)} shows that batch with its example ids. If it "
                "looks sound, lower --config.optimizer.learning_rate."
            )


def _batch_shown(task: Task, reports: Reports, step: int) -> str:
    batch = mesh.to_host(task.data.train[step])
    ids, path = batch["id"].tolist(), reports.folder / f"nan_step_{step}.json"
    workdir.write_json(path, {"step": step, "ids": ids})
    with contextlib.suppress(KeyError):  # a task may have no images
        sheet = support.contact_sheet(task.images(batch), [f"id {each}" for each in ids])
        path = reports.picture(step, path.stem, sheet)
    return support.shown(path)


# The train loop.


_PROFILED_STEPS = 5

_log = logging.getLogger(__name__)


class Loop:
    """A run in its workdir, taken up from the latest checkpoint. Close it when done."""

    def __init__(self, task: Task, folder: Path, writers: Sequence[Any] = ()) -> None:
        self._task, self._config, self._folder = task, task.config, folder
        self._goal, self._splits, self._learner = goal_of(task), scored_splits(task), Learner(task)
        self._profiling = contextlib.ExitStack()
        self._batches = task.data.train.iterate(raw=True)
        self._checkpoints = Checkpoints(folder)
        if restored := self._checkpoints.restore(like=self._learner.initial_state.eval_shape()):
            state, saved = restored
            task_spec.restore_position(self._batches, saved["input"])
            self._clock = Clock(**saved["clock"])
        else:
            state = self._learner.with_starting_weights(self._learner.initial_state())
            self._clock, saved = Clock(), {}
            if self._goal:  # a mistyped metric is refused now, not after an hour
                merit = self._goal.merit(self._learner.evaluate(state, ["validation"])["validation"])
                state = self._learner.kept_as_best(state, merit) if task.starts_fitted else state
        self._reports = Reports(folder, int(state.step), saved.get("metrics"), writers)
        inspect = functools.partial(check_finite, task, self._reports)
        self._stepper = Stepper(self._learner, state, self._batches, self._clock, inspect)
        self._stepper.means = metrics.from_sums(saved.get("means", {}))
        self._scalars: dict[str, float] = {}

    @property
    def step(self) -> int:
        return self._stepper.step

    @property
    def _state(self) -> State:
        return self._stepper.state

    def train(self) -> dict[str, Any]:
        """Trains to `num_steps` and returns the results on every held-out split."""
        self._describe()
        with StopRequests() as requests:
            with hosts.together():
                if self.step < self._config.num_steps:
                    inputs = *self._task.data.train.raw(self.step), requests.ballots()
                    self._learner.train_step.lower(self._state, *inputs).compile()
            with progress.bar(self.step, self._config.num_steps) as bar:
                while self.step < self._config.num_steps:
                    self._stepper.take_step(requests.ballots())
                    bar.update()
                    self._act_periodically()
                    self._write_scalars()
                    if self._stepper.stop_signal:
                        self._stop()
            if self._checkpoints.latest_step is None:  # a probe has no steps
                self._save()
            self._checkpoints.wait()
        return {"step": self.step, "input_wait": self._clock.input_wait, **self._final_scores()}

    def _final_scores(self) -> dict[str, Any]:
        state, best = self._state.at_its_best(), {}
        if self._goal:
            best["best"] = {"step": int(state.step), "metric": self._goal.metric}
            way = "lowest" if self._goal.direction == "min" else "highest"
            _log.info("The weights of step %d had the %s validation %s.", state.step, way, self._goal.metric)
        scores = self._evaluate(state, self._splits)
        final = {f"results/{split}/{k}": v for split in scores for k, v in _numbers(scores[split]).items()}
        self._reports.to_writers(self.step, final)
        self._reports.draw_curves({"step": int(state.step), **_as_scalars(scores.get("validation", {}))})
        return {**best, "eval": scores}

    def _stop(self) -> None:
        self._stepper.settle()
        if self._checkpoints.latest_step != self.step:
            self._save()
        self._checkpoints.wait()
        raise Stopped(self._stepper.stop_signal, self.step)

    def _evaluate(self, state: State, splits: tuple[str, ...]) -> dict[str, Scores]:
        """Scores the model on `splits`, and draws the task's pictures."""
        scores, model = self._learner.evaluate(state, splits), self._learner.model(state)
        for split in splits:
            _log.info("%s at step %d: %s", split, state.step, progress.in_words(_numbers(scores[split])))
        drawn = splits[-1] if splits else "train"
        for name, picture in self._task.pictures(model, drawn, scores.get(drawn, {})).items():
            self._reports.picture(self.step, name, picture)
        return scores

    def close(self) -> None:
        with contextlib.closing(self._reports), contextlib.closing(self._checkpoints), self._profiling:
            self._batches.close()

    def _act_periodically(self) -> None:
        """Logs, validates and saves at their intervals and after the last step, and runs the profiler."""
        config, step = self._config, self.step
        for interval, act in (
            (config.log_every, self._log_progress),
            (config.eval_every, self._validate),
            (config.checkpoint_every, self._save),
        ):
            if step % interval == 0 or step == config.num_steps:
                self._stepper.settle()
                with progress.above_the_bar():
                    act()
        if step == config.profile_step and hosts.is_first():
            self._profiling.enter_context(jax.profiler.trace(self._folder))
        elif step == config.profile_step + _PROFILED_STEPS:
            self._profiling.close()

    def _describe(self) -> None:
        cluster.log_topology()
        if not self._splits:
            _log.warning("Warning: there is no held-out split, so this run will have no scores.")
        params = mesh.to_host(nnx.to_pure_dict(self._state.params))
        overview = parameter_overview.get_parameter_overview(params)
        workdir.write(self._folder / "parameters.txt", overview + "\n")
        doing = "Training" if self._config.num_steps else "Fitted the head of a model with"
        _log.info(
            "%s %s parameters on %s examples of %s.",
            f"Resuming at step {self.step}:" if self.step else doing,
            f"{parameter_overview.count_parameters(params):,}",
            f"{len(self._task.data.train.source):,}",
            self._task.data.info.name,
        )

    def _log_progress(self) -> None:
        values = self._stepper.take_means()
        rate = self._clock.steps_per_second * self._config.batch_size
        self._scalars |= {f"train/{name}": value for name, value in values.items()}
        self._scalars["learning_rate"] = self._stepper.learning_rate
        self._scalars |= {"examples_per_second": rate, "input_wait": self._clock.input_wait}
        progress.log_step(self._config, self.step, values, self._clock)

    def _validate(self) -> None:
        """The test split is left alone until the end, which scores every split anyway."""
        if "validation" in self._task.data.eval_splits and (self._goal or self.step < self._config.num_steps):
            scores = self._evaluate(self._state, ("validation",))["validation"]
            self._scalars |= _as_scalars(scores)
            if self._goal and (merit := self._goal.merit(scores)) > float(self._state.best["merit"]):
                self._stepper.state = self._learner.kept_as_best(self._state, merit)

    def _save(self) -> None:
        self._write_scalars()  # first, so that no checkpoint is ahead of metrics.jsonl
        clock, checksum = dataclasses.asdict(self._clock), self._reports.flush()
        saved = {"input": self._batches.get_state(), "clock": clock, "metrics": checksum}
        saved["means"] = metrics.to_sums(self._stepper.means)  # of the steps since the last line of the log
        self._checkpoints.save(self.step, self._state, saved)
        if self.step < self._config.num_steps and not self._stepper.stop_signal:
            self._reports.draw_curves()

    def _write_scalars(self) -> None:
        if self._scalars:
            self._reports.scalars(self.step, self._scalars)
            self._scalars = {}


def _numbers(scores: Scores) -> dict[str, float]:
    return {name: value for name, value in scores.items() if isinstance(value, int | float)}


def _as_scalars(scores: Scores) -> dict[str, float]:
    return {f"validation/{name}": value for name, value in _numbers(scores).items()}
