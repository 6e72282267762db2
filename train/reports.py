"""Reports a run's progress to the log, TensorBoard, metrics.jsonl, PNG files and the user's writers."""

import contextlib
import dataclasses
import datetime
import json
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from PIL import Image
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tqdm import tqdm

from input_pipeline.support import AnyPath
from train import cluster, hosts, workdir
from train.figures import draw_run
from train.serialization import file_checksum, to_json

_BAR_FORMAT = "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}, {remaining} left"

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Clock:
    """Measures how long training takes. Compiling, evaluating and saving do not count.

    Attributes:
        training: The seconds spent on steps so far.
        waiting: The part of those seconds that was spent waiting for input.
        steps: How many steps they cover.
    """

    training: float = 0.0
    waiting: float = 0.0
    steps: int = 0

    @contextlib.contextmanager
    def add_to(self, total: str) -> Iterator[None]:
        """Adds the block's duration to the attribute that `total` names."""
        start = time.perf_counter()
        yield
        setattr(self, total, getattr(self, total) + time.perf_counter() - start)

    @property
    def input_wait(self) -> float:
        return self.waiting / self.training if self.training else 0.0

    @property
    def steps_per_second(self) -> float:
        return self.steps / self.training if self.training else 0.0

    def time_for(self, steps: int) -> datetime.timedelta:
        return datetime.timedelta(seconds=round(steps * self.training / max(self.steps, 1)))


def training_bar(step: int, total: int) -> tqdm:
    """Returns a bar whose rate is the whole run's mean, so that the pauses to evaluate and save count too."""
    return cluster.progress_bar(initial=step, total=total, bar_format=_BAR_FORMAT, smoothing=0)


def above_the_bar() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which log lines do not overwrite the progress bar."""
    return tqdm.external_write_mode(nolock=True)


def log_step(config: ConfigDict, step: int, values: Mapping[str, float], clock: Clock) -> None:
    _log.info(
        "step %d/%d  %s  %.0f examples/s  input_wait %.2f%%  %s left",
        step,
        config.num_steps,
        format_metrics({name: value for name, value in values.items() if name != "gradient_norm"}),
        clock.steps_per_second * config.batch_size,
        100 * clock.input_wait,
        clock.time_for(config.num_steps - step),
    )


def format_metrics(values: Mapping[str, float]) -> str:
    return "  ".join(f"{k} {v}" if isinstance(v, int) else f"{k} {v:.4f}" for k, v in values.items())


class Reports:
    """Writes a run's metrics and pictures. On every process but the first, it writes nothing.

    Args:
        folder: The workdir.
        step: The step that the run continues from. Later lines of metrics.jsonl are dropped.
        checksum: What `flush` returned at that step.
        writers: The user's objects with the methods of CLU's `MetricWriter`.
        check_claim: Raises if another run has taken the workdir over.

    Attributes:
        local_folder: Where the files that grow are written. A bucket cannot append, so for a workdir in one
            this is a temporary folder, from which `flush` uploads them.
    """

    def __init__(
        self,
        folder: AnyPath,
        step: int,
        checksum: list[int] | None = None,
        writers: Sequence[Any] = (),
        check_claim: Callable[[], None] = lambda: None,
    ) -> None:
        self._folder, self._check_claim = folder, check_claim
        self._cleanup = contextlib.ExitStack()
        if isinstance(folder, Path):
            self.local_folder = folder
        else:
            self.local_folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
        self._metrics_file = self.local_folder / workdir.METRICS
        self._uploaded_sizes: dict[Path, int] = {}
        self._has_upload_failed = False
        self._writers = []
        if hosts.is_first():
            kept = _metrics_up_to(folder, step, checksum)
            if kept is not None:
                workdir.write(self._metrics_file, kept)
            tensorboard = self._cleanup.enter_context(contextlib.closing(_EventWriter(self.local_folder)))
            self._writers = [tensorboard, *writers]

    def write_scalars(self, step: int, values: Mapping[str, Any]) -> None:
        """Writes scalars to metrics.jsonl, TensorBoard and the user's writers."""
        self.send_to_writers(step, values)
        if hosts.is_first():
            with self._metrics_file.open("a") as file:
                file.write(json.dumps(to_json({"step": step, **values}, finite=True)) + "\n")

    def send_to_writers(self, step: int, values: Mapping[str, Any]) -> None:
        """Sends scalars to TensorBoard and the user's writers, but not to metrics.jsonl."""
        for writer in self._writers:
            writer.write_scalars(step, dict(values))

    def write_picture(self, step: int, name: str, picture: Image.Image) -> AnyPath:
        """Sends a picture to the writers, which keep every step's. Returns the PNG file of the latest."""
        path = self._folder / f"{name}.png"
        for writer in self._writers:
            writer.write_images(step, {name: np.asarray(picture.convert("RGB"))[None]})
        workdir.write_picture(path, picture)
        return path

    def draw_curves(self, *extra_lines: Mapping[str, Any]) -> None:
        """Draws the lines of metrics.jsonl, and `extra_lines`, into curves.png."""
        if hosts.is_first():
            picture = draw_run([*(workdir.read_metrics(self.local_folder) or []), *extra_lines])
            if picture:
                workdir.write_picture(self._folder / "curves.png", picture)

    def flush(self) -> list[int] | None:
        """Makes the metrics so far durable, and returns the checksum of metrics.jsonl."""
        if not hosts.is_first():
            return None
        for writer in self._writers:
            writer.flush()
        with self._metrics_file.open("a+b") as log:
            os.fsync(log.fileno())
        if not isinstance(self._folder, Path):
            self._has_upload_failed = True
            self._check_claim()
            self._upload_grown_files()
            self._has_upload_failed = False
        return file_checksum(self._metrics_file.read_bytes())

    def close(self) -> None:
        with self._cleanup:
            if not self._has_upload_failed:  # Another try would wait as long again, and hide that error.
                self.flush()

    def _upload_grown_files(self) -> None:
        for file in filter(Path.is_file, self.local_folder.rglob("*")):
            if self._uploaded_sizes.get(file) != file.stat().st_size:
                content = file.read_bytes()
                workdir.write(self._folder.joinpath(*file.relative_to(self.local_folder).parts), content)
                self._uploaded_sizes[file] = len(content)


def _metrics_up_to(folder: AnyPath, step: int, checksum: list[int] | None) -> bytes | None:
    """Returns the content of metrics.jsonl without the lines after `step`, and those that cannot be read."""
    lines = workdir.read_metrics(folder)
    kept = "".join(json.dumps(line) + "\n" for line in lines or [] if line["step"] <= step).encode()
    if checksum and checksum != file_checksum(kept):
        _log.warning(
            "Warning: lines of %s up to step %d are lost or changed.", folder / workdir.METRICS, step
        )
    return None if lines is None else kept


class _EventWriter:
    """Writes TensorBoard's event files, with those methods of CLU's `MetricWriter` that a run calls.

    It uses tensorboardX, which needs no TensorFlow. It takes the plain file writer from there, because
    `SummaryWriter.flush` leaves events in a queue, and a checkpoint must not be ahead of its events.
    """

    def __init__(self, folder: Path) -> None:
        # The name has whole seconds. The suffix keeps a quick restart from replacing the last file.
        self._events = EventsWriter(str(folder / "events"), f".{time.time_ns()}")

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        for name, value in scalars.items():
            self._write(step, summary.scalar(name, value))

    def write_images(self, step: int, images: Mapping[str, Any]) -> None:
        """Writes uint8 images of shape (1, H, W, 3)."""
        for name, (image,) in images.items():
            self._write(step, summary.image(name, image, dataformats="HWC"))

    def flush(self) -> None:
        self._events.flush()

    def close(self) -> None:
        self._events.close()

    def _write(self, step: int, content: Any) -> None:
        self._events.write_event(Event(step=step, wall_time=time.time(), summary=content))
        self.flush()  # This lets TensorBoard follow the run.
