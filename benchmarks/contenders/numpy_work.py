"""The workloads in NumPy and OpenCV, for loaders that bring no transforms of their own.

Their batches stay uint8, and `finisher` converts them under `jit`, which is the fastest way for them.
"""

import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cv2
import jax
import jax.numpy as jnp
import numpy as np
import simplejpeg

from benchmarks.contenders import opencv_augment
from benchmarks.workloads import WORKLOADS, Job
from input_pipeline.images.photo import unstacked
from input_pipeline.transforms.color import to_gray

Resize = Callable[[np.ndarray], np.ndarray]


def arrays(job: Job) -> tuple[np.ndarray, np.ndarray]:
    """Returns the images and labels in memory. Images are padded or gray already, or are JPEG bytes."""
    source = job.source()
    if job.is_photos:
        photos = unstacked(source.read(np.arange(len(source)), ["image"])["image"])
        images = np.fromiter((photo.data[: photo.index_at or None] for photo in photos), object)
    else:
        images = to_gray(source.column("image")) if job.name == "lra" else source.column("image")
    if job.name == "label_map":
        return images, np.fromiter((Path(path).read_bytes() for path in mask_paths(job)), object)
    padding = [(0, 0), (4, 4), (4, 4), (0, 0)]
    return np.pad(images, padding) if job.name == "augment" else images, source.column("label")


def mask_paths(job: Job) -> list[str]:
    source = job.source()
    maps = unstacked(source.read(np.arange(len(source)), ["segmentation"])["segmentation"])
    return [os.fsdecode(bytes(each.path)) for each in maps]


def shuffled_ids(count: int, size: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    epochs = (rng.permutation(count)[: count - count % size].reshape(-1, size) for _ in itertools.count())
    return itertools.chain.from_iterable(epochs)


def generator(name: str) -> Any:
    """Returns a random generator for one batch, or None for a workload that draws nothing."""
    return None if name in ("mnist", "lra") else np.random.default_rng()


def one_image(
    name: str, image: Any, rng: np.random.Generator, antialiased: Resize | None = None
) -> np.ndarray:
    if name in ("mnist", "lra"):
        return image
    if name in ("augment", "bit"):
        image, side = (image, 32) if name == "augment" else (cv2.resize(image, (160, 160)), 128)
        top, left = rng.integers(len(image) - side + 1, size=2)
        image = image[top : top + side, left : left + side]
        return _flipped(image, rng)
    photo = simplejpeg.decode_jpeg(image, strict=False)
    if name == "views":
        return np.stack([opencv_augment.simclr_colours(_cropped(photo, rng), rng) for _ in range(2)])
    resize: Resize = _resize
    if name in WORKLOADS and WORKLOADS[name].antialias:
        resize = antialiased or _area_resize
    image = _cropped(photo, rng, resize)
    return opencv_augment.rand_augment(image, rng) if name == "rand_augment" else image


def _flipped(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return cv2.flip(image, 1) if rng.random() < 0.5 else image


def _resize(box: np.ndarray) -> np.ndarray:
    return cv2.resize(box, (224, 224))


def _area_resize(box: np.ndarray) -> np.ndarray:
    """OpenCV antialiases only with its area filter, which is for shrinking."""
    shrinks = min(box.shape[:2]) > 224
    return cv2.resize(box, (224, 224), interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)


def _cropped(photo: np.ndarray, rng: np.random.Generator, resize: Resize = _resize) -> np.ndarray:
    return _flipped(resize(_random_box(photo, rng)), rng)


def _random_box(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    for _ in range(10):
        area, ratio = rng.uniform(0.08, 1) * image.size / 3, (4 / 3) ** rng.uniform(-1, 1)
        height, width = round((area / ratio) ** 0.5), round((area * ratio) ** 0.5)
        if 0 < height <= image.shape[0] and 0 < width <= image.shape[1]:
            top, left = rng.integers(image.shape[0] - height + 1), rng.integers(image.shape[1] - width + 1)
            return image[top : top + height, left : left + width]
    return image


def whole_batch(
    name: str,
    images: np.ndarray,
    labels: np.ndarray,
    ids: np.ndarray,
    rng: np.random.Generator,
    antialiased: Resize | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    if name == "label_map":
        return opencv_augment.with_label_maps(images[ids], labels[ids], rng)
    return _images(name, images, ids, rng, antialiased), labels[ids]


def _images(
    name: str, images: np.ndarray, ids: np.ndarray, rng: np.random.Generator, antialiased: Resize | None
) -> np.ndarray:
    if name in ("mnist", "lra"):
        return images[ids]
    if name != "augment":
        return np.stack([one_image(name, images[each], rng, antialiased) for each in ids])
    windows = np.lib.stride_tricks.sliding_window_view(images.reshape(len(images), 40, -1), (32, 96), (1, 2))
    top, left = rng.integers(9, size=(2, len(ids)))
    batch = windows[ids, top, 3 * left].reshape(-1, 32, 32, 3)
    flipped = rng.random(len(ids)) < 0.5
    batch[flipped] = cv2.flip(batch[flipped].reshape(-1, 32, 3), 1).reshape(-1, 32, 32, 3)
    return batch


def finisher(job: Job) -> Callable[[tuple[Any, Any]], Any]:
    """Returns a function that turns uint8 images and labels into the batch that our recipe gives."""
    rng = np.random.default_rng(0)

    @jax.jit
    def finish(images: jax.Array, labels: jax.Array, kept: float) -> dict[str, jax.Array]:
        if job.name == "lra":
            return {"inputs": images.astype(jnp.int32), "targets": labels}
        scaled = images.astype(jnp.float32) / 127.5 - 1
        if job.name == "label_map":
            return {"image": scaled, "segmentation": labels.astype(jnp.int32)}
        batch = {"views" if job.name == "views" else "image": scaled, "label": labels}
        if job.name != "bit":
            return batch
        batch["label"] = jax.nn.one_hot(labels, 10)
        return {name: kept * rows + (1 - kept) * rows[::-1] for name, rows in batch.items()}

    return lambda pair: finish(*pair, rng.beta(0.1, 0.1) if job.name == "bit" else None)
