"""Reads and imports the code behind an import path: "file.py:Name" or "package.module:Name"."""

import ast
import contextlib
import functools
import importlib
import importlib.util
import itertools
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
# The first file and content that each module name stood for, which is what Python has in `sys.modules`.
_FIRST_IMPORTED: dict[str, tuple[Path, bytes]] = {}


class Source(NamedTuple):
    """A file of the user's, with the files that it imports from the same root.

    Attributes:
        root: The folder that its imports start from.
        file: Its path under `root`.
        contents: Each file's path under `root` with its bytes, `file` among them.
    """

    root: Path
    file: str
    contents: tuple[tuple[str, bytes], ...]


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


def _read_source(root: Path, file: Path) -> Source:
    first = file.relative_to(root).as_posix()
    contents, waiting = dict[str, bytes](), [first]
    while waiting:
        name = waiting.pop()
        if name not in contents:
            contents[name] = (root / name).read_bytes()
            for module in _imported_modules(root, name, contents[name]):
                stem = module.replace(".", "/")
                found = [each for each in (f"{stem}.py", f"{stem}/__init__.py") if (root / each).is_file()]
                if found and not _is_installed(module.partition(".")[0]):
                    waiting += found
    return Source(root, first, tuple(sorted(contents.items())))


def _imported_modules(root: Path, name: str, content: bytes) -> Iterator[str]:
    """Yields every module that running a file may import, with the packages above it and above the file."""
    package = Path(name).parent.parts
    paths = [list(package)]
    for node in ast.walk(ast.parse(content, root / name)):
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
    is_lone_file = where.endswith(".py")
    modules = {
        name.removesuffix(".py"): (source.root / name, content)
        for name, content in source.contents
        if name != source.file or not is_lone_file
    }
    is_stale = is_copy or [
        name for name, now in modules.items() if _FIRST_IMPORTED.setdefault(name, now) != now
    ]
    with _importing_afresh(source.root, {name.partition("/")[0] for name in modules} if is_stale else ()):
        if not is_lone_file:
            return importlib.import_module(where)
        file = source.root / source.file
        spec: Any = importlib.util.spec_from_file_location(f"_train_file_{next(_FILE_NUMBERS)}", file)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        exec(compile(dict(source.contents)[source.file], file, "exec"), vars(module))
        return module


@contextlib.contextmanager
def _importing_afresh(root: Path, packages: Collection[str]) -> Iterator[None]:
    """Lets the block import from `root`. It gets new `packages`, and the program keeps its own."""

    def take_modules() -> dict[str, ModuleType]:
        names = [name for name in sys.modules if name.partition(".")[0] in packages]
        return {name: sys.modules.pop(name) for name in names}

    if str(root) not in sys.path:
        sys.path.append(str(root))
    if not packages:
        yield
        return
    theirs = take_modules()
    sys.path.insert(0, str(root))
    try:
        yield
    finally:
        sys.path.remove(str(root))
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
