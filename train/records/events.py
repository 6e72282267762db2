"""Writes TensorBoard's event files through tensorboardX, which needs no TensorFlow."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event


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
