"""Turns a config into a task: checks its fields, works out the unset ones, and opens and checks the data."""

import contextlib
import functools
import logging
import math
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from train.learning import optimizer
from train.machines import hosts
from train.records import task_spec, workdir
from train.records.earlier_run import EarlierRun
from train.settings import checks
from train.settings.fields import TASKS, add_defaults, flatten
from train.tasks import architectures
from train.tasks.base import RunContext, Task
from train.tasks.catalogue import create_task, task_class
from train.user_code.trust import OWN_CONFIG, Trust, UserCode

_log = logging.getLogger(__name__)


def open_task(
    given: ConfigDict, earlier: EarlierRun | None = None, trust: Trust = OWN_CONFIG, *, with_data: bool = True
) -> Task:
    """Returns the task that a config describes. Its `config` is a copy in which every field is settled.

    Args:
        given: The user's config. It is left unchanged.
        earlier: The run that this continues or uses. The config, code and data must be that run's.
        trust: Which of the user's code may be imported.
        with_data: If False, the earlier run's task.json stands in for the data where it can.
    """
    folder, saved, record, results = earlier or (None, None, None, None)
    code = UserCode(trust, folder, record["code"]) if folder and record else UserCode(trust)
    with hosts.together():
        config = ConfigDict(add_defaults(given.to_dict()), type_safe=False)
        kind = task_class(config.task, code)
        checks.check_fields(config, saved, code.text_of("task"))
        if config.task in TASKS and "model" in config:
            architectures.classifier(config, code)  # A wrong or untrusted model is refused before any work.
        _derive_unset_fields(config, kind, saved)
        free = [*kind.free_fields, *kind.path_fields]
        if saved:
            checks.check_resumable(config, saved, free)
    own_to_each_host = {*checks.locations(config), *kind.path_fields}
    hosts.agree({k: v for k, v in checks.values_of(config).items() if k not in own_to_each_host})

    context = RunContext(code, is_new=earlier is None, spec=record["spec"] if record else None)
    if record and not (with_data or record["needs_data"]):
        return create_task(
            kind, config, context._replace(saved_data=functools.partial(task_spec.SavedRecipe, record))
        )
    reason = (
        "its task's load_data sets attributes"
        if record
        else f"it has no {workdir.TASK} until --mode=eval writes one"
    )
    # Each process waits however long the others take to prepare their data, and then they compare it.
    with hosts.together(), contextlib.nullcontext() if with_data else task_spec.needing_data(reason):
        task = create_task(kind, config, context)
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
            checks.check_resumable(config, saved, free)
    if not (config.num_steps or task.starts_fitted):
        raise ValueError("config.num_steps must be at least 1, as only a probe takes no steps.")
    return task


def _derive_unset_fields(config: ConfigDict, kind: type[Task], saved: Mapping[str, Any] | None) -> None:
    """Sets the unset fields that the task has values for. One that a resumed run left unset stays so."""
    if config.num_epochs:
        config.num_steps = saved["num_steps"] if saved else 1  # until the data has been counted
    before = flatten(saved or {})
    if before.get("hold_out") and config.get("hold_out", "") is None:
        config.hold_out = before["hold_out"]
    derived = {
        name: value
        for name, value in kind.derive_fields(config, saved).items()
        if config[name] is None and value is not None and before.get(name, value) is not None
    }
    config.update_from_flattened_dict(derived)
    if derived and not saved:
        _log.info("The unset fields are worked out as %s.", ", ".join(f"{k}={v}" for k, v in derived.items()))
    for name in ("optimizer.learning_rate", "num_steps"):
        if config[name] is None:
            raise ValueError(
                f"config.{name} is unset, and the task {config.task} does not work it out. Set it."
            )


def unused_fields(task: Task) -> dict[str, str]:
    """Returns the fields and groups that have no effect on a task's training, each with the reason."""
    config = task.config
    unused = optimizer.unused_fields(config.optimizer, task.outline)
    if config.num_epochs:
        unused["num_steps"] = "config.num_epochs sets it"
    if config.profile_step >= config.num_steps:
        unused["profile_step"] = "the run has no step after that one"
    if "validation" not in task.data.eval_splits:
        unused["eval_every"] = "there is no validation split"
    return unused | task.unused_fields()
