"""TensorBoard's event files, written without TensorFlow."""

import io
import os
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.image.metadata import create_summary_metadata
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from train.records.clu_tools import metric_writers


class EventWriter(metric_writers.LoggingWriter):
    """Gives scalars and images the form that CLU's `SummaryWriter` does, and logs anything else."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        # TensorBoard reads a folder's files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        self._records = RecordWriter((folder / name).open("wb"))
        self._write(file_version="brain.Event:2")

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        for name, value in scalars.items():
            self._write(step=step, summary=scalar_pb(name, value))

    def write_images(self, step: int, images: Mapping[str, Any]) -> None:
        """Each value is uint8 (N, H, W, 3)."""
        for name, batch in images.items():
            _, height, width, _ = batch.shape
            tensor = make_tensor_proto([b"%d" % width, b"%d" % height, *map(_png, batch)])
            value = Summary.Value(tag=name, tensor=tensor, metadata=create_summary_metadata("", ""))
            self._write(step=step, summary=Summary(value=[value]))

    def _write(self, **fields: Any) -> None:
        """Nothing is held back, so a killed run loses nothing."""
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()

    def close(self) -> None:
        self._records.close()


def _png(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
