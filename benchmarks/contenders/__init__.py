"""Each loader's way of doing the workloads. A module is imported only in its contender's process.

A contender is a function of a `Job` that gives an endless iterator of dicts of `jax.Array`.
"""
