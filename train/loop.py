"""Runs the train loop: it takes steps, and logs, validates and saves at their intervals."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
from clu import parameter_overview
from flax import nnx

from input_pipeline import DataError, support
from input_pipeline.support import AnyPath
from train import cluster, hosts, reports, task_spec, workdir
from train.callbacks import Callbacks
from train.checkpoints import Checkpoints
from train.errors import RunError
from train.learner import (
    Learner,
    Means,
    goal_of,
    means_from_json,
    means_to_json,
    scored_splits,
)
from train.reports import Clock, Reports
from train.state import State
from train.stepping import READ_ERRORS, HostFeed, Stepper, open_device_feed
from train.tasks.base import Scores, Task

_PROFILED_STEPS = 5

_log = logging.getLogger(__name__)


class Loop:
    """Trains a task in its workdir, from the latest checkpoint if there is one. Close it when done.

    Args:
        task: What to train.
        folder: The workdir.
        writers: The user's objects with the methods of CLU's `MetricWriter`.
        callbacks: The user's callbacks, which receive every metric and may end the run.
        check_claim: Raises if another run has taken the workdir over.

    Attributes:
        final_metrics: The scores that `train` ended with. The callbacks have not received them yet.
    """

    def __init__(
        self,
        task: Task,
        folder: AnyPath,
        writers: Sequence[Any],
        callbacks: Callbacks,
        check_claim: Callable[[], None],
    ) -> None:
        self._task, self._config, self._folder = task, task.config, folder
        self._goal = goal_of(task)
        self._splits = scored_splits(task)
        self._learner = Learner(task)
        self._profiling = contextlib.ExitStack()
        start = self._config.profile_step
        self._profile_bounds = (start, start + _PROFILED_STEPS) if start else ()
        self._batches = task.data.train.iterate(raw=True)
        self._checkpoints = Checkpoints(folder)
        restored = self._checkpoints.restore(like=self._learner.initial_state.eval_shape())
        state, progress = restored or (self._new_state(), {})
        if restored:
            task_spec.restore_position(self._batches, progress["input"])
        self._clock = Clock(**progress.get("clock", {}))
        self._reports = Reports(folder, int(state.step), progress.get("metrics"), writers, check_claim)
        feed = HostFeed(self._learner, self._batches, self._config.num_steps - int(state.step))
        self._is_validation_due = progress.get("is_validation_due", False)
        self._stepper = Stepper(feed, state, self._clock, self._check_finite)
        self._stepper.means = means_from_json(progress.get("means", {}))
        self._pending_scalars: dict[str, float] = {}
        self.final_metrics: dict[str, float] = {}
        self._callbacks = callbacks
        self._validations_since_best = progress.get("validations_since_best", 0)
        self._ending_metrics = progress.get("ending_metrics")  # A callback has ended the run for these.

    @property
    def step(self) -> int:
        return self._stepper.step

    @property
    def _state(self) -> State:
        return self._stepper.state

    @property
    def _stopped_by(self) -> str | None:
        """What has ended the run before its last step, if anything has: "patience" or "callback"."""
        if self.step >= self._config.num_steps:
            return None
        if self._config.patience and self._validations_since_best >= self._config.patience:
            return "patience"
        return "callback" if self._ending_metrics else None

    @property
    def _has_steps_left(self) -> bool:
        return self.step < self._config.num_steps and not self._stopped_by

    def train(self) -> dict[str, Any]:
        """Trains to `num_steps`, or until the run stops early. Returns the results on every held-out split.

        Raises:
            Stopped: If any process gets SIGTERM or Ctrl-C. A checkpoint is saved first.
            DataError: If the data cannot be read. A checkpoint is saved first.
            RunError: If the loss or the gradient's norm is not finite, or a checkpoint cannot be saved.
        """
        self._describe_run()
        # A run that a callback ended continues, unless a callback returns True again for the same metrics.
        if self._ending_metrics and not self._callbacks(self.step, self._ending_metrics):
            _log.info(
                "A callback ended this run at step %d. None asks for that now, so it goes on.", self.step
            )
            self._ending_metrics = None
        with hosts.StopRequests() as requests:
            if self._has_steps_left:
                self._prepare_steps(requests)
            if self._is_validation_due:
                self._validate()
                self._save()
            with reports.training_bar(self.step, self._config.num_steps) as bar:
                while self._has_steps_left:
                    start = self.step
                    self._take_steps(requests)
                    bar.update(self.step - start)
                    self._run_periodic_actions()
                    self._stop_if_asked(self._stepper.stop_signal)
            if self._checkpoints.latest_step is None:  # A linear probe takes no steps.
                self._save()
            self._checkpoints.wait()
        results: dict[str, Any] = {"step": self.step}
        if self._stopped_by == "patience":
            message = "The run stops at step %d, as the last %d validation(s) brought no improvement."
            _log.info(message, self.step, self._validations_since_best)
            results |= {"stopped_by": "patience", "patience": self._config.patience}
        elif self._stopped_by:
            _log.info("A callback has ended the run at step %d.", self.step)
            results |= {"stopped_by": "callback"}
        return {**results, "input_wait": self._clock.input_wait, **self._final_scores()}

    def close(self) -> None:
        with contextlib.closing(self._reports), contextlib.closing(self._checkpoints), self._profiling:
            self._batches.close()

    def _prepare_steps(self, requests: hosts.StopRequests) -> None:
        """Chooses where batches are made, and compiles the train step."""
        if feed := open_device_feed(self._task, self._learner, self._state, requests):
            self._stepper.feed = feed
            return
        raw_and_draws: list[Any] = []

        def read_first_batches() -> None:
            raw_and_draws.extend(self._task.data.train.raw(self.step))
            if jax.process_count() > 1:
                self._stepper.feed.fill()
                if self._stepper.feed.error:
                    raise self._stepper.feed.error

        with hosts.together():
            requests.unless_signalled(read_first_batches)
        self._stop_if_asked(max(hosts.gather(requests.received)))
        with hosts.together():
            self._learner.train_step.lower(self._state, *raw_and_draws, requests.stop_flags()).compile()

    def _take_steps(self, requests: hosts.StopRequests) -> None:
        self._stepper.wait_for_input(requests)
        has_lost_data = self._stepper.feed.error is not None
        if jax.process_count() == 1:  # It may have no batch for a step, and has no other process to tell.
            self._stop_if_asked(hosts.DATA_LOST if has_lost_data else requests.received)
        self._stepper.take_steps(self._steps_until_action(), requests.stop_flags(has_lost_data=has_lost_data))

    def _steps_until_action(self) -> int:
        """Returns how many steps remain until `_run_periodic_actions` next has something to do."""
        config, step = self._config, self.step
        intervals = config.log_every, config.eval_every, config.checkpoint_every
        stops = [config.num_steps, *self._profile_bounds, *(step - step % each + each for each in intervals)]
        return min(stop - step for stop in stops if stop > step)

    def _stop_if_asked(self, flag: int) -> None:
        """Saves a checkpoint and raises, unless the stop flag is 0."""
        if flag == hosts.DATA_LOST:
            self._stop_for_lost_data(self._stepper.feed.error)
        elif flag:
            self._stepper.stop_signal = flag
            self._save_now()
            raise hosts.Stopped(flag, self.step)

    def _new_state(self) -> State:
        state = self._learner.with_starting_weights(self._learner.initial_state())
        if self._goal:  # Scoring here rejects a mistyped metric before any training.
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
            f"{int(parameter_overview.count_parameters(params)):,}",
            f"{len(self._task.data.train.source):,}",
            self._task.data.info.name,
        )

    def _run_periodic_actions(self) -> None:
        """Logs, validates and saves at their intervals and at the run's end, and runs the profiler."""
        config, step = self._config, self.step

        def is_due(interval: int) -> bool:
            return step % interval == 0 or step == config.num_steps

        if any(map(is_due, (config.log_every, config.eval_every, config.checkpoint_every))):
            self._stepper.settle()
            with reports.above_the_bar():
                if is_due(config.log_every):
                    self._log_progress()
                if is_due(config.eval_every):
                    self._validate()
                self._write_scalars()
                if self._stopped_by and self._goal and not is_due(config.eval_every):
                    self._validate()  # The last weights may be the best.
                if self._stopped_by or is_due(config.checkpoint_every):
                    self._save()
        if step in self._profile_bounds:
            self._stepper.settle()  # Otherwise the trace would have other steps.
            if step != config.profile_step:
                self._profiling.close()
            elif hosts.is_first():
                self._profiling.enter_context(jax.profiler.trace(self._reports.local_folder))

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
            except READ_ERRORS as error:
                if jax.process_count() > 1:  # The others are waiting inside a step, so nothing can be saved.
                    raise
                self._stop_for_lost_data(error)
            self._is_validation_due = False
            self._pending_scalars |= _scalars(scores, "validation/")
            if self._goal and (score := self._goal.score(scores)) > float(self._state.best["merit"]):
                self._stepper.state = self._learner.keep_as_best(self._state, score)
                self._validations_since_best = 0
            elif self._goal and self.step % self._config.eval_every == 0:
                self._validations_since_best += 1

    def _save(self) -> None:
        self._write_scalars()  # This comes first, so that no checkpoint is ahead of metrics.jsonl.
        progress = {
            "input": self._batches.get_state() | {"step": self.step},  # The feed may have taken more.
            "clock": dataclasses.asdict(self._clock),
            "metrics": hosts.from_first(self._reports.flush),
            "means": means_to_json(self._stepper.means),  # These cover the steps since the last log line.
        }
        optional = {
            "is_validation_due": self._is_validation_due,
            "validations_since_best": self._validations_since_best,
            "ending_metrics": self._ending_metrics,
            "stopped_by": self._stopped_by,
        }
        progress |= {name: value for name, value in optional.items() if value}
        self._checkpoints.save(self.step, self._state, progress)
        if self._has_steps_left and not self._stepper.stop_signal:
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
        """Writes this step's metrics, and passes them to the callbacks. If one fails, the run is saved."""
        scalars, self._pending_scalars = self._pending_scalars, {}
        if not scalars:
            return
        self._reports.write_scalars(self.step, scalars)
        try:
            if self._callbacks(self.step, scalars) and not self._ending_metrics:
                self._ending_metrics = scalars
        except Exception:
            self._save_now()
            _log.warning(
                "A callback has failed. A checkpoint at step %d is saved, to resume from.", self.step
            )
            raise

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
        last_point = _scalars(scores.get("validation", {}), "validation/")
        if not self._goal:  # This step has had no validation of its own.
            final |= last_point
        self._reports.send_to_writers(self.step, final)
        self.final_metrics = final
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


def _scalars(scores: Scores, prefix: str = "") -> dict[str, float]:
    """Returns the scores that are single numbers, with `prefix` before each name."""
    return {prefix + name: value for name, value in scores.items() if isinstance(value, int | float)}
