"""Releases 0.1 and 0.2 wrote version 1 of the workdir, which is upgraded in memory as it is read.

When such a run is resumed or rerun, its files are rewritten as version 2. The exception is a `task.json` that
holds the attributes of your own task, which stays as it is.

**`config.json`.** A config without `based_on` is of version 1. It is read so that it gives the same run as
before:

- With `edition` 2, the group `tuned_optimizer` is read as `optimizer`.
- `antialias` is `False`.
- If `dataset` is not a named data set, `hold_out` is `last`.
- If there is no `class_names` field, and the class folders are numbered or there is only one, the classes are
  those folders, sorted as strings.
- If there is no `loss`, it is `softmax`.
- On encoded images, an `augment.flip` of `False` is read as `True`, because those images were flipped
  regardless.
- The import path of a built-in model or task that has moved is replaced with its new path.

**`task.json`.**

- `attributes` becomes the `spec` of a built-in task, or the attributes of your own task.
- `files`, in which each entry has a `path` and a `checksum`, becomes `code`. Version 1 made no copy of the
  code, but a copy that you put at the top of the workdir is used.
- There is no `inputs`. The training data is checked against the position in the checkpoint, and the other
  splits only by their sizes. The first rerun scores the checkpoint again.

**Optional parts.** `task.json`, the checksums and a checkpoint's `means` can be absent. A checkpoint without
checksums counts as damaged if a file is missing or cannot be parsed, or if it contains NaN.
"""

import contextlib
import importlib.util
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline import support
from train.config_fields import TASKS
from train.serialization import to_json

_TRAIN_FOLDERS = ("train", "training")
_ARRAY_DATA_SETS = ("cifar10", "cifar100", "mnist", "fashion_mnist")
# The modules of release 0.2's `models` whose classes are in another module, with that module.
_MOVED_MODELS = {"class_token_vit": "vit", "diagonal_system": "state_space", "projected": "layers"}


def upgrade_config(config: dict[str, Any], task_record: dict[str, Any] | None) -> None:
    """Changes a config of version 1, in place, into one that gives the same run.

    A field that was added later is set here only if its declared default would change the run.
    """
    # Edition 2 of a recipe kept its optimizer in a second group.
    edition = config.pop("edition", 1)
    tuned_optimizer = config.pop("tuned_optimizer", None)
    if edition == 2 and tuned_optimizer:
        config["optimizer"] = tuned_optimizer
    config.setdefault("antialias", False)
    if config["task"] == "train.tasks.denoise:Denoise":  # This class is in another module.
        config["task"] = "denoise"
    if config["task"] in TASKS and config["dataset"].removeprefix("generated_") not in ("", *support.NAMES):
        config["hold_out"] = "last"
        if "class_names" not in config:  # Release 0.1 needs its data to predict, with the same labels.
            config["class_names"] = _classes_sorted_as_text(Path(config["dataset"]).expanduser())
    if config["task"] in ("classification", "transfer", "lra"):
        config.setdefault("loss", "softmax")  # Release 0.1 had no other.
    if config["task"] == "classification" and not config["augment"]["flip"]:
        config["augment"]["flip"] = _was_flipped(config, task_record)
    if isinstance(config.get("model"), str):
        config["model"] = _upgrade_model_path(config["model"])


def _upgrade_model_path(path: str) -> str:
    """Returns the import path of one of our models, which were a top-level package. Others stay as given."""
    where, _, name = path.rpartition(":")
    package, dot, module = where.removeprefix("train.").partition(".")
    if package != "models":
        return path
    top_level = importlib.util.find_spec("models")
    if top_level and not where.startswith("train."):
        ours = importlib.util.find_spec("train.models")
        is_checkout = ours is not None and top_level.origin == ours.origin
        if not (is_checkout and module in _MOVED_MODELS):
            return path  # It is the user's own package, or it still works.
    upgraded = f"train.models{dot}{_MOVED_MODELS.get(module, module)}:{name}"
    try:
        pkgutil.resolve_name(upgraded)
    except (ImportError, AttributeError):
        return path
    return upgraded


def _classes_sorted_as_text(folder: Path) -> list[str] | None:
    """Returns release 0.1's classes where today's would differ: for numbered folders, or for a lone one."""
    with contextlib.suppress(OSError):
        folder = next((each for each in folder.iterdir() if each.name.lower() in _TRAIN_FOLDERS), folder)
        names = sorted(each.name for each in folder.iterdir() if each.is_dir() and each.name[0] != ".")
        if all(map(str.isdecimal, names)) or (len(names) == 1 and support.photos_under(folder)):
            return names or None
    return None


def _was_flipped(config: dict[str, Any], task_record: dict[str, Any] | None) -> bool | None:
    """Returns whether a run with `flip=False` flipped its images all the same, as runs on photos did.

    Where the workdir does not tell, the result is None, which flips only photos.
    """
    if config.get("image_size"):
        return True
    if task_record:
        return any(step["step"] == "center_crop" for step in task_record["eval_transform"]["steps"])
    return False if config["dataset"] in _ARRAY_DATA_SETS else None


def upgrade_task_record(record: dict[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a task.json of version 1 in the form of version 2.

    Version 1 held every plain attribute of the task in place of a spec. It had no digests of the data, and
    no copy of the user's files, unless the user had put one at the top of the workdir.
    """
    attributes = {name: _attribute(value) for name, value in record["attributes"].items()}
    image_shape = attributes.pop("image_shape", None)
    code = {}
    roles = {Path(str(config.get(role))).name: role for role in ("task", "model")}
    for path, file in record["files"].items():
        original = Path(file["path"])
        code[roles.get(Path(path).name, path)] = {
            "where": path.rpartition(":")[0],
            "root": str(original.parent),
            "copy": "",
            "file": original.name,
            "folders": ["."],
            "checksums": {original.name: file["checksum"]},
        }
    spec = {
        name: attributes[name] for name in ("targets", "vit", "field", "class_weights") if name in attributes
    }
    return record | {
        "image_shape": image_shape,
        "spec": to_json(spec),
        "attributes": {} if config.get("task") in TASKS else attributes,
        "needs_data": False,
        "inputs": {},
        "code": code,
    }


def _attribute(value: Any) -> Any:
    """Reads version 1's JSON, in which an object marks an array, a tuple or a dict."""
    if isinstance(value, list):
        return list(map(_attribute, value))
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return np.array(value["array"], value["dtype"])[()]
    return tuple(_attribute(value["tuple"])) if "tuple" in value else dict(_attribute(value["dict"]))
