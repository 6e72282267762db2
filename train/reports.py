"""Where a run's numbers and pictures go: TensorBoard, metrics.jsonl and PNG files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from train.clu_tools import metric_writers
from train.workdir import METRICS


class Reports:
    def __init__(self, workdir: Path) -> None:
        self._workdir = workdir
        self._tensorboard = metric_writers.SummaryWriter(str(workdir))

    def scalars(self, step: int, values: Mapping[str, Any]) -> None:
        self._tensorboard.write_scalars(step, values)
        with (self._workdir / METRICS).open("a") as file:
            file.write(json.dumps({"step": step, **values}) + "\n")

    def picture(self, step: int, name: str, picture: Image.Image) -> Path:
        """TensorBoard keeps every step's; the PNG file is the latest."""
        self._tensorboard.write_images(step, {name: np.asarray(picture)[None]})
        path = self._workdir / f"{name}.png"
        picture.save(path)
        return path

    def close(self) -> None:
        self._tensorboard.close()
