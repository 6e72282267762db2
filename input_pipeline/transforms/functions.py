"""A user's own functions as transforms."""

import abc
import contextlib
import inspect
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from typing import Any

import jax
import numpy as np

from input_pipeline.transforms.base import Batch, BatchStep
from input_pipeline.transforms.flow import Flow, MisfitError
from input_pipeline.transforms.rng import Rng

# One for all functions, as several may use one object.
_one_at_a_time = [threading.RLock()]
if hasattr(os, "register_at_fork"):  # a child would have the lock, and not the thread that holds it
    os.register_at_fork(after_in_child=lambda: _one_at_a_time.__setitem__(0, threading.RLock()))


class _UsersStep(BatchStep):
    fn: Callable[[Any, Any], Any]
    _: KW_ONLY
    name: str | None = None

    def check(self) -> None:
        if not callable(self.fn):
            raise ValueError(f"Expected a function of (fields, key), not {self.fn!r}.")

    def _compared(self) -> tuple[Any, ...]:
        return self.fn if inspect.ismethod(self.fn) else id(self.fn), self.name  # an object may have no hash

    @property
    def kind(self) -> str:
        return f"user:{self.name or getattr(self.fn, '__name__', type(self.fn).__name__)}"

    @abc.abstractmethod
    def _call(self, batch: Batch, rng: Rng) -> Any: ...

    def apply(self, batch: Batch, rng: Rng) -> Batch:
        return self._checked(batch, self._call, rng)

    def _checked(self, batch: Any, call: Callable[[Any, Any], Any], randomness: Any) -> Any:
        try:
            result = call(batch, randomness)
        except Exception as error:
            error.add_note(f"in {self!r}")
            raise
        if not isinstance(result, Mapping):
            name = self.kind.removeprefix("user:")
            raise MisfitError(f"{name} must return a dict of fields, as in {{**example, 'image': image}}.")
        # Dropping the mask would make evaluation count its padding.
        return {**{key: batch[key] for key in ("id", "mask") if key in batch}, **result}


class map_examples(_UsersStep):
    """Applies your JAX function `fn(example, key) -> example` to each example.

    `key` is the example's own `jax.random` key. It depends on `name`, by default the function's.
    """

    def _call(self, batch: Batch, rng: Rng) -> Any:
        return jax.vmap(self.fn)(batch, rng.example_keys())


class map_batch(_UsersStep):
    """Applies your JAX function `fn(batch, key) -> batch`, with one `jax.random` key a step."""

    is_by_batch = True

    def _call(self, batch: Batch, rng: Rng) -> Any:
        return self.fn(dict(batch), rng.batch_key())


class map_numpy(_UsersStep):
    """Applies your function `fn(example, generator) -> example` to each example's NumPy arrays, on the host.

    `generator` is the example's own `np.random.Generator`. It depends on `name`, by default the function's.
    At the start of a chain it gets whole photos, and may give any size if a crop or resize follows. It is
    called for one example at a time, unless `parallel` says that threads may call it at once.
    """

    _: KW_ONLY
    parallel: bool = False
    prefers_host = True

    def on_example(self, example: dict[str, Any], seed: np.ndarray) -> dict[str, np.ndarray]:
        with contextlib.nullcontext() if self.parallel else _one_at_a_time[0]:
            result = self._checked(example, self.fn, np.random.default_rng(seed))
            if "mask" in result and "mask" not in example:
                raise MisfitError(f"{self} gave 'mask', which batches keep for padding. Use another name.")
            # Copied under the lock, as the function may use its memory again.
            return {name: self._as_field(name, value) for name, value in result.items()}

    def _as_field(self, name: str, value: Any) -> np.ndarray:
        if (array := np.array(value)).dtype.kind in "OSU":
            raise MisfitError(
                f"{self} gave {name!r} as {value!r:.60}, but a batch holds numbers. Leave it out."
            )
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        return array[..., None] if name == "image" and array.ndim == 2 else array

    def run(self, batch: Batch, rng: Rng, flow: Flow) -> Batch:
        flow.warnings.append(
            f"{self} runs from the devices, which then wait for the host. Put it earlier, and outside maybe "
            "and one_of: it can choose with its generator."
        )
        return self._call(batch, rng)

    def _call(self, batch: Batch, rng: Rng) -> Any:
        def on_rows(rows: Any, seeds: Any) -> dict[str, np.ndarray]:
            rows, seeds = jax.tree.map(np.array, (rows, seeds))
            made = [self.on_example({k: v[n] for k, v in rows.items()}, seed) for n, seed in enumerate(seeds)]
            stacks = {name: np.stack([each[name] for each in made]) for name in made[0]}
            return {
                name: each.astype(jax.dtypes.canonicalize_dtype(each.dtype)) for name, each in stacks.items()
            }

        blank, seeds = {k: np.zeros((1, *v.shape[1:]), v.dtype) for k, v in batch.items()}, rng.seeds()
        forms = {
            name: jax.ShapeDtypeStruct((len(seeds), *each.shape[1:]), each.dtype)
            for name, each in on_rows(blank, np.zeros((1, 2), np.uint32)).items()
        }
        return jax.pure_callback(on_rows, forms, batch, seeds, vmap_method="sequential")
