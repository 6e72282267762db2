"""Our `models` and `configs`, found by where they lie, because a user's folder often has its own."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ml_collections import ConfigDict

from input_pipeline.support import unknown_name

_ROOT = Path(__file__).resolve().parents[1]
CONFIGS = {file.name: file for file in sorted(_ROOT.glob("configs/[!_]*.py"))}


@functools.cache
def package(name: str) -> ModuleType:
    """Under its plain name if that leads to it anyway, and otherwise under a name that is nobody else's."""
    if _leads_to_ours(importlib.util.find_spec(name)):
        return importlib.import_module(name)
    return import_file(f"_train_{name}", _ROOT / name / "__init__.py")


def import_file(name: str, path: Path) -> ModuleType:
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _leads_to_ours(spec: Any) -> bool:
    return bool(spec and spec.origin) and Path(spec.origin).resolve() == _ROOT / spec.name / "__init__.py"


@contextlib.contextmanager
def reading_config(file: Path) -> Iterator[None]:
    """While one of our config files is read, its `from configs import ...` gives ours."""
    ours, theirs = file.resolve() in CONFIGS.values(), sys.modules.get("configs")
    if ours:
        sys.modules["configs"] = package("configs")
    try:
        yield
    finally:
        if theirs:
            sys.modules["configs"] = theirs
        elif ours and sys.modules["configs"].__name__ != "configs":
            del sys.modules["configs"]


def shipped_config(name: str) -> ConfigDict:
    """One of our configs, such as "cifar10" or "cifar10:full", even beside a `configs` of your own."""
    stem, _, variant = name.partition(":")
    if f"{stem}.py" not in CONFIGS:
        raise unknown_name("config", stem, (file.stem for file in CONFIGS.values()))
    with reading_config(CONFIGS[f"{stem}.py"]):
        return importlib.import_module(f"{package('configs').__name__}.{stem}").get_config(variant)


def make_way_for_users_folders() -> None:
    """Python prefers an installed package to a folder with no __init__.py. This puts the folder first.

    What the folder lacks is still ours, so `from configs import cifar10` works from inside it.
    """
    for name in {"models", "configs"} - sys.modules.keys():
        found = importlib.util.find_spec(name)
        folders = (Path(entry, name).resolve() for entry in sys.path)
        plain = [str(each) for each in folders if each.is_dir() and not (each / "__init__.py").exists()]
        if plain and found and (found.origin is None or _leads_to_ours(found)):
            spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [*plain, str(_ROOT / name)]
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            vars(module)["__getattr__"] = functools.partial(_public_name, name)


def _public_name(package_name: str, name: str) -> Any:
    if name.startswith("_") or name not in package(package_name).__all__:
        raise AttributeError(f"module {package_name!r} has no attribute {name!r}")
    return getattr(package(package_name), name)
