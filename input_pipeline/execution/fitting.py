"""Finding out, when a loader is made, whether its chain fits its source."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from input_pipeline.base.schema import Field
from input_pipeline.sources.classes import LabelCheck, in_parts
from input_pipeline.sources.labels import has_classes
from input_pipeline.sources.source import Source
from input_pipeline.transforms.base import Link, run_links, split_geometric, warp_of
from input_pipeline.transforms.flow import BYTES, Flow, MisfitError
from input_pipeline.transforms.warp import Resampling

_log = logging.getLogger(__name__)


def fit(source: Source, links: Sequence[Link], fields: Mapping[str, Field], rows: int) -> LabelCheck | None:
    """Traces `links` on `rows` of `fields`, computing nothing, and raises ValueError if one does not fit.

    The labels of a user's object cannot be had ahead, so for one it returns the check to make of each batch.
    """
    flow = Flow(BYTES if "image" in fields else None)
    batch = {name: jax.ShapeDtypeStruct((rows, *shape), dtype) for name, (shape, dtype) in fields.items()}

    geometric, links = split_geometric(links)
    if geometric:
        batch |= _warped(geometric, batch, source.info.roles, flow)

    def trace(batch: dict[str, jax.Array], keys: jax.Array) -> None:
        run_links(links, batch, keys, tuple(source.info.roles.items()), flow)

    try:
        if links:
            jax.eval_shape(trace, batch, jax.ShapeDtypeStruct((rows, 4), np.uint32))
    except MisfitError as error:
        raise MisfitError(*error.args) from None
    except Exception as error:  # a user's function may need what exists only later, such as a mapped axis
        where = " ".join(getattr(error, "__notes__", [])[:1])
        flow.doubts.append(f"The chain could not be checked ahead: {error!r:.200} {where}")
    for doubt in dict.fromkeys(flow.doubts):
        _log.warning("%s", doubt)
    if not (flow.label_limit and has_classes(source.info)):
        return None
    check = LabelCheck(source, *flow.label_limit)
    if source.info.in_place:
        return check
    for numbers in in_parts(source):
        check(numbers)
    return None


def _warped(links: Sequence[Link], batch: Any, names: Iterable[str], flow: Flow) -> dict[str, Any]:
    """The leading warp says what it gives. Tracing it would delay the first batch of the usual chains."""
    for link in links:
        link.step.admit(batch, flow)
    warp = warp_of(links, batch["image"].shape[1], batch["image"].shape[2], np.zeros((1, 4), np.uint32))
    is_blended = any(each.resampling is not Resampling.NONE for each in warp.passes)
    return {
        name: jax.ShapeDtypeStruct(
            (len(batch[name]), int(warp.height), int(warp.width), *batch[name].shape[3:]),
            np.float32 if is_blended else batch[name].dtype,
        )
        for name in names
    }
