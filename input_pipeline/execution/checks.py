"""Finds out, when a loader is made, whether its chain fits its source. That costs a batch nothing."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from input_pipeline.images.photo import PHOTO
from input_pipeline.schema import BYTES, NO_LABEL, ClassLabelField, Field, is_numeric
from input_pipeline.sources.classes import LabelCheck, check_named, class_number_chunks
from input_pipeline.sources.source import Source
from input_pipeline.transforms.base import Link, run_links
from input_pipeline.transforms.rng import KEY_WORDS
from input_pipeline.transforms.state import (
    APPLY_IT_YOURSELF,
    MOST_WHEN_SCALED,
    ChainError,
    ChainState,
    scaled_twice,
)


def specs_of(fields: Mapping[str, Field], batch_size: int, *, with_mask: bool = False) -> dict[str, Any]:
    """Returns the shape and dtype of each numeric field in a batch."""
    specs = {
        name: jax.ShapeDtypeStruct((batch_size, *field.shape), field.dtype)
        for name, field in fields.items()
        if is_numeric(field.dtype)
    }
    if with_mask:
        specs["mask"] = jax.ShapeDtypeStruct((batch_size,), bool)
    return specs


def trace(links: Sequence[Link], specs: Mapping[str, Any], state: ChainState) -> dict[str, Any]:
    """Returns the shapes and dtypes that the links give, and updates `state`.

    Raises:
        ValueError: A step cannot take what reaches it.
    """
    if not links:
        return dict(specs)
    start = state.fork()
    keys = jax.ShapeDtypeStruct((specs["id"].shape[0], KEY_WORDS), np.uint32)
    try:
        after = jax.eval_shape(lambda batch, keys: run_links(links, batch, keys, state), dict(specs), keys)
    except ChainError as error:
        raise ChainError(*error.args) from None  # JAX's part of the traceback would only distract.
    except Exception as error:
        error.add_note(
            "The chain was traced to check it, as its loader was made. If a function needs what exists only "
            f"in your own jit, such as a mapped axis, {APPLY_IT_YOURSELF}."
        )
        raise
    has_assumed = bool(state.assumed)
    state.assumed.clear()
    if has_assumed and start.full_range == BYTES:
        _check_scale(links, specs, start)
    return after


def noise_like(images: np.ndarray) -> np.ndarray:
    """Returns images of the same form whose pixels are spread over 0 to 255, the same at every call."""
    shape, dtype = images.shape, images.dtype
    if dtype == PHOTO:
        shape, dtype = (len(images), images["height"][0], images["width"][0], 3), np.dtype(np.uint8)
    return np.random.RandomState(0).randint(256, size=shape, dtype=np.uint8).astype(dtype)


def _check_scale(links: Sequence[Link], specs: Mapping[str, Any], start: ChainState) -> None:
    """Refuses a user's function that scales pixels which a later step takes to be on 0 to 255.

    Tracing cannot tell what a function does to the range, so this runs the links on noise.
    """
    state = dataclasses.replace(start, is_strict=False, assumed=[])
    batch = {name: np.zeros((2, *spec.shape[1:]), spec.dtype) for name, spec in specs.items()}
    for name in batch.keys() & {"image", *state.paired_ranges, *state.views}:
        batch[name] = noise_like(batch[name])

    def peaks_of(batch: Any, keys: Any) -> list[jax.Array]:
        run_links(links, batch, keys, state)
        return [jnp.abs(images.astype(jnp.float32)).max() for _, images in state.assumed]

    keys = np.arange(2 * KEY_WORDS, dtype=np.uint32).reshape(2, KEY_WORDS)
    try:
        peaks = jax.device_get(jax.jit(peaks_of)(batch, keys))
    except Exception:  # A function may need a whole batch, and tracing has reported any other fault.
        return
    for (step, _), peak in zip(state.assumed, peaks, strict=True):
        if 0 < peak < MOST_WHEN_SCALED:
            raise scaled_twice(step, peak)


def check_labels(source: Source, state: ChainState) -> Callable[[np.ndarray], None] | None:
    """Raises ValueError if the source has a label that a step, such as `one_hot`, has no place for.

    Returns:
        For a user's object, whose labels cannot be had ahead, the check to make of each batch's labels.
    """
    info = source.info
    if not isinstance(info.fields.get("label"), ClassLabelField):
        return None
    if state.label_limit is None:
        is_unchecked = info.is_user_object and info.num_classes and state.has_source_labels
        return functools.partial(check_named, count=info.num_classes or 0) if is_unchecked else None
    step, num_classes = state.label_limit
    check = LabelCheck(source, step, num_classes)
    if info.is_user_object:
        return check
    least, most = source.bounds("label") or (NO_LABEL, NO_LABEL)
    if least < 0 or most >= num_classes:
        for numbers in class_number_chunks(source):
            check(numbers)
    return None
