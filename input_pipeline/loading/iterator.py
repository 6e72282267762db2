"""A prefetching cursor over a stream of batches."""

import functools
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from input_pipeline.execution.device import OnDevice
from input_pipeline.execution.prefetch import Prefetcher
from input_pipeline.execution.runner import Runner
from input_pipeline.io import buckets
from input_pipeline.io.files import StrPath
from input_pipeline.loading.maker import BatchMaker
from input_pipeline.orders.order import Order, shuffled, unshuffled
from input_pipeline.schema import whole_number

# The saved position: one step number, and enough about its stream to refuse another's.


FORMAT_VERSION = 1
_DEFAULT = "the default or shuffle=False"
_MEANINGS = {"size": "size (of the source)", "digest": "digest (of the data, split and order)"}


class OtherStreamError(ValueError):
    """A position that was saved from another stream. `fault` says how they differ, and gives no advice."""

    @property
    def fault(self) -> str:
        return self.args[0]

    def __str__(self) -> str:
        return " ".join(self.args)


def describe(maker: BatchMaker, step: int) -> dict[str, Any]:
    """The orders of release 0.1 go unnamed, as they did there."""
    is_named = maker.order not in (shuffled(), unshuffled())
    return _compared(maker, step) | ({"order": maker.order.name} if is_named else {})


def _compared(maker: BatchMaker, step: int) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "step": step,
        "seed": maker.seed,
        "batch_size": maker.batch_size,
        "size": len(maker.source),
        "digest": maker.order.digest(maker.source.digest),
    }


def saved_step(maker: BatchMaker, state: Mapping[str, Any]) -> int:
    """The step that `state` holds, provided that it was saved from `maker`'s stream."""
    ours = _compared(maker, step=0)
    if isinstance(state, Mapping) and state.get("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise ValueError(
            f"The position has format version {state['version']!r}, but this release reads version "
            f"{FORMAT_VERSION}. Upgrade flax-input-pipeline."
        )
    if not isinstance(state, Mapping) or not ours.keys() <= state.keys():
        raise ValueError(f"That is not a saved position. Pass get_state()'s dict of {', '.join(ours)}.")
    differences = [
        f"{_MEANINGS.get(key, key)} was {state[key]!r} and is now {value!r}"
        for key, value in ours.items()
        if key != "step" and state[key] != value
    ]
    if differences:
        orders = state.get("order", _DEFAULT), describe(maker, 0).get("order", _DEFAULT)
        if state["digest"] != ours["digest"] and orders[0] != orders[1]:
            differences.insert(0, "order was {} and is now {}".format(*orders))
        fault = f"The position was saved from another stream: {'; '.join(differences)}."
        raise OtherStreamError(fault, _advice(state, ours, maker.order))
    return whole_number("The saved step", state["step"])


def _advice(saved: Mapping[str, Any], ours: Mapping[str, Any], order: Order) -> str:
    """Most orders are the same at any batch size, so a place in one carries over, but a step does not."""
    same_order = not order.depends_on_batch_size and all(
        saved[key] == ours[key] for key in ("seed", "size", "digest")
    )
    if not (same_order and all(isinstance(saved[key], int) for key in ("step", "batch_size"))):
        return "Build the loader as it was. This one's order is another, so no step of it goes on from there."
    step, repeated = divmod(saved["step"] * saved["batch_size"], ours["batch_size"])
    cost = f", which repeats the last {repeated:,} example(s)" if repeated else ""
    return f"Build the loader as it was, or go on from the same example with iterate(start={step}){cost}."


# A prefetching cursor over a stream of batches.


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
        return describe(self._maker, self._step)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Moves to a saved position in constant time. Refuses one from another stream."""
        self._step = saved_step(self._maker, state)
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
