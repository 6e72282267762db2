"""A finished classifier's answer for each photo in a folder."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

import input_pipeline as ip
from input_pipeline import support
from train.errors import RunError
from train.finished import open_run
from train.machines import hosts, mesh
from train.records import workdir

_log = logging.getLogger(__name__)


def predict(folder: str | Path, config: ConfigDict | None = None, *, inputs: Path) -> Path:
    """Writes a line for each file, sorted by path, to predictions.jsonl and standard output.

    A file that cannot be decoded gets a line with "error" in place of an answer.
    """
    paths = support.photos_under(inputs) if inputs.is_dir() else []
    if inputs.is_file():
        paths = [str(inputs)]
    if not paths:
        raise RunError(f"There are no photos in {inputs}. Point --inputs at a folder of them.")
    run = open_run(folder, config)
    task, probabilities = run.task, run.task.predictor(run.model)
    fields, pixel_range = {"label": np.zeros(len(paths), np.int32)}, task.data.info.pixel_range
    source = ip.from_files(paths, fields=fields, skip_bad_files=True, pixel_range=pixel_range)
    kept = [path for row, path in enumerate(paths) if row not in source.info.skipped]
    answers: dict[str, dict[str, Any]] = {
        paths[row]: {"error": fault.removeprefix(f"{paths[row]}: ")}
        for row, fault in source.info.skipped.items()
    }
    names = task.data.info.class_names or []
    batch_size, transform = task.config.batch_size, _as_in_evaluation(task.data)
    for batch in ip.eval_batches(source, batch_size, transform=transform, sharding=mesh.by_rows()):
        ids, chances = mesh.to_host(batch["id"]), probabilities(batch)
        for number, row in zip(ids[ids >= 0], chances[ids >= 0], strict=True):
            label = int(row.argmax())
            answers[kept[number]] = {
                "label": label,
                "class": names[label],
                "probability": round(float(row[label]), 6),
            }
    lines = "".join(
        json.dumps(workdir.as_valid_json({"path": path, **answers[path]})) + "\n" for path in paths
    )
    target = support.local_path(folder) / "predictions.jsonl"
    workdir.write(target, lines)
    if hosts.is_first():
        print(lines, end="")
    _log.info("Wrote %d lines to %s", len(paths), support.shown(target))
    return target


def _as_in_evaluation(data: ip.recipes.Recipe) -> ip.Transform:
    """Where the model learned from images of one size, photos are first made like those."""
    transform = data.eval("train").transform
    height, width, channels = data.info.fields["image"].shape
    sized = [] if height is None else [ip.resize((height, width), antialias=True)]
    return ip.chain(*sized, *([ip.grayscale()] if channels == 1 else []), transform)
