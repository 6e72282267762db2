"""A run's folder and the small files in it. Only the first process writes them.

For a gs:// workdir the folder is its stand-in, and each file is copied as it is read or written.
"""

import contextlib
import io
import itertools
import json
import logging
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
from ml_collections import ConfigDict
from PIL import Image

from input_pipeline import support
from train import hosts, migrations
from train import serialization as checksums
from train.config_fields import add_defaults, to_config
from train.errors import DamagedError, RunError
from train.serialization import to_json
from train.user_code import CODE

CONFIG, METRICS, RESULTS, TASK = "config.json", "metrics.jsonl", "results.json", "task.json"
CHECKPOINTS = "checkpoints"
FORMAT_VERSION = 2

_FORMAT = "format.json"
_IN_EVERY_CONFIG = {"task", "batch_size", "num_steps", "profile_step"}
_REPLACED_BY_A_RUN = {
    CONFIG,
    METRICS,
    RESULTS,
    TASK,
    CHECKPOINTS,
    CODE,
    _FORMAT,
    "parameters.txt",
    "eval.json",
}

_log = logging.getLogger(__name__)


def create_new(name: str) -> Path:
    stem = f"{Path(name).name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}").resolve()
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path


@contextlib.contextmanager
def claim(path: Path) -> Iterator[None]:
    """Keeps a second run out, which would interleave its checkpoints with this one's."""
    lock = path / ".lock"
    with contextlib.ExitStack() as held:
        with hosts.together():
            if hosts.is_first():
                path.mkdir(parents=True, exist_ok=True)
                try:
                    held.enter_context(filelock.FileLock(lock).acquire(blocking=False))
                except filelock.Timeout:
                    raise RunError(
                        f"Another run is using {path}. Stop it, or choose a new --workdir."
                    ) from None
        with hosts.together():
            if not (hosts.is_first() or lock.exists() or support.address_of(path)):
                raise RunError(f"{path} is not process 0's workdir. Use a shared disk, or a gs:// path.")
        yield


def check_version(file: Path, content: Mapping[str, Any], latest: int) -> None:
    """Refuses a file that a later release wrote."""
    version = content.get("version", latest)
    if version not in range(1, latest + 1):
        raise RunError(
            f"{support.shown(file)} has format version {version}, but this release reads up to version "
            f"{latest}. Upgrade flax-input-pipeline."
        )


def read_config(path: Path) -> dict[str, Any] | None:
    """Returns the config of the run in the workdir, with every field of today's, or None if there is none."""
    check_version(path / _FORMAT, read_json(path / _FORMAT) or {}, FORMAT_VERSION)
    if (config := read_json(path / CONFIG)) is None:
        return None
    if _has_flipped_bits(path, CONFIG):
        raise RunError(
            f"{support.shown(path / CONFIG)} does not match its checksum in {_FORMAT}. Restore it, or "
            f"delete it and give the run's --config. If you edited it yourself, delete {_FORMAT}."
        )
    if not config.keys() >= _IN_EVERY_CONFIG:
        raise RunError(f"{support.shown(path / CONFIG)} is not a run's config. Choose another --workdir.")
    if "based_on" not in config:  # This tells version 1 even where format.json has been deleted.
        migrations.upgrade_config(config, read_if_whole(path, TASK))
    return to_json(add_defaults(config))


def saved_config(folder: str) -> ConfigDict:
    """Returns the config of the run in a folder or at an address, ready to take flags."""
    saved = read_config(support.local_path(folder))
    if saved is None:
        raise RunError(f"{folder} holds no run: it has no {CONFIG}. Check --workdir, or give --config.")
    return to_config(saved)


def check_not_anothers(path: Path) -> None:
    """For a folder with no config: refuses it if a run would replace files that another program wrote."""
    names = support.names_in(path)
    taken = [name for name in names if name in _REPLACED_BY_A_RUN or name.endswith(".png")]
    if (path / CHECKPOINTS).is_dir() and not support.names_in(path / CHECKPOINTS):
        taken = [name for name in taken if name != CHECKPOINTS]  # A run that was refused leaves it empty.
    if not taken or (read_json(path / _FORMAT) or {}).keys() == {"version", "checksums"}:
        return
    steps = []
    with contextlib.suppress(NotADirectoryError):
        steps = [
            support.names_in(path / CHECKPOINTS / x)
            for x in support.names_in(path / CHECKPOINTS)
            if x.isdecimal()
        ]
    if not any("progress" in items and "state" in items for items in steps):
        raise RunError(
            f"{support.shown(path)} holds no run of ours, but it has {', '.join(taken[:5])}, which a run "
            "might replace. Choose another --workdir."
        )


def check_unclaimed(path: Path, config: Mapping[str, Any]) -> None:
    """For a folder with no config: any checkpoints in it must be of this one."""
    written = _checksums(path).get(CONFIG)
    if (
        written
        and support.names_in(path / CHECKPOINTS)
        and checksums.of_file(_as_text(config).encode()) not in written
    ):
        raise RunError(
            f"{support.shown(path / CONFIG)} is missing, and this is not the config that it held. Give the "
            f"run's own flags, or a new --workdir. To resume all the same, delete {_FORMAT}."
        )


def write_config(path: Path, config: Mapping[str, Any]) -> None:
    write_with_checksum(path, CONFIG, config)


def write_results(path: Path, results: Mapping[str, Any]) -> None:
    write_with_checksum(path, RESULTS, results)


def read_if_whole(path: Path, name: str) -> dict[str, Any] | None:
    """None also where the file is damaged, for one that can be worked out again."""
    with contextlib.suppress(DamagedError):
        if (value := read_json(path / name)) is None or not _has_flipped_bits(path, name):
            return value
    _log.warning("Warning: %s is damaged, and will be worked out again.", support.shown(path / name))
    return None


def _checksums(path: Path) -> dict[str, Any]:
    known = (read_json(path / _FORMAT) or {}).get("checksums")
    return known if isinstance(known, dict) else {}


def _has_flipped_bits(path: Path, name: str) -> bool:
    """Valid JSON of another length is a person's edit, not the disk's."""
    found, written = checksums.of_file((path / name).read_bytes()), _checksums(path).get(name, [])
    return found not in written and found[0] in (length for length, *_ in written)


def write_with_checksum(path: Path, name: str, value: Mapping[str, Any]) -> None:
    """The checksum goes first, beside the one before, so that a kill between the two does no harm."""
    if hosts.is_first():
        known, content = _checksums(path), _as_text(value).encode()
        both = [*known.get(name, [])[-1:], checksums.of_file(content)]
        write(
            path / _FORMAT, json.dumps({"version": FORMAT_VERSION, "checksums": known | {name: both}}) + "\n"
        )
        write(path / name, content)


def read_json(path: Path) -> dict[str, Any] | None:
    if (content := read(path)) is None:
        return None
    try:
        if not isinstance(value := json.loads(content), dict):
            raise ValueError("it holds no JSON object")
    except ValueError as error:
        raise DamagedError(f"{support.shown(path)} is damaged ({error}). Restore or delete it.") from None
    return value


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    write(path, _as_text(value))


def _as_text(value: Mapping[str, Any]) -> str:
    """A config may hold an infinity. JSON has no word for it, but too large a number reads back as one."""
    return re.sub(r"Infinity(?=,?$)", "1e999", json.dumps(value, indent=2), flags=re.MULTILINE) + "\n"


def write_picture(path: Path, picture: Image.Image) -> None:
    picture.save(file := io.BytesIO(), "PNG")
    write(path, file.getvalue())


def write(path: Path, content: str | bytes) -> None:
    """Whole or not at all."""
    if hosts.is_first():
        path.parent.mkdir(parents=True, exist_ok=True)
        support.write_file(path, content.encode() if isinstance(content, str) else content)


def read(path: Path) -> bytes | None:
    """None only if there is no such file."""
    if support.address_of(path) and not support.fetch_file(path):
        path.unlink(missing_ok=True)
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None
