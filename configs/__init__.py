"""The shipped configs. Import them as `train.configs`.

`NAME.py` finishes on two CPU cores, and `NAME.py:full` is sized for an accelerator. A config consists of
plain assignments. Any other way to train the same thing is a named variant. Each module's docstring is that
config's entry in the reference.
"""
