"""Turns a user's own functions into transforms."""

import contextlib
import contextvars
import inspect
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from input_pipeline.schema import (
    BOX_LABELS,
    BOXES,
    BYTES,
    KEYPOINTS,
    KINDS,
    ImageField,
    Kind,
    is_numeric,
    unknown_name,
)
from input_pipeline.transforms.base import Batch, BatchStep
from input_pipeline.transforms.rng import Rng
from input_pipeline.transforms.state import ChainError, ChainState, has_bytes

# All functions share one lock, because several may use the same object.
_one_at_a_time = threading.RLock()
is_in_function = contextvars.ContextVar("is_in_function", default=False)  # True while this thread holds it.


def _replace_lock() -> None:
    global _one_at_a_time
    _one_at_a_time = threading.RLock()


if hasattr(os, "register_at_fork"):  # A child would inherit the lock, but not the thread that holds it.
    os.register_at_fork(after_in_child=_replace_lock)


@contextlib.contextmanager
def turn_to_call() -> Iterator[None]:
    """Waits until no other thread is in a user's function, and keeps the others out during the block."""
    with _one_at_a_time:
        token = is_in_function.set(True)
        try:
            yield
        finally:
            is_in_function.reset(token)


class _UserStep(BatchStep):
    fn: Callable[[Any, Any], Any]
    _: KW_ONLY
    name: str | None = None
    roles: Any = None

    def check(self) -> None:
        if not callable(self.fn):
            raise ValueError(f"Expected a function of (fields, key), not {self.fn!r}.")
        if self.roles is not None:  # Pairs hash, and are saved as JSON.
            object.__setattr__(self, "roles", tuple(dict(self.roles).items()))
        for name, role in self.roles or ():
            if role not in KINDS:
                raise unknown_name("role", role, KINDS)
            if role in (BOXES, BOX_LABELS, KEYPOINTS) and name != role:
                raise ValueError(f"The field with the role {role!r} must be called {role!r}, not {name!r}.")

    def _compared(self) -> tuple[Any, ...]:
        # A callable object may have no hash.
        return self.fn if inspect.ismethod(self.fn) else id(self.fn), self.name, self.roles

    @property
    def function_name(self) -> str:
        return self.name or getattr(self.fn, "__name__", type(self.fn).__name__)

    @property
    def kind(self) -> str:
        return f"user:{self.function_name}"

    @property
    def declared_kinds(self) -> dict[str, Kind]:
        return {name: KINDS[role] for name, role in self.roles or ()}

    def update_state(self, before: Batch, after: Batch, state: ChainState) -> None:
        super().update_state(before, after, state)
        for name, kind in self.declared_kinds.items():
            if name not in after:
                raise ChainError(f"{self} has a role for {name!r}, but it gives only {', '.join(after)}.")
            state.kinds[name] = kind
            if kind is not ImageField:
                state.paired_ranges.pop(name, None)
            elif name != "image" and name not in state.paired_ranges:
                is_on_bytes = after[name].dtype == np.uint8 and not has_bytes(before)
                if full_range := BYTES if is_on_bytes else state.full_range:
                    state.paired_ranges[name] = full_range

    def _with_channels(self, name: str, values: Any, rank: int) -> Any:
        """Adds a channel axis to an image or a value map that has none. `rank` is its rank without one."""
        kind = self.declared_kinds.get(name)
        return values[..., None] if kind and kind.is_interpolated and np.ndim(values) == rank else values

    def run(self, batch: Batch, rng: Rng, state: ChainState) -> Batch:
        return {name: self._with_channels(name, values, 3) for name, values in self.apply(batch, rng).items()}

    def _call_checked(self, function: Callable[[Any, Any], Any], fields: Any, randomness: Any) -> Any:
        try:
            result = function(dict(fields), randomness)
        except Exception as error:
            error.add_note(f"in {self!r}")
            raise
        if not isinstance(result, Mapping):
            raise ChainError(
                f"{self.function_name} must return a dict of fields, as in {{**example, 'image': image}}."
            )
        # Dropping the mask would make evaluation count its padding.
        return {**{name: fields[name] for name in ("id", "mask") if name in fields}, **result}


class map_examples(_UserStep):
    """Applies your JAX function to each example.

    Args:
        fn: Takes an example's dict of arrays and its own `jax.random` key, and returns a dict of arrays.
        name: Keys the random draws. The default is the function's name.
        roles: The roles of the fields that the function adds, as for `from_arrays`.
    """

    def apply(self, batch: Batch, rng: Rng) -> Batch:
        return self._call_checked(jax.vmap(self.fn), batch, rng.example_keys())


class map_batch(_UserStep):
    """Applies your JAX function to the whole batch.

    Args:
        fn: Takes the batch and one `jax.random` key for the step, and returns a batch.
        name: Keys the random draws. The default is the function's name.
        roles: The roles of the fields that the function adds, as for `from_arrays`.
    """

    draws_once = mixes_rows = True

    def apply(self, batch: Batch, rng: Rng) -> Batch:
        return self._call_checked(self.fn, batch, rng.batch_key())


class map_numpy(_UserStep):
    """Applies your NumPy function to each example. It runs on the host, with all the steps before it.

    The function sees text fields too, and never sees evaluation's padding. At the start of a chain it gets
    whole photos, and may return any size if a crop or a resize follows.

    Args:
        fn: Takes an example's dict and its own `np.random.Generator`, and returns a dict.
        name: Keys the random draws. The default is the function's name.
        roles: The roles of the fields that the function adds, as for `from_arrays`.
        parallel: Whether several threads may call the function at once.
    """

    _: KW_ONLY
    parallel: bool = False
    prefers_host = True

    def on_example(self, example: dict[str, Any], seed: np.ndarray) -> dict[str, Any]:
        """Calls the function, and returns copies of its arrays. Text is returned as it is."""
        with contextlib.nullcontext() if self.parallel else turn_to_call():
            result = self._call_checked(self.fn, example, np.random.default_rng(seed))
            if "mask" in result and "mask" not in example:
                raise ChainError(f"{self} gave 'mask', which batches keep for padding. Use another name.")
            # The copies are made under the lock, because the function may reuse its memory.
            return {name: self._as_field(name, value, example) for name, value in result.items()}

    def _as_field(self, name: str, value: Any, example: Mapping[str, Any]) -> Any:
        was_numbers = name in example and holds_numbers(example[name])
        if not was_numbers and (
            isinstance(value, str | bytes) or (name in example and value is example[name])
        ):
            return value
        array = np.array(value)
        if not was_numbers and array.dtype.kind in "SU" and not array.ndim:
            return array.item()
        if not was_numbers and array.dtype.kind in "SU" and array.ndim == 1:  # These are several captions.
            return tuple(array.tolist())
        if not is_numeric(array.dtype):
            raise ChainError(
                f"{self} gave {name!r} as {value!r:.60}, but a batch holds numbers. Leave it out."
            )
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        return (
            array[..., None] if name == "image" and array.ndim == 2 else self._with_channels(name, array, 2)
        )

    def apply(self, batch: Batch, rng: Rng) -> Batch:
        """Serves a chain that is called directly. A loader uses execution/host.py instead."""
        if any(isinstance(values, jax.core.Tracer) for values in (rng.keys, *batch.values())):
            raise ChainError(
                f"{self} runs on the host, so it cannot run under jit. Give the chain to the loader, whose "
                "raw batches have then been through it; or write the function in JAX, for map_examples."
            )
        rows, seeds = jax.tree.map(np.array, (batch, rng.seeds()))
        examples = [
            self.on_example({name: values[row] for name, values in rows.items()}, seed)
            for row, seed in enumerate(seeds)
        ]
        names = [name for name, value in examples[0].items() if holds_numbers(value)]
        return {name: jnp.asarray(np.stack([example[name] for example in examples])) for name in names}


def holds_numbers(value: Any) -> bool:
    """Returns whether one example's value is a NumPy array or scalar of numbers, and so not text."""
    return isinstance(value, np.ndarray | np.generic) and is_numeric(value.dtype)
