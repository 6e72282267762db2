"""A labelled contact sheet of a source, or of a training batch, with its views and label maps."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from PIL import Image, ImageOps

from input_pipeline.cli.arguments import first_source, loader_of, names_a_loader
from input_pipeline.images.contact_sheet import contact_sheet, painted
from input_pipeline.schema import (
    UNLABELLED,
    ImageField,
    Info,
    Kind,
    LabelMapField,
    Rows,
    full_range,
    whole_number,
)
from input_pipeline.transforms.base import open_view, steps_within
from input_pipeline.transforms.views import Views

_THUMBNAIL, _COLUMNS = 160, 8

Tiles = list[tuple[str, np.ndarray]]  # a caption, and an RGB image on -1 to 1 for each example


def show(args: Namespace) -> None:
    """draw examples with their labels and masks, or a recipe's batch at any step"""
    step = whole_number("--step", args.step or 0)
    if args.recipe or names_a_loader(args):
        loader = loader_of(args)
        info, rows = loader.source.info, jax.device_get(loader[step])
        names = [name for x in steps_within(loader.transform) if isinstance(x, Views) for name in x.names]
        views = {
            f"{x} {n} ": open_view(rows, x, n) for x in names if x in rows for n in range(rows[x].shape[1])
        }
        tiles = [tile for name, own in (views or {"": rows}).items() for tile in _of_batch(name, own, info)]
    else:
        source, count = first_source(args), whole_number("--batch-size", args.batch_size, least=1)
        ids = np.arange(len(source))[whole_number("--step", step, below=-(-len(source) // count)) * count :]
        info, rows = source.info, {**source[ids[:count]], "id": ids[:count]}
        tiles = _tiles(
            "", {name: _of_source(rows[name], x, info) for name, x in info.kinds.items()}, info.kinds
        )
    _sheet(tiles, _captions(rows, info.class_names)).save(args.out)
    print(f"Wrote {args.out}")


def _tiles(title: str, fields: Rows, roles: Mapping[str, Kind]) -> Tiles:
    """The image, then each of its partners. A label map is painted over the image."""
    images, partners = fields["image"], [name for name in roles if name in fields and name != "image"]
    others = (painted(fields[x]) if roles[x] is ImageField else painted(images, fields[x]) for x in partners)
    return [(title, painted(images)), *zip(partners, others, strict=True)]


def _sheet(tiles: Tiles, captions: list[str]) -> Image.Image:
    """An example's tiles lie side by side, in cells of the largest one's size."""
    height, width = np.max([images.shape[1:3] for _, images in tiles], axis=0)
    cells = np.ones((len(captions), len(tiles), height, width, 3), np.float32)
    for place, (_, images) in enumerate(tiles):
        cells[:, place, : images.shape[1], : images.shape[2]] = images
    titles = [x for caption in captions for x in (tiles[0][0] + caption, *(name for name, _ in tiles[1:]))]
    columns = len(tiles) * min(len(captions), max(_COLUMNS // len(tiles), 1))
    return contact_sheet(cells.reshape(-1, height, width, 3), titles, columns=columns)


def _of_batch(title: str, rows: Rows, info: Info) -> Tiles:
    if not (shown := [name for name in ("noisy", "image", "inputs") if name in rows]):
        raise ValueError(f"There is no image to draw: the batch has only {', '.join(rows)}.")
    fields = {name: rows[name] for name in info.kinds if name in rows} | {"image": rows[shown[0]]}
    shown_fields = {k: v if info.kinds.get(k) is LabelMapField else _displayed(v) for k, v in fields.items()}
    return _tiles(title, shown_fields, info.kinds)


def _of_source(values: Any, role: Kind, info: Info) -> np.ndarray:
    """Images come on -1 to 1. Without a range, nearly all of the page's values are made to fit."""
    if info.encoded:
        values = np.stack([_thumbnail(each, role) for each in values])
    step = -(-max(values.shape[1:3]) // (2 * _THUMBNAIL))
    values = values[:, ::step, ::step]
    if role is LabelMapField:
        return values
    images = values.astype(np.float32).reshape(*values.shape[:3], -1)
    is_like_image = values.dtype == info.fields["image"].dtype
    low, high = (is_like_image and full_range(info)) or np.nanquantile(images, [0.005, 0.995])
    return 2 * (images - low) / (high - low or 1) - 1


def _thumbnail(values: np.ndarray, role: Kind) -> np.ndarray:
    height, width = (max(1, length * _THUMBNAIL // max(values.shape[:2])) for length in values.shape[:2])
    is_image = role is ImageField
    small = Image.fromarray(values).resize((width, height), None if is_image else Image.Resampling.NEAREST)
    return np.asarray(
        ImageOps.pad(small, (_THUMBNAIL, _THUMBNAIL), color="white" if is_image else UNLABELLED)
    )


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
