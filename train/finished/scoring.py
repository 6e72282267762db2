"""Scoring a finished run again."""

import json
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from input_pipeline import support
from train.finished import distance
from train.finished.opening import open_run
from train.machines import hosts
from train.records import task_record, workdir


def evaluate(
    folder: str | Path,
    config: ConfigDict | None = None,
    *,
    features: str | None = None,
    count: int | None = None,
) -> dict[str, Any]:
    """Scores every held-out split, into eval.json and on standard output.

    `features` and `count` are for a generative run's Fréchet distance.
    """
    task, learner, state = run = open_run(folder, config)
    path, distances = support.local_path(folder), distance.scores(run, features, count)
    scores = learner.evaluate(state, task.data.eval_splits)
    results = workdir.as_valid_json({**task.identity(), "step": int(state.step), "eval": scores, **distances})
    workdir.write_json(path / "eval.json", results)
    if hosts.from_first(lambda: not task_record.TaskRecord(path)):  # from now on it needs no data
        task_record.write(path, task)
    if hosts.is_first():
        print(json.dumps(results, indent=2))
    return results
