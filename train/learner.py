"""Three config fields reduce the memory that training needs on each device.

**Gradient accumulation.** `accumulation_steps` saves the memory of the activations. It divides each batch
into that many microbatches, and averages their gradients. The data, the number of steps and the gradient stay
the same, except that batch norm, dropout and any loss that compares examples see one microbatch at a time.

The value must divide `batch_size`, and a microbatch is best a multiple of the number of devices. Every
variable of the model must keep its shape and dtype from step to step. On a CPU, the loop over the
microbatches of a model with convolutions is unrolled, so the compile time grows with `accumulation_steps`.

**Sharded weights.** `fsdp=True` shards the parameters, the optimizer's state and any averaged or best weights
over all devices. Each array is split along its longest axis that is divisible by the number of devices. An
array with no such axis is replicated, and so are batch norm's statistics. Training, evaluating and predicting
gather the parameters, so each device needs room for one full copy of them beside its shards. A run can resume
with `fsdp` on or off.

**Mixed precision.** `mixed_precision=True` computes convolutions and matrix products in bfloat16. The
parameters and the outputs stay float32.

Even without it, TPUs round the inputs of float32 products to bfloat16 by default, and recent GPUs round them
to TF32. Resizing, the state-space model's kernel and the linear probes always use full precision. To use it
for the whole model, set `mixed_precision=False` and the environment variable
`JAX_DEFAULT_MATMUL_PRECISION=highest`.
"""

# This module compiles the steps that update and score a task's training state. It also averages metrics
# exactly across batches, and decides which validation metric `keep_best` uses.

import functools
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

from input_pipeline import DeviceData
from input_pipeline.support import NAMES, count_shared, unknown_name
from train import cpu, hosts, models
from train.cluster import with_progress
from train.config_fields import kind_of
from train.errors import RunError
from train.optimizer import create_optimizer, create_schedule
from train.saved_models import SavedModel
from train.serialization import to_json
from train.state import State
from train.tasks.base import Batch, Scores, Task
from train.tasks.starting_weights import start_from

Means = dict[str, Average]  # Each metric's total and count over some examples.

_INIT, _TRAIN, _EVAL = range(3)  # The streams of random numbers.
# One dispatch on the devices' own data takes at most this many steps, and plans at most this many rows.
_MAX_STEPS_PER_DISPATCH, _MAX_PLANNED_ROWS = 256, 1 << 17
_NO_MEAN = Average(0, 0)
_HALF_FLOATS = (jnp.bfloat16, jnp.float16)
# The words in a metric's name that tell whether a low or a high value is better.
_DIRECTION_WORDS = {
    "min": {"loss", "error", "mse", "rmse", "mae", "kl", "drift", "distance", "perplexity"},
    "max": {"accuracy", "precision", "recall", "f1", "auc", "iou", "elbo", "psnr", "ssim"},
}
_NEGATING_WORDS = {"negative", "neg", "minus", "inverse", "inv"}

_log = logging.getLogger(__name__)


class ShapeChangeError(RunError):
    """A step changes the shape or dtype of a variable, so steps cannot be compiled into a loop."""


class StepOutput(NamedTuple):
    """What a dispatch reports. After `train_steps`, the means and the rate have an entry for each step."""

    means: Means
    learning_rate: jax.Array
    stop_signal: jax.Array  # The number of a signal that any process has received, or 0.


class Learner:
    """Compiles a task's train and evaluation steps.

    Every step is data-parallel, as batches are sharded. The state is replicated, or with `fsdp` sharded too.

    Attributes:
        initial_state: Returns a new run's state, with random weights.
        train_step: Takes `(state, raw_batch, draws, stop_flags)`, and returns the next state and a
            `StepOutput`. It donates the state's buffers.
        train_steps: Takes `(state, device_data, count, stop_flags)`, and does the same for `count` steps. One
            program serves every count, so the result does not depend on how a run is cut into dispatches.
            The count must not exceed the size of the output's `learning_rate`.
        keep_as_best: Takes `(state, score)`, and returns the state with its weights recorded as the best.
    """

    def __init__(self, task: Task) -> None:
        cpu.avoid_cached_programs()
        self._task = task
        self._config = config = task.config
        steps = max(config.num_steps, 1)  # A linear probe takes no steps, but its run may be extended.
        self._optimizer = create_optimizer(config.optimizer, steps, task.run_context.code)
        self._schedule = create_schedule(config.optimizer, steps)
        abstract_model = task.abstract_model
        if config.mixed_precision:
            models.use_bfloat16(abstract_model)
        self._graph = nnx.graphdef(abstract_model)
        replicated = hosts.replicated()
        shardings: Any = replicated
        if config.fsdp:
            shapes = jax.eval_shape(self._initial_state)
            shardings = jax.tree.map(hosts.fsdp_sharding, shapes)._replace(statistics=replicated)
        self._shardings = shardings
        self.initial_state = jax.jit(self._initial_state, out_shardings=shardings)
        # On a GPU, XLA otherwise sums in an order that varies, and picks its kernels by timing them.
        options: dict[str, Any] = {"xla_gpu_deterministic_ops": True} if config.deterministic else {}
        if config.accumulation_steps > 1:
            options |= cpu.options_to_keep_barriers(replicated)
        jit = functools.partial(jax.jit, compiler_options=options or None)
        self.train_step = jit(self._train_step, donate_argnums=0, out_shardings=(shardings, replicated))
        self.train_steps = jit(self._train_steps, donate_argnums=0, out_shardings=(shardings, replicated))
        self.keep_as_best = jax.jit(_keep_as_best, donate_argnums=0, out_shardings=shardings)
        self._eval_step = jit(self._score_batch, out_shardings=replicated)
        self._gather = jax.jit(hosts.whole) if config.fsdp else lambda tree: tree

    def with_starting_weights(self, state: State) -> State:
        """Returns the state with the weights of `config.init_from`, or those that the task loads or fits.

        This runs outside `jit`, which would compile the weights in as constants.
        """
        task, init_from = self._task, self._config.init_from
        model = nnx.merge(self._graph, state.params, state.statistics, copy=True)
        with hosts.together():  # One process may be slow to download the weights.
            if init_from:
                start_from(SavedModel(init_from), task, model)
            else:
                task.load_starting_weights(model)
        shardings = jax.tree.map(lambda array: array.sharding, (state.params, state.statistics))
        nnx.update(model, *jax.device_put(_split_variables(model), shardings))
        if task.starts_fitted or not init_from:  # Only a probe builds on loaded weights without undoing them.
            task.start_from_data(model)
        params, statistics = jax.device_put(_split_variables(model), shardings)
        average = jax.device_put(params, shardings[0], may_alias=False) if self._config.ema_decay else None
        return state._replace(params=params, statistics=statistics, average=average)

    def model(self, state: State) -> Any:
        """Returns the model in evaluation mode, with all of its weights on each device."""
        model = nnx.merge(self._graph, *self._gather(state.weights), copy=True)
        model.eval()
        return model

    def evaluate(self, state: State, splits: Sequence[str]) -> dict[str, Scores]:
        """Returns each split's count and metrics. Every example counts once, and padding rows never do."""
        extra = self._task.extra_scores(self.model(state), splits)
        scores = {}
        for split in splits:
            scores[split] = to_json(self._score_split(state, split) | extra.get(split, {}))
            if duplicates := self._task.data.eval(split).source.info.duplicates:
                scores[split]["duplicates"] = duplicates
        return scores

    def _initial_state(self) -> State:
        params, statistics = _split_variables(self._task.create_model(self._rngs(_INIT)))
        average = jax.tree.map(jnp.copy, params) if self._config.ema_decay else None
        state = State(jnp.zeros((), jnp.int32), params, statistics, self._optimizer.init(params), average)
        return _keep_as_best(state, jnp.float32(-jnp.inf)) if self._config.keep_best else state

    def _train_step(
        self, state: State, raw: Batch, draws: Any, stop_flags: jax.Array
    ) -> tuple[State, StepOutput]:
        state, metrics = self._update(state, self._task.data.train.transform(raw, draws))
        return state, StepOutput(*metrics, stop_flags.max())

    def _train_steps(
        self, state: State, data: DeviceData, count: jax.Array, stop_flags: jax.Array
    ) -> tuple[State, StepOutput]:
        @jax.jit  # This makes JAX trace the model only once.
        def update(state: State, plan: Any) -> tuple[State, Any]:
            state, metrics = self._update(state, data.gather(plan))
            return jax.lax.with_sharding_constraint(state, self._shardings), metrics

        first_plan = data.plan(state.step[None]).at(0)
        traced = update.trace(state, first_plan)
        _check_same_types(state, traced.out_info[0], "config.on_device to False")
        if cpu.is_slow_in_a_loop(traced.jaxpr, hosts.replicated()):
            state, metrics = update(state, first_plan)
        else:
            max_steps = min(max(_MAX_PLANNED_ROWS // self._config.batch_size, 1), _MAX_STEPS_PER_DISPATCH)
            plans = data.plan(state.step + jnp.arange(max_steps, dtype=jnp.int32))
            tables = jax.tree.map(lambda value: jnp.zeros(max_steps, value.dtype), traced.out_info[1])

            def take_step(index: jax.Array, carry: tuple[State, Any]) -> tuple[State, Any]:
                state, metrics = update(carry[0], plans.at(index))
                return state, jax.tree.map(lambda table, value: table.at[index].set(value), carry[1], metrics)

            state, metrics = jax.lax.fori_loop(np.int32(0), count, take_step, (state, tables))
        means, learning_rates = metrics
        return state, StepOutput(means, learning_rates, stop_flags.max())

    def _update(self, state: State, batch: Batch) -> tuple[State, tuple[Means, jax.Array]]:
        """Returns the state after one step, with the step's metrics and learning rate."""
        gradients, statistics, values = self._accumulate_gradients(state, batch)

        def loss_at(params: Any, obj_fn: Any = None) -> jax.Array:
            """Returns the batch's loss. It takes `obj_fn` because a line search passes that on."""
            return self._accumulate_gradients(state._replace(params=params), batch)[2]["loss"].mean()

        # Line searches and second-order methods read these, under Optax's names. The others ignore them.
        objective = {
            "value": values["loss"].mean(),
            "grad": gradients,
            "value_fn": loss_at,
            "obj_fn": loss_at,
        }
        updates, optimizer = self._optimizer.update(gradients, state.optimizer, state.params, **objective)
        params = optax.apply_updates(state.params, updates)
        means = _batch_means({**values, "gradient_norm": optax.tree.norm(gradients)})
        average = None
        if self._config.ema_decay:
            # The decay starts low, so that the average soon forgets the random start.
            decay = jnp.minimum(self._config.ema_decay, (1 + state.step) / (10 + state.step))
            average = optax.incremental_update(params, state.average, 1 - decay)
        metrics = means, jnp.float32(self._schedule(state.step))
        return State(state.step + 1, params, statistics, optimizer, average, state.best), metrics

    def _accumulate_gradients(self, state: State, batch: Batch) -> tuple[Any, Any, Batch]:
        """Returns what `_gradients` does, computed over `accumulation_steps` microbatches."""
        count = self._config.accumulation_steps
        if count == 1:
            return self._gradients(state.params, state.statistics, batch, state.step)

        @jax.jit  # This makes JAX trace the model only once.
        def add(carry: Any, microbatch: Batch, index: jax.Array) -> tuple[Any, Batch]:
            total, statistics = carry
            gradients, statistics, values = self._gradients(
                state.params, statistics, microbatch, state.step, index
            )
            return (optax.tree.add_scale(total, 1 / count, gradients), statistics), values

        start = optax.tree.zeros_like(state.params), state.statistics
        traced = add.trace(start, jax.tree.map(lambda rows: rows[::count], batch), jnp.int32(0))
        unroll = cpu.is_slow_in_a_loop(traced.jaxpr, hosts.replicated())
        try:
            (gradients, statistics), values = _scan_microbatches(add, start, batch, count, unroll=unroll)
        except TypeError:  # Checking first would refuse a weakly typed variable, which scan can promote.
            (_, statistics), _ = traced.out_info
            _check_same_types(state, state._replace(statistics=statistics), "config.accumulation_steps to 1")
            raise
        return gradients, statistics, values

    def _gradients(
        self, params: Any, statistics: Any, batch: Batch, *counters: jax.Array
    ) -> tuple[Any, Any, Batch]:
        """Returns the gradients of the batch's mean loss, the new statistics, and each example's metrics."""

        def mean_loss(params: Any) -> tuple[jax.Array, Any]:
            model = nnx.merge(self._graph, self._gather(params), statistics, copy=True)
            model.train()
            # The built-in state-space model has this attribute.
            model.set_attributes(data_parallel_mesh=hosts.replicated().mesh, raise_if_not_found=False)
            values = self._score_examples(model, batch, self._rngs(_TRAIN, *counters), training=True)
            # Leave out any variable that the call has added, as `sow` does.
            paths = set(nnx.to_flat_state(statistics).paths)
            return values["loss"].mean(), (nnx.state(model, lambda path, _: path in paths), values)

        gradients, (new_statistics, values) = jax.grad(mean_loss, has_aux=True)(params)
        if self._config.fsdp:
            shardings = jax.tree.map(hosts.fsdp_sharding, gradients)
            gradients = jax.lax.with_sharding_constraint(gradients, shardings)
        return gradients, new_statistics, values

    def _score_split(self, state: State, split: str) -> Scores:
        total: Means = {}
        kept = []
        for index, batch in enumerate(with_progress(self._task.data.eval(split), f"Scoring {split}")):
            means, rows = self._eval_step(state, batch, index)
            total = merge_means(total, jax.device_get(means))
            kept.append(jax.device_get(rows))
        rows = jax.tree.map(lambda *parts: np.concatenate(parts), *kept)
        summary = self._task.summarize({name: values[rows["mask"]] for name, values in rows.items()})
        return {"count": int(rows["mask"].sum()), **compute_means(total), **summary}

    def _score_batch(self, state: State, batch: Batch, batch_index: jax.Array) -> tuple[Means, Batch]:
        """Returns the means of the real rows, and the mask with the values that are kept row by row."""

        def score(_: None, rows: Batch, *microbatch_index: jax.Array) -> tuple[None, Batch]:
            rngs = self._rngs(_EVAL, batch_index, *microbatch_index)
            return None, self._score_examples(self.model(state), rows, rngs, training=False)

        count = self._config.accumulation_steps
        _, values = score(None, batch) if count == 1 else _scan_microbatches(score, None, batch, count)
        means = _batch_means(values, batch["mask"])
        return means, {"mask": batch["mask"], **{k: v for k, v in values.items() if k not in means}}

    def _score_examples(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> Batch:
        """Calls the task's `score`, and checks that it gives a value for each example."""
        values = self._task.score(model, batch, rngs, training=training)
        name = type(self._task).__name__
        if not (isinstance(values, Mapping) and "loss" in values):
            raise RunError(f'{name}.score must return a dict that has "loss", with a value for each example.')
        for key, value in values.items():
            if jnp.shape(value)[:1] != batch["id"].shape:
                raise RunError(
                    f"{name}.score gave {key!r} the shape {jnp.shape(value)}, but it needs a value for each "
                    f"of {len(batch['id'])} examples, to leave padding out. Take no mean over the batch."
                )
        # A sum in half precision would soon stop growing.
        return {k: v.astype(jnp.float32) if v.dtype in _HALF_FLOATS else v for k, v in values.items()}

    def _rngs(self, stream: int, step: int | jax.Array = 0, *microbatch_index: jax.Array) -> nnx.Rngs:
        """Derives random keys from the seed and the step, so that a checkpoint needs no random state."""
        key = jax.random.key(stream)
        seed = self._config.seed
        for word in (seed % 2**32, (seed >> 32) % 2**32, step, *microbatch_index):
            key = jax.random.fold_in(key, word)
        return nnx.Rngs(key)


def _split_variables(model: nnx.Module) -> tuple[Any, Any]:
    """Returns a model's parameters, and its other variables."""
    return nnx.state(model, nnx.Param), nnx.state(model, nnx.Not(nnx.Param))


def _check_same_types(before: State, after: State, workaround: str) -> None:
    """Raises ShapeChangeError if a shape or dtype differs. `workaround` is a setting that avoids the loop."""

    def types_in(state: State) -> dict[str, str]:
        return {
            jax.tree_util.keystr(path, simple=True, separator="/"): f"{array.dtype}{list(array.shape)}"
            for path, array in jax.tree.leaves_with_path(state)
        }

    old, new = types_in(before), types_in(after)
    for name in old | new:
        if old.get(name) != new.get(name):
            raise ShapeChangeError(
                f"A step turns {name} from {old.get(name)} into {new.get(name)}, but a compiled loop "
                f"cannot do that. Initialize it with its final shape and dtype, or set {workaround}."
            )


def _keep_as_best(state: State, score: jax.Array) -> State:
    params, statistics = state.weights
    best = {"params": params, "statistics": statistics, "step": state.step, "merit": score}
    return state._replace(best=jax.tree.map(jnp.copy, best))


def _scan_microbatches(
    function: Callable[[Any, Batch, jax.Array], tuple[Any, Batch]],
    carry: Any,
    batch: Batch,
    count: int,
    *,
    unroll: bool = False,
) -> tuple[Any, Batch]:
    """Calls `function(carry, microbatch, index)` `count` times, to hold only one call's activations.

    A microbatch is every `count`-th row, so it is spread over the devices as the batch is, and no row moves.

    Returns:
        The last carry, and the calls' rows in the order of the batch.
    """

    def call(carry: Any, inputs: tuple[Batch, jax.Array]) -> tuple[Any, Batch]:
        if unroll:  # Without a barrier, XLA would overlap the calls and hold all of their activations.
            carry, inputs = jax.lax.optimization_barrier((carry, inputs))
        return function(carry, *inputs)

    microbatches = jax.tree.map(lambda rows: rows.reshape(-1, count, *rows.shape[1:]).swapaxes(0, 1), batch)
    carry, results = jax.lax.scan(call, carry, (microbatches, jnp.arange(count)), unroll=unroll)
    return carry, jax.tree.map(lambda rows: rows.swapaxes(0, 1).reshape(-1, *rows.shape[2:]), results)


def _batch_means(values: Mapping[str, jax.Array], mask: jax.Array | None = None) -> Means:
    """Averages each value over the rows that `mask` keeps. The other rows may hold anything, even NaN.

    Each value must have a row for each example, because CLU would ignore the mask of a scalar. Integers are
    left out, and so are names that start with "_".
    """
    return {
        name: Average.from_model_output(value, mask=mask)
        for name, value in values.items()
        if value.dtype.kind not in "iu" and not name.startswith("_")
    }


def merge_means(total: Means, batches: Means, count: int = 1) -> Means:
    """Adds a batch's means to the total, or the first `count` of a stack of batches' means.

    This runs on the host, on NumPy arrays. A stack gives the same bits as its batches would one at a time.
    """

    def add(start: Any, values: Any) -> Any:
        start = values.dtype.type(start)
        return (
            np.append(start, values[:count]).cumsum(dtype=values.dtype)[-1] if values.ndim else start + values
        )

    merged = {}
    for name, means in batches.items():
        start = total.get(name, _NO_MEAN)
        merged[name] = Average(add(start.total, means.total), add(start.count, means.count))
    return merged


def compute_means(means: Means) -> dict[str, float]:
    return {name: float(mean.compute()) for name, mean in means.items()}


def means_to_json(means: Means) -> dict[str, tuple[float, int]]:
    """Returns each mean's total and count, for a checkpoint."""
    return {name: (float(mean.total), int(mean.count)) for name, mean in means.items()}


def means_from_json(sums: Mapping[str, tuple[float, int]]) -> Means:
    return {name: Average(np.float32(total), np.int32(count)) for name, (total, count) in sums.items()}


class Goal(NamedTuple):
    """The validation metric by which `keep_best` chooses weights."""

    metric: str
    direction: str  # "min", "max", or "" if the metric's name does not imply one.

    def score(self, scores: Scores) -> np.float32:
        """Returns the metric, signed so that higher is better. NaN counts as the worst value."""
        metrics = [name for name, value in scores.items() if isinstance(value, float)]
        if self.metric not in metrics:
            raise unknown_name("validation metric for keep_best:", self.metric, metrics)
        if self.direction not in _DIRECTION_WORDS:
            raise RunError(
                f"Say whether a low or a high {self.metric} is better: set config.keep_best to "
                f"min:{self.metric} or max:{self.metric}."
            )
        value = scores[self.metric] if self.direction == "max" else -scores[self.metric]
        return np.float32(-math.inf if math.isnan(value) else value)


def goal_of(task: Task) -> Goal | None:
    """Returns the goal that `config.keep_best` sets, if any. Raises RunError without a validation split."""
    config = task.config
    if config.patience and not config.keep_best:
        raise RunError(
            "config.patience uses the metric of config.keep_best, which is off in this run. Start a new "
            "run with keep_best unset, True or a metric's name, or leave patience out."
        )
    if not config.keep_best:
        return None
    if "validation" not in task.data.eval_splits:
        can_set_split = kind_of(config) == "classification" and config.dataset in NAMES
        other_fix = ", set config.splits.validation," if can_set_split else ""
        field = "patience" if config.patience else "keep_best"
        raise RunError(
            f"config.{field} needs a validation split, as choosing by the test split would inflate its "
            f"score. Add a validation folder or file{other_fix} or give the recipe one."
        )
    setting = task.headline if config.keep_best is True else config.keep_best
    direction, _, metric = setting.rpartition(":")
    metric = metric.removeprefix("validation/")
    return Goal(metric, direction or _infer_direction(metric))


def _infer_direction(metric: str) -> str:
    words = set(re.split(r"[\W_]", metric.lower()))
    directions = [direction for direction, signs in _DIRECTION_WORDS.items() if words & signs]
    return directions[0] if len(directions) == 1 and not words & _NEGATING_WORDS else ""


def scored_splits(task: Task) -> tuple[str, ...]:
    """Returns the held-out splits, without a "test" whose examples helped to choose the weights."""
    splits = task.data.eval_splits
    if "test" not in splits:
        return splits
    test = task.data.eval("test").source
    overlaps = {"train": count_shared(task.data.train.source, test)}
    if task.config.keep_best and "validation" in splits:
        validation = task.data.eval("validation").source
        is_same = validation.digest == test.digest
        overlaps["validation"] = len(test) if is_same else count_shared(validation, test)
    largest = max(overlaps, key=overlaps.__getitem__)
    if not overlaps[largest]:
        return splits
    _log.warning(
        "Warning: there will be no test score, as %d of its examples would be from the %s split, which "
        "chooses the weights. Give the data a test split of its own.",
        overlaps[largest],
        largest,
    )
    return tuple(split for split in splits if split != "test")
