"""Checks that this machine's devices make the CPU's batches, and times each :full config on them.

It downloads nothing. On a CPU the batches are smaller. It fails unless all configs run and agree.

With --compile-for, it needs no GPU. It compiles each config's train step, and runs nothing.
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
    parser = argparse.ArgumentParser("python -m benchmarks.accelerator", description=__doc__)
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
