"""A run's task, and the weights of its latest checkpoint."""

import contextlib
import logging
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from input_pipeline import DataError, support
from train.errors import RunError
from train.learning.learner import Learner, State
from train.records import checkpoints, workdir
from train.records.saved_config import get_config
from train.records.task_record import TaskRecord
from train.run import open_task
from train.settings import epochs, resuming
from train.settings.fields import as_json
from train.tasks.base import Task
from train.tasks.catalogue import task_class

_log = logging.getLogger(__name__)


class Finished(NamedTuple):
    task: Task
    learner: Learner
    state: State

    @property
    def model(self) -> Any:
        return self.learner.model(self.state)


def open_run(folder: str | Path, config: ConfigDict | None = None, *, with_data: bool = True) -> Finished:
    """`config` may differ from the run's own only as it may on resuming."""
    folder = support.local_path(folder)
    saved, record = get_config(support.shown(folder)), TaskRecord(folder)
    config = epochs.as_last_counted(resuming.as_started(config or saved, saved), saved)
    config = record.with_located_files(config)
    resuming.check_resumable(as_json(saved), config, task_class(config))
    if with_data:
        task = open_task(config)
    elif record:
        task = record.task(config)
    else:
        task, with_data = _task_from_its_data(config), True
    learner, restored = Learner(task, config), None
    if checkpoints.exist_in(folder):
        with contextlib.closing(checkpoints.Checkpoints(folder, read_only=True)) as saved_steps:
            restored = saved_steps.restore(like=learner.initial_state.eval_shape())
    if restored is None:
        raise RunError(f"{support.shown(folder)} has no checkpoint yet. Train there first.")
    if with_data and config.dataset != saved.dataset:  # a folder may move, but must hold the same photos
        task.data.train.iterate().set_state(restored[1]["input"])
    if (step := int(restored[0].step)) < config.num_steps:
        _log.warning("Warning: this run is unfinished, at step %d of %d.", step, config.num_steps)
    return Finished(task, learner, restored[0].at_its_best())


def _task_from_its_data(config: ConfigDict) -> Task:
    try:
        return open_task(config)
    except (DataError, OSError, ValueError) as error:
        raise RunError(
            f"This run has no {workdir.TASK}, so it needs its training data: {error} Run --mode=eval once, "
            "with --config.dataset or --config.data_dir if the data has moved, and it will need it no more."
        ) from error
