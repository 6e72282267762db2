"""Experiments. `NAME.py` finishes on two CPU cores; `NAME.py:full` is sized for an accelerator.

Import them as `train.configs`. A config is plain assignments, and each other recipe is a named variant.
"""
