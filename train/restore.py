"""Restores a trained run: its task, and the weights of its latest checkpoint."""

import contextlib
import logging
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from input_pipeline.support import AnyPath
from train import task_spec
from train.checkpoints import Checkpoints, has_checkpoints
from train.config import check_effects
from train.errors import RunError
from train.learner import Learner
from train.run import open_task
from train.state import State
from train.tasks.base import Task
from train.user_code import NO_TRUST, Trust
from train.workdir import locate, read_earlier_run, saved_config

_TRAINING_FIELDS = (
    "num_steps",
    "num_epochs",
    "patience",
    "log_every",
    "eval_every",
    "checkpoint_every",
    "profile_step",
)

_log = logging.getLogger(__name__)


class RestoredRun(NamedTuple):
    task: Task
    learner: Learner
    state: State

    @property
    def model(self) -> Any:
        return self.learner.model(self.state)


def open_run(
    folder: str | AnyPath,
    config: ConfigDict | None = None,
    trust: Trust = NO_TRUST,
    *,
    with_data: bool = True,
) -> RestoredRun:
    """Opens a run to use its weights, which with `keep_best` are the best ones.

    Args:
        folder: The run's workdir.
        config: Replaces the run's own config. It may differ from that only as it may on resuming.
        trust: Which of the user's code may be imported.
        with_data: If False, the run's task.json stands in for the data where it can.

    Raises:
        RunError: If the workdir has no run or no checkpoint, or the config, code or data are not the run's.
    """
    folder = locate(folder)
    saved = saved_config(folder)
    earlier = read_earlier_run(folder)
    config = config or saved
    restored = None
    if earlier and has_checkpoints(folder):
        task = open_task(config, earlier, trust, with_data=with_data)
        check_effects(config, earlier.config, dict.fromkeys(_TRAINING_FIELDS, "only training reads it"))
        learner = Learner(task)
        with contextlib.closing(Checkpoints(folder, read_only=True)) as checkpoints:
            restored = checkpoints.restore(like=learner.initial_state.eval_shape())
    if restored is None:
        raise RunError(f"{folder} has no checkpoint yet. Train there first.")
    state, progress = restored
    if not task.run_context.saved_data:
        task_spec.restore_position(task.data.train.iterate(), progress["input"])
    if int(state.step) < task.config.num_steps and "stopped_by" not in progress:
        _log.warning("Warning: this run is unfinished, at step %d of %d.", state.step, task.config.num_steps)
    return RestoredRun(task, learner, state.best_or_latest())
