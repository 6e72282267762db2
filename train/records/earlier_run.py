"""Reads what a workdir holds of a run that has started."""

from pathlib import Path
from typing import Any, NamedTuple

from input_pipeline import support
from input_pipeline.recipes import Recipe
from train.errors import RunError
from train.records import task_spec, workdir
from train.user_code.trust import ADOPTING, CODE


class EarlierRun(NamedTuple):
    """A run's small files. Each is None where it is lost, or has not been written yet."""

    folder: Path
    config: dict[str, Any] | None
    record: task_spec.Record | None
    results: dict[str, Any] | None

    def has_digests_of(self, data: Recipe) -> bool:
        """Returns whether task.json has a digest of every split of `data`. Version 1 has none."""
        return (
            self.record is not None and task_spec.describe_data(data).keys() <= self.record["inputs"].keys()
        )


def read_earlier_run(folder: Path) -> EarlierRun | None:
    """Returns the run in `folder`. One that failed before it had anything to show counts as none."""
    config = workdir.read_config(folder)
    if config is None:
        workdir.check_not_anothers(folder)
    has_scores = workdir.read(folder / workdir.RESULTS) or workdir.read(folder / workdir.METRICS)
    if not (has_scores or support.names_in(folder / workdir.CHECKPOINTS)):
        return None
    record = task_spec.read(folder, config or {})
    if record is None and support.names_in(folder / CODE):
        raise RunError(
            f"{support.shown(folder / workdir.TASK)} is lost or damaged, so the run's code cannot be "
            f"checked. Restore it. {ADOPTING}"
        )
    return EarlierRun(folder, config, record, workdir.read_if_whole(folder, workdir.RESULTS))
