"""Compiles each config's train step for H100s that are not there, and tabulates what XLA made of it."""

import dataclasses
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

import input_pipeline as ip
from benchmarks.accelerator import gpu_compiler, programs
from benchmarks.accelerator.inputs import Inputs
from benchmarks.accelerator.programs import Program
from benchmarks.accelerator.steps import open_untrained_task
from benchmarks.accelerator.tables import failure
from train import hosts, shipped_config, stepping
from train.learner import Learner
from train.tasks.base import Task

DEVICE_COUNTS = (1, 8)
MEMORY = 80 * 10**9
_JAX_MEMORY = int(0.75 * gpu_compiler.H100["device_memory_size"])  # This is what JAX takes by default.

_log = logging.getLogger(__name__)


class Compiled(NamedTuple):
    """One config on some devices.

    Attributes:
        data_bytes: The data that each device holds, or None if the host makes the batches.
        peak_bytes: The memory that the step needs on each device, with the state and the data.
        seconds: How long tracing and compiling the step took.
        step: The train step.
        transform: What the devices do to make a batch, compiled by itself.
    """

    data_bytes: int | None
    peak_bytes: int
    seconds: float
    step: Program
    transform: Program


class Row(NamedTuple):
    name: str
    devices: int
    batch_size: int
    compiled: Compiled | None
    fault: str = ""

    @property
    def fits(self) -> bool:
        return self.compiled is not None and self.compiled.peak_bytes <= MEMORY

    @property
    def loops_over_examples(self) -> bool:
        """Whether the transform has a loop that may turn as often as a device has rows."""
        loops = self.compiled.transform.loops if self.compiled else []
        return any(trips is None or trips >= self.batch_size // self.devices for trips in loops)

    @property
    def passes(self) -> bool:
        """A config that is sized for many devices need not fit one."""
        may_be_too_large = self.devices < max(DEVICE_COUNTS) and self.compiled is not None
        return (self.fits or may_be_too_large) and not self.loops_over_examples


def rows(names: Sequence[str], inputs: Inputs) -> Iterator[Row]:
    """Compiles each of these configs, such as "cifar10:full", for each number of devices."""
    for name in names:
        config = shipped_config(name)
        wanted = config.generator.size if config.dataset.startswith("generated_") else None
        inputs.feed(config)
        task = open_untrained_task(config)
        data = stepping.describe_device_data(task)
        if data and wanted:  # Only a few puzzles were generated.
            data = _with_more_examples(data, wanted / config.generator.size)
        for count in DEVICE_COUNTS:
            _log.info("Compiling %s for %d H100(s).", name, count)
            on_h100s = jax.NamedSharding(gpu_compiler.h100_mesh(count), jax.P())
            try:
                with mock.patch.object(hosts, "replicated", return_value=on_h100s):
                    compiled = _compile(task, data)
                    if data and not stepping.has_room(_JAX_MEMORY, data.nbytes, compiled.peak_bytes):
                        compiled = _compile(task, None)
                row = Row(name, count, config.batch_size, compiled)
            except jax.errors.JaxRuntimeError as error:
                _log.exception("%s failed.", name)
                row = Row(name, count, config.batch_size, None, str(error))
            _log.info("%s", _line(row))
            yield row
        jax.clear_caches()


def _with_more_examples(data: ip.DeviceData, factor: float) -> ip.DeviceData:
    columns = {
        name: column.update(shape=(round(factor * column.shape[0]), column.shape[1]))
        for name, column in data.columns.items()
    }
    return dataclasses.replace(data, columns=columns)


def _compile(task: Task, data: ip.DeviceData | None) -> Compiled:
    """Compiles what the train loop would, on the devices of `hosts.replicated`."""
    loader, by_rows, replicated = task.data.train, hosts.by_rows(), hosts.replicated()
    stop_flags = jax.ShapeDtypeStruct((by_rows.mesh.size,), np.int32, sharding=by_rows)
    learner = Learner(task)
    if data:
        data = _placed(dataclasses.replace(data, spec=data.spec._replace(sharding=by_rows)), replicated)
        plan = jax.eval_shape(lambda data: data.plan([0]).at(0), data)
        step, arguments = learner.train_steps, (data, jax.ShapeDtypeStruct((), np.int32, sharding=replicated))
        transform = _for_cuda(jax.jit(ip.DeviceData.gather), data, _placed(plan, replicated))
    else:
        step, arguments = learner.train_step, _placed(loader.iterate(raw=True).element_spec, by_rows)
        transform = _for_cuda(jax.jit(loader.transform.__call__, out_shardings=by_rows), *arguments)
    state = learner.initial_state.eval_shape()
    start = time.perf_counter()
    compiled = _for_cuda(step, state, *arguments, stop_flags)
    return Compiled(
        data.nbytes if data else None,
        stepping.peak_memory(compiled),
        time.perf_counter() - start,
        programs.parse(compiled.as_text()),
        programs.parse(transform.as_text()),
    )


def _placed(tree: Any, sharding: jax.sharding.Sharding) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree)


def _for_cuda(jitted: Any, *arguments: Any) -> Any:
    return jitted.trace(*arguments).lower(lowering_platforms=("cuda",)).compile()


def table(all_rows: Sequence[Row]) -> str:
    """Returns the rows as Markdown."""
    lines = [
        f"**Compiled for the H100, and not run.** JAX {jax.__version__}; sizes are for each device.",
        "",
        "| Config | Devices | Batch | Data, GB | Peak memory, GB | Compile time, s | Collectives in a step "
        "| Input's kernels | Input's loops |",
        "|---|--:|--:|--:|--:|--:|---|--:|--:|",
    ]
    return "\n".join([*lines, *map(_line, all_rows)]) + "\n"


def _line(row: Row) -> str:
    cells = [f"`{row.name}`", str(row.devices), f"{row.batch_size:,}"]
    if row.compiled is None:
        return f"| {' | '.join([*cells, failure(row.fault), *[''] * 5])} |"
    data_bytes, peak_bytes, seconds, step, transform = row.compiled
    peak = f"{peak_bytes / 1e9:,.1f}"
    kinds = ", ".join(f"{count} {kind}" for kind, count in step.collectives.items())
    loops = str(len(transform.loops))
    cells += [
        "on the host" if data_bytes is None else f"{data_bytes / 1e9:.2f}",
        peak if row.fits else f"**{peak}, too much**",
        f"{seconds:.0f}",
        f"{kinds} ({step.collective_bytes / 1e6:,.1f} MB)" if kinds else "none",
        str(transform.kernels),
        f"**{loops}, over examples**" if row.loops_over_examples else loops,
    ]
    return f"| {' | '.join(cells)} |"
