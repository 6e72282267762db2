"""Using a run's latest checkpoint without training: scoring it, and sampling from it."""

import contextlib
import io
import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from input_pipeline import support
from input_pipeline.support import contact_sheet, whole_number
from train.errors import RunError
from train.learning.learner import Learner, State
from train.machines import hosts
from train.records import checkpoints, workdir
from train.records.saved_config import get_config
from train.run import open_task
from train.settings import resuming
from train.settings.fields import as_json
from train.tasks.base import Task
from train.tasks.catalogue import task_class

_SAMPLES_AT_ONCE = _SAMPLES_IN_PICTURE = 100

_log = logging.getLogger(__name__)


class Finished(NamedTuple):
    task: Task
    learner: Learner
    state: State

    @property
    def model(self) -> Any:
        return self.learner.model(self.state)


def open_run(folder: str | Path, config: ConfigDict | None = None) -> Finished:
    """`config` may differ from the run's own only as it may on resuming."""
    folder = support.local_path(folder)
    saved = get_config(support.shown(folder))
    config = resuming.as_started(config or saved, saved)
    resuming.check_resumable(as_json(saved), config, task_class(config))
    task = open_task(config)
    learner, restored = Learner(task, config), None
    if checkpoints.exist_in(folder):
        with contextlib.closing(checkpoints.Checkpoints(folder, read_only=True)) as saved_steps:
            restored = saved_steps.restore(like=learner.initial_state.eval_shape())
    if restored is None:
        raise RunError(f"{support.shown(folder)} has no checkpoint yet. Train there first.")
    if config.dataset != saved.dataset:  # a folder may move, but must hold the same photos
        task.data.train.iterate().set_state(restored[1]["input"])
    if (step := int(restored[0].step)) < config.num_steps:
        _log.warning("Warning: this run is unfinished, at step %d of %d.", step, config.num_steps)
    return Finished(task, learner, restored[0])


def evaluate(folder: str | Path, config: ConfigDict | None = None) -> dict[str, Any]:
    """Scores every held-out split, into eval.json and on standard output."""
    task, learner, state = open_run(folder, config)
    scores = learner.evaluate(state, task.data.eval_splits)
    results = workdir.as_valid_json({**task.identity(), "step": int(state.step), "eval": scores})
    workdir.write_json(support.local_path(folder) / "eval.json", results)
    if hosts.is_first():
        print(json.dumps(results, indent=2))
    return results


def sample(folder: str | Path, config: ConfigDict | None = None, *, count: int, seed: int = 0) -> Path:
    """Writes uint8 "image", and "label" where classes take turns, to sampled.npz, with a picture."""
    count, key = whole_number("num_samples", count, least=1), jax.random.key(seed)
    run, size = open_run(folder, config), min(count, _SAMPLES_AT_ONCE)
    parts = [
        run.task.sample(run.model, jax.random.fold_in(key, start), start + np.arange(size))
        for start in range(0, count, size)
    ]
    images, labels = jax.tree.map(lambda *rows: np.concatenate(rows)[:count], *parts)
    arrays: dict[str, Any] = {"image": ((images + 1) * 127.5).round().astype(np.uint8), "label": labels}
    path = support.local_path(folder) / "sampled.npz"
    np.savez(file := io.BytesIO(), **{name: array for name, array in arrays.items() if array is not None})
    workdir.write(path, file.getvalue())
    sheet = contact_sheet(images[:_SAMPLES_IN_PICTURE], run.task.captions(labels), columns=min(count, 10))
    workdir.write_picture(path.with_suffix(".png"), sheet)
    _log.info("Wrote %d samples to %s, and a picture beside it.", count, support.shown(path))
    return path
