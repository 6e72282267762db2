"""A chain's steps in their places, and running them under `jit`."""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from input_pipeline.schema import BYTES, Range
from input_pipeline.transforms.flow import Flow
from input_pipeline.transforms.resample import FOLLOWERS
from input_pipeline.transforms.rng import Rng
from input_pipeline.transforms.view_fields import gathered, opened
from input_pipeline.transforms.warp import PerImage, Warp

Batch = dict[str, jax.Array]


class Link(NamedTuple):
    """A step in its chain. How many of its kind come before it keys its draws too."""

    step: Any
    occurrence: int
    scope: str = ""  # and so does the branch or the view that it is in

    def rng(self, keys: Any) -> Rng:
        return Rng(keys, f"{self.scope}{self.step.kind}/{self.occurrence}")

    def apply(self, batch: Any, keys: Any) -> Any:
        return self.step.apply(batch, self.rng(keys))


def links_of(transform: Any, scope: str = "") -> Sequence[Link]:
    occurrences: dict[str, Any] = collections.defaultdict(itertools.count)
    return [Link(step, next(occurrences[step.kind]), scope) for step in transform.steps]


def links_left(transform: Any, done: Sequence[Any]) -> Sequence[Link] | None:
    """Those that are still to be run, or None if the transform does not start with `done`."""
    links, last = links_of(transform), len(done) - 1
    if not done:
        return links
    if len(links) <= last or transform.steps[:last] != tuple(done[:last]):
        return None
    rest = links[last].step.left_after(done[last])
    return None if rest is None else [*(links[last]._replace(step=step) for step in rest), *links[last + 1 :]]


def run_links(links: Sequence[Link], batch: Batch, keys: Any, flow: Flow) -> Batch:
    """Under `jit`. Neighbouring geometric steps make one warp."""
    for geometric, group in itertools.groupby(links, _is_geometric):
        for some in [list(group)] if geometric else ([link] for link in group):
            is_for_views = some[0].step.changes_only_images and flow.views.keys() & batch.keys()
            batch = (_run_on_views if is_for_views else _run)(some, batch, keys, flow)
    return batch


def _run(links: Sequence[Link], batch: Batch, keys: Any, flow: Flow) -> Batch:
    (step, *_), before, rng = links[0], batch, links[0].rng(keys)
    for link in links:
        link.step.admit(batch, flow)
    if flow.trusting is step:
        flow.trusted.append((step, batch["image"]))
    if _is_geometric(links[0]):
        warp = warp_of(links, batch["image"].shape[1], batch["image"].shape[2], keys)
        batch = {**batch, **{name: FOLLOWERS[role](batch[name], warp) for name, role in flow.moving(batch)}}
    elif step.takes_bytes and flow.full and flow.full != BYTES:
        batch = step.run(_rescaled(batch, flow.full, BYTES), rng, flow)
        batch = _rescaled(batch, BYTES, flow.full) if step.keeps_range else batch
    else:
        batch = step.run(batch, rng, flow)
    step.record(before, batch, flow)
    return batch


def _run_on_views(links: Sequence[Link], batch: Batch, keys: Any, flow: Flow) -> Batch:
    made: Batch = {}
    for name, before in [(name, own) for name, own in flow.views.items() if name in batch]:
        results = []
        for number in range(batch[name].shape[1]):
            own = [link._replace(scope=f"{link.scope}{name}/{number}/") for link in links]
            flow.views[name] = before.forked()
            results.append(_run(own, opened(batch, name, number), keys, flow.views[name]))
        made |= gathered(name, results, batch, flow.roles, jnp)
    return {**batch, **made}


def _rescaled(batch: Batch, old: Range, new: Range) -> Batch:
    """In float32, which has room for 16 bits on any range."""
    stretch = (new[1] - new[0]) / (old[1] - old[0])
    return {**batch, "image": (batch["image"].astype(jnp.float32) - old[0]) * stretch + new[0]}


def split_geometric(links: Sequence[Link]) -> tuple[Sequence[Link], Sequence[Link]]:
    """The geometric links at the start, and the rest."""
    count = len(list(itertools.takewhile(_is_geometric, links)))
    return links[:count], links[count:]


def warp_of(links: Iterable[Link], height: PerImage, width: PerImage, keys: Any) -> Warp:
    """What geometric links do to images of these sizes."""
    warp = Warp(height, width)
    for link in links:
        warp = link.step.move(warp, link.rng(keys))
    warp.need_one_size()
    return warp


def _is_geometric(link: Link) -> bool:
    return link.step.is_geometric
