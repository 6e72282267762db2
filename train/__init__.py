"""One train loop for every task. Run it with `python -m train.main --config=configs/NAME.py`."""

from typing import Any

from train.shipped import shipped_config

__all__ = ["Task", "shipped_config"]


def __getattr__(name: str) -> Any:
    """Flax takes seconds to import, and a mistyped flag need not wait for it."""
    if name != "Task":
        raise AttributeError(f"module 'train' has no attribute {name!r}")
    from train.tasks.base import Task

    return Task
