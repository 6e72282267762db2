"""Running a list of stages: for one step, or ahead of time for many."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from input_pipeline.execution.lookahead import Lookahead
from input_pipeline.execution.prefetch import Prefetcher
from input_pipeline.execution.reading import batch_fields
from input_pipeline.execution.stage import Runs, Stage
from input_pipeline.io.resources import prefetch_budget
from input_pipeline.orders.order import Sampler
from input_pipeline.sources.source import Source

_BYTES_PER_BURST, _STEPS_PER_BURST = 12 << 20, 128

Call = Callable[[Stage, Any, Any], Any]


class Runner:
    """It keeps no position. `make_sampler` is given the stages that run as rows are planned."""

    def __init__(self, stages: Sequence[Stage], make_sampler: Callable[..., Sampler], source: Source) -> None:
        self.stages, self._source = stages, source
        planning, self._host, self._transfers, self._device = (
            [stage for stage in stages if stage.runs is place] for place in Runs
        )
        self.sampler = make_sampler(stages=planning)

    def make(self, step: int, call: Call = operator.call) -> Any:
        """Each stage after planning is run through `call`, which may time it."""
        (fetched,) = self._fetch(self._host, range(step, step + 1), call)
        return self.finish(fetched, call)

    def prefetcher(self, stop: int | None, num_threads: int | None) -> Prefetcher[Any]:
        """It serves what `finish` takes."""
        # The first stage that minds decides. Otherwise one will do: it gathers faster than any model trains.
        threads = next((stage.threads for stage in self._host if stage.threads), num_threads or 1)
        step_bytes = len(self.sampler.rows) * max(stage.row_bytes for stage in self._host)
        burst = min(_STEPS_PER_BURST, 1 + _BYTES_PER_BURST // (1 + step_bytes))
        if self._source.remotes or any(stage.slow for stage in self._host):
            burst = 1
        steps_in_budget = prefetch_budget() // (
            1 + len(self.sampler.rows) * sum(x.row_bytes for x in self._host)
        )
        burst = max(1, min(burst, steps_in_budget // 2))
        depth = max(1, min(threads + 1, steps_in_budget // burst - 1))  # one more is with the consumer
        threads = min(threads, depth)
        stages = [stage.shared_by(threads) for stage in self._host]
        closers, ahead = [stage.close for stage in stages], None
        if self._source.remotes:
            ahead = Lookahead(self._source, batch_fields(self._source.info), self.sampler, stop)
            closers.append(ahead.close)
        plan = functools.partial(self._plan, stages, ahead)
        return Prefetcher(plan, num_threads=threads, depth=depth, burst=burst, stop=stop, closers=closers)

    def _plan(self, host: Sequence[Stage], ahead: Lookahead | None, steps: range) -> Callable[[], list[Any]]:
        wait = ahead.expect(steps) if ahead else None

        def fetch() -> list[Any]:
            if wait:
                wait()
            return self._fetch(host, steps)

        return fetch

    def finish(self, fetched: Any, call: Call = operator.call) -> Any:
        """For the consumer's thread."""
        for stage in self._device:
            fetched = call(stage, *fetched)
        return fetched

    def _fetch(self, host: Sequence[Stage], steps: range, call: Call = operator.call) -> list[Any]:
        rows, keys = self.sampler.plan(steps)
        for stage in host:
            rows = call(stage, rows, keys)
        shape = len(steps), len(self.sampler.rows)
        by_step = zip(*(x.reshape(*shape, *x.shape[1:]) for x in (keys, *rows.values())), strict=True)
        fetched = [(dict(zip(rows, own, strict=True)), key) for key, *own in by_step]
        for stage in self._transfers:
            fetched = [call(stage, *pair) for pair in fetched]
        return fetched
