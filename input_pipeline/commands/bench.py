"""Timing a pipeline's stages one at a time, and then the whole."""

import collections
import itertools
import statistics
import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import jax

from input_pipeline.base.parallel import usable_cores
from input_pipeline.commands.targets import loader_of
from input_pipeline.execution.runner import BatchMaker
from input_pipeline.loading.loader import Loader
from input_pipeline.transforms.rng import Draws

_SECONDS, _LEAST_STEPS = 2.0, 4
_ADVICE = {
    "plan": "Use larger batches.",
    "read": "Put the cache on a faster disk. For as_source, raise num_threads or use source.save.",
    "decode and crop": "Store the photos smaller with store_size=256, or use more cores.",
    "transfer": "Use larger batches.",
    "transform": "On an accelerator it runs there; use loader.raw to fuse it into your step.",
}


def bench(args: Namespace) -> None:
    """time a pipeline stage by stage, and name the slowest stage"""
    loader = loader_of(args)
    stages, rate = _stage_seconds(loader._maker), _prefetched_rate(loader)
    print(f"{loader.source.info.name}, batch {loader.batch_size}, {loader.transform}")
    print(f"{usable_cores()} core(s), {jax.local_device_count()} x {jax.devices()[0].device_kind}\n")
    print(f"{'Stage, alone on one thread':<28}{'ms a batch':>12}{'images a second':>18}")
    for stage, seconds in stages.items():
        print(f"{stage:<28}{1000 * seconds:>12.3f}{loader.batch_size / seconds:>18,.0f}")
    print(f"{'all, prefetched':<28}{1000 * loader.batch_size / rate:>12.3f}{rate:>18,.0f}\n")
    slowest = max(stages, key=stages.__getitem__)
    print(f"The slowest stage is '{slowest}'. {_ADVICE[slowest]}")


def _stage_seconds(maker: BatchMaker) -> dict[str, float]:
    times, reader = collections.defaultdict(list), maker.reader

    def timed(stage: str, function: Callable[..., Any], *arguments: Any) -> Any:
        start = time.perf_counter()
        result = jax.block_until_ready(function(*arguments))
        times[stage].append(time.perf_counter() - start)
        return result

    maker.make(0)  # compiles
    end = time.perf_counter() + _SECONDS
    for step in itertools.takewhile(
        lambda step: step < _LEAST_STEPS or time.perf_counter() < end, itertools.count()
    ):
        plan = timed("plan", maker.sampler.plan, range(step, step + 1))
        rows = timed("read", reader.gather, plan)
        rows = timed("decode and crop", reader.decode, rows, plan, 1)
        if maker.program:
            timed(
                "transfer",
                maker.placement.put_batches,
                timed("transform", maker.program, rows, plan, 1),
                1,
            )
        else:
            timed(
                "transform",
                maker.jitted,
                *timed("transfer", maker.placement.put, (rows, Draws(plan.draws, reader.steps_done))),
            )
    if not maker.source.info.encoded:
        del times["decode and crop"]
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
