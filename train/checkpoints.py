"""A run can resume after most kinds of damage to its workdir.

What happens depends on the file that is damaged or missing:

- **A checkpoint.** The run warns, continues from the latest intact checkpoint, and replaces the later ones.
  It stops if no checkpoint is intact.
- **`results.json`.** The run scores its last checkpoint again.
- **`task.json`.** The run checks only the training data and the sizes of the scored splits, and writes the
  file again. `--mode=eval` does the same. Until then, loading the run needs its data. A run with your own
  code stops instead, because that code can no longer be checked.
- **Lines of `metrics.jsonl`.** The run warns, and keeps the lines that it can read.
- **`config.json` or `format.json`.** If the run cannot tell that it is the same experiment, it stops and
  names the file.

A checkpoint counts as damaged only if one of its files is missing, cannot be parsed or fails its checksum.
Any other failure to read it, such as a disk or bucket that does not respond, stops the run and replaces
nothing. To resume from an earlier checkpoint in that case, move the unreadable one out of `checkpoints/`.

`config.json` has a checksum too, so an edit can be mistaken for damage. Change a run with flags instead.
"""

# This module saves and restores Orbax checkpoints, which hold the input position beside the model.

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
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from input_pipeline import support
from input_pipeline.support import AnyPath
from train import hosts
from train.errors import DamagedError, RunError
from train.serialization import arrays_checksum, record_checksum
from train.state import State, by_name, is_key
from train.workdir import CHECKPOINTS, check_version

FORMAT_VERSION = 1

_MAX_TO_KEEP = 3
_KEYS_OF_RELEASE_0_1 = {"version", "input", "clock"}  # Its progress records have no checksums.
_LAYOUT_FILES = "state/_METADATA, state/_sharding or a file such as state/array_metadatas/process_0"
# TensorStore's errors contain one of these when a file is missing, is truncated or does not decode.
_DAMAGE_MESSAGE = re.compile(
    r"DATA_LOSS|NOT_FOUND|OUT_OF_RANGE|Invalid JSON|Error decoding|Zstd-compressed|ZSTD_"
)
_OS_ERROR_CODE = re.compile(r"os_error_code='(\d+)'")

_log = logging.getLogger(__name__)

# Otherwise etils would reach buckets through TensorFlow. It decides once, when it makes its first path.
os.environ.setdefault("EPATH_USE_TF", "0")


class _ContentError(Exception):
    """A checkpoint's content differs from what was saved."""


class Checkpoints:
    """The checkpoints of one workdir. Each is saved in the background, and appears only once complete."""

    def __init__(self, workdir: AnyPath, *, read_only: bool = False) -> None:
        self._folder = workdir / CHECKPOINTS
        self._read_only = read_only
        # Orbax's own read_only option would print warnings in a user's script.
        write_options = {} if read_only else {"max_to_keep": _MAX_TO_KEEP, "cleanup_tmp_directories": True}
        options = ocp.CheckpointManagerOptions(create=not read_only, **write_options)
        location = _orbax_location(workdir)
        has_checkpoints(workdir)  # This raises if a bucket refuses access. Orbax could see it as empty.
        # Orbax gathers an OCDBT's parts with a glob of the unescaped path, and in runs/a[1] finds none.
        arrays = ocp.StandardCheckpointHandler(use_ocdbt=glob.escape(location) == location)
        self._handlers: Any = {"state": arrays, "progress": ocp.JsonCheckpointHandler()}
        self._manager = ocp.CheckpointManager(location, options=options, item_handlers=self._handlers)

    @property
    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, state: State, progress: dict[str, Any]) -> None:
        """Starts to save the state's arrays, with `progress` as JSON and a checksum of each."""
        if step == self.latest_step:
            # Orbax cannot overwrite a checkpoint. A spare one, under the next number, covers the gap.
            self._start_saving(step + 1, state, progress)
            self._delete_when_saved(step)
            self._start_saving(step, state, progress)
            self._delete_when_saved(step + 1)
        else:
            self._start_saving(step, state, progress)

    def _delete_when_saved(self, step: int) -> None:
        with self._explaining_save_errors():
            self._manager.wait_until_finished()
            self._manager.delete(step)

    def _start_saving(self, step: int, state: State, progress: dict[str, Any]) -> None:
        tree = _as_tree(state)
        record = {"version": FORMAT_VERSION, **progress, "arrays": arrays_checksum(_host_arrays(tree))}
        record["checksum"] = record_checksum(record)
        items = ocp.args.Composite(state=ocp.args.StandardSave(tree), progress=ocp.args.JsonSave(record))
        with self._explaining_save_errors():
            self._manager.save(step, args=items, force=True)

    def wait(self) -> None:
        with self._explaining_save_errors():
            self._manager.wait_until_finished()

    def close(self) -> None:
        with self._explaining_save_errors():
            self._manager.close()

    def restore(self, like: State | None = None) -> tuple[State, dict[str, Any]] | None:
        """Restores the latest undamaged checkpoint.

        Unless this is read-only, later checkpoints that are proven to be damaged are deleted, so that their
        steps can be saved again.

        Args:
            like: A state with the shapes, dtypes and shardings to restore into. Without it, the state's
                parts are nested dicts.

        Returns:
            The state and the progress that was saved with it, or None if there is no checkpoint.

        Raises:
            RunError: If all checkpoints are damaged, or one cannot be read or does not fit the model.
        """
        damaged: dict[int, DamagedError] = {}
        for step in sorted(self._manager.all_steps(), reverse=True):
            try:
                tree, progress = self._read_into_model(step, _as_tree(like)) if like else self.read(step)
            except DamagedError as error:
                damaged[step] = error
                continue
            for later_step, damage in damaged.items():
                _log.warning("Warning: %s The one at step %d is used.", damage, step)
                if not self._read_only:
                    self._manager.delete(later_step)
            return _with_empty_arrays(State(**tree), like) if like else State(**tree), progress
        if damaged:
            raise RunError(
                f"{damaged[max(damaged)]} There is no intact one before it. Restore it from a copy, or "
                "start again in a new --workdir."
            )
        return None

    def read(self, step: int, like: Any = None) -> tuple[Any, dict[str, Any]]:
        """Returns a checkpoint's arrays and progress. If any process fails, all raise the same error."""
        with self._explaining_read_errors(step, "progress/metadata"):
            progress = self._read_progress(step)
        with self._explaining_read_errors(step, _LAYOUT_FILES):
            layout = self._read_layout(step)
        with self._explaining_read_errors(step, "state"):
            _check_same_shapes(layout, like)
            tree = self._read_item(step, "state", ocp.args.StandardRestore(like or layout))
        # This is a block of its own because it gathers the arrays, so every process must have its shards.
        with self._explaining_read_errors(step, "state"):
            if "arrays" not in progress and any(np.isnan(array).any() for array in _host_arrays(tree)):
                raise _ContentError("it holds NaN, which is never saved")
            if "arrays" in progress and progress["arrays"] != arrays_checksum(_host_arrays(tree)):
                raise _ContentError("it does not match its checksum")
        return tree, progress

    def _read_into_model(self, step: int, like: Any) -> tuple[Any, dict[str, Any]]:
        """Reads a checkpoint, and distinguishes a changed model from a damaged checkpoint."""
        try:
            return self.read(step, like)
        except RunError as error:  # Casting to another dtype fails the checksum too.
            self.read(step)  # This raises too, unless it is the model that differs.
            raise RunError(
                f"The checkpoint {self._folder / str(step)} is intact, but the arrays that its "
                f"state/_METADATA lists could not be put into this model ({_short_reason(error)}). If the "
                "model's code has changed, restore it, or choose a new --workdir."
            ) from error

    def _read_progress(self, step: int) -> dict[str, Any]:
        progress = self._read_item(step, "progress", ocp.args.JsonRestore())
        checksum = progress.pop("checksum", None)
        is_from_later_release = progress.get("version", FORMAT_VERSION) != FORMAT_VERSION
        is_exempt = checksum is None and (progress.keys() == _KEYS_OF_RELEASE_0_1 or is_from_later_release)
        if not is_exempt and checksum != record_checksum(progress):
            raise _ContentError("it does not match its checksum")
        check_version(self._folder / str(step) / "progress/metadata", progress, FORMAT_VERSION)
        return progress

    def _read_layout(self, step: int) -> Any:
        """Returns the saved shapes and dtypes. They are sharded, as no one device may have room for all."""
        tree = self._handlers["state"].metadata(self._manager.directory / str(step) / "state").tree
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=hosts.fsdp_sharding(x)), tree
        )

    def _read_item(self, step: int, item: str, request: Any) -> Any:
        """Reads an item without the manager, whose barrier would block the other processes if one failed."""
        return self._handlers[item].restore(self._manager.directory / str(step) / item, args=request)

    @contextlib.contextmanager
    def _explaining_read_errors(self, step: int, part: str) -> Iterator[None]:
        """Turns a failure on any process into DamagedError if it proves damage, and else into RunError."""
        folder = self._folder / str(step)
        cause = None
        with hosts.together():
            try:
                yield
            except RunError:
                raise
            except Exception as error:  # TensorStore raises bare Exceptions.
                cause = error
                support.names_in(folder)  # This raises if it is the bucket that fails.
        own_failure = (_proves_damage(cause), f"{part}: {_short_reason(cause)}") if cause else None
        failures = [failure for failure in hosts.gather(own_failure) if failure]
        if failures:
            is_damaged, reason = max(failures)
            if is_damaged:
                raise DamagedError(f"The checkpoint {folder} is damaged ({reason}).") from cause
            raise RunError(
                f"Cannot read the checkpoint {folder}: {reason}. It has been left as it is. "
                "If the error persists, move it to another folder to resume from an earlier one."
            ) from cause

    @contextlib.contextmanager
    def _explaining_save_errors(self) -> Iterator[None]:
        """Turns a failed save into RunError. Orbax raises it from whichever of its calls comes next."""
        try:
            yield
        except Exception as error:
            raise RunError(
                f"Could not save a checkpoint in {self._manager.directory}: {_short_reason(error)}. If the "
                "disk is full, free some space and run it again: the earlier checkpoints are intact."
            ) from error


def has_checkpoints(workdir: AnyPath) -> bool:
    return bool(support.names_in(workdir / CHECKPOINTS))


def latest_step(workdir: AnyPath) -> int | None:
    return max(map(int, filter(str.isdecimal, support.names_in(workdir / CHECKPOINTS))), default=None)


def is_damaged_or_lost(workdir: AnyPath, step: int) -> bool:
    with contextlib.closing(Checkpoints(workdir, read_only=True)) as checkpoints:
        try:
            checkpoints.read(step)
        except DamagedError:
            return True
    return False


def _orbax_location(workdir: AnyPath) -> str:
    """Returns the checkpoints' folder or address.

    Every host writes to a bucket directly: arrays through TensorStore, and the rest through etils.
    """
    if not isinstance(workdir, Path):
        support.make_gcsfs_patient()
    return str(workdir / CHECKPOINTS)


def _proves_damage(error: BaseException | None) -> bool:
    """Returns whether an error shows that a file is missing, or differs from what was written."""
    if error is None:
        return False
    if isinstance(error, _ContentError | FileNotFoundError | json.JSONDecodeError | UnicodeDecodeError):
        return True
    code = _OS_ERROR_CODE.search(str(error))
    if code and int(code[1]) != errno.ENOENT:
        return False
    return bool(_DAMAGE_MESSAGE.search(str(error))) or _proves_damage(error.__cause__)


def _short_reason(error: BaseException) -> str:
    """Returns an error's cause in one line. TensorStore's messages run to pages, with the errno inside."""
    cause = error.__cause__ or error
    text = " ".join(str(cause).split())
    if isinstance(cause, _ContentError):
        return text
    code = _OS_ERROR_CODE.search(text)
    return os.strerror(int(code[1])) if code else f"{type(cause).__name__}: {text[:160]}"


def _check_same_shapes(saved: Any, like: Any) -> None:
    """Raises ValueError if a parameter has changed. Orbax would fill the terminal with its failed reads."""
    expected = _describe_parameters(like)
    for name, shape in _describe_parameters(saved).items():
        if name in expected and expected[name] != shape:
            raise ValueError(f"{name} was {shape} and is now {expected[name]}")


def _describe_parameters(tree: Any) -> dict[str, str]:
    parameters = by_name((tree or {}).get("params"))
    return {name: f"{array.dtype} {array.shape}" for name, array in parameters.items()}


def _as_tree(state: State) -> dict[str, Any]:
    """Returns what is saved of a state. Orbax refuses empty arrays, which some optimizers have."""
    parts = {name: part for name, part in state._asdict().items() if part is not None}
    return jax.tree.map(lambda array: array if array.size else None, parts)


def _with_empty_arrays(state: State, like: State) -> State:
    """Puts back the arrays that `_as_tree` left out."""

    def restore(expected: Any, array: Any) -> Any:
        return array if expected.size else jnp.zeros_like(expected, device=expected.sharding)

    return jax.tree.map(restore, like, state)


def _host_arrays(tree: Any) -> Iterator[np.ndarray]:
    """Yields a tree's arrays one at a time, because each is gathered whole."""
    for array in jax.tree.leaves(tree):
        yield np.asarray(hosts.to_host(jax.random.key_data(array) if is_key(array) else array))
