"""Experiments. `NAME.py` finishes on two CPU cores; `NAME.py:full` is sized for an accelerator."""

__all__: list[str] = []
