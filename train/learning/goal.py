"""The validation metric by which `keep_best` chooses weights, and the splits that had no part in that."""

import logging
import math
import re
from typing import NamedTuple

import numpy as np

from input_pipeline.support import NAMES, count_shared, unknown_name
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
    if not (wanted := task.config.keep_best):
        return None
    if "validation" not in task.data.eval_splits:
        by_field = (
            ", set config.splits.validation,"
            if task.config.task == "classification" and task.config.dataset in NAMES
            else ""
        )
        raise RunError(
            "config.keep_best needs a validation split, as choosing by the test split would flatter its "
            f"score. Add a validation folder or file{by_field} or give the recipe one."
        )
    direction, _, metric = (task.headline if wanted is True else wanted).rpartition(":")
    metric = metric.removeprefix("validation/")
    words = set(re.split(r"[\W_]", metric.lower()))
    told = [each for each in _WORDS if words & _WORDS[each] and not words & _TURNING]
    return Goal(metric, direction or (told[0] if len(told) == 1 else ""))


def scored_splits(task: Task) -> tuple[str, ...]:
    """Returns the held-out splits, without a "test" whose examples helped to choose the weights."""
    splits = task.data.eval_splits
    if "test" not in splits:
        return splits
    test = task.data.eval("test").source
    shared = {"train": count_shared(task.data.train.source, test)}
    if task.config.keep_best and "validation" in splits:
        validation = task.data.eval("validation").source
        shared["validation"] = (
            len(test) if validation.digest == test.digest else count_shared(validation, test)
        )
    chooser = max(shared, key=shared.__getitem__)
    if not shared[chooser]:
        return splits
    _log.warning(
        "Warning: there will be no test score, as %d of its examples would be from the %s split, which "
        "chooses the weights. Give the data a test split of its own.",
        shared[chooser],
        chooser,
    )
    return tuple(split for split in splits if split != "test")
