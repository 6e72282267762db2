"""A user's own functions as transforms."""

import abc
import inspect
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from typing import Any

import jax

from input_pipeline.transforms.base import Batch, BatchStep
from input_pipeline.transforms.flow import MisfitError
from input_pipeline.transforms.rng import Rng


class _UsersStep(BatchStep):
    fn: Callable[[Batch, jax.Array], Batch]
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
        try:
            result = self._call(batch, rng)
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

    def _call(self, batch: Batch, rng: Rng) -> Any:
        return self.fn(dict(batch), rng.batch_key())
