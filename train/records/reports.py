"""Where a run's numbers and pictures go: TensorBoard, metrics.jsonl and PNG files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from input_pipeline import support
from train.machines import hosts
from train.records import workdir
from train.records.events import EventWriter


class Reports:
    """It goes on from `step`. On every process but the first, it writes nothing."""

    def __init__(self, folder: Path, step: int) -> None:
        self._folder, self._tensorboard = folder, None
        if hosts.is_first():
            workdir.forget_metrics_after(folder, step)
            # What a stand-in holds already may be of a run that has since been deleted from the bucket.
            self._published = self._growing_files()
            self._tensorboard = EventWriter(folder)

    def scalars(self, step: int, values: Mapping[str, Any]) -> None:
        if self._tensorboard:
            self._tensorboard.write_scalars(step, values)
            with (self._folder / workdir.METRICS).open("a") as file:
                file.write(json.dumps({"step": step, **values}) + "\n")

    def picture(self, step: int, name: str, picture: Image.Image) -> Path:
        """TensorBoard keeps every step's; the PNG file is the latest."""
        path = self._folder / f"{name}.png"
        if self._tensorboard:
            self._tensorboard.write_images(step, {name: np.asarray(picture.convert("RGB"))[None]})
            workdir.write_picture(path, picture)
        return path

    def flush(self) -> None:
        """A bucket cannot be appended to, so the files that grow are copied there from time to time."""
        if self._tensorboard and support.address_of(self._folder):
            for file, size in self._growing_files().items():
                if self._published.get(file) != size:
                    support.publish_file(file)
                    self._published[file] = size

    def _growing_files(self) -> dict[Path, int]:
        patterns = (workdir.METRICS, "events.out.*", "plugins/profile/*/*")
        return {file: file.stat().st_size for pattern in patterns for file in self._folder.glob(pattern)}

    def close(self) -> None:
        self.flush()
        if self._tensorboard:
            self._tensorboard.close()
