"""A whole run: check the config, open the data, claim the workdir, train, write the results."""

import contextlib
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from input_pipeline import support
from train.loop import Loop
from train.machines import hosts
from train.records import checkpoints, task_record, workdir
from train.settings import effects, epochs, ranges, resuming
from train.settings.fields import as_json
from train.tasks.base import Task
from train.tasks.catalogue import create_task, task_class

_log = logging.getLogger(__name__)


def train_and_evaluate(
    config: ConfigDict, folder: str | Path | None = None, *, flagged: Collection[str] = ()
) -> dict[str, Any]:
    """Trains in `folder`, resuming what is there, and returns what results.json holds.

    `flagged` names the fields that a command line set.
    """
    saved = begun(folder)
    with hosts.together():
        if folder and saved:
            config = task_record.TaskRecord(support.local_path(folder)).with_located_files(config)
        shared = resuming.shared_by_hosts(config, task_class(config))
    hosts.agree(shared)
    ranges.check(config)
    if config.get("num_epochs") and "num_steps" in flagged:
        _log.warning("Warning: config.num_steps has no effect, because num_epochs is set.")
    # A default that follows other fields is worked out at each reading, which is too slow for every step.
    config = resuming.as_started(config, saved, flagged).copy_and_resolve_references()
    config = epochs.as_last_counted(config, saved)
    results = hosts.from_first(lambda: _finished(folder, saved, config)) if folder and saved else None
    if folder and results and not checkpoints.needs_mending(support.local_path(folder), config.num_steps):
        _log.info("This run has already finished. See %s/%s", folder, workdir.RESULTS)
        return results
    with effects.naming_unknown_arguments(config):
        task = open_task(config)
        if epochs.count_steps(config, saved, len(task.data.train.source)) and saved:
            resuming.check_resumable(saved, config, type(task))
        effects.check(task, flagged, resuming=bool(saved))
    if folder and not saved:
        hosts.from_first(lambda: workdir.check_unclaimed(support.local_path(folder), as_json(config)))
    path = support.local_path(
        folder or hosts.from_first(lambda: str(workdir.create_new(task.data.info.name)))
    )
    _log.info("Workdir: %s", support.shown(path))
    with workdir.claim(path), contextlib.closing(Loop(task, config, path)) as loop:
        workdir.write_config(path, as_json(config))
        task_record.write(path, task)
        results = workdir.as_valid_json({**task.identity(), **loop.train()})
        workdir.write_results(path, results)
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


def begun(folder: str | Path | None) -> dict[str, Any] | None:
    """The config of the run there. One that failed before it had anything to show makes way for the next."""

    def read(path: Path) -> dict[str, Any] | None:
        saved = workdir.read_config(path)
        has_scores = saved and (workdir.read(path / workdir.RESULTS) or workdir.read(path / workdir.METRICS))
        return saved if saved and (has_scores or checkpoints.exist_in(path)) else None

    return hosts.from_first(lambda: read(support.local_path(folder)) if folder else None)


def _finished(folder: str | Path, saved: dict[str, Any], config: ConfigDict) -> dict[str, Any] | None:
    """The results, if the run in `folder` has nothing left to do. Refuses another experiment's."""
    resuming.check_resumable(saved, config, task_class(config))
    results = workdir.read_results(support.local_path(folder))
    if not results or results.get("step") != config.num_steps:
        return None
    return results if all(saved.get(name) == config.get(name) for name in ("dataset", "num_epochs")) else None
