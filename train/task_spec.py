"""Version 2 is the current format of the workdir.

A reader rejects a version that is newer than it knows. In the JSON files below, a file's checksum is the pair
`[length, CRC-32]`.

**`format.json`** has the `version`, which is 2, and `checksums`. For each of `config.json`, `task.json` and
`results.json`, `checksums` lists the checksums of the file's last two contents.

**`config.json`** has the value of each config field. A field that is absent has its default.

**`task.json`** records what the run was trained on, so that it can be checked, and used without its data:

- `version` is 2.
- `inputs` has the size and digest of each split, and for an `as_source` object the hash of its labels. It
  also has the SHA-256 of any pretrained weights, and hashes of any captions, vocabulary and autoencoder.
- `info` is the recipe's `Info`, and `eval_splits` lists its held-out splits.
- `image_shape` is the shape of the images that the model sees.
- `class_names` is optional, and names each of the model's outputs.
- `spec` is what the task's `create_spec` returned.
- `needs_data` says whether the task's `load_data` sets attributes.
- `eval_transform` has the `steps` of the evaluation transform, each with its name and arguments. If they
  cannot be saved, it has the reason under `fault` instead.
- `raw` has the `fields` of an example as it reaches the devices, and in `steps_done` the number of steps that
  have been applied by then.
- `code` has an entry for each task, model, optimizer, tokenizer and transform function that is your own. In
  an entry, `where` is the file or module of the import path, and `root` is a folder that holds all of its
  files. The first `file`, and the `folders` that its imports start from, are relative to `root`. `checksums`
  has the checksum of each file, and `copy` is the workdir's folder that holds their copies.

**`checkpoints/STEP/state`** is an Orbax tree, which is the same with `fsdp` on or off:

- `step`, `params`, `statistics` and `optimizer` are always present.
- `average` is present with `ema_decay`, and has the averaged parameters.
- `best` is present with `keep_best`. It has the `params` and `statistics` of the best `step`, and under
  `merit` their validation metric, signed so that higher is better.

**`checkpoints/STEP/progress/metadata`** is JSON:

- `version` is 1.
- `input` is the saved position of the training loader.
- `clock` has the timings from which `input_wait` is computed.
- `metrics` is the checksum of `metrics.jsonl` at that step.
- `means` has each training metric's total and count since the last line of the log.
- `is_validation_due` is optional. It is true if the run stopped because it could not read the validation
  split at that step.
- `validations_since_best` is optional, and is the count for `patience`.
- `stopped_by` is optional, and says what ended the run early at that step. If a callback did,
  `ending_metrics` has the metrics that it was given.
- `arrays` is the CRC-32 of the JSON `{"arrays": [...]}`, in which the list has the sorted CRC-32s of the
  state's arrays.
- `checksum` is the CRC-32 of all the other keys, as JSON with sorted keys.

**`.lease/NUMBER`** exists only in a bucket, and is JSON. Its `host`, `process` and `id` identify the run that
holds the workdir, and `expires` is the Unix time at which the lease ends. Only the lease with the highest
number is valid.
"""

# This module writes task.json, checks a run's data against it, and uses it in place of the data.

import contextlib
import functools
import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import input_pipeline as ip
from input_pipeline import support
from input_pipeline.recipes import Recipe
from input_pipeline.support import AnyPath
from train import hosts, workdir
from train.errors import RunError
from train.serialization import to_json
from train.tasks.base import Task, load_recipe
from train.workdir import Record

_OTHER_DATA_ADVICE = "Restore the data as it was, or train on the new data in a new --workdir."
_CORRECTED_READER_ADVICE = (
    "If its files are unchanged and an earlier release started this run, that release read them wrongly, or "
    "held out images that it also trained on. CHANGELOG.md has the flag that gives the old data, where there "
    "is one. The run can still predict and export."
)

_log = logging.getLogger(__name__)


def write(folder: AnyPath, task: Task) -> None:
    """Writes task.json and the copies of the user's code. Every process must call it."""
    data, code = task.data, task.run_context.code
    image_shape = None
    with contextlib.suppress(KeyError):  # A task may have no images.
        image_shape = task.image_shape
    warning = "Warning: predicting and exporting will need the training data, as %s."
    try:
        transform: Any = {"steps": support.transform_to_json(data.eval("train").transform, code.path_of)}
    except ValueError as error:
        transform = {"fault": str(error)}
        _log.warning(warning, f"the workdir cannot keep the evaluation chain: {error}")
    if task.set_by_load_data:
        attribute = task.set_by_load_data[0]
        _log.warning(warning, f"load_data sets self.{attribute}. Return what is needed from create_spec")
    entries, copies = code.describe()
    for name, content in copies.items():
        workdir.write(folder / name, content)
    record = {
        "version": workdir.TASK_VERSION,
        "inputs": describe_data(data) | task.other_inputs(),
        "code": entries,
        "info": support.info_to_json(data.info),
        "class_names": to_json(task.class_names),
        "eval_splits": data.eval_splits,
        "eval_transform": transform,
        "raw": _raw_form(data),
        "image_shape": image_shape,
        "spec": task.spec,
        "needs_data": bool(task.set_by_load_data),
    }
    workdir.write_with_checksum(folder, workdir.TASK, record)


def describe_data(data: Recipe) -> dict[str, str]:
    """Returns the size and digest of each split. A "test" that is the same as "validation" is left out."""
    sources = {split: data.eval(split).source for split in ("train", *data.eval_splits)}
    digests = {split: (source.digest, source.labels_digest) for split, source in sources.items()}
    if "test" in digests and digests["test"] == digests.get("validation"):
        del sources["test"]
    described = {f"the {k} data": f"{len(v)} examples, digest {v.digest[:16]}" for k, v in sources.items()}
    labels = {
        f"the hash of the {k} labels": v.labels_digest[:16] for k, v in sources.items() if v.labels_digest
    }
    return described | labels


def has_digests_of(record: Record | None, data: Recipe) -> bool:
    """Returns whether task.json has a digest of every split of `data`. Version 1 has none."""
    return record is not None and describe_data(data).keys() <= record["inputs"].keys()


def check_same_inputs(record: Record, data: Recipe, other_inputs: Mapping[str, str]) -> None:
    """Raises a RunError unless the data, its class names and the task's other inputs are as recorded."""
    label_names = support.info_to_json(data.info)["label_names"]
    changes = []
    for field, names in record["info"]["label_names"].items():
        for number, (was, now) in enumerate(itertools.zip_longest(names, label_names.get(field, ()))):
            if was != now:
                changes.append(f"class {number} of {field!r} was {was!r} and is now {now!r}")
                break
    splits = tuple(record["eval_splits"])
    if splits != data.eval_splits:
        changes.append(f"the held-out splits were {splits} and are now {data.eval_splits}")
    # A run may gain a test split of its own. Any other input that is absent is one that it does not need.
    inputs = describe_data(data) | dict(other_inputs)
    for name, was in record["inputs"].items():
        now = inputs.get(name, "gone" if name == "the test data" else was)
        if now != was:
            changes.append(f"{name} was {was} and is now {now}")
    if changes:
        advice = _OTHER_DATA_ADVICE + _upgrade_advice(record, label_names.get("label", []))
        raise RunError(f"This run was trained on other data: {'; '.join(changes)}. {advice}")


def _upgrade_advice(record: Record, classes: list[str]) -> str:
    """Returns more sentences for a change of data that a newer release's readers may have caused."""
    old_classes = record["info"]["label_names"].get("label", [])
    flag = f'--config.class_names="{tuple(old_classes)}"'
    if old_classes != classes and {*old_classes} <= {*classes} and all(map(str.isdecimal, old_classes)):
        return f" Numbered folders now keep their numbers. For the old ones, add {flag}."
    if len(old_classes) == 1 and not classes:
        return f" A lone folder is no longer a class. To keep it, add {flag}."
    return "" if record["inputs"] else f" {_CORRECTED_READER_ADVICE}"


def check_same_counts(results: Mapping[str, Any], data: Recipe) -> None:
    """Raises a RunError if a held-out split has another size than the one that was scored."""
    for split, scores in results.get("eval", {}).items():
        count = len(data.eval(split).source) if split in data.eval_splits else 0
        left_out = data.eval(split).source.info.duplicates if count else 0  # An earlier release scored these.
        if isinstance(scores["count"], int) and scores["count"] not in (count, count + left_out):
            raise RunError(
                f"The {split} data had {scores['count']} examples and now has {count}. {_OTHER_DATA_ADVICE} "
                f"{_CORRECTED_READER_ADVICE}"
            )


def restore_position(batches: ip.BatchIterator, position: Mapping[str, Any]) -> None:
    """Moves the training stream to a checkpoint's position, which also checks its data and order."""
    try:
        batches.set_state(position)
    except support.OtherStreamError as error:
        raise RunError(f"{error.fault} {_OTHER_DATA_ADVICE} {_CORRECTED_READER_ADVICE}") from None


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
    """Stands in for the recipe of a task opened without its data. It loads the real one on demand."""

    def __init__(self, record: Record, task: Task) -> None:
        self._record, self._task = record, task
        self.info = support.info_from_json(record["info"])
        self.eval_splits = tuple(record["eval_splits"])
        for name, value in record.get("attributes", {}).items():  # Only an upgraded record has them.
            setattr(task, name, value)
        if record["image_shape"]:
            task.image_shape = tuple(record["image_shape"])

    @functools.cached_property
    def _real(self) -> Recipe:
        data = load_recipe(self._task)
        check_same_inputs(self._record, data, {})
        return data

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._real, name)

    def eval_transform_and_inputs(self) -> tuple[ip.Transform, dict[str, Any]]:
        """Rebuilds the evaluation chain from task.json, or takes it from the data if it was not saved."""
        saved = self._record["eval_transform"]
        if "steps" in saved:
            find = functools.partial(self._task.run_context.code.resolve, "transform")
            return support.transform_from_json(saved["steps"], find), self._record["raw"]
        with needing_data(saved["fault"]):
            return eval_transform_and_inputs(self._real)


def eval_transform_and_inputs(data: Recipe) -> tuple[ip.Transform, dict[str, Any]]:
    """Returns the evaluation chain, and the form of the examples that it takes, as `_raw_form` gives it."""
    if isinstance(data, SavedRecipe):
        return data.eval_transform_and_inputs()
    return data.eval("train").transform, _raw_form(data)


def _raw_form(data: Recipe) -> dict[str, Any]:
    """Describes an example as it reaches the devices.

    Returns:
        Under "fields", each field's shape and dtype. Under "steps_done", how many steps of the evaluation
        chain an encoded image has been through by then.
    """
    evaluation, sharding = data.eval("train"), hosts.by_rows()
    first, steps = evaluation.source.select([0]), evaluation.transform.steps
    # A trained model runs the host's steps too, except for a function that takes whole images.
    rest = itertools.dropwhile(lambda step: first.info.encoded and isinstance(step, ip.map_numpy), steps)
    late = list(itertools.dropwhile(lambda step: not step.prefers_host, rest))
    early = ip.chain(*steps[: len(steps) - len(late)])
    batch, draws = ip.Loader(first, sharding.mesh.size, transform=early, sharding=sharding).raw(0)
    fields = {name: [rows.shape[1:], str(rows.dtype)] for name, rows in batch.items() if name != "id"}
    return {"fields": fields, "steps_done": len(draws.steps_done) if first.info.encoded else 0}
