"""Transforms: pure functions of a batch and its random draws. Start at `base.py`.

Each step is defined here in JAX. The package `execution` runs some of them on the host instead, with kernels
that agree with these definitions to within one level.
"""
