"""Finding out, when a loader is made, whether its chain fits its source."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from input_pipeline.execution.host.planning import Hosted
from input_pipeline.execution.scale_check import check_scale, noise_images
from input_pipeline.schema import BYTES, NO_LABEL, Field, ImageField
from input_pipeline.sources.classes import LabelCheck, check_named, has_classes, in_parts
from input_pipeline.sources.source import Source
from input_pipeline.transforms.flow import APPLY_IT_YOURSELF, Flow, MisfitError, may_have_moved_sides
from input_pipeline.transforms.functions import map_numpy
from input_pipeline.transforms.links import Link, run_links, split_geometric, warp_of
from input_pipeline.transforms.rng import KEY_WORDS, blank_keys

_log = logging.getLogger(__name__)


def fit(
    source: Source, links: Sequence[Link], fields: Mapping[str, Field], rows: int, done: Hosted
) -> Callable[[np.ndarray], None] | None:
    """Traces `links` on `rows` of `fields`, computing nothing, and raises ValueError if one does not fit.

    The labels of a user's object cannot be had ahead, so for one it returns the check to make of each batch.
    """
    full, roles = done.full, source.info.kinds
    flow = Flow(full if "image" in fields else None, full, roles, is_strict=True)
    has_numpy_function = any(isinstance(step, map_numpy) for step in done.steps)
    if has_numpy_function and "image" in fields:
        original = source.info.fields.get("image")
        flow.is_reshaped = may_have_moved_sides(original.shape if original else (), fields["image"].shape)
    batch = {name: jax.ShapeDtypeStruct((rows, *shape), dtype) for name, (shape, dtype) in fields.items()}

    geometric, links = split_geometric(links)
    if geometric:
        batch |= _warped(geometric, batch, flow)

    def trace(batch: dict[str, jax.Array], keys: jax.Array) -> None:
        run_links(links, batch, keys, flow)

    try:
        if links:
            jax.eval_shape(trace, batch, jax.ShapeDtypeStruct((rows, KEY_WORDS), np.uint32))
    except MisfitError as error:
        raise MisfitError(*error.args) from None
    except Exception as error:
        error.add_note(
            "The chain was traced to check it, as its loader was made. If a function needs what exists only "
            f"in your own jit, such as a mapped axis, {APPLY_IT_YOURSELF}."
        )
        raise
    if flow.trusted and full == BYTES and "image" in batch:
        blank = {name: np.zeros((2, *each.shape[1:]), each.dtype) for name, each in batch.items()}
        check_scale(links, blank | {"image": noise_images(blank["image"].shape, blank["image"].dtype)}, roles)
    for warning in dict.fromkeys(flow.warnings):
        _log.warning("%s", warning)
    if not has_classes(info := source.info) or has_numpy_function:
        return None
    if not flow.label_limit:
        return (
            functools.partial(check_named, count=info.num_classes)
            if info.is_user_object and info.num_classes
            else None
        )
    check = LabelCheck(source, *flow.label_limit)
    if info.is_user_object:
        return check
    least, most = source.bounds("label") or (NO_LABEL, NO_LABEL)
    for numbers in () if least >= 0 and most < flow.label_limit[1] else in_parts(source):
        check(numbers)
    return None


def _warped(links: Sequence[Link], batch: Any, flow: Flow) -> dict[str, Any]:
    """The leading warp says what it gives. Tracing it would delay the first batch of the usual chains."""
    for link in links:
        link.step.admit(batch, flow)
    warp = warp_of(links, batch["image"].shape[1], batch["image"].shape[2], blank_keys())
    is_blended = any(each.resampling.blends for each in warp.passes)
    return {
        name: jax.ShapeDtypeStruct(
            (len(batch[name]), int(warp.height), int(warp.width), *batch[name].shape[3:]),
            np.float32 if is_blended and role is ImageField else batch[name].dtype,
        )
        for name, role in flow.moving(batch)
    }
