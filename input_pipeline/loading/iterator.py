"""A prefetching cursor over a stream of batches."""

import functools
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from input_pipeline.base import buckets
from input_pipeline.base.folders import StrPath
from input_pipeline.base.prefetch import Prefetcher
from input_pipeline.execution.device import OnDevice
from input_pipeline.execution.runner import Runner
from input_pipeline.loading import position
from input_pipeline.loading.maker import BatchMaker


@jax.jit
def _stacked(*elements: Any) -> Any:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *elements)


class BatchIterator(Iterator[Any]):
    """What `Loader.iterate` returns. It has the interface of `clu.data.DatasetIterator`.

    Its threads start with the first batch, and end when it is exhausted, closed or dropped.
    """

    def __init__(
        self, maker: BatchMaker, start: int, stop: int | None, raw: bool, stack: int | None = None
    ) -> None:
        self._maker, self._start, self._stop, self._raw, self._stack = maker, start, stop, raw, stack
        self._step = start
        self._closed = False
        self._runner: Runner
        self._prefetcher: Prefetcher[Any] | None = None

    def __next__(self) -> Any:
        if self._closed or (self._stop is not None and self._step >= self._stop):
            self._stop_threads()
            raise StopIteration
        try:
            if self._prefetcher is None:  # once, as a small batch would feel even the look at the mesh
                self._runner = self._maker.runner(raw=self._raw)
                self._prefetcher = self._runner.prefetcher(self._stop, self._maker.num_threads)
            if self._stack is None:
                count, element = 1, self._runner.finish(self._prefetcher.get(self._step))
            else:
                steps = range(self._step, self._stop or sys.maxsize)[: self._stack]
                batches = [self._runner.finish(self._prefetcher.get(step)) for step in steps]
                count, element = len(batches), _stacked(*batches)
        except BaseException as error:
            self._stop_threads()  # the traceback may keep this iterator alive for long
            if isinstance(error, StopIteration):  # it would end the user's loop in silence
                raise RuntimeError(f"Reading step {self._step} raised StopIteration.") from error
            raise
        self._step += count
        return element

    def get_state(self) -> dict[str, Any]:
        """The position after the batches consumed so far, ready for `json.dump`."""
        return position.describe(self._maker, self._step)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Moves to a saved position in constant time. Refuses one from another stream."""
        self._step = position.saved_step(self._maker, state)
        self._closed = False

    def close(self) -> None:
        """Ends the threads and the iteration. The position can still be read."""
        self._closed = True
        self._stop_threads()

    def _stop_threads(self) -> None:
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher is not None:
            prefetcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @functools.cached_property
    def element_spec(self) -> Any:
        """A batch with a `jax.ShapeDtypeStruct` in place of each array."""
        maker = self._maker
        finish = (lambda *raw: raw) if self._raw else OnDevice(maker.transform, maker.placement).jitted
        spec = jax.eval_shape(finish, *maker.make(0, raw=True))
        return spec if self._stack is None else jax.eval_shape(_stacked, *[spec] * self._stack)

    def reset(self) -> None:
        """Goes back to the step that this iterator started at."""
        self._step, self._closed = self._start, False

    def save(self, filename: StrPath) -> None:
        """Writes the position to a JSON file, whole or not at all."""
        buckets.write_file(buckets.local_path(filename), json.dumps(self.get_state()).encode())

    def restore(self, filename: StrPath) -> None:
        """Moves to the position that `save` wrote."""
        path = buckets.local_path(filename)
        if buckets.address_of(path) and not buckets.fetch_file(path):
            raise FileNotFoundError(f"There is no file {filename}.")
        try:
            state = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{filename} is not a saved position: {error}.") from None
        self.set_state(state)
