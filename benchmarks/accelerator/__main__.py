"""Checks that this machine's devices make the same batches as a CPU, and times each `:full` config on them.

```sh
python -m benchmarks.accelerator
```

Run it in a checkout. It downloads nothing and leaves your cache alone. It prints its tables and writes them
to `runs/accelerator.md`. It fails if a batch differs, or if a config cannot run or is not reached in time.
Under `srun`, start it in every task. On a TPU slice, start it on every host, after `scripts/tpu_pod.sh` has
installed the code and while nothing else runs:

```sh
gcloud compute tpus tpu-vm ssh my-tpu --zone=us-central2-b --worker=all \\
    --command='cd pipeline && ~/.pipeline/venv/bin/python -m benchmarks.accelerator'
```

**What it checks.** For each config, it compares two training batches from the host, one made on the devices
and one evaluation batch with the CPU's. It also checks the transforms that no config runs on a device.
Integers must be equal, and floats within 1e-5 of a field's largest value. Images may differ by one level
where a resize or a colour jitter rounds them. For such a config, the batch made on the devices is compared
with the CPU's own `on_device()`, and 0.1% of its values may differ by up to 32 levels, because one step can
enlarge another's rounding. For floats, a level is 1% of the field's largest value.

**What it times.** Models start from random weights, and each rate takes about two seconds.

- The train loop's steps a second and its input wait, when the loader feeds it.
- The same with one batch held on the devices. If fed / held is near 1, the input costs nothing.
- The same with all the data on the devices, for every config that does not read photos.
- Photos a second through ImageNet's training crop, from one thread to all cores.

A batch that does not fit the devices is cut to a quarter until it does. On a CPU, a batch has one example, so
the rates show only that the command works. That takes about a quarter of an hour on two cores.

**Flags.**

- `--data-dir DIR` uses the CIFAR-10, CIFAR-100 and MNIST that it finds there. Other data sets are replaced
  by random pixels of the same shapes.
- `--photos DIR` uses up to 2,048 of those photos in place of ImageNet's. Without it they are random 500 x 375
  JPEGs, and those of `segmentation` and `detection` are always random. The store stays in memory, so the disk
  is not timed.
- `--only CONFIG ...` chooses configs, where `cifar10` means `cifar10:full`. The default is every `:full` and
  `:full_transformer` variant.
- `--minutes 30` limits the time. No config starts in the last 75 seconds, and the table names those left out.
- `--page FILE` says where the tables go. They replace an earlier run's, and the rest of the file stays.

**Compiling without a GPU.**

```sh
python -m benchmarks.accelerator --compile-for h100
```

This needs Linux. It compiles the train loop's step for one H100 and for eight, and runs nothing, so it says
nothing about speed. It takes `--only` and `--page`. It fails if a config does not compile, needs more than
80 GB on each of eight devices, or has an input transform that loops over examples. Unless JAX's CUDA plug-in
is installed, the first run has pip put XLA's GPU compiler, about 700 MB, in a folder of its own inside the
Python environment. The table has these columns:

- "Data" is the size of the training split, where the train loop keeps it on the devices.
- "Peak memory" is XLA's figure for the step's arguments, results and temporaries, which include the state and
  the data. Autotuning is off, so cuDNN's scratch memory is not counted. By default JAX takes 75% of a GPU's
  memory, or 64 GB.
- "Compile time" is for tracing and compiling, on the machine that runs the command.
- "Collectives" gives their number and the size of their results. One in a loop counts once.
- "Input's kernels" and "Input's loops" are those of the gather and the transform, compiled by themselves. In
  the step, XLA may fuse some into the model. The order is not counted, as it runs once in a dispatch.
"""

import argparse
import logging
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import jax

import input_pipeline as ip
from benchmarks.accelerator import agreement, compiling, configs, gpu_compiler, tables, threads
from benchmarks.accelerator.inputs import Inputs
from benchmarks.pages import write_block
from input_pipeline.io.packages import MissingPackageError
from train import cluster, cpu, hosts
from train.errors import RunError

_SECONDS_TO_FINISH = 75  # left for the configs that start last


class Sizes(NamedTuple):
    config_batch: int | None  # None for each config's own
    other_batch: int
    examples: int  # photos, or generated puzzles
    seconds: float  # for each rate


_ON_ACCELERATOR, _ON_CPU = Sizes(None, 512, 2048, 2.0), Sizes(1, 32, 1000, 1.0)

_log = logging.getLogger("benchmarks.accelerator")


def _arguments(arguments: list[str] | None) -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).expanduser().resolve()

    def variant(text: str) -> str:
        return text if ":" in text else f"{text}:full"

    names = configs.full_configs()
    parser = argparse.ArgumentParser(
        "python -m benchmarks.accelerator", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data-dir", type=path, help="holds any of CIFAR-10, CIFAR-100 and MNIST")
    parser.add_argument("--photos", type=path, help="a folder of photos, to stand for ImageNet's")
    parser.add_argument(
        "--compile-for", choices=["h100"], help="installs XLA's GPU compiler if it is missing"
    )
    parser.add_argument("--only", nargs="+", type=variant, choices=names, default=names, metavar="CONFIG")
    parser.add_argument("--minutes", type=float, default=30, help="no config starts in the last 75 s of them")
    parser.add_argument("--page", type=path, default="runs/accelerator.md", help="default: %(default)s")
    args = parser.parse_args(arguments)
    if not args.minutes * 60 > _SECONDS_TO_FINISH:
        parser.error(f"--minutes must be more than {_SECONDS_TO_FINISH / 60}")
    return args


def _run(args: argparse.Namespace, scratch: Path, start: float) -> bool:
    """Returns whether all is well."""
    sizes = _ON_CPU if jax.default_backend() == "cpu" else _ON_ACCELERATOR
    batch_size, names = configs.divisible(sizes.other_batch), list(dict.fromkeys(args.only))
    with hosts.together():
        inputs = Inputs(scratch, args.data_dir, args.photos, sizes.examples)
        _check_page(args.page)
    _log.info("Checking transforms on %s.", jax.devices()[0].device_kind)
    others = agreement.of_other_transforms(batch_size)
    _log.info("Timing photos.")
    with hosts.together():
        photos = _photo_table(inputs, batch_size, sizes.seconds)
    last_start = start + args.minutes * 60 - _SECONDS_TO_FINISH
    rows = {
        row.name: row for row in configs.rows(names, inputs, sizes.config_batch, sizes.seconds, last_start)
    }
    parts = (
        tables.machine(time.monotonic() - start),
        tables.configs(names, rows),
        tables.transforms(others),
        photos,
    )
    _publish(args.page, "accelerator", "\n".join(parts))
    agreements = *others.values(), *(row.agreement for row in rows.values())
    return len(rows) == len(names) and all(each and each.holds for each in agreements)


def _compile(args: argparse.Namespace, scratch: Path) -> bool:
    """Returns whether every config compiles, fits eight devices, and has no loop over examples."""
    inputs = Inputs(scratch, args.data_dir, args.photos, _ON_CPU.examples)
    _check_page(args.page)
    rows = list(compiling.rows(list(dict.fromkeys(args.only)), inputs))
    _publish(args.page, f"accelerator --compile-for {args.compile_for}", compiling.table(rows))
    return all(row.passes for row in rows)


def _check_page(page: Path) -> None:
    """Raises at once if the page cannot be written, instead of after all the work."""
    if hosts.is_first():
        page.parent.mkdir(parents=True, exist_ok=True)
        page.touch()
        page.read_text()


def _publish(page: Path, benchmark: str, text: str) -> None:
    if hosts.is_first():
        print(text)
        write_block(page, benchmark, text)
        _log.info("Written to %s", page)
    hosts.gather()


def _photo_table(inputs: Inputs, batch_size: int, seconds: float) -> str:
    try:
        rates = threads.photo_rates(ip.load(inputs.photo_folder, skip_bad_files=True), batch_size, seconds)
    except MissingPackageError as error:
        return f"Photos were not timed. {error}\n"
    return tables.photos(rates, inputs.about_photos, batch_size)


def main(arguments: list[str] | None = None) -> None:
    start, args = time.monotonic(), _arguments(arguments)
    _log.setLevel(logging.INFO)
    _log.addHandler(logging.StreamHandler())
    _log.propagate = False
    if (platforms := os.environ.get("JAX_PLATFORMS")) and "cpu" not in platforms:
        jax.config.update("jax_platforms", f"{platforms},cpu")  # for the batches to compare with
    cpu.tune()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["INPUT_PIPELINE_CACHE"] = f"{scratch}/cache"
        try:
            if args.compile_for:
                gpu_compiler.start()
                is_well = _compile(args, Path(scratch))
            else:
                cluster.join(None, None, None)
                is_well = _run(args, Path(scratch), start)
        except (ip.DataError, RunError, ValueError, OSError) as error:
            sys.exit(f"{type(error).__name__}: {error}")
    if not is_well:
        sys.exit("A config or a transform has failed a check. The table says which, in bold.")


if __name__ == "__main__":
    main()
