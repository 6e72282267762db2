"""Finds the model that `config.model` names, and calls it, for every built-in task."""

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
    """Returns what `config.model` names, as a function of `(input_shape, num_classes, *, rngs)`.

    A VAE's takes no `num_classes`.
    """
    kind = kind_of(config)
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
    """Calls a model, or one of its methods, with those of the usual keyword arguments that it takes.

    Args:
        model: What to call.
        *inputs: Its positional arguments.
        shape: The shape that its result must have.
        rngs: The random keys for dropout. The default is fixed ones.
        training: Whether this is a train step.

    Returns:
        The result as float32.

    Raises:
        RunError: If the result is not one array of that shape.
    """
    keywords = usual_arguments(model, rngs, training)
    try:
        inspect.signature(model).bind(*inputs, **keywords)
    except TypeError as error:
        raise RunError(
            f"This task calls its model with {len(inputs)} array(s), which fails: {error}. "
            "docs/extending.md has each task's call."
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
    """Returns `rngs`, `deterministic`, and `train` under each of its names, as far as a model takes them."""
    offered = {"rngs": nnx.Rngs(0) if rngs is None else rngs, "deterministic": not training}
    offered |= dict.fromkeys(_TRAINING_FLAGS, training)
    parameters = inspect.signature(model).parameters
    return {name: value for name, value in offered.items() if name in parameters}
