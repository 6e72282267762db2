"""Checks and times each `:full` config, until the time runs out."""

import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax

from benchmarks.accelerator.agreement import Agreement, of_recipe
from benchmarks.accelerator.inputs import Inputs
from benchmarks.accelerator.steps import Rates, Trial
from input_pipeline.io.packages import MissingPackageError
from input_pipeline.io.resources import usable_cores
from train import hosts, shipped_config
from train.config import config_module, config_names
from train.errors import is_out_of_memory

_MOST_AT_ONCE = 7
_CUT_WHEN_FULL = 4  # halving could take several more compilations

_log = logging.getLogger(__name__)


class Row(NamedTuple):
    name: str
    data: str
    batch_size: int
    agreement: Agreement | None = None
    rates: Rates | None = None
    fault: str = ""


def full_configs() -> list[str]:
    """Returns the names of the variants that are sized for an accelerator, such as "cifar10:full"."""
    return [
        f"{name}:{variant}"
        for name in config_names()
        for variant in config_module(name).VARIANTS
        if variant.startswith("full")
    ]


def rows(
    names: Sequence[str], inputs: Inputs, batch_size: int | None, seconds: float, last_start: float
) -> Iterator[Row]:
    """Compiling takes most of the time, so several configs compile at once, and then are timed alone.

    None starts after `last_start`, on the clock of `time.monotonic`.
    """
    at_once = 1 if jax.process_count() > 1 else min(max(usable_cores() // 2, 1), _MOST_AT_ONCE)
    waiting = [(name, batch_size) for name in names]
    while waiting and hosts.from_first(lambda: time.monotonic() < last_start):
        wave, waiting, started, failed = waiting[:at_once], waiting[at_once:], [], []
        with ThreadPoolExecutor(at_once) as pool:
            for name, size in wave:
                config = shipped_config(name)
                config.batch_size = divisible(size or config.batch_size)
                _log.info("Compiling %s at a batch of %d.", name, config.batch_size)
                with hosts.together():
                    row = Row(name, inputs.feed(config), config.batch_size)
                    try:
                        started.append((row, trial := Trial(config), pool.submit(trial.compile)))
                    except MissingPackageError as error:
                        failed.append(row._replace(fault=str(error)))
        yield from failed
        for row, trial, compiled in started:
            try:
                yield _measured(row, trial, compiled, seconds)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if is_out_of_memory(error) and row.batch_size > jax.device_count():
                    waiting.insert(0, (row.name, max(row.batch_size // _CUT_WHEN_FULL, 1)))
                else:
                    _log.exception("%s failed.", row.name)
                    yield row._replace(fault=str(error) or repr(error))


def _measured(row: Row, trial: Trial, compiled: Future[None], seconds: float) -> Row:
    compiled.result()
    rates = trial.measure(seconds)
    return row._replace(rates=rates, agreement=of_recipe(trial.task.data, trial.data))


def divisible(batch_size: int) -> int:
    return batch_size + -batch_size % jax.device_count()
