"""A finished generative model's new images."""

import io
import logging
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from input_pipeline import support
from input_pipeline.support import contact_sheet, whole_number
from train.finished.opening import open_run
from train.records import workdir

_SAMPLES_AT_ONCE = _SAMPLES_IN_PICTURE = 100

_log = logging.getLogger(__name__)


def sample(folder: str | Path, config: ConfigDict | None = None, *, count: int, seed: int = 0) -> Path:
    """Writes uint8 "image", and "label" where classes take turns, to sampled.npz, with a picture."""
    count, key = whole_number("num_samples", count, least=1), jax.random.key(seed)
    run, size = open_run(folder, config, with_data=False), min(count, _SAMPLES_AT_ONCE)
    model = run.model
    parts = [
        run.task.sample(model, jax.random.fold_in(key, start), start + np.arange(size))
        for start in range(0, count, size)
    ]
    images, labels = jax.tree.map(lambda *rows: np.concatenate(rows)[:count], *parts)
    arrays: dict[str, Any] = {"image": ((images + 1) * 127.5).round().astype(np.uint8), "label": labels}
    path = support.local_path(folder) / "sampled.npz"
    np.savez(file := io.BytesIO(), **{name: array for name, array in arrays.items() if array is not None})
    workdir.write(path, file.getvalue())
    sheet = contact_sheet(images[:_SAMPLES_IN_PICTURE], run.task.captions(labels), columns=min(count, 10))
    workdir.write_picture(path.with_suffix(".png"), sheet)
    _log.info("Wrote %d samples to %s, and a picture beside it.", count, support.shown(path))
    return path
