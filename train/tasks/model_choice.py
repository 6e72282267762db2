"""Every built-in task can train a Flax NNX model of your own.

Set `config.model` to an import path: `my_file.py:MyNet` or `package.module:MyNet`. A file with relative
imports needs the second form. The workdir keeps a copy of the file. Wrap a Linen module with `nnx.bridge`, as
`examples/own_model.py` does.

**Construction.** The model is created as `MyNet(input_shape, num_classes, rngs=rngs, **config.model_args)`,
so a function that returns a model works too. The values in `model_args` must be JSON-serializable.

**Inputs and outputs.** Each task describes how it calls the model, and what the model must return. Unless the
task says otherwise, `input_shape` is `(H, W, C)`, and images are float arrays of shape `(B, H, W, C)` with
values from -1 to 1.

**Optional arguments.** The model receives these keyword arguments if its `__call__` declares them:

- `rngs` holds new random keys at each step, for dropout.
- `train`, `training` and `is_training` are true in a training step.
- `deterministic` is true outside a training step.

**State.** The training loop calls `model.train()` and `model.eval()`. It trains every `nnx.Param`, and saves
all other variables, such as batch statistics, beside them.

**Mixed precision.** `config.mixed_precision` applies `train.models.use_bfloat16` to the model. Its
convolutions, linear layers and batch norms then compute in bfloat16, except for a layer named `head`.
"""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from ml_collections import ConfigDict

from input_pipeline.support import unknown_name
from train import models
from train.config_fields import fields_of, is_import_path, kind_of
from train.errors import RunError
from train.user_code import UserCode, check_arguments

_TRAINING_FLAGS = ("train", "training", "is_training")


def _unet(input_shape: Sequence[int], num_classes: int, **options: Any) -> models.UNet:
    return models.UNet(input_shape[-1], num_classes, **options)


# Each takes its arguments from the config's group of the same name, if the task has that group.
MODELS: dict[str, Any] = {
    "airbench": models.Airbench,
    "convnet": models.ConvNet,
    "resnet": models.ResNet,
    "ssm": models.StateSpaceModel,
    "transformer": models.Transformer,
    "vit": models.ViT,
    "class_token_vit": models.ClassTokenViT,
    "segmenter": models.Segmenter,
    "detector": models.Detector,
    "unet": _unet,
    "vae": models.VAE,
}


def choose_model(config: ConfigDict, code: UserCode) -> functools.partial[nnx.Module]:
    """Returns the model that `config.model` names, as a function of `(input_shape, num_classes, *, rngs)`.

    For a VAE, the function takes no `num_classes`.
    """
    kind = kind_of(config)
    # A task offers the models whose groups of fields it has.
    needs = [field.needs for field in fields_of(kind).values() if field.needs]
    offered = sorted({value for name, value in needs if name == "model"})
    if config.model in offered:
        return functools.partial(MODELS[config.model], **config[config.model])
    if not is_import_path(config.model):
        raise ValueError(
            f"{unknown_name('model', config.model, offered)} Or name your own, as my_file.py:MyNet."
        )
    found = code.resolve("model", config.model)
    if isinstance(found, type) and issubclass(found, linen.Module):
        raise ValueError(
            f"{config.model} is a Linen module. Wrap it in nnx.bridge: see examples/own_model.py."
        )
    positional = ["input_shape"] if kind == "vae" else ["input_shape", "num_classes"]
    check_arguments(config.model, found, positional, "model_args", ["rngs", *config.model_args])
    return functools.partial(found, **config.model_args)


def unused_model_fields(config: ConfigDict) -> dict[str, str]:
    """Returns the fields that `config.model` leaves unused, each with the reason."""
    if is_import_path(config.model):
        return {}
    return {"model_args": f"{config.model} takes its arguments from config.{config.model}"}


def call_model(
    model: Any, *inputs: jax.Array, shape: Sequence[int], rngs: nnx.Rngs | None = None, training: bool = False
) -> jax.Array:
    """Calls a model, or one of its methods, with the optional keyword arguments that it declares.

    Args:
        model: What to call.
        *inputs: Its positional arguments.
        shape: The shape that its result must have.
        rngs: The random keys for dropout. The default is a fixed set of keys.
        training: Whether this is a training step.

    Returns:
        The result as float32.

    Raises:
        RunError: If the model does not take these inputs, or its result is not one array of that shape.
    """
    keywords = usual_arguments(model, rngs, training)
    try:
        inspect.signature(model).bind(*inputs, **keywords)
    except TypeError as error:
        raise RunError(
            f"This task calls its model with {len(inputs)} array(s), which fails: {error}. "
            "docs/reference/tasks.md says how each task calls its model."
        ) from None
    outputs = model(*inputs, **keywords)
    found = getattr(outputs, "shape", None)
    if found != tuple(shape):
        is_last_axis = found is not None and found[:-1] == tuple(shape[:-1])
        fix = f"End it in a layer of {shape[-1]} outputs." if is_last_axis else "Change what it returns."
        raise RunError(
            f"For inputs of shape {inputs[0].shape}, the model must give one array of shape {tuple(shape)}, "
            f"not {found or f'a {type(outputs).__name__}'}. {fix}"
        )
    return outputs.astype(jnp.float32)


def usual_arguments(model: Any, rngs: nnx.Rngs | None, training: bool) -> dict[str, Any]:
    """Returns those of `rngs`, `deterministic` and the training flags that a model's signature declares."""
    offered = {"rngs": nnx.Rngs(0) if rngs is None else rngs, "deterministic": not training}
    offered |= dict.fromkeys(_TRAINING_FLAGS, training)
    parameters = inspect.signature(model).parameters
    return {name: value for name, value in offered.items() if name in parameters}
