"""A run's folder and the small files in it. Only the first process writes them.

For a gs:// workdir the folder is its stand-in, and each file is copied as it is read or written.
"""

import contextlib
import io
import itertools
import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
from PIL import Image

from input_pipeline import support
from train.errors import RunError
from train.machines import hosts

CONFIG, METRICS, RESULTS = "config.json", "metrics.jsonl", "results.json"
CHECKPOINTS = "checkpoints"
FORMAT_VERSION = 1

_FORMAT = "format.json"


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


def read_config(path: Path) -> dict[str, Any] | None:
    """That of the run in the workdir, if there is one."""
    if (version := (read_json(path / _FORMAT) or {}).get("version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise RunError(
            f"The workdir has format version {version}, but this release reads version {FORMAT_VERSION}. "
            "Upgrade flax-input-pipeline."
        )
    config = read_json(path / CONFIG)
    if config is not None and not all(name in config for name in ("task", "batch_size", "num_steps")):
        raise RunError(f"{support.shown(path / CONFIG)} is not a run's config. Choose another --workdir.")
    return config


def write_config(path: Path, config: Mapping[str, Any]) -> None:
    write_json(path / _FORMAT, {"version": FORMAT_VERSION})
    write_json(path / CONFIG, config)


def read_json(path: Path) -> dict[str, Any] | None:
    _refresh(path)
    try:
        return json.loads(path.read_text())
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise RunError(f"{path} is damaged ({error}). Restore or delete it.") from None


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    write(path, json.dumps(value, indent=2) + "\n")


def write_picture(path: Path, picture: Image.Image) -> None:
    picture.save(file := io.BytesIO(), "PNG")
    write(path, file.getvalue())


def forget_metrics_after(workdir: Path, step: int) -> None:
    """Drops the lines that a killed run wrote past its last checkpoint."""
    path = workdir / METRICS
    _refresh(path)
    if path.exists():
        whole = [line for line in path.read_text().splitlines(keepends=True) if line.endswith("}\n")]
        write(path, "".join(line for line in whole if json.loads(line)["step"] <= step))


def write(path: Path, content: str | bytes) -> None:
    """Whole or not at all."""
    if hosts.is_first():
        support.write_file(path, content.encode() if isinstance(content, str) else content)


def _refresh(path: Path) -> None:
    if support.address_of(path) and not support.fetch_file(path):
        path.unlink(missing_ok=True)
