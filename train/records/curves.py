"""A picture of a run's metrics over its steps."""

import collections
import math
from collections.abc import Iterable, Mapping
from typing import Any

from PIL import Image, ImageDraw, ImageFont

_COLOURS = {"train": "#1f77b4", "validation": "#e8710a"}
_WIDTH, _HEIGHT, _COLUMNS = 400, 260, 3  # of a panel, and how many stand in a row
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 20, 30, 30
_SMOOTHING = 2  # it is drawn so many times larger, as Pillow's lines have hard edges

Curve = dict[int, float]


def draw(lines: Iterable[Mapping[str, Any]]) -> Image.Image | None:
    """A panel for each metric in the lines of metrics.jsonl, if there are any."""
    panels: dict[str, dict[str, Curve]] = collections.defaultdict(lambda: collections.defaultdict(dict))
    for line in lines:
        for key, value in line.items():
            split, _, name = key.partition("/")
            if (
                split in _COLOURS
                and name != "count"
                and isinstance(value, int | float)
                and math.isfinite(value)
            ):
                panels[name][split][line["step"]] = value
    if not panels:
        return None
    names = sorted(panels, key=lambda name: (name != "loss", name == "gradient_norm"))
    columns = min(len(names), _COLUMNS)
    sheet = Image.new("RGB", (columns * _WIDTH, -(-len(names) // columns) * _HEIGHT), "white")
    last_step = max(max(curve) for curves in panels.values() for curve in curves.values())
    for number, name in enumerate(names):
        corner = number % columns * _WIDTH, number // columns * _HEIGHT
        sheet.paste(_panel(name, panels[name], last_step), corner)
    return sheet


def _panel(name: str, curves: Mapping[str, Curve], last_step: int) -> Image.Image:
    values = [value for curve in curves.values() for value in curve.values()]
    heights, steps = _ticks(min(values), max(values)), _ticks(0, max(last_step, 4))

    def place(step: float, value: float) -> tuple[float, float]:
        x = _LEFT + step / steps[-1] * (_WIDTH - _LEFT - _RIGHT)
        y = _TOP + (heights[-1] - value) / (heights[-1] - heights[0]) * (_HEIGHT - _TOP - _BOTTOM)
        return _SMOOTHING * x, _SMOOTHING * y

    panel = Image.new("RGB", (_SMOOTHING * _WIDTH, _SMOOTHING * _HEIGHT), "white")
    pen, font, gap = ImageDraw.Draw(panel), ImageFont.load_default(12 * _SMOOTHING), 6 * _SMOOTHING
    for value in heights:
        x, y = place(0, value)
        pen.line([(x, y), place(steps[-1], value)], "#e0e0e0", _SMOOTHING)
        pen.text((x - gap, y), f"{value:.5g}", "gray", font, anchor="rm")
    for step in steps:
        x, y = place(step, heights[0])
        pen.text((x, y + gap), f"{step:,.0f}" if step else "step 0", "gray", font, anchor="mt")
    (left, top), right = place(0, heights[-1]), place(steps[-1], 0)[0]
    pen.text((left, top - gap), name, "black", font, anchor="ls")
    for split, curve in curves.items():
        points = [place(*each) for each in sorted(curve.items())]
        pen.line(points, _COLOURS[split], 2 * _SMOOTHING, "curve")
        for x, y in points if len(points) <= 30 else ():
            pen.ellipse((x - gap / 2, y - gap / 2, x + gap / 2, y + gap / 2), _COLOURS[split])
        pen.text((right, top - gap), split, _COLOURS[split], font, anchor="rs")
        right -= font.getlength(split) + gap
    return panel.reduce(_SMOOTHING)


def _ticks(low: float, high: float) -> list[float]:
    """A few round numbers, from at most `low` to at least `high`."""
    span = high - low or abs(high) or 1
    unit = 10 ** math.floor(math.log10(span / 5))
    unit *= next(factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= 6)
    first = math.floor(low / unit)
    return [count * unit for count in range(first, max(math.ceil(high / unit), first + 1) + 1)]
