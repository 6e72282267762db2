"""Finding the class or function that is named as "file.py:Name" or "package.module:Name"."""

import functools
import importlib
import itertools
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from input_pipeline.support import unknown_name
from train.shipped import import_file

_FILES_SO_FAR = itertools.count()


def resolve(kind: str, path: str, short_names: Iterable[str] = ()) -> Any:
    """`kind` and `short_names` are for the message, where `path` is no import path."""
    where, _, name = path.rpartition(":")
    if not where:
        raise ValueError(f"{unknown_name(kind, path, short_names)} Or name your own, as my_file.py:MyClass.")
    module = _file(file) if (file := file_of(path)) else _module(where)
    if not callable(found := getattr(module, name, None)):
        if where == "__main__":
            raise ValueError(
                f"The {kind} {path} is one that a script or notebook defines, and this program has not. "
                f"Define {name} first; or put it in a file, and name it as my_file.py:{name}."
            )
        choices = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise unknown_name(f"{kind} in {where}:", name, choices)
    return found


def in_config(config: Mapping[str, Any]) -> dict[str, str]:
    """The fields that may hold an import path, each with what it holds."""
    return {name: config[name] for name in ("task", "model") if isinstance(config.get(name), str)}


def file_of(path: str) -> Path | None:
    """The file that an import path names, if it names one."""
    where = path.rpartition(":")[0]
    return Path(where).expanduser().resolve() if where.endswith(".py") else None


def path_of(found: Any) -> str:
    """The import path by which another program finds a function or class."""
    module: Any = sys.modules.get(getattr(found, "__module__", ""))
    name = getattr(found, "__qualname__", None)
    if not name or getattr(module, name, None) is not found or module.__name__ == "__main__":
        raise ValueError(f"{name or repr(found)} is not defined at the top of a file that can be imported")
    is_lone_file = not module.__package__ and getattr(module, "__file__", "").endswith(".py")
    return f"{module.__file__ if is_lone_file else module.__name__}:{name}"


def _file(path: Path) -> ModuleType:
    if not path.is_file():
        raise ValueError(f"There is no file {path}. Give its path from the folder that you run in.")
    return _version_of_file(path, path.read_bytes())


@functools.cache
def _version_of_file(path: Path, content: bytes) -> ModuleType:
    """Run once for each content, so that a notebook's next run has the edits since its last."""
    sys.path.append(str(path.parent))  # so that it can import the files beside it
    return import_file(f"_train_file_{next(_FILES_SO_FAR)}", path)


def _module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # it is there, and lacks something itself
            raise
        raise ValueError(f"There is no module {name}. For a file, write its path, with .py.") from None
