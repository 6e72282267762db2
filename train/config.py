"""Describes the declared fields, for `--help` and for the manual."""

import contextlib
import difflib
import importlib
import itertools
import pkgutil
import textwrap
from collections.abc import Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ml_collections import ConfigDict

from input_pipeline.support import unknown_name
from train.config_fields import FIELDS, TASKS, Change, Field, add_defaults, fields_of, flatten, group_of
from train.errors import RunError
from train.serialization import to_json

# The configs that come with the package.


def config_names() -> list[str]:
    modules = pkgutil.iter_modules(importlib.import_module("train.configs").__path__)
    return [module.name for module in modules if not module.name.startswith("_")]


def config_module(name: str) -> ModuleType:
    """Returns a config's module, which has `get_config` and the names of its `VARIANTS`."""
    if name not in config_names():
        raise unknown_name("config", name, config_names())
    return importlib.import_module(f"train.configs.{name}")


def shipped_config(name: str) -> ConfigDict:
    """Returns a new copy of one of our configs, such as "cifar10" or the variant "cifar10:full"."""
    stem, _, variant = name.partition(":")
    return config_module(stem).get_config(variant)


# Checks a config against the declared fields, and against the config of the run that it resumes.
#
# `saved` is that run's config as JSON, or None for a new run. A value that the run was started with is never
# refused, so a workdir opens even where the checks have become stricter.


Saved = Mapping[str, Any] | None

_SIMILAR_ENOUGH = 0.75


def values_of(config: ConfigDict) -> dict[str, Any]:
    """Returns the config's values as JSON has them, by their dotted names."""
    values = {}
    for name, value in flatten(config.to_dict()).items():
        try:
            values[name] = to_json(value)
        except TypeError:
            raise ValueError(
                f"config.{name} is {value!r}, which a workdir cannot keep. Use Python's numbers, text and "
                'tuples, such as "bfloat16" for a dtype.'
            ) from None
    return values


def _differing(config: ConfigDict, other: Saved) -> dict[str, Any]:
    before = flatten(other or {})
    return {
        name: value
        for name, value in values_of(config).items()
        if name not in before or before[name] != value
    }


def check_fields(config: ConfigDict, saved: Saved = None, task_source: str | None = None) -> None:
    """Raises a ValueError that names every field that is unknown or out of its range.

    `task_source` is the code of a user's task.
    """
    declared, faults = fields_of(config.task), []
    for name, value in _differing(config, saved).items():
        owner = (
            name if name in declared else group_of(name, (k for k, v in declared.items() if v.default == {}))
        )
        if owner:
            allowed = declared[owner].range
            if not allowed.contains(value):
                faults.append(f"config.{name} must be {allowed.description}, not {config[name]!r}.")
        elif config.task in TASKS or name.startswith("optimizer.") or _is_a_typo(name, declared, task_source):
            faults.append(describe_unknown(name, config))
    if not faults and config.batch_size % config.accumulation_steps:
        faults.append(
            f"config.accumulation_steps must divide the batch_size of {config.batch_size}, not be "
            f"{config.accumulation_steps}."
        )
    if faults:
        raise ValueError(" ".join(faults))


def _is_a_typo(name: str, declared: Collection[str], task_source: str | None) -> bool:
    """A user's task may add fields, but not one that resembles the loop's and is nowhere in its code."""
    is_unread = task_source is not None and name.partition(".")[0] not in task_source
    return is_unread and name not in FIELDS and bool(_similar_fields(name, declared))


def describe_unknown(name: str, config: ConfigDict) -> str:
    """Says that the config has no such field, and suggests those like it that would have an effect."""
    known = fields_of(config.get("task")).keys()
    similar = _similar_fields(name, known - _unmet_needs(config).keys())
    fault = f"The config has no field {name!r}"
    if name in FIELDS:
        fault += f", which is for the task {' or '.join(FIELDS[name].tasks)}"
    advice = f"Did you mean {' or '.join(map(repr, similar))}?" if similar else "--help lists its fields."
    return f"{fault}. {advice}"


def _similar_fields(name: str, known: Collection[str]) -> list[str]:
    key = name.rpartition(".")[2]
    keys = {each: each.rpartition(".")[2] for each in sorted(known)}
    near_keys = difflib.get_close_matches(key, keys.values(), 1, _SIMILAR_ENOUGH)
    near_names = difflib.get_close_matches(key, keys, 1, _SIMILAR_ENOUGH)  # such as augment_flip
    return [each for each in keys if keys[each] in near_keys] or near_names


def _unmet_needs(config: ConfigDict) -> dict[str, str]:
    """Returns the fields that another field's value turns off, each with the reason."""
    needs = {name: field.needs for name, field in fields_of(config.get("task")).items() if field.needs}
    return {
        name: f"config.{other} is {config[other]!r}, not {value!r}"
        for name, (other, value) in needs.items()
        if config.get(other, value) != value
    }


def check_effects(given: ConfigDict, saved: Saved, unused: Mapping[str, str]) -> None:
    """Raises a ValueError that names every field that the user changed and that has no effect.

    Args:
        given: The config as the user gave it, before any unset field was worked out.
        saved: The config of the run that is resumed.
        unused: The fields and groups that this run's task and data leave unused, each with the reason.
    """
    unused = {**unused, **_unmet_needs(given)}
    shipped = _starting_point(given)
    faults = []
    for name in sorted(_differing(given, to_json(shipped)).keys() & _differing(given, saved).keys()):
        is_of_the_machine = name in FIELDS and FIELDS[name].change is Change.MACHINE
        group = group_of(name, unused)
        if group and not is_of_the_machine:
            faults.append(f"config.{name} has no effect, because {unused[group]}.")
    if faults:
        raise ValueError(f"{' '.join(faults)} Leave {'it' if len(faults) == 1 else 'them'} out.")


def _starting_point(config: ConfigDict) -> dict[str, Any]:
    """Returns the config that `based_on` names. A user's copy of a config may have its own variant."""
    based_on = config.get("based_on") or ""
    for name in (based_on, based_on.partition(":")[0]):
        with contextlib.suppress(ValueError):
            return shipped_config(name).to_dict()
    return add_defaults({"task": config.task})


def locations(config: ConfigDict) -> list[str]:
    """Returns the fields that only say where files are, and so may differ from host to host."""
    fields = fields_of(config.task).values()
    return [field.name for field in fields if field.is_location and field.is_location(config[field.name])]


def may_score_differently(config: ConfigDict, saved: Saved, paths: Collection[str]) -> bool:
    """Returns whether a field has changed that is not a machine setting, a location or in `paths`."""
    of_the_machine = [name for name, field in FIELDS.items() if field.change is Change.MACHINE]
    return bool(_differing(config, saved).keys() - {*of_the_machine, *locations(config), *paths})


def check_resumable(config: ConfigDict, saved: Mapping[str, Any], free: Collection[str] = ()) -> None:
    """Raises a RunError for any change, outside `free`, that would make the run another experiment."""
    before, now = flatten(saved), values_of(config)
    may_change = {Change.ALWAYS, Change.MACHINE}
    if not before["num_steps"]:
        may_change.add(Change.BEFORE_A_STEP)
    free = {*free, *locations(config)}
    free |= {name for name, field in fields_of(config.task).items() if field.change in may_change}
    free |= {
        name for name, field in FIELDS.items() if field.change is Change.IF_UNSET and before.get(name) is None
    }
    if (now["num_steps"] or 0) > before["num_steps"]:
        free.add("num_steps")
    for name in ("task", "model"):  # The code's file may move to another folder. Its content is checked.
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


# Describes the declared fields, for `--help` and for the manual.


def help_text(config: ConfigDict | None) -> str:
    """Lists a config's fields with their values, or without one every field with its default."""
    fields = FIELDS if config is None else fields_of(config.get("task"))
    lines = []
    for section, members in itertools.groupby(fields.values(), lambda field: field.section):
        lines.append(f"\n{section}:")
        for field in members:
            value = field.default if config is None else config.get(field.name, field.default)
            shown = value.to_dict() if isinstance(value, ConfigDict) else value
            lines.append(f"  --config.{_name(field)}: {shown!r}")
            text = f"{_meaning(field)} Takes {field.range.description}.".replace("`", "")
            lines += textwrap.wrap(text, 100, initial_indent=" " * 4, subsequent_indent=" " * 4)
    return "\n".join(lines)


def markdown_tables() -> str:
    """Returns a heading and a table for each section of fields."""
    lines = []
    for section, members in itertools.groupby(FIELDS.values(), lambda field: field.section):
        lines += [f"## {section}", "", "| Field | Tasks | Takes | Meaning |", "|---|---|---|---|"]
        for field in members:
            tasks = "All" if field.tasks == TASKS else ", ".join(field.tasks)
            takes = field.range.description
            lines.append(
                f"| `{_name(field)}` | {tasks} | {takes[0].upper()}{takes[1:]} | {_meaning(field)} |"
            )
        lines.append("")
    return "\n".join(lines)


def _name(field: Field) -> str:
    return f"{field.name}.NAME" if field.default == {} else field.name


def _meaning(field: Field) -> str:
    needs = "Only with `{}={}`.".format(*field.needs) if field.needs else ""
    return " ".join(filter(None, [field.meaning, needs, field.change.value]))
