"""Timing a pipeline's stages one at a time, and then the whole."""

import collections
import statistics
import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import jax

from input_pipeline.cli.arguments import loader_of
from input_pipeline.execution.runner import Runner
from input_pipeline.execution.stage import Stage
from input_pipeline.io.resources import usable_cores
from input_pipeline.loading.loader import Loader, runner_of

_SECONDS, _LEAST_STEPS = 2.0, 4


def bench(args: Namespace) -> None:
    """time a pipeline stage by stage, and name the slowest stage"""
    loader = loader_of(args)
    runner = runner_of(loader, num_threads=1)
    stages, rate = _stage_seconds(runner), _prefetched_rate(loader)
    print(f"{loader.source.info.name}, batch {loader.batch_size}, {loader.transform}")
    print(f"{usable_cores()} core(s), {jax.local_device_count()} x {jax.devices()[0].device_kind}\n")
    print(f"{'Stage, alone on one thread':<28}{'ms a batch':>12}{'images a second':>18}")
    for stage, seconds in stages.items():
        print(f"{stage:<28}{1000 * seconds:>12.3f}{loader.batch_size / seconds:>18,.0f}")
    print(f"{'all, prefetched':<28}{1000 * loader.batch_size / rate:>12.3f}{rate:>18,.0f}\n")
    slowest = max(stages, key=stages.__getitem__)
    advice = next((stage.advice for stage in runner.stages if stage.name == slowest), Stage.advice)
    print(f"The slowest stage is '{slowest}'. {advice}")
    for remark in filter(None, (stage.remark() for stage in runner.stages)):
        print(remark)


def _stage_seconds(runner: Runner) -> dict[str, float]:
    times = collections.defaultdict(list)

    def timed(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        start = time.perf_counter()
        result = jax.block_until_ready(function(*arguments))
        times[name].append(time.perf_counter() - start)
        return result

    def alone(stage: Stage, rows: Any, keys: Any) -> Any:
        return timed(stage.name, stage, rows, keys)

    runner.make(0)  # compiles
    step, end = 0, time.perf_counter() + _SECONDS
    while step < _LEAST_STEPS or time.perf_counter() < end:
        timed("plan", runner.sampler.plan, range(step, step + 1))
        runner.make(step, alone)
        step += 1
    # Steps are planned in blocks, so there the mean is what counts.
    return {k: (statistics.mean if k == "plan" else statistics.median)(v) for k, v in times.items()}


def _prefetched_rate(loader: Loader) -> float:
    with loader.iterate() as batches:
        for seconds in (_SECONDS / 4, _SECONDS):  # the first round warms up
            count, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds or count < _LEAST_STEPS:
                jax.block_until_ready(next(batches))
                count += 1
    return count * loader.batch_size / elapsed
