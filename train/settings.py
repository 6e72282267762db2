"""Which values a config may hold, and which may change when a run resumes."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from input_pipeline.base.errors import whole_number
from input_pipeline.datasets import is_path
from train.errors import RunError

_INTERVALS = ("checkpoint_every", "eval_every", "log_every")
_FREE_TO_CHANGE = ("data_dir", "profile_step", "sampler", "pretrained", *_INTERVALS)

_log = logging.getLogger(__name__)


def check(config: ConfigDict) -> None:
    for name in ("num_steps", "batch_size", *_INTERVALS):
        whole_number(f"config.{name}", config[name], least=1)
    whole_number("config.seed", config.seed)
    if not 0 <= config.get("ema_decay", 0) < 1:
        raise ValueError(f"config.ema_decay must be at least 0 and below 1, not {config.ema_decay}.")


def as_json(config: ConfigDict) -> dict[str, Any]:
    return json.loads(json.dumps(config.to_dict()))


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def shared_by_hosts(config: ConfigDict) -> dict[str, Any]:
    """All but the paths, which may differ from host to host."""
    paths = ("data_dir", "pretrained", *["dataset"] * is_path(config.dataset))
    return {name: value for name, value in flatten(as_json(config)).items() if name not in paths}


def check_resumable(saved: Mapping[str, Any], config: ConfigDict) -> None:
    """Refuses any change that would make the rest of a run another experiment."""
    before, now = flatten(saved), flatten(as_json(config))
    grew = now["num_steps"] > before["num_steps"]
    # A field that a later release added is absent from `before`, and is no change by the user.
    changes = [
        f"{name} was {value!r} and is now {now.get(name)!r}"
        for name, value in before.items()
        if value != now.get(name)
        and name.split(".")[0] not in _FREE_TO_CHANGE
        and not (name == "num_steps" and grew)
        and name != "photos.check_input"
        and not (
            name == "dataset" and is_path(config.dataset)
        )  # it may move; the position checks its content
    ]
    if changes:
        raise RunError(
            f"The workdir holds a run with another config: {'; '.join(changes)}. "
            "Restore the old values to resume it, or choose a new --workdir."
        )
    if grew:
        _log.warning(
            "Warning: num_steps grew from %d to %d, which changes the learning-rate schedule.",
            before["num_steps"],
            now["num_steps"],
        )
