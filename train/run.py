"""A whole run: check the config, open the data, claim the workdir, train, write the results."""

import contextlib
import logging
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from train import settings, workdir
from train.tasks import create_task

_log = logging.getLogger(__name__)


def train_and_evaluate(config: ConfigDict, folder: str | Path | None = None) -> dict[str, Any]:
    """Trains in `folder`, resuming what is there, and returns what results.json holds."""
    settings.check(config)
    path = Path(folder).expanduser().resolve() if folder else None
    if path and (saved := workdir.read_json(path / workdir.CONFIG)):
        settings.check_resumable(saved, config)
        results = workdir.read_json(path / workdir.RESULTS)
        if results and results["step"] == config.num_steps:
            _log.info("This run has already finished. Its results are in %s", path / workdir.RESULTS)
            return results
    task = create_task(config)
    from train.loop import Loop  # imports TensorFlow, so faults in the data are reported first

    path = path or workdir.create_new(task.data.info.name)
    _log.info("Workdir: %s", path)
    with workdir.claim(path), contextlib.closing(Loop(task, config, path)) as loop:
        workdir.write_json(path / workdir.CONFIG, settings.as_json(config))
        results = {**task.identity(), **loop.train()}
        workdir.write_json(path / workdir.RESULTS, results)
    _log.info("Results: %s", path / workdir.RESULTS)
    return results
