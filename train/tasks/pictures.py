"""Draws the pictures that tasks share: versions of an image side by side, and a confusion matrix."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from input_pipeline.support import contact_sheet
from train.figures import new_figure, rendered

_MAX_CLASSES_WITH_COUNTS = 30
_CAPTION_COLUMNS, _CAPTION_LINES = 16, 3  # This much text fits under the smallest tile.


def wrapped(caption: str) -> str:
    """Breaks a caption into a few lines that fit under an image."""
    return textwrap.fill(caption, _CAPTION_COLUMNS, max_lines=_CAPTION_LINES, placeholder="...")


def side_by_side(versions: Mapping[str, Any], max_columns: int = 12) -> Image.Image:
    """Draws each example's named versions next to one another."""
    tiles = np.stack(list(map(np.asarray, versions.values())), axis=1)
    columns = len(versions) * (max_columns // len(versions))
    return contact_sheet(tiles.reshape(-1, *tiles.shape[2:]), list(versions) * len(tiles), columns=columns)


def confusion_matrix(counts: np.ndarray, names: Sequence[str]) -> Image.Image:
    """Draws a row for each true class, shaded by the share of it that each column's class was predicted."""
    has_room = len(names) <= _MAX_CLASSES_WITH_COUNTS
    side = 3 + len(names) * (0.4 if has_room else 0.13)
    figure = new_figure(side, side)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    axes = figure.subplots(subplot_kw={"xlabel": "predicted class", "ylabel": "true class"})
    axes.imshow(np.sqrt(shares), cmap="Blues", vmin=0, vmax=1)
    style: dict[str, Any] = {"fontsize": 8, "parse_math": False}  # A name with $ signs is no formula.
    axes.set_xticks(range(len(names)), names, rotation=90, **style)
    axes.set_yticks(range(len(names)), names, **style)
    if has_room:
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.4 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, **style)
    return rendered(figure)
