"""A workdir is the folder that holds everything a run writes.

It can be on a disk or at a `gs://` address, because Orbax writes checkpoints nowhere else. The data can be in
any bucket. If you name no workdir, the run creates a new folder under `runs/`, named after the data set and
the time. A folder is rejected if it has another program's files that the run might overwrite.

| File | Contents |
|---|---|
| `config.json` | The config, including the values that the run chose for unset fields |
| `parameters.txt` | A table of the model's parameters |
| `task.json` | Digests of the data, and what the run needs to predict without its data |
| `format.json` | The version of the format, and checksums |
| `code/` | A copy of your own model, task, optimizer or tokenizer, as it was trained |
| `metrics.jsonl` | The logged metrics and the `learning_rate`, with their `step`, as JSON Lines |
| `events.out.*` | The metrics and pictures for TensorBoard (`pip install tensorboard`) |
| `curves.png` | A plot of the metrics, redrawn at each checkpoint |
| Other `*.png` files | The task's latest pictures |
| `checkpoints/STEP/` | The last three checkpoints, each with its position in the data |
| `results.json` | The final scores |

Training does not import TensorFlow, even to write TensorBoard's files.

**The results.** `results.json` has these keys. A metric that is not finite is written as `null`.

- `dataset` is the name of the data set, and `generated` says whether it is generated data.
- `step` is the number of steps that were taken.
- `input_wait` is the fraction of the training time that was spent waiting for a batch. Time spent compiling,
  evaluating and saving is not counted.
- `eval` has each held-out split's metrics and its `count` of examples. If copies of training images were left
  out of a split, `duplicates` is their number. `eval` is empty if the data has no held-out split.
- `best` is present with `keep_best`. It has the `step` of the best weights, and the `metric` that chose them.
- `stopped_by` is present if the run ended early, and is `"callback"` or `"patience"`. In the second case, the
  key `patience` has the value that ran out.

**Which splits are scored.** Only `validation` is scored during training, and `test` is scored at the end. If
the data has a validation split and no test split, the same examples are also reported as `test`. However,
`test` is left out with a warning if it shares examples with the training split, or with a validation split
that `keep_best` used to choose the weights.
"""

# This module reads and writes the workdir's small files. Only process 0 writes.

import contextlib
import io
import itertools
import json
import logging
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict
from PIL import Image

from input_pipeline import support
from input_pipeline.support import AnyPath, read_file
from train import hosts, migrations
from train.config_fields import add_defaults, to_config
from train.errors import DamagedError, RunError
from train.serialization import file_checksum, to_json
from train.user_code import CODE, HOW_TO_USE_CHANGED_CODE

CONFIG, METRICS, RESULTS, TASK = "config.json", "metrics.jsonl", "results.json", "task.json"
CHECKPOINTS = "checkpoints"
FORMAT_VERSION = 2
TASK_VERSION = 2  # The version of task.json.

Record = Mapping[str, Any]  # The content of task.json.

_FORMAT = "format.json"  # It holds the format's version, and the checksums of the other JSON files.
_REQUIRED_FIELDS = {"task", "batch_size", "num_steps", "profile_step"}
_RUN_FILES = {CONFIG, METRICS, RESULTS, TASK, CHECKPOINTS, CODE, _FORMAT, "parameters.txt", "eval.json"}

_log = logging.getLogger(__name__)


def create_new(name: str) -> Path:
    """Creates and returns a new folder in runs/, named after the data set and the time."""
    stem = f"{Path(name).name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        folder = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}").resolve()
        with contextlib.suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


def locate(folder: str | AnyPath) -> AnyPath:
    """Returns a workdir's path. Raises RunError for a place where Orbax cannot keep checkpoints."""
    scheme, is_address, _ = str(folder).partition("://")
    if is_address and scheme != "gs":
        raise RunError(
            f"{folder} cannot be a workdir, because Orbax keeps checkpoints only on a disk or at a gs:// "
            "address. Choose one of those. The data may stay where it is."
        )
    return support.as_path(folder)


def names_in(path: AnyPath) -> list[str]:
    """Returns the names in a folder that the user has given. A file has none."""
    return [] if isinstance(path, Path) and path.is_file() else support.names_in(path)


def is_workdir(path: AnyPath) -> bool:
    """Returns whether a folder has a run. A config.json alone may belong to published weights."""
    names = set(names_in(path))
    return CONFIG in names and bool(names & {_FORMAT, CHECKPOINTS, METRICS, TASK})


def saved_config(folder: str | AnyPath) -> ConfigDict:
    """Returns the config of the run in a folder or at an address, ready to take flags."""
    saved = read_config(locate(folder))
    if saved is None:
        raise RunError(f"{folder} holds no run: it has no {CONFIG}. Check --workdir, or give --config.")
    return to_config(saved)


def read_config(folder: AnyPath) -> dict[str, Any] | None:
    """Returns the run's config with every field of this release, or None if the folder has no config."""
    check_version(folder / _FORMAT, _read_json(folder / _FORMAT) or {}, FORMAT_VERSION)
    config = _read_json(folder / CONFIG)
    if config is None:
        return None
    if _has_flipped_bits(folder, CONFIG):
        raise RunError(
            f"{folder / CONFIG} does not match its checksum in {_FORMAT}. Restore it, or "
            f"delete it and give the run's --config. If you edited it yourself, delete {_FORMAT}."
        )
    if not config.keys() >= _REQUIRED_FIELDS:
        raise RunError(f"{folder / CONFIG} is not a run's config. Choose another --workdir.")
    if "based_on" not in config:  # This identifies version 1 even where format.json has been deleted.
        migrations.upgrade_config(config, read_if_intact(folder, TASK))
    return to_json(add_defaults(config))


class EarlierRun(NamedTuple):
    """What a workdir holds of a run that has started. A file that is lost or not yet written is None."""

    folder: AnyPath
    config: dict[str, Any] | None
    record: Record | None
    results: dict[str, Any] | None


def read_earlier_run(folder: AnyPath) -> EarlierRun | None:
    """Returns the run in `folder`, or None if there is none or it failed before it logged or saved."""
    config = read_config(folder)
    if config is None:
        check_no_foreign_files(folder)
    has_scores = read_file(folder / RESULTS) or read_file(folder / METRICS)
    if not (has_scores or support.names_in(folder / CHECKPOINTS)):
        return None
    record = _read_record(folder, config or {})
    if record is None and support.names_in(folder / CODE):
        raise RunError(
            f"{folder / TASK} is lost or damaged, so the run's code cannot be "
            f"checked. Restore it. {HOW_TO_USE_CHANGED_CODE}"
        )
    return EarlierRun(folder, config, record, read_if_intact(folder, RESULTS))


def _read_record(folder: AnyPath, config: Mapping[str, Any]) -> Record | None:
    """Returns a run's task.json in the latest format, or None if it is lost or damaged."""
    record = read_if_intact(folder, TASK)
    if not record:
        return record
    check_version(folder / TASK, record, TASK_VERSION)
    return migrations.upgrade_task_record(record, config) if record["version"] == 1 else record


def read_metrics(folder: AnyPath) -> list[dict[str, Any]] | None:
    """Returns the lines of metrics.jsonl that can be read, or None if there is no such file."""
    content = read_file(folder / METRICS)
    if content is None:
        return None
    lines = []
    for line in content.replace(b"\0", b"\n").splitlines():  # A power cut leaves blocks of zeros.
        with contextlib.suppress(ValueError, LookupError, TypeError):
            values = to_json(json.loads(line), finite=True)
            if isinstance(values["step"], int):
                lines.append(values)
    return lines


def check_version(file: AnyPath, content: Mapping[str, Any], latest: int) -> None:
    """Raises RunError for a file that a later release wrote."""
    version = content.get("version", latest)
    if version not in range(1, latest + 1):
        raise RunError(
            f"{file} has format version {version}, but this release reads up to version "
            f"{latest}. Upgrade flax-input-pipeline."
        )


def check_no_foreign_files(folder: AnyPath) -> None:
    """Raises RunError if a folder without a config has another program's files that a run would replace."""
    checkpoints = folder / CHECKPOINTS
    at_risk = [name for name in support.names_in(folder) if name in _RUN_FILES or name.endswith(".png")]
    if isinstance(checkpoints, Path) and checkpoints.is_dir() and not support.names_in(checkpoints):
        at_risk = [name for name in at_risk if name != CHECKPOINTS]  # A run that was refused leaves it empty.
    if not at_risk or (_read_json(folder / _FORMAT) or {}).keys() == {"version", "checksums"}:
        return
    items_by_step = []
    with contextlib.suppress(NotADirectoryError):
        steps = filter(str.isdecimal, support.names_in(checkpoints))
        items_by_step = [support.names_in(checkpoints / step) for step in steps]
    if not any("progress" in items and "state" in items for items in items_by_step):
        raise RunError(
            f"{folder} holds no run of ours, but it has {', '.join(at_risk[:5])}, which a run "
            "might replace. Choose another --workdir."
        )


def check_matches_lost_config(folder: AnyPath, config: Mapping[str, Any]) -> None:
    """Raises RunError if a folder that has lost its config holds checkpoints of another config."""
    recorded = _recorded_checksums(folder).get(CONFIG)
    checksum = file_checksum(_json_text(config).encode())
    if recorded and support.names_in(folder / CHECKPOINTS) and checksum not in recorded:
        raise RunError(
            f"{folder / CONFIG} is missing, and this is not the config that it held. Give the "
            f"run's own flags, or a new --workdir. To resume all the same, delete {_FORMAT}."
        )


def read_if_intact(folder: AnyPath, name: str) -> dict[str, Any] | None:
    """Reads a JSON file that can be computed again. Returns None if it is missing or damaged."""
    with contextlib.suppress(DamagedError):
        value = _read_json(folder / name)
        if value is None or not _has_flipped_bits(folder, name):
            return value
    _log.warning("Warning: %s is damaged, and will be computed again.", folder / name)
    return None


def write_with_checksum(folder: AnyPath, name: str, value: Mapping[str, Any]) -> None:
    """Writes a JSON file, and records its checksum in format.json.

    The checksum is written first, beside the previous one, so that a kill between the writes does no harm.
    """
    if hosts.is_first():
        content = _json_text(value).encode()
        checksums = _recorded_checksums(folder)
        checksums[name] = [*checksums.get(name, [])[-1:], file_checksum(content)]
        write(folder / _FORMAT, json.dumps({"version": FORMAT_VERSION, "checksums": checksums}) + "\n")
        write(folder / name, content)


def _recorded_checksums(folder: AnyPath) -> dict[str, Any]:
    checksums = (_read_json(folder / _FORMAT) or {}).get("checksums")
    return checksums if isinstance(checksums, dict) else {}


def _has_flipped_bits(folder: AnyPath, name: str) -> bool:
    """Returns whether a file has a recorded length but not its checksum. Another length means an edit."""
    found = file_checksum(read_file(folder / name) or b"")
    recorded = _recorded_checksums(folder).get(name, [])
    return found not in recorded and found[0] in (length for length, *_ in recorded)


def _read_json(path: AnyPath) -> dict[str, Any] | None:
    content = read_file(path)
    if content is None:
        return None
    try:
        value = json.loads(content)
        if not isinstance(value, dict):
            raise ValueError("it holds no JSON object")
    except ValueError as error:
        raise DamagedError(f"{path} is damaged ({error}). Restore or delete it.") from None
    return value


def write_json(path: AnyPath, value: Mapping[str, Any]) -> None:
    write(path, _json_text(value))


def _json_text(value: Mapping[str, Any]) -> str:
    # A config may hold an infinity. JSON cannot express that, but 1e999 is read back as one.
    return re.sub(r"Infinity(?=,?$)", "1e999", json.dumps(value, indent=2), flags=re.MULTILINE) + "\n"


def write_picture(path: AnyPath, picture: Image.Image) -> None:
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    write(path, buffer.getvalue())


def write(path: AnyPath, content: str | bytes) -> None:
    """Writes a file atomically on the first process, and does nothing on the others."""
    if hosts.is_first():
        support.write_file(path, content.encode() if isinstance(content, str) else content)
