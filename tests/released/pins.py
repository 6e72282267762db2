"""What a release computes, through public names alone. `python -m tests.released.pins` prints it.

pins_0.1.json is what release 0.1 printed. Never change it: a later release adds a file of its own.
"""

import functools
import json
import os
import tempfile
from pathlib import Path

import jax
import numpy as np

import input_pipeline as ip
from tests.helpers import (
    ROOT,
    cifar10_files,
    cifar100_files,
    random_images,
    small_source,
    write_files,
    write_idx,
)


def jiggle(fields, key):
    return {**fields, "image": fields["image"] + jax.random.uniform(key)}


# Each is the source of a list of transforms.
MOVES = [
    "random_crop(9)",
    "random_crop((12, 14), pad=3), random_flip()",
    "random_flip(), random_crop(7, pad=9), random_flip(), center_crop(5)",
    "resize(20), random_crop(16), random_flip()",
    "resize(short_side=9, antialias=True), center_crop(8)",
    "random_resized_crop(10), random_flip()",
    "random_resized_crop((6, 9), scale=(0.5, 0.9), ratio=(0.5, 2), antialias=True)",
    "random_flip(), random_crop(10, pad=1), resize(15), random_crop(15, pad=2), resize((6, 7))",
]
CHAINS = [
    *(f"{moves}, normalize()" for moves in MOVES),
    "normalize(mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.4)), random_crop(9, pad=2)",
    "grayscale(), colorize(), cutout((3, 5)), cutout(2), add_noise(3.0)",
    "color_jitter(brightness=0.4, contrast=0.3, saturation=0.2, hue=0.1)",
    "normalize(), one_hot(4), mixup(0.4)",
    "one_hot(4), mixup(2.0, per_example=True), cutmix(1.0), cutmix(0.5, per_example=True)",
    "map_examples(jiggle), map_batch(jiggle), map_batch(jiggle, name='other')",
]
RESIZING = ("resize", "random_resized_crop", "classification", "transfer", "denoising")
RECIPES = [
    "classification('mnist', **options)",
    "classification('cifar10', **options)",
    "classification(photos, image_size=16, **options)",
    "transfer('cifar10', per_class=2, crop_size=16, mixup_alpha=0.5, **options)",
    "lra('cifar10', **options)",
    "lra('mnist', normalize=True, flatten=True, **options)",
    "color_mnist(**options)",
    "denoising('mnist', 14, **options)",
    "denoising('cifar10', schedule='linear', **options)",
]


def write_inputs(folder):
    """Bytes that no library's version can change."""
    write_idx(folder / "mnist", packed=False)
    write_files(folder / "cifar10", cifar10_files("binary"))
    write_files(folder / "cifar100", cifar100_files())
    stored = next(ROOT.glob("tests/fixtures/photos_v1/0-*.bin")).read_bytes()
    forms = np.fromfile(next(ROOT.glob("tests/fixtures/photos_v1/1-*.bin")), "<i4")
    photos = {"cat/indexed.jpg": stored[: forms[3]]}
    for n in range(9):
        pixels = random_images(1, (12 + n, 30 - 2 * n, 3), n)
        photos[f"{('cat', 'dog')[n % 2]}/{n}.ppm"] = (
            b"P6 %d %d 255 " % pixels.shape[2:0:-1] + pixels.tobytes()
        )
    write_files(folder / "photos", photos)
    return folder


def summary(batch):
    """Each field's form, and two random projections, which any changed draw moves."""

    def projected(values):
        weights = np.random.RandomState(0).randn(2, values.size) / values.size**0.5
        return (weights @ np.asarray(values, float).ravel()).round(5).tolist()

    return {name: [f"{x.dtype}{list(x.shape)}", projected(x)] for name, x in batch.items()}


def as_released(module):
    """The module's names, with the default antialias=False that release 0.1 had."""
    return {
        name: functools.partial(value, antialias=False) if name in RESIZING else value
        for name, value in vars(module).items()
    }


def chain_of(text):
    return ip.chain(*eval(f"[{text}]", {**as_released(ip), "jiggle": jiggle}))


def chain_facts(text, _, sharding=None):
    loader = ip.Loader(small_source(20, (12, 14, 3)), 8, seed=5, transform=chain_of(text), sharding=sharding)
    return summary(loader[7])


def photo_facts(text, folder, sharding=None):
    source = ip.load(folder / "photos")
    return summary(ip.Loader(source, 16, seed=5, transform=chain_of(text), sharding=sharding)[3])


def padded_as_released(batch):
    """Release 0.1 gave padding rows the class 0, where they now have -1, or a one-hot row of zeros."""
    name = "targets" if "targets" in batch else "label"
    if name not in batch:
        return batch
    labels = np.array(batch[name])
    labels[~np.asarray(batch["mask"])] = 0 if labels.ndim == 1 else np.eye(labels.shape[1])[0]
    return {**batch, name: labels}


def recipe_facts(text, folder, sharding=None):
    options = {"batch_size": 8, "seed": 1, "data_dir": folder, "sharding": sharding}
    data = eval(text, {**as_released(ip.recipes), "options": options, "photos": folder / "photos"})
    *_, last = data.eval("test")
    batches = {"first": data.train[0], "second": data.train[1], "evaluated": padded_as_released(last)}
    return {f"{k} {name}": each for k, batch in batches.items() for name, each in summary(batch).items()}


def digests(folder):
    load, photos = functools.partial(ip.load, data_dir=folder), sorted(folder.glob("photos/*/*"))
    sources = {
        "arrays": small_source(),
        "a range": small_source().select("[10:20]"),
        "a list": small_source().select([3, 1]),
        "an object": ip.as_source(list(small_source())),
        "an object's photos": ip.as_source([{"image": path.read_bytes()} for path in photos[:4]]),
        "mnist": load("mnist"),
        "cifar10": load("cifar10", "train[:50%]+test"),
        "cifar100": load("cifar100"),
        "gray cifar10": ip.recipes.lra("cifar10", data_dir=folder).train.source,
        "a folder": load(folder / "photos"),
        "files": ip.from_files(photos),
        "files with fields": ip.from_files(photos, fields={"label": np.arange(10, dtype="<i8")}),
        "pathfinder": ip.pathfinder(32, level="easy", size=4),
    }
    positions = {
        f"position, shuffle={shuffle}": iter(ip.Loader(small_source(), 8, shuffle=shuffle)).get_state()
        for shuffle in (True, False)
    }
    return {name: source.digest for name, source in sources.items()} | positions


BATCHES = {
    "arrays": (chain_facts, CHAINS),
    "photos": (photo_facts, MOVES),
    "recipes": (recipe_facts, RECIPES),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["INPUT_PIPELINE_CACHE"] = scratch
        inputs = write_inputs(Path(scratch))
        pins = {
            kind: {text: facts(text, inputs) for text in texts} for kind, (facts, texts) in BATCHES.items()
        }
        pins |= {"digests": digests(inputs)}
    sections = (
        f' "{kind}": {{\n'
        + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in each.items())
        + "\n }"
        for kind, each in pins.items()
    )
    print("{\n" + ",\n".join(sections) + "\n}")
