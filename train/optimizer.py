"""The config's `optimizer` group chooses the optimizer and its learning-rate schedule.

The learning rate rises linearly during the warm-up. It then decays to 0 along a cosine or a straight line, or
drops tenfold at the points in `optimizer.drops`.

**Built-in optimizers.** `optimizer.name` can be:

- `adamw`: Adam with decoupled weight decay.
- `sgd`: SGD with Nesterov momentum. The weight decay is added to the gradient.
- `muon`: Muon, which orthogonalizes the updates of 2-D convolutions and of the matrices that
  `optimizer.matrices` selects. The other parameters use Adam at a tenth of the learning rate.
- `unit_muon`: Muon that also keeps the norm of each convolution kernel constant.

**Other optimizers.** `optimizer.name` can also be the import path of a function, which is called as
`make(schedule, **config.optimizer.args)`. Any optimizer in `optax` or `optax.contrib` works, if its first
argument can be a schedule:

```sh
python -m train.main --config=configs/mnist.py --config.optimizer.name=optax:lion
```

Pass its arguments as flags such as `--config.optimizer.args.weight_decay=0.1`.

Your own function, named as `my_file.py:make`, must return an `optax.GradientTransformation`. Its file is
copied into the workdir and checked, as a model's file is.

```python
import optax


def make(schedule):
    return optax.chain(optax.adaptive_grad_clip(0.01), optax.sgd(schedule, momentum=0.9))
```

With an import path, the other fields of `optimizer` apply as follows:

- `learning_rate`, `warmup`, `schedule` and `drops` define the schedule.
- `clip_norm` clips the gradient before the optimizer sees it.
- `rates` scales the updates afterwards. Note that the `cifar10` and `transfer` configs set a rate for `head`.
- `momentum`, `beta1`, `beta2`, `weight_decay` and `matrices` are not used, and changing one is rejected. Use
  `args` instead.

The optimizer's `update` also receives `value`, `grad`, `value_fn` and `obj_fn`, which optimizers such as
`optax:lbfgs` and `optax.contrib:sophia` need. A schedule-free optimizer is evaluated at its training
parameters, not at its averaged ones.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from ml_collections import ConfigDict

from input_pipeline.support import unknown_name
from train.config_fields import is_import_path
from train.user_code import NO_TRUST, UserCode, check_arguments

# The optimizers of these modules are not the user's code, so an untrusted workdir may name them.
_OPTAX_MODULES = {"optax": optax, "optax.contrib": optax.contrib}


def create_schedule(config: ConfigDict, num_steps: int) -> optax.Schedule:
    """Returns each step's learning rate: a linear warm-up, and then a decay to 0 or tenfold drops."""
    warmup = min(round(config.warmup * num_steps), num_steps - 1)
    if config.drops:
        steps = [round(fraction * num_steps) - warmup for fraction in config.drops]
        scales = {step: 0.1 ** steps.count(step) for step in steps}
        after_warmup = optax.piecewise_constant_schedule(config.learning_rate, scales)
    elif config.schedule == "linear":
        after_warmup = optax.linear_schedule(config.learning_rate, 0, num_steps - warmup)
    else:
        after_warmup = optax.cosine_decay_schedule(config.learning_rate, num_steps - warmup)
    during_warmup = optax.linear_schedule(0, config.learning_rate, warmup)
    schedule = optax.join_schedules([during_warmup, after_warmup], [warmup])
    # Counting from 1 keeps the warm-up from wasting the first step.
    return lambda step: schedule(step + (step < warmup))


def create_optimizer(
    config: ConfigDict, num_steps: int, code: UserCode | None = None
) -> optax.GradientTransformationExtraArgs:
    """Returns the optimizer that the config's `optimizer` group describes. `code` imports a user's own."""
    schedule = create_schedule(config, num_steps)
    clip = optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()
    rates = [
        optax.masked(optax.scale(rate / config.learning_rate), _rate_mask(name, [*config.rates]))
        for name, rate in config.rates.items()
    ]
    if factory := import_factory(config, code or UserCode(NO_TRUST)):
        imported = factory(schedule)
        if isinstance(imported, optax.MultiSteps):
            imported = imported.gradient_transformation()
        if not isinstance(imported, optax.GradientTransformation):
            raise ValueError(
                f"{config.name} must return an optax.GradientTransformation, such as optax.adam(schedule), "
                f"not a {type(imported).__name__}."
            )
        return optax.chain(clip, imported, *rates)
    # Biases, norms, embeddings and dynamics take no weight decay.
    is_kernel = _mask(lambda path: "kernel" in "/".join(path))
    decay = optax.add_decayed_weights(config.weight_decay, mask=is_kernel)
    adam = optax.scale_by_adam(b1=config.momentum if config.beta1 is None else config.beta1, b2=config.beta2)
    updates = {
        "adamw": optax.chain(adam, decay),
        "muon": optax.chain(_muon(adam, config.matrices), decay),
        "unit_muon": optax.chain(_muon(adam, config.matrices, beta=config.momentum, ns_steps=3), decay),
        "sgd": optax.chain(decay, optax.trace(config.momentum, nesterov=True)),
    }
    # A checkpoint holds a state for each link, so adding even an identity would break older checkpoints.
    links = [clip, updates[config.name], *rates, optax.scale_by_learning_rate(schedule)]
    if config.name == "unit_muon":
        links.append(_preserve_kernel_norms())
    return optax.chain(*links)


def import_factory(config: ConfigDict, code: UserCode) -> Callable[[optax.Schedule], Any] | None:
    """Returns the function that `config.name` names, with its arguments, or None for a built-in optimizer."""
    if not is_import_path(config.name):
        return None
    location, _, name = config.name.rpartition(":")
    if location in _OPTAX_MODULES:
        offered = {k: v for k, v in vars(_OPTAX_MODULES[location]).items() if _takes_a_schedule(v)}
        if name not in offered:
            raise unknown_name(f"optimizer that takes a schedule first in {location}:", name, offered)
        factory = offered[name]
    else:
        factory = code.resolve("optimizer.name", config.name)
    arguments = config.args.to_dict()
    if "learning_rate" in arguments:
        raise ValueError("Set config.optimizer.learning_rate, not config.optimizer.args.learning_rate.")
    check_arguments(config.name, factory, ["schedule"], "optimizer.args", arguments)
    return functools.partial(factory, **arguments)


def _takes_a_schedule(value: Any) -> bool:
    """Returns whether a member of Optax is an optimizer that takes a schedule. A few take only a number."""
    if not inspect.isfunction(value) or value.__name__.startswith("scale_by"):
        return False
    first = next(iter(inspect.signature(value).parameters.values()), None)
    return first is not None and first.name == "learning_rate" and "Callable" in str(first.annotation)


def unused_fields(config: ConfigDict, model: nnx.Module) -> dict[str, str]:
    """Returns the fields of the `optimizer` group that have no effect on this model, each with the reason."""
    paths = [_path_parts(path) for path, _ in jax.tree.leaves_with_path(nnx.state(model, nnx.Param))]
    parts = ", ".join(sorted({part for path in paths for part in path if not part.isdecimal()}))
    selectors = [(f"rates.{name}", name) for name in config.rates]
    selectors += [("matrices", name) for name in config.matrices]
    unused = {
        f"optimizer.{field}": f"no part of a parameter's path is {name!r}, among {parts}"
        for field, name in selectors
        if not any(selects(name, path) for path in paths)
    }
    if config.name not in ("muon", "unit_muon"):
        unused["optimizer.matrices"] = "the optimizer is not the built-in Muon"
    if is_import_path(config.name):
        fields = ["optimizer.momentum", "optimizer.beta1", "optimizer.beta2", "optimizer.weight_decay"]
        unused |= dict.fromkeys(fields, f"{config.name} takes its arguments from config.optimizer.args")
    else:
        unused["optimizer.args"] = "config.optimizer.name is not an import path"
    if config.name == "sgd":
        unused |= dict.fromkeys(["optimizer.beta1", "optimizer.beta2"], "the optimizer is SGD")
    elif config.name in ("adamw", "muon") and config.beta1 is not None:
        unused["optimizer.momentum"] = "config.optimizer.beta1 is set"
    if config.drops:
        unused["optimizer.schedule"] = "config.optimizer.drops is set"
    return unused


def selects(name: str, path: tuple[str, ...]) -> bool:
    """Returns whether `name`, such as "head" or "blocks/0", matches whole parts of a parameter's path."""
    return f"/{name}/" in f"/{'/'.join(path)}/"


def _muon(
    adam: optax.GradientTransformation, matrices: Sequence[str], **options: Any
) -> optax.GradientTransformation:
    """Orthogonalizes the updates of convolutions and of `matrices`. The rest get a tenth of Adam's update."""

    def as_matrix(param: jax.Array) -> optax.contrib.MuonDimensionNumbers:
        return optax.contrib.MuonDimensionNumbers(tuple(range(param.ndim - 1)), param.ndim - 1)

    def optimizer_for(path: Any, param: jax.Array) -> str:
        is_named = param.ndim == 2 and any(selects(name, _path_parts(path)) for name in matrices)
        return "muon" if param.ndim == 4 or is_named else "adam"

    muon = optax.contrib.scale_by_muon(
        **options,
        weight_dimension_numbers=lambda params: jax.tree.map(as_matrix, params),
    )
    return optax.partition(
        {"muon": muon, "adam": optax.chain(adam, optax.scale(0.1))},
        lambda params: jax.tree.map_with_path(optimizer_for, params),
    )


def _preserve_kernel_norms() -> optax.GradientTransformation:
    """Rescales each convolution to its previous norm, so that the learning rate sets how far it rotates."""

    def rescale(update: jax.Array, param: jax.Array) -> jax.Array:
        if param.ndim != 4:
            return update
        before, after = optax.tree.norm(param), optax.tree.norm(param + update)
        return (param + update) * jnp.where(before * after > 0, before / after, 1) - param

    return optax.stateless_with_tree_map(rescale)


def _rate_mask(name: str, names: list[str]) -> Callable[[Any], Any]:
    """Masks the parameters that take `name`'s rate. Of several matches, the last to end in the path wins."""

    def best_match(path: tuple[str, ...]) -> str | None:
        text = f"/{'/'.join(path)}/"
        matches = (each for each in names if selects(each, path))
        return max(matches, key=lambda each: (text.rfind(f"/{each}/") + len(each), len(each)), default=None)

    return _mask(lambda path: best_match(path) == name)


def _mask(predicate: Callable[[tuple[str, ...]], bool]) -> Callable[[Any], Any]:
    """Returns an Optax mask of the parameters whose paths satisfy `predicate`."""
    return lambda params: jax.tree.map_with_path(lambda path, _: predicate(_path_parts(path)), params)


def _path_parts(path: Any) -> tuple[str, ...]:
    return tuple(str(entry.key) for entry in path if isinstance(entry, jax.tree_util.DictKey))
