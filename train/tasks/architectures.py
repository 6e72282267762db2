"""Our `models` package, and classifiers by name or by import path."""

import functools
from typing import TYPE_CHECKING

from flax import linen, nnx
from ml_collections import ConfigDict

from train import shipped
from train.tasks.import_paths import resolve

if TYPE_CHECKING:
    import models
else:
    models = shipped.package("models")

# Paths inside our `models`. A config offers those that it has arguments for, in a field of the same name.
CLASSIFIERS = {
    "airbench": "airbench:Airbench",
    "convnet": "convnet:ConvNet",
    "resnet": "resnet:ResNet",
    "ssm": "state_space:StateSpaceModel",
    "transformer": "transformer:Transformer",
    "vit": "vit:ViT",
}


def classifier(config: ConfigDict) -> functools.partial[nnx.Module]:
    """What `config.model` names, as a function of `(input_shape, num_classes, *, rngs)`."""
    offered = {name: f"{models.__name__}.{path}" for name, path in CLASSIFIERS.items() if name in config}
    arguments = config[config.model] if config.model in offered else config.get("model_args", {})
    found = resolve("model", offered.get(config.model, config.model), offered)
    if isinstance(found, type) and issubclass(found, linen.Module):
        raise ValueError(
            f"{config.model} is a Linen module. Wrap it in nnx.bridge: see examples/own_model.py."
        )
    return functools.partial(found, **arguments)


def unused_classifiers(config: ConfigDict) -> dict[str, str]:
    """The groups that hold other models' arguments."""
    if "model" not in config:
        return {}
    others = {*CLASSIFIERS, "model_args"} - {config.model if config.model in CLASSIFIERS else "model_args"}
    return dict.fromkeys(others, f"config.model is {config.model}")
