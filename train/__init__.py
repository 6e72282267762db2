"""One train loop for every task. Run it with `python -m train.main --config=configs/NAME.py`."""

import importlib
from typing import TYPE_CHECKING, Any

from train.shipped import shipped_config

if TYPE_CHECKING:
    from train.finished.loading import Run, load
    from train.script import train_and_evaluate
    from train.tasks.base import Task

__all__ = ["Run", "Task", "load", "shipped_config", "train_and_evaluate"]

_MODULES = {
    "Run": "finished.loading",
    "Task": "tasks.base",
    "load": "finished.loading",
    "train_and_evaluate": "script",
}


def __getattr__(name: str) -> Any:
    """Flax takes seconds to import, and a mistyped flag need not wait for it."""
    if name not in _MODULES:
        raise AttributeError(f"module 'train' has no attribute {name!r}")
    return getattr(importlib.import_module(f"train.{_MODULES[name]}"), name)
