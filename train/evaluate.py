"""`--mode=eval` scores a trained run again, and `--mode=sample` draws images from a generative run.

Like predicting and exporting, both use the weights that `results.json` reports on. These are the averaged
weights with `ema_decay`, and the best weights with `keep_best`. An unfinished run gives a warning, and its
latest checkpoint is used. Only `--mode=eval` reads the data set, which must be the one that the run was
trained on. The other modes need only the workdir, which may have been moved.

**Evaluating.** `--mode=eval` prints the metrics of every held-out split, and writes them to `eval.json` in
the workdir.

**Sampling.** `--mode=sample` works for VAE and diffusion runs. It writes `sampled.npz` to the workdir, with
the arrays that `Run.sample` returns, and draws the first 100 images in `sampled.png`. A conditional model
cycles through the classes in `--classes`, or through the captions given with `--caption`.

**The Fréchet distance.** For a generative run on gray or RGB images, `--mode=eval` also compares samples with
real images. It computes the features of both sets with a pretrained ViT, fits a Gaussian to each, and reports
the Fréchet distance between the two Gaussians. Lower is better. This is not FID, which uses Inception's
features and 50,000 images. Compare a value only with others that have the same `count`, `features` and
`side`.

The real images are two random, disjoint sets from one split. The first set is the reference. For a run on
latents, the real images are decoded latents. `eval.json` has these keys under `frechet_distance`:

- `samples` is the distance from the reference to the model's samples. The samples are given the classes or
  captions of the second set.
- `floor` is the distance from the reference to the second set, which is what a perfect model would score. It
  falls as `count` grows.
- `noise` is the distance from the reference to uniform noise.
- `split` is the split that the real images come from. It is `test` if there is one.
- `count` is the size of each set: `--distance_samples`, or half of the split if that is smaller.
- `features` is the name or folder of the ViT, from `--distance_features`.
- `side` is the image size that the ViT sees. It is four times the size of the images, at most 224, and
  rounded down to a whole number of patches.

On a CPU, lower `--distance_samples` to save time, especially for a run on latents, or set it to 0 to skip the
distance. If the default ViT cannot be downloaded, the distance is skipped with a warning.
"""

import io
import json
import logging
from collections.abc import Iterable, Sequence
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
from train.cluster import with_progress
from train.errors import RunError
from train.learner import scored_splits
from train.restore import RestoredRun, open_run
from train.serialization import to_json
from train.tasks.base import Samples, Scores, Task
from train.tasks.pictures import wrapped
from train.tasks.text import first_captions
from train.user_code import NO_TRUST, Trust

Classes = Iterable[str | int] | str | int | None
Captions = Iterable[str] | str | None

_SAMPLE_BATCH_SIZE = 100
_SAMPLES_IN_PICTURE = 100
_DEFAULT_VIT = "facebook/dinov2-small"
_DEFAULT_SET_SIZE = 1000
_MIN_RELIABLE_SET_SIZE = 50
_FEATURE_BATCH_SIZE = 64
# A small image is enlarged only this far for the ViT. More tokens would cost time and add no detail.
_MAX_ENLARGEMENT, _MAX_SIDE = 4, 224

_log = logging.getLogger(__name__)


def evaluate(
    folder: str | Path,
    config: ConfigDict | None = None,
    trust: Trust = NO_TRUST,
    *,
    features: str | None = None,
    count: int | None = None,
) -> dict[str, Any]:
    """Scores every held-out split, and writes the results to eval.json and to standard output.

    Args:
        folder: The run's workdir.
        config: Replaces the run's own config, as in `open_run`.
        trust: Which of the user's code may be imported.
        features: The weights of the ViT for a generative run's Fréchet distance.
        count: How many samples that distance takes. 0 leaves it out.

    Returns:
        The content of eval.json.
    """
    run = open_run(folder, config, trust)
    task, path = run.task, support.as_path(folder)
    distances = _distance_scores(run, features, count)
    scores = run.learner.evaluate(run.state, scored_splits(task))
    results = to_json(
        {**task.identity(), "step": int(run.state.step), "eval": scores, **distances}, finite=True
    )
    workdir.write_json(path / "eval.json", results)
    if task.run_context.spec is None:  # With a task.json, the run can be loaded without its data.
        task_spec.write(path, task)
    if hosts.is_first():
        print(json.dumps(results, indent=2))
    return results


def sample(
    folder: str | Path,
    config: ConfigDict | None = None,
    trust: Trust = NO_TRUST,
    *,
    count: int,
    seed: int = 0,
    classes: Classes = None,
    captions: Captions = None,
) -> support.AnyPath:
    """Writes a generative run's new images to sampled.npz, with a picture beside it, and returns that file.

    The arguments are those of `open_run` and `draw_samples`. The file holds what that returns.
    """
    run = open_run(folder, config, trust, with_data=False)
    samples = draw_samples(run.task, run.model, count, seed, classes, captions)
    path = support.as_path(folder) / "sampled.npz"
    buffer = io.BytesIO()
    np.savez(buffer, **samples)
    workdir.write(path, buffer.getvalue())
    shown = {name: rows[:_SAMPLES_IN_PICTURE] for name, rows in samples.items()}
    texts = (
        list(map(wrapped, shown["caption"])) if "caption" in shown else run.task.captions(shown.get("label"))
    )
    sheet = contact_sheet(shown["image"] / 127.5 - 1, texts, columns=min(count, 10))
    workdir.write_picture(path.with_suffix(".png"), sheet)
    _log.info("Wrote %d samples to %s, and a picture beside it.", count, path)
    return path


def draw_samples(
    task: Task, model: Any, count: int, seed: int, classes: Classes, captions: Captions = None
) -> dict[str, Any]:
    """Draws `count` new images, which cycle through `classes` or through `captions`.

    Returns:
        The images as uint8 under "image", with their "label" or "caption" if the model takes one.

    Raises:
        ValueError: If `count` is not positive, either list is empty, or a class is unknown.
        RunError: If the task makes no samples, or its model would ignore `classes` or `captions`.
    """
    count = whole_number("num_samples", count, least=1)
    if task.example_captions is None:
        if captions is not None and _can_sample(task):
            raise RunError(
                "This run's model takes no caption. Train diffusion with config.condition=caption."
            )
        images, labels = _generate_for_classes(task, model, count, seed, classes)
        conditions = {} if labels is None else {"label": labels}
    else:
        if classes is not None:
            raise RunError("This run's model takes a caption, and no class. Give it captions instead.")
        texts = _cycled(task.example_captions if captions is None else captions, count)
        images = _generate(task, model, count, seed, captions=texts).images
        conditions = {"caption": np.array(texts)}
    return {"image": ((np.asarray(images) + 1) * 127.5).round().astype(np.uint8), **conditions}


def _as_list(given: Any) -> list[Any]:
    """Returns one value, or several, as a list. A string is one value."""
    return [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)


def _cycled(captions: Iterable[str] | str, count: int) -> list[str]:
    """Repeats a user's captions to `count` of them."""
    listed = _as_list(captions)
    if not listed or not all(isinstance(caption, str) for caption in listed):
        raise ValueError(f"captions must be one string or a list of them, not {captions!r:.60}.")
    return [listed[number % len(listed)] for number in range(count)]


def _generate_for_classes(task: Task, model: Any, count: int, seed: int, classes: Classes) -> Samples:
    """Returns images that cycle through `classes`: names or numbers, or None for all."""
    if classes is None or not _can_sample(task):
        return _generate(task, model, count, seed)
    listed = _as_list(classes)
    if not listed:
        raise ValueError("The list of classes is empty. Name some, or leave it out to have them all.")
    if task.data.info.num_classes:
        samples = _generate(task, model, count, seed, np.array([_class_number(task, x) for x in listed]))
        if samples.labels is not None:
            return samples
    raise RunError("This run's model takes no class. Sample without classes, or train diffusion on labels.")


def _can_sample(task: Task) -> bool:
    return type(task).sample is not Task.sample


def _generate(
    task: Task,
    model: Any,
    count: int,
    seed: int = 0,
    classes: np.ndarray | None = None,
    captions: Sequence[str] | None = None,
) -> Samples:
    key = jax.random.key(seed)
    batch_size = min(count, _SAMPLE_BATCH_SIZE)
    batches = []
    for start in with_progress(range(0, count, batch_size), "Sampling"):
        numbers, own_key = start + np.arange(batch_size), jax.random.fold_in(key, start)
        if captions is not None:
            images = task.sample_for_captions(model, own_key, [captions[n % count] for n in numbers.tolist()])
            batches.append(Samples(jax.device_get(images), None))
            continue
        if classes is not None:  # A task takes each number modulo `num_classes` as the class.
            numbers = numbers * (task.data.info.num_classes or 1) + classes[numbers % len(classes)]
        batches.append(jax.device_get(task.sample(model, own_key, numbers)))
    return Samples(*jax.tree.map(lambda *rows: np.concatenate(rows)[:count], *batches))


def _class_number(task: Task, wanted: str | int) -> int:
    """Returns a class's number. A string is tried as a name first, as classes may be named 1 to 10."""
    count = task.data.info.num_classes or 0
    names = list(task.class_names or map(str, range(count)))
    if not isinstance(wanted, str):
        return whole_number("A class", wanted, below=count)
    text = wanted if wanted in names else wanted.strip()
    if text in names:
        return names.index(text)
    if text.isdecimal() and int(text) < count and not all(name.isdecimal() for name in names):
        return int(text)
    raise unknown_name("class", text, names)


def _distance_scores(run: RestoredRun, weights: str | None, count: int | None) -> Scores:
    """Returns the Fréchet distances to real images from the samples, from other real images and from noise.

    All four sets have the same size, because the distance shrinks as they grow.
    """
    task = run.task
    if not _can_sample(task) or count == 0:
        return {}
    split = task.data.eval_splits[-1] if task.data.eval_splits else "train"
    size = min(count or _DEFAULT_SET_SIZE, len(task.data.eval(split).source) // 2)
    if size < 2 or task.image_shape[-1] not in (1, 3):
        _log.warning("Warning: a Fréchet distance needs two halves of two or more gray or RGB images.")
        return {}
    vit = weights or _DEFAULT_VIT
    try:
        with hosts.together():
            extract = _FeatureExtractor(vit, task.image_shape)
    except ValueError as error:
        if weights:
            raise
        _log.warning("Warning: there is no Fréchet distance. %s Its flag is --distance_features.", error)
        return {}
    if size < _MIN_RELIABLE_SET_SIZE:
        _log.warning("Warning: with sets of only %d, even noise may come as near as real images do.", size)
    _log.info("Comparing %d samples with the %s split, through %s.", size, split, vit)
    # A split may be sorted, so its images are chosen at random. The samples get the second half's conditions.
    source = task.data.eval(split).source
    chosen = np.random.RandomState(0).permutation(len(source))[: 2 * size]
    real, labels = _real_images(task, split, chosen)
    classes = None if labels is None else labels[size:]
    captions = first_captions(task, source, chosen[size:]) if task.example_captions else None
    sets: dict[str, Any] = {
        "samples": _generate(task, run.model, size, classes=classes, captions=captions).images,
        "floor": real[size:],
        "noise": np.random.RandomState(0).uniform(-1, 1, real[:size].shape).astype(np.float32),
    }
    reference = extract(real[:size], "real images")
    distances = {name: frechet_distance(extract(images, name), reference) for name, images in sets.items()}
    method = {"split": split, "count": size, "features": vit, "side": extract.side}
    return {"frechet_distance": distances | method}


def frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Returns the squared Wasserstein distance between the Gaussians that fit two sets of rows."""
    means = [rows.mean(axis=0, dtype=float) for rows in (first, second)]
    # Each covariance is R'R, so the trace of the root of their product is a sum of singular values.
    a, b = (
        np.linalg.qr(rows - mean, mode="r") / np.sqrt(len(rows) - 1)
        for rows, mean in zip((first, second), means, strict=True)
    )
    covariance_term = (a**2).sum() + (b**2).sum() - 2 * np.linalg.svdvals(a @ b.T).sum()
    return float(((means[0] - means[1]) ** 2).sum() + max(covariance_term, 0))


def _real_images(task: Task, split: str, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns some of a split's images, and their classes if all have one."""
    whole, count = task.data.eval(split), len(ids)
    source = whole.source.select(ids)
    batches = ip.eval_batches(source, whole.batch_size, transform=whole.transform, sharding=whole.sharding)
    parts = [hosts.to_host((task.images(batch), batch.get("label"))) for batch in batches]
    images, labels = jax.tree.map(lambda *rows: np.concatenate(rows)[:count], *parts)  # This drops padding.
    has_classes = labels is not None and labels.ndim == 1 and labels.dtype.kind in "iu" and labels.min() >= 0
    return images, labels if has_classes and task.data.info.num_classes else None


class _FeatureExtractor:
    """Computes a pretrained ViT's features of images whose pixels range from -1 to 1."""

    def __init__(self, weights: str, image_shape: tuple[int, ...]) -> None:
        settings = models.vit_settings(weights)
        patch = settings["arguments"]["patch"]
        self.side = patch * max(1, min(_MAX_ENLARGEMENT * max(image_shape[:2]), _MAX_SIDE) // patch)
        self._mean, self._std = np.array([settings["mean"], settings["std"]], np.float32)
        shape = (self.side, self.side, 3)
        model = nnx.eval_shape(
            lambda: models.ClassTokenViT(shape, 1, **settings["arguments"], rngs=nnx.Rngs(0))
        )
        models.load_pretrained(model, weights, head=False, antialias=True)
        del model.head
        self._model = jax.device_put(model)
        self._compiled = jax.jit(self._batch_features)

    def __call__(self, images: np.ndarray, name: str) -> np.ndarray:
        batch_size = min(len(images), _FEATURE_BATCH_SIZE)
        padded = np.pad(images, [(0, -len(images) % batch_size), (0, 0), (0, 0), (0, 0)])
        batches = with_progress(np.split(padded, len(padded) // batch_size), f"Features of {name}")
        return np.concatenate([hosts.to_host(self._compiled(self._model, x)) for x in batches])[: len(images)]

    def _batch_features(self, model: Any, images: jax.Array) -> jax.Array:
        shape = len(images), self.side, self.side, images.shape[-1]
        pixels = jnp.clip(jax.image.resize((hosts.split(images) + 1) / 2, shape, "bicubic"), 0, 1)
        with jax.default_matmul_precision("highest"):  # Every kind of device then gives the same distance.
            return hosts.whole(model.features((pixels - self._mean) / self._std))
