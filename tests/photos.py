"""Small photos, in memory and in folders."""

import io

import numpy as np
from PIL import Image

from tests.helpers import write_files


def scene(height=48, width=64, seed=0):
    """Smooth, so that JPEG keeps it well, and different in every direction."""
    coarse = np.random.RandomState(seed).randint(30, 226, (3, 4, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR))


def encoded(image, kind="JPEG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        file, kind, **({} if kind == "TIFF" else {"quality": 95}) | options
    )
    return file.getvalue()


def write_photos(folder, names, seed=0):
    """Each has its own size. Returns their paths."""
    write_files(folder, {name: encoded(scene(40 + 3 * n, 70 - n, seed + n)) for n, name in enumerate(names)})
    return [str(folder / name) for name in names]


def write_classes(folder, per_class=6, classes=("cat", "dog")):
    """A held-out split's folder gets photos of its own."""
    seed = {"val": 1000, "test": 2000}.get(folder.name, 0)
    write_photos(folder, [f"{name}/{n}.jpg" for name in classes for n in range(per_class)], seed)
    return folder


def blocks(height=40, width=56, seed=0):
    """A label map of the classes 0 to 2, and an image whose red is 40 + 80 times the class."""
    coarse = np.random.RandomState(seed).permutation(12).reshape(3, 4).astype(np.uint8) % 3
    labels = np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.NEAREST))
    return labels[..., None] * np.array([80, 0, 0], np.uint8) + 40, labels


def with_palette(labels):
    (image := Image.fromarray(labels)).putpalette(bytes(range(255, 0, -1)))
    return encoded(image, "PNG")


def write_masks(folder, count=6, splits=("train", "test"), sizes=((40, 56), (48, 44))):
    for split in splits:
        for n in range(count):
            image, labels = blocks(*sizes[n % len(sizes)], seed=n + len(split) * count)
            files = {f"images/{split}/{n}.jpg": encoded(image, subsampling=0)}
            write_files(folder, files | {f"masks/{split}/{n}.png": with_palette(labels)})
    return folder
