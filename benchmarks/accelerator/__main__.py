"""Checks that this machine's devices make the CPU's batches, and times each :full config on them.

It downloads nothing. On a CPU the batches are smaller. It fails unless all configs run and agree.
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
from benchmarks.accelerator import agreement, configs, tables, threads
from benchmarks.accelerator.inputs import Inputs
from benchmarks.pages import write_block
from input_pipeline.io.packages import MissingPackageError
from train import cluster, cpu, hosts
from train import config as shipped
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

    names = shipped.config_names()
    parser = argparse.ArgumentParser("python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--data-dir", type=path, help="holds any of CIFAR-10, CIFAR-100 and MNIST")
    parser.add_argument("--photos", type=path, help="a folder of photos, to stand for ImageNet's")
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="CONFIG")
    parser.add_argument("--minutes", type=float, default=8, help="no config starts in the last 75 s of them")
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
        if hosts.is_first():  # found out now, not eight minutes on
            args.page.parent.mkdir(parents=True, exist_ok=True)
            args.page.touch()
            args.page.read_text()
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
    if hosts.is_first():
        print(text := "\n".join(parts))
        write_block(args.page, "accelerator", text)
        _log.info("Written to %s", args.page)
    hosts.gather()
    agreements = *others.values(), *(row.agreement for row in rows.values())
    return len(rows) == len(names) and all(each and each.holds for each in agreements)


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
            cluster.join(None, None, None)
            is_well = _run(args, Path(scratch), start)
        except (ip.DataError, RunError, ValueError, OSError) as error:
            sys.exit(f"{type(error).__name__}: {error}")
    if not is_well:
        sys.exit(
            "A batch differs from the CPU's, or a config failed or was not reached. The table says which."
        )


if __name__ == "__main__":
    main()
