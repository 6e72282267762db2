"""Draws a run's metrics over its steps."""

import collections
import math
from collections.abc import Iterable, Mapping
from typing import Any

from PIL import Image

from train.tasks.pictures import new_figure, rendered

_COLOURS = {"train": "#1f77b4", "validation": "#e8710a"}
_WIDTH, _HEIGHT, _COLUMNS = 4.0, 2.6, 3  # a panel's size in inches, and how many are in a row
_MOST_MARKERS = 30


def draw(lines: Iterable[Mapping[str, Any]]) -> Image.Image | None:
    """Draws a panel for each metric in the lines of metrics.jsonl. Returns None if there is no metric."""
    panels: dict[str, dict[str, dict[int, float]]] = collections.defaultdict(dict)
    for line in lines:
        for key, value in line.items():
            split, _, name = ("train/learning_rate" if key == "learning_rate" else key).partition("/")
            if split in _COLOURS and name != "count" and isinstance(value, int | float):
                panels[name].setdefault(split, {})[line["step"]] = value
    if not panels:
        return None
    names = sorted(panels, key=lambda name: (name != "loss", name in ("gradient_norm", "learning_rate")))
    columns, rows = min(len(names), _COLUMNS), math.ceil(len(names) / _COLUMNS)
    figure = new_figure(columns * _WIDTH, rows * _HEIGHT)
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, number, title=name, xlabel="step")
        for split, curve in panels[name].items():
            marker = "o" if len(curve) <= _MOST_MARKERS else ""
            axes.plot(
                *zip(*sorted(curve.items()), strict=True),
                color=_COLOURS[split],
                marker=marker,
                ms=3,
                label=split,
            )
        axes.set_xlim(0, max(axes.get_xlim()[1], 1))
        axes.locator_params("x", integer=True, nbins=5)
        axes.grid(alpha=0.3)
        axes.legend()
    return rendered(figure)
