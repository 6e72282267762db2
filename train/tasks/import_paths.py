"""Finding the class that a config names as "file.py:Name" or "package.module:Name"."""

import functools
import importlib
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from input_pipeline.support import unknown_name
from train.shipped import import_file


def resolve(kind: str, path: str, short_names: Iterable[str]) -> Any:
    """`kind` and `short_names` are for the message, where `path` is no import path."""
    where, _, name = path.rpartition(":")
    if not where:
        raise ValueError(f"{unknown_name(kind, path, short_names)} Or name your own, as my_file.py:MyClass.")
    module = _file(Path(where).expanduser().resolve()) if where.endswith(".py") else _module(where)
    if not callable(found := getattr(module, name, None)):
        choices = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise unknown_name(f"{kind} in {where}:", name, choices)
    return found


@functools.cache
def _file(path: Path) -> ModuleType:
    if not path.is_file():
        raise ValueError(f"There is no file {path}. Give its path from the folder that you run in.")
    sys.path.append(str(path.parent))  # so that it can import the files beside it
    return import_file(f"_train_file_{len(sys.modules)}", path)


def _module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # it is there, and lacks something itself
            raise
        raise ValueError(f"There is no module {name}. For a file, write its path, with .py.") from None
