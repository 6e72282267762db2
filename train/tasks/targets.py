"""Whether a recipe's labels are what a task's loss takes."""

import logging

import numpy as np

from input_pipeline.recipes import Recipe
from train.errors import RunError

_OWN_TASK = (
    "If they come from the wrong column, set --config.label. For another loss, write a task of your own: "
    "see docs/training.md."
)

_log = logging.getLogger(__name__)


def require_classes(data: Recipe, *, rows_too: bool = False, unlabelled_too: bool = False) -> None:
    """One class an example. `rows_too` also takes rows of shares that add up to 1, such as one-hot rows."""
    for split in ("train", *data.eval_splits):
        labels, where = data.eval(split).source.column("label"), f"The labels of the {split} split"
        if labels.ndim > 1 and labels.size > len(labels):
            if not (rows_too and _are_shares(labels)):
                kinds = "multi-hot or several targets" if rows_too else "rows"
                raise RunError(
                    f"{where} are {kinds}, of shape {labels.shape[1:]}, but this task takes one class "
                    f"an example. {_OWN_TASK}"
                )
        elif labels.dtype.kind == "f":
            raise RunError(
                f"{where} are {labels.dtype}, but this task takes classes. If they are classes, "
                f"convert them with astype(int). {_OWN_TASK}"
            )
        elif labels.dtype.kind == "i" and (least := labels.min()) < (-1 if unlabelled_too else 0):
            if split != "train" or least < -1 or not (labels == 0).any():
                raise RunError(
                    f"{where} include {least}, which cannot be scored. Number the classes from 0, and "
                    "leave out unlabelled examples with source.select."
                )
            _log.warning("Warning: %d training examples have the label -1, for none.", (labels == -1).sum())


def _are_shares(rows: np.ndarray) -> bool:
    return rows.ndim == 2 and bool((rows >= 0).all()) and np.allclose(rows.sum(axis=1), 1, atol=1e-2)
