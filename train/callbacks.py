"""Passes a run's metrics to the user's callbacks, which may ask for the run to end."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from train import hosts
from train.errors import RunError
from train.user_code import Trust, UserCode, check_arguments

Callback = Callable[[int, dict[str, Any]], object]


class Callbacks:
    """Holds the callbacks of a run. Every process must make one and call it, but only the first runs them.

    A callback's file is neither copied nor checked for edits, as it has no part in the weights.

    Args:
        config: Its field `callbacks` has import paths.
        trust: Whether those may be imported.
        functions: More callbacks, which come after those.
    """

    def __init__(self, config: ConfigDict, trust: Trust, functions: Sequence[Callback] = ()) -> None:
        paths = [config.callbacks] if isinstance(config.callbacks, str) else config.callbacks or ()
        with hosts.together():
            if not (isinstance(functions, Sequence) and all(map(callable, functions))):
                raise ValueError(
                    f"callbacks must be a list of functions of (step, metrics), not {functions!r}. An import "
                    "path goes in config.callbacks."
                )
            imported = [_import_callback(path, trust) for path in paths]
        self._functions = [*imported, *functions]
        self._are_any = hosts.gather(bool(self._functions))[0]

    def __call__(self, step: int, metrics: Mapping[str, Any]) -> bool:
        """Calls every callback, and returns whether any of them has returned True."""

        def call_all() -> bool:
            results = [function(step, dict(metrics)) for function in self._functions]
            return any(map(_is_true, results))

        return self._are_any and hosts.from_first(call_all)


def _import_callback(path: str, trust: Trust) -> Callback:
    if "," in path.partition(":")[2]:
        raise ValueError('Write several callbacks as a tuple: --config.callbacks=\'("a.py:f", "b.py:g")\'')
    if not trust.allows("callbacks"):
        raise RunError(
            f"The run has the callback {path}, so resuming it would run that code. If you trust this "
            "workdir, add --trust_code. To go on without it, add --config.callbacks='()'."
        )
    function = UserCode(trust).resolve("callbacks", path)
    if isinstance(function, type):
        raise ValueError(f"The callback {path} is a class. Name a function, or an instance of that class.")
    check_arguments(path, function, ["step", "metrics"])
    return function


def _is_true(result: Any) -> bool:
    """Accepts NumPy's and JAX's True too, but no other value, such as the count that a `write` returns."""
    return result is True or (getattr(result, "dtype", None) == np.bool_ and bool(result))
