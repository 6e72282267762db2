"""Callbacks and writers receive a run's metrics while it trains.

A callback is a function of `(step, metrics)`. Pass it to `train_and_evaluate`, or put its import path in
`config.callbacks`. On the command line, write `--config.callbacks=track.py:log` for one callback, and
`--config.callbacks='("track.py:log", "track.py:stop")'` for several.

`metrics` is a dict of numbers. It holds only the values that are new at that step, so read it with `get`.

| When | Keys |
|---|---|
| Every `log_every` steps | `train/NAME`, `learning_rate`, `examples_per_second`, `input_wait` |
| Every `eval_every` steps | `validation/NAME` |
| In a final call, after the run has ended | `results/SPLIT/NAME`, which are the scores in `results.json` |

The last step reports the training and validation metrics too. Without `keep_best`, its validation metrics
arrive in the final call.

**Ending a run.** If a callback returns `True`, the run ends. It is saved and scored as if that were its last
step. Any other return value is ignored. If a callback raises an exception, the run saves a checkpoint and
then stops with that exception.

```python
def stop_when_good(step, metrics):
    return metrics.get("validation/accuracy", 0) > 0.98
```

To continue a run that a callback ended, run it again. The callbacks first receive the same metrics again, and
the run continues unless one of them returns `True` again.

**Writers.** A writer is an object with the methods `write_hparams`, `write_scalars`, `write_images` and
`flush`, such as any of CLU's `MetricWriter`s. Pass writers to `train_and_evaluate`. They receive the config
and every picture as well as the metrics, and they are left open for you to close. Note that
`clu.metric_writers` imports TensorFlow.

**Resuming.** A resumed run repeats the steps since its checkpoint, and sends their metrics again. A finished
run sends nothing. `config.callbacks` and the files that it names can change between runs. If you resume with
`--workdir` alone, add `--trust_code` to run the saved callbacks, or `--config.callbacks='()'` to drop them.

**Several hosts.** Callbacks and writers run only on process 0. If a callback ends the run, all processes stop
together.
"""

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

    A callback's file is neither copied nor checked for edits, as it does not affect the weights.

    Args:
        config: The run's config, whose field `callbacks` has import paths.
        trust: Whether those paths may be imported.
        functions: More callbacks, which are called after the config's.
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
        self._has_callbacks = hosts.gather(bool(self._functions))[0]

    def __call__(self, step: int, metrics: Mapping[str, Any]) -> bool:
        """Calls every callback, and returns whether any of them has returned True."""

        def call_all() -> bool:
            results = [function(step, dict(metrics)) for function in self._functions]
            return any(map(_is_true, results))

        return self._has_callbacks and hosts.from_first(call_all)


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
