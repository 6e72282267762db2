"""Decides which of the user's code a run may import, and makes sure that it is the code that was trained."""

import ast
import contextlib
import functools
import importlib
import importlib.util
import itertools
import os
import sys
import sysconfig
import traceback
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from input_pipeline import support
from input_pipeline.support import unknown_name
from train import serialization as checksums
from train.errors import RunError

# Reads and imports the code behind an import path: "file.py:Name" or "package.module:Name".


_OUR_FOLDERS = [
    Path(__file__).resolve().parents[1] / name for name in ("train", "input_pipeline", "models", "configs")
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


# Tells an error in the user's code, which keeps its traceback, from one of ours, which gets a line.


def if_the_users(error: BaseException, config: Any = None) -> str | None:
    """Returns the traceback, if the error passed through their code. `config` may name their package."""
    paths = [str(config.get(name)) for name in ("task", "model")] if config else []
    packages = {path.partition(":")[0].partition(".")[0] for path in paths if ":" in path} - {"train"}
    cause: BaseException | None = error
    while cause:
        frames = (frame for frame, _ in traceback.walk_tb(cause.__traceback__))
        if isinstance(cause, SyntaxError) or any(_is_the_users(frame, packages) for frame in frames):
            return "".join(traceback.format_exception(cause)).rstrip()
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
    return None


def _is_the_users(frame: FrameType, packages: Collection[str]) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package in packages or is_users_file(Path(frame.f_code.co_filename).resolve())


# Decides which of the user's code a run may import, and makes sure that it is the code that was trained.


CODE = "code"  # the workdir's folder of copies
ADOPTING = (
    f"To go on with your files as they are now, move task.json and any {CODE}/ out of the workdir. The run "
    "then needs its data."
)

Entry = Mapping[str, Any]  # what task.json holds about one source


class Trust(NamedTuple):
    """What the user has allowed to run.

    Attributes:
        named: The config fields whose import paths the user wrote, and which did not come from a workdir.
        workdir: Whether the code that a workdir names may run too. It is `trust_code`.
    """

    named: Collection[str] = ()
    workdir: bool = False


OWN_CONFIG, NO_TRUST = Trust(named=("task", "model")), Trust()


class _Import(NamedTuple):
    where: str  # the first half of an import path
    source: Source | None
    is_copy: bool = False


class UserCode:
    """Imports the user's code for one run.

    Args:
        trust: What may run.
        folder: The workdir of a run that has started.
        saved: That run's entries, as `describe` gave them.
    """

    def __init__(self, trust: Trust, folder: Path = Path(), saved: Mapping[str, Entry] | None = None) -> None:
        self._trust, self._folder, self._saved = trust, folder, saved or {}
        self._found: dict[tuple[str, str], Any] = {}
        self._imports: dict[str, _Import] = {}  # by role

    def resolve(self, role: str, path: str) -> Any:
        """Returns what an import path names. `role` is "task", "model" or "transform"."""
        if (role, path) not in self._found:  # An edit during the run must not reach it.
            chosen = self._choose(role, path)
            if chosen.source:
                self._imports[role] = chosen
                module = import_source(chosen.where, chosen.source, is_copy=chosen.is_copy)
            else:
                module = importlib.import_module(chosen.where)
            found = find_callable(role, module, path)
            if (
                role not in self._trust.named
                and not self._trust.workdir
                and found.__module__ != module.__name__
            ):
                raise _untrusted(role, path)
            self._found[role, path] = found
        return self._found[role, path]

    def path_of(self, transform: Any) -> str:
        """Returns the import path of a transform's function or class, and notes its source to be copied."""
        path = path_of(transform)
        where = path.rpartition(":")[0]
        if where not in (each.where for each in self._imports.values()):
            self._imports[f"transform{len(self._imports)}"] = _Import(where, find_source(where))
        return path

    def text_of(self, role: str) -> str | None:
        """Returns all the source code of a role that has been resolved, if it has files of its own."""
        source = self._imports[role].source if role in self._imports else None
        return (
            b"\n".join(content for _, content in source.contents).decode(errors="replace") if source else None
        )

    def describe(self) -> tuple[dict[str, Entry], dict[str, bytes]]:
        """Returns the entries for task.json, and the copies to write, by their paths in the workdir."""
        entries, copies = dict[str, Entry](), dict[str, bytes]()
        for role, (where, source, _) in self._imports.items():
            if source:
                copies |= {f"{CODE}/{role}/{name}": content for name, content in source.contents}
                entries[role] = {
                    "where": where,
                    "root": str(source.root),
                    "copy": f"{CODE}/{role}",
                    "file": source.file,
                    "folders": source.folders,
                    "checksums": {name: checksums.of_file(content) for name, content in source.contents},
                }
        return entries, copies

    def _choose(self, role: str, path: str) -> _Import:
        where = path.rpartition(":")[0]
        in_task = self._in_the_tasks_files(where) if role == "transform" else None
        if in_task:
            return in_task
        entry = self._saved.get(role) or next((x for x in self._saved.values() if x["where"] == where), None)
        if role in self._trust.named:
            source = find_source(where)
            if source and entry:
                self._check_unchanged(source, entry)
            return _Import(where, source)
        if not self._trust.workdir:
            raise _untrusted(role, path)
        return self._as_trained(where, entry) if entry else _Import(where, find_source(where))

    def _in_the_tasks_files(self, where: str) -> _Import | None:
        """Finds a module among the task's files, which have been allowed and checked already."""
        task = self._imports.get("task")
        if not (task and task.source):
            return None
        if Path(where).name == Path(task.source.file).name:
            return task
        name = Path(where).stem if where.endswith(".py") else where
        return task._replace(where=name) if name in task.source.modules() else None

    def _check_unchanged(self, source: Source, entry: Entry) -> None:
        now = [(Path(name).name, checksums.of_file(content)) for name, content in source.contents]
        for name, checksum in entry["checksums"].items():
            if (Path(name).name, checksum) not in now:
                use_the_copy = (
                    "To use the run's own copy, give only --workdir and --trust_code, or trust_code=True."
                )
                raise RunError(
                    f"{name} has changed since this run was trained. For a new experiment, choose a new "
                    f"--workdir. {use_the_copy if entry['copy'] else ADOPTING}"
                )

    def _as_trained(self, where: str, entry: Entry) -> _Import:
        """Prefers the unchanged original to the copy, as the code may read other files beside it."""
        original, copy = Path(entry["root"]), self._folder / entry["copy"]
        for root in (original, copy, Path.cwd()):
            contents = _read_if_unchanged(entry, root)
            if contents:
                source = Source(root, entry["file"], tuple(entry["folders"]), contents)
                return _Import(where, source, is_copy=root != original)
        raise RunError(
            f"This run needs {original / entry['file']} and what it imports as they were in training. They "
            f"have changed or are gone, and {support.shown(copy)} has no unchanged copy. Restore them. "
            f"{ADOPTING}"
        )


def _untrusted(role: str, path: str) -> RunError:
    return RunError(
        f"The run's {role} is {path}, so opening it would run that code. If you trust this workdir, add "
        "--trust_code, or in Python pass trust_code=True."
    )


def _read_if_unchanged(entry: Entry, root: Path) -> tuple[tuple[str, bytes], ...] | None:
    contents = {}
    for name, checksum in sorted(entry["checksums"].items()):
        support.fetch_file(root / name)
        if not (root / name).is_file():
            return None
        contents[name] = (root / name).read_bytes()
        if checksums.of_file(contents[name]) != checksum:
            return None
    return tuple(contents.items())
