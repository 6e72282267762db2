"""A whole run: check the config, open the data, claim the workdir, train, write the results."""

import contextlib
import logging
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from input_pipeline import support
from train import settings
from train.loop import Loop
from train.machines import hosts
from train.records import workdir
from train.tasks.base import Task
from train.tasks.catalogue import create_task, task_class

_log = logging.getLogger(__name__)


def train_and_evaluate(config: ConfigDict, folder: str | Path | None = None) -> dict[str, Any]:
    """Trains in `folder`, resuming what is there, and returns what results.json holds."""
    with hosts.together():
        shared = settings.shared_by_hosts(config, task_class(config))
    hosts.agree(shared)
    settings.check(config)
    saved = hosts.from_first(lambda: workdir.read_config(support.local_path(folder)) if folder else None)
    config = settings.as_started(config, saved)
    if folder and saved and (results := hosts.from_first(lambda: _finished(folder, saved, config))):
        return results
    task = open_task(config)
    path = support.local_path(
        folder or hosts.from_first(lambda: str(workdir.create_new(task.data.info.name)))
    )
    _log.info("Workdir: %s", support.shown(path))
    with workdir.claim(path), contextlib.closing(Loop(task, config, path)) as loop:
        workdir.write_config(path, settings.as_json(config))
        results = {**task.identity(), **loop.train()}
        workdir.write_json(path / workdir.RESULTS, results)
    _log.info("Results: %s", support.shown(path / workdir.RESULTS))
    hosts.gather()
    return results


def open_task(config: ConfigDict) -> Task:
    """Waits however long the other processes take to prepare their data, then compares it with ours."""
    with hosts.together():
        task = create_task(config)
    sources = {split: task.data.eval(split).source for split in ("train", *task.data.eval_splits)}
    hosts.agree({f"the {k} data": f"{len(v)} examples, digest {v.digest[:16]}" for k, v in sources.items()})
    return task


def _finished(folder: str | Path, saved: dict[str, Any], config: ConfigDict) -> dict[str, Any] | None:
    """The results, if the run in `folder` has nothing left to do. Refuses another experiment's."""
    settings.check_resumable(saved, config, task_class(config))
    results = workdir.read_json(file := support.local_path(folder) / workdir.RESULTS)
    if results and results["step"] == config.num_steps and saved["dataset"] == config.dataset:
        _log.info("This run has already finished. See %s", support.shown(file))
        return results
    return None
