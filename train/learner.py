"""A task's state, and the compiled steps that change and score it."""

import logging
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from clu.metrics import Average
from flax import nnx

from input_pipeline.support import NAMES, count_shared, unknown_name
from train import cpu, hosts, models
from train import hosts as mesh
from train.cluster import counted
from train.errors import RunError
from train.optimizer import create_optimizer, create_schedule
from train.serialization import to_json
from train.tasks.base import Batch, Scores, Task

# Means over examples that merge exactly across batches.


Means = dict[str, Average]


def of_batch(values: Mapping[str, jax.Array], mask: jax.Array | None = None) -> Means:
    """`values` has one number for each example: CLU would ignore the mask of a scalar.

    Integers are left out, and so are names that start with "_".
    """
    return {
        name: Average.from_model_output(value, mask=mask)
        for name, value in values.items()
        if value.dtype.kind not in "iu" and not name.startswith("_")
    }


def merge(total: Means, batch: Means) -> Means:
    """Adds on the host, so that it launches nothing on the devices."""
    batch = jax.device_get(batch)
    return {name: total[name].merge(mean) if name in total else mean for name, mean in batch.items()}


def to_sums(means: Means) -> dict[str, tuple[float, int]]:
    """Returns each mean's total and count, for a checkpoint."""
    return {name: (float(mean.total), int(mean.count)) for name, mean in means.items()}


def from_sums(sums: Mapping[str, tuple[float, int]]) -> Means:
    return {name: Average(np.float32(total), np.int32(count)) for name, (total, count) in sums.items()}


def compute(means: Means) -> dict[str, float]:
    return {name: float(mean.compute()) for name, mean in means.items()}


# Going through a batch in parts, so that only one part's activations are in memory at a time.


def scan(
    work: Callable[[Any, Batch, jax.Array], tuple[Any, Batch]], carry: Any, batch: Batch, count: int
) -> tuple[Any, Batch]:
    """Calls `work(carry, part, number)` on each part. Returns the last carry, and the rows in their order.

    A part is every `count`-th row, so it is spread over the devices as the batch is, and no row moves.
    """
    parts = jax.tree.map(lambda rows: rows.reshape(-1, count, *rows.shape[1:]).swapaxes(0, 1), batch)
    carry, results = jax.lax.scan(lambda carry, each: work(carry, *each), carry, (parts, jnp.arange(count)))
    return carry, jax.tree.map(lambda rows: rows.swapaxes(0, 1).reshape(-1, *rows.shape[2:]), results)


# The validation metric by which `keep_best` chooses weights, and the splits that had no part in that.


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


# A task's state, and the compiled steps that change and score it.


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
    means: Means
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
        total: Means = {}
        kept = []
        for number, batch in enumerate(counted(self._task.data.eval(split), f"Scoring {split}")):
            means, rows = self._eval_step(state, batch, number)
            total = merge(total, means)
            kept.append(jax.device_get(rows))
        rows = jax.tree.map(lambda *each: np.concatenate(each), *kept)
        summary = self._task.summarize({name: values[rows["mask"]] for name, values in rows.items()})
        return {"count": int(rows["mask"].sum()), **compute(total), **summary}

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
        (gradients, statistics), values = scan(add, start, batch, self._parts)
        return gradients, statistics, values

    def _train_step(self, state: State, raw: Batch, draws: Any, ballots: jax.Array) -> tuple[State, Outcome]:
        gradients, statistics, values = self._accumulated(state, self._task.data.train.transform(raw, draws))
        updates, optimizer = self._optimizer.update(gradients, state.optimizer, state.params)
        params = optax.apply_updates(state.params, updates)
        means = of_batch({**values, "gradient_norm": optax.tree.norm(gradients)})
        # The decay starts low, so that the average soon forgets the random start.
        decay = jnp.minimum(self._ema_decay, (1 + state.step) / (10 + state.step))
        average = optax.incremental_update(params, state.average, 1 - decay) if self._ema_decay else None
        outcome = Outcome(means, jnp.float32(self._schedule(state.step)), ballots.max())
        return State(state.step + 1, params, statistics, optimizer, average, state.best), outcome

    def _score(self, state: State, batch: Batch, number: jax.Array) -> tuple[Means, Batch]:
        def score(_: None, rows: Batch, *part: jax.Array) -> tuple[None, Batch]:
            return None, self._values(
                self.model(state), rows, self._rngs(_EVAL, number, *part), training=False
            )

        _, values = score(None, batch) if self._parts == 1 else scan(score, None, batch, self._parts)
        means = of_batch(values, batch["mask"])
        return means, {"mask": batch["mask"], **{k: v for k, v in values.items() if k not in means}}


def _variables(model: nnx.Module) -> tuple[Any, Any]:
    return nnx.state(model, nnx.Param), nnx.state(model, nnx.Not(nnx.Param))


def _kept_as_best(state: State, merit: jax.Array) -> State:
    best = dict(zip(("params", "statistics"), state.weights, strict=True), step=state.step, merit=merit)
    return state._replace(best=jax.tree.map(jnp.copy, best))
