"""Draws Matplotlib figures without a display, such as the training curves of one or more runs."""

import collections
import io
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from PIL import Image

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Curve = dict[int, float]  # A metric's value at each step.
Lines = Iterable[Mapping[str, Any]]  # The lines of a metrics.jsonl.

_PANEL_WIDTH, _PANEL_HEIGHT, _LEGEND_ROW_HEIGHT = 4.0, 2.6, 0.25  # In inches.
_PANELS_PER_ROW = 3
_LEGEND_CHARACTERS_PER_PANEL = 48
_MAX_MARKERS = 30
_COLOURS = 10  # Matplotlib has this many. After them, the style of the line changes.
_LINE_STYLES = ("-", "--", ":", "-.")


def draw_run(lines: Lines) -> Image.Image | None:
    """Draws a panel for each metric, with a curve for each split. Returns None if there is no metric."""
    panels: dict[str, dict[str, Curve]] = collections.defaultdict(dict)
    for (split, metric), curve in _curves_in(lines).items():
        panels[metric][split] = curve
    return _draw_panels(panels, ["train", "validation"])


def draw_runs(runs: Mapping[str, Lines]) -> Image.Image | None:
    """Draws a panel for each metric and split, with a curve for each run. Returns None if there is none."""
    panels: dict[str, dict[str, Curve]] = collections.defaultdict(dict)
    for name, lines in runs.items():
        for (split, metric), curve in _curves_in(lines).items():
            panels[metric if metric == "learning_rate" else f"{split}/{metric}"][name] = curve
    return _draw_panels(panels, list(runs))


def _curves_in(lines: Lines) -> dict[tuple[str, str], Curve]:
    """Returns the curve of each split and metric."""
    curves: dict[tuple[str, str], Curve] = collections.defaultdict(dict)
    for line in lines:
        for key, value in line.items():
            split, _, metric = ("train/learning_rate" if key == "learning_rate" else key).partition("/")
            is_metric = split in ("train", "validation") and metric not in ("count", "duplicates")
            if is_metric and isinstance(value, int | float):
                curves[split, metric][line["step"]] = value
    return curves


def _draw_panels(panels: Mapping[str, Mapping[str, Curve]], labels: list[str]) -> Image.Image | None:
    """Draws titled panels of labelled curves. A label has the same colour in every panel."""
    if not panels:
        return None
    columns, rows = min(len(panels), _PANELS_PER_ROW), math.ceil(len(panels) / _PANELS_PER_ROW)
    longest_entry = max(map(len, labels)) + 10  # Each has a piece of its line, and a gap.
    legend_columns = max(1, columns * _LEGEND_CHARACTERS_PER_PANEL // longest_entry)
    legend_height = _LEGEND_ROW_HEIGHT * math.ceil(len(labels) / legend_columns)
    figure = new_figure(columns * _PANEL_WIDTH, rows * _PANEL_HEIGHT + legend_height)
    drawn = {}
    for number, title in enumerate(sorted(panels, key=_panel_order), 1):
        axes = figure.add_subplot(rows, columns, number, xlabel="step")
        axes.set_title(title, parse_math=False)
        for label, curve in panels[title].items():
            style, colour = divmod(labels.index(label), _COLOURS)
            (drawn[label],) = axes.plot(
                *zip(*sorted(curve.items()), strict=True),
                color=f"C{colour}",
                linestyle=_LINE_STYLES[style % len(_LINE_STYLES)],
                marker="o" if len(curve) <= _MAX_MARKERS else "",
                markersize=3,
            )
        axes.set_xlim(0, max(axes.get_xlim()[1], 1))
        axes.locator_params("x", integer=True, nbins=5)
        axes.grid(alpha=0.3)
    shown = [label for label in labels if label in drawn]
    handles = [drawn[label] for label in shown]
    legend = figure.legend(handles, shown, loc="outside upper center", ncols=legend_columns, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # A name with $ signs is not a formula.
    return rendered(figure)


def _panel_order(title: str) -> tuple[bool, bool, str]:
    """Puts the loss first and the optimizer's panels last, and keeps a metric's splits together."""
    metric = title.removeprefix("train/").removeprefix("validation/")
    return metric != "loss", metric in ("gradient_norm", "learning_rate"), metric


def new_figure(width: float, height: float) -> "Figure":
    """Returns a Matplotlib figure of that size in inches, which needs no display."""
    from matplotlib.figure import Figure  # It is slow to import, and predicting does not need it.

    return Figure((width, height), layout="constrained")


def rendered(figure: "Figure") -> Image.Image:
    """Returns a figure as an RGB image, without warnings about characters that its font lacks."""
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file, format="png", dpi=100)
    return Image.open(file).convert("RGB")
