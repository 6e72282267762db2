"""A task's state, and the compiled steps that change and score it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from ml_collections import ConfigDict

from train import metrics
from train.optimizer import create_optimizer
from train.tasks.base import Batch, Task

_INIT, _TRAIN, _EVAL = range(3)


class State(NamedTuple):
    step: jax.Array
    params: Any
    statistics: Any  # the model's other variables, such as batch norm's
    optimizer: Any


class Learner:
    """The state is replicated and the batch is split, so every step is data-parallel."""

    def __init__(self, task: Task, config: ConfigDict) -> None:
        self._task, self._seed = task, config.seed
        self._optimizer = create_optimizer(config.optimizer, config.num_steps)
        self._graph = nnx.graphdef(nnx.eval_shape(lambda: task.create_model(nnx.Rngs(0))))
        replicated = NamedSharding(Mesh(jax.devices(), ("batch",)), PartitionSpec())
        self.initial_state = jax.jit(self._initial_state, out_shardings=replicated)
        self.train_step = jax.jit(self._train_step, donate_argnums=0, out_shardings=replicated)
        self._eval_step = jax.jit(self._score, out_shardings=replicated)

    def model(self, state: State) -> Any:
        """The model as it is evaluated."""
        model = nnx.merge(self._graph, state.params, state.statistics, copy=True)
        model.eval()
        return model

    def evaluate(self, state: State, batches: Iterable[Batch]) -> dict[str, float]:
        total: metrics.Means = {}
        for means in [self._eval_step(state, batch, number) for number, batch in enumerate(batches)]:
            total = metrics.merge(total, means)
        return {"count": int(total["loss"].count), **metrics.compute(total)}

    def _rngs(self, purpose: int, step: int | jax.Array = 0) -> nnx.Rngs:
        """Derived from the step, so a checkpoint needs no random state."""
        key = jax.random.key(purpose)
        for word in (self._seed % 2**32, (self._seed >> 32) % 2**32, step):
            key = jax.random.fold_in(key, word)
        return nnx.Rngs(key)

    def _initial_state(self) -> State:
        model = self._task.create_model(self._rngs(_INIT))
        params, statistics = nnx.state(model, nnx.Param), nnx.state(model, nnx.Not(nnx.Param))
        return State(jnp.zeros((), jnp.int32), params, statistics, self._optimizer.init(params))

    def _train_step(self, state: State, raw: Batch, draws: jax.Array) -> tuple[State, metrics.Means]:
        batch = self._task.data.train.transform(raw, draws)

        def mean_loss(params: Any) -> tuple[jax.Array, Any]:
            model = nnx.merge(self._graph, params, state.statistics, copy=True)
            model.train()
            values = self._task.score(model, batch, self._rngs(_TRAIN, state.step), training=True)
            return values["loss"].mean(), (values, nnx.state(model, nnx.Not(nnx.Param)))

        gradients, (values, statistics) = jax.grad(mean_loss, has_aux=True)(state.params)
        updates, optimizer = self._optimizer.update(gradients, state.optimizer, state.params)
        params = optax.apply_updates(state.params, updates)
        means = metrics.of_batch({**values, "gradient_norm": optax.tree.norm(gradients)})
        return State(state.step + 1, params, statistics, optimizer), means

    def _score(self, state: State, batch: Batch, number: jax.Array) -> metrics.Means:
        values = self._task.score(self.model(state), batch, self._rngs(_EVAL, number), training=False)
        return metrics.of_batch(values, batch["mask"])
