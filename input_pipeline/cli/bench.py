"""Times a pipeline's stages one at a time, and then the whole."""

import functools
import statistics
import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import jax

from input_pipeline.cli.arguments import loader_of
from input_pipeline.execution.prefetch import Runner
from input_pipeline.io.resources import usable_cores
from input_pipeline.loading.loader import Loader

_SECONDS, _LEAST_STEPS = 2.0, 4
_ADVICE = {"transform": "On an accelerator it runs there; use loader.raw to fuse it into your step."}


def bench(args: Namespace) -> None:
    """Times each stage of a pipeline, and names the slowest one.

    Each stage is timed alone on one thread, and then the whole pipeline is timed with prefetching. The report
    suggests a fix for the slowest stage. It also says how many images were decoded by a library, which is
    slower than the built-in JPEG decoder.

    By default the pipeline has the crop, flip and `normalize` of the `classification` recipe, or
    `sample_latents` for cached latents. With `--recipe`, it is that recipe's training loader. With
    `FILE.py:NAME`, it is your own loader or recipe, which keeps its own data, batch size and seed.
    """
    loader = loader_of(args)
    settings: dict[str, Any] = {
        "seed": loader.seed,
        "transform": loader.transform,
        "sharding": loader.sharding,
        "order": loader.order,
    }
    runner = Loader(loader.source, loader.batch_size, num_threads=1, **settings).runner()
    stages, rate = _stage_seconds(runner), _prefetched_rate(loader)
    print(f"{loader.source.info.name}, batch {loader.batch_size}, {loader.transform}")
    print(f"{usable_cores()} core(s), {jax.local_device_count()} x {jax.devices()[0].device_kind}\n")
    print(f"{'Stage, alone on one thread':<28}{'ms per batch':>12}{'images per second':>20}")
    for stage, seconds in stages.items():
        print(f"{stage:<28}{1000 * seconds:>12.3f}{loader.batch_size / seconds:>20,.0f}")
    print(f"{'all, prefetched':<28}{1000 * loader.batch_size / rate:>12.3f}{rate:>20,.0f}\n")
    slowest = max(stages, key=stages.__getitem__)
    advice = _ADVICE | {operation.name: operation.advice for operation in runner.host.operations}
    print(f"The slowest stage is '{slowest}'. {advice.get(slowest, 'Use larger batches.')}")
    for remark in filter(None, (operation.remark() for operation in runner.host.operations)):
        print(remark)


def _stage_seconds(runner: Runner) -> dict[str, float]:
    """Returns each stage's time for one batch."""
    steps: list[dict[str, float]] = []

    def timed(name: str, function: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        result = jax.block_until_ready(function())
        steps[-1][name] = steps[-1].get(name, 0) + time.perf_counter() - start
        return result

    runner.make(0)  # This compiles.
    end = time.perf_counter() + _SECONDS
    while len(steps) < _LEAST_STEPS or time.perf_counter() < end:
        step = len(steps)
        steps.append({})
        timed("plan", functools.partial(runner.sampler.plan, range(step, step + 1)))
        runner.make(step, timed)
    seconds = {name: statistics.median(step[name] for step in steps) for name in steps[0]}
    return seconds | {"plan": statistics.mean(step["plan"] for step in steps)}  # Steps are planned in blocks.


def _prefetched_rate(loader: Loader) -> float:
    with loader.iterate() as batches:
        for seconds in (_SECONDS / 4, _SECONDS):  # The first round warms up.
            count, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds or count < _LEAST_STEPS:
                jax.block_until_ready(next(batches))
                count += 1
    return count * loader.batch_size / elapsed
