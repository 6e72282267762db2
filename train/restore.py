"""A run's task, and the weights of its latest checkpoint."""

import contextlib
import logging
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from input_pipeline import support
from train import checkpoints, task_spec
from train import config as checks
from train.errors import RunError
from train.learner import Learner, State
from train.run import open_task
from train.task_spec import read_earlier_run
from train.tasks.base import Task
from train.user_code import NO_TRUST, Trust
from train.workdir import saved_config

_OF_TRAINING = ("num_steps", "num_epochs", "log_every", "eval_every", "checkpoint_every", "profile_step")

_log = logging.getLogger(__name__)


class Finished(NamedTuple):
    task: Task
    learner: Learner
    state: State

    @property
    def model(self) -> Any:
        return self.learner.model(self.state)


def open_run(
    folder: str | Path, config: ConfigDict | None = None, trust: Trust = NO_TRUST, *, with_data: bool = True
) -> Finished:
    """Opens a run to use its weights. `config` may differ from the run's own only as it may on resuming."""
    folder = support.local_path(folder)
    saved, earlier = saved_config(support.shown(folder)), read_earlier_run(folder)
    config = config or saved
    restored = None
    if earlier and checkpoints.exist_in(folder):
        task = open_task(config, earlier, trust, with_data=with_data)
        checks.check_effects(config, earlier.config, dict.fromkeys(_OF_TRAINING, "only training reads it"))
        learner = Learner(task)
        with contextlib.closing(checkpoints.Checkpoints(folder, read_only=True)) as saved_steps:
            restored = saved_steps.restore(like=learner.initial_state.eval_shape())
    if restored is None:
        raise RunError(f"{support.shown(folder)} has no checkpoint yet. Train there first.")
    state, progress = restored
    if not task.run_context.saved_data:
        task_spec.restore_position(task.data.train.iterate(), progress["input"])
    if int(state.step) < task.config.num_steps:
        _log.warning("Warning: this run is unfinished, at step %d of %d.", state.step, task.config.num_steps)
    return Finished(task, learner, state.at_its_best())
