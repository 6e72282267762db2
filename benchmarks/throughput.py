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
from benchmarks.workloads import WORKLOADS, Workload

_WARM_UP_SECONDS = 3.0  # compiles, fills caches, and lets tf.data tune itself
_DRAIN_SECONDS = 0.5  # what was prefetched during another's turn is not counted
_SETTLE_SECONDS = 0.3  # lets a contender refill its buffers before the next one starts


def _batches_per_second(batches: Iterator[Any], seconds: float) -> float:
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        jax.block_until_ready(next(batches))
        count += 1
    return count / elapsed


def _source(workload: Workload, args: argparse.Namespace) -> ip.Source:
    return ip.load(
        workload.dataset or args.photos, "train", data_dir=args.data_dir, store_size=workload.store_size
    )


def _serve(name: str, contender: str, args: argparse.Namespace, pipe: Connection) -> None:
    workload = WORKLOADS[name]
    batches = workload.contenders[contender](_source(workload, args), workload.batch_size)
    next(batches)
    _batches_per_second(batches, _WARM_UP_SECONDS)
    pipe.send(None)
    while pipe.recv():
        _batches_per_second(batches, _DRAIN_SECONDS)
        rate = _batches_per_second(batches, args.seconds) * workload.batch_size
        time.sleep(_SETTLE_SECONDS)
        pipe.send(rate)


def compare(name: str, args: argparse.Namespace) -> dict[str, list[float]]:
    """Each contender's images a second, for each turn."""
    _source(WORKLOADS[name], args)  # prepares it
    context, pipes, workers = multiprocessing.get_context("spawn"), {}, []
    for contender in WORKLOADS[name].contenders:
        pipes[contender], theirs = context.Pipe()
        workers.append(context.Process(target=_serve, args=(name, contender, args, theirs), daemon=True))
        workers[-1].start()
        theirs.close()
        pipes[contender].recv()
    rates: dict[str, list[float]] = {contender: [] for contender in pipes}
    for _ in range(args.repeats):
        for contender, pipe in pipes.items():
            pipe.send(True)
            rates[contender].append(pipe.recv())
    for pipe, worker in zip(pipes.values(), workers, strict=True):
        pipe.send(False)
        worker.join()
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--data-dir", help="holds CIFAR-10 and MNIST")
    parser.add_argument("--photos", help="class folders of JPEGs, few enough for tf.data to cache")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="the length of a turn")
    args = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for name in args.only:
        if WORKLOADS[name].dataset is None and not args.photos:
            print(f"{name}: not run without --photos")
            continue
        try:
            rates = compare(name, args)
        except ip.DataError as error:
            sys.exit(str(error))
        print(
            f"{name}: images a second at batch {WORKLOADS[name].batch_size}, median (slowest to fastest turn)"
        )
        ours = statistics.median(rates["input_pipeline"])
        for contender, turns in rates.items():
            median = statistics.median(turns)
            ratio = "" if contender == "input_pipeline" else f"  ours is {ours / median:.2f}x"
            print(f"  {contender:<16}{median:>11,.0f}  ({min(turns):,.0f} to {max(turns):,.0f}){ratio}")


if __name__ == "__main__":
    main()
