"""task.json, with which a run does without its data, and finds the user's files that it names."""

import copy
import logging
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from input_pipeline import support
from train.errors import RunError
from train.records import checksums, workdir
from train.tasks import remembering
from train.tasks.base import Task
from train.tasks.import_paths import file_of, in_config, resolve

FORMAT_VERSION = 1

_log = logging.getLogger(__name__)


def write(folder: Path, task: Task) -> None:
    record = {"version": FORMAT_VERSION, **remembering.describe(task)}
    if fault := record["eval_transform"].get("fault"):
        _log.warning(
            "Warning: predicting and exporting will need the training data, as the workdir cannot keep the "
            "evaluation chain: %s.",
            fault,
        )
    paths = [*in_config(task.config).values(), *_named_in(record["eval_transform"])]
    record["files"] = {
        path: {"path": str(file), "checksum": checksums.of_file(file.read_bytes())}
        for path in paths
        if (file := file_of(path)) and file.is_file()
    }
    workdir.write_with_checksum(folder, workdir.TASK, record)


def _named_in(value: Any) -> list[str]:
    """The texts at any depth, among which are the import paths."""
    if isinstance(value, dict | list):
        return [
            text
            for each in (value.values() if isinstance(value, dict) else value)
            for text in _named_in(each)
        ]
    return [value] if isinstance(value, str) else []


class TaskRecord:
    """It is false for a run that has none, as those of release 0.1."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._saved = folder, workdir.read_if_whole(folder, workdir.TASK) or {}
        if (version := self._saved.get("version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise RunError(
                f"{support.shown(folder / workdir.TASK)} has format version {version}, but this release "
                f"reads version {FORMAT_VERSION}. Upgrade flax-input-pipeline."
            )

    def __bool__(self) -> bool:
        return bool(self._saved)

    def task(self, config: ConfigDict) -> Task:
        return remembering.without_data(
            config, self._saved, lambda path: resolve("step", self._located(path))
        )

    def with_located_files(self, config: ConfigDict) -> ConfigDict:
        config = copy.deepcopy(config)
        for name, path in in_config(config).items():
            if (located := self._located(path)) != path:  # setting a default would stop it following others
                config[name] = located
        return config

    def _located(self, path: str) -> str:
        """Of the places where its file may be, the first that has it unchanged, or else at all."""
        files = self._saved.get("files", {})
        namesakes = {Path(written).name: noted for written, noted in files.items()}
        if not ((file := file_of(path)) and (noted := files.get(path) or namesakes.get(Path(path).name))):
            return path
        places = [file, Path(noted["path"]), Path(file.name).resolve(), self._folder / file.name]
        if not (found := [place for place in places if place.is_file()]):
            raise RunError(
                f"This run needs your file {file.name}, which is gone from {noted['path']}. Put it back, or "
                "in the workdir, or in the folder that you run in."
            )
        same = [place for place in found if checksums.of_file(place.read_bytes()) == noted["checksum"]]
        if file in found and file not in same and file != places[1] and path not in files:
            raise RunError(
                f"The workdir holds a run of {noted['path']}, and {file} differs from that. Choose a new "
                "--workdir, or name the run's own file."
            )
        if not same:
            _log.warning(
                "Warning: %s has changed since this run was trained. A new experiment needs a new workdir.",
                found[0],
            )
        elif file in found and file not in same:
            _log.warning("Warning: %s differs from this run's file, so %s is used.", file, same[0])
        return path if (chosen := (same or found)[0]) == file else f"{chosen}:{path.rpartition(':')[2]}"
