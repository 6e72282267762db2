"""`num_epochs`, which sets `num_steps` once the data's size is known."""

import math
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict


def as_last_counted(config: ConfigDict, saved: Mapping[str, Any] | None) -> ConfigDict:
    """Where there are epochs, a copy for `count_steps` to change, with a resumed run's steps meanwhile."""
    if not config.get("num_epochs"):
        return config
    return ConfigDict(config.to_dict() | ({"num_steps": saved["num_steps"]} if saved else {}))


def count_steps(config: ConfigDict, saved: Mapping[str, Any] | None, examples: int) -> bool:
    """Sets enough for every example to come that often. Returns whether that changed `num_steps`.

    A resumed run with the same epochs keeps its steps: a config file may have counted them its own way.
    """
    before = config.num_steps
    if (epochs := config.get("num_epochs")) and epochs != (saved or {}).get("num_epochs"):
        config.num_steps = max(1, math.ceil(round(epochs * examples / config.batch_size, 6)))
    return config.num_steps != before
