"""What a run tells the person who watches it: lines in the log, and on a terminal a bar."""

import contextlib
import logging
from collections.abc import Mapping

from ml_collections import ConfigDict
from tqdm import tqdm

from train.learning.clock import Clock
from train.machines import waiting

_BAR = "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}, {remaining} left"

_log = logging.getLogger(__name__)


def bar(step: int, total: int) -> tqdm:
    """Its rate is the whole run's mean, so that the pauses to evaluate and save count too."""
    return waiting.bar(initial=step, total=total, bar_format=_BAR, smoothing=0)


def above_the_bar() -> contextlib.AbstractContextManager[None]:
    """For a block that logs."""
    return tqdm.external_write_mode(nolock=True)


def log_step(config: ConfigDict, step: int, values: Mapping[str, float], clock: Clock) -> None:
    _log.info(
        "step %d/%d  %s  %.0f examples/s  input_wait %.2f%%  %s left",
        step,
        config.num_steps,
        in_words({name: value for name, value in values.items() if name != "gradient_norm"}),
        clock.steps_per_second * config.batch_size,
        100 * clock.input_wait,
        clock.time_for(config.num_steps - step),
    )


def in_words(values: Mapping[str, float]) -> str:
    return "  ".join(f"{k} {v}" if isinstance(v, int) else f"{k} {v:.4f}" for k, v in values.items())
