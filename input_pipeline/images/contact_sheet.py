"""Draws images for people to look at: in a grid with captions, and under their label maps and boxes."""

import colorsys
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from input_pipeline.schema import BOX_LABELS, BOXES, KEYPOINTS, UNLABELLED

# In pixels. Small images are enlarged to about the size of a tile.
_TILE, _GAP, _LINE = 96, 4, 13


def contact_sheet(
    images: Any, captions: Sequence[str] | None = None, *, columns: int | None = None
) -> Image.Image:
    """Draws images in a grid.

    Args:
        images: An array of shape `(N, H, W, C)`, with values from -1 to 1. Pixels that are NaN or infinite
            are drawn in magenta.
        captions: The text to put under each image. A caption may have several lines.
        columns: The number of images in a row. By default the grid is about square.

    Returns:
        An RGB Pillow image.
    """
    tiles = to_rgb(images)
    zoom = max(1, _TILE // max(tiles.shape[1:3]))
    tiles = tiles.repeat(zoom, axis=1).repeat(zoom, axis=2)
    columns = columns or math.ceil(math.sqrt(len(tiles)))
    lines = max(caption.count("\n") + 1 for caption in captions) if captions else 0
    height, width = tiles.shape[1] + lines * _LINE + _GAP, tiles.shape[2] + _GAP
    sheet = Image.new("RGB", (columns * width + _GAP, -(-len(tiles) // columns) * height + _GAP), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(_LINE - 2)
    for number, tile in enumerate(tiles):
        top, left = _GAP + number // columns * height, _GAP + number % columns * width
        sheet.paste(Image.fromarray(tile), (left, top))
        if captions:
            # A long caption in the cell before this one must not run into this one's.
            pen.rectangle((left - _GAP, top + len(tile), sheet.width, top + height - 1), "white")
            pen.multiline_text((left, top + len(tile)), captions[number], "black", font, spacing=1)
    return sheet


def painted(images: Any, label_maps: Any = None) -> np.ndarray:
    """Tints each pixel with the colour of its class. Unlabelled pixels keep their own colour.

    Args:
        images: An array of shape `(N, H, W, C)`, with values from -1 to 1.
        label_maps: The class of each pixel, of shape `(N, H, W)` or `(N, H, W, 1)`. If it is None, nothing is
            tinted.

    Returns:
        RGB images of shape `(N, H, W, 3)`, with values from -1 to 1.
    """
    pixels = to_rgb(images) / 127.5 - 1
    if label_maps is None:
        return pixels
    labels = np.atleast_3d(label_maps).reshape(*pixels.shape[:3], -1)[..., :1].astype(np.int64)
    colours = class_colours()[labels[..., 0] % UNLABELLED] / 127.5 - 1
    return np.where((labels == UNLABELLED) | (labels < 0), pixels, 0.4 * pixels + 0.6 * colours)


def outlined(
    picture: Image.Image, objects: Mapping[str, Any], scale: float, names: Sequence[str] = ()
) -> Image.Image:
    """Returns a copy of an image with its boxes and keypoints drawn on it, in their classes' colours.

    Args:
        picture: An RGB Pillow image.
        objects: One example's `"boxes"`, and optionally its `"box_labels"` and `"keypoints"`. Unused slots
            are not drawn.
        scale: The factor that converts the boxes' coordinates to pixels of `picture`.
        names: The class names. Each is written inside its box if there is room.
    """
    picture, colours, thickness = picture.copy(), class_colours().tolist(), 1 + max(picture.size) // 400
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default((_LINE - 4) * thickness)
    boxes = np.asarray(objects[BOXES]) * scale
    for number, label in enumerate(np.asarray(objects.get(BOX_LABELS, [0] * len(boxes))).tolist()):
        if label < 0:
            continue
        colour, (left, top, right, bottom) = tuple(colours[label % UNLABELLED]), boxes[number].tolist()
        pen.rectangle(
            (left, top, max(left, right - 1), max(top, bottom - 1)), outline=colour, width=thickness
        )
        if label < len(names) and pen.textlength(names[label], font) < right - left - 3:
            pen.text((left + 2 * thickness, top), names[label], colour, font)
        if KEYPOINTS in objects:
            points = objects[KEYPOINTS][number]
            for x, y in (points[points[:, 2] > 0, :2] * scale).tolist():
                pen.ellipse(
                    (np.array([x, y, x, y]) + thickness * np.array([-2, -2, 2, 2])).tolist(), colour, "white"
                )
    return picture


def class_colours() -> np.ndarray:
    """Returns the RGB colour of each class, as a uint8 array of shape `(255, 3)`.

    The hues advance by the golden angle, so that consecutive classes are easy to tell apart.
    """
    shades = ((0.85, 1.0), (0.55, 0.95), (0.95, 0.6))
    hsv = ((n * 0.618034 % 1, *shades[n // 4 % len(shades)]) for n in range(UNLABELLED))
    return (255 * np.array([colorsys.hsv_to_rgb(*each) for each in hsv])).round().astype(np.uint8)


def to_rgb(images: Any) -> np.ndarray:
    """Converts images to uint8 RGB for display.

    Args:
        images: An array of shape `(N, H, W, C)`, with values from -1 to 1. The first three channels are used.
            With fewer than three, the first is drawn as gray.

    Returns:
        An array of shape `(N, H, W, 3)`. Pixels that were NaN or infinite are magenta.
    """
    images = np.asarray(images, np.float32)
    images = images[..., :3] if images.shape[-1] >= 3 else images[..., :1].repeat(3, axis=-1)
    pixels = np.clip((images + 1) / 2, 0, 1) * 255
    finite = np.isfinite(images).all(axis=-1, keepdims=True)
    return np.where(finite, pixels, (255, 0, 255)).round().astype(np.uint8)
