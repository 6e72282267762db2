"""The one place that decides how a chain runs."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from input_pipeline.execution.decoding import Decode
from input_pipeline.execution.device import OnDevice, Transfer, TransferRaw, TransferWhenTaken
from input_pipeline.execution.fitting import fit
from input_pipeline.execution.fused.stages import InNumpy, fuse
from input_pipeline.execution.host.planning import Hosted, Planner
from input_pipeline.execution.host.stages import MakeViews
from input_pipeline.execution.photo_stages import photo_stages
from input_pipeline.execution.placement import Placement
from input_pipeline.execution.reading import CheckLabels, Pad, Read
from input_pipeline.execution.stage import Stage
from input_pipeline.schema import BYTES, Field, Range, batch_dtype, full_range, is_numeric
from input_pipeline.sources.source import Source
from input_pipeline.transforms.base import Step, Transform
from input_pipeline.transforms.color import normalize
from input_pipeline.transforms.links import Link, links_left, links_of, split_geometric

# An object's images of one size are cropped one by one where each, and a batch of them, is this large.
_LARGE_IMAGE_BYTES, _LARGE_BATCH_BYTES = 3 << 20, 128 << 20
_LARGEST_RAW_BYTES = 1 << 30


class Work(NamedTuple):
    """A chain that fits its source, and the part of running it that no device bears on."""

    source: Source
    transform: Transform
    num_threads: int | None
    padded: bool
    first: list[Stage]  # from ids to `fields`
    last: list[Stage]  # then, to check and pad those
    fields: dict[str, Field]
    steps_done: tuple[Step, ...]  # by `first`
    full: Range | None  # from black to white after those


def checked_work(
    source: Source, transform: Transform, batch_size: int, num_threads: int | None, *, padded: bool
) -> Work:
    """Raises ValueError if the chain does not fit. With `padded`, ids may be -1."""
    links, info = links_of(transform), source.info
    as_photo = bool(split_geometric(links)[0]) and _is_too_large_to_stack(source, batch_size)
    read = Read(source, num_threads, as_photo=as_photo)
    first: list[Stage] = [read]
    done = Hosted([], [], read.fields | {"id": Field((), np.dtype(np.int32))}, full_range(info))
    planner = Planner(info.kinds, num_threads, lambda: {"id": np.zeros(1, np.int32)})
    if info.encoded or as_photo:
        first, done = photo_stages(source, links, read, done.fields, planner, batch_size * (num_threads or 1))
    if not done.stages:  # else it has made views, and the host goes no further
        more = planner.after(first).plan(links[len(done.steps) :], done.fields, done.full)
        done = more._replace(steps=done.steps + more.steps)
    fields = done.fields | ({"mask": Field((), np.dtype(bool))} if padded else {})
    check = fit(source, links_left(transform, done.steps) or [], fields, batch_size, done)
    last = [*([CheckLabels(check)] if check else []), *([Pad()] if padded else [])]
    stages = [*first, *done.stages]
    return Work(source, transform, num_threads, padded, stages, last, fields, tuple(done.steps), done.full)


def _is_too_large_to_stack(source: Source, batch_size: int) -> bool:
    image = source.info.fields.get("image")
    if not (source.info.is_user_object and image and image.shape[2] == 3) or source.info.encoded:
        return False
    if image.dtype != np.uint8 or full_range(source.info) != BYTES or len(source.info.kinds) > 1:
        return False
    return math.prod(image.shape) >= max(_LARGE_IMAGE_BYTES, _LARGE_BATCH_BYTES / batch_size)


def _depends_on_x64(source: Source) -> bool:
    """If so, one thread must read and transfer it, as each may have its own setting."""
    with jax.enable_x64(True):
        fields = source.info.fields.items()
        return any(is_numeric(dtype) and batch_dtype(name, dtype).itemsize > 4 for name, (_, dtype) in fields)


def _only_normalize_views(links: Sequence[Link], fields: Mapping[str, Field]) -> bool:
    """Whether that, and steps that NumPy can run, are all that is left after the host has made some views."""
    views, *rest = (link.step for link in links)
    are_bytes = views.is_finished and all(fields[name].dtype == np.uint8 for name in views.names)
    in_numpy = all(getattr(step, "takes_numpy", False) for step in rest[1:])
    return are_bytes and bool(rest) and type(rest[0]) is normalize and in_numpy


def cut_stages(work: Work, placement: Placement, *, raw: bool) -> list[Stage]:
    """The stages from a step's ids to its batch.

    With `raw` they end at the pair that the transform takes, for the user's own `jit`.
    """
    source, transform, num_threads, padded, first, last, fields, steps_done, full = work
    only_crops = not source.info.encoded and all(step.is_geometric for step in steps_done)
    if raw and only_crops:  # its images stay whole, unless no batch of them could be held
        whole = Read(source, num_threads)
        if whole.row_bytes * placement.batch_size < _LARGEST_RAW_BYTES:
            first, steps_done = [whole], ()
    links, roles = links_left(transform, steps_done) or [], source.info.kinds
    fusable = placement.is_one_cpu and not raw and full == BYTES
    if fusable and not padded and isinstance(first[-1], MakeViews) and _only_normalize_views(links, fields):
        views = first[-1].normalizing(links[1].step)
        return [*first[:-1], views, *last, *map(InNumpy, links[2:]), Transfer(placement)]
    if fusable and (fused := fuse(links, fields, roles, len(placement.rows), padded, num_threads)):
        if not (source.info.encoded or source.info.is_user_object or steps_done):
            read = Read(source, num_threads, leave=fused.picks)
            kind = Transfer if _depends_on_x64(source) else TransferWhenTaken
            return [*fused.planning, read, *last, *fused.host, kind(placement)]
        if isinstance(first[-1], Decode) and fused.picks and type(links[0].step) is normalize and not padded:
            decode = first[-1].normalizing(links[0].step)
            return [*first[:-1], decode, *last, *fused.host[1:], Transfer(placement)]
        return [*fused.planning, *first, *last, *fused.host, Transfer(placement)]
    about = steps_done, tuple(roles.items()), full
    if raw:
        return [*first, *last, TransferRaw(placement, *about)]
    # On one CPU device, `jit` takes NumPy rows faster than we can put them.
    transfer = TransferRaw(None if placement.is_one_cpu else placement, *about)
    return [*first, *last, transfer, OnDevice(transform, placement)]
