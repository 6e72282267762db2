"""Defines the training state, which is what a checkpoint holds, and the names of a model's weights."""

from typing import Any, NamedTuple

import jax
import numpy as np


class State(NamedTuple):
    """The arrays that a checkpoint holds. These names are its keys.

    Attributes:
        step: How many steps have been taken.
        params: The model's parameters.
        statistics: The model's other variables, such as batch norm's.
        optimizer: The optimizer's state.
        average: The moving average of the parameters, if the config has an `ema_decay`.
        best: With `keep_best`, the "params" and "statistics" of the best "step", and its `Goal.score` under
            the key "merit".
    """

    step: jax.Array
    params: Any
    statistics: Any
    optimizer: Any
    average: Any = None
    best: Any = None

    @property
    def weights(self) -> tuple[Any, Any]:
        """The variables to evaluate: the averaged parameters if those are kept, and the statistics."""
        params = self.params if self.average is None else self.average
        return params, self.statistics

    def best_or_latest(self) -> "State":
        """Returns the best step's state, which is only fit to evaluate, or this one if none was chosen."""
        if self.best is None or float(self.best["merit"]) == -np.inf:
            return self
        return State(self.best["step"], self.best["params"], self.best["statistics"], None)


def name_of(path: Any) -> str:
    """Returns the name of an array in a model or a checkpoint, such as "head/kernel", from its key path."""
    return jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("/value")


def by_name(variables: Any) -> dict[str, Any]:
    """Returns the arrays of a model's `nnx.State`, or of a checkpoint's copy of one, by their names."""
    return {name_of(path): array for path, array in jax.tree.leaves_with_path(variables)}


def is_key(array: Any) -> bool:
    """Returns whether an array is a random key, which NumPy cannot hold."""
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
