"""Times each pipeline beside its peers in one run, and prints a table of rates and ratios.

Each contender has its own process. They take turns, so a machine that changes speed affects all
alike. Every batch must be a ready jax.Array before the next is asked for.

With --runs, everything is then run again in new processes, against the peers that the headline ratios need.
"""

import argparse
import importlib.util
import os
import statistics
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

import input_pipeline as ip
from benchmarks.photo_folder import enlarged
from benchmarks.report import Result, Results, headline_table, table, write_page
from benchmarks.runner import Runner, read_into_memory
from benchmarks.workloads import CONTENDERS, OURS, PEERS, WORKLOADS, Job

_PREPARE_THEIR_OWN = (OURS, "FFCV", "ours, ten times the data")  # files, or compiled loops
_SOONEST_PEERS = 2  # whose first batch is timed several times, as ours is
_FASTEST_PEERS = 2  # These are run again, in case their order changes.


def compare(
    job: Job, against: Collection[str], args: argparse.Namespace, *, times_starts: bool = True
) -> dict[str, Result | str]:
    """Each contender's figures, or why it has none."""
    read_into_memory(job)
    results: dict[str, Result | str] = {}
    runners, starts = {}, {}
    for name in (OURS, *(each for each in job.workload.others if each in against)):
        results[name] = "not run: not installed"
        if importlib.util.find_spec(CONTENDERS[name][1]):
            try:
                if times_starts and name in _PREPARE_THEIR_OWN:
                    Runner(job, name, only_start=True).close()
                runners[name] = Runner(job, name)
                starts[name] = [runners[name].first_batch]
            except EOFError:
                results[name] = "not run: it failed"
    rates: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(args.repeats):
        for name, runner in runners.items():
            rates[name].append(runner.turn(args.seconds))
    peaks = {name: runner.close() for name, runner in runners.items()}
    soonest = sorted((each for each in runners if each in PEERS), key=starts.__getitem__)[:_SOONEST_PEERS]
    for _ in range(args.starts - 1 if times_starts else 0):
        for name in (each for each in runners if each in (OURS, *soonest)):
            starts[name].append((runner := Runner(job, name, only_start=True)).first_batch)
            runner.close()
    for name, runner in runners.items():
        ours = runners[OURS].output
        fault = runner.output and ours and runner.output.fault_against(ours)
        results[name] = (
            f"wrong: {fault}" if fault else Result(rates[name], statistics.median(starts[name]), peaks[name])
        )
    return results


def _for_headlines(results: Results) -> list[str]:
    """Returns the contenders that later runs repeat."""
    rates = {name: each.rate for name, each in results.items() if isinstance(each, Result)}
    fastest = sorted(rates.keys() & set(PEERS), key=rates.__getitem__, reverse=True)[:_FASTEST_PEERS]
    return [*fastest, *rates.keys() & {"tf.data", "limit"}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--against", nargs="*", choices=list(CONTENDERS), default=list(CONTENDERS))
    parser.add_argument("--data-dir", help="holds CIFAR-10 and MNIST")
    parser.add_argument(
        "--tfds-dir", help="holds them as TFDS folders, for tf.data; else it starts from arrays"
    )
    parser.add_argument("--photos", help="class folders of JPEGs, few enough for the peers to hold in memory")
    parser.add_argument("--masks", help="images/ of JPEGs beside masks/ of gray PNGs, such as CamVid")
    parser.add_argument("--repeats", type=int, default=5, help="turns for each contender")
    parser.add_argument("--seconds", type=float, default=1.0, help="the length of a turn")
    parser.add_argument("--starts", type=int, default=3, help="how often the first batch is timed")
    parser.add_argument("--runs", type=int, default=1, help="separate runs, for the headline ratios")
    parser.add_argument("--page", type=Path, help="a Markdown page to put the table and a chart in")
    args = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    runs: dict[str, list[Results]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        photos = args.photos and enlarged(args.photos, Path(scratch))
        jobs = []
        for name in args.only:
            flag, folder = ("masks", args.masks) if name == "label_map" else ("photos", photos)
            if WORKLOADS[name].dataset or folder:
                jobs.append(Job(name, args.data_dir, args.tfds_dir, folder, Path(scratch)))
            else:
                print(f"{name}: not run without --{flag}")
        for job in jobs * args.runs:
            earlier = runs.setdefault(job.name, [])
            against = _for_headlines(earlier[0]) if earlier else args.against
            try:
                earlier.append(compare(job, against, args, times_starts=not earlier))
            except ip.DataError as error:
                sys.exit(str(error))
            print(table(job.name, earlier[-1]), flush=True)
    if args.runs > 1:
        print(headline_table(runs))
    if args.page:
        write_page(args.page, runs)


if __name__ == "__main__":
    main()
