"""Pictures that compare: versions of an image, and true classes with answers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from input_pipeline.support import contact_sheet

_GAP, _LINE = 4, 13


def side_by_side(versions: Mapping[str, Any], most_columns: int = 12) -> Image.Image:
    """Each example with its named versions next to one another."""
    tiles = np.stack(list(map(np.asarray, versions.values())), axis=1)
    columns = len(versions) * (most_columns // len(versions))
    return contact_sheet(tiles.reshape(-1, *tiles.shape[2:]), list(versions) * len(tiles), columns=columns)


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
