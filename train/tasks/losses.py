"""What a recipe's labels are: which loss they call for, and whether a loss can take them."""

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

# The losses of a model that answers for a whole image, each with its metrics and its form of answer.


_MANY_CLASSES = 11  # from which top-5 is reported
_LINES_OF_CAPTION = 3


@dataclasses.dataclass(eq=False)
class Loss(abc.ABC):
    outputs: int
    answers: ClassVar[str]
    headline: ClassVar[str]

    @abc.abstractmethod
    def targets(self, labels: Any) -> jax.Array:
        """A float32 row for each example, which a perfect answer would equal."""

    @abc.abstractmethod
    def score(self, outputs: jax.Array, labels: jax.Array, smoothing: float) -> Batch: ...

    @abc.abstractmethod
    def answer(self, outputs: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def caption(self, answer: np.ndarray, target: np.ndarray, names: Sequence[str]) -> str: ...

    def summarize(self, rows: dict[str, np.ndarray]) -> Scores:
        return {}


@dataclasses.dataclass(eq=False)
class _OverClasses(Loss):
    of_classes: bool  # whether each example has one class

    def targets(self, labels: Any) -> jax.Array:
        if labels.shape[1:] == (self.outputs,) or not self.of_classes:
            return jnp.asarray(labels, jnp.float32).reshape(len(labels), -1)
        return jax.nn.one_hot(labels.reshape(-1).astype(jnp.int32), self.outputs)

    def _hits(self, logits: jax.Array, targets: jax.Array) -> Batch:
        truth, guess = jnp.where(targets.any(axis=-1), targets.argmax(axis=-1), -1), logits.argmax(axis=-1)
        hits = {"accuracy": (guess == truth).astype(jnp.float32), "truth": truth, "guess": guess}
        if self.outputs >= _MANY_CLASSES:
            places = jnp.arange(self.outputs) - truth[:, None]
            own = jnp.where(places == 0, logits, 0).sum(axis=-1, keepdims=True)
            ahead = jnp.where(places < 0, logits >= own, logits > own).sum(axis=-1)  # ties go as in argmax
            is_scored = (truth >= 0) & ~jnp.isnan(own[:, 0])
            hits["top5_accuracy"] = ((ahead < 5) & is_scored).astype(jnp.float32)
        return hits


class Softmax(_OverClasses):
    answers, headline = "class", "accuracy"

    def score(self, outputs: jax.Array, labels: jax.Array, smoothing: float) -> Batch:
        targets = self.targets(labels)
        # A row with no label keeps its zeros, and so has no loss.
        smooth = jnp.where(targets.any(axis=-1, keepdims=True), optax.smooth_labels(targets, smoothing), 0)
        return {"loss": optax.softmax_cross_entropy(outputs, smooth), **self._hits(outputs, targets)}

    def answer(self, outputs: jax.Array) -> jax.Array:
        return jax.nn.softmax(outputs)

    def caption(self, answer: np.ndarray, target: np.ndarray, names: Sequence[str]) -> str:
        guess, truth = names[int(answer.argmax())], names[int(target.argmax())]
        return guess if guess == truth else f"NOT {guess}\nbut {truth}"


class Sigmoid(_OverClasses):
    answers, headline = "classes", "mean_average_precision"

    def score(self, outputs: jax.Array, labels: jax.Array, smoothing: float) -> Batch:
        targets = self.targets(labels)
        loss = optax.sigmoid_binary_cross_entropy(outputs, targets).sum(axis=-1)
        values = {"loss": loss, "_logits": outputs, "_applies": targets >= 0.5}
        if self.of_classes:
            return values | self._hits(outputs, targets) | {"loss": loss * targets.any(axis=-1)}
        return values

    def summarize(self, rows: dict[str, np.ndarray]) -> Scores:
        return {self.headline: mean_average_precision(rows["_logits"], rows["_applies"])}

    def answer(self, outputs: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(outputs)

    def caption(self, answer: np.ndarray, target: np.ndarray, names: Sequence[str]) -> str:
        marks = {(True, True): "", (True, False): "NOT ", (False, True): "missed "}
        pairs = ((n, (answer[n] >= 0.5, target[n] >= 0.5)) for n in np.argsort(-answer - target))
        return "\n".join([marks[pair] + names[n] for n, pair in pairs if any(pair)][:_LINES_OF_CAPTION])


@dataclasses.dataclass(eq=False)
class MeanSquared(Loss):
    """The model learns standardized targets, so that one learning rate suits any unit."""

    mean: Sequence[float]
    spread: Sequence[float]
    class_values: Sequence[float] | None
    answers, headline = "values", "mean_absolute_error"

    def targets(self, labels: Any) -> jax.Array:
        rows, values = jnp.asarray(labels).reshape(len(labels), -1), self.class_values
        if rows.shape[1] != self.outputs:  # the recipe has made whole numbers one-hot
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
        return "\n".join(lines[:_LINES_OF_CAPTION])


LOSSES: dict[str, Any] = {"softmax": Softmax, "sigmoid": Sigmoid, "mse": MeanSquared}


def mean_average_precision(scores: np.ndarray, applies: np.ndarray) -> float:
    """Over the classes that apply to any example. Equal scores share a rank, so a constant gets the prior."""
    precisions = []
    for column in np.flatnonzero(applies.any(axis=0)):
        everyone, positives = np.sort(-scores[:, column]), np.sort(-scores[applies[:, column], column])
        found, ranks = (np.searchsorted(each, positives, "right") for each in (positives, everyone))
        precisions.append((found / ranks).mean())
    return float(np.mean(precisions)) if precisions else float("nan")


# What a recipe's labels are: which loss they call for, and whether a loss can take them.


_WRONG_COLUMN = "If they come from the wrong column, set --config.label."
_WORDS = "USTO"
_FEW_VALUES = 20  # floats that take no more whole values may well be classes
_COLUMN_OF_CLASSES = re.compile(r"(.*[\W_])?(label|class|cls|category)(e?s|_?id|_?idx|_?index)?|targets?|y")

_log = logging.getLogger(__name__)


def study(
    data: Recipe, loss: str | None, column: str | None = None, *, strict: bool = True
) -> dict[str, Any]:
    """Returns the name of the "loss", chosen from the labels unless given, and the arguments to make it with.

    `column` is the labels' column, if they are from a table.
    With `strict`, labels that could mean two things, or that do not suit the loss, raise a RunError. A run
    that has started is not `strict`.
    """
    splits = _labels(data)
    train, count = splits["train"], data.info.num_classes
    for split, labels in splits.items():
        if labels.ndim > 2:
            raise RunError(
                f"The labels of the {split} split have shape {labels.shape[1:]}, but this task takes one "
                "value or one row an example. Flatten them, or write a task: see docs/extending.md."
            )
        if labels.dtype.kind == "f" and len(rows := np.argwhere(~np.isfinite(labels))):
            raise RunError(
                f"The label of example {rows[0][0]} in the {split} split is not finite. Correct it, or leave "
                "that example out with source.select."
            )
    if not loss:
        if strict and (doubt := _ambiguity(data, np.concatenate(list(splits.values())), column)):
            raise RunError(f"{doubt} {_WRONG_COLUMN}")
        loss = _chosen(list(splits.values()))
    if loss == "mse":
        for split, labels in splits.items():
            if strict and _are_classes(labels) and labels.dtype.kind == "i" and labels.min() == -1:
                raise RunError(
                    f"{(labels == -1).sum()} label(s) of the {split} split are empty or -1, which means no "
                    "label, so the mse loss has no value for them. Fill in or remove those rows. If -1 is a "
                    "real value, add 1 to every value."
                )
        return {"loss": loss, **_scales(data, train)}
    for split, labels in splits.items():
        if strict and (fault := _misfit(labels, loss)):
            raise RunError(
                f"The labels of the {split} split {fault}, which the {loss} loss cannot take. Leave "
                f"config.loss unset to have one chosen. {_WRONG_COLUMN}"
            )
        if _are_classes(labels) or (loss == "softmax" and labels.ndim == 1):
            _require_numbered(labels, split, least=0)
    if train.ndim == 1 and train.dtype.kind == "f":
        count = 1 if loss == "sigmoid" else max(int(labels.max()) for labels in splits.values()) + 1
    elif train.ndim == 2:
        count = train.shape[1]
    if strict and loss == "softmax" and count == 1:
        raise RunError(
            f"{data.info.name} has only one class, so any model would score 100%. Give each class a folder, "
            "or name a list's column with --config.label."
        )
    return {"loss": loss, "outputs": count, "of_classes": loss == "softmax" or _are_classes(train)}


def require_classes(data: Recipe, *, unlabelled_too: bool = False) -> None:
    """For a task that takes one class an example, and nothing else."""
    for split, labels in _labels(data).items():
        if not _are_classes(labels):
            form = f"rows of shape {labels.shape[1:]}" if labels.ndim > 1 else labels.dtype
            raise RunError(
                f"The labels of the {split} split are {form}, but this task takes one class an example. "
                f"If they are classes, convert them to integers. {_WRONG_COLUMN}"
            )
        _require_numbered(labels, split, least=-1 if unlabelled_too else 0)


def _labels(data: Recipe) -> dict[str, np.ndarray]:
    """Each split's. A column of width one counts as bare values."""
    columns = {split: data.eval(split).source.column("label") for split in ("train", *data.eval_splits)}
    return {split: each[:, 0] if each.shape[1:] == (1,) else each for split, each in columns.items()}


def _are_classes(labels: np.ndarray) -> bool:
    return labels.ndim == 1 and labels.dtype.kind != "f"


def _are_shares(rows: np.ndarray) -> bool:
    return bool((rows >= 0).all()) and np.allclose(rows.sum(axis=1), 1, atol=1e-2)


def _ambiguity(data: Recipe, labels: np.ndarray, column: str | None) -> str | None:
    """Says why the labels of all splits together could be either classes or amounts, if they could."""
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
        is_binary, values_repeat = np.isin(values, (0, 1)).all(), 2 * len(values) <= len(labels)
        is_named_so = not column or bool(_COLUMN_OF_CLASSES.fullmatch(column.strip().lower()))
        is_clear = bool(is_binary) or (counts_from_0 and values_repeat and is_named_so)
    if is_clear:
        return None
    return (
        f"The labels{f' in {column!r}' if column else ''} are {len(values)} different whole numbers from "
        f"{labels.min():g} to {labels.max():g}, which could be classes or amounts. Set --config.loss=softmax "
        "for classes, or --config.loss=mse for amounts such as ages."
    )


def _chosen(splits: list[np.ndarray]) -> str:
    train = splits[0]
    if _are_classes(train):
        form, loss = "classes", "softmax"
    elif train.ndim == 2 and all(map(_are_shares, splits)):
        form, loss = "rows that add up to 1", "softmax"
    elif train.ndim == 2 and all(((labels == 0) | (labels == 1)).all() for labels in splits):
        form, loss = "rows of 0 and 1", "sigmoid"
    else:
        form, loss = "floats" if train.ndim == 1 else "rows of values", "mse"
    _log.info("The labels are %s, so the loss is %s.", form, loss)
    return loss


def _misfit(labels: np.ndarray, loss: str) -> str | None:
    if _are_classes(labels):
        return None
    if loss == "sigmoid":
        return None if ((labels >= 0) & (labels <= 1)).all() else "reach outside 0 to 1"
    if labels.ndim == 2:
        return None if _are_shares(labels) else "are rows that do not add up to 1"
    return None if (labels % 1 == 0).all() else "are not whole numbers"


def _require_numbered(labels: np.ndarray, split: str, *, least: int) -> None:
    if labels.dtype.kind not in "if" or (found := labels.min()) >= least:
        return
    if split != "train" or found < -1 or not (labels == 0).any():
        raise RunError(
            f"The labels of the {split} split include {found}, which cannot be scored. Number the classes "
            "from 0, and leave out unlabelled examples with source.select."
        )
    _log.warning("Warning: %d training examples have the label -1, for none.", (labels == -1).sum())


def _scales(data: Recipe, train: np.ndarray) -> dict[str, Any]:
    """Each target's mean and spread. Classes that have names, such as folders, count as what those say."""
    values = None
    if _are_classes(train) and (names := data.info.label_names.get("label")):
        try:
            values = np.array(list(names), float)
        except ValueError:
            raise RunError(
                f"The mse loss needs numbers, but the labels are classes such as {names[0]!r}. "
                f"Leave config.loss unset. {_WRONG_COLUMN}"
            ) from None
        train = train if train.dtype.kind in _WORDS else values[train.astype(int)]
    rows = train.astype(float).reshape(len(train), -1)
    spread = rows.std(axis=0)
    return {
        "outputs": rows.shape[1],
        "mean": rows.mean(axis=0).tolist(),
        "spread": np.where(spread > 0, spread, 1).tolist(),
        "class_values": None if values is None else values.tolist(),
    }
