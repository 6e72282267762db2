"""Reads and imports the code behind an import path: "file.py:Name" or "package.module:Name"."""

import ast
import contextlib
import functools
import importlib
import importlib.util
import itertools
import os
import sys
import sysconfig
from collections.abc import Collection, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from input_pipeline.support import unknown_name

_OUR_FOLDERS = [
    Path(__file__).resolve().parents[2] / name for name in ("train", "input_pipeline", "models", "configs")
]
_FILE_NUMBERS = itertools.count()
# Each file's content when a run first imported it, which is the version that Python has in `sys.modules`.
_FIRST_IMPORTED: dict[Path, bytes] = {}


class Source(NamedTuple):
    """A file of the user's, with the other files of theirs that it imports.

    Attributes:
        root: A folder that holds them all.
        file: Its path under `root`.
        folders: The folders under `root` that the imports start from, as `sys.path` would list them.
        contents: Each file's path under `root` with its bytes, `file` among them.
    """

    root: Path
    file: str
    folders: tuple[str, ...]
    contents: tuple[tuple[str, bytes], ...]

    def modules(self) -> dict[str, Path]:
        """Returns the names that the files can be imported by, each with the folder that it starts from."""
        modules = {}
        for folder, (name, _) in itertools.product(reversed(self.folders), self.contents):
            if Path(name).is_relative_to(folder):
                parts = Path(name).relative_to(folder).with_suffix("").parts
                if parts[0].isidentifier() and not _is_installed(parts[0]):
                    modules[".".join(parts).removesuffix(".__init__")] = self.root / folder
        return modules


def is_users_file(file: Path) -> bool:
    """Returns whether a file is neither ours, nor Python's, nor part of an installed package."""
    if not file.is_file() or {"site-packages", "dist-packages"} & set(file.parts):
        return False
    others = [*_OUR_FOLDERS, Path(sysconfig.get_path("stdlib")).resolve()]
    return not any(map(file.is_relative_to, others))


def find_source(where: str) -> Source | None:
    """Reads the file or module of an import path. Returns None for `__main__` or an installed module."""
    if where.endswith(".py"):
        file = Path(where).expanduser().resolve()
        if not file.is_file():
            raise ValueError(f"There is no file {file}. Give its path from the folder that you run in.")
        return _read_source(file.parent, file)
    if where == "__main__":
        return None
    try:
        spec = importlib.util.find_spec(where)
    except ModuleNotFoundError as error:
        if not f"{where}.".startswith(f"{error.name}."):  # The package is there, and lacks something itself.
            raise
        spec = None
    if spec is None:
        raise ValueError(f"There is no module {where}. For a file, write its path, with .py.")
    file = Path(spec.origin or "").absolute()
    if file.suffix != ".py" or not is_users_file(file.resolve()):
        return None
    return _read_source(file.parents[where.count(".") + (file.name == "__init__.py")], file)


def _read_source(home: Path, first: Path) -> Source:
    """Follows a file's imports into `home`, which is its own folder or its package's, and into `sys.path`."""
    search = [home, *(Path(folder).resolve() for folder in sys.path)]
    contents, waiting = dict[Path, bytes](), [(home, first)]
    used = {home}
    while waiting:
        folder, file = waiting.pop()
        if file in contents:
            continue
        contents[file] = file.read_bytes()
        used.add(folder)
        for module in _imported_modules(folder, file, contents[file]):
            stem = module.replace(".", "/")
            places = (
                (each, each / name) for each in search for name in (f"{stem}/__init__.py", f"{stem}.py")
            )
            found = next((place for place in places if is_users_file(place[1])), None)
            if found and not _is_installed(module.partition(".")[0]):
                waiting.append(found)
    root = Path(os.path.commonpath(used))
    return Source(
        root,
        first.relative_to(root).as_posix(),
        tuple(folder.relative_to(root).as_posix() for folder in sorted(used, key=search.index)),
        tuple(sorted((file.relative_to(root).as_posix(), content) for file, content in contents.items())),
    )


def _imported_modules(folder: Path, file: Path, content: bytes) -> Iterator[str]:
    """Yields every module that running a file may import, with the packages above it and above the file."""
    package = file.parent.relative_to(folder).parts
    paths = [list(package)]
    for node in ast.walk(ast.parse(content, file)):
        if isinstance(node, ast.Import):
            paths += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else ()
            module = node.module.split(".") if node.module else []
            paths += [[*start, *module, alias.name] for alias in node.names]
    for path in paths:
        yield from itertools.accumulate(path, "{}.{}".format)


def _is_installed(name: str) -> bool:
    """Returns whether importing a top-level name gives code that is not the user's."""
    spec = None if name == "__main__" else importlib.util.find_spec(name)
    return bool(spec and spec.origin and not is_users_file(Path(spec.origin).resolve()))


@functools.cache
def import_source(where: str, source: Source, *, is_copy: bool = False) -> ModuleType:
    """Runs a source once for each content, so that a notebook's next run has the edits since its last."""
    file, is_lone_file = source.root / source.file, where.endswith(".py")
    folders = [str(source.root / folder) for folder in source.folders]
    sys.path += [folder for folder in folders if folder not in sys.path]
    others = tuple(each for each in source.contents if each[0] != source.file or not is_lone_file)
    packages = {
        name.partition(".")[0]: home for name, home in source._replace(contents=others).modules().items()
    }
    edits = [name for name, now in others if _FIRST_IMPORTED.setdefault(source.root / name, now) != now]
    is_as_python_has_it = not (is_copy or edits) and all(itertools.starmap(_leads_to, packages.items()))
    with contextlib.nullcontext() if is_as_python_has_it else _importing_afresh(folders, packages):
        if not is_lone_file:
            return importlib.import_module(where)
        spec: Any = importlib.util.spec_from_file_location(f"_train_file_{next(_FILE_NUMBERS)}", file)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        exec(compile(dict(source.contents)[source.file], file, "exec"), vars(module))
        return module


def _leads_to(name: str, folder: Path) -> bool:
    """Returns whether importing a top-level name gives the module or package in `folder`."""
    spec = importlib.util.find_spec(name)
    places = spec and (spec.submodule_search_locations or [spec.origin or ""])
    return any(Path(place).parent.resolve() == folder.resolve() for place in places or ())


@contextlib.contextmanager
def _importing_afresh(folders: list[str], packages: Collection[str]) -> Iterator[None]:
    """Gives the block new `packages`, from `folders`. Afterwards the program has its own again."""

    def take_modules() -> dict[str, ModuleType]:
        names = [name for name in sys.modules if name.partition(".")[0] in packages]
        return {name: sys.modules.pop(name) for name in names}

    theirs = take_modules()
    sys.path[:0] = folders
    try:
        yield
    finally:
        for folder in folders:
            sys.path.remove(folder)
        take_modules()
        sys.modules.update(theirs)


def find_callable(role: str, module: ModuleType, path: str) -> Any:
    """Returns the class or function that an import path names in its module."""
    where, _, name = path.rpartition(":")
    found = getattr(module, name, None)
    if callable(found):
        return found
    if where == "__main__":
        raise ValueError(
            f"The {role} {path} is one that a script or notebook defines, and this program has not. "
            f"Define {name} first; or put it in a file, and name it as my_file.py:{name}."
        )
    choices = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
    raise unknown_name(f"{role} in {where}:", name, choices)


def path_of(found: Any) -> str:
    """Returns the import path by which another program finds a function or class."""
    module: Any = sys.modules.get(getattr(found, "__module__", ""))
    name = getattr(found, "__qualname__", None)
    if not name or getattr(module, name, None) is not found or module.__name__ == "__main__":
        raise ValueError(f"{name or repr(found)} is not defined at the top of a file that can be imported")
    is_lone_file = not module.__package__ and getattr(module, "__file__", "").endswith(".py")
    return f"{module.__file__ if is_lone_file else module.__name__}:{name}"
