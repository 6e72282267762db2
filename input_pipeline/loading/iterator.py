"""A saved position is a JSON object that holds one step number, and identifies the stream that it belongs to.

`BatchIterator.get_state` returns it, and `BatchIterator.save` writes it to a file. It is valid on any number
of devices or hosts.

```json
{"version": 1, "step": 780, "seed": 0, "batch_size": 256, "size": 45000, "digest": "9f2c...",
 "class_names": "5d1e...", "pixel_range": null}
```

| Key | Value |
|---|---|
| `version` | 1 |
| `step` | The first step that has not been consumed yet |
| `seed`, `batch_size` | The loader's seed and global batch size |
| `size` | The number of examples in the source |
| `digest` | A hash of the source's content, its selection and the order. It does not cover the transform |
| `order` | The order's name, for error messages. It is absent for the default order and `shuffle=False` |
| `class_names` | A hash of every field's class names |
| `pixel_range` | The source's `pixel_range`, or null |
| `labels` | A hash of the labels. It is present only for an `as_source` object, or a saved copy of one |

`class_names`, `pixel_range` and `labels` are optional, and releases 0.1 and 0.2 did not write them. Each is
compared only if both the position and the stream have it.
"""

import copy
import functools
import json
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp

from input_pipeline.execution.prefetch import Prefetcher, Runner
from input_pipeline.hashing import digest_of
from input_pipeline.io.paths import PathOrAddress, as_path, read_file, write_file
from input_pipeline.orders.order import Order, shuffled, unshuffled
from input_pipeline.schema import whole_number

if TYPE_CHECKING:
    from input_pipeline.loading.loader import Batches

FORMAT_VERSION = 1
_UNNAMED_ORDER = "the default or shuffle=False"
_KEY_MEANINGS = {
    "size": "size (of the source)",
    "digest": "digest (of the data, split and order)",
    "class_names": "class_names (a hash of them)",
    "labels": "labels (a hash of them)",
}
_OPTIONAL_KEYS = {"class_names", "pixel_range", "labels"}  # Earlier releases did not save these.
_HASH_LENGTH = 16


class OtherStreamError(ValueError):
    """The `ValueError` that is raised for a position that was saved from a different stream."""

    @property
    def fault(self) -> str:
        """The part of the message that says how the streams differ, without the advice that follows it."""
        return self.args[0]

    def __str__(self) -> str:
        return " ".join(self.args)


class BatchIterator(Iterator[Any]):
    """An iterator that prefetches batches, and can save and restore its position.

    `Loader.iterate` and `Loader.epoch` return one. It is a context manager, and it has the interface of
    `clu.data.DatasetIterator`.

    Its threads start with the first batch, and end when the iterator is exhausted, closed or
    garbage-collected. An error in one of them is raised at the step that caused it, and calling `next` again
    retries that step. If several of your threads share the iterator, each batch goes to exactly one of them.

    Example:
        with loader.iterate() as batches:
            next(batches)
            state = batches.get_state()

        resumed = loader.iterate()
        resumed.set_state(state)  # The next batch is that of step 1.
    """

    def __init__(
        self, batches: "Batches", start: int, stop: int | None, raw: bool, stack: int | None = None
    ) -> None:
        self._batches, self._start, self._stop, self._raw, self._stack = batches, start, stop, raw, stack
        self._step = start
        self._is_closed = False
        self._lock = threading.Lock()
        self._runner: Runner
        self._prefetcher: Prefetcher | None = None

    def __next__(self) -> Any:
        with self._lock:
            if self._is_closed or (self._stop is not None and self._step >= self._stop):
                self._stop_threads()
                raise StopIteration
            try:
                return self._take()
            except BaseException as error:
                self._stop_threads()  # The traceback may keep this iterator alive for long.
                if isinstance(error, StopIteration):  # It would end the user's loop in silence.
                    raise RuntimeError(f"Reading step {self._step} raised StopIteration.") from error
                raise

    def _take(self) -> Any:
        if self._prefetcher is None:  # The runner is looked up once, as a small batch would feel the cost.
            self._runner = self._batches.runner(raw=self._raw)
            self._prefetcher = self._runner.prefetcher(self._stop)
        finish, get = self._runner.device.finish, self._prefetcher.get
        if self._stack is None:
            element = finish(get(self._step))
            self._step += 1
            return element
        steps = range(self._step, self._stop or sys.maxsize)[: self._stack]
        element = _stack_batches(*(finish(get(step)) for step in steps))
        self._step += len(steps)
        return element

    def get_state(self) -> dict[str, Any]:
        """Returns the current position, as a dict that can be written as JSON.

        The position counts the batches that have been consumed, and not those that have only been prefetched.
        """
        return copy.deepcopy(self._stream) | {"step": self._step}

    @functools.cached_property
    def _stream(self) -> dict[str, Any]:
        """The position at step 0. Working it out reads a user's object, which may not be thread-safe."""
        if not self._batches.source.info.is_user_object:
            return _position(self._batches)
        with self._lock:
            self._stop_threads()
            return _position(self._batches)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Moves to a saved position, in constant time. This also reopens a closed iterator.

        The position must come from a loader with the same seed, batch size, order, data, split, class names
        and `pixel_range`. The transform and the number of devices or hosts may differ.

        Every built-in order except `blocks` is independent of the batch size. So if only the batch size has
        changed, the error gives the `iterate(start=...)` call that continues from the same example.

        Args:
            state: A dict from `get_state`.

        Raises:
            ValueError: If the position is damaged, or has a newer format. If it was saved from a different
                stream, the error is an `ip.support.OtherStreamError`.
        """
        self._step = _saved_step(self._stream, self._batches.order, state)
        self._is_closed = False

    def close(self) -> None:
        """Stops the threads and ends the iteration. `get_state` still works afterwards."""
        self._is_closed = True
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
        """The structure of one element, with a `jax.ShapeDtypeStruct` in place of each array."""
        runner = self._batches.runner(raw=True)
        spec = jax.eval_shape((lambda *pair: pair) if self._raw else runner.device.jitted, *runner.make(0))
        return spec if self._stack is None else jax.eval_shape(_stack_batches, *[spec] * self._stack)

    def reset(self) -> None:
        """Moves back to the step that this iterator started at."""
        self._step, self._is_closed = self._start, False

    def save(self, filename: PathOrAddress) -> None:
        """Writes the current position to a JSON file, atomically.

        Args:
            filename: A local path, or an address in a bucket.
        """
        write_file(as_path(filename), json.dumps(self.get_state()).encode())

    def restore(self, filename: PathOrAddress) -> None:
        """Moves to the position in a file that `save` wrote.

        Args:
            filename: A local path, or an address in a bucket.

        Raises:
            FileNotFoundError: If there is no such file.
            ValueError: As `set_state` does.
        """
        content = read_file(as_path(filename))
        if content is None:
            raise FileNotFoundError(f"There is no file {filename}.")
        try:
            state = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{filename} is not a saved position: {error}.") from None
        self.set_state(state)


@jax.jit
def _stack_batches(*elements: Any) -> Any:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *elements)


def _position(batches: "Batches") -> dict[str, Any]:
    """Returns the position at step 0. It names the order, unless that is `shuffled` or `unshuffled`."""
    source = batches.source
    info = source.info
    position = {
        "version": FORMAT_VERSION,
        "step": 0,
        "seed": batches.seed,
        "batch_size": batches.batch_size,
        "size": len(source),
        "digest": batches.order.digest(source.digest),
        "class_names": digest_of({k: list(v) for k, v in info.label_names.items()})[:_HASH_LENGTH],
        "pixel_range": list(info.pixel_range) if info.pixel_range else None,
    }
    if labels := source.labels_digest:
        position["labels"] = labels[:_HASH_LENGTH]
    if batches.order not in (shuffled(), unshuffled()):
        position["order"] = batches.order.name
    return position


def _saved_step(stream: Mapping[str, Any], order: Order, state: Mapping[str, Any]) -> int:
    """Returns the step that `state` holds, provided that it was saved from this stream."""
    ours = dict(stream)
    our_order = ours.pop("order", _UNNAMED_ORDER)
    if isinstance(state, Mapping) and state.get("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise ValueError(
            f"The position has format version {state['version']!r}, but this release reads version "
            f"{FORMAT_VERSION}. Upgrade flax-input-pipeline."
        )
    if not isinstance(state, Mapping) or not ours.keys() - _OPTIONAL_KEYS <= state.keys():
        raise ValueError(f"That is not a saved position. Pass get_state()'s dict of {', '.join(ours)}.")
    differences = [
        f"{_KEY_MEANINGS.get(key, key)} was {state[key]!r} and is now {value!r}"
        for key, value in ours.items()
        if key != "step" and state.get(key, value) != value
    ]
    if differences:
        saved_order = state.get("order", _UNNAMED_ORDER)
        if state["digest"] != ours["digest"] and saved_order != our_order:
            differences.insert(0, f"order was {saved_order} and is now {our_order}")
        fault = f"The position was saved from another stream: {'; '.join(differences)}."
        raise OtherStreamError(fault, _advice(state, ours, order))
    return whole_number("The saved step", state["step"])


def _advice(saved: Mapping[str, Any], ours: Mapping[str, Any], order: Order) -> str:
    """Returns advice on how to continue. Most orders ignore the batch size, so it can often name a step."""
    is_same_data = all(saved[key] == ours[key] for key in ("seed", "size", "digest"))
    if is_same_data and saved["batch_size"] == ours["batch_size"]:
        return f"Restore the data as it was, or go on with the new data by iterate(start={saved['step']})."
    same_order = is_same_data and not order.depends_on_batch_size
    if not (same_order and all(isinstance(saved[key], int) for key in ("step", "batch_size"))):
        return "Build the loader as it was. Its data or order differs, so no step of it goes on from there."
    step, repeated = divmod(saved["step"] * saved["batch_size"], ours["batch_size"])
    cost = f", which repeats the last {repeated:,} example(s)" if repeated else ""
    return f"Build the loader as it was, or go on from the same example with iterate(start={step}){cost}."
