"""The optimizer that a config describes."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from ml_collections import ConfigDict

from input_pipeline.support import unknown_name


def create_optimizer(config: ConfigDict, num_steps: int) -> optax.GradientTransformation:
    """AdamW, Muon or Nesterov SGD, with a linear warm-up and then a cosine decay or tenfold drops."""
    if not (config.learning_rate > 0 and 0 <= config.warmup <= 1):
        raise ValueError("optimizer.learning_rate must be above 0, and optimizer.warmup a share from 0 to 1.")
    warmup = min(round(config.warmup * num_steps), num_steps - 1)
    if config.drops:
        falls = {round(share * num_steps) - warmup: 0.1 for share in config.drops}
        after_warmup = optax.piecewise_constant_schedule(config.learning_rate, falls)
    else:
        after_warmup = optax.cosine_decay_schedule(config.learning_rate, num_steps - warmup)
    schedule = optax.join_schedules(
        [optax.linear_schedule(0, config.learning_rate, warmup), after_warmup], [warmup]
    )
    # Biases, norms, embeddings and dynamics take no weight decay.
    decay = optax.add_decayed_weights(config.weight_decay, mask=_named("kernel"))
    updates = {
        "adamw": optax.chain(optax.scale_by_adam(b1=config.momentum), decay),
        "muon": optax.chain(_muon(config.momentum), decay),
        "sgd": optax.chain(decay, optax.trace(config.momentum, nesterov=True)),
    }
    if config.name not in updates:
        raise unknown_name("optimizer", config.name, updates)
    return optax.chain(
        optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity(),
        updates[config.name],
        *(
            optax.masked(optax.scale(rate / config.learning_rate), _named(k))
            for k, rate in config.rates.items()
        ),
        # Counting from 1 keeps the warm-up from wasting the first step.
        optax.scale_by_learning_rate(lambda count: schedule(count + (count < warmup))),
    )


def _muon(momentum: float) -> optax.GradientTransformation:
    """Orthogonalizes convolutions' updates, to leave a plateau sooner. The rest get a tenth of Adam's."""
    matrix = optax.contrib.MuonDimensionNumbers((0, 1, 2), 3)
    muon = optax.contrib.scale_by_muon(
        weight_dimension_numbers=lambda params: jax.tree.map(lambda _: matrix, params)
    )
    return optax.partition(
        {"muon": muon, "adam": optax.chain(optax.scale_by_adam(b1=momentum), optax.scale(0.1))},
        lambda params: jax.tree.map(lambda param: "muon" if param.ndim == 4 else "adam", params),
    )


def _named(name: str) -> Callable[[Any], Any]:
    """A mask for the parameters with `name` in their path."""
    return lambda params: jax.tree.map_with_path(lambda path, _: name in jax.tree_util.keystr(path), params)
