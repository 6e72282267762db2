"""Orbax checkpoints that hold the input position beside the model."""

import contextlib
import glob
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from input_pipeline import support
from train.errors import DamagedError, RunError
from train.learning.learner import State
from train.machines import hosts, mesh
from train.records import checksums
from train.records.workdir import CHECKPOINTS

FORMAT_VERSION = 1
_KEPT = 3
_WITHOUT_CHECKSUMS = {"version", "input", "clock"}  # all that a record of release 0.1 holds
# TensorStore's and gcsfs's words for what says nothing of the checkpoint itself. Error 2 is a missing file.
_NOT_DAMAGE = re.compile(
    r"PERMISSION_DENIED|UNAUTHENTICATED|UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|HttpError"
    r"|os_error_code=\W*(?!2\b)\d"
)

_log = logging.getLogger(__name__)

# Or etils would reach buckets through TensorFlow. It decides once, at its first path of any kind.
os.environ.setdefault("EPATH_USE_TF", "0")


class _Unreadable(DamagedError):
    def __init__(self, where: str, reason: str) -> None:
        super().__init__(f"The checkpoint {where} is damaged ({reason}).")
        self.reason = reason


class Checkpoints:
    """Saves in the background. A checkpoint gets its final name only once it is whole."""

    def __init__(self, workdir: Path, *, read_only: bool = False) -> None:
        writing = {} if read_only else {"max_to_keep": _KEPT, "cleanup_tmp_directories": True}
        # Orbax's own read_only would print warnings in a user's script.
        options = ocp.CheckpointManagerOptions(create=not read_only, **writing)
        self._folder, self._read_only, location = workdir / CHECKPOINTS, read_only, _location(workdir)
        exist_in(workdir)  # raises if a bucket refuses, which Orbax could take for an empty folder
        # Orbax gathers an OCDBT's parts with a glob of the unescaped path, and in runs/a[1] finds none.
        arrays = ocp.StandardCheckpointHandler(use_ocdbt=glob.escape(location) == location)
        self._handlers: Any = {"state": arrays, "progress": ocp.JsonCheckpointHandler()}
        self._manager = ocp.CheckpointManager(location, options=options, item_handlers=self._handlers)

    def save(self, step: int, state: State, progress: dict[str, Any]) -> None:
        record = {
            "version": FORMAT_VERSION,
            **progress,
            "arrays": checksums.of_arrays(_arrays(_parts(state))),
        }
        signed = ocp.args.JsonSave({**record, "checksum": checksums.of_record(record)})
        items = ocp.args.Composite(state=ocp.args.StandardSave(_parts(state)), progress=signed)
        with self._saving():
            self._manager.save(step, args=items, force=True)

    @property
    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def restore(self, like: State) -> tuple[State, dict[str, Any]] | None:
        """The latest whole checkpoint, laid out as `like` is. Later ones make way for the steps to come."""
        faults: dict[int, _Unreadable] = {}
        for step in sorted(self._manager.all_steps(), reverse=True):
            try:
                parts, progress = self.read(step, _parts(like))
            except _Unreadable as error:
                faults[step] = error
                continue
            for damaged, fault in faults.items():
                _log.warning("Warning: %s The one at step %d is used.", fault, step)
                if not self._read_only:
                    self._manager.delete(damaged)
            return State(**parts), progress
        if faults and self.is_whole(max(faults)):
            raise RunError(
                f"The checkpoints in {support.shown(self._folder)} are whole, but do not fit the model "
                f"({faults[max(faults)].reason}). Restore its code as it was, or choose a new --workdir."
            )
        if faults:
            raise RunError(
                f"{faults[max(faults)]} There is no whole one before it. To start again, delete "
                f"{support.shown(self._folder)}."
            )
        return None

    def is_whole(self, step: int) -> bool:
        try:
            self.read(step)
        except DamagedError:
            return False
        return True

    def read(self, step: int, like: Any = None) -> tuple[Any, dict[str, Any]]:
        """Raises DamagedError in every process if it is damaged for any."""
        with self._reading(step):
            progress = self._progress(step)
            _require_same_shapes(saved := self._layout(step), like)
            parts = self._item(step, "state", ocp.args.StandardRestore(like or saved))
        with self._reading(step):  # only now that all have their shards, as comparing gathers them
            if "arrays" not in progress and any(np.isnan(array).any() for array in _arrays(parts)):
                raise ValueError("state/ holds NaN")
            if "arrays" in progress and progress["arrays"] != checksums.of_arrays(_arrays(parts)):
                raise ValueError("state/ does not match its checksum")
        return parts, progress

    @contextlib.contextmanager
    def _reading(self, step: int) -> Iterator[None]:
        where, fault = support.shown(self._folder / str(step)), ""
        with hosts.together():
            try:
                yield
            except RunError:
                raise
            except Exception as error:  # TensorStore raises bare Exceptions
                fault = _reason(error)
                support.names_in(self._folder / str(step))  # raises if it is the bucket that fails
                if _could_not_ask(error):
                    advice = "If that lasts, delete it to go on from the one before."
                    raise RunError(f"Cannot read the checkpoint {where}: {fault}. {advice}") from error
        if fault := max(hosts.gather(fault)):
            raise _Unreadable(where, fault)

    def _progress(self, step: int) -> dict[str, Any]:
        progress = self._item(step, "progress", ocp.args.JsonRestore())
        checksum, version = progress.pop("checksum", None), progress["version"]
        is_unsigned = checksum is None and (
            progress.keys() == _WITHOUT_CHECKSUMS or version != FORMAT_VERSION
        )
        if not is_unsigned and checksum != checksums.of_record(progress):
            raise ValueError("progress/metadata does not match its checksum")
        if version != FORMAT_VERSION:
            raise RunError(
                f"{support.shown(self._folder / str(step))}/progress/metadata has format version "
                f"{version}, but this release reads version {FORMAT_VERSION}. Upgrade flax-input-pipeline."
            )
        return progress

    def _item(self, step: int, item: str, request: Any) -> Any:
        """Not through the manager, whose barrier would hold the other processes if one failed."""
        return self._handlers[item].restore(self._manager.directory / str(step) / item, args=request)

    def _layout(self, step: int) -> Any:
        """The shapes that were saved."""
        tree = self._handlers["state"].metadata(self._manager.directory / str(step) / "state").tree
        return jax.tree.map(  # sharded, since no one device may have room for it
            lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=mesh.sharded(array)), tree
        )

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
                f"Could not save a checkpoint in {self._manager.directory}: {_reason(error)}. If the disk "
                "is full, free some space and run it again: the earlier checkpoints are whole."
            ) from error


def exist_in(workdir: Path) -> bool:
    return bool(support.names_in(workdir / CHECKPOINTS))


def needs_mending(workdir: Path, step: int) -> bool:
    """Whether that step's checkpoint is damaged or lost. A run whose user deleted them all is left alone."""
    if not exist_in(workdir):
        return False
    with contextlib.closing(Checkpoints(workdir, read_only=True)) as checkpoints:
        return not checkpoints.is_whole(step)


def _could_not_ask(error: BaseException | None) -> bool:
    if error is None:
        return False
    is_the_systems = isinstance(error, OSError | MemoryError) and not isinstance(error, FileNotFoundError)
    return is_the_systems or bool(_NOT_DAMAGE.search(repr(error))) or _could_not_ask(error.__cause__)


def _reason(error: BaseException) -> str:
    """TensorStore's run to pages, with the system's own words somewhere inside."""
    text = " ".join(str(error := error.__cause__ or error).split())
    code = re.search(r"os_error_code='(\d+)'", text)
    return os.strerror(int(code[1])) if code else f"{type(error).__name__}: {text[:160]}"


def _location(workdir: Path) -> str:
    """Every host writes to a bucket itself: arrays through TensorStore, and the rest through etils."""
    if support.address_of(workdir):
        import fsspec

        # A remembered listing would hide what other hosts have written since.
        fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return support.shown(workdir / CHECKPOINTS)


def _require_same_shapes(saved: Any, like: Any) -> None:
    """Orbax would find out only as it reads, and fill the terminal with each failed read."""
    before, now = (
        {
            jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("/value"): array.shape
            for path, array in jax.tree.leaves_with_path((tree or {}).get("params"))
        }
        for tree in (saved, like)
    )
    for name, shape in before.items():
        if name in now and now[name] != shape:
            raise ValueError(f"{name} was {shape} and is now {now[name]}")


def _parts(state: State) -> dict[str, Any]:
    return {name: part for name, part in state._asdict().items() if part is not None}


def _arrays(tree: Any) -> Iterator[np.ndarray]:
    """One at a time, as each is gathered whole."""
    for array in jax.tree.leaves(tree):
        is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        yield np.asarray(mesh.to_host(jax.random.key_data(array) if is_key else array))
