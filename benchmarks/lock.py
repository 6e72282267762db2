"""How much of the work on photos holds the GIL, and how they fare while another thread wants it.

It needs py-spy, and leave for that to trace another process.
"""

import argparse
import contextlib
import importlib.util
import itertools
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.pages import write_block
from benchmarks.photo_folder import enlarged
from benchmarks.runner import batches_a_second, read_into_memory, started
from benchmarks.workloads import CONTENDERS, OURS, Job

_STORES = {"photos": "Originals", "photos_256": "Stored at 256"}
_IN_THREADS = (OURS, "SPDL")
_SAMPLES_A_SECOND, _SECONDS_SAMPLED = 300, 6
_SECONDS_TO_SETTLE, _SECONDS_A_TURN = 1, 2
_HEAD = (
    "| Photos | Batch | Loader | CPU time under the lock | For a photo | Beside a spinning process "
    "| Beside a thread | Ratio |\n|---|--:|---|--:|--:|--:|--:|--:|"
)


class _AtDefaultBatch(Job):
    batch_size = 256


def under_lock(batches: Iterator[Any], batch_size: int, scratch: Path) -> tuple[float, float]:
    """The share of the process's CPU time, and the seconds for a photo."""
    samples = scratch / "samples"
    spy = [
        str(Path(sys.executable).with_name("py-spy")),
        "record",
        "--gil",
        "--format=raw",
        f"--output={samples}",
    ]
    spy += ["--nonblocking"]  # pausing every thread makes them queue for the cores, lock in hand
    spy += [f"--pid={os.getpid()}", f"--rate={_SAMPLES_A_SECOND}", f"--duration={_SECONDS_SAMPLED}"]
    with subprocess.Popen(spy, stdout=subprocess.DEVNULL) as spying:
        start, cpu_start = time.perf_counter(), time.process_time()
        rate = batches_a_second(batches, _SECONDS_SAMPLED) * batch_size
        cores = (time.process_time() - cpu_start) / (time.perf_counter() - start)
        while spying.poll() is None:  # it began a little later
            next(batches)
    if spying.returncode:
        sys.exit("py-spy failed. It may need to run as root.")
    held = sum(int(line.split()[-1]) for line in samples.read_text().splitlines())
    of_the_time = held / (_SAMPLES_A_SECOND * _SECONDS_SAMPLED)
    return of_the_time / cores, of_the_time / rate


@contextlib.contextmanager
def _spinning_thread() -> Iterator[None]:
    def spin() -> None:
        while not stop.is_set():
            pass

    stop = threading.Event()
    (thread := threading.Thread(target=spin)).start()
    yield
    stop.set()
    thread.join()


@contextlib.contextmanager
def _spinning_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def _row(job: Job, contender: str, repeats: int) -> str:
    def beside(spinning: Any) -> float:
        with spinning():
            batches_a_second(batches, _SECONDS_TO_SETTLE)
            return batches_a_second(batches, _SECONDS_A_TURN) * job.batch_size

    batches = started(job, contender)
    batches_a_second(batches, 3 * _SECONDS_TO_SETTLE)
    turns = [
        (
            *under_lock(batches, job.batch_size, job.scratch),
            beside(_spinning_process),
            beside(_spinning_thread),
        )
        for _ in range(repeats)
    ]
    share, seconds, by_process, by_thread = map(statistics.median, zip(*turns, strict=True))
    return (
        f"| {_STORES[job.name]} | {job.batch_size} | {contender} | {share:.1%} | {1e6 * seconds:.1f} µs "
        f"| {by_process:,.0f} | {by_thread:,.0f} | {by_thread / by_process:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", help="class folders of JPEGs")
    parser.add_argument("--loaders", nargs="+", choices=_IN_THREADS, default=_IN_THREADS)
    parser.add_argument("--repeats", type=int, default=3, help="turns for each")
    parser.add_argument("--page", type=Path, help="a Markdown page to put the table in")
    args = parser.parse_args()
    print(table := _HEAD)
    with tempfile.TemporaryDirectory() as scratch:
        photos = enlarged(args.photos, Path(scratch))
        for name, kind in itertools.product(_STORES, (_AtDefaultBatch, Job)):
            read_into_memory(job := kind(name, None, None, photos, Path(scratch)))
            for contender in (each for each in args.loaders if importlib.util.find_spec(CONTENDERS[each][1])):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    print(row := process.submit(_row, job, contender, args.repeats).result(), flush=True)
                table += f"\n{row}"
    if args.page:
        write_block(args.page, "lock", f"{table}\n")


if __name__ == "__main__":
    main()
