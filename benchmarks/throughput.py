"""Times our loader beside tf.data, Grain, PyTorch, FFCV, SPDL, torchvision and timm on the same workloads.

```sh
python -m benchmarks.throughput --data-dir DATA --tfds-dir TFDS --photos PHOTOS --masks CAMVID --runs 2
```

It needs the `bench` extra. Install `torch`, `torchvision`, `timm`, `ffcv` and `spdl` too, or they show as not
run. FFCV builds against OpenCV 4, libjpeg-turbo and pkg-config. With conda-forge's builds of those, put their
`lib` folder in `LD_LIBRARY_PATH`. The published figures used Python 3.11, JAX 0.10.2, TensorFlow 2.22, Grain
0.2.19, PyTorch 2.13, torchvision 0.28, timm 1.0.32, FFCV 1.0.2 and SPDL 0.8, with `--starts 1`.

**Timing.** Each contender has its own process. After warming up, they take five turns of a second each, so a
machine that changes speed affects all alike. Even so, compare rates only within one table. A contender is
suspended between its turns, so it cannot prefetch while it waits. A batch counts when it is a ready
`jax.Array`. Its shapes, types, pixel statistics and the match of labels to images are checked against ours.

The first run has every contender, and gives each workload's table. Later runs start new processes for us,
tf.data and the first run's two fastest peers. The headline table and the chart give the lowest speed-up of
the runs, each taken within one run, and our rate in that run. On `label_map`, about one process of ours in
four runs a quarter slower than the rest. Its published headline is from a third run that had such a process,
and in which contenders waited between turns without being suspended.

Preparing is not timed. For us that is the first `load`, which copies the data into a store and indexes each
JPEG so that a crop decodes only the part it needs. `benchmarks.formats` times that.

"First batch" counts from starting Python, once the stores are on disk. With `--starts`, it is the median of
several starts for us and the two peers that start soonest. FFCV's includes its compiling. "Peak memory"
includes mapped files and worker processes.

**Workloads.** The photos are 147 from ImageNet, repeated to make 10,000 so that the processor's cache holds
almost none of them. They are cropped to 224 pixels and flipped.

- `antialiased` is our default crop. Every contender antialiases with its own library's filter: tf.data and
  PyTorch with `antialias=True`, torchvision through Pillow, and Grain and SPDL with OpenCV's area filter
  where both sides shrink. FFCV cannot. In the other workloads we pass `antialias=False`, and only timm and
  torchvision antialias, because Pillow always does.
- `photos` is that crop without antialiasing, and `photos_256` is the same from a store made with
  `store_size=256`. All peers but the typical tf.data read those smaller JPEGs too.
- `rand_augment` adds timm's RandAugment, and `views` makes SimCLR's two views. `label_map` scales CamVid's
  367 training scenes of 240 x 180 by 0.5 to 2, and pads, crops and flips them with their masks. FFCV has none
  of these steps.
- `augment` pads, crops, flips and normalizes CIFAR-10. `bit` is Big Transfer's recipe, which enlarges to 160
  pixels, crops to 128 and applies mixup. `lra` gives the Long Range Arena's tokens. `mnist` only normalizes.

**Contenders.**

- `input_pipeline` is our recipe with its defaults. With `raw=True` it does only the host's part, which is all
  that a host does for a GPU or TPU. The number of cores over that rate is the host's time for an image.
- `tf.data` is written in the typical way, from TFDS or the original photos: cached, mapped by element,
  autotuned and prefetched, with `decode_and_crop_jpeg`. Its RandAugment runs only the branch that is drawn.
- `tf.data by hand` copies all the data into one tensor, and gathers and transforms whole batches.
- `Grain`, `PyTorch` and `SPDL` run the same hand-tuned NumPy, OpenCV and libjpeg-turbo code on data in
  memory. It uses look-up tables for colours, one decoding for both views, and one warp for scale, crop and
  flip. SPDL's own decoder, FFmpeg, was slower.
- `FFCV` reads its own file, in which photos are encoded again at quality 90.
- `timm` and `torchvision` run their own transforms on Pillow's images, from files in memory, under a
  `DataLoader` with a worker for each core.
- `limit` does only one part of the work, plainly: it gathers and converts rows in NumPy on one thread, or
  decodes whole photos on every core.

The peers other than tf.data give uint8, which is converted under `jit`, as that is their fastest way. tf.data
does the same for `rand_augment`, `views` and `label_map`.

**Measuring in pieces.** `--results FILE` keeps the raw figures as JSON, and each later command adds its runs
to them. `--scratch DIR` keeps the prepared files. This command redraws the manual's figures and runs nothing:

```sh
python -m benchmarks.throughput --results runs/speed.json --runs 0 --chart docs/pictures/speed.svg \\
    --headline-page docs/performance.md --page docs/reference/benchmark-tables.md
```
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
from benchmarks.pages import write_block
from benchmarks.photo_folder import enlarged
from benchmarks.report import Result, Results, chart, headline_table, rates_of, read_runs, save_runs, table
from benchmarks.runner import Runner, read_into_memory
from benchmarks.workloads import CONTENDERS, OURS, PEERS, WORKLOADS, Job

_PREPARE_THEIR_OWN = (OURS, "FFCV", "ours, ten times the data")  # These write files before they start.
_SOONEST_PEERS = 2  # Their first batch is timed several times, as ours is.
_FASTEST_PEERS = 2  # These are run again, in case their order changes.


def compare(
    job: Job, against: Collection[str], args: argparse.Namespace, *, times_starts: bool = True
) -> dict[str, Result | str]:
    """Runs one workload, and returns each contender's figures or why it has none."""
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
    rates = rates_of(results)
    fastest = sorted(rates.keys() & set(PEERS), key=rates.__getitem__, reverse=True)[:_FASTEST_PEERS]
    return [*fastest, *rates.keys() & {"tf.data"}]


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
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
    parser.add_argument("--runs", type=int, default=1, help="separate runs; 0 only reports --results")
    parser.add_argument("--results", type=Path, help="a JSON file of earlier runs, to add these to")
    parser.add_argument("--scratch", type=Path, help="a folder that keeps prepared files for the next run")
    parser.add_argument("--page", type=Path, help="a Markdown page for each workload's table")
    parser.add_argument("--headline-page", type=Path, help="a Markdown page for the headline table")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the chart in")
    return parser.parse_args()


def _jobs(args: argparse.Namespace, scratch: Path) -> list[Job]:
    """Returns a job for each chosen workload whose data was given."""
    photos = args.photos and enlarged(args.photos, scratch)
    jobs = []
    for name in args.only:
        flag, folder = ("masks", args.masks) if name == "label_map" else ("photos", photos)
        if WORKLOADS[name].dataset or folder:
            jobs.append(Job(name, args.data_dir, args.tfds_dir, folder, scratch))
        elif args.runs:
            print(f"{name}: not run without --{flag}")
    return jobs


def main() -> None:
    args = _parse_arguments()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    runs = read_runs(args.results) if args.results and args.results.exists() else {}
    with tempfile.TemporaryDirectory() as temporary:
        for job in _jobs(args, args.scratch or Path(temporary)) * args.runs:
            earlier = runs.setdefault(job.name, [])
            against = _for_headlines(earlier[0]) if earlier else args.against
            try:
                earlier.append(compare(job, against, args, times_starts=not earlier))
            except ip.DataError as error:
                sys.exit(str(error))
            print(table(job.name, earlier[-1]), flush=True)
            if args.results:
                save_runs(args.results, runs)
    print(headline_table(runs))
    if args.page:
        for name, (first, *_) in runs.items():
            write_block(args.page, f"throughput, {name}", table(name, first))
    if args.headline_page:
        write_block(args.headline_page, "throughput", headline_table(runs))
    if args.chart:
        args.chart.write_text(chart(runs))


if __name__ == "__main__":
    main()
