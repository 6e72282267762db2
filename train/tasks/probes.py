"""Fits linear probes, which measure how well a linear classifier can read a label from fixed features."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from train import hosts
from train.tasks.base import Batch

_ITERATIONS = 100
_WEIGHT_DECAY = 1e-5


class Probe(NamedTuple):
    """A linear layer."""

    kernel: jax.Array
    bias: jax.Array

    def logits(self, features: jax.Array) -> jax.Array:
        # L-BFGS compares losses that differ by less than an accelerator's default products round off.
        return jnp.matmul(features, self.kernel, precision="highest") + self.bias


@functools.partial(jax.jit, static_argnames=("num_classes", "errors"))
def fit_probe(
    features: jax.Array,
    labels: jax.Array,
    mask: jax.Array,
    num_classes: int,
    errors: Callable[[jax.Array, jax.Array], Any] = optax.softmax_cross_entropy_with_integer_labels,
    weight_decay: float = _WEIGHT_DECAY,
) -> Probe:
    """Minimises the mean of `errors` over the rows that `mask` marks, by L-BFGS on standardized features."""
    features, labels, mask = hosts.split((features, labels, mask))
    rows = mask[:, None]
    mean = features.mean(axis=0, where=rows)
    std = features.std(axis=0, where=rows) + 1e-6
    standardized = (features - mean) / std
    solver = optax.lbfgs()

    def loss(probe: Probe) -> jax.Array:
        mean_error = errors(probe.logits(standardized), labels).mean(where=mask)
        return mean_error + weight_decay * (probe.kernel**2).sum()

    def improve(_: int, carry: tuple[Probe, optax.OptState]) -> tuple[Probe, optax.OptState]:
        probe, state = carry
        value, gradient = optax.value_and_grad_from_state(loss)(probe, state=state)
        updates, state = solver.update(gradient, state, probe, value=value, grad=gradient, value_fn=loss)
        return optax.apply_updates(probe, updates), state

    start = Probe(jnp.zeros((features.shape[1], num_classes)), jnp.zeros(num_classes))
    probe, _ = jax.lax.fori_loop(0, _ITERATIONS, improve, (start, solver.init(start)))
    return hosts.whole(Probe(probe.kernel / std[:, None], probe.logits(-mean / std)))


def collect_features(
    encode: Callable[[Batch], Batch], batches: Iterable[Batch], max_batches: int | None = None
) -> Batch:
    """Encodes batches, and concatenates the results on the host.

    For a probe, `encode` must return a batch's features as "z", with its "mask" and its targets.
    """
    parts = [encode(batch) for batch in itertools.islice(batches, max_batches)]
    return jax.tree.map(lambda *rows: np.concatenate(rows), *hosts.to_host(parts))


def fit_classifier(rows: Batch, target: str, num_classes: Any) -> Probe:
    """Fits a probe that predicts the field `target` of what `collect_features` returned."""
    return jax.device_get(fit_probe(rows["z"], rows[target], rows["mask"], num_classes))


def accuracy(probe: Probe, rows: Batch, target: str) -> float:
    """Returns the share of real rows whose field `target` the probe predicts."""
    return float((probe.logits(rows["z"]).argmax(axis=-1) == rows[target]).mean(where=rows["mask"]))
