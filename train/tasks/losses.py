"""The losses of a model that answers for a whole image, each with its metrics and its form of answer."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from train.tasks.base import Batch, Scores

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
