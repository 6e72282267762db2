"""Trains, evaluates and exports models, with one train loop for every task.

Run it with `python -m train.main --config=configs/NAME.py`, or call `train_and_evaluate`. The shipped configs
are the modules of `train.configs`, the models are in `train.models`, and the tasks are in `train.tasks`. An
install adds only the packages `input_pipeline` and `train`, so `configs` and `models` in your own imports
mean your own modules.
"""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from train.config import shipped_config
from train.errors import RunError

if TYPE_CHECKING:
    import configs
    import models
    from train import tasks
    from train.run import train_and_evaluate
    from train.tasks.base import Task
    from train.trained_run import Run, load

__all__ = [
    "Run",
    "RunError",
    "Task",
    "configs",
    "load",
    "models",
    "shipped_config",
    "tasks",
    "train_and_evaluate",
]

# An install keeps models/ and configs/ inside this package. A checkout keeps them beside it.
if not Path(__file__).with_name("configs").is_dir():
    __path__.append(str(Path(__file__).parents[1]))

_LAZY_MODULES = {
    "Run": "trained_run",
    "Task": "tasks.base",
    "load": "trained_run",
    "train_and_evaluate": "run",
}


def __getattr__(name: str) -> Any:
    """Imports a public name when it is first used, so that a mistyped flag need not wait for Flax."""
    if name in ("configs", "models", "tasks"):
        return importlib.import_module(f"train.{name}")
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'train' has no attribute {name!r}")
    return getattr(importlib.import_module(f"train.{_LAZY_MODULES[name]}"), name)
