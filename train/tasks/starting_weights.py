"""`config.init_from` starts a new run of any task from the weights of an earlier run.

It takes a workdir or an export. An export is given as its folder, its `NAME.jax` or its `NAME.safetensors`.
The new run loads the parameters and batch statistics that the earlier results were computed with, and starts
at step 0 with a new optimizer state. It runs none of the earlier run's code, and logs what it has loaded.
Once the new run has saved a checkpoint, the earlier run may be deleted.

The config must describe the same model as the earlier run's. What is loaded depends on the earlier run:

- With the same classes, everything is loaded.
- With other classes, or the same classes in another order, the head is initialized anew. The head consists of
  every variable whose shape depends on the number of classes, which includes a diffusion model's label
  embedding. If your own task has no such variable, the head is the layer named `head`. If there is none, the
  run is rejected.
- From a `simclr` or `siglip` run, a classifier with the same `model` loads the image encoder.

Any other difference raises `train.RunError`, which names it. These count as differences:

- A variable is missing, is left over, or has another shape.
- A built-in model has other strides, other pooling or another number of attention heads.
- The new run leaves out one of the earlier `model_args`. Giving it a new value is allowed.
- The earlier task scaled its pixels differently. A subclass of a built-in task is assumed to scale pixels as
  its base class does.

To take the model and the image size from the earlier run too, give it as `pretrained` to the `transfer`
config. If a config with the same model suits your data, prefer `init_from`.
"""

import contextlib
import copy
import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from train.config_fields import flag_for, is_import_path, kind_of
from train.errors import RunError
from train.saved_models import Architecture, SavedModel, architecture_of
from train.serialization import to_json
from train.state import by_name, name_of
from train.tasks.base import Task

# These arguments of our models change what a weight means, but not its shape.
_LAYOUT_ARGUMENTS = ("strides", "max_pool", "heads")
_ENCODER = "encoder/"  # SimCLR's and SigLIP's models keep their image encoder under this name.
_MAX_LISTED = 4

_log = logging.getLogger(__name__)


def architecture_in(task: Task) -> Architecture | None:
    """Returns the architecture of a task's model, unless the task is the user's own."""
    if kind_of(task.config) is None:
        return None
    return architecture_of(task.config.to_dict(), task.spec, task.image_shape)


def start_from(saved: SavedModel, task: Task, model: nnx.Module) -> None:
    """Loads saved weights into a model in place, and logs which. If the classes differ, it skips the head.

    Raises:
        RunError: If the two models differ in any other way, or the head cannot be found.
    """
    arrays, step = saved.weights
    variables = nnx.state(model, nnx.Not(nnx.RngState))
    own, random_streams = by_name(variables), by_name(nnx.state(model, nnx.RngState))
    is_contrastive = saved.architecture is not None and saved.architecture.task in ("simclr", "siglip")
    takes_encoder = is_contrastive and not any(name.startswith(_ENCODER) for name in own)
    if takes_encoder:  # The projection head is left behind, and the encoder's own head was never trained.
        arrays = {name.removeprefix(_ENCODER): x for name, x in arrays.items() if name.startswith(_ENCODER)}
    arrays = {name: array for name, array in arrays.items() if name not in random_streams}

    class_names = to_json(task.class_names)
    has_same_classes = bool(class_names) and class_names == saved.class_names
    has_no_names = not (class_names or saved.class_names)
    is_whole = has_same_classes or (has_no_names and not _mismatches(arrays, own, {}))
    head = {} if is_whole and not takes_encoder else _class_axes(task, own)
    loaded = {name: array for name, array in arrays.items() if name not in head}
    problems = _other_settings(saved.architecture, architecture_in(task)) + _mismatches(arrays, own, head)
    if problems or not loaded:
        raise RunError(
            f"The weights of {saved.location} do not fit this model: "
            f"{_listed(problems, '; ') or 'it has only a head, which is for other classes'}. "
            "Give this run the same model and image size, or start from other weights."
        )

    def choose(path: Any, array: jax.Array) -> Any:
        return loaded[name_of(path)].astype(array.dtype) if name_of(path) in loaded else array

    nnx.update(model, jax.tree.map_with_path(choose, variables))
    origin = f"the encoder of {saved.location}" if takes_encoder else saved.location
    if step is not None:
        origin += f", at its step {step}"
    rest = (
        f"For other classes, these start afresh: {_listed(sorted(head))}." if head else "That is all of them."
    )
    count = sum(array.size for array in loaded.values())
    _log.info("Loaded %d arrays with %s values from %s. %s", len(loaded), f"{count:,}", origin, rest)


def _class_axes(task: Task, own: Mapping[str, jax.Array]) -> dict[str, set[int]]:
    """Returns the variables of the head, each with the axes whose lengths depend on the number of classes.

    They are found by making the model for one more class. Where that changes nothing, they are those of a
    layer named "head".
    """
    if not task.num_classes:
        return {}
    info, count = task.data.info, task.num_classes + 1
    other_task = copy.copy(task)
    other_task.data = copy.copy(task.data)
    label_names = {**info.label_names, "label": [str(number) for number in range(count)]}
    other_task.data.info = dataclasses.replace(info, num_classes=count, label_names=label_names)
    with contextlib.suppress(AttributeError):  # A user's task may have a read-only property.
        other_task.num_classes = count
    other = by_name(nnx.state(nnx.eval_shape(lambda: other_task.create_model(nnx.Rngs(0)))))
    head = {
        name: {axis for axis in range(array.ndim) if array.shape[axis] != other[name].shape[axis]}
        for name, array in own.items()
        if name in other and other[name].shape != array.shape
    }
    head = head or {name: {array.ndim - 1} for name, array in own.items() if "head" in name.split("/")}
    if not head:
        raise RunError(
            f"The earlier run had other classes, and the head of {type(task).__name__}'s model cannot be "
            "found. Size it by self.num_classes, or name it head. If the model has nothing to do with the "
            "classes, give the task the attribute num_classes = 0."
        )
    return head


def _mismatches(
    saved: Mapping[str, Any], own: Mapping[str, Any], free_axes: Mapping[str, set[int]]
) -> list[str]:
    problems = [f"{name} is not among the saved weights" for name in own if name not in saved]
    problems += [f"the saved {name} is not in this model" for name in saved if name not in own]
    for name in filter(saved.__contains__, own):
        was, now = saved[name].shape, own[name].shape
        fixed_axes = set(range(len(now))) - free_axes.get(name, set())
        if len(was) != len(now) or any(was[axis] != now[axis] for axis in fixed_axes):
            problems.append(f"{name} had the shape {was} and now has {now}")
    return problems


def _other_settings(saved: Architecture | None, own: Architecture | None) -> list[str]:
    """Returns the differences between two architectures that the shapes of their weights need not show."""
    if not (saved and own):
        return []
    problems = []
    if saved.scale != own.scale:
        problems.append(f"they are of the task {saved.task}, which gave them pixels on another scale")
    are_users = is_import_path(saved.name), is_import_path(own.name)
    if all(are_users) and saved.name.rpartition(":")[2] == own.name.rpartition(":")[2]:
        # A new value may be intended, as for dropout. An argument that is left out has been forgotten.
        for name, value in saved.arguments.items():
            if name not in own.arguments:
                problems.append(f"it lacks their {flag_for(f'model_args.{name}', value)}")
    elif saved.name == own.name:
        for name in _LAYOUT_ARGUMENTS:
            was, now = saved.arguments.get(name), own.arguments.get(name)
            if was != now:
                problems.append(f"{name} was {was} and is now {now}")
    elif not any(are_users):
        problems.append(f"the model was {saved.name} and is now {own.name}")
    return problems


def _listed(items: list[str], separator: str = ", ") -> str:
    rest = [f"and {len(items) - _MAX_LISTED} more"] if len(items) > _MAX_LISTED else []
    return separator.join(items[:_MAX_LISTED] + rest)
