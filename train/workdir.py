"""A run's folder and the JSON files in it."""

import contextlib
import itertools
import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from train.errors import RunError

CONFIG, METRICS, RESULTS = "config.json", "metrics.jsonl", "results.json"
CHECKPOINTS = "checkpoints"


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
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise RunError(f"Another run is using {path}. Stop it, or choose a new --workdir.") from None
    with lock:
        yield


def read_json(path: Path) -> dict[str, Any] | None:
    try:
        return json.loads(path.read_text())
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise RunError(f"{path} is damaged ({error}). Restore or delete it.") from None


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    _replace(path, json.dumps(value, indent=2) + "\n")


def forget_metrics_after(workdir: Path, step: int) -> None:
    """Drops the lines that a killed run wrote past its last checkpoint."""
    path = workdir / METRICS
    if path.exists():
        whole = [line for line in path.read_text().splitlines(keepends=True) if line.endswith("}\n")]
        _replace(path, "".join(line for line in whole if json.loads(line)["step"] <= step))


def _replace(path: Path, text: str) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text)
    partial.replace(path)
