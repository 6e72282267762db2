"""Scoring a finished run again."""

import functools
import io
import json
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

import input_pipeline as ip
from input_pipeline import support
from input_pipeline.support import contact_sheet, unknown_name, whole_number
from train import hosts, models, task_spec, workdir
from train import hosts as mesh
from train.cluster import counted
from train.errors import RunError
from train.learner import scored_splits
from train.restore import Finished, open_run
from train.serialization import to_json
from train.tasks.base import Samples, Scores, Task
from train.user_code import NO_TRUST, Trust

# A finished generative model's new images.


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


# How far a generative model's samples are from real images: a Fréchet distance on a ViT's features.


FEATURES, COUNT = "facebook/dinov2-small", 1000
_MOST_ENLARGED, _LARGEST_SIDE = 4, 224
_IMAGES_AT_ONCE, _FEWEST_TELLING = 64, 50


def distance_scores(run: Finished, weights: str | None = None, count: int | None = None) -> Scores:
    """Under "frechet_distance": that of the samples, of other real images and of noise, to real images.

    All four sets are of one size, as the distance shrinks when they grow.
    """
    task, split = run.task, ("train", *run.task.data.eval_splits)[-1]
    if not can_sample(task) or count == 0:
        return {}
    size = min(count or COUNT, len(task.data.eval(split).source) // 2)
    if size < 2 or task.image_shape[-1] not in (1, 3):
        _log.warning("Warning: a Fréchet distance needs two halves of two or more gray or RGB images.")
        return {}
    try:
        with hosts.together():
            features = _Features(weights or FEATURES, task.image_shape)
    except ValueError as error:
        if weights:
            raise
        _log.warning("Warning: there is no Fréchet distance. %s Its flag is --distance_features.", error)
        return {}
    if size < _FEWEST_TELLING:
        _log.warning("Warning: with sets of only %d, even noise may come as near as real images do.", size)
    _log.info("Comparing %d samples with the %s split, through %s.", size, split, weights or FEATURES)
    real, labels = _real(task, split, 2 * size)
    classes = None if labels is None else labels[size:]
    sets: dict[str, Any] = {
        "samples": generate(task, run.model, size, classes=classes).images,
        "floor": real[size:],
        "noise": np.random.RandomState(0).uniform(-1, 1, real[:size].shape).astype(np.float32),
    }
    reference = features(real[:size], "real images")
    found = {name: frechet_distance(features(images, name), reference) for name, images in sets.items()}
    method = {"split": split, "count": size, "features": weights or FEATURES, "side": features.side}
    return {"frechet_distance": found | method}


def frechet_distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The squared Wasserstein distance between the Gaussians that fit two sets of rows."""
    means = [rows.mean(axis=0, dtype=float) for rows in (ours, theirs)]
    # Each covariance is R'R, so the trace of the root of their product is a sum of singular values.
    a, b = (
        np.linalg.qr(rows - mean, mode="r") / np.sqrt(len(rows) - 1)
        for rows, mean in zip((ours, theirs), means, strict=True)
    )
    spreads = (a**2).sum() + (b**2).sum() - 2 * np.linalg.svdvals(a @ b.T).sum()
    return float(((means[0] - means[1]) ** 2).sum() + max(spreads, 0))


def _real(task: Task, split: str, count: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Chosen at random, as a split may be sorted. With their classes, if all have one."""
    whole = task.data.eval(split)
    source = whole.source.select(np.random.RandomState(0).permutation(len(whole.source))[:count])
    batches = ip.eval_batches(source, whole.batch_size, transform=whole.transform, sharding=whole.sharding)
    parts = [mesh.to_host((task.images(batch), batch.get("label"))) for batch in batches]
    images, labels = jax.tree.map(lambda *rows: np.concatenate(rows)[:count], *parts)
    has_classes = labels is not None and labels.ndim == 1 and labels.dtype.kind in "iu" and labels.min() >= 0
    return images, labels if has_classes and task.data.info.num_classes else None


class _Features:
    """A small image is enlarged only so far: more tokens would cost time, and find no more in it."""

    def __init__(self, weights: str, shape: tuple[int, ...]) -> None:
        settings = models.vit_settings(weights)
        patch = settings["arguments"]["patch"]
        self.side = patch * max(1, min(_MOST_ENLARGED * max(shape[:2]), _LARGEST_SIDE) // patch)
        self._scale = np.array([settings["mean"], settings["std"]], np.float32)
        create = functools.partial(
            models.ClassTokenViT, (self.side, self.side, 3), 1, **settings["arguments"]
        )
        model = nnx.eval_shape(lambda: create(rngs=nnx.Rngs(0)))
        models.load_pretrained(model, weights, head=False, antialias=True)
        del model.head
        self._model, self._compiled = jax.device_put(model), jax.jit(self._of_batch)

    def _of_batch(self, model: Any, images: jax.Array) -> jax.Array:
        shape = len(images), self.side, self.side, images.shape[-1]
        pixels = jnp.clip(jax.image.resize((mesh.split(images) + 1) / 2, shape, "bicubic"), 0, 1)
        with jax.default_matmul_precision("highest"):  # so that any device gives the same distance
            return mesh.whole(model.features((pixels - self._scale[0]) / self._scale[1]))

    def __call__(self, images: np.ndarray, name: str) -> np.ndarray:
        size = min(len(images), _IMAGES_AT_ONCE)
        padded = np.pad(images, [(0, -len(images) % size), (0, 0), (0, 0), (0, 0)])
        batches = counted(np.split(padded, len(padded) // size), f"Features of {name}")
        return np.concatenate([mesh.to_host(self._compiled(self._model, x)) for x in batches])[: len(images)]


# Scoring a finished run again.


def evaluate(
    folder: str | Path,
    config: ConfigDict | None = None,
    trust: Trust = NO_TRUST,
    *,
    features: str | None = None,
    count: int | None = None,
) -> dict[str, Any]:
    """Scores every held-out split, into eval.json and on standard output.

    `features` and `count` are for a generative run's Fréchet distance.
    """
    task, learner, state = run = open_run(folder, config, trust)
    path, distances = support.local_path(folder), distance_scores(run, features, count)
    scores = learner.evaluate(state, scored_splits(task))
    results = to_json({**task.identity(), "step": int(state.step), "eval": scores, **distances}, finite=True)
    workdir.write_json(path / "eval.json", results)
    if task.run_context.spec is None:  # From now on the run needs no data.
        task_spec.write(path, task)
    if hosts.is_first():
        print(json.dumps(results, indent=2))
    return results
