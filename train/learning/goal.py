"""The validation metric by which `keep_best` chooses weights."""

import logging
import math
import re
from typing import NamedTuple

import numpy as np

from input_pipeline.support import unknown_name
from train.errors import RunError
from train.tasks.base import Scores, Task

# The words in a metric's name that tell which way is better.
_WORDS = {
    "min": {"loss", "error", "mse", "rmse", "mae", "kl", "drift", "distance", "perplexity"},
    "max": {"accuracy", "precision", "recall", "f1", "auc", "iou", "elbo", "psnr", "ssim"},
}
_TURNING = {"negative", "neg", "minus", "inverse", "inv"}

_log = logging.getLogger(__name__)


class Goal(NamedTuple):
    metric: str
    direction: str  # "min" or "max"

    def merit(self, scores: Scores) -> np.float32:
        """Higher is better."""
        numbers = [name for name, value in scores.items() if isinstance(value, float)]
        if self.metric not in numbers:
            raise unknown_name("validation metric for keep_best:", self.metric, numbers)
        if self.direction not in _WORDS:
            raise RunError(
                f"Say whether a low or a high {self.metric} is better: set config.keep_best to "
                f"min:{self.metric} or max:{self.metric}."
            )
        value = scores[self.metric] if self.direction == "max" else -scores[self.metric]
        return np.float32(-math.inf if math.isnan(value) else value)


def goal_of(task: Task) -> Goal | None:
    if not (wanted := task.config.get("keep_best")):
        return None
    if "validation" not in (splits := task.data.eval_splits):
        by_field = ", set config.splits.validation," if "splits" in task.config else ""
        raise RunError(
            "config.keep_best needs a validation split, as choosing by the test split would flatter its "
            f"score. Add a validation folder or file{by_field} or give the recipe one."
        )
    if "test" in splits and task.data.eval("test").source is task.data.eval("validation").source:
        _log.warning(
            "Warning: there is no test split, so the one that keep_best chooses by stands in for it, and "
            "its score is flattered."
        )
    direction, _, metric = (task.headline if wanted is True else wanted).rpartition(":")
    metric = metric.removeprefix("validation/")
    words = set(re.split(r"[\W_]", metric.lower()))
    told = [each for each in _WORDS if words & _WORDS[each] and not words & _TURNING]
    return Goal(metric, direction or (told[0] if len(told) == 1 else ""))
