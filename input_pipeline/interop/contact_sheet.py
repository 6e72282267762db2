"""Contact sheets: images in a grid, with a caption under each."""

import math
from collections.abc import Sequence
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
