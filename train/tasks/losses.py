"""In the `classification`, `transfer` and `lra` tasks, the form of the labels chooses the loss.

Set `config.loss` to choose it yourself.

| Labels | `loss` | Main metric | Predictions |
|---|---|---|---|
| Classes, or rows that sum to 1 | `softmax` | `accuracy` | Probabilities that sum to 1 |
| Other rows of 0 and 1 | `sigmoid` | `mean_average_precision` | A probability for each class |
| Floats, or rows of other values | `mse` | `mean_absolute_error` | Values in the labels' unit |

**Classes.** With more than 10 classes, `top5_accuracy` is reported too. `mean_average_precision` is the mean
over the classes that occur in the split. If `sigmoid` is used on class labels, the accuracies are reported as
well.

**Regression.** The `mse` loss is computed on targets that are standardized with the mean and standard
deviation of the training split, so one learning rate suits any unit. `mean_absolute_error` is in the labels'
own unit. With several targets it is their mean, and `target_errors` has the error of each. If the targets
have different units, `keep_best=loss` weighs them equally. A target is named after its column, or by
`class_names`.

Turn off any augmentation that would change the target, such as `augment.flip` when the target is an angle.

**Ambiguous labels.** Integers could be classes or quantities, so they need `loss=softmax` or `loss=mse`. They
are taken as classes without it only in these cases:

- They have names, from folders, from the data set or from `class_names`.
- They are all 0 or 1.
- They run from 0 without a gap, and each occurs at least twice on average. In a table, the column must also
  have a name such as `label`, `fine_label`, `class_id`, `category` or `target`.

Rows of -1, 0 and 1 also need `loss`. So do floats that are all whole numbers, if they take at most 20 values
or run from 0 without a gap.

**Missing labels.** Among integer labels, -1 or an empty cell means that the example has no label. In the
training split, such an example adds nothing to a classification loss, and the run warns about it. It is
rejected in a held-out split, and by `mse`. A label that is NaN or infinite is always rejected.
"""

import abc
import dataclasses
import logging
import re
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from input_pipeline.recipes import Recipe
from train.errors import RunError
from train.tasks.base import Batch, Scores

_MIN_CLASSES_FOR_TOP_5 = 11
_MAX_CAPTION_LINES = 3
_TEXT_DTYPES = "USTO"
_FEW_VALUES = 20  # Floats that take at most this many whole values may well be classes.
_CLASS_COLUMN_NAME = re.compile(r"(.*[\W_])?(label|class|cls|category)(e?s|_?id|_?idx|_?index)?|targets?|y")
_WRONG_COLUMN = "If they come from the wrong column, set --config.label."

_log = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class Loss(abc.ABC):
    """A loss, with its metrics and the form of its predictions. A workdir stores its fields by name.

    Attributes:
        outputs: The number of outputs that the model has.
        answers: As for `Task`.
        headline: As for `Task`.
    """

    outputs: int
    answers: ClassVar[str]
    headline: ClassVar[str]

    @abc.abstractmethod
    def targets(self, labels: Any) -> jax.Array:
        """Returns a float32 row for each example, which a perfect answer would equal."""

    @abc.abstractmethod
    def score(self, outputs: jax.Array, labels: jax.Array, smoothing: float) -> Batch:
        """Returns each example's loss and metrics, as `Task.score` does."""

    @abc.abstractmethod
    def answer(self, outputs: jax.Array) -> jax.Array:
        """Turns the model's outputs into predictions."""

    @abc.abstractmethod
    def caption(self, answer: np.ndarray, target: np.ndarray, names: Sequence[str]) -> str:
        """Returns the text that compares one example's answer with its target, for a picture."""

    def summarize(self, rows: dict[str, np.ndarray]) -> Scores:
        """Returns the metrics of a whole split, as `Task.summarize` does."""
        return {}


@dataclasses.dataclass(eq=False)
class _ClassLoss(Loss):
    of_classes: bool  # Whether each example has exactly one class.

    def targets(self, labels: Any) -> jax.Array:
        if labels.shape[1:] == (self.outputs,) or not self.of_classes:
            return jnp.asarray(labels, jnp.float32).reshape(len(labels), -1)
        return jax.nn.one_hot(labels.reshape(-1).astype(jnp.int32), self.outputs)

    def _accuracies(self, logits: jax.Array, targets: jax.Array) -> Batch:
        truth = jnp.where(targets.any(axis=-1), targets.argmax(axis=-1), -1)
        guess = logits.argmax(axis=-1)
        hits = {"accuracy": (guess == truth).astype(jnp.float32), "truth": truth, "guess": guess}
        if self.outputs >= _MIN_CLASSES_FOR_TOP_5:
            offsets = jnp.arange(self.outputs) - truth[:, None]
            true_logit = jnp.where(offsets == 0, logits, 0).sum(axis=-1, keepdims=True)
            # A tie goes to the lower class, as it does in argmax.
            rank = jnp.where(offsets < 0, logits >= true_logit, logits > true_logit).sum(axis=-1)
            is_scored = (truth >= 0) & ~jnp.isnan(true_logit[:, 0])
            hits["top5_accuracy"] = ((rank < 5) & is_scored).astype(jnp.float32)
        return hits


class Softmax(_ClassLoss):
    """Cross-entropy, for one class per example or for rows that sum to 1."""

    answers = "class"
    headline = "accuracy"

    def score(self, outputs: jax.Array, labels: jax.Array, smoothing: float) -> Batch:
        targets = self.targets(labels)
        # A row with no label keeps its zeros, and so has no loss.
        smooth = jnp.where(targets.any(axis=-1, keepdims=True), optax.smooth_labels(targets, smoothing), 0)
        return {"loss": optax.softmax_cross_entropy(outputs, smooth), **self._accuracies(outputs, targets)}

    def answer(self, outputs: jax.Array) -> jax.Array:
        return jax.nn.softmax(outputs)

    def caption(self, answer: np.ndarray, target: np.ndarray, names: Sequence[str]) -> str:
        guess, truth = names[int(answer.argmax())], names[int(target.argmax())]
        return guess if guess == truth else f"NOT {guess}\nbut {truth}"


class Sigmoid(_ClassLoss):
    """Binary cross-entropy for each class, where any number of classes may apply."""

    answers = "classes"
    headline = "mean_average_precision"

    def score(self, outputs: jax.Array, labels: jax.Array, smoothing: float) -> Batch:
        targets = self.targets(labels)
        loss = optax.sigmoid_binary_cross_entropy(outputs, targets).sum(axis=-1)
        values = {"loss": loss, "_logits": outputs, "_applies": targets >= 0.5}
        if self.of_classes:
            return values | self._accuracies(outputs, targets) | {"loss": loss * targets.any(axis=-1)}
        return values

    def summarize(self, rows: dict[str, np.ndarray]) -> Scores:
        return {self.headline: mean_average_precision(rows["_logits"], rows["_applies"])}

    def answer(self, outputs: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(outputs)

    def caption(self, answer: np.ndarray, target: np.ndarray, names: Sequence[str]) -> str:
        lines = []
        for index in np.argsort(-answer - target):
            applies = target[index] >= 0.5
            if answer[index] >= 0.5:
                lines.append(names[index] if applies else f"NOT {names[index]}")
            elif applies:
                lines.append(f"missed {names[index]}")
        return "\n".join(lines[:_MAX_CAPTION_LINES])


@dataclasses.dataclass(eq=False)
class MeanSquared(Loss):
    """Mean squared error on standardized targets, so that one learning rate suits any unit.

    Attributes:
        mean: Each target's mean over the train split.
        spread: Each target's standard deviation.
        class_values: The value of each class, where the labels are classes whose names are numbers.
    """

    mean: Sequence[float]
    spread: Sequence[float]
    class_values: Sequence[float] | None
    answers = "values"
    headline = "mean_absolute_error"

    def targets(self, labels: Any) -> jax.Array:
        rows = jnp.asarray(labels).reshape(len(labels), -1)
        values = self.class_values
        if rows.shape[1] != self.outputs:  # The recipe has made whole numbers one-hot.
            return (rows * jnp.array(values or range(rows.shape[1]))).sum(axis=-1, keepdims=True)
        return jnp.array(values)[rows.astype(jnp.int32)] if values else rows.astype(jnp.float32)

    def score(self, outputs: jax.Array, labels: jax.Array, smoothing: float) -> Batch:
        errors = self.answer(outputs) - self.targets(labels)
        return {
            "loss": ((errors / jnp.array(self.spread)) ** 2).mean(axis=-1),
            self.headline: jnp.abs(errors).mean(axis=-1),
            "_errors": jnp.abs(errors),
        }

    def summarize(self, rows: dict[str, np.ndarray]) -> Scores:
        return {"target_errors": rows["_errors"].mean(axis=0, dtype=float)} if self.outputs > 1 else {}

    def answer(self, outputs: jax.Array) -> jax.Array:
        return jnp.array(self.mean) + jnp.array(self.spread) * outputs

    def caption(self, answer: np.ndarray, target: np.ndarray, names: Sequence[str]) -> str:
        lines = [f"{guess:.3g} for {truth:.3g}" for guess, truth in zip(answer, target, strict=True)]
        return "\n".join(lines[:_MAX_CAPTION_LINES])


LOSSES: dict[str, Any] = {"softmax": Softmax, "sigmoid": Sigmoid, "mse": MeanSquared}


def mean_average_precision(scores: np.ndarray, applies: np.ndarray) -> float:
    """Returns the mean of the average precisions of the classes that apply to any example.

    Equal scores share a rank, so a constant score gets the class's frequency.
    """
    precisions = []
    for column in np.flatnonzero(applies.any(axis=0)):
        all_scores = np.sort(-scores[:, column])
        positives = np.sort(-scores[applies[:, column], column])
        true_positives = np.searchsorted(positives, positives, "right")
        ranks = np.searchsorted(all_scores, positives, "right")
        precisions.append((true_positives / ranks).mean())
    return float(np.mean(precisions)) if precisions else float("nan")


def choose_loss(
    data: Recipe, loss: str | None, column: str | None = None, *, strict: bool = True
) -> dict[str, Any]:
    """Chooses a loss from the labels unless one is given, and checks that the labels suit it.

    Args:
        data: The recipe whose labels are examined.
        loss: A key of `LOSSES`, or None to have one chosen.
        column: The labels' column, if they are from a table.
        strict: Whether to refuse labels that could mean two things, or that do not suit the loss. A run that
            has started is not strict.

    Returns:
        The loss's name under "loss", beside the arguments of its class.

    Raises:
        RunError: If the labels cannot be used.
    """
    splits = _labels(data)
    train = splits["train"]
    _check_shapes_and_values(splits)
    if not loss:
        ambiguity = _ambiguity(data, np.concatenate(list(splits.values())), column) if strict else None
        if ambiguity:
            raise RunError(f"{ambiguity} {_WRONG_COLUMN}")
        loss = _default_loss(list(splits.values()))
    if loss == "mse":
        if strict:
            _check_none_missing(splits)
        return {"loss": loss, **_regression_arguments(data, train)}
    for split, labels in splits.items():
        mismatch = _mismatch(labels, loss) if strict else None
        if mismatch:
            raise RunError(
                f"The labels of the {split} split {mismatch}, which the {loss} loss cannot take. Leave "
                f"config.loss unset to have one chosen. {_WRONG_COLUMN}"
            )
        if _are_classes(labels) or (loss == "softmax" and labels.ndim == 1):
            _require_numbered(labels, split, least=0)
    count = data.info.num_classes
    if train.ndim == 1 and train.dtype.kind == "f":
        count = 1 if loss == "sigmoid" else max(int(labels.max()) for labels in splits.values()) + 1
    elif train.ndim == 2:
        count = train.shape[1]
    if strict and loss == "softmax" and count == 1:
        raise RunError(
            f"{data.info.name} has only one class, so any model would score 100%. Give each class a folder, "
            "or name a table's column with --config.label."
        )
    return {"loss": loss, "outputs": count, "of_classes": loss == "softmax" or _are_classes(train)}


def _check_shapes_and_values(splits: dict[str, np.ndarray]) -> None:
    for split, labels in splits.items():
        if labels.ndim > 2:
            raise RunError(
                f"The labels of the {split} split have shape {labels.shape[1:]}, but this task takes one "
                "value or one row per example. Flatten them, or write a task: see docs/guides/own-model.md."
            )
        if labels.dtype.kind == "f" and not np.isfinite(labels).all():
            example = np.argwhere(~np.isfinite(labels))[0][0]
            raise RunError(
                f"The label of example {example} in the {split} split is not finite. Correct it, or leave "
                "that example out with source.select."
            )


def _check_none_missing(splits: dict[str, np.ndarray]) -> None:
    for split, labels in splits.items():
        if _are_classes(labels) and labels.dtype.kind == "i" and labels.min() == -1:
            raise RunError(
                f"{(labels == -1).sum()} label(s) of the {split} split are empty or -1, which means no "
                "label, so the mse loss has no value for them. Fill in or remove those rows. If -1 is a "
                "real value, add 1 to every value."
            )


def require_classes(data: Recipe, *, allow_unlabelled: bool = False) -> None:
    """Raises a RunError unless each example has one class, or with `allow_unlabelled` the label -1."""
    for split, labels in _labels(data).items():
        if not _are_classes(labels):
            form = f"rows of shape {labels.shape[1:]}" if labels.ndim > 1 else labels.dtype
            raise RunError(
                f"The labels of the {split} split are {form}, but this task takes one class per example. "
                f"If they are classes, convert them to integers. {_WRONG_COLUMN}"
            )
        _require_numbered(labels, split, least=-1 if allow_unlabelled else 0)


def _labels(data: Recipe) -> dict[str, np.ndarray]:
    """Returns each split's labels. A column of width one counts as one value for each example."""
    columns = {split: data.eval(split).source.column("label") for split in ("train", *data.eval_splits)}
    return {split: each[:, 0] if each.shape[1:] == (1,) else each for split, each in columns.items()}


def _are_classes(labels: np.ndarray) -> bool:
    return labels.ndim == 1 and labels.dtype.kind != "f"


def _are_probabilities(rows: np.ndarray) -> bool:
    return bool((rows >= 0).all()) and np.allclose(rows.sum(axis=1), 1, atol=1e-2)


def _ambiguity(data: Recipe, labels: np.ndarray, column: str | None) -> str | None:
    """Returns why the labels of all splits could be either classes or quantities, or None if it is clear."""
    if labels.ndim == 2:
        if labels.min() == -1 and np.isin(labels, (-1, 0, 1)).all():
            return (
                "The labels are rows of -1, 0 and 1. If they are amounts, set --config.loss=mse. If they say "
                "which classes apply, write 0 for -1."
            )
        return None
    if labels.dtype.kind not in "iuf" or (labels % 1 != 0).any():
        return None
    if labels.dtype.kind != "f" and "label" in data.info.label_names:
        return None
    values = np.unique(labels[labels != -1])
    counts_from_0 = np.array_equal(values, np.arange(len(values)))
    if labels.dtype.kind == "f":
        is_clear = len(values) > _FEW_VALUES and not counts_from_0
    else:
        is_binary = bool(np.isin(values, (0, 1)).all())
        values_repeat = 2 * len(values) <= len(labels)
        is_named_as_classes = not column or bool(_CLASS_COLUMN_NAME.fullmatch(column.strip().lower()))
        is_clear = is_binary or (counts_from_0 and values_repeat and is_named_as_classes)
    if is_clear:
        return None
    where = f" in {column!r}" if column else ""
    return (
        f"The labels{where} are {len(values)} different whole numbers from "
        f"{labels.min():g} to {labels.max():g}, which could be classes or amounts. Set --config.loss=softmax "
        "for classes, or --config.loss=mse for amounts such as ages."
    )


def _default_loss(splits: list[np.ndarray]) -> str:
    train = splits[0]
    if _are_classes(train):
        form, loss = "classes", "softmax"
    elif train.ndim == 2 and all(map(_are_probabilities, splits)):
        form, loss = "rows that add up to 1", "softmax"
    elif train.ndim == 2 and all(((labels == 0) | (labels == 1)).all() for labels in splits):
        form, loss = "rows of 0 and 1", "sigmoid"
    else:
        form, loss = "floats" if train.ndim == 1 else "rows of values", "mse"
    _log.info("The labels are %s, so the loss is %s.", form, loss)
    return loss


def _mismatch(labels: np.ndarray, loss: str) -> str | None:
    """Returns why the softmax or sigmoid loss cannot take these labels, or None if it can."""
    if _are_classes(labels):
        return None
    if loss == "sigmoid":
        return None if ((labels >= 0) & (labels <= 1)).all() else "reach outside 0 to 1"
    if labels.ndim == 2:
        return None if _are_probabilities(labels) else "are rows that do not add up to 1"
    return None if (labels % 1 == 0).all() else "are not whole numbers"


def _require_numbered(labels: np.ndarray, split: str, *, least: int) -> None:
    """Refuses labels below `least`. In the train split, -1 beside a class 0 only gets a warning."""
    if labels.dtype.kind not in "if" or labels.min() >= least:
        return
    lowest = labels.min()
    if split != "train" or lowest < -1 or not (labels == 0).any():
        raise RunError(
            f"The labels of the {split} split include {lowest}, which cannot be scored. Number the classes "
            "from 0, and leave out unlabelled examples with source.select."
        )
    _log.warning("Warning: %d training examples have the label -1, for none.", (labels == -1).sum())


def _regression_arguments(data: Recipe, train: np.ndarray) -> dict[str, Any]:
    """Returns the arguments of `MeanSquared`. A named class, such as a folder, has its name as its value."""
    values = None
    names = data.info.label_names.get("label")
    if _are_classes(train) and names:
        try:
            values = np.array(list(names), float)
        except ValueError:
            raise RunError(
                f"The mse loss needs numbers, but the labels are classes such as {names[0]!r}. "
                f"Leave config.loss unset. {_WRONG_COLUMN}"
            ) from None
        if train.dtype.kind not in _TEXT_DTYPES:
            train = values[train.astype(int)]
    rows = train.astype(float).reshape(len(train), -1)
    spread = rows.std(axis=0)
    return {
        "outputs": rows.shape[1],
        "mean": rows.mean(axis=0).tolist(),
        "spread": np.where(spread > 0, spread, 1).tolist(),
        "class_values": None if values is None else values.tolist(),
    }
