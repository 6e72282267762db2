"""A task's state, and the compiled steps that change and score it."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from ml_collections import ConfigDict

from train.learning import metrics
from train.learning.optimizer import create_optimizer
from train.machines import hosts, mesh
from train.tasks.architectures import models
from train.tasks.base import Batch, Scores, Task

_INIT, _TRAIN, _EVAL = range(3)


class State(NamedTuple):
    step: jax.Array
    params: Any
    statistics: Any  # the model's other variables, such as batch norm's
    optimizer: Any
    average: Any = None  # of the parameters, where the config has an ema_decay


class Outcome(NamedTuple):
    means: metrics.Means
    stop_signal: jax.Array  # the number of one that any process has had, or 0


class Learner:
    """The state is replicated and the batch is split, so every step is data-parallel."""

    def __init__(self, task: Task, config: ConfigDict) -> None:
        self._task, self._seed, self._ema_decay = task, config.seed, config.get("ema_decay", 0)
        self._optimizer = create_optimizer(config.optimizer, config.num_steps)
        outline = task.outline
        if config.mixed_precision:
            models.use_bfloat16(outline)
        self._graph, replicated = nnx.graphdef(outline), mesh.replicated()
        self.initial_state = jax.jit(self._initial_state, out_shardings=replicated)
        self.train_step = jax.jit(self._train_step, donate_argnums=0, out_shardings=replicated)
        self._eval_step = jax.jit(self._score, out_shardings=replicated)

    def with_starting_weights(self, state: State) -> State:
        """Done outside `jit`, which would compile the weights in as constants."""
        model = nnx.merge(self._graph, state.params, state.statistics, copy=True)
        with hosts.together():  # one may be slow to download them
            self._task.load_starting_weights(model)
        parts = nnx.state(model, nnx.Param), nnx.state(model, nnx.Not(nnx.Param))
        params, statistics = jax.device_put(parts, state.step.sharding)
        return state._replace(params=params, statistics=statistics)

    def model(self, state: State) -> Any:
        """The model as it is evaluated: with the averaged parameters, if those are kept."""
        params = state.params if state.average is None else state.average
        model = nnx.merge(self._graph, params, state.statistics, copy=True)
        model.eval()
        return model

    def evaluate(self, state: State, splits: Sequence[str]) -> dict[str, Scores]:
        """Each split's count and metrics, over every example once."""
        extra = self._task.extra_scores(self.model(state), splits)
        return {
            split: self._means(state, self._task.data.eval(split)) | extra.get(split, {}) for split in splits
        }

    def _means(self, state: State, batches: Iterable[Batch]) -> Scores:
        total: metrics.Means = {}
        parts = []
        for number, batch in enumerate(batches):
            means, rows = self._eval_step(state, batch, number)
            total = metrics.merge(total, means)
            parts.append(jax.device_get(rows))
        rows = jax.tree.map(lambda *each: np.concatenate(each), *parts)
        summary = self._task.summarize({name: values[rows["mask"]] for name, values in rows.items()})
        return {"count": int(total["loss"].count), **metrics.compute(total), **summary}

    def _rngs(self, purpose: int, step: int | jax.Array = 0) -> nnx.Rngs:
        """Derived from the step, so a checkpoint needs no random state."""
        key = jax.random.key(purpose)
        for word in (self._seed % 2**32, (self._seed >> 32) % 2**32, step):
            key = jax.random.fold_in(key, word)
        return nnx.Rngs(key)

    def _initial_state(self) -> State:
        model = self._task.create_model(self._rngs(_INIT))
        params, statistics = nnx.state(model, nnx.Param), nnx.state(model, nnx.Not(nnx.Param))
        average = jax.tree.map(jnp.copy, params) if self._ema_decay else None
        return State(jnp.zeros((), jnp.int32), params, statistics, self._optimizer.init(params), average)

    def _train_step(self, state: State, raw: Batch, draws: Any, ballots: jax.Array) -> tuple[State, Outcome]:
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
        # The decay starts low, so that the average soon forgets the random start.
        decay = jnp.minimum(self._ema_decay, (1 + state.step) / (10 + state.step))
        average = optax.incremental_update(params, state.average, 1 - decay) if self._ema_decay else None
        return State(state.step + 1, params, statistics, optimizer, average), Outcome(means, ballots.max())

    def _score(self, state: State, batch: Batch, number: jax.Array) -> tuple[metrics.Means, Batch]:
        values = self._task.score(self.model(state), batch, self._rngs(_EVAL, number), training=False)
        means = metrics.of_batch(values, batch["mask"])
        return means, {"mask": batch["mask"], **{k: v for k, v in values.items() if k not in means}}
