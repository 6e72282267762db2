"""Telling the user of what they set to no effect."""

import contextlib
import difflib
import logging
from collections.abc import Collection, Iterator
from typing import Any

from ml_collections import ConfigDict

from input_pipeline.support import is_path
from train import shipped
from train.learning.optimizer import group_in_use, parameter_paths, selects
from train.settings.fields import as_json, flatten, group_of
from train.settings.ranges import LOOP
from train.tasks.architectures import CLASSIFIERS
from train.tasks.base import Task
from train.tasks.catalogue import TASKS

# These groups are passed on whole, as arguments, to something that refuses those it does not know.
_PASSED_ON: tuple[str, ...] = ("photos", "pipeline", "generator", "model_args", "unet", "vae", *CLASSIFIERS)
_PASSED_ON += ("rand_augment", "projection", "segmenter")
_LEADING = ("model", "backbone", "probe", "edition")

_log = logging.getLogger(__name__)


def check(task: Task, flagged: Collection[str], *, resuming: bool) -> None:
    """A field is the user's if a flag named it, or if it differs in the shipped config that is nearest."""
    defaults = _shipped_configs(fields := flatten(as_json(task.config)))
    kin = [each for each in defaults if each["task"] == task.config.task] or defaults
    nearest = min(kin, key=lambda default: len(_differing(fields, default)))
    unused = _unused_by_the_loop(task) | task.unused_fields() | _unknown(task.config, fields, kin)
    paths, optimizer = parameter_paths(task.outline), group_in_use(task.config)
    for name in task.config[optimizer].rates:
        if not any(selects(name, path) for path in paths):
            parts = sorted({part for path in paths for part in path if not part.isdecimal()})
            field = f"{optimizer}.rates.{name}"
            unused[field] = f"no part of a parameter's path is {name!r}, among {', '.join(parts)}"
            if field not in nearest and not resuming:
                raise ValueError(f"config.{optimizer}.rates: {unused[field]}. Name one of those.")
    if optimizer == "optimizer" and "tuned_optimizer" in task.config and "edition" not in flagged:
        _log.info("This is the config's edition 1, with the model %s and `optimizer`.", fields.get("model"))
    for name in sorted(_differing(fields, nearest) | set(flagged)):
        if group := group_of(name, unused):
            _log.warning("Warning: config.%s has no effect, because %s.", name, unused[group])


@contextlib.contextmanager
def naming_unknown_arguments(config: ConfigDict) -> Iterator[None]:
    """A mistyped field of a group that is passed on shows up as a keyword that something does not take."""
    try:
        yield
    except TypeError as error:
        for name in flatten(config.to_dict()):
            if group_of(
                name, _PASSED_ON
            ) and f"unexpected keyword argument {name.rpartition('.')[2]!r}" in str(error):
                raise ValueError(f"config.{name} is no such field: {error}. Mend or remove it.") from error
        raise


def _shipped_configs(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """With the run's own values for the fields that other defaults follow."""
    found, leading = (
        [],
        {name: fields[name] for name in _LEADING if type(fields.get(name)) in (str, bool, int)},
    )
    for name in (f"{file.stem}:{variant}" for file in shipped.CONFIGS.values() for variant in ("", "full")):
        if (config := shipped.shipped_config(name)).task == fields["task"]:
            own = flatten(config.to_dict())
            config.update_from_flattened_dict({k: v for k, v in leading.items() if k in own})
        found.append(flatten(as_json(config)))
    return found


def _differing(fields: dict[str, Any], default: dict[str, Any]) -> set[str]:
    return {name for name, value in fields.items() if name not in default or default[name] != value}


def _unused_by_the_loop(task: Task) -> dict[str, str]:
    config, unused = task.config, {}
    if config.profile_step > config.num_steps:
        unused["profile_step"] = "the run ends before that step"
    optimizer = group_in_use(config)
    for other in {"optimizer", "tuned_optimizer"} - {optimizer}:
        unused[other] = f"config.edition is {config.get('edition')}, which uses {optimizer}"
    if "muon" not in config[optimizer].name:
        unused[f"{optimizer}.matrices"] = "the optimizer is not muon"
    if "validation" not in task.data.eval_splits:
        unused["eval_every"] = "there is no validation split"
    if config.task in TASKS and (is_path(config.dataset) or task.data.info.generated):
        unused["data_dir"] = f"{config.dataset} is not looked for there"
    return unused


def _unknown(config: ConfigDict, fields: dict[str, Any], kin: list[dict[str, Any]]) -> dict[str, str]:
    """Such as a name that was mistyped in a config file."""
    if config.task not in TASKS:
        return {}
    ours = {name for default in kin for name in default}
    known = {*LOOP, *ours, *({name.partition(".")[0] for name in ours} & {*_PASSED_ON})}
    known |= {"model_args"} if "model" in ours else set()
    unknown = {}
    for name in (name for name in fields if not group_of(name, known)):
        near = [each for each in sorted(ours) if each.endswith(f".{name}")] or difflib.get_close_matches(
            name, ours, 1
        )
        unknown[name] = f"a {config.task} run has no such field" + "".join(f" (is it {x}?)" for x in near[:1])
    return unknown
