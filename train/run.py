"""A whole run: open the task, claim the workdir, train, and write the results."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from input_pipeline import support
from train.errors import RunError
from train.json_values import to_json
from train.loop import Loop
from train.machines import hosts
from train.preparing import open_task, unused_fields
from train.records import checkpoints, task_spec, workdir
from train.records.earlier_run import EarlierRun, read_earlier_run
from train.settings import checks
from train.tasks.base import Task
from train.user_code.trust import OWN_CONFIG, Trust

_log = logging.getLogger(__name__)


def train_and_evaluate(
    config: ConfigDict,
    folder: str | Path | None = None,
    trust: Trust = OWN_CONFIG,
    writers: Sequence[Any] = (),
) -> dict[str, Any]:
    """Trains in `folder`, resuming what is there, and returns what results.json holds."""
    with hosts.together():
        earlier = read_earlier_run(support.local_path(folder)) if folder else None
    hosts.agree({"whether the workdir holds a run": earlier is not None})
    task = open_task(config, earlier, trust)
    checks.check_effects(config, earlier and earlier.config, unused_fields(task))
    settled = to_json(task.config.to_dict())
    if earlier:
        if earlier.results and _has_finished(task, earlier):
            _log.info(
                "This run has already finished. See %s", support.shown(earlier.folder / workdir.RESULTS)
            )
            return earlier.results
        if earlier.config is None:
            hosts.from_first(lambda: workdir.check_unclaimed(earlier.folder, settled))
        elif 0 < earlier.config["num_steps"] < task.config.num_steps:
            message = "Warning: num_steps grew from %d to %d, which changes the learning-rate schedule."
            _log.warning(message, earlier.config["num_steps"], task.config.num_steps)
    path = support.local_path(
        folder or hosts.from_first(lambda: str(workdir.create_new(task.data.info.name)))
    )
    _log.info("Workdir: %s", support.shown(path))
    with workdir.claim(path), contextlib.closing(Loop(task, path, writers)) as loop:
        workdir.write_config(path, settled)
        if earlier is None:
            task_spec.write(path, task)
        if hosts.is_first():
            for writer in writers:
                writer.write_hparams(checks.values_of(task.config))
        results = to_json({**task.identity(), **loop.train()}, finite=True)
        workdir.write_results(path, results)
        # A lost or incomplete task.json is replaced only now, so that its digests never vouch for older
        # results. One with a task's attributes stays, as only version 1 can hold those.
        if earlier and not earlier.has_digests_of(task.data) and not (earlier.record or {}).get("attributes"):
            task_spec.write(path, task)
    _log.info("Results: %s", support.shown(path / workdir.RESULTS))
    hosts.gather()
    return results


def _has_finished(task: Task, earlier: EarlierRun) -> bool:
    """Returns whether the earlier results are known to be those of this config on this data.

    Where they are not, the run goes on from its checkpoint, and if it has no step left, scores that again.
    """
    steps, saved = task.config.num_steps, earlier.config
    # The saved config has the first process's paths, so that process decides.
    is_same = hosts.from_first(lambda: not checks.may_score_differently(task.config, saved, task.path_fields))
    is_current = (
        is_same and earlier.has_digests_of(task.data) and (earlier.results or {}).get("step") == steps
    )
    if checkpoints.exist_in(earlier.folder):
        return is_current and not checkpoints.is_damaged_or_lost(earlier.folder, steps)
    if not is_current:
        raise RunError(
            f"{support.shown(earlier.folder)} has results, but no checkpoint to go on from or to score. "
            "To train afresh, choose a new --workdir."
        )
    return True
