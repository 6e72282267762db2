"""Stopping a run whose loss is no longer finite, with the batch on which that happened."""

import contextlib
import math

from input_pipeline import support
from train.errors import RunError
from train.learning.metrics import Means
from train.machines import mesh
from train.records import workdir
from train.records.reports import Reports
from train.tasks.base import Task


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
