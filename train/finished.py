"""Using a run's latest checkpoint without training: scoring it, and sampling from it."""

import contextlib
import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from input_pipeline.errors import whole_number
from train import settings, workdir
from train.checkpoints import Checkpoints
from train.errors import RunError
from train.learner import Learner, State
from train.pictures import contact_sheet
from train.saved_config import get_config
from train.tasks import create_task
from train.tasks.base import Task

_SAMPLES_AT_ONCE = _SAMPLES_IN_PICTURE = 100

_log = logging.getLogger(__name__)


class Finished(NamedTuple):
    task: Task
    learner: Learner
    state: State

    @property
    def model(self) -> Any:
        return self.learner.model(self.state)


def open_run(folder: Path, config: ConfigDict | None = None) -> Finished:
    """`config` may differ from the run's own only as it may on resuming."""
    saved = get_config(str(folder))
    config = config or saved
    settings.check_resumable(settings.as_json(saved), config)
    task = create_task(config)
    learner, restored = Learner(task, config), None
    if (folder / workdir.CHECKPOINTS).is_dir():
        with contextlib.closing(Checkpoints(folder, read_only=True)) as checkpoints:
            restored = checkpoints.restore(like=learner.initial_state())
    if restored is None:
        raise RunError(f"{folder} has no checkpoint yet. Train there first.")
    if (step := int(restored[0].step)) < config.num_steps:
        _log.warning("Warning: this run is unfinished, at step %d of %d.", step, config.num_steps)
    return Finished(task, learner, restored[0])


def evaluate(folder: Path, config: ConfigDict | None = None) -> dict[str, Any]:
    """Scores every held-out split, into eval.json and on standard output."""
    task, learner, state = open_run(folder, config)
    results = {
        **task.identity(),
        "step": int(state.step),
        "eval": learner.evaluate(state, task.data.eval_splits),
    }
    workdir.write_json(folder / "eval.json", results)
    print(json.dumps(results, indent=2))
    return results


def sample(folder: Path, config: ConfigDict | None = None, *, count: int, seed: int = 0) -> Path:
    """Writes uint8 "image", and "label" where classes take turns, to sampled.npz, with a picture."""
    count, key = whole_number("num_samples", count, least=1), jax.random.key(seed)
    run, size = open_run(folder, config), min(count, _SAMPLES_AT_ONCE)
    parts = [
        run.task.sample(run.model, jax.random.fold_in(key, start), start + np.arange(size))
        for start in range(0, count, size)
    ]
    images, labels = jax.tree.map(lambda *rows: np.concatenate(rows)[:count], *parts)
    arrays = {"image": ((images + 1) * 127.5).round().astype(np.uint8), "label": labels}
    path = folder / "sampled.npz"
    np.savez(path, allow_pickle=False, **{name: array for name, array in arrays.items() if array is not None})
    sheet = contact_sheet(images[:_SAMPLES_IN_PICTURE], run.task.captions(labels), columns=min(count, 10))
    sheet.save(path.with_suffix(".png"))
    _log.info("Wrote %d samples to %s, and a picture to %s", count, path, path.with_suffix(".png"))
    return path
