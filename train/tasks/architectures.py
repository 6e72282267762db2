"""Classifiers by name or by import path."""

import functools
import inspect

from flax import linen, nnx
from ml_collections import ConfigDict

from input_pipeline.support import unknown_name
from train import models
from train.user_code.trust import UserCode

# Each takes its arguments from the config's group of the same name, if the task has that group.
CLASSIFIERS = {
    "airbench": models.Airbench,
    "convnet": models.ConvNet,
    "resnet": models.ResNet,
    "ssm": models.StateSpaceModel,
    "transformer": models.Transformer,
    "vit": models.ViT,
}


def classifier(config: ConfigDict, code: UserCode) -> functools.partial[nnx.Module]:
    """Returns what `config.model` names, as a function of `(input_shape, num_classes, *, rngs)`."""
    offered = [name for name in CLASSIFIERS if name in config]
    if config.model in offered:
        return functools.partial(CLASSIFIERS[config.model], **config[config.model])
    if ":" not in config.model:
        raise ValueError(
            f"{unknown_name('model', config.model, offered)} Or name your own, as my_file.py:MyNet."
        )
    found = code.resolve("model", config.model)
    if isinstance(found, type) and issubclass(found, linen.Module):
        raise ValueError(
            f"{config.model} is a Linen module. Wrap it in nnx.bridge: see examples/own_model.py."
        )
    parameters = inspect.signature(found.__init__ if isinstance(found, type) else found).parameters  # type: ignore[misc]
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        unknown = [name for name in config.model_args if name not in parameters]
        if unknown:
            keywords = [name for name in parameters if name not in ("self", "rngs")][2:]
            raise unknown_name(f"argument of {config.model} in config.model_args:", unknown[0], keywords)
    return functools.partial(found, **config.model_args)


def unused_fields(config: ConfigDict) -> dict[str, str]:
    if config.get("model") not in CLASSIFIERS:
        return {}
    return {"model_args": f"{config.model} takes its arguments from config.{config.model}"}
