"""Saves the results of `benchmarks.throughput`, and presents them as Markdown tables and an SVG chart."""

import json
import statistics
from collections.abc import Collection, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.workloads import OURS, PEERS, WORKLOADS


class Result(NamedTuple):
    rates: list[float]  # Images a second, for each turn.
    first_batch: float
    peak_megabytes: float

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


Results = Mapping[str, Result | str]  # Each contender's figures in one run, or why it has none.
Runs = Mapping[str, Sequence[Results]]  # Each workload's runs.


class Speedup(NamedTuple):
    """Our rate over a peer's, within one run."""

    ratio: float
    peer: str
    our_rate: float


def save_runs(path: Path, runs: Runs) -> None:
    path.write_text(json.dumps(runs))


def read_runs(path: Path) -> dict[str, list[Results]]:
    """Returns the runs that `save_runs` wrote."""

    def restored(run: dict[str, Any]) -> Results:
        return {name: each if isinstance(each, str) else Result(*each) for name, each in run.items()}

    return {name: [restored(run) for run in runs] for name, runs in json.loads(path.read_text()).items()}


def rates_of(results: Results) -> dict[str, float]:
    """Returns the rate of each contender that ran and gave correct batches."""
    return {name: each.rate for name, each in results.items() if isinstance(each, Result)}


def lowest_speedup(runs: Sequence[Results], peers: Collection[str] = PEERS) -> Speedup | None:
    """Compares us with the fastest of `peers` in each run, and returns our worst run, if any has both."""
    speedups = []
    for rates in map(rates_of, runs):
        present = [name for name in rates if name in peers]
        if OURS in rates and present:
            fastest = max(present, key=rates.__getitem__)
            speedups.append(Speedup(rates[OURS] / rates[fastest], fastest, rates[OURS]))
    return min(speedups, default=None)


def _headlines(runs: Runs) -> dict[str, Speedup]:
    """Returns the lowest speed-up of each workload that has one, in the order of `WORKLOADS`."""
    speedups = {name: lowest_speedup(runs.get(name, [])) for name in WORKLOADS}
    return {name: speedup for name, speedup in speedups.items() if speedup}


def table(name: str, results: Results) -> str:
    """Returns every contender's figures in one run of a workload."""
    workload, ours = WORKLOADS[name], results[OURS]
    lines = [
        f"### {workload.title} (batch {workload.batch_size})\n",
        "| Loader | Images a second | Slowest to fastest turn | Our speed-up | First batch | Peak memory |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for contender, result in results.items():
        if isinstance(result, str):
            lines.append(f"| {contender} | {result} | | | | |")
            continue
        ratio = "" if contender == OURS or isinstance(ours, str) else f"{ours.rate / result.rate:.2f}x"
        lines.append(
            f"| {contender} | {result.rate:,.0f} | {min(result.rates):,.0f} to {max(result.rates):,.0f} "
            f"| {ratio} | {result.first_batch:.2f} s | {result.peak_megabytes:,.0f} MB |"
        )
    return "\n".join(lines) + "\n"


def headline_table(runs: Runs) -> str:
    """Returns a row for each workload, with its lowest speed-ups over the runs."""
    lines = [
        "| Workload | Our images a second | Over the fastest other loader | Over typical tf.data |",
        "|---|--:|--:|--:|",
    ]
    for name, speedup in _headlines(runs).items():
        over_tf_data = lowest_speedup(runs[name], ["tf.data"])
        last = f"{over_tf_data.ratio:.1f}x" if over_tf_data else ""
        rate = float(f"{speedup.our_rate:.3g}")
        lines.append(f"| {WORKLOADS[name].title} | {rate:,.0f} | {speedup.ratio:.1f}x | {last} |")
    return "\n".join(lines) + "\n"


def chart(runs: Runs) -> str:
    """Returns an SVG image with a bar for each workload: our lowest speed-up over the fastest peer."""
    speedups = _headlines(runs)
    width, left, top, row_height, longest_bar = 720, 250, 58, 26, 330
    bottom = top + row_height * len(speedups)
    scale = longest_bar / max([1.0, *(speedup.ratio for speedup in speedups.values())])
    title = "Images a second, relative to the fastest other loader"
    subtitle = "Compared with tf.data, Grain, PyTorch, FFCV, SPDL, torchvision and timm. Higher is better."
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" viewBox="0 0 {width} {bottom + 28}" '
        'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="#222" role="img">',
        f"<title>{title}</title>",
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="12" y="24" font-size="16" font-weight="bold">{title}</text>',
        f'<text x="12" y="43" fill="#555">{subtitle}</text>',
    ]
    for row, (name, speedup) in enumerate(speedups.items()):
        y, length = top + row * row_height, round(speedup.ratio * scale)
        library = speedup.peer.partition(" by ")[0]  # "Grain by batch" is shown as "Grain".
        lines += [
            f'<text x="{left - 8}" y="{y + 17}" text-anchor="end">{escape(WORKLOADS[name].title)}</text>',
            f'<rect x="{left}" y="{y + 4}" width="{length}" height="18" fill="#3b82c4"/>',
            f'<text x="{left + length + 6}" y="{y + 17}"><tspan font-weight="bold">{speedup.ratio:.1f}x'
            f'</tspan> <tspan fill="#555">vs {escape(library)}</tspan></text>',
        ]
    parity = left + round(scale)
    lines += [
        f'<path d="M{parity} {top - 2}V{bottom + 4}" stroke="#222" stroke-dasharray="4 3"/>',
        f'<text x="{parity}" y="{bottom + 19}" text-anchor="middle">1x: same speed</text>',
        "</svg>",
    ]
    return "\n".join(lines) + "\n"
