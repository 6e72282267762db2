"""The `show` command, which draws a page of a source or a training batch as a contact sheet.

Each example has a tile for its image, and one for each of its paired images, label maps and views.
"""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from PIL import Image, ImageOps

from input_pipeline.cli.arguments import default_source, loader_of, names_a_loader
from input_pipeline.images.contact_sheet import contact_sheet, painted
from input_pipeline.schema import UNLABELLED, Field, Info, LabelMapField, Rows, full_range, whole_number
from input_pipeline.transforms.base import open_view, steps_within
from input_pipeline.transforms.views import Views

_THUMBNAIL_SIDE = 160
_COLUMNS = 8
_INPUT_FIELDS = ("noisy", "image", "inputs")  # The first of these that a batch has is what its model sees.


class _Tile(NamedTuple):
    title: str
    images: np.ndarray  # An RGB image on -1 to 1 for each example.


def show(args: Namespace) -> None:
    """draw examples with their labels and masks, or a recipe's batch at any step"""
    step = whole_number("--step", args.step or 0)
    draw = _draw_batch if args.recipe or names_a_loader(args) else _draw_page
    draw(args, step).save(args.out)
    print(f"Wrote {args.out}")


def _draw_batch(args: Namespace, step: int) -> Image.Image:
    loader = loader_of(args)
    info, rows = loader.source.info, jax.device_get(loader[step])
    names = [name for x in steps_within(loader.transform) if isinstance(x, Views) for name in x.names]
    views = {f"{x} {n} ": open_view(rows, x, n) for x in names if x in rows for n in range(rows[x].shape[1])}
    tiles = []
    for title, view in (views or {"": rows}).items():
        inputs = [name for name in _INPUT_FIELDS if name in view]
        if not inputs:
            raise ValueError(f"There is no image to draw: the batch has only {', '.join(view)}.")
        fields = {name: view[name] for name in _spatial_names(info) if name in view}
        fields["image"] = view[inputs[0]]
        images = [name for name in fields if not isinstance(info.fields.get(name), LabelMapField)]
        tiles += _tiles(title, fields | {name: _rescale_transformed(fields[name]) for name in images}, info)
    return _sheet(tiles, _captions(rows, info))


def _draw_page(args: Namespace, page: int) -> Image.Image:
    source = default_source(args)
    info = source.info
    if "image" not in info.fields:
        raise ValueError(f"There is no image to draw: {info.name} has only {', '.join(info.fields)}.")
    count = whole_number("--batch-size", args.batch_size, least=1)
    start = whole_number("--step", page, below=-(-len(source) // count)) * count
    ids = np.arange(start, min(start + count, len(source)))
    rows = {**source[ids], "id": ids}
    fields = {name: _rescale_stored(rows[name], info.fields[name], info) for name in _spatial_names(info)}
    return _sheet(_tiles("", fields, info), _captions(rows, info))


def _spatial_names(info: Info) -> list[str]:
    return [name for name, field in info.fields.items() if field.is_spatial]


def _rescale_transformed(images: np.ndarray) -> np.ndarray:
    """Guesses the scale on which a transform left the images, and brings them to -1 to 1."""
    images = images.astype(np.float32)
    if images.ndim == 2:  # Each image has been flattened into a sequence.
        side = round(images.shape[1] ** 0.5)
        images = images.reshape(len(images), side, side, -1)
    if images.min() < 0:
        return images / max(1, float(np.quantile(np.abs(images), 0.9)))
    return images / (127.5 if images.max() > 1 else 0.5) - 1


def _rescale_stored(values: Any, field: Field, info: Info) -> np.ndarray:
    """Shrinks a source's images or label maps for drawing, and brings images to -1 to 1.

    If images have no known range, the range is chosen so that nearly all of the page's values fit.
    """
    if info.encoded:
        values = np.stack([_thumbnail(each, field) for each in values])
    stride = -(-max(values.shape[1:3]) // (2 * _THUMBNAIL_SIDE))
    values = values[:, ::stride, ::stride]
    if isinstance(field, LabelMapField):
        return values
    images = values.astype(np.float32).reshape(*values.shape[:3], -1)
    known_range = full_range(info) if values.dtype == info.fields["image"].dtype else None
    low, high = known_range or np.nanquantile(images, [0.005, 0.995])
    return 2 * (images - low) / (high - low or 1) - 1


def _thumbnail(values: np.ndarray, field: Field) -> np.ndarray:
    """Fits one photo or label map into a square of the thumbnails' size."""
    height, width = (max(1, side * _THUMBNAIL_SIDE // max(values.shape[:2])) for side in values.shape[:2])
    if values.shape[2:] == (1,):
        values = values[..., 0]
    if isinstance(field, LabelMapField):
        small = Image.fromarray(values.astype(np.int32)).resize((width, height), Image.Resampling.NEAREST)
        return np.asarray(ImageOps.pad(small, (_THUMBNAIL_SIDE,) * 2, color=UNLABELLED))
    small = Image.fromarray(values).resize((width, height))
    return np.asarray(ImageOps.pad(small, (_THUMBNAIL_SIDE,) * 2, color="white"))


def _tiles(title: str, fields: Rows, info: Info) -> list[_Tile]:
    """Returns a tile for the image, and then one for each other field. A label map is painted over the image.

    The fields show the same scene, so all are drawn at the size of the largest.
    """
    size = max(values.shape[1:3] for values in fields.values())
    fields = {name: _enlarged(values, *size) for name, values in fields.items()}
    images = fields.pop("image")
    tiles = [_Tile(title, painted(images))]
    for name, values in fields.items():
        is_label_map = isinstance(info.fields[name], LabelMapField)
        tiles.append(_Tile(name, painted(images, values) if is_label_map else painted(values)))
    return tiles


def _enlarged(values: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resizes stacked images or label maps by repeating their pixels."""
    rows = np.arange(height) * values.shape[1] // height
    columns = np.arange(width) * values.shape[2] // width
    return values[:, rows][:, :, columns]


def _sheet(tiles: list[_Tile], captions: list[str]) -> Image.Image:
    """Lays each example's tiles side by side, in cells of the largest tile's size."""
    height, width = np.max([tile.images.shape[1:3] for tile in tiles], axis=0)
    cells = np.ones((len(captions), len(tiles), height, width, 3), np.float32)
    for place, (_, images) in enumerate(tiles):
        cells[:, place, : images.shape[1], : images.shape[2]] = images
    titles = []
    for caption in captions:
        titles += [tiles[0].title + caption, *(tile.title for tile in tiles[1:])]
    columns = len(tiles) * min(len(captions), max(_COLUMNS // len(tiles), 1))
    return contact_sheet(cells.reshape(-1, height, width, 3), titles, columns=columns)


def _captions(rows: Rows, info: Info) -> list[str]:
    """Returns each example's label and id. A label that is an image or a label map has its own tile."""
    names = [name for name in ("label", "targets") if name in rows and name not in _spatial_names(info)]
    if not names:
        return [f"id {each}" for each in rows["id"]]
    class_names = info.class_names
    labels = [_label_text(label, class_names) for label in rows[names[0]]]
    return [f"{label}\nid {each}" for label, each in zip(labels, rows["id"], strict=True)]


def _label_text(label: Any, names: Sequence[str] | None) -> str:
    label = np.ravel(label)
    if len(label) > 1 and np.isin(label, (0, 1)).all():  # It is one-hot or multi-hot.
        return ", ".join(names[n] if names else str(n) for n in np.flatnonzero(label).tolist())
    if len(label) > 1 and label.min() >= 0 and np.isclose(label.sum(), 1):  # It is a mixture of classes.
        label = label.argmax(keepdims=True)
    if names and len(label) == 1 and label.dtype.kind in "iu" and label[0] >= 0:
        return names[label[0]]
    return " ".join(f"{each:.3g}" if isinstance(each, float) else str(each) for each in label.tolist()[:3])
