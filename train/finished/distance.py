"""How far a generative model's samples are from real images: a Fréchet distance on a ViT's features."""

import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import input_pipeline as ip
from train import models
from train.finished import sampling
from train.finished.opening import Finished
from train.machines import hosts, mesh
from train.machines.waiting import counted
from train.tasks.base import Scores, Task

FEATURES, COUNT = "facebook/dinov2-small", 1000
_MOST_ENLARGED, _LARGEST_SIDE = 4, 224
_IMAGES_AT_ONCE, _FEWEST_TELLING = 64, 50

_log = logging.getLogger(__name__)


def scores(run: Finished, weights: str | None = None, count: int | None = None) -> Scores:
    """Under "frechet_distance": that of the samples, of other real images and of noise, to real images.

    All four sets are of one size, as the distance shrinks when they grow.
    """
    task, split = run.task, ("train", *run.task.data.eval_splits)[-1]
    if not sampling.can_sample(task) or count == 0:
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
        "samples": sampling.generate(task, run.model, size, classes=classes).images,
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
