"""Decides which of the user's code a run may import, and makes sure that it is the code that was trained."""

import importlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from input_pipeline import support
from train import checksums
from train.errors import RunError
from train.user_code import sources
from train.user_code.sources import Source

CODE = "code"  # the workdir's folder of copies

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
                module = sources.import_source(chosen.where, chosen.source, is_copy=chosen.is_copy)
            else:
                module = importlib.import_module(chosen.where)
            found = sources.find_callable(role, module, path)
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
        path = sources.path_of(transform)
        where = path.rpartition(":")[0]
        if where not in (each.where for each in self._imports.values()):
            self._imports[f"transform{len(self._imports)}"] = _Import(where, sources.find_source(where))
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
                    "checksums": {name: checksums.of_file(content) for name, content in source.contents},
                }
        return entries, copies

    def _choose(self, role: str, path: str) -> _Import:
        where = path.rpartition(":")[0]
        same_place = (each for each in self._saved.values() if each["where"] == where)
        namesakes = (each for each in self._saved.values() if Path(each["where"]).name == Path(where).name)
        entry = self._saved.get(role) or next(same_place, None) or next(namesakes, None)
        if role in self._trust.named:
            source = sources.find_source(where)
            changed = _first_change(entry, source.root) if source and entry else None
            if changed:
                raise RunError(
                    f"{changed} has changed since this run was trained. For a new experiment, choose a new "
                    "--workdir. To use the run as it was trained, give only --workdir and --trust_code."
                )
            return _Import(where, source)
        if role == "transform" and entry and (in_task := self._in_the_tasks_files(entry["file"])):
            return in_task
        if not self._trust.workdir:
            raise _untrusted(role, path)
        return self._as_trained(where, entry) if entry else _Import(where, sources.find_source(where))

    def _in_the_tasks_files(self, file: str) -> _Import | None:
        """Finds a file among those of the task, which have been allowed and checked already."""
        task = self._imports.get("task")
        if not (task and task.source and file in dict(task.source.contents)):
            return None
        if file == task.source.file:
            return task
        return task._replace(where=file.removesuffix(".py").removesuffix("/__init__").replace("/", "."))

    def _as_trained(self, where: str, entry: Entry) -> _Import:
        """Prefers the unchanged original to the copy, as the code may read other files beside it."""
        original, copy = Path(entry["root"]), self._folder / entry["copy"]
        for root in (original, copy, Path.cwd()):
            if not _first_change(entry, root):
                contents = tuple((name, (root / name).read_bytes()) for name in sorted(entry["checksums"]))
                return _Import(where, Source(root, entry["file"], contents), is_copy=root != original)
        raise RunError(
            f"This run needs {_first_change(entry, original)} as it was in training, but that file has "
            f"changed or is gone, and {support.shown(copy)} has no unchanged copy. Restore it."
        )


def _untrusted(role: str, path: str) -> RunError:
    return RunError(
        f"The run's {role} is {path}, so opening it would run that code. If you trust this workdir, add "
        "--trust_code, or in Python pass trust_code=True."
    )


def _first_change(entry: Entry, root: Path) -> Path | None:
    """Returns the first of an entry's files under `root` that is missing or is not as it was trained."""
    for name, checksum in entry["checksums"].items():
        file = root / name
        support.fetch_file(file)
        if not file.is_file() or checksums.of_file(file.read_bytes()) != checksum:
            return file
    return None
