"""Chooses, draws and captions examples.

Each example has a tile for its image, and one for each of its paired images, label maps and views.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image

from input_pipeline.images.contact_sheet import outlined, painted, to_rgb
from input_pipeline.images.decode import decode
from input_pipeline.images.photo import PHOTO, unstacked
from input_pipeline.schema import (
    BOX_LABELS,
    BOXES,
    BYTES,
    CAPTION,
    KEYPOINTS,
    ImageField,
    Info,
    LabelMapField,
    PerBoxField,
    Range,
    Rows,
    TextField,
    TextListField,
    full_range,
)

_GOLDEN_RATIO = 0.618034
_OVERSAMPLING = 3  # Pixels are skipped down to this many times a tile's side, and averaged from there.
_MAX_VALUES_LISTED, _MAX_TEXT_LENGTH = 3, 200
_LEAST_SHARE_LISTED = 0.005


class Readable(Protocol):
    """The part of a source that drawing uses."""

    info: Info

    @property
    def remotes(self) -> Sequence[object]: ...

    def read(self, ids: np.ndarray, fields: Sequence[str]) -> Rows: ...

    def image_sizes(self, ids: np.ndarray) -> np.ndarray: ...


class Tile(NamedTuple):
    """An RGB picture of one field. The title names the field or the view, and is empty for a plain image."""

    title: str
    picture: Image.Image


class Example(NamedTuple):
    """An example that has been drawn. Its caption may have several lines."""

    caption: str
    tiles: list[Tile]


def spread_ids(size: int, count: int) -> np.ndarray:
    """Returns an id from each of `count` equal parts of a source, or every id of a smaller source.

    The place within each part varies, so that labels which repeat in a cycle do not all come out the same.
    """
    count = min(count, size)
    edges = np.arange(count + 1) * size // count
    return edges[:-1] + (np.arange(count) * _GOLDEN_RATIO % 1 * np.diff(edges)).astype(np.int64)


def spatial_names(info: Info) -> list[str]:
    """Returns the names of the fields that get a tile."""
    return [name for name, field in info.fields.items() if field.is_spatial]


def stored_examples(source: Readable, ids: np.ndarray, side: int) -> list[Example]:
    """Reads some of a source's examples, and draws them as they are stored, at most `side` pixels across."""
    info = source.info
    # Text stands in for a missing label, unless it is of Python objects, which may be any bytes.
    texts = [
        name
        for name, field in info.fields.items()
        if isinstance(field, TextListField) or (isinstance(field, TextField) and field.dtype != object)
    ]
    texts.sort(key=lambda name: name != CAPTION)
    label_name = label_field(info.fields, info) or next(iter(texts), None)
    fields: dict[str, list[np.ndarray]] = {name: [] for name in spatial_names(info)}
    labels: list[Any] = []
    # Images may be large, so they are read one at a time, except where each read waits for a bucket.
    for chunk in [ids] if source.remotes else ids[:, None]:
        rows = source.read(chunk, [*fields, label_name] if label_name else [*fields])
        for name, values in fields.items():
            values += _subsampled(rows[name], _OVERSAMPLING * side)
        if label_name:
            labels.extend(rows[label_name])
    for name, values in fields.items():
        if info.fields[name].is_interpolated:
            fields[name] = rescaled(values, stored_range(name, info) or fitting_range(values))
    tiles = draw_tiles("", fields, info, side)
    if BOXES in info.roles:
        per_box = [name for name, field in info.fields.items() if isinstance(field, PerBoxField)]
        draw_boxes(tiles, source.read(ids, per_box), source.image_sizes(ids)[:, 1], info)
    return list(map(Example, captions(ids, labels, info.label_names.get("label")), tiles))


def _subsampled(rows: np.ndarray, side: int) -> list[np.ndarray]:
    """Returns each image or label map decoded, and with pixels skipped until it fits in `side`."""
    arrays: Any = rows
    if rows.dtype == PHOTO:
        arrays = (decode(x, shrink=max(x.height // side, x.width // side, 1)) for x in unstacked(rows))
    small = []
    for array in arrays:
        stride = -(-max(array.shape[:2]) // side)
        small.append(array[::stride, ::stride].copy())
    return small


def stored_range(name: str, info: Info) -> Range | None:
    """Returns the values of black and white in a source's field, or None if they are not known."""
    field = info.fields.get(name)
    if not isinstance(field, ImageField):
        return None
    if field.dtype == info.fields["image"].dtype:
        return full_range(info)
    return BYTES if field.dtype == np.uint8 else None


def fitting_range(images: Sequence[np.ndarray]) -> Range:
    """Returns a range that holds nearly all of the images' finite values."""
    values = np.concatenate([image.ravel() for image in images], dtype=np.float32)
    values = values[np.isfinite(values)]
    if not values.size:
        return 0, 1
    low, high = np.quantile(values, [0.005, 0.995])
    if low == high:  # Nearly all pixels are background.
        low, high = values.min(), values.max()
    return (low, high) if low < high else (low, low + 1)


def rescaled(images: Sequence[np.ndarray], pixel_range: tuple[Any, Any]) -> list[np.ndarray]:
    """Brings images to -1 to 1. Each end of their range is a number, or has a number for each channel."""
    low, high = pixel_range
    return [2 * (np.atleast_3d(image).astype(np.float32) - low) / (high - low) - 1 for image in images]


def draw_tiles(
    title: str, fields: Mapping[str, Sequence[np.ndarray]], info: Info, side: int
) -> list[list[Tile]]:
    """Returns each example's tiles: its image, and then each other field.

    A label map is painted over the image. The fields show the same scene, so all are drawn at the size of the
    largest.

    Args:
        title: The title of the image's tile.
        fields: Each example's values of each field. All but label maps are on -1 to 1.
        info: Says which fields are label maps.
        side: Larger tiles are shrunk to this height and width.
    """
    examples = []
    for values in zip(*fields.values(), strict=True):
        size = max(array.shape[:2] for array in values)
        own = {name: _enlarged(array, *size)[None] for name, array in zip(fields, values, strict=True)}
        image = own.pop("image")
        tiles = [Tile(title, _picture(image, side))]
        for name, array in own.items():
            is_label_map = isinstance(info.fields[name], LabelMapField)
            tiles.append(Tile(name, _picture(painted(image, array) if is_label_map else array, side)))
        examples.append(tiles)
    return examples


def draw_boxes(tiles: list[list[Tile]], rows: Rows, widths: Any, info: Info) -> None:
    """Outlines each example's boxes on its first tile, which shows an image that was `widths` wide."""
    drawn = [name for name in (BOXES, BOX_LABELS, KEYPOINTS) if name in rows]
    for row, (own, width) in enumerate(zip(tiles, widths, strict=True)):
        objects, picture = {name: rows[name][row] for name in drawn}, own[0].picture
        names = info.label_names.get(BOX_LABELS, ())
        own[0] = own[0]._replace(picture=outlined(picture, objects, picture.width / width, names))


def _enlarged(values: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resizes an image or a label map by repeating its pixels."""
    rows = np.arange(height) * values.shape[0] // height
    columns = np.arange(width) * values.shape[1] // width
    return values[rows][:, columns]


def _picture(one_image: np.ndarray, side: int) -> Image.Image:
    picture = Image.fromarray(to_rgb(one_image)[0])
    picture.thumbnail((side, side))
    return picture


def label_field(fields: Mapping[str, Any], info: Info) -> str | None:
    """Returns the name of the field to caption examples with. A label that is an image has its own tile."""
    names = (name for name in ("label", "targets") if name in fields and name not in spatial_names(info))
    return next(names, None)


def captions(ids: np.ndarray, labels: Sequence[Any], class_names: Sequence[str] | None) -> list[str]:
    """Returns each example's label and id, or only its id if `labels` is empty."""
    if not len(labels):
        return [f"id {each}" for each in ids]
    return [f"{_label_text(label, class_names)}\nid {each}" for label, each in zip(labels, ids, strict=True)]


def _label_text(label: Any, names: Sequence[str] | None) -> str:
    def name_of(number: int) -> str:
        return str(names[number] if names and 0 <= number < len(names) else number)

    if isinstance(label, tuple):  # Of several texts, only the first has room.
        first_text = _label_text(label[0], None) if label else "no text"
        return f"{first_text}\nand {len(label) - 1} more" if len(label) > 1 else first_text
    label = np.ravel(label)
    if label.dtype.kind in "USTO":
        text = " ".join(x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in label)
        return " ".join(text[:_MAX_TEXT_LENGTH].split())
    if label.dtype.kind in "iub" and len(label) == 1:
        return name_of(int(label[0])) if names else str(label[0])
    values = label.astype(np.float64)
    if len(values) > 1 and np.isin(values, (0, 1)).all():  # It is one-hot or multi-hot.
        return ", ".join(map(name_of, np.flatnonzero(values).tolist())) or "none"
    if len(values) > 1 and values.min() >= 0 and np.isclose(values.sum(), 1, atol=1e-3):  # Classes are mixed.
        first, second = np.argsort(-values, kind="stable")[:2].tolist()
        if values[first] > 1 - _LEAST_SHARE_LISTED:
            return name_of(first)
        # Label smoothing gives every other class one small share, so none of them is the second.
        has_second = values[second] >= _LEAST_SHARE_LISTED and np.sum(values == values[second]) <= 2
        shown = [first, second] if has_second else [first]
        return "\n".join(f"{name_of(number)} {values[number]:.0%}" for number in shown)
    texts = [str(x) if label.dtype.kind in "iu" else f"{float(x):.4g}" for x in label]
    if names and len(names) == len(texts) > 1:  # Each column has a name, as in mixed multi-hot labels.
        texts = [f"{names[number]} {texts[number]}" for number in np.flatnonzero(values).tolist()]
    if len(texts) > _MAX_VALUES_LISTED:
        texts[_MAX_VALUES_LISTED:] = ["..."]
    return ", ".join(texts)
