"""What training and evaluation share: checked settings, and the stages that follow from them."""

import functools
from typing import Any

from jax.sharding import Sharding

from input_pipeline.base.errors import whole_number
from input_pipeline.execution.cutting import cut_stages
from input_pipeline.execution.placement import Placement
from input_pipeline.execution.runner import Runner
from input_pipeline.orders.order import Order, Stream, one_pass
from input_pipeline.orders.sampler import Sampler
from input_pipeline.sources.source import Source
from input_pipeline.transforms.base import Transform, chain


class BatchMaker:
    """It keeps no position."""

    def __init__(
        self,
        source: Source,
        batch_size: int,
        seed: int,
        transform: Transform | None,
        sharding: Sharding | None,
        num_threads: int | None,
        order: Order,
    ) -> None:
        if not isinstance(source, Source):
            raise ValueError(
                f"Expected a source, not a {type(source).__name__}. Make one with load(name, split=...), "
                "from_arrays(dict) or as_source(object)."
            )
        self.source, self.order = source, order
        self.batch_size = whole_number("batch_size", batch_size, least=1)
        self.seed = whole_number("seed", seed)
        self.transform = chain() if transform is None else transform
        chain(self.transform)  # refuses what is no transform
        self.num_threads = None if num_threads is None else whole_number("num_threads", num_threads, least=1)
        self.placement = Placement(sharding, self.batch_size)
        self._runners: dict[bool, Runner] = {}
        self.runner(raw=True)  # refuses now a chain that some photo would not fit

    def __getstate__(self) -> dict[str, Any]:
        """The process that it reaches cuts the stages afresh, for its own devices."""
        return {**vars(self), "_runners": {}}

    def runner(self, *, raw: bool = False) -> Runner:
        if raw not in self._runners:
            training, stream = self.order != one_pass(), Stream(self.source, self.batch_size, self.seed)
            work = self.source, self.transform, self.placement, self.num_threads
            sampler = functools.partial(Sampler, self.order, stream, self.placement.rows, training=training)
            self._runners[raw] = Runner(cut_stages(*work, raw=raw, padded=not training), sampler)
        return self._runners[raw]

    def make(self, step: int, *, raw: bool = False) -> Any:
        return self.runner(raw=raw).make(whole_number("step", step))
