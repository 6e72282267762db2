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
            source = sources.find_source(where)
            if source and entry:
                self._check_unchanged(source, entry)
            return _Import(where, source)
        if not self._trust.workdir:
            raise _untrusted(role, path)
        return self._as_trained(where, entry) if entry else _Import(where, sources.find_source(where))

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
