"""A run of release 0.1 keeps its recipe under the same command, where the shipped one has changed since."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from ml_collections import ConfigDict

from train import shipped
from train.settings.fields import as_json, flatten, group_of

_CHANGED = ("cifar10", "lra_cifar10", "lra_mnist", "pathfinder", "pathx")
_RECIPE: tuple[str, ...] = ("model", "batch_size", "num_steps", "label_smoothing", "augment", "optimizer")
_RECIPE += ("ssm", "transformer", "curriculum")

_log = logging.getLogger(__name__)


def restored(config: ConfigDict, saved: Mapping[str, Any], flagged: Collection[str]) -> ConfigDict:
    """Only fields that hold a shipped default go back. One that the run never had is removed."""
    before, now = flatten(as_json(ConfigDict(dict(saved)))), flatten(as_json(config))
    if "optimizer.decay" in before or "optimizer.decay" not in now:
        return config
    defaults, fields, kept = _defaults(config.task), ConfigDict(config.to_dict()), []
    for name, value in now.items():
        is_shipped = any(name in each and each[name] == value for each in defaults)
        if not (group_of(name, _RECIPE) and is_shipped) or name in flagged or before.get(name) == value:
            continue
        group, _, last = name.rpartition(".")
        own = fields[group] if group else fields
        del own[last]
        if name in before:
            own[last] = tuple(before[name]) if isinstance(before[name], list) else before[name]
            kept.append(name)
    if kept:
        _log.info("This run began with release 0.1, and keeps its %s.", ", ".join(kept))
    return fields


def _defaults(task: str) -> list[dict[str, Any]]:
    """Those of the changed configs, under each of their models."""
    found = []
    for name in (f"{stem}:{variant}" for stem in _CHANGED for variant in ("", "full")):
        if (config := shipped.shipped_config(name)).task == task:
            found.append(flatten(as_json(config)))
            config.model = "transformer" if task == "lra" else "convnet"
            found.append({k: v for k, v in flatten(as_json(config)).items() if k != "model"})
    return found
