"""A finished generative model's new images."""

import io
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from input_pipeline import support
from input_pipeline.support import contact_sheet, unknown_name, whole_number
from train.errors import RunError
from train.finished.opening import open_run
from train.machines.waiting import counted
from train.records import workdir
from train.tasks.base import Samples, Task
from train.user_code.trust import NO_TRUST, Trust

Classes = Iterable[str | int] | str | int | None

_SAMPLES_AT_ONCE = _SAMPLES_IN_PICTURE = 100

_log = logging.getLogger(__name__)


def sample(
    folder: str | Path,
    config: ConfigDict | None = None,
    trust: Trust = NO_TRUST,
    *,
    count: int,
    seed: int = 0,
    classes: Classes = None,
) -> Path:
    """Writes what `as_arrays` gives to sampled.npz, with a picture."""
    run = open_run(folder, config, trust, with_data=False)
    images, labels = samples = chosen(run.task, run.model, count, seed, classes)
    path = support.local_path(folder) / "sampled.npz"
    np.savez(file := io.BytesIO(), **as_arrays(samples))
    workdir.write(path, file.getvalue())
    sheet = contact_sheet(images[:_SAMPLES_IN_PICTURE], run.task.captions(labels), columns=min(count, 10))
    workdir.write_picture(path.with_suffix(".png"), sheet)
    _log.info("Wrote %d samples to %s, and a picture beside it.", count, support.shown(path))
    return path


def can_sample(task: Task) -> bool:
    return type(task).sample is not Task.sample


def chosen(task: Task, model: Any, count: int, seed: int, classes: Classes) -> Samples:
    """`classes` are names or numbers, and take turns. They are refused by a model that would ignore them."""
    count = whole_number("num_samples", count, least=1)
    if classes is None or not can_sample(task):
        return generate(task, model, count, seed)
    listed = [classes] if isinstance(classes, str) or not isinstance(classes, Iterable) else list(classes)
    if not listed:
        raise ValueError("The list of classes is empty. Name some, or leave it out to have them all.")
    if task.data.info.num_classes:
        samples = generate(task, model, count, seed, np.array([_number_of(task, each) for each in listed]))
        if samples.labels is not None:
            return samples
    raise RunError("This run's model takes no class. Sample without classes, or train diffusion on labels.")


def generate(task: Task, model: Any, count: int, seed: int = 0, classes: np.ndarray | None = None) -> Samples:
    key, size = jax.random.key(seed), min(count, _SAMPLES_AT_ONCE)
    parts = []
    for start in counted(range(0, count, size), "Sampling"):
        numbers = start + np.arange(size)
        if classes is not None:  # a task takes the remainder for the class
            numbers = numbers * (task.data.info.num_classes or 1) + classes[numbers % len(classes)]
        parts.append(jax.device_get(task.sample(model, jax.random.fold_in(key, start), numbers)))
    return Samples(*jax.tree.map(lambda *rows: np.concatenate(rows)[:count], *parts))


def as_arrays(samples: Samples) -> dict[str, Any]:
    """uint8 "image", and "label" where the model takes a class."""
    images = ((np.asarray(samples.images) + 1) * 127.5).round().astype(np.uint8)
    return {"image": images} | ({} if samples.labels is None else {"label": samples.labels})


def _number_of(task: Task, wanted: str | int) -> int:
    """Text is a name before it is a number, as classes may be named 1 to 10."""
    count = task.data.info.num_classes or 0
    names = list(task.class_names or map(str, range(count)))
    if not isinstance(wanted, str):
        return whole_number("A class", wanted, below=count)
    if (text := wanted if wanted in names else wanted.strip()) in names:
        return names.index(text)
    if text.isdecimal() and int(text) < count and not all(name.isdecimal() for name in names):
        return int(text)
    raise unknown_name("class", text, names)
