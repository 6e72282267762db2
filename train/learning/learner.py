"""A task's state, and the compiled steps that change and score it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from train import models
from train.errors import RunError
from train.json_values import to_json
from train.learning import metrics, parts
from train.learning.optimizer import create_optimizer, create_schedule
from train.machines import cpu, hosts, mesh
from train.machines.waiting import counted
from train.tasks.base import Batch, Scores, Task

_INIT, _TRAIN, _EVAL = range(3)
_HALF_FLOATS = (jnp.bfloat16, jnp.float16)


class State(NamedTuple):
    step: jax.Array
    params: Any
    statistics: Any  # the model's other variables, such as batch norm's
    optimizer: Any
    average: Any = None  # of the parameters, where the config has an ema_decay
    best: Any = None  # with keep_best: the "params" and "statistics" of a "step", and their "merit"

    @property
    def weights(self) -> tuple[Any, Any]:
        """What is evaluated: the averaged parameters if those are kept, and the statistics."""
        return self.params if self.average is None else self.average, self.statistics

    def at_its_best(self) -> "State":
        """For evaluating only. It is the latest where no step has been chosen."""
        if self.best is None or float(self.best["merit"]) == -np.inf:
            return self
        return State(self.best["step"], self.best["params"], self.best["statistics"], None)


class Outcome(NamedTuple):
    means: metrics.Means
    learning_rate: jax.Array
    stop_signal: jax.Array  # the number of one that any process has had, or 0


class Learner:
    """The batch is split, so every step is data-parallel. The state is replicated, or with `fsdp` sharded."""

    def __init__(self, task: Task) -> None:
        cpu.avoid_cached_programs()
        config = task.config
        self._task, self._seed, self._ema_decay = task, config.seed, config.ema_decay
        self._parts, self._keeps_best, self._fsdp = config.accumulation_steps, config.keep_best, config.fsdp
        steps = max(config.num_steps, 1)  # a probe takes none, but its run may grow
        self._optimizer = create_optimizer(config.optimizer, steps)
        self._schedule = create_schedule(config.optimizer, steps)
        outline = task.outline
        if config.mixed_precision:
            models.use_bfloat16(outline)
        self._graph, replicated = nnx.graphdef(outline), mesh.replicated()
        layout: Any = replicated
        if self._fsdp:
            shapes = jax.eval_shape(self._initial_state)
            layout = jax.tree.map(mesh.sharded, shapes)._replace(statistics=replicated)
        self.initial_state = jax.jit(self._initial_state, out_shardings=layout)
        self.train_step = jax.jit(self._train_step, donate_argnums=0, out_shardings=(layout, replicated))
        self.kept_as_best = jax.jit(_kept_as_best, donate_argnums=0, out_shardings=layout)
        self._eval_step = jax.jit(self._score, out_shardings=replicated)
        self._gathered = jax.jit(mesh.whole) if self._fsdp else lambda tree: tree

    def with_starting_weights(self, state: State) -> State:
        """Done outside `jit`, which would compile the weights in as constants."""
        model = nnx.merge(self._graph, state.params, state.statistics, copy=True)
        with hosts.together():  # one may be slow to download them
            self._task.load_starting_weights(model)
        layout = jax.tree.map(lambda array: array.sharding, (state.params, state.statistics))
        nnx.update(model, *jax.device_put(_variables(model), layout))
        self._task.start_from_data(model)
        params, statistics = jax.device_put(_variables(model), layout)
        average = jax.device_put(params, layout[0], may_alias=False) if self._ema_decay else None
        return state._replace(params=params, statistics=statistics, average=average)

    def model(self, state: State) -> Any:
        """The model as it is evaluated, whole on each device."""
        model = nnx.merge(self._graph, *self._gathered(state.weights), copy=True)
        model.eval()
        return model

    def evaluate(self, state: State, splits: Sequence[str]) -> dict[str, Scores]:
        """Each split's count and metrics, over every example once."""
        extra = self._task.extra_scores(self.model(state), splits)
        scores = {split: to_json(self._means(state, split) | extra.get(split, {})) for split in splits}
        for split, own in scores.items():
            if duplicates := self._task.data.eval(split).source.info.duplicates:
                own["duplicates"] = duplicates
        return scores

    def _means(self, state: State, split: str) -> Scores:
        total: metrics.Means = {}
        kept = []
        for number, batch in enumerate(counted(self._task.data.eval(split), f"Scoring {split}")):
            means, rows = self._eval_step(state, batch, number)
            total = metrics.merge(total, means)
            kept.append(jax.device_get(rows))
        rows = jax.tree.map(lambda *each: np.concatenate(each), *kept)
        summary = self._task.summarize({name: values[rows["mask"]] for name, values in rows.items()})
        return {"count": int(rows["mask"].sum()), **metrics.compute(total), **summary}

    def _rngs(self, purpose: int, step: int | jax.Array = 0, *part: jax.Array) -> nnx.Rngs:
        """Derived from the step, so a checkpoint needs no random state."""
        key = jax.random.key(purpose)
        for word in (self._seed % 2**32, (self._seed >> 32) % 2**32, step, *part):
            key = jax.random.fold_in(key, word)
        return nnx.Rngs(key)

    def _initial_state(self) -> State:
        params, statistics = _variables(self._task.create_model(self._rngs(_INIT)))
        average = jax.tree.map(jnp.copy, params) if self._ema_decay else None
        state = State(jnp.zeros((), jnp.int32), params, statistics, self._optimizer.init(params), average)
        return _kept_as_best(state, jnp.float32(-jnp.inf)) if self._keeps_best else state

    def _values(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> Batch:
        values, name = self._task.score(model, batch, rngs, training=training), type(self._task).__name__
        if not (isinstance(values, Mapping) and "loss" in values):
            raise RunError(f'{name}.score must return a dict that has "loss", with a value for each example.')
        for key, value in values.items():
            if jnp.shape(value)[:1] != batch["id"].shape:
                raise RunError(
                    f"{name}.score gave {key!r} the shape {jnp.shape(value)}, but it needs a value for each "
                    f"of {len(batch['id'])} examples, to leave padding out. Take no mean over the batch."
                )
        # Sums of bfloat16 would soon stop growing.
        return {k: v.astype(jnp.float32) if v.dtype in _HALF_FLOATS else v for k, v in values.items()}

    def _gradients(
        self, params: Any, statistics: Any, batch: Batch, *when: jax.Array
    ) -> tuple[Any, Any, Batch]:
        """Those of the batch's mean loss, with the statistics after it and its metrics."""

        def mean_loss(params: Any) -> tuple[jax.Array, Any]:
            model = nnx.merge(self._graph, self._gathered(params), statistics, copy=True)
            model.train()
            values = self._values(model, batch, self._rngs(_TRAIN, *when), training=True)
            # Not what the call has added, as `sow` does.
            kept = set(nnx.to_flat_state(statistics).paths)
            return values["loss"].mean(), (nnx.state(model, lambda path, _: path in kept), values)

        gradients, others = jax.grad(mean_loss, has_aux=True)(params)
        if self._fsdp:
            gradients = jax.lax.with_sharding_constraint(gradients, jax.tree.map(mesh.sharded, gradients))
        return gradients, *others

    def _accumulated(self, state: State, batch: Batch) -> tuple[Any, Any, Batch]:
        if self._parts == 1:
            return self._gradients(state.params, state.statistics, batch, state.step)

        def add(so_far: Any, part: Batch, number: jax.Array) -> tuple[Any, Batch]:
            gradients, statistics, values = self._gradients(state.params, so_far[1], part, state.step, number)
            return (optax.tree.add_scale(so_far[0], 1 / self._parts, gradients), statistics), values

        start = optax.tree.zeros_like(state.params), state.statistics
        (gradients, statistics), values = parts.scan(add, start, batch, self._parts)
        return gradients, statistics, values

    def _train_step(self, state: State, raw: Batch, draws: Any, ballots: jax.Array) -> tuple[State, Outcome]:
        gradients, statistics, values = self._accumulated(state, self._task.data.train.transform(raw, draws))
        updates, optimizer = self._optimizer.update(gradients, state.optimizer, state.params)
        params = optax.apply_updates(state.params, updates)
        means = metrics.of_batch({**values, "gradient_norm": optax.tree.norm(gradients)})
        # The decay starts low, so that the average soon forgets the random start.
        decay = jnp.minimum(self._ema_decay, (1 + state.step) / (10 + state.step))
        average = optax.incremental_update(params, state.average, 1 - decay) if self._ema_decay else None
        outcome = Outcome(means, jnp.float32(self._schedule(state.step)), ballots.max())
        return State(state.step + 1, params, statistics, optimizer, average, state.best), outcome

    def _score(self, state: State, batch: Batch, number: jax.Array) -> tuple[metrics.Means, Batch]:
        def score(_: None, rows: Batch, *part: jax.Array) -> tuple[None, Batch]:
            return None, self._values(
                self.model(state), rows, self._rngs(_EVAL, number, *part), training=False
            )

        _, values = score(None, batch) if self._parts == 1 else parts.scan(score, None, batch, self._parts)
        means = metrics.of_batch(values, batch["mask"])
        return means, {"mask": batch["mask"], **{k: v for k, v in values.items() if k not in means}}


def _variables(model: nnx.Module) -> tuple[Any, Any]:
    return nnx.state(model, nnx.Param), nnx.state(model, nnx.Not(nnx.Param))


def _kept_as_best(state: State, merit: jax.Array) -> State:
    best = dict(zip(("params", "statistics"), state.weights, strict=True), step=state.step, merit=merit)
    return state._replace(best=jax.tree.map(jnp.copy, best))
