"""A run resumes from its latest checkpoint when you start it again in the same workdir.

On the command line, `--workdir` alone is enough, because the config is saved there. A finished run trains no
further and reports its saved results. If a run failed before it logged or saved anything, any other run can
use its workdir.

On the same CPUs, a resumed run ends with exactly the same weights and logged metrics as an uninterrupted one.
On a GPU, even two uninterrupted runs differ in their last bits, unless you set `config.deterministic`. A run
can resume with another value of `config.on_device`, but then it is not bit-for-bit identical.

**What is checked.** Resuming, rerunning and `--mode=eval` first check that this is the same experiment. They
raise a `RunError` that names any difference in:

- The config, except for the fields whose descriptions allow a change. `num_steps` or `num_epochs` can grow,
  which changes the learning-rate schedule.
- The examples of every split, and the class names. The data can move, so `data_dir` or a path in `dataset`
  can change. Data that had only a validation split can gain a test split, which is then scored.
- The `pretrained` weights, if they are on a disk. Their path can change.
- The files of your own model, task, optimizer or tokenizer. They can move to another folder.

**Signals.** On SIGTERM or Ctrl-C, the run saves a checkpoint and exits with code 143 or 130. It does so even
while it is waiting for a training batch. A second Ctrl-C exits immediately, and the run later resumes from
its last complete checkpoint. In `train_and_evaluate`, the first signal raises an exception after the
checkpoint is saved. A second Ctrl-C raises `KeyboardInterrupt` as soon as any save in progress has ended.

**NaN.** If the loss or the norm of the gradient is not finite at step N, the run stops with a `RunError`. It
writes the example ids of that batch to `nan_step_N.json`, and draws the images with their ids in
`nan_step_N.png`.

**Unreadable data.** If a bucket stays unreachable, or a row of a store turns out to be damaged, the run saves
a checkpoint and then stops with that error. Run it again once the cause is fixed. With several hosts, all of
them save together if any one fails to read a training batch. If one fails during a validation, nothing can be
saved, and the run resumes from its last checkpoint.
"""

# This module carries out a whole run: it opens the task, claims the workdir, trains, and writes the results.

import contextlib
import functools
import logging
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from train import checkpoints, claims, cpu, hosts, optimizer, task_spec, workdir
from train.callbacks import Callback, Callbacks
from train.config import (
    check_effects,
    check_fields,
    check_resumable,
    location_fields,
    may_score_differently,
    values_of,
)
from train.config_fields import TASKS, add_defaults, fields_of, flatten, is_import_path
from train.errors import RunError
from train.loop import Loop
from train.serialization import to_json
from train.stepping import describe_device_data
from train.tasks.base import RunContext, Task
from train.tasks.catalogue import base_task_of, create_task, task_class
from train.tasks.model_choice import choose_model
from train.user_code import OWN_CONFIG, Trust, UserCode
from train.workdir import EarlierRun

_log = logging.getLogger(__name__)


def train_and_evaluate(
    config: ConfigDict,
    workdir: str | Path | None = None,
    *,
    callbacks: Sequence[Callback] = (),
    writers: Sequence[Any] = (),
    trust_code: bool = False,
) -> dict[str, Any]:
    """Trains and scores a model from a script or a notebook. If `workdir` holds a run, it is resumed.

    You can call this any number of times in one process. It prints its progress, unless you have configured
    the logger `train` yourself. On a terminal, a progress bar shows the time left.

    With several CPU devices, it turns off JAX's compilation cache for the rest of the process, because
    cached programs can hang there. `load` does the same.

    Args:
        config: The experiment, such as `shipped_config("cifar10")`. It is not modified.
        workdir: A folder or a `gs://` address. By default, each call creates a new folder under `runs/`.
        callbacks: Functions of `(step, metrics)`, which are called after those in `config.callbacks`.
            `metrics` is a dict of the values that were logged or evaluated at that step. If a callback
            returns `True`, the run is saved and scored, and ends.
        writers: Objects with the methods of CLU's `MetricWriter`. Each receives the config, every logged
            metric and every picture. They are flushed but not closed.
        trust_code: Whether to resume with your code as it was trained, from the workdir's copy if the files
            have changed. If false, the files that `config` names are used, and they must be unchanged.

    Returns:
        The content of the workdir's `results.json`.

    Raises:
        ValueError: If a config field is unknown, is out of range, or was changed but has no effect.
        RunError: If the run cannot start or continue, for example because the workdir holds a run with
            another config or other data.
        DataError: If the data cannot be read.

    Example:
        config = train.shipped_config("mnist")
        config.update(num_steps=20, batch_size=8)
        results = train.train_and_evaluate(config, "runs/first")
        print(results["eval"]["test"]["accuracy"])
    """
    if not isinstance(config, ConfigDict):
        raise ValueError(f"config must be a ConfigDict, such as shipped_config('cifar10'), not {config!r}.")
    cpu.tune()
    with _showing_progress():
        trust = Trust(workdir=True) if trust_code else OWN_CONFIG
        return run_training(config, workdir, trust, writers, callbacks)


def run_training(
    config: ConfigDict,
    folder: str | Path | None = None,
    trust: Trust = OWN_CONFIG,
    writers: Sequence[Any] = (),
    callbacks: Sequence[Callback] = (),
) -> dict[str, Any]:
    """Does the work of `train_and_evaluate`, in a process whose logging and CPU settings are set up."""
    with hosts.together():
        earlier = workdir.read_earlier_run(workdir.locate(folder)) if folder else None
    hosts.agree({"whether the workdir holds a run": earlier is not None})
    task = open_task(config, earlier, trust)
    given = ConfigDict(config.to_dict() | {"base_task": task.config.base_task})
    check_effects(given, earlier and earlier.config, unused_fields(task))
    full_config = to_json(task.config.to_dict())
    if earlier:
        if earlier.results and _has_finished(task, earlier):
            results_file = earlier.folder / workdir.RESULTS
            _log.info("This run has already finished. See %s", results_file)
            return earlier.results
        if earlier.config is None:
            hosts.from_first(lambda: workdir.check_matches_lost_config(earlier.folder, full_config))
        elif 0 < earlier.config["num_steps"] < task.config.num_steps:
            message = "Warning: num_steps grew from %d to %d, which changes the learning-rate schedule."
            _log.warning(message, earlier.config["num_steps"], task.config.num_steps)
    all_callbacks = Callbacks(task.config, trust, callbacks)
    if task.config.on_device:
        describe_device_data(task)  # This refuses data that cannot go there, before a workdir is made.
    if not folder:
        folder = hosts.from_first(lambda: str(workdir.create_new(task.data.info.name)))
    path = workdir.locate(folder)
    _log.info("Workdir: %s", path)
    with (
        claims.claim(path) as check_claim,
        contextlib.closing(Loop(task, path, writers, all_callbacks, check_claim)) as loop,
    ):
        workdir.write_with_checksum(path, workdir.CONFIG, full_config)
        if earlier is None:
            task_spec.write(path, task)
        if hosts.is_first():
            for writer in writers:
                writer.write_hparams(values_of(task.config))
        results = to_json({**task.identity(), **loop.train()}, finite=True)
        hosts.from_first(check_claim)
        workdir.write_with_checksum(path, workdir.RESULTS, results)
        # A lost or incomplete task.json is replaced only after the results, so that its digests are never
        # paired with older results. One with a task's attributes stays, as only version 1 can hold those.
        is_incomplete = earlier and not task_spec.has_digests_of(earlier.record, task.data)
        if earlier and is_incomplete and not (earlier.record or {}).get("attributes"):
            task_spec.write(path, task)
    _log.info("Results: %s", path / workdir.RESULTS)
    if loop.final_metrics:  # This comes last, so that a callback that fails loses nothing.
        all_callbacks(loop.step, loop.final_metrics)
    hosts.gather()
    return results


def _has_finished(task: Task, earlier: EarlierRun) -> bool:
    """Returns whether the earlier results are known to be those of this config on this data.

    Where they are not, the run goes on from its checkpoint, and if it has no step left, scores that again.
    """
    results, steps = earlier.results or {}, task.config.num_steps
    is_out_of_patience = task.config.patience and results.get("patience") == task.config.patience
    if is_out_of_patience and checkpoints.latest_step(earlier.folder) in (results["step"], None):
        if earlier.config and steps > earlier.config["num_steps"]:
            raise RunError(
                f"This run ran out of patience at step {results['step']}, so it would take none of the added "
                "steps. Raise config.patience too."
            )
        steps = results["step"]
    # The saved config has the first process's paths, so that process decides.
    is_changed = hosts.from_first(
        lambda: may_score_differently(task.config, earlier.config, task.path_fields)
    )
    is_at_last_step = results.get("step") == steps
    is_current = not is_changed and task_spec.has_digests_of(earlier.record, task.data) and is_at_last_step
    if checkpoints.has_checkpoints(earlier.folder):
        return is_current and not checkpoints.is_damaged_or_lost(earlier.folder, steps)
    if not is_current:
        raise RunError(
            f"{earlier.folder} has results, but no checkpoint to go on from or to score. "
            "To train afresh, choose a new --workdir."
        )
    return True


def open_task(
    given: ConfigDict, earlier: EarlierRun | None = None, trust: Trust = OWN_CONFIG, *, with_data: bool = True
) -> Task:
    """Turns a config into a task: checks the fields, fills in the unset ones, and opens and checks the data.

    Args:
        given: The user's config. It is left unchanged.
        earlier: The run that this continues or uses. The config, code and data must be that run's.
        trust: Which of the user's code may be imported.
        with_data: If False, the earlier run's task.json stands in for the data where it can.

    Returns:
        The task. Its `config` is a copy in which the unset fields have been filled in.

    Raises:
        ValueError: If a field is unknown, out of its range, or required and unset.
        RunError: If the config, code or data differ from the earlier run's, or between processes.
    """
    folder, saved, record, results = earlier or (None, None, None, None)
    code = UserCode(trust, folder, record["code"]) if folder and record else UserCode(trust)
    with hosts.together():
        task_type = task_class(given.get("task", ""), code)
        base = {"base_task": None if given.task in TASKS else base_task_of(task_type)}
        config = ConfigDict(add_defaults(given.to_dict() | base), type_safe=False)
        saved = saved and to_json(add_defaults(to_json(saved) | base))
        check_fields(config, saved, code.source_text("task"))
        if config.task in TASKS and config.model != fields_of(config.task)["model"].default:
            choose_model(config, code)  # A wrong or untrusted model is rejected before any work.
        optimizer.import_factory(config.optimizer, code)
        _derive_unset_fields(config, task_type, saved)
        free = [*task_type.free_fields, *task_type.path_fields]
        if saved:
            check_resumable(config, saved, free)
    per_host = {*location_fields(config), *task_type.path_fields}
    hosts.agree({name: value for name, value in values_of(config).items() if name not in per_host})

    context = RunContext(code, is_new=earlier is None, spec=record["spec"] if record else None)
    if record and not (with_data or record["needs_data"]):
        context = context._replace(saved_data=functools.partial(task_spec.SavedRecipe, record))
        return create_task(task_type, config, context)
    if record:
        reason = "its task's load_data sets attributes"
    else:
        reason = f"it has no {workdir.TASK} until --mode=eval writes one"
    # Each process waits however long the others take to prepare their data, and then they compare it.
    with hosts.together(), contextlib.nullcontext() if with_data else task_spec.needing_data(reason):
        task = create_task(task_type, config, context)
        if record:
            task_spec.check_same_inputs(record, task.data, task.other_inputs())
        if results and not (record and record["inputs"]):
            task_spec.check_same_counts(results, task.data)
    hosts.agree(task_spec.describe_data(task.data))

    # A resumed run with the same epochs keeps its steps.
    if config.num_epochs and config.num_epochs != (saved or {}).get("num_epochs"):
        examples = config.num_epochs * len(task.data.train.source)
        config.num_steps = max(1, math.ceil(round(examples / config.batch_size, 6)))
        _log.info("%g epoch(s) are %d steps.", config.num_epochs, config.num_steps)
        if saved:
            check_resumable(config, saved, free)
    if not (config.num_steps or task.starts_fitted):
        raise ValueError("config.num_steps must be at least 1, as only a probe takes no steps.")
    return task


def _derive_unset_fields(config: ConfigDict, task_type: type[Task], saved: Mapping[str, Any] | None) -> None:
    """Sets the unset fields that the task has values for. One that a resumed run left unset stays unset."""
    if config.num_epochs:
        config.num_steps = saved["num_steps"] if saved else 1  # This holds until the data has been counted.
    before = flatten(saved or {})
    if before.get("hold_out") and config.get("hold_out", "") is None:
        config.hold_out = before["hold_out"]
    keeps_best = config.patience or before.get("keep_best") is True
    offered = {"keep_best": True if keeps_best else None} | task_type.derive_fields(config, saved)
    derived = {
        name: value
        for name, value in offered.items()
        if config[name] is None and value is not None and before.get(name, value) is not None
    }
    config.update_from_flattened_dict(derived)
    if derived and not saved:
        _log.info(
            "Values chosen for the unset fields: %s.", ", ".join(f"{k}={v}" for k, v in derived.items())
        )
    for name in ("optimizer.learning_rate", "num_steps"):
        if config[name] is None:
            raise ValueError(
                f"config.{name} is unset, and the task {config.task} does not choose a value. Set it."
            )


def unused_fields(task: Task) -> dict[str, str]:
    """Returns the fields and groups that have no effect on a task's training, each with the reason."""
    config = task.config
    unused = optimizer.unused_fields(config.optimizer, task.abstract_model)
    if _ignores_own_model(task):
        unused["model"] = f"{type(task).__name__}.create_model makes its own model"
    if config.num_epochs:
        unused["num_steps"] = "config.num_epochs sets it"
    if config.profile_step >= config.num_steps:
        unused["profile_step"] = "the run has no step after that one"
    if "validation" not in task.data.eval_splits:
        unused["eval_every"] = "there is no validation split"
    elif config.eval_every >= config.num_steps:
        unused["patience"] = (
            f"no validation comes before the end, unless you lower eval_every from {config.eval_every}"
        )
    return unused | task.unused_fields()


def _ignores_own_model(task: Task) -> bool:
    """Returns whether `config.model` names code that the task has neither imported nor mentions."""
    code = task.run_context.code
    source = code.source_text("task")
    if source is None or code.has_resolved("model") or not is_import_path(task.config.get("model")):
        return False
    return not re.search(r"config\.model\b|[\"']model[\"']", source)


class _ProgressHandler(logging.Handler):
    """Prints the records that the root logger would hide, and passes the rest on to it."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.root.isEnabledFor(record.levelno):
            logging.root.handle(record)
        elif hosts.is_first():
            print(self.format(record), file=sys.stderr, flush=True)


@contextlib.contextmanager
def _showing_progress() -> Iterator[None]:
    """Shows the "train" logger's INFO messages in the block, unless the program has set that logger up."""
    logger = logging.getLogger("train")
    if logger.level or logger.handlers or not logger.propagate:
        yield
        return
    handler = _ProgressHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
        logger.propagate = True
