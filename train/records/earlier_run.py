"""Reads what a workdir holds of a run that has started."""

from pathlib import Path
from typing import Any, NamedTuple

from input_pipeline import support
from train.records import task_spec, workdir


class EarlierRun(NamedTuple):
    """A run's small files. Each is None where it is lost, or has not been written yet."""

    folder: Path
    config: dict[str, Any] | None
    record: task_spec.Record | None
    results: dict[str, Any] | None


def read_earlier_run(folder: Path) -> EarlierRun | None:
    """Returns the run in `folder`. One that failed before it had anything to show counts as none."""
    config = workdir.read_config(folder)
    if config is None:
        workdir.check_not_anothers(folder)
    has_scores = workdir.read(folder / workdir.RESULTS) or workdir.read(folder / workdir.METRICS)
    if not (has_scores or support.names_in(folder / workdir.CHECKPOINTS)):
        return None
    record = task_spec.read(folder, config["task"] if config else "")
    return EarlierRun(folder, config, record, workdir.read_results(folder))
