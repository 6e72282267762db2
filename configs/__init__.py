"""Each `configs/NAME.py` is sized for two CPU cores. Other ways to train the same thing are named variants.

The variant `configs/NAME.py:full` is sized for an accelerator, and uses mixed precision. Its batch size
divides evenly among 16 devices. No `:full` config has been trained yet, so a published result that one aims
at has not been reproduced.

In Python, import them from `train.configs`, or call `train.shipped_config`.
"""
