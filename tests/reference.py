"""Every transform in plain NumPy, an image at a time. It shares only the random draws with the library."""

import numpy as np
from input_pipeline.transforms.links import links_of
from scipy.special import erfinv

from input_pipeline.transforms.geometry import height_and_width
from input_pipeline.transforms.warp import Warp

LUMA = np.array([0.2989, 0.587, 0.114])


class Refused(Exception):
    pass


def need(condition):
    if not condition:
        raise Refused


def resized(image, size, antialias):
    def weights(old, new):
        centres = (np.arange(new) + 0.5) * old / new - 0.5
        tent = np.maximum(
            1 - np.abs(centres[:, None] - np.arange(old)) / (max(old / new, 1) if antialias else 1), 0
        )
        return tent / tent.sum(axis=1, keepdims=True)

    wide = np.einsum("xw,hwc->hxc", weights(image.shape[1], size[1]), image)
    return np.einsum("yh,hxc->yxc", weights(image.shape[0], size[0]), wide).astype(np.float32)


def gray(images):
    need(images.shape[-1] in (1, 3))
    if images.shape[-1] == 1 or images.dtype != np.uint8:
        return images if images.shape[-1] == 1 else (images * LUMA).sum(axis=-1, keepdims=True)
    red, green, blue = np.moveaxis(images.astype(np.float32) * np.float32(1 / 255) * np.float32(LUMA), -1, 0)
    return ((red + green + blue) * np.float32(255.5)).astype(np.uint8)[..., None]


def boxes(rng, images, heights, widths):
    mask = np.zeros((*images.shape[:3], 1), bool)
    centres = rng.integers("row", images.shape[1]), rng.integers("column", images.shape[2])
    for own, row, column, height, width in zip(mask, *centres, heights, widths, strict=True):
        top, left = row - height // 2, column - width // 2
        own[max(top, 0) : top + height, max(left, 0) : left + width] = True
    return mask


class Reference:
    """`every_label` is all of the source's class numbers, or None where its labels are not classes."""

    def __init__(self, batch, every_label):
        self.batch, self.every_label, self.is_normalized = dict(batch), every_label, False

    def run(self, transform, keys, steps=slice(None)):
        for link in links_of(transform)[steps]:
            method = getattr(self, link.step.kind.removeprefix("user:"))
            if (images := method(link.step, link.rng(keys), self.batch["image"])) is not None:
                self.batch["image"] = np.stack(images)
        return self.batch

    def random_crop(self, step, rng, images):
        (height, width), pad = height_and_width(step.size), step.pad
        padded = np.pad(images, [(0, 0), (pad, pad), (pad, pad), (0, 0)])
        need(height <= padded.shape[1] and width <= padded.shape[2])
        tops, lefts = (
            rng.integers("top", padded.shape[1] - height + 1),
            rng.integers("left", padded.shape[2] - width + 1),
        )
        return [
            x[top : top + height, left : left + width]
            for x, top, left in zip(padded, tops, lefts, strict=True)
        ]

    def center_crop(self, step, rng, images):
        height, width = height_and_width(step.size)
        need(height <= images.shape[1] and width <= images.shape[2])
        top, left = (images.shape[1] - height) // 2, (images.shape[2] - width) // 2
        return images[:, top : top + height, left : left + width]

    def random_flip(self, step, rng, images):
        return [x[:, ::-1] if flip else x for x, flip in zip(images, rng.integers("flip", 2), strict=True)]

    def resize(self, step, rng, images):
        sides = images.shape[1:3]
        size = (
            height_and_width(step.size) if step.size else [n * step.short_side // min(sides) for n in sides]
        )
        return [resized(image, size, step.antialias) for image in images]

    def random_resized_crop(self, step, rng, images):
        down, across = step.move(Warp(*images.shape[1:3]), rng).last_pass[:2]  # only to draw the boxes
        places = zip(
            images, down.box_start, down.box_length, across.box_start, across.box_length, strict=True
        )
        cut = (x[top : top + height, left : left + width] for x, top, height, left, width in places)
        return [resized(image, height_and_width(step.size), step.antialias) for image in cut]

    def normalize(self, step, rng, images):
        need(not self.is_normalized and np.size(step.mean) in (1, images.shape[-1]))
        self.is_normalized = True
        return (images / 255 - np.array(step.mean)) / np.array(step.std)

    def grayscale(self, step, rng, images):
        return gray(images)

    def colorize(self, step, rng, images):
        need(images.shape[-1] == 1 and not self.is_normalized)
        self.batch["color"] = colors = rng.integers("color", 7)
        lit = np.array([[color + 1 >> bit & 1 for bit in range(3)] for color in colors], np.uint8)
        return images * lit[:, None, None]

    def color_jitter(self, step, rng, images):
        need(not self.is_normalized)
        images = images.astype(float)
        for name in ("brightness", "contrast", "saturation"):
            if most := getattr(step, name):
                base = 0 if name == "brightness" else gray(images)
                base = base.mean(axis=(1, 2), keepdims=True) if name == "contrast" else base
                factors = 1 + most * (2 * rng.uniform(name) - 1)[:, None, None, None]
                images = (base + factors * (images - base)).clip(0, 255)
        return images

    def cutout(self, step, rng, images):
        sides = (np.full(len(images), side) for side in height_and_width(step.size))
        return images * ~boxes(rng, images, *sides)

    def add_noise(self, step, rng, images):
        noise = 2**0.5 * erfinv(2 * rng.uniform("noise", images.shape[1:]).astype(float) - 1)
        self.batch["noisy"] = images + step.stddev * noise

    def count_rows(self, step, rng, images):
        self.batch["rows"] = np.full(len(images), images.shape[1])

    def one_hot(self, step, rng, images):
        need("label" in self.batch and (labels := self.batch["label"]).dtype.kind != "f")
        self.need_classes(step.num_classes)
        labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
        self.batch["label"] = np.stack([labels == n for n in range(step.num_classes)], axis=-1).astype(float)

    def need_classes(self, count):
        if self.every_label is not None:
            found = set(self.every_label.tolist())
            need(min(found) >= -1 and max(found) < count and found != {-1, 1})

    def mixup(self, step, rng, images):
        kept = self.kept(step, rng)
        self.mix_labels(kept)
        return [
            k * ours + (1 - k) * theirs for k, ours, theirs in zip(kept, images, images[::-1], strict=True)
        ]

    def cutmix(self, step, rng, images):
        shares = np.sqrt(1 - self.kept(step, rng).astype(np.float32))
        mask = boxes(
            rng, images, *((shares * np.float32(side)).round().astype(int) for side in images.shape[1:3])
        )
        self.mix_labels(1 - mask.mean(axis=(1, 2, 3)))
        return np.where(mask, images[::-1], images)

    def kept(self, step, rng):
        need("label" in self.batch and (labels := self.batch["label"]).ndim == 2)
        if labels.shape[1] == 1 and labels.dtype.kind in "iu":
            self.need_classes(2)
        mask = self.batch.get("mask", np.ones(len(labels), bool))
        return np.where(mask & mask[::-1], step.shares_kept(rng).astype(float), 1)

    def mix_labels(self, kept):
        self.batch["label"] = (
            kept[:, None] * self.batch["label"] + (1 - kept[:, None]) * self.batch["label"][::-1]
        )
