"""From a step to a batch: plan the rows, read them, put them on devices, transform them."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from input_pipeline.base.errors import whole_number
from input_pipeline.base.parallel import usable_cores
from input_pipeline.base.prefetch import Prefetcher
from input_pipeline.execution.fused.stages import Program, fuse
from input_pipeline.execution.placement import Placement
from input_pipeline.execution.reading import Reader
from input_pipeline.orders.sampler import EvalSampler, Sampler, TrainSampler
from input_pipeline.sources.source import Source
from input_pipeline.transforms.base import Batch, Transform, chain
from input_pipeline.transforms.rng import Draws

RawBatch = tuple[Batch, Draws]

_BYTES_PER_BURST, _STEPS_PER_BURST = 12 << 20, 32
_MOST_FUSED_THREADS = 4  # more would wait on memory and on the interpreter


class BatchMaker:
    """The part that training and evaluation share. It keeps no position."""

    def __init__(
        self,
        source: Source,
        batch_size: int,
        seed: int,
        transform: Transform | None,
        sharding: Sharding | None,
        num_threads: int | None,
        *,
        training: bool,
        shuffle: bool,
    ) -> None:
        if not isinstance(source, Source):
            raise ValueError(
                f"Expected a source, not a {type(source).__name__}. Make one with load(name, split=...), "
                "from_arrays(dict) or as_source(object)."
            )
        self.source, self.shuffle = source, shuffle
        self.batch_size = whole_number("batch_size", batch_size, least=1)
        self.seed = whole_number("seed", seed)
        self.transform = chain() if transform is None else chain(transform)
        self._threads = None if num_threads is None else whole_number("num_threads", num_threads, least=1)
        self.placement = Placement(sharding, self.batch_size)
        stream = len(source), self.batch_size, self.seed, self.placement.rows
        self._sampler = TrainSampler(*stream, shuffle) if training else EvalSampler(*stream)
        self.reader = Reader(source, self.transform, padded=not training)
        self.jitted = jax.jit(self.transform.__call__, out_shardings=self.placement.sharding)

    @functools.cached_property
    def program(self) -> Program | None:
        if not self.placement.is_one_cpu:
            return None
        return fuse(self.transform, self.reader.steps_done, self.reader.layout)

    @functools.cached_property
    def sampler(self) -> Sampler:
        """The one for transformed batches."""
        return (
            dataclasses.replace(self._sampler, derive=self.program.geometry)
            if self.program
            else self._sampler
        )

    def make(self, step: int, *, raw: bool = False) -> Any:
        step = whole_number("step", step)
        (fetched,) = self._fetch(range(step, step + 1), raw, self._threads or usable_cores())
        return self.finish(fetched, raw)

    def prefetcher(self, stop: int | None, raw: bool) -> Prefetcher[Any]:
        """It serves what `finish` takes."""
        info, program = self.source.info, None if raw else self.program
        cores = self._threads or usable_cores()
        if info.in_place:  # a user's own object may not be thread-safe
            threads = self._threads or 1
        elif info.encoded:  # threads share each batch's photos; a second batch fills the gaps
            threads = min(cores, 2)
        else:  # one thread gathers faster than any model trains
            threads = self._threads or (min(cores, _MOST_FUSED_THREADS) if program else 1)
        step_bytes = len(self.placement.rows) * (program.row_bytes if program else self.reader.row_bytes)
        burst = (
            1
            if info.encoded or info.in_place
            else min(_STEPS_PER_BURST, 1 + _BYTES_PER_BURST // (1 + step_bytes))
        )
        fetch = functools.partial(self._fetch, raw=raw, decoding_threads=math.ceil(cores / threads))
        return Prefetcher(fetch, num_threads=threads, burst=burst, stop=stop)

    def finish(self, fetched: Any, raw: bool) -> Any:
        """For the consumer's thread: processes must launch computations in the same order."""
        return fetched if raw or self.program else self.jitted(*fetched)

    def _fetch(self, steps: range, raw: bool, decoding_threads: int) -> Sequence[Any]:
        plan, program = (self._sampler if raw else self.sampler).plan(steps), None if raw else self.program
        rows = self.reader.gather(plan, leave_images=bool(program and program.makes_images))
        rows = self.reader.decode(rows, plan, decoding_threads)
        if program:
            return self.placement.put_batches(program(rows, plan, len(steps)), len(steps))
        draws = (Draws(keys, self.reader.steps_done) for keys in np.split(plan.draws, len(steps)))
        pairs = zip(_by_step(rows, len(steps)), draws, strict=True)
        # On one CPU device, `jit` takes NumPy rows faster than we can put them.
        return list(pairs if self.placement.is_one_cpu and not raw else map(self.placement.put, pairs))


def _by_step(rows: dict[str, np.ndarray], count: int) -> list[dict[str, np.ndarray]]:
    stacks = (values.reshape(count, len(values) // count, *values.shape[1:]) for values in rows.values())
    return [dict(zip(rows, values, strict=True)) for values in zip(*stacks, strict=True)]
