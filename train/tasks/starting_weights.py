"""Puts the weights of an earlier run into a new run's model, or says why they do not fit."""

import copy
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import jax
from flax import nnx

from train.config_fields import kind_of
from train.errors import RunError
from train.saved_models import Architecture, SavedModel, architecture_of
from train.state import by_name, name_of
from train.tasks.base import Task

# These arguments of our models change what a weight means, but not its shape.
_LAYOUT_ARGUMENTS = ("strides", "max_pool", "heads")
_ENCODER = "encoder/"  # SimCLR's model keeps its encoder under this name.
_MOST_LISTED = 4

_log = logging.getLogger(__name__)


def architecture_in(task: Task) -> Architecture | None:
    """Returns the architecture of a task's model, unless the task is the user's own."""
    if kind_of(task.config) is None:
        return None
    return architecture_of(task.config.to_dict(), task.spec, task.image_shape)


def start_from(saved: SavedModel, task: Task, model: nnx.Module) -> None:
    """Sets a model's variables in place, and logs which. With other classes, its head is left as it is.

    Raises:
        RunError: If any other variable is missing from either model, or has another shape.
    """
    arrays, step = saved.weights
    variables = nnx.state(model, nnx.Not(nnx.RngState))
    own, random_streams = by_name(variables), by_name(nnx.state(model, nnx.RngState))
    is_encoder = _has_encoder(arrays) and not _has_encoder(own)
    if is_encoder:  # Its projection head is left behind, and its own head was never trained.
        arrays = {name.removeprefix(_ENCODER): x for name, x in arrays.items() if name.startswith(_ENCODER)}
    arrays = {name: array for name, array in arrays.items() if name not in random_streams}

    has_same_names = list(saved.class_names or []) == list(task.class_names or [])
    has_same_shapes = not _mismatches(arrays, own)
    is_whole = has_same_names and has_same_shapes and not is_encoder
    fresh = set() if is_whole else _class_variables(task, own)
    loaded = {name: array for name, array in arrays.items() if name not in fresh}
    problems = _mismatches(loaded, {name: array for name, array in own.items() if name not in fresh})
    problems += _other_settings(saved.architecture, architecture_in(task))
    if problems or not loaded:
        raise RunError(
            f"The weights of {saved.location} do not fit this model: "
            f"{_listed(problems, '; ') or 'it has only a head, which is for other classes or images'}. "
            "Give this run the same model and image size, or start from other weights."
        )

    def choose(path: Any, array: jax.Array) -> Any:
        return loaded[name_of(path)].astype(array.dtype) if name_of(path) in loaded else array

    nnx.update(model, jax.tree.map_with_path(choose, variables))
    _log.info(
        "Loaded %d arrays with %s values from %s%s%s. %s",
        len(loaded),
        f"{sum(array.size for array in loaded.values()):,}",
        "the encoder of " if is_encoder else "",
        saved.location,
        "" if step is None else f", at its step {step}",
        f"For other classes, these start afresh: {_listed(sorted(fresh))}."
        if fresh
        else "That is all of them.",
    )


def _has_encoder(names: Iterable[str]) -> bool:
    """Returns whether these are the variables of SimCLR's model."""
    return {name.partition("/")[0] for name in names} == {"encoder", "hidden", "norm", "head"}


def _class_variables(task: Task, own: Mapping[str, jax.Array]) -> set[str]:
    """Returns the variables whose shapes depend on the number of classes.

    Where the task's model ignores `num_classes`, they are those of a layer named "head".
    """
    if not task.num_classes:
        return set()
    other_task = copy.copy(task)
    vars(other_task)["num_classes"] = task.num_classes + 1  # A user's task may have a read-only property.
    other = by_name(nnx.state(nnx.eval_shape(lambda: other_task.create_model(nnx.Rngs(0)))))
    changed = {name for name, array in own.items() if name not in other or other[name].shape != array.shape}
    return changed or {name for name in own if "head" in name.split("/")}


def _mismatches(saved: Mapping[str, Any], own: Mapping[str, Any]) -> list[str]:
    problems = [f"they have no {name}" for name in own if name not in saved]
    problems += [f"it has no place for {name}" for name in saved if name not in own]
    for name, array in own.items():
        if name in saved and saved[name].shape != array.shape:
            problems.append(f"{name} is {saved[name].shape} there and {array.shape} here")
    return problems


def _other_settings(saved: Architecture | None, own: Architecture | None) -> list[str]:
    """Returns the differences between two architectures that the shapes of their weights do not show."""
    if not (saved and own):
        return []
    problems = []
    if saved.scale != own.scale:
        problems.append("they expect pixels on another scale, which transfer's `pretrained` would give them")
    if saved.name == own.name:
        for name in _LAYOUT_ARGUMENTS:
            was, now = saved.arguments.get(name), own.arguments.get(name)
            if was != now:
                problems.append(f"its {name} is {was} there and {now} here")
    return problems


def _listed(items: list[str], separator: str = ", ") -> str:
    rest = [f"and {len(items) - _MOST_LISTED} more"] if len(items) > _MOST_LISTED else []
    return separator.join(items[:_MOST_LISTED] + rest)
