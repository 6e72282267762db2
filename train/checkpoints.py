"""Orbax checkpoints that hold the input position beside the model."""

import contextlib
import errno
import glob
import json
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
from train import hosts
from train import hosts as mesh
from train import serialization as checksums
from train.errors import DamagedError, RunError
from train.learner import State
from train.workdir import CHECKPOINTS, check_version

FORMAT_VERSION = 1
_KEPT = 3
_WITHOUT_CHECKSUMS = {"version", "input", "clock"}  # all that a record of release 0.1 holds
# How TensorStore says that a file is missing, cut short or does not decode.
_NOT_AS_WRITTEN = re.compile(
    r"DATA_LOSS|NOT_FOUND|OUT_OF_RANGE|Invalid JSON|Error decoding|Zstd-compressed|ZSTD_"
)
_LAYOUT_FILES = "state/_METADATA, state/_sharding or a file such as state/array_metadatas/process_0"

_log = logging.getLogger(__name__)

# Or etils would reach buckets through TensorFlow. It decides once, at its first path of any kind.
os.environ.setdefault("EPATH_USE_TF", "0")


class _Mismatch(Exception):
    """What was read does not match the checksum that was saved with it."""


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
        """Returns the latest whole checkpoint, laid out as `like` is, or None if there is no checkpoint.

        Later ones that are proven to be damaged are removed, unless this is read-only, so that their steps
        can be saved again.
        """
        damaged: dict[int, DamagedError] = {}
        for step in sorted(self._manager.all_steps(), reverse=True):
            try:
                parts, progress = self._read_into(step, _parts(like))
            except DamagedError as error:
                damaged[step] = error
                continue
            for later, fault in damaged.items():
                _log.warning("Warning: %s The one at step %d is used.", fault, step)
                if not self._read_only:
                    self._manager.delete(later)
            return State(**parts), progress
        if damaged:
            raise RunError(
                f"{damaged[max(damaged)]} There is no whole one before it. Restore it from a copy, or start "
                "again in a new --workdir."
            )
        return None

    def _read_into(self, step: int, like: Any) -> tuple[Any, dict[str, Any]]:
        try:
            return self.read(step, like)
        except RunError as error:  # Casting to another dtype fails the checksum too.
            self.read(step)  # This raises too, unless it is the model that differs.
            raise RunError(
                f"The checkpoint {support.shown(self._folder / str(step))} is whole, but the arrays that its "
                f"state/_METADATA lists could not be put into this model ({_reason(error)}). If the model's "
                "code has changed, restore it, or choose a new --workdir."
            ) from error

    def read(self, step: int, like: Any = None) -> tuple[Any, dict[str, Any]]:
        """Returns a checkpoint's arrays and progress. If any process fails, all raise the same error."""
        with self._reading(step, "progress/metadata"):
            progress = self._progress(step)
        with self._reading(step, _LAYOUT_FILES):
            saved = self._layout(step)
        with self._reading(step, "state"):
            _require_same_shapes(saved, like)
            parts = self._item(step, "state", ocp.args.StandardRestore(like or saved))
        with self._reading(step, "state"):  # only now that all have their shards, as comparing gathers them
            if "arrays" not in progress and any(np.isnan(array).any() for array in _arrays(parts)):
                raise _Mismatch("it holds NaN, which is never saved")
            if "arrays" in progress and progress["arrays"] != checksums.of_arrays(_arrays(parts)):
                raise _Mismatch("it does not match its checksum")
        return parts, progress

    @contextlib.contextmanager
    def _reading(self, step: int, part: str) -> Iterator[None]:
        """Turns a failure into DamagedError where it proves damage, and otherwise into RunError."""
        where, cause = support.shown(self._folder / str(step)), None
        with hosts.together():
            try:
                yield
            except RunError:
                raise
            except Exception as error:  # TensorStore raises bare Exceptions
                cause = error
                support.names_in(self._folder / str(step))  # raises if it is the bucket that fails
        own = (_proves_damage(cause), f"{part}: {_reason(cause)}") if cause else None
        faults = [fault for fault in hosts.gather(own) if fault]
        if faults:
            is_damaged, reason = max(faults)
            if is_damaged:
                raise DamagedError(f"The checkpoint {where} is damaged ({reason}).") from cause
            raise RunError(
                f"Cannot read the checkpoint {where}: {reason}. It has been left as it is. If that "
                "lasts, move it to another folder to go on from an earlier one."
            ) from cause

    def _progress(self, step: int) -> dict[str, Any]:
        progress = self._item(step, "progress", ocp.args.JsonRestore())
        checksum = progress.pop("checksum", None)
        is_of_a_later_release = progress.get("version", FORMAT_VERSION) != FORMAT_VERSION
        is_unsigned = checksum is None and (progress.keys() == _WITHOUT_CHECKSUMS or is_of_a_later_release)
        if not is_unsigned and checksum != checksums.of_record(progress):
            raise _Mismatch("it does not match its checksum")
        check_version(self._folder / str(step) / "progress/metadata", progress, FORMAT_VERSION)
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


def is_damaged_or_lost(workdir: Path, step: int) -> bool:
    with contextlib.closing(Checkpoints(workdir, read_only=True)) as checkpoints:
        try:
            checkpoints.read(step)
        except DamagedError:
            return True
    return False


def _proves_damage(error: BaseException | None) -> bool:
    """Returns whether an error shows that a file is missing, or is not as it was written."""
    if error is None:
        return False
    if isinstance(error, _Mismatch | FileNotFoundError | json.JSONDecodeError | UnicodeDecodeError):
        return True
    system_error = re.search(r"os_error_code='(\d+)'", str(error))
    if system_error and int(system_error[1]) != errno.ENOENT:
        return False
    return bool(_NOT_AS_WRITTEN.search(str(error))) or _proves_damage(error.__cause__)


def _reason(error: BaseException) -> str:
    """TensorStore's run to pages, with the system's own words somewhere inside."""
    text = " ".join(str(error := error.__cause__ or error).split())
    code = re.search(r"os_error_code='(\d+)'", text)
    if isinstance(error, _Mismatch):
        return text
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
            jax.tree_util.keystr(path, simple=True, separator="/").removesuffix(
                "/value"
            ): f"{array.dtype} {array.shape}"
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
