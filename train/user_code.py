"""A config can name your own model, task, optimizer, tokenizer or callback by its import path.

An import path has the form `my_file.py:Name` or `package.module:Name`. A file's path is relative to the
current folder. A file that uses relative imports needs the second form. An error in your code is shown with
its traceback.

**Trust.** Opening a workdir never runs code unless you allow it. To load or resume a run that has your own
code, do one of these:

- Pass `--trust_code`, or `trust_code=True` to `train.load` or `train_and_evaluate`. This runs the code as it
  was trained: the original files if they are unchanged, and otherwise the copy in the workdir's `code/`
  folder. Do this only for workdirs that you trust.
- Give the import path yourself: in the `--config` file, in a flag such as `--config.model`, or in the config
  that you pass to `train_and_evaluate`. This runs the file that you name, and raises a `RunError` if it
  differs from the one that was trained.

**What is copied.** `code/` holds the named file or module, and your other Python files that it imports. It
does not hold callbacks, installed packages, `__main__`, or data files that the code reads, and those are not
checked for changes. An import inside a function may find your current file instead of the copy.

**Editing your code.** An edited file normally needs a new workdir. To continue the same run with it, for
example after fixing a crash in `pictures`, move `task.json` and `code/` out of the workdir and repeat the
original command.

**Scripts and notebooks.** `train_and_evaluate` imports a file again if you have edited it since the last
call. If your program has also imported that file itself, reload it before you train. Otherwise the old
version is trained while the new one is copied.

A class that is defined in the script or notebook has the path `__main__:MyNet`. Only a program that defines
that class can load the run, so move the class to a file for any run that you want to keep.
"""

# In this module, the part of an import path before the colon is its "location". A "purpose" is what the code
# does in the run: the config field that names it, or "transform".

import ast
import atexit
import contextlib
import functools
import importlib
import importlib.util
import inspect
import itertools
import os
import shutil
import sys
import sysconfig
import tempfile
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from input_pipeline import support
from input_pipeline.support import AnyPath, unknown_name
from train.errors import RunError
from train.serialization import file_checksum

CODE = "code"  # The workdir's folder that holds copies of the user's files.
# These are the fields whose code is copied there, and checked.
TRAINED_CODE = ("task", "model", "optimizer.name", "text.tokenizer")
HOW_TO_USE_CHANGED_CODE = (
    f"To go on with your files as they are now, move task.json and any {CODE}/ out of the workdir. The run "
    "then needs its data."
)

Entry = Mapping[str, Any]  # What task.json records about one `_SourceFiles`.

_OUR_FOLDERS = [
    Path(__file__).resolve().parents[1] / name for name in ("train", "input_pipeline", "models", "configs")
]
_MODULE_NUMBERS = itertools.count()
# Each file's content when a run first imported it, which is the version that Python has in `sys.modules`.
_FIRST_IMPORTED: dict[Path, bytes] = {}


class Trust(NamedTuple):
    """Says which code the user has allowed to run.

    Attributes:
        named: The config fields whose import paths the user wrote, and which did not come from a workdir.
        workdir: Whether the code that a workdir names may run too. `trust_code` sets it.
    """

    named: Collection[str] = ()
    workdir: bool = False

    def allows(self, purpose: str) -> bool:
        return self.workdir or purpose in self.named


OWN_CONFIG = Trust(named=(*TRAINED_CODE, "callbacks"))
NO_TRUST = Trust()


class _SourceFiles(NamedTuple):
    """A file of the user's, with the other files of theirs that it imports.

    Attributes:
        root: A folder that holds them all.
        file: The first file's path under `root`.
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


class _Import(NamedTuple):
    location: str
    source: _SourceFiles | None  # None for `__main__` and for an installed module.
    is_copy: bool = False


class UserCode:
    """Imports the user's code for one run.

    Args:
        trust: Which code may run.
        folder: The workdir of a run that has started.
        saved: That run's entries, as `describe` returned them.
    """

    def __init__(
        self, trust: Trust, folder: AnyPath = Path(), saved: Mapping[str, Entry] | None = None
    ) -> None:
        self._trust, self._folder, self._saved = trust, folder, saved or {}
        self._resolved: dict[tuple[str, str], Any] = {}
        self._imports: dict[str, _Import] = {}  # The keys are purposes.

    def resolve(self, purpose: str, path: str) -> Any:
        """Returns the class or function that an import path names. Later edits to its files are ignored.

        Args:
            purpose: The config field that has the path, or "transform".
            path: The import path.

        Raises:
            RunError: If the code is not trusted, or has changed since the run was trained.
            ValueError: If there is no such file, module or name.
        """
        if (purpose, path) not in self._resolved:
            chosen = self._choose_import(purpose, path)
            if chosen.source:
                self._imports[purpose] = chosen
                module = _import_source(chosen.location, chosen.source, is_copy=chosen.is_copy)
            else:
                module = importlib.import_module(chosen.location)
            found = _find_callable(purpose, module, path)
            if not self._trust.allows(purpose) and found.__module__ != module.__name__:
                raise _untrusted_error(purpose, path)
            self._resolved[purpose, path] = found
        return self._resolved[purpose, path]

    def has_resolved(self, purpose: str) -> bool:
        return any(each == purpose for each, _ in self._resolved)

    def path_of(self, transform: Any) -> str:
        """Returns the import path of a transform's function or class, and notes its source to be copied."""
        path = _import_path(transform)
        location = path.rpartition(":")[0]
        if location not in (each.location for each in self._imports.values()):
            self._imports[f"transform{len(self._imports)}"] = _Import(location, _find_source(location))
        return path

    def source_text(self, purpose: str) -> str | None:
        """Returns all the source code that was resolved for a purpose, if it has files of its own."""
        source = self._imports[purpose].source if purpose in self._imports else None
        if source is None:
            return None
        return b"\n".join(content for _, content in source.contents).decode(errors="replace")

    def describe(self) -> tuple[dict[str, Entry], dict[str, bytes]]:
        """Returns the entries for task.json, and the copies to write, by their paths in the workdir."""
        entries: dict[str, Entry] = {}
        copies = {}
        for purpose, (location, source, _) in self._imports.items():
            if source:
                copies.update({f"{CODE}/{purpose}/{name}": content for name, content in source.contents})
                entries[purpose] = {
                    "where": location,
                    "root": str(source.root),
                    "copy": f"{CODE}/{purpose}",
                    "file": source.file,
                    "folders": source.folders,
                    "checksums": {name: file_checksum(content) for name, content in source.contents},
                }
        return entries, copies

    def _choose_import(self, purpose: str, path: str) -> _Import:
        location = path.rpartition(":")[0]
        if purpose == "transform" and (in_task := self._find_in_task_files(location)):
            return in_task
        same_location = (entry for entry in self._saved.values() if entry["where"] == location)
        entry = self._saved.get(purpose) or next(same_location, None)
        if purpose in self._trust.named:
            source = _find_source(location)
            if source and entry:
                _check_unchanged(source, entry)
            return _Import(location, source)
        if not self._trust.workdir:
            raise _untrusted_error(purpose, path)
        return self._find_as_trained(location, entry) if entry else _Import(location, _find_source(location))

    def _find_in_task_files(self, location: str) -> _Import | None:
        """Finds a module among the task's files, which have been allowed and checked already."""
        task = self._imports.get("task")
        if not (task and task.source):
            return None
        if Path(location).name == Path(task.source.file).name:
            return task
        name = Path(location).stem if location.endswith(".py") else location
        return task._replace(location=name) if name in task.source.modules() else None

    def _find_as_trained(self, location: str, entry: Entry) -> _Import:
        """Finds unchanged files. The originals come before the copy, as code may read files beside it."""
        original, copy = Path(entry["root"]), self._folder / entry["copy"]
        for root in (original, copy, Path.cwd()):
            contents = _read_if_unchanged(entry, root)
            if contents:
                local = root if isinstance(root, Path) else _temporary_copy(contents)
                source = _SourceFiles(local, entry["file"], tuple(entry["folders"]), contents)
                return _Import(location, source, is_copy=root != original)
        raise RunError(
            f"This run needs {original / entry['file']} and what it imports as they were in training. They "
            f"have changed or are gone, and {copy} has no unchanged copy. Restore them. "
            f"{HOW_TO_USE_CHANGED_CODE}"
        )


def _untrusted_error(purpose: str, path: str) -> RunError:
    return RunError(
        f"The run's {purpose} is {path}, so opening it would run that code. If you trust this workdir, add "
        "--trust_code, or in Python pass trust_code=True."
    )


def _check_unchanged(source: _SourceFiles, entry: Entry) -> None:
    found = [(Path(name).name, file_checksum(content)) for name, content in source.contents]
    use_copy = "To use the run's own copy, give only --workdir and --trust_code, or trust_code=True."
    for name, checksum in entry["checksums"].items():
        if (Path(name).name, checksum) not in found:
            raise RunError(
                f"{name} has changed since this run was trained. For a new experiment, choose a new "
                f"--workdir. {use_copy if entry['copy'] else HOW_TO_USE_CHANGED_CODE}"
            )


def _read_if_unchanged(entry: Entry, root: AnyPath) -> tuple[tuple[str, bytes], ...] | None:
    contents = {}
    for name, checksum in sorted(entry["checksums"].items()):
        is_readable = not isinstance(root, Path) or (root / name).is_file()
        content = support.read_file(root / name) if is_readable else None
        if content is None or file_checksum(content) != checksum:
            return None
        contents[name] = content
    return tuple(contents.items())


@functools.cache
def _temporary_copy(contents: tuple[tuple[str, bytes], ...]) -> Path:
    """Returns a folder with a bucket's files, for Python to import. It lasts as long as the process."""
    folder = Path(tempfile.mkdtemp()).resolve()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name, content in contents:
        file = (folder / name).resolve()
        if not file.is_relative_to(folder):
            raise RunError(f"The run's task.json names {name}, which lies outside its code. Restore it.")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    return folder


def _find_source(location: str) -> _SourceFiles | None:
    """Reads the file or module of an import path. Returns None for `__main__` or an installed module."""
    if location.endswith(".py"):
        file = Path(location).expanduser().resolve()
        if not file.is_file():
            raise ValueError(f"There is no file {file}. Give its path from the folder that you run in.")
        return _read_source(file.parent, file)
    if location == "__main__":
        return None
    try:
        spec = importlib.util.find_spec(location)
    except ModuleNotFoundError as error:
        if not f"{location}.".startswith(f"{error.name}."):
            raise  # The package exists, but fails to import another.
        spec = None
    if spec is None:
        raise ValueError(f"There is no module {location}. For a file, write its path, with .py.")
    file = Path(spec.origin or "").absolute()
    if file.suffix != ".py" or not _is_user_file(file.resolve()):
        return None
    module_path = file.parent if file.name == "__init__.py" else file
    return _read_source(module_path.parents[location.count(".")], file)


def _read_source(home: Path, first: Path) -> _SourceFiles:
    """Follows a file's imports into `home`, which is its own folder or its package's, and into `sys.path`."""
    search = [home, *(Path(folder).resolve() for folder in sys.path)]
    contents: dict[Path, bytes] = {}
    pending = [(home, first)]
    used_folders = {home}
    while pending:
        folder, file = pending.pop()
        if file in contents:
            continue
        contents[file] = file.read_bytes()
        used_folders.add(folder)
        for module in _imported_modules(folder, file, contents[file]):
            stem = module.replace(".", "/")
            names = f"{stem}/__init__.py", f"{stem}.py"
            candidates = ((each, each / name) for each in search for name in names)
            found = next((candidate for candidate in candidates if _is_user_file(candidate[1])), None)
            if found and not _is_installed(module.partition(".")[0]):
                pending.append(found)
    root = Path(os.path.commonpath(used_folders))
    return _SourceFiles(
        root,
        first.relative_to(root).as_posix(),
        tuple(folder.relative_to(root).as_posix() for folder in sorted(used_folders, key=search.index)),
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


def _is_user_file(file: Path) -> bool:
    """Returns whether a file is neither ours, nor Python's, nor part of an installed package."""
    if not file.is_file() or {"site-packages", "dist-packages"} & set(file.parts):
        return False
    others = [*_OUR_FOLDERS, Path(sysconfig.get_path("stdlib")).resolve()]
    return not any(map(file.is_relative_to, others))


def _is_installed(name: str) -> bool:
    """Returns whether importing a top-level name gives code that is not the user's."""
    spec = None if name == "__main__" else importlib.util.find_spec(name)
    return bool(spec and spec.origin and not _is_user_file(Path(spec.origin).resolve()))


@functools.cache
def _import_source(location: str, source: _SourceFiles, *, is_copy: bool = False) -> ModuleType:
    """Imports a source once for each version of its content, so that a notebook's next run sees edits."""
    is_file_path = location.endswith(".py")
    folders = [str(source.root / folder) for folder in source.folders]
    sys.path += [folder for folder in folders if folder not in sys.path]
    # These are the files that go through Python's import system. One that is named by its path does not.
    imported = tuple(
        (name, code) for name, code in source.contents if name != source.file or not is_file_path
    )
    modules = source._replace(contents=imported).modules()
    packages = {name.partition(".")[0]: home for name, home in modules.items()}
    edited = [name for name, code in imported if _FIRST_IMPORTED.setdefault(source.root / name, code) != code]
    can_reuse = not (is_copy or edited) and all(_imports_from(name, home) for name, home in packages.items())
    with contextlib.nullcontext() if can_reuse else _importing_afresh(folders, packages):
        if not is_file_path:
            return importlib.import_module(location)
        file = source.root / source.file
        spec: Any = importlib.util.spec_from_file_location(f"_train_file_{next(_MODULE_NUMBERS)}", file)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        exec(compile(dict(source.contents)[source.file], file, "exec"), vars(module))
        return module


def _imports_from(name: str, folder: Path) -> bool:
    """Returns whether importing a top-level name gives the module or package in `folder`."""
    spec = importlib.util.find_spec(name)
    if spec is None:
        return False
    paths = spec.submodule_search_locations or [spec.origin or ""]
    return any(Path(path).parent.resolve() == folder.resolve() for path in paths)


@contextlib.contextmanager
def _importing_afresh(folders: list[str], packages: Collection[str]) -> Iterator[None]:
    """Makes the block import `packages` anew, from `folders`. Afterwards the program has its own again."""

    def pop_modules() -> dict[str, ModuleType]:
        names = [name for name in sys.modules if name.partition(".")[0] in packages]
        return {name: sys.modules.pop(name) for name in names}

    previous = pop_modules()
    sys.path[:0] = folders
    try:
        yield
    finally:
        for folder in folders:
            sys.path.remove(folder)
        pop_modules()
        sys.modules.update(previous)


def _find_callable(purpose: str, module: ModuleType, path: str) -> Any:
    """Returns the class or function that an import path names in its module."""
    location, _, name = path.rpartition(":")
    found = getattr(module, name, None)
    if callable(found):
        return found
    if location == "__main__":
        raise ValueError(
            f"The {purpose} {path} is one that a script or notebook defines, and this program has not. "
            f"Define {name} first; or put it in a file, and name it as my_file.py:{name}."
        )
    choices = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
    raise unknown_name(f"{purpose} in {location}:", name, choices)


def check_arguments(
    path: str, function: Any, positional: Sequence[str], field: str = "", keywords: Collection[str] = ()
) -> None:
    """Raises a ValueError unless the user's function or class can be called as the run will call it.

    Args:
        path: Its import path.
        function: What that names.
        positional: The names of the positional arguments that it will get.
        field: The config field that holds more arguments for it, if there is one.
        keywords: The names of the keyword arguments that it will get.
    """
    is_class = isinstance(function, type)  # An NNX module's own signature is that of its metaclass.
    signature = inspect.signature(functools.partial(function.__init__, None) if is_class else function)
    parameters = signature.parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        choices = [name for name in list(parameters)[len(positional) :] if name != "rngs"]
        for name in keywords:
            if name not in parameters and name != "rngs":
                raise unknown_name(f"argument of {path} in config.{field}:", name, choices)
    try:
        signature.bind(*positional, **dict.fromkeys(keywords))
    except TypeError as error:
        call = ", ".join([*positional, *(f"{name}=..." for name in keywords)])
        other_fix = f", or add what it needs to config.{field}" if field else ""
        raise ValueError(
            f"{path} cannot be called with ({call}): {error}. Change its parameters{other_fix}."
        ) from None


def _import_path(target: Any) -> str:
    """Returns the import path by which another program finds a function or class, or raises ValueError."""
    module: Any = sys.modules.get(getattr(target, "__module__", ""))
    name = getattr(target, "__qualname__", None)
    if not name or getattr(module, name, None) is not target or module.__name__ == "__main__":
        raise ValueError(f"{name or repr(target)} is not defined at the top of a file that can be imported")
    is_single_file = not module.__package__ and getattr(module, "__file__", "").endswith(".py")
    return f"{module.__file__ if is_single_file else module.__name__}:{name}"


def user_traceback(error: BaseException, config: Any = None) -> str | None:
    """Returns the traceback of an error that passed through the user's code, and None for one of ours.

    A package that `config` names for its task or model counts as the user's, even if it is installed.
    """
    paths = [str(config.get(name)) for name in ("task", "model")] if config else []
    packages = {path.partition(":")[0].partition(".")[0] for path in paths if ":" in path} - {"train"}
    cause: BaseException | None = error
    while cause:
        frames = (frame for frame, _ in traceback.walk_tb(cause.__traceback__))
        if isinstance(cause, SyntaxError) or any(_is_user_frame(frame, packages) for frame in frames):
            return "".join(traceback.format_exception(cause)).rstrip()
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
    return None


def _is_user_frame(frame: FrameType, packages: Collection[str]) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package in packages or _is_user_file(Path(frame.f_code.co_filename).resolve())
