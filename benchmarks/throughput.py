"""Times each pipeline beside tf.data in one run, and prints the ratio.

Each contender has its own process. They take turns, so a machine that changes speed affects all
alike. Every batch must be a ready jax.Array before the next is asked for.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import jax

import input_pipeline as ip
from benchmarks.workloads import BATCH_SIZE, WORKLOADS

_DRAIN_BATCHES = 64  # what was prefetched during another's turn is not counted


def _rate(batches: Iterator[Any], seconds: float) -> float:
    for _ in range(_DRAIN_BATCHES):
        jax.block_until_ready(next(batches))
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        jax.block_until_ready(next(batches))
        count += 1
    return count * BATCH_SIZE / elapsed


def _serve(workload: str, contender: str, data_dir: str | None, pipe: Connection) -> None:
    source = ip.load(WORKLOADS[workload].dataset, "train", data_dir=data_dir)
    batches = WORKLOADS[workload].contenders[contender](source)
    for _ in range(len(source) // BATCH_SIZE + 1):  # an epoch compiles, and fills every cache
        jax.block_until_ready(next(batches))
    pipe.send(None)
    while seconds := pipe.recv():
        pipe.send(_rate(batches, seconds))


def compare(workload: str, data_dir: str | None, repeats: int, seconds: float) -> dict[str, list[float]]:
    """Each contender's images a second, for each turn."""
    ip.load(WORKLOADS[workload].dataset, "train", data_dir=data_dir)
    context, pipes, workers = multiprocessing.get_context("spawn"), {}, []
    for contender in WORKLOADS[workload].contenders:
        pipes[contender], theirs = context.Pipe()
        workers.append(
            context.Process(target=_serve, args=(workload, contender, data_dir, theirs), daemon=True)
        )
        workers[-1].start()
        theirs.close()
    for pipe in pipes.values():
        pipe.recv()
    rates: dict[str, list[float]] = {contender: [] for contender in pipes}
    for _ in range(repeats):
        for contender, pipe in pipes.items():
            pipe.send(seconds)
            rates[contender].append(pipe.recv())
    for pipe, worker in zip(pipes.values(), workers, strict=True):
        pipe.send(0)
        worker.join()
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--data-dir")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="the length of a turn")
    args = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for workload in args.only:
        try:
            rates = compare(workload, args.data_dir, args.repeats, args.seconds)
        except ip.DataError as error:
            sys.exit(str(error))
        print(f"{workload}: images a second at batch {BATCH_SIZE}, median (slowest to fastest turn)")
        ours = statistics.median(rates["input_pipeline"])
        for contender, turns in rates.items():
            median = statistics.median(turns)
            ratio = "" if contender == "input_pipeline" else f"  ours is {ours / median:.2f}x"
            print(f"  {contender:<16}{median:>11,.0f}  ({min(turns):,.0f} to {max(turns):,.0f}){ratio}")


if __name__ == "__main__":
    main()
