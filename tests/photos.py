"""Small photos, in memory and in folders."""

import io
import itertools
import struct

import numpy as np
from PIL import Image

from input_pipeline.execution import warping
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


def write_captioned(folder, count=12, splits=("train", "test")):
    """Each photo is of one colour, with a little noise, and has a text file that names the colour."""
    colours = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220), "gray": (120, 120, 120)}
    generator = np.random.RandomState(0)
    for split in splits:
        for n in range(count):
            name = list(colours)[n % len(colours)]
            image = (colours[name] + generator.randint(-20, 20, (16 + n % 3, 16, 3))).astype(np.uint8)
            files = {f"{split}/{n}.jpg": encoded(image), f"{split}/{n}.txt": f"a {name} square".encode()}
            write_files(folder, files)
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


def with_sampling(height, width, factors, seed=0):
    """A colour JPEG of noise, whose channels have these (across, down) blocks in an MCU.

    No encoder offers them all, so this encodes gray blocks and gives them a colour JPEG's header.
    """
    across, down = np.max(factors, axis=0)
    count = -(-height // (8 * down)) * -(-width // (8 * across)) * sum(x * y for x, y in factors)
    noise = np.random.RandomState(seed).randint(-70, 70, (count, 64))
    gray = encoded(
        (noise - noise.mean(axis=1, keepdims=True) + 128).astype(np.uint8).reshape(-1, 8), quality=80
    )
    frame_at, scan_at = gray.index(b"\xff\xc0\0\x0b"), gray.index(b"\xff\xda\0\x08")
    frame = b"\xff\xc0" + struct.pack(">HBHHB", 17, 8, height, width, 3)
    frame += b"".join(bytes([n + 1, 16 * x + y, 0]) for n, (x, y) in enumerate(factors))
    scan = b"\xff\xda\0\x0c\3\1\0\2\0\3\0\0\x3f\0"
    return gray[:frame_at] + frame + gray[frame_at + 13 : scan_at] + scan + gray[scan_at + 10 :]


def samplings():
    """Every choice of three channels' sampling factors that libjpeg can decode."""
    for factors in itertools.product(itertools.product(range(1, 5), repeat=2), repeat=3):
        if sum(x * y for x, y in factors) <= 10 and not (np.max(factors, axis=0) % factors).any():
            yield factors


def hide_bytes_from_kernels(monkeypatch):
    """The kernel then refuses every photo, and a library decodes it."""
    located = warping.located
    monkeypatch.setattr(
        warping, "located", lambda rows: (found := located(rows))._replace(files=0 * found.files)
    )
