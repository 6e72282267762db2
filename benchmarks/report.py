"""The benchmark's figures as Markdown tables and a chart."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.pages import write_block
from benchmarks.workloads import OURS, PEERS, WORKLOADS


class Result(NamedTuple):
    rates: list[float]  # images a second, for each turn
    first_batch: float
    peak_megabytes: float

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


Results = Mapping[str, Result | str]


def table(name: str, results: Results) -> str:
    workload, ours = WORKLOADS[name], results[OURS]
    lines = [
        f"### {workload.title}; batch {workload.batch_size}\n",
        "| Loader | Images a second | Slowest to fastest turn | Ours is | First batch | Peak memory |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for contender, result in results.items():
        if isinstance(result, str) or isinstance(ours, str):
            lines.append(f"| {contender} | {result} | | | | |")
            continue
        ratio = "" if contender == OURS else f"{ours.rate / result.rate:.2f}x"
        lines.append(
            f"| {contender} | {result.rate:,.0f} | {min(result.rates):,.0f} to {max(result.rates):,.0f} "
            f"| {ratio} | {result.first_batch:.2f} s | {result.peak_megabytes:,.0f} MB |"
        )
    return "\n".join(lines) + "\n"


def headline_table(runs: Mapping[str, Sequence[Results]]) -> str:
    """Returns each ratio's median over the runs, with its range. Each ratio is taken within one run."""
    lines = [
        "| Work | Against the fastest peer | Against usual tf.data | Of the limit |",
        "|---|--:|--:|--:|",
    ]
    for name, results in runs.items():
        cells = [_ratio_cell(results, others) for others in (PEERS, ["tf.data"], ["limit"])]
        lines.append(f"| {WORKLOADS[name].title} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def _ratio_cell(runs: Sequence[Results], others: Sequence[str]) -> str:
    ratios = []
    for results in runs:
        rates = {name: each.rate for name, each in results.items() if isinstance(each, Result)}
        if OURS in rates and rates.keys() & set(others):
            ratios.append(rates[OURS] / max(rates.get(name, 0) for name in others))
    if not ratios:
        return ""
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def write_page(page: Path, runs: Mapping[str, Sequence[Results]]) -> None:
    """Writes each workload's first run in its own block. Several runs also give headlines and a chart."""
    for name, (first, *_) in runs.items():
        write_block(page, f"throughput, {name}", table(name, first))
    if any(len(results) > 1 for results in runs.values()):
        chart = page.with_suffix(".png")
        _draw(chart, {name: first for name, (first, *_) in runs.items()})
        write_block(
            page, "throughput", f"{headline_table(runs)}\n![Images a second for each loader]({chart.name})\n"
        )


def _draw(path: Path, results: Mapping[str, Results]) -> None:
    from matplotlib.figure import Figure

    rows = -(-len(results) // 2)
    figure = Figure((11, 2.3 * rows), layout="constrained")
    for number, (name, each) in enumerate(results.items(), 1):
        shown = {k: v for k, v in each.items() if isinstance(v, Result) and k in (OURS, *PEERS)}
        axes = figure.add_subplot(rows, 2, number, xticks=[], xmargin=0.18)
        colors = ["#1f6fb2" if contender == OURS else "#b5b5b5" for contender in shown]
        axes.bar_label(
            axes.barh(list(shown), [v.rate for v in shown.values()], color=colors), fmt="{:,.0f}", padding=3
        )
        axes.set_title(WORKLOADS[name].title, loc="left", fontsize=11)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Images a second")
    figure.savefig(path, dpi=90)
