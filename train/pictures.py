"""Contact sheets: images in a grid, with a caption under each."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_TILE = 96  # small images are enlarged to about this
_GAP, _LINE = 4, 13


def contact_sheet(
    images: Any,
    captions: Sequence[str] | None = None,
    *,
    columns: int | None = None,
) -> Image.Image:
    """Draws (N, H, W, C) images on -1 to 1. Pixels that are not finite come out magenta."""
    tiles = _to_rgb(np.asarray(images, np.float32))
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
            pen.multiline_text((left, top + len(tile)), captions[number], "black", font, spacing=1)
    return sheet


def _to_rgb(images: np.ndarray) -> np.ndarray:
    images = images[..., :3] if images.shape[-1] >= 3 else images[..., :1].repeat(3, axis=-1)
    pixels = np.clip((images + 1) / 2, 0, 1) * 255
    finite = np.isfinite(images).all(axis=-1, keepdims=True)
    return np.where(finite, pixels, (255, 0, 255)).round().astype(np.uint8)


def side_by_side(versions: Mapping[str, Any], count: int) -> Image.Image:
    """The first `count` examples, each with its named versions next to one another."""
    tiles = np.stack([np.asarray(images)[:count] for images in versions.values()], axis=1)
    columns = len(versions) * (12 // len(versions))
    return contact_sheet(tiles.reshape(-1, *tiles.shape[2:]), list(versions) * count, columns=columns)


def confusion_matrix(counts: np.ndarray, names: Sequence[str]) -> Image.Image:
    """A row for each true class, shaded by the share of it that each column's class was answered."""
    cell, font = (36 if len(names) <= 30 else _LINE), ImageFont.load_default(_LINE - 2)
    margin = max(int(font.getlength(name)) for name in ("true, answered", *names)) + 2 * _GAP
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    shades = (255 - np.sqrt(shares)[..., None] * [235, 180, 100]).astype(np.uint8)
    strip = Image.new("RGB", (margin, cell * len(names)), "white")
    for row, name in enumerate(names):
        ImageDraw.Draw(strip).text((margin - _GAP, (row + 0.5) * cell), name, "black", font, anchor="rm")
    sheet = Image.new("RGB", (margin + strip.height,) * 2, "white")
    sheet.paste(strip, (0, margin))
    sheet.paste(Image.fromarray(shades.repeat(cell, axis=0).repeat(cell, axis=1)), (margin, margin))
    pen = ImageDraw.Draw(sheet)
    pen.multiline_text((_GAP, _GAP), "rows: true\ncols: answer", "gray", font)
    for column in range(len(names)):
        label = strip.crop((0, column * cell, margin, (column + 1) * cell))
        sheet.paste(label.transpose(Image.Transpose.ROTATE_270), (margin + column * cell, 0))
    for row, column in np.argwhere(counts) if cell > _LINE else ():
        centre = margin + (column + 0.5) * cell, margin + (row + 0.5) * cell
        pen.text(
            centre,
            str(counts[row, column]),
            "white" if shares[row, column] > 0.4 else "black",
            font,
            anchor="mm",
        )
    return sheet
