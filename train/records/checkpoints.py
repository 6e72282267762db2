"""Orbax checkpoints that hold the input position beside the model."""

import contextlib
import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from input_pipeline import support
from train.errors import RunError
from train.learning.learner import State
from train.records.workdir import CHECKPOINTS

FORMAT_VERSION = 1
_KEPT = 3

# Or etils would reach buckets through TensorFlow. It decides once, at its first path of any kind.
os.environ.setdefault("EPATH_USE_TF", "0")


class Checkpoints:
    """Saves in the background. A checkpoint gets its final name only once it is whole."""

    def __init__(self, workdir: Path, *, read_only: bool = False) -> None:
        writing = {} if read_only else {"max_to_keep": _KEPT, "cleanup_tmp_directories": True}
        options = ocp.CheckpointManagerOptions(read_only=read_only, create=not read_only, **writing)
        location = _location(workdir)
        # Orbax gathers an OCDBT's parts with a glob of the unescaped path, and in runs/a[1] finds none.
        arrays = ocp.StandardCheckpointHandler(use_ocdbt=glob.escape(location) == location)
        handlers = {"state": arrays, "progress": ocp.JsonCheckpointHandler()}
        self._manager = ocp.CheckpointManager(location, options=options, item_handlers=handlers)

    def save(self, step: int, state: State, progress: dict[str, Any]) -> None:
        record = ocp.args.JsonSave({"version": FORMAT_VERSION, **progress})
        items = ocp.args.Composite(state=ocp.args.StandardSave(_parts(state)), progress=record)
        with self._saving():
            self._manager.save(step, args=items, force=True)

    @property
    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def restore(self, like: State) -> tuple[State, dict[str, Any]] | None:
        """The latest checkpoint, laid out as `like` is."""
        step = self.latest_step
        if step is None:
            return None
        progress = self._read(step, "progress", ocp.args.JsonRestore())
        if progress["version"] != FORMAT_VERSION:
            raise RunError(
                f"The checkpoint has format version {progress['version']}, but this release reads version "
                f"{FORMAT_VERSION}. Upgrade flax-input-pipeline."
            )
        return State(**self._read(step, "state", ocp.args.StandardRestore(_parts(like)))), progress

    def _read(self, step: int, item: str, request: Any) -> Any:
        try:
            return self._manager.restore(step, args=ocp.args.Composite(**{item: request}))[item]
        except Exception as error:  # TensorStore raises bare Exceptions
            raise RunError(
                f"Cannot read the checkpoint {self._manager.directory / str(step)}: {str(error)[:200]}. "
                "If it is damaged, delete that folder to resume from the one before."
            ) from error

    def wait(self) -> None:
        with self._saving():
            self._manager.wait_until_finished()

    def close(self) -> None:
        with self._saving():
            self._manager.close()

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        """A background save's error comes out of whichever call is next."""
        try:
            yield
        except Exception as error:
            raise RunError(
                f"Could not save a checkpoint in {self._manager.directory}: {str(error)[:200]}. If the disk "
                "is full, free some space and run it again: the earlier checkpoints are whole."
            ) from error


def exist_in(workdir: Path) -> bool:
    return bool(support.names_in(workdir / CHECKPOINTS))


def _location(workdir: Path) -> str:
    """Every host writes to a bucket itself: arrays through TensorStore, and the rest through etils."""
    if support.address_of(workdir):
        import fsspec

        # A remembered listing would hide what other hosts have written since.
        fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return support.shown(workdir / CHECKPOINTS)


def _parts(state: State) -> dict[str, Any]:
    return {name: part for name, part in state._asdict().items() if part is not None}
