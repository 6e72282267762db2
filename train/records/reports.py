"""Where a run's numbers and pictures go: TensorBoard, metrics.jsonl, PNG files and the user's writers."""

import contextlib
import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from input_pipeline import support
from train import checksums
from train.json_values import to_json
from train.machines import hosts
from train.records import curves, workdir
from train.records.events import EventWriter

_log = logging.getLogger(__name__)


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
            picture = curves.draw([*map(json.loads, path.read_bytes().splitlines()), *more])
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
