"""Times our rows of `benchmarks.throughput` here and in another checkout, to show what a change costs.

```sh
python -m benchmarks.against CHECKOUT --data-dir DATA --photos PHOTOS --masks MASKS
```

The other checkout must have its kernels built. The two take turns of a second each, and the table gives their
median rates, times to the first batch and peak memory. `--only` chooses workloads.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.photo_folder import enlarged
from benchmarks.runner import Runner, read_into_memory
from benchmarks.workloads import CONTENDERS, OURS, WORKLOADS, Job

_HERE = Path(__file__).resolve().parents[1]
_STARTS = 3


def _started(checkout: Path, job: Job, contender: str, *, only_start: bool = False) -> Runner:
    sys.path.insert(0, str(checkout))  # the new process takes our path
    try:
        return Runner(job, contender, only_start=only_start)
    finally:
        sys.path.pop(0)


def _row(job: Job, contender: str, other: Path, their_job: Job, repeats: int) -> str:
    read_into_memory(job)
    work = job.name if job == their_job else f"{job.name} here, {their_job.name} there"
    try:
        _started(other, their_job, contender, only_start=True).close()
    except EOFError:  # An earlier checkout may lack this row.
        return f"| {work} | {contender} | not run: it failed there | | | | |"
    sides = (other, their_job), (_HERE, job)
    starts: list[list[float]] = [[], []]
    for _ in range(1 + _STARTS):  # The first prepares the data.
        for side, seconds in zip(sides, starts, strict=True):
            seconds.append((runner := _started(*side, contender, only_start=True)).first_batch)
            runner.close()
    runners = [_started(*side, contender) for side in sides]
    turns = [[runner.turn(1.0) for runner in runners] for _ in range(repeats)]
    theirs, ours = map(statistics.median, zip(*turns, strict=True))
    first = " / ".join(f"{statistics.median(seconds[1:]):.2f}" for seconds in starts)
    peak = " / ".join(f"{runner.close():,.0f}" for runner in runners)
    return f"| {work} | {contender} | {theirs:,.0f} | {ours:,.0f} | {ours / theirs:.2f} | {first} | {peak} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path, help="the other checkout")
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--theirs", choices=list(WORKLOADS), help="other work for the other checkout to do")
    parser.add_argument("--data-dir", help="holds CIFAR-10 and MNIST")
    parser.add_argument("--photos", required=True, help="class folders of JPEGs")
    parser.add_argument("--masks", required=True, help="images/ of JPEGs beside masks/ of gray PNGs")
    parser.add_argument("--repeats", type=int, default=15, help="turns of a second for each")
    args = parser.parse_args()
    if not (args.checkout / "input_pipeline/__init__.py").is_file():
        parser.error(f"{args.checkout} is no checkout of this project.")
    print(
        "| Work | Loader | There | Here | Ratio | First batch, s | Peak, MB |\n|---|---|--:|--:|--:|--:|--:|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        photos = enlarged(args.photos, Path(scratch))
        for name in args.only:
            job = Job(name, args.data_dir, None, args.masks if name == "label_map" else photos, Path(scratch))
            their_job = job._replace(name=args.theirs or name)
            for contender in (OURS, *job.workload.others):
                if not CONTENDERS[contender][0].startswith("ours."):
                    continue
                print(_row(job, contender, args.checkout.resolve(), their_job, args.repeats), flush=True)


if __name__ == "__main__":
    # New processes then leave this file alone, as the other checkout may lack what it imports.
    vars(sys.modules[__name__]).update(__spec__=None, __file__=None)
    main()
