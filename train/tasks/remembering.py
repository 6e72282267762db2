"""What a task needs of its data once it is trained, as JSON; and a task that has that in the data's place."""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Mapping
from typing import Any, cast

import jax
import numpy as np
from ml_collections import ConfigDict

import input_pipeline as ip
from input_pipeline import support
from train.errors import RunError
from train.machines import mesh
from train.tasks.base import Task, load_recipe
from train.tasks.catalogue import task_class
from train.tasks.import_paths import path_of

_LONGEST_ATTRIBUTE = 1 << 20  # characters of JSON. What is longer is likelier data than a fact about it
_LARGEST_ARRAY = 1 << 16


def describe(task: Task) -> dict[str, Any]:
    data = task.data
    with contextlib.suppress(KeyError):  # a task may have no images
        _ = task.image_shape
    attributes, transform = {}, dict[str, Any]()
    for name, value in vars(task).items():
        with contextlib.suppress(TypeError):
            if len(json.dumps(written := _written(value))) <= _LONGEST_ATTRIBUTE:
                attributes[name] = written
    try:
        transform["steps"] = support.transform_to_json(data.eval("train").transform, path_of)
    except ValueError as error:
        transform["fault"] = str(error)
    return {
        "info": support.info_to_json(data.info),
        "eval_splits": data.eval_splits,
        "eval_transform": transform,
        "raw": _raw_form(data),
        "attributes": attributes,
    }


def _raw_form(data: ip.recipes.Recipe) -> dict[str, Any]:
    """An example as it comes to the devices, and how many steps a photo has been through by then."""
    evaluation, sharding = data.eval("train"), mesh.by_rows()
    first, steps = evaluation.source.select([0]), evaluation.transform.steps
    # A finished model does the host's steps too, but for a function that takes whole photos.
    rest = itertools.dropwhile(lambda step: first.info.encoded and isinstance(step, ip.map_numpy), steps)
    late = list(itertools.dropwhile(lambda step: not step.prefers_host, rest))
    early = ip.chain(*steps[: len(steps) - len(late)])
    batch, draws = ip.Loader(first, sharding.mesh.size, transform=early, sharding=sharding).raw(0)
    fields = {name: [rows.shape[1:], str(rows.dtype)] for name, rows in batch.items() if name != "id"}
    return {"fields": fields, "steps_done": len(draws.steps_done) if first.info.encoded else 0}


class Remembered:
    """Stands for a task's recipe. The real one is loaded only if its examples are asked for."""

    def __init__(self, task: Task, saved: Mapping[str, Any], find: Callable[[str], Any]) -> None:
        self._task, self._saved, self._find = task, saved, find
        self.info, self.eval_splits = support.info_from_json(saved["info"]), tuple(saved["eval_splits"])

    @functools.cached_property
    def _real(self) -> ip.recipes.Recipe:
        return load_recipe(self._task)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._real, name)

    def evaluation(self) -> tuple[ip.Transform, dict[str, Any]]:
        if "steps" in (saved := self._saved["eval_transform"]):
            return support.transform_from_json(saved["steps"], self._find), self._saved["raw"]
        try:
            return evaluation_of(self._real)
        except (ip.DataError, OSError, ValueError) as error:
            raise RunError(
                f"This run needs its training data, to make its evaluation chain again: {saved['fault']}. "
                f"Restore the data, which could not be loaded: {error}"
            ) from None


def evaluation_of(data: ip.recipes.Recipe) -> tuple[ip.Transform, dict[str, Any]]:
    """The evaluation chain, and the form of the examples that it takes."""
    return (
        data.evaluation() if isinstance(data, Remembered) else (data.eval("train").transform, _raw_form(data))
    )


def without_data(config: ConfigDict, saved: Mapping[str, Any], find: Callable[[str], Any]) -> Task:
    """The task that `describe` gave `saved` of. `find` turns an import path into what it names."""
    task = (kind := task_class(config)).__new__(kind)
    vars(task).update({name: _read(value) for name, value in saved["attributes"].items()})
    task.data = cast(ip.recipes.Recipe, Remembered(task, saved, find))
    kind.__init__(task, config)
    return task


def _written(value: Any) -> Any:
    """Raises TypeError for what is not plain data. A JSON object tags what JSON has no form for."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        if value.size > _LARGEST_ARRAY or value.dtype not in map(np.dtype, "?bBhHiIlLefd"):
            raise TypeError
        return {"array": mesh.to_host(value).tolist(), "dtype": str(value.dtype)}
    if type(value) in (list, tuple) and len(value) <= _LARGEST_ARRAY:
        items = list(map(_written, value))
        return items if isinstance(value, list) else {"tuple": items}
    if type(value) is dict:
        return {"dict": [_written(list(pair)) for pair in value.items()]}
    if value is not None and type(value) not in (bool, int, float, str):
        raise TypeError
    return value


def _read(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_read, value))
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return np.array(value["array"], value["dtype"])[()]
    return tuple(_read(value["tuple"])) if "tuple" in value else dict(_read(value["dict"]))
