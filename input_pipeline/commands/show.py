"""A labelled contact sheet of a source, or of a training batch."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from PIL import Image, ImageOps

from input_pipeline.base.errors import whole_number
from input_pipeline.base.schema import Info, Rows, full_range
from input_pipeline.commands.targets import first_source, loader_of, names_a_loader
from input_pipeline.interop.contact_sheet import contact_sheet

_THUMBNAIL = 160


def show(args: Namespace) -> None:
    """draw examples with their labels, or a recipe's batch at any step"""
    step = whole_number("--step", args.step or 0)
    if args.recipe or names_a_loader(args):
        loader = loader_of(args)
        source, rows = loader.source, jax.device_get(loader[step])
        images = _displayed(next(rows[name] for name in ("noisy", "image", "inputs") if name in rows))
    else:
        source, count = first_source(args), whole_number("--batch-size", args.batch_size, least=1)
        ids = np.arange(len(source))[whole_number("--step", step, below=-(-len(source) // count)) * count :][
            :count
        ]
        rows = {**source[ids], "id": ids}
        images = _on_its_range(rows["image"], source.info)
    contact_sheet(images, _captions(rows, source.info.class_names), columns=min(len(images), 8)).save(
        args.out
    )
    print(f"Wrote {args.out}")


def _on_its_range(images: Any, info: Info) -> np.ndarray:
    """On -1 to 1. Without a range, nearly all of the page's values are made to fit."""
    if info.encoded:
        images = np.stack(list(map(_thumbnail, images)))
    step = -(-max(images.shape[1:3]) // (2 * _THUMBNAIL))
    images = images[:, ::step, ::step].astype(np.float32)
    low, high = full_range(info) or np.nanquantile(images, [0.005, 0.995])
    return 2 * (images - low) / (high - low or 1) - 1


def _thumbnail(image: np.ndarray) -> np.ndarray:
    height, width = (max(1, length * _THUMBNAIL // max(image.shape[:2])) for length in image.shape[:2])
    small = Image.fromarray(image).resize((width, height))
    return np.asarray(ImageOps.pad(small, (_THUMBNAIL, _THUMBNAIL), color="white"))


def _displayed(images: np.ndarray) -> np.ndarray:
    """Guesses the scale that a transform left, and brings it to -1 to 1."""
    if images.ndim == 2:
        side = round(images.shape[1] ** 0.5)
        images = images.reshape(len(images), side, side, -1)
    if images.min() < 0:
        return images / max(1, float(np.quantile(np.abs(images), 0.9)))
    return images / (127.5 if images.max() > 1 else 0.5) - 1


def _captions(rows: Rows, names: Sequence[str] | None) -> list[str]:
    labels = rows.get("label", rows.get("targets"))
    if labels is None:
        return [f"id {each}" for each in rows["id"]]
    return [f"{_caption(label, names)}\nid {each}" for label, each in zip(labels, rows["id"], strict=True)]


def _caption(label: Any, names: Sequence[str] | None) -> str:
    label = np.ravel(label)
    if len(label) > 1 and np.isin(label, (0, 1)).all():
        return ", ".join(names[n] if names else str(n) for n in np.flatnonzero(label).tolist())
    if len(label) > 1 and label.min() >= 0 and np.isclose(label.sum(), 1):  # mixed classes
        label = label.argmax(keepdims=True)
    if names and len(label) == 1 and label.dtype.kind in "iu" and label[0] >= 0:
        return names[label[0]]
    return " ".join(f"{each:.3g}" if isinstance(each, float) else str(each) for each in label.tolist()[:3])
