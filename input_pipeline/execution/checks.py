"""A loader checks its chain when it is made, by tracing it on the shapes of the source's fields.

The checks add no cost to a batch. Each of these raises a `ValueError` that names the step and the fix:

- A crop is larger than some image.
- A step needs a field that is missing, a different number of channels, or images of shape `(B, H, W, C)`.
- Encoded images differ in size, and the chain does not start by bringing them to one size.
- `normalize`, `color_jitter`, `solarize` or a policy comes after `normalize`, or is applied to
  high-bit-depth or float images that have no `pixel_range`.
- A label is out of range for `one_hot`, or the only labels are -1 and 1. Every label is read for this check,
  unless the store records that all of them fit. For an `as_source` object, each batch is checked instead.
- An image would have more than `2**28` pixels between two resizes or rotations. Crop it first.

For a store that is streamed from a bucket, only the sizes of the first 256 encoded images are checked in
advance, and for an `as_source` object none are. An image that is too small is then rejected when it is read.

**Chains that are probably mistakes.** A loader also rejects these, although they could be computed:

- A geometric step beside a field that looks spatial and has no role. The error gives the `roles=` to pass.
- A crop or a flip of images that look channels-first.
- A step that changes `"image"` after `add_noise`.
- `colorize` on negative pixels, or `color_jitter` with `hue` on images that are neither gray nor RGB.

To run such a chain on purpose, give the loader only the steps before the rejected one, and call the whole
chain on the batches from `Loader.raw`. The random draws are the same.

**Your own functions.** If a function raises an error while it is traced, the loader raises that error at
once. A function that needs something from your own `jit`, such as a mapped axis, can be applied to raw
batches in the same way.

Once your function has changed an image, the range of its pixels is unknown. If `normalize` or `color_jitter`
follows, the loader runs the function once on noise, and rejects a result that appears to be scaled already.
Return uint8 if the images are meant to be that dark. Labels that your function has changed are not checked.
"""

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
    """Raises ValueError if the source has a label that is out of range for a step, such as `one_hot`.

    Returns:
        A function that checks each batch's labels, if the source is a user's object whose labels cannot be
        read in advance. Otherwise None.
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
