"""What training and evaluation share: checked settings, and the stages that follow from them."""

import functools
from typing import Any

from jax.sharding import Mesh, Sharding

from input_pipeline.execution.cutting import Work, checked_work, cut_stages
from input_pipeline.execution.placement import Placement, users_mesh
from input_pipeline.execution.runner import Runner
from input_pipeline.orders.order import Fitted, Order, Sampler, Stream, one_pass
from input_pipeline.schema import whole_number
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
        placement = Placement(sharding, self.batch_size)
        self._given = None if sharding is None else placement
        self._by_mesh: dict[Mesh | None, Placement] = {users_mesh(): placement}
        self._runners: dict[tuple[Placement, bool], Runner] = {}
        self._work: Work | None = None
        self._fitted: Fitted | None = None
        self.runner(raw=True)  # refuses now a chain or an order that does not fit the source

    def __getstate__(self) -> dict[str, Any]:
        """The process that it reaches cuts the stages afresh, for its own devices."""
        return {**vars(self), "_by_mesh": {}, "_runners": {}, "_work": None, "_fitted": None}

    @property
    def placement(self) -> Placement:
        """With no sharding given, it follows the mesh that is set now."""
        if self._given:
            return self._given
        if (mesh := users_mesh()) not in self._by_mesh:
            self._by_mesh[mesh] = Placement(None, self.batch_size)
        return self._by_mesh[mesh]

    def runner(self, *, raw: bool = False) -> Runner:
        if (key := (placement := self.placement, raw)) not in self._runners:
            training, stream = self.order != one_pass(), Stream(self.source, self.batch_size, self.seed)
            settings = self.source, self.transform, self.batch_size, self.num_threads
            self._work = self._work or checked_work(*settings, padded=not training)
            self._fitted = self._fitted or self.order.fitted(stream)
            sampler = functools.partial(
                Sampler, self.order, stream, placement.rows, training=training, fitted=self._fitted
            )
            self._runners[key] = Runner(cut_stages(self._work, placement, raw=raw), sampler, self.source)
        return self._runners[key]

    def make(self, step: int, *, raw: bool = False) -> Any:
        return self.runner(raw=raw).make(whole_number("step", step))
