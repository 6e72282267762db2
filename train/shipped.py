"""The configs that come with the package."""

import importlib
import pkgutil
from types import ModuleType

from ml_collections import ConfigDict

from input_pipeline.support import unknown_name


def config_names() -> list[str]:
    modules = pkgutil.iter_modules(importlib.import_module("train.configs").__path__)
    return [module.name for module in modules if not module.name.startswith("_")]


def config_module(name: str) -> ModuleType:
    """Returns a config's module, which has `get_config` and the names of its `VARIANTS`."""
    if name not in config_names():
        raise unknown_name("config", name, config_names())
    return importlib.import_module(f"train.configs.{name}")


def shipped_config(name: str) -> ConfigDict:
    """Returns a new copy of one of our configs, such as "cifar10" or the variant "cifar10:full"."""
    stem, _, variant = name.partition(":")
    return config_module(stem).get_config(variant)
