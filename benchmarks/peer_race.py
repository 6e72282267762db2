"""Times our loaders against peers that run in another Python environment, through torch_peers.py."""

import argparse
import contextlib
import json
import statistics
import subprocess
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import input_pipeline as ip
from benchmarks.runner import batches_a_second
from input_pipeline.io.resources import usable_cores

Peer = Callable[..., Any]
Timing = tuple[float, float, float]  # Examples a second, and the mean and the deviation of a batch.


@contextlib.contextmanager
def peer_in(python: str) -> Iterator[Peer]:
    """Yields a function that calls one of torch_peers.py's, by its name, in another environment."""
    command = [python, "-P", str(Path(__file__).parent / "contenders/torch_peers.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def call(*request: Any) -> Any:
            assert process.stdin and process.stdout
            print(json.dumps(request, default=str), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield call


def _time_ours(loader: ip.Loader, seconds: float) -> Timing:
    batches = iter(loader)
    first = np.array(next(batches)["image"])
    batches_a_second(batches, 1.0)
    rate = batches_a_second(batches, seconds) * loader.batch_size
    batches.close()
    return rate, float(first.mean()), float(first.std())


def race(
    ours: Mapping[str, ip.Loader], peers: Mapping[str, Callable[[int, float], Timing]], args: Any
) -> None:
    """Prints the median rates of some turns. Each peer gets its best number of workers, in a first round."""
    workers = {}
    for name, peer in peers.items():
        rates = [peer(count, args.seconds)[0] for count in range(usable_cores() + 3)]
        workers[name] = int(np.argmax(rates))
        print(f"{name}, with 0, 1, ... workers: {', '.join(f'{rate:,.0f}' for rate in rates)}", flush=True)
    turns: dict[str, list[Timing]] = {name: [] for name in (*ours, *peers)}
    for _ in range(args.turns):
        for name, loader in ours.items():
            turns[name].append(_time_ours(loader, args.seconds))
        for name, peer in peers.items():
            turns[name].append(peer(workers[name], args.seconds))
    medians = {name: statistics.median(rate for rate, _, _ in own) for name, own in turns.items()}
    print("| Loader | Workers | Examples a second | Range | First row against it | A batch's mean, std |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, own in turns.items():
        (least, *_), (most, mean, std) = min(own), max(own)
        print(
            f"| {name} | {workers.get(name, '')} | {medians[name]:,.0f} | {least:,.0f} to {most:,.0f} | "
            f"{medians[next(iter(ours))] / medians[name]:.1f}x | {mean:.2f}, {std:.2f} |"
        )


def add_common_options(parser: argparse.ArgumentParser, *more_parts: str) -> None:
    parser.add_argument("--peers", metavar="PYTHON", required=True, help="an environment with the peers")
    parser.add_argument("--only", choices=["agreement", "speed", *more_parts])
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.0, help="the length of a turn")
