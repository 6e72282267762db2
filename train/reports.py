"""Where a run's numbers and pictures go: TensorBoard, metrics.jsonl, PNG files and the user's writers."""

import collections
import contextlib
import dataclasses
import datetime
import json
import logging
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from PIL import Image
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tqdm import tqdm

from input_pipeline import support
from train import cluster as waiting
from train import hosts, workdir
from train import serialization as checksums
from train.serialization import to_json
from train.tasks.pictures import new_figure, rendered

# How long training takes, and how much of that is spent waiting for input.


@dataclasses.dataclass
class Clock:
    """Seconds so far. Compiling, evaluating and saving are not training."""

    training: float = 0.0
    waiting: float = 0.0
    steps: int = 0

    @contextlib.contextmanager
    def add_to(self, total: str) -> Iterator[None]:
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


# What a run tells the person who watches it: lines in the log, and on a terminal a bar.


_BAR = "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}, {remaining} left"

_log = logging.getLogger(__name__)


def bar(step: int, total: int) -> tqdm:
    """Its rate is the whole run's mean, so that the pauses to evaluate and save count too."""
    return waiting.bar(initial=step, total=total, bar_format=_BAR, smoothing=0)


def above_the_bar() -> contextlib.AbstractContextManager[None]:
    """For a block that logs."""
    return tqdm.external_write_mode(nolock=True)


def log_step(config: ConfigDict, step: int, values: Mapping[str, float], clock: Clock) -> None:
    _log.info(
        "step %d/%d  %s  %.0f examples/s  input_wait %.2f%%  %s left",
        step,
        config.num_steps,
        in_words({name: value for name, value in values.items() if name != "gradient_norm"}),
        clock.steps_per_second * config.batch_size,
        100 * clock.input_wait,
        clock.time_for(config.num_steps - step),
    )


def in_words(values: Mapping[str, float]) -> str:
    return "  ".join(f"{k} {v}" if isinstance(v, int) else f"{k} {v:.4f}" for k, v in values.items())


# Writes TensorBoard's event files through tensorboardX, which needs no TensorFlow.


class EventWriter:
    """Has those methods of CLU's `MetricWriter` that a run calls.

    It uses tensorboardX's plain file writer, because `SummaryWriter.flush` leaves events in a queue, and a
    checkpoint must not be ahead of its events.
    """

    def __init__(self, folder: Path) -> None:
        # The name has whole seconds. The suffix keeps a quick restart from replacing the last file.
        self._events = EventsWriter(str(folder / "events"), f".{time.time_ns()}")

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        for name, value in scalars.items():
            self._write(step, summary.scalar(name, value))

    def write_images(self, step: int, images: Mapping[str, Any]) -> None:
        """Each value is uint8 (1, H, W, 3)."""
        for name, (image,) in images.items():
            self._write(step, summary.image(name, image, dataformats="HWC"))

    def _write(self, step: int, content: Any) -> None:
        self._events.write_event(Event(step=step, wall_time=time.time(), summary=content))
        self.flush()  # so that TensorBoard follows the run

    def flush(self) -> None:
        self._events.flush()

    def close(self) -> None:
        self._events.close()


# Draws a run's metrics over its steps.


_COLOURS = {"train": "#1f77b4", "validation": "#e8710a"}
_WIDTH, _HEIGHT, _COLUMNS = 4.0, 2.6, 3  # a panel's size in inches, and how many are in a row
_MOST_MARKERS = 30


def draw(lines: Iterable[Mapping[str, Any]]) -> Image.Image | None:
    """Draws a panel for each metric in the lines of metrics.jsonl. Returns None if there is no metric."""
    panels: dict[str, dict[str, dict[int, float]]] = collections.defaultdict(dict)
    for line in lines:
        for key, value in line.items():
            split, _, name = ("train/learning_rate" if key == "learning_rate" else key).partition("/")
            if split in _COLOURS and name != "count" and isinstance(value, int | float):
                panels[name].setdefault(split, {})[line["step"]] = value
    if not panels:
        return None
    names = sorted(panels, key=lambda name: (name != "loss", name in ("gradient_norm", "learning_rate")))
    columns, rows = min(len(names), _COLUMNS), math.ceil(len(names) / _COLUMNS)
    figure = new_figure(columns * _WIDTH, rows * _HEIGHT)
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, number, title=name, xlabel="step")
        for split, curve in panels[name].items():
            marker = "o" if len(curve) <= _MOST_MARKERS else ""
            axes.plot(
                *zip(*sorted(curve.items()), strict=True),
                color=_COLOURS[split],
                marker=marker,
                ms=3,
                label=split,
            )
        axes.set_xlim(0, max(axes.get_xlim()[1], 1))
        axes.locator_params("x", integer=True, nbins=5)
        axes.grid(alpha=0.3)
        axes.legend()
    return rendered(figure)


# Where a run's numbers and pictures go: TensorBoard, metrics.jsonl, PNG files and the user's writers.


class Reports:
    """It goes on from `step`. On every process but the first, it writes nothing.

    `checksum` is what `flush` gave at that step. `writers` have the methods of CLU's `MetricWriter`.
    """

    def __init__(
        self, folder: Path, step: int, checksum: list[int] | None = None, writers: Sequence[Any] = ()
    ) -> None:
        self.folder, self._tensorboard, self._writers = folder, None, []
        if hosts.is_first():
            _forget_after(folder / workdir.METRICS, step, checksum)
            # What a stand-in holds already may be of a run that has since been deleted from the bucket.
            self._published = self._growing_files()
            self._tensorboard = EventWriter(folder)
            self._writers = [self._tensorboard, *writers]

    def scalars(self, step: int, values: Mapping[str, Any]) -> None:
        self.to_writers(step, values)
        if hosts.is_first():
            with (self.folder / workdir.METRICS).open("a") as file:
                file.write(json.dumps(to_json({"step": step, **values}, finite=True)) + "\n")

    def to_writers(self, step: int, values: Mapping[str, Any]) -> None:
        """Sends scalars to TensorBoard and the user's writers, but not to metrics.jsonl."""
        for writer in self._writers:
            writer.write_scalars(step, dict(values))

    def picture(self, step: int, name: str, picture: Image.Image) -> Path:
        """TensorBoard keeps every step's; the PNG file is the latest."""
        path = self.folder / f"{name}.png"
        for writer in self._writers:
            writer.write_images(step, {name: np.asarray(picture.convert("RGB"))[None]})
        workdir.write_picture(path, picture)
        return path

    def draw_curves(self, *more: Mapping[str, Any]) -> None:
        """Of the lines in metrics.jsonl, and `more`."""
        if hosts.is_first() and (path := self.folder / workdir.METRICS).exists():
            picture = draw([*map(json.loads, path.read_bytes().splitlines()), *more])
            if picture:
                workdir.write_picture(self.folder / "curves.png", picture)

    def flush(self) -> list[int] | None:
        """Makes the metrics so far last, and returns their checksum."""
        if not hosts.is_first():
            return None
        for writer in self._writers:
            writer.flush()
        with (self.folder / workdir.METRICS).open("a+b") as log:
            os.fsync(log.fileno())
        if support.address_of(self.folder):  # a bucket cannot be appended to, so what has grown is copied
            for file, size in self._growing_files().items():
                if self._published.get(file) != size:
                    support.publish_file(file)
                    self._published[file] = size
        return checksums.of_file((self.folder / workdir.METRICS).read_bytes())

    def _growing_files(self) -> dict[Path, int]:
        patterns = (workdir.METRICS, "events.out.*", "plugins/profile/*/*")
        return {file: file.stat().st_size for pattern in patterns for file in self.folder.glob(pattern)}

    def close(self) -> None:
        self.flush()
        if self._tensorboard:
            self._tensorboard.close()


def _forget_after(path: Path, step: int, checksum: list[int] | None) -> None:
    """Drops the lines that a killed run wrote past its checkpoint, and those that cannot be read."""
    content, kept = workdir.read(path), []
    for line in (content or b"").replace(b"\0", b"\n").splitlines():  # a power cut leaves blocks of zeros
        with contextlib.suppress(ValueError, LookupError, TypeError):
            if (values := json.loads(line))["step"] <= step:
                kept.append(json.dumps(to_json(values, finite=True)).encode() + b"\n")
    if checksum and checksum != checksums.of_file(b"".join(kept)):
        _log.warning("Warning: lines of %s up to step %d are lost or changed.", support.shown(path), step)
    if content is not None:
        workdir.write(path, b"".join(kept))
