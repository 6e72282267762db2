"""Reads what a workdir holds of a run that has started."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import input_pipeline as ip
from input_pipeline import support
from input_pipeline.recipes import Recipe
from train import hosts as mesh
from train import migrations, workdir
from train.errors import RunError
from train.tasks.base import Task, load_recipe
from train.user_code import ADOPTING, CODE

# Writes and reads task.json: what a run was trained on, and what it needs to do without its data.


FORMAT_VERSION = 2

Record = Mapping[str, Any]

_OTHER_DATA = "Restore the data as it was, or train on the new data in a new --workdir."
_CORRECTED = (
    "If its files are unchanged and an earlier release started this run, that release read them wrongly, or "
    "held out images that it also trained on. CHANGELOG.md has the flag that gives the old data, where there "
    "is one. The run can still predict and export."
)

_log = logging.getLogger(__name__)


def write(folder: Path, task: Task) -> None:
    """Writes task.json and the copies of the user's code. Every process must call it."""
    data, code = task.data, task.run_context.code
    image_shape, needs = None, []
    with contextlib.suppress(KeyError):  # a task may have no images
        image_shape = task.image_shape
    try:
        transform: Any = {"steps": support.transform_to_json(data.eval("train").transform, code.path_of)}
    except ValueError as error:
        transform = {"fault": str(error)}
        needs.append(f"the workdir cannot keep the evaluation chain: {error}")
    if task.set_by_load_data:
        needs.append(
            f"load_data sets self.{task.set_by_load_data[0]}. Return what is needed from create_spec"
        )
    for reason in needs:
        _log.warning("Warning: predicting and exporting will need the training data, as %s.", reason)
    entries, copies = code.describe()
    for name, content in copies.items():
        workdir.write(folder / name, content)
    record = {
        "version": FORMAT_VERSION,
        "inputs": describe_data(data) | task.other_inputs(),
        "code": entries,
        "info": support.info_to_json(data.info),
        "eval_splits": data.eval_splits,
        "eval_transform": transform,
        "raw": _raw_form(data),
        "image_shape": image_shape,
        "spec": task.spec,
        "needs_data": bool(task.set_by_load_data),
    }
    workdir.write_with_checksum(folder, workdir.TASK, record)


def read(folder: Path, config: Mapping[str, Any]) -> Record | None:
    """Returns a run's task.json in today's form, or None if it is lost or damaged."""
    record = workdir.read_if_whole(folder, workdir.TASK)
    if record:
        workdir.check_version(folder / workdir.TASK, record, FORMAT_VERSION)
    return migrations.upgrade_task_record(record, config) if record and record["version"] == 1 else record


def describe_data(data: ip.recipes.Recipe) -> dict[str, str]:
    """Returns the size and digest of each split. A "test" that only stands for validation is left out."""
    sources = {split: data.eval(split).source for split in ("train", *data.eval_splits)}
    if sources.keys() >= {"test", "validation"} and sources["test"].digest == sources["validation"].digest:
        del sources["test"]
    return {f"the {k} data": f"{len(v)} examples, digest {v.digest[:16]}" for k, v in sources.items()}


def check_same_inputs(record: Record, data: ip.recipes.Recipe, others: Mapping[str, str]) -> None:
    """Raises a RunError unless the data, its class names and the other inputs are as recorded."""
    info, changes = support.info_to_json(data.info), []
    for field, names in record["info"]["label_names"].items():
        pairs = enumerate(itertools.zip_longest(names, info["label_names"].get(field, ())))
        renamed = [
            f"class {n} of {field!r} was {was!r} and is now {now!r}" for n, (was, now) in pairs if was != now
        ]
        changes += renamed[:1]
    if tuple(record["eval_splits"]) != data.eval_splits:
        changes.append(
            f"the held-out splits were {tuple(record['eval_splits'])} and are now {data.eval_splits}"
        )
    # A run may gain a test split of its own. Another input that is absent now is one that it no longer needs.
    inputs = describe_data(data) | dict(others)
    for name, was in record["inputs"].items():
        now = inputs.get(name, "gone" if name == "the test data" else was)
        if now != was:
            changes.append(f"{name} was {was} and is now {now}")
    if changes:
        message = f"This run was trained on other data: {'; '.join(changes)}. {_OTHER_DATA}"
        was, now = (each["label_names"].get("label", []) for each in (record["info"], info))
        if was != now and {*was} <= {*now} and all(map(str.isdecimal, was)):
            message += " Numbered folders now keep their numbers. For the old ones, add "
            message += f'--config.class_names="{tuple(was)}".'
        elif len(was) == 1 and not now:
            message += " A lone folder is no longer a class. To keep it, add "
            message += f'--config.class_names="{tuple(was)}".'
        elif not record["inputs"]:
            message += f" {_CORRECTED}"
        raise RunError(message)


def check_same_counts(results: Mapping[str, Any], data: ip.recipes.Recipe) -> None:
    """Raises a RunError if a held-out split has another size than the one that was scored."""
    for split, scores in results.get("eval", {}).items():
        count = len(data.eval(split).source) if split in data.eval_splits else 0
        left_out = data.eval(split).source.info.duplicates if count else 0  # An earlier release scored these.
        if isinstance(scores["count"], int) and scores["count"] not in (count, count + left_out):
            raise RunError(
                f"The {split} data had {scores['count']} examples and now has {count}. {_OTHER_DATA}"
            )


def restore_position(batches: ip.BatchIterator, position: Mapping[str, Any]) -> None:
    """Moves the training stream to a checkpoint's position, which also checks its data and order."""
    try:
        batches.set_state(position)
    except support.OtherStreamError as error:
        raise RunError(f"{error.fault} {_OTHER_DATA} {_CORRECTED}") from None


@contextlib.contextmanager
def needing_data(reason: str) -> Iterator[None]:
    """Explains a failure to load the data, where a finished run would usually do without it."""
    try:
        yield
    except (ip.DataError, OSError, ValueError) as error:
        raise RunError(
            f"This run needs its training data, because {reason}. Loading that failed: {error}"
        ) from error


class SavedRecipe:
    """Stands for the recipe of a task that is opened without its data. It loads the real one on demand."""

    def __init__(self, record: Record, task: Task) -> None:
        self._record, self._task = record, task
        self.info, self.eval_splits = support.info_from_json(record["info"]), tuple(record["eval_splits"])
        for name, value in record.get("attributes", {}).items():  # Only an upgraded record has them.
            setattr(task, name, value)
        if record["image_shape"]:
            task.image_shape = tuple(record["image_shape"])

    @functools.cached_property
    def _real(self) -> ip.recipes.Recipe:
        data = load_recipe(self._task)
        check_same_inputs(self._record, data, {})
        return data

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._real, name)

    def evaluation(self) -> tuple[ip.Transform, dict[str, Any]]:
        saved = self._record["eval_transform"]
        if "steps" in saved:
            find = functools.partial(self._task.run_context.code.resolve, "transform")
            return support.transform_from_json(saved["steps"], find), self._record["raw"]
        with needing_data(saved["fault"]):
            return evaluation_of(self._real)


def evaluation_of(data: ip.recipes.Recipe) -> tuple[ip.Transform, dict[str, Any]]:
    """Returns the evaluation chain, and the form of the examples that it takes."""
    return (
        data.evaluation()
        if isinstance(data, SavedRecipe)
        else (data.eval("train").transform, _raw_form(data))
    )


def _raw_form(data: ip.recipes.Recipe) -> dict[str, Any]:
    """Describes an example as it comes to the devices, and the steps that a photo has been through."""
    evaluation, sharding = data.eval("train"), mesh.by_rows()
    first, steps = evaluation.source.select([0]), evaluation.transform.steps
    # A finished model does the host's steps too, but for a function that takes whole photos.
    rest = itertools.dropwhile(lambda step: first.info.encoded and isinstance(step, ip.map_numpy), steps)
    late = list(itertools.dropwhile(lambda step: not step.prefers_host, rest))
    early = ip.chain(*steps[: len(steps) - len(late)])
    batch, draws = ip.Loader(first, sharding.mesh.size, transform=early, sharding=sharding).raw(0)
    fields = {name: [rows.shape[1:], str(rows.dtype)] for name, rows in batch.items() if name != "id"}
    return {"fields": fields, "steps_done": len(draws.steps_done) if first.info.encoded else 0}


# Reads what a workdir holds of a run that has started.


class EarlierRun(NamedTuple):
    """A run's small files. Each is None where it is lost, or has not been written yet."""

    folder: Path
    config: dict[str, Any] | None
    record: Record | None
    results: dict[str, Any] | None

    def has_digests_of(self, data: Recipe) -> bool:
        """Returns whether task.json has a digest of every split of `data`. Version 1 has none."""
        return self.record is not None and describe_data(data).keys() <= self.record["inputs"].keys()


def read_earlier_run(folder: Path) -> EarlierRun | None:
    """Returns the run in `folder`. One that failed before it had anything to show counts as none."""
    config = workdir.read_config(folder)
    if config is None:
        workdir.check_not_anothers(folder)
    has_scores = workdir.read(folder / workdir.RESULTS) or workdir.read(folder / workdir.METRICS)
    if not (has_scores or support.names_in(folder / workdir.CHECKPOINTS)):
        return None
    record = read(folder, config or {})
    if record is None and support.names_in(folder / CODE):
        raise RunError(
            f"{support.shown(folder / workdir.TASK)} is lost or damaged, so the run's code cannot be "
            f"checked. Restore it. {ADOPTING}"
        )
    return EarlierRun(folder, config, record, workdir.read_if_whole(folder, workdir.RESULTS))
