"""Scoring a finished run again."""

import json
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from input_pipeline import support
from train.finished import distance
from train.finished.opening import open_run
from train.json_values import to_json
from train.learning.goal import scored_splits
from train.machines import hosts
from train.records import task_spec, workdir
from train.user_code.trust import NO_TRUST, Trust


def evaluate(
    folder: str | Path,
    config: ConfigDict | None = None,
    trust: Trust = NO_TRUST,
    *,
    features: str | None = None,
    count: int | None = None,
) -> dict[str, Any]:
    """Scores every held-out split, into eval.json and on standard output.

    `features` and `count` are for a generative run's Fréchet distance.
    """
    task, learner, state = run = open_run(folder, config, trust)
    path, distances = support.local_path(folder), distance.scores(run, features, count)
    scores = learner.evaluate(state, scored_splits(task))
    results = to_json({**task.identity(), "step": int(state.step), "eval": scores, **distances}, finite=True)
    workdir.write_json(path / "eval.json", results)
    if task.run_context.spec is None:  # From now on the run needs no data.
        task_spec.write(path, task)
    if hosts.is_first():
        print(json.dumps(results, indent=2))
    return results
