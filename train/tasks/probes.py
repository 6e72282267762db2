"""Linear probes: how much of a label a representation holds in plain sight."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from train import hosts as mesh
from train.tasks.base import Batch

_ITERATIONS, _WEIGHT_DECAY = 100, 1e-5


class Probe(NamedTuple):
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
    features, labels, mask = mesh.split((features, labels, mask))
    rows = mask[:, None]
    mean, spread = features.mean(axis=0, where=rows), features.std(axis=0, where=rows) + 1e-6
    standard, solver = (features - mean) / spread, optax.lbfgs()

    def loss(probe: Probe) -> jax.Array:
        mean_error = errors(probe.logits(standard), labels).mean(where=mask)
        return mean_error + weight_decay * (probe.kernel**2).sum()

    def improve(_: int, carry: tuple[Probe, optax.OptState]) -> tuple[Probe, optax.OptState]:
        probe, state = carry
        value, gradient = optax.value_and_grad_from_state(loss)(probe, state=state)
        updates, state = solver.update(gradient, state, probe, value=value, grad=gradient, value_fn=loss)
        return optax.apply_updates(probe, updates), state

    start = Probe(jnp.zeros((features.shape[1], num_classes)), jnp.zeros(num_classes))
    probe, _ = jax.lax.fori_loop(0, _ITERATIONS, improve, (start, solver.init(start)))
    return mesh.whole(Probe(probe.kernel / spread[:, None], probe.logits(-mean / spread)))


def collected(rows_of: Callable[[Batch], Batch], batches: Iterable[Batch], most: int | None = None) -> Batch:
    """On the host. `rows_of` gives a batch's features as "z", with its "mask" and its targets."""
    parts = list(map(rows_of, itertools.islice(batches, most)))
    return jax.tree.map(lambda *rows: np.concatenate(rows), *mesh.to_host(parts))


def fitted(rows: Batch, target: str, num_classes: Any) -> Probe:
    return jax.device_get(fit_probe(rows["z"], rows[target], rows["mask"], num_classes))


def accuracy(probe: Probe, rows: Batch, target: str) -> float:
    return float((probe.logits(rows["z"]).argmax(axis=-1) == rows[target]).mean(where=rows["mask"]))
