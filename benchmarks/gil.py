"""Measures how much of the work on photos holds the GIL, and how a busy Python thread slows the loader.

```sh
python -m benchmarks.gil PHOTOS --page docs/reference/benchmark-tables.md
```

It needs `py-spy`, with permission to trace another process. It samples the GIL's holder with `py-spy record
--gil --nonblocking`, which includes the consumer's own loop. Sampling without pausing may read low. It then
counts photos a second while another process spins, and while a Python thread does. Figures are medians of
three turns, at batches of 256 and 64.

What holds the GIL is mostly Python that runs once for each batch, to find its rows and hand it over. So the
share falls as batches grow, and a host with many cores should take large batches.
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
    "| Photos | Batch | Loader | CPU time under the GIL | For a photo | Beside a spinning process "
    "| Beside a thread | Ratio |\n|---|--:|---|--:|--:|--:|--:|--:|"
)


class _AtDefaultBatch(Job):
    batch_size = 256


def time_under_gil(batches: Iterator[Any], batch_size: int, scratch: Path) -> tuple[float, float]:
    """Returns the share of the process's CPU time that holds the GIL, and those seconds for each photo."""
    samples = scratch / "samples"
    spy = [
        str(Path(sys.executable).with_name("py-spy")),
        "record",
        "--gil",
        "--format=raw",
        f"--output={samples}",
    ]
    spy += ["--nonblocking"]  # Pausing every thread makes them queue for the cores with the GIL held.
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
            *time_under_gil(batches, job.batch_size, job.scratch),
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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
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
        write_block(args.page, "gil", f"{table}\n")


if __name__ == "__main__":
    main()
