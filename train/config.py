"""A config is an `ml_collections.ConfigDict` that describes one experiment.

A config file defines a function `get_config` that returns one. The easiest way to write it is to start from a
shipped config and assign the fields that differ. Then pass the file to `python -m train.main` as `--config`.

```python
from train.configs import cifar10


def get_config():
    config = cifar10.get_config("convnet")
    config.optimizer.learning_rate /= 2
    return config
```

**Variants.** A variant is another recipe in the same file, and is named after a colon, as in
`configs/cifar10.py:full`. The name is passed to `get_config`. To give your own config variants, define it as
`get_config(variant="")`.

**Defaults and flags.** A field that a config leaves out has its default value. A flag such as
`--config.batch_size=64` changes that one field and no other. The value `None` leaves a field unset. The run
chooses values for some unset fields when it starts, such as `loss`, and logs them. Values are saved as JSON,
so write a dtype as a string, and name a class or function by its import path.

**What is rejected.** A config is checked before training starts. A `ValueError` names each field that:

- is unknown, or has a value outside its range;
- was changed but has no effect on this run, such as `resnet.depth` with another model, or `augment.cutout`
  with encoded images.

A field counts as changed if it differs from the shipped config that `based_on` names, or from its default if
there is no such config. A task of your own lists its fields that have no effect in `Task.unused_fields`. A
value that a run started with is never rejected later, so a workdir still opens if a later release has
stricter checks.

**Machine settings.** Some fields, such as `data_dir` and `fsdp`, adapt a run to a machine and do not define
the experiment. They can change when a run resumes, and they are accepted even where they have no effect. Any
other field is fixed once a run has started, unless its description says otherwise.
"""

# This module finds the shipped configs, checks a config against the declarations in config_fields.py, and
# formats those for --help and for the reference. In the checks, `saved` is the config of the run that is
# being resumed, as JSON, or None for a new run.

import contextlib
import difflib
import importlib
import itertools
import pkgutil
import re
import statistics
import textwrap
from collections.abc import Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ml_collections import ConfigDict

from input_pipeline.support import unknown_name
from train.config_fields import (
    FIELDS,
    TASKS,
    Change,
    Field,
    add_defaults,
    fields_of,
    flatten,
    group_of,
    kind_of,
)
from train.errors import RunError
from train.serialization import to_json
from train.user_code import TRAINED_CODE

SavedConfig = Mapping[str, Any] | None

_SIMILARITY_CUTOFF = 0.75
_MACHINE_FIELDS = {name for name, field in FIELDS.items() if field.change is Change.MACHINE}


def shipped_config(name: str) -> ConfigDict:
    """Returns a new copy of a config that comes with the package.

    Args:
        name: The name of a config, such as `"cifar10"`, or of a variant, such as `"cifar10:full"`.

    Returns:
        The config, which you can change and pass to `train_and_evaluate`.

    Raises:
        ValueError: If there is no such config or variant.
    """
    stem, _, variant = name.partition(":")
    return config_module(stem).get_config(variant)


def config_names() -> list[str]:
    """Returns the names of the shipped configs."""
    modules = pkgutil.iter_modules(importlib.import_module("train.configs").__path__)
    return [module.name for module in modules if not module.name.startswith("_")]


def config_module(name: str) -> ModuleType:
    """Returns a shipped config's module, which has `get_config` and the names of its `VARIANTS`."""
    if name not in config_names():
        raise unknown_name("config", name, config_names())
    return importlib.import_module(f"train.configs.{name}")


def values_of(config: ConfigDict) -> dict[str, Any]:
    """Returns the config's values as JSON, by their dotted names, or raises ValueError."""
    values = {}
    for name, value in flatten(config.to_dict()).items():
        try:
            values[name] = to_json(value)
        except TypeError:
            if name == "callbacks":
                raise ValueError(
                    "config.callbacks takes import paths. Pass functions as train_and_evaluate's callbacks=."
                ) from None
            raise ValueError(
                f"config.{name} is {value!r}, which a workdir cannot keep. Use numbers, strings and "
                'tuples, such as "bfloat16" for a dtype.'
            ) from None
    return values


def location_fields(config: ConfigDict) -> list[str]:
    """Returns the fields that only say where files are, and so may differ from host to host."""
    fields = fields_of(kind_of(config)).values()
    return [field.name for field in fields if field.is_location and field.is_location(config[field.name])]


def _changed_values(config: ConfigDict, other: SavedConfig) -> dict[str, Any]:
    before = flatten(other or {})
    now = values_of(config)
    return {name: value for name, value in now.items() if name not in before or before[name] != value}


def check_fields(config: ConfigDict, saved: SavedConfig = None, task_source: str | None = None) -> None:
    """Raises a ValueError that names every field that is unknown or out of its range.

    Args:
        config: The config to check.
        saved: The config of the run that is resumed.
        task_source: The source code of a user's task, which may read fields of its own.
    """
    declared = fields_of(kind_of(config))
    open_groups = [name for name, field in declared.items() if field.default == {}]
    problems = []
    for name, value in _changed_values(config, saved).items():
        declared_name = name if name in declared else group_of(name, open_groups)
        if declared_name:
            allowed = declared[declared_name].range
            if not allowed.contains(value):
                problems.append(f"config.{name} must be {allowed.description}, not {config[name]!r}.")
        elif config.task in TASKS or name.startswith("optimizer.") or _is_typo(name, declared, task_source):
            problems.append(describe_unknown_field(name, config))
    if not problems and config.batch_size % config.accumulation_steps:
        problems.append(
            f"config.accumulation_steps must divide the batch_size of {config.batch_size}, not be "
            f"{config.accumulation_steps}."
        )
    if problems:
        raise ValueError(" ".join(problems))


def _is_typo(name: str, declared: Collection[str], task_source: str | None) -> bool:
    """Returns whether a field of a user's task resembles a declared one, and is nowhere in its code."""
    is_unread = task_source is not None and name.partition(".")[0] not in task_source
    return is_unread and name not in FIELDS and bool(_similar_fields(name, declared))


def describe_unknown_field(name: str, config: ConfigDict) -> str:
    """Returns a message that the config has no such field, suggesting similar ones that have an effect."""
    known = fields_of(kind_of(config)).keys()
    similar = _similar_fields(name, known - _disabled_fields(config).keys())
    problem = f"The config has no field {name!r}"
    if name in FIELDS:
        problem += f", which is for the task {' or '.join(FIELDS[name].tasks)}"
    advice = f"Did you mean {' or '.join(map(repr, similar))}?" if similar else "--help lists its fields."
    return f"{problem}. {advice}"


def _similar_fields(name: str, known: Collection[str]) -> list[str]:
    key = name.rpartition(".")[2]
    keys = {field: field.rpartition(".")[2] for field in sorted(known)}
    near_keys = difflib.get_close_matches(key, keys.values(), 1, _SIMILARITY_CUTOFF)
    near_names = difflib.get_close_matches(key, keys, 1, _SIMILARITY_CUTOFF)  # For one such as augment_flip.
    return [field for field in keys if keys[field] in near_keys] or near_names


def _disabled_fields(config: ConfigDict) -> dict[str, str]:
    """Returns the fields that another field's value turns off, each with the reason."""
    needs = {name: field.needs for name, field in fields_of(kind_of(config)).items() if field.needs}
    return {
        name: f"config.{other} is {config[other]!r}, not {value!r}"
        for name, (other, value) in needs.items()
        if config.get(other, value) != value
    }


def check_effects(given: ConfigDict, saved: SavedConfig, unused: Mapping[str, str]) -> None:
    """Raises a ValueError that names every field that the user changed and that has no effect.

    Args:
        given: The config as the user gave it, before values were chosen for unset fields.
        saved: The config of the run that is resumed.
        unused: The fields and groups that this run's task and data leave unused, each with the reason.
    """
    unused = {**unused, **_disabled_fields(given)}
    base = to_json(_base_config(given))
    changed = _changed_values(given, base).keys() & _changed_values(given, saved).keys()
    problems = []
    for name in sorted(changed - _MACHINE_FIELDS):
        if group := group_of(name, unused):
            problems.append(f"config.{name} has no effect, because {unused[group]}.")
    if problems:
        raise ValueError(f"{' '.join(problems)} Leave {'it' if len(problems) == 1 else 'them'} out.")


def _base_config(config: ConfigDict) -> dict[str, Any]:
    """Returns the config that `based_on` names. A user's copy of a config may have a variant of its own."""
    based_on = config.get("based_on") or ""
    for name in (based_on, based_on.partition(":")[0]):
        with contextlib.suppress(ValueError):
            return shipped_config(name).to_dict()
    return add_defaults({"task": config.task, "base_task": config.get("base_task")})


def may_score_differently(config: ConfigDict, saved: SavedConfig, paths: Collection[str]) -> bool:
    """Returns whether a field has changed that is not a machine setting, a location or in `paths`."""
    return bool(_changed_values(config, saved).keys() - {*_MACHINE_FIELDS, *location_fields(config), *paths})


def check_resumable(config: ConfigDict, saved: Mapping[str, Any], free: Collection[str] = ()) -> None:
    """Raises a RunError for any change, outside `free`, that would make the run another experiment."""
    before, now = flatten(saved), values_of(config)
    allowed = {Change.ALWAYS, Change.MACHINE}
    if not before["num_steps"]:
        allowed.add(Change.AFTER_PROBE)
    free = {*free, *location_fields(config)}
    free |= {name for name, field in fields_of(kind_of(config)).items() if field.change in allowed}
    free |= {
        name for name, field in FIELDS.items() if field.change is Change.IF_UNSET and before.get(name) is None
    }
    # The run of a user's task lacks any field that its shipped config has gained since.
    shipped = flatten(to_json(_base_config(config)))
    gained = (shipped.keys() & FIELDS.keys()) - before.keys()
    free |= {name for name in gained if now.get(name) == shipped[name]}
    if (now["num_steps"] or 0) > before["num_steps"]:
        free.add("num_steps")
    for name in TRAINED_CODE:  # The code's file may move to another folder. Its content is checked.
        if Path(str(before.get(name))).name == Path(str(now.get(name))).name:
            free.add(name)
    changes = [
        f"{name} was {before.get(name)!r} and is now {now.get(name)!r}"
        for name in sorted({*before, *now})
        if before.get(name) != now.get(name) and not group_of(name, free)
    ]
    if changes:
        raise RunError(
            f"The workdir holds a run with another config: {'; '.join(changes)}. To resume that run, give "
            "--workdir without --config or these flags. For a new one, choose a new --workdir."
        )


def help_text(config: ConfigDict | None) -> str:
    """Returns the fields for `--help`: a config's with their values, or else all with their defaults."""
    fields = FIELDS if config is None else fields_of(kind_of(config))
    lines = []
    for section, members in itertools.groupby(fields.values(), lambda field: field.section):
        lines.append(f"\n{section}:")
        for field in members:
            value = field.default if config is None else config.get(field.name, field.default)
            shown = value.to_dict() if isinstance(value, ConfigDict) else value
            lines.append(f"  --config.{_display_name(field)}: {shown!r}")
            text = as_plain_text(f"{_description(field)} Takes {field.range.description}.")
            lines += textwrap.wrap(text, 100, initial_indent=" " * 4, subsequent_indent=" " * 4)
    return "\n".join(lines)


def markdown_tables() -> str:
    """Returns the reference of the fields in Markdown, with a heading and a table for each section."""
    lines = []
    for section, members in itertools.groupby(FIELDS.values(), lambda field: field.section):
        fields = list(members)
        usual_tasks = statistics.mode(field.tasks for field in fields)
        lines += [f"## {section}", "", _tasks_sentence(usual_tasks), ""]
        lines += ["| Field | Default | Values | Description |", "|---|---|---|---|"]
        for field in fields:
            default = "" if field.default == {} else f"`{field.default!r}`"
            values = field.range.description[0].upper() + field.range.description[1:]
            description = _description(field)
            if field.tasks != usual_tasks:
                description += f" {_tasks_sentence(field.tasks)}"
            lines.append(f"| `{_display_name(field)}` | {default} | {values} | {description} |")
        lines.append("")
    return "\n".join(lines)


def as_plain_text(markdown: str | None) -> str:
    """Returns a docstring or a description without its Markdown markup, for `--help`."""
    without_fences = re.sub(r"^```.*\n", "", markdown or "", flags=re.MULTILINE)
    return re.sub(r"\*\*(\w.*?)\*\*", r"\1", without_fences).replace("`", "")


def _tasks_sentence(tasks: tuple[str, ...]) -> str:
    names = "all" if tasks == TASKS else ", ".join(f"`{task}`" for task in tasks)
    return f"Tasks: {names}."


def _display_name(field: Field) -> str:
    return f"{field.name}.NAME" if field.default == {} else field.name


def _description(field: Field) -> str:
    needs = "It applies only with `{}={}`.".format(*field.needs) if field.needs else ""
    return " ".join(filter(None, [field.meaning, needs, field.change.value]))
