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
_function_lock = threading.RLock()
is_in_function = contextvars.ContextVar("is_in_function", default=False)  # True while this thread holds it.


def _replace_lock() -> None:
    global _function_lock
    _function_lock = threading.RLock()


if hasattr(os, "register_at_fork"):  # A child would inherit the lock, but not the thread that holds it.
    os.register_at_fork(after_in_child=_replace_lock)


@contextlib.contextmanager
def holding_function_lock() -> Iterator[None]:
    """Holds the lock that lets only one thread at a time call a user's function."""
    with _function_lock:
        token = is_in_function.set(True)
        try:
            yield
        finally:
            is_in_function.reset(token)


class _UserStep(BatchStep):
    """The base class of the steps that call a user's function."""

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
    """Applies your JAX function to each example, under `vmap`.

    The result keeps `"id"` and `"mask"` even if the function leaves them out. If `normalize` follows, as it
    does in a recipe, leave the pixels in the range 0 to 255.

    Args:
        fn: A function `fn(example, key)`. It takes one example's dict of arrays and a `jax.random` key for
            that example, and returns a dict of arrays.
        name: The name that keys the random draws. The default is the function's name, so renaming the
            function changes its draws.
        roles: The role of each field that the function adds, such as `{"edges": "label_map"}`.

    Example:
        def dim(example, key):
            return {**example, "image": example["image"] * jax.random.uniform(key, minval=0.5)}

        augment = ip.chain(ip.map_examples(dim), ip.normalize())
    """

    def apply(self, batch: Batch, rng: Rng) -> Batch:
        return self._call_checked(jax.vmap(self.fn), batch, rng.example_keys())


class map_batch(_UserStep):
    """Applies your JAX function to the whole batch.

    The result keeps `"id"` and `"mask"` even if the function leaves them out. If `normalize` follows, as it
    does in a recipe, leave the pixels in the range 0 to 255.

    Args:
        fn: A function `fn(batch, key)`. It takes a dict of arrays and one `jax.random` key for the batch, and
            returns a dict of arrays.
        name: The name that keys the random draws. The default is the function's name, so renaming the
            function changes its draws.
        roles: The role of each field that the function adds, such as `{"edges": "label_map"}`.
    """

    draws_once = mixes_rows = True

    def apply(self, batch: Batch, rng: Rng) -> Batch:
        return self._call_checked(self.fn, batch, rng.batch_key())


class map_numpy(_UserStep):
    """Applies your NumPy function to each example, on the host.

    Draw random numbers only from the generator that the function is given, so that batches are reproducible.
    If another library has its own generator, seed it from this one at each call. For an Albumentations
    pipeline, call `pipeline.set_random_seed(int(generator.integers(2**31)))`.

    **What the function receives.** It receives every field of one example, and never the padding of an
    evaluation batch. It may change text fields for a later `tokenize`, but the text itself never reaches the
    batch. At the start of a chain, it receives encoded images decoded at their full size. In a view of
    encoded images, put it after the crop.

    **What it returns.** Every example must come out with the same fields, shapes and dtypes. There is one
    exception: at the start of a chain on encoded images, it may return uint8 RGB images of any size if a crop
    or a resize follows directly. float64 arrays become float32, and `"id"` is always kept. If `normalize`
    follows, as it does in a recipe, leave the pixels in the range 0 to 255. A loader rejects a function that
    has already scaled them, so return images that are meant to be nearly black as uint8.

    **When it is called.** By default it is called for one example at a time, so it may keep state. It is also
    called when the loader is made, to find out which fields it returns. If it then returns floats that look
    scaled, it is called again on an image of noise.

    **Where it runs.** It always runs on the host, and so do all the steps before it. Put it early in the
    chain: after `mixup` or `map_batch`, every process has to compute the whole global batch. It cannot run
    inside your own `jit` or with `Loader.on_device`. A run that has it in its evaluation chain can predict,
    but cannot be exported.

    Args:
        fn: A function `fn(example, generator)`. It takes one example's dict and an `np.random.Generator` for
            that example, and returns a dict.
        name: The name that keys the random draws. The default is the function's name, so renaming the
            function changes its draws.
        roles: The role of each field that the function adds, such as `{"edges": "label_map"}`.
        parallel: Whether several threads may call the function at once.

    Example:
        def speckle(example, generator):
            image = example["image"]
            image[generator.random(image.shape[:2]) < 0.01] = 255
            return {**example, "image": image}

        augment = ip.chain(ip.map_numpy(speckle), ip.random_resized_crop(64), ip.normalize())
    """

    _: KW_ONLY
    parallel: bool = False
    prefers_host = True

    def on_example(self, example: dict[str, Any], seed: np.ndarray) -> dict[str, Any]:
        """Calls the function, and returns copies of its arrays. Text is returned as it is."""
        with contextlib.nullcontext() if self.parallel else holding_function_lock():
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
        if name == "image" and array.ndim == 2:
            return array[..., None]
        return self._with_channels(name, array, 2)

    def apply(self, batch: Batch, rng: Rng) -> Batch:
        """Applies the function in a chain that is called directly. A loader uses execution/host.py."""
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
