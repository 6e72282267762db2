"""Several views of each example."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from input_pipeline.schema import whole_number
from input_pipeline.transforms.base import Batch, Holder, Step, Transform, steps_within
from input_pipeline.transforms.flow import Flow, MisfitError
from input_pipeline.transforms.labels import cutmix, mixup, one_hot
from input_pipeline.transforms.links import Link, links_of, run_links
from input_pipeline.transforms.rng import Rng
from input_pipeline.transforms.view_fields import gathered, opened, without_originals


class View(NamedTuple):
    number: int
    scope: str
    links: Sequence[Link]  # with draws of its own


class Views(Holder):
    """What `views` gives. Where the host has made the views, `steps_done` counts the steps that it took."""

    names: tuple[str, ...]
    transforms: tuple[Transform, ...]
    counts: tuple[int, ...]
    steps_done: tuple[int, ...] | None = None
    changes_only_images = False

    def check(self) -> None:
        super().check()
        for name, count in zip(self.names, self.counts, strict=True):
            whole_number(f"The count of {name!r}", count, least=1)
        for step in steps_within(*self.inner):
            if isinstance(step, Views):
                raise ValueError("A view cannot have views of its own. Name each kind in one views(...).")
            if isinstance(step, one_hot | mixup | cutmix):
                raise ValueError(f"Views share one label, so {step.kind} cannot be in one. Take it out.")

    def __repr__(self) -> str:
        parts = zip(self.names, self.transforms, self.counts, strict=True)
        return f"views({', '.join(f'{name}=({transform!r}, {count})' for name, transform, count in parts)})"

    @property
    def inner(self) -> tuple[Transform, ...]:
        return self.transforms

    def each(self, name: str, identity: str) -> Iterator[View]:
        """`identity` is that of this step's own draws."""
        place = self.names.index(name)
        for number in range(self.counts[place]):
            yield View(
                number, scope := f"{identity}/{name}/{number}/", links_of(self.transforms[place], scope)
            )

    def begun(self, steps_done: Sequence[int]) -> "Views":
        return Views(self.names, self.transforms, self.counts, tuple(steps_done))

    @property
    def is_finished(self) -> bool:
        return self.steps_done == tuple(len(each.steps) for each in self.transforms)

    def left_after(self, done: Step) -> list[Step] | None:
        return [done] if isinstance(done, Views) and done == self.begun(done.steps_done or ()) else None

    def admit(self, batch: Batch, flow: Flow) -> None:
        if self.steps_done is None:
            self.field(batch, "image")
            if taken := batch.keys() & {*self.names} - {"image"}:
                raise MisfitError(
                    f"The batch has a field {min(taken)!r} already. Give the view another name."
                )

    def run(self, batch: Batch, rng: Rng, flow: Flow) -> Batch:
        made, flows = Batch(), {}
        for name, done in zip(self.names, self.steps_done or [None] * len(self.names), strict=True):
            results = []
            for view in self.each(name, rng.identity):
                own = batch if done is None else opened(batch, name, view.number)
                flows[name] = flow.forked() if done is None else flow.forked_into(own)
                results.append(run_links(view.links[done:], own, rng.keys, flows[name]))
            made |= gathered(name, results, batch, flow.roles, jnp)
        flow.views = flows
        return without_originals(batch, flow.roles) | made


def views(**kinds: tuple[Transform, int]) -> Transform:
    """Gives each example views with draws of their own: `views(large=(big, 2), small=(little, 8))`.

    Each kind becomes a field of shape (B, count, H, W, C), and "image" goes. A photo is decoded once.
    A label map becomes "large/segmentation" and so on. Later steps that change only images, such as
    `normalize`, change every view.
    """
    if not kinds or not all(isinstance(each, tuple | list) and len(each) == 2 for each in kinds.values()):
        raise ValueError("Give views a transform and a count under each name: views(large=(transform, 2)).")
    if "mask" in kinds:
        raise ValueError("The name 'mask' is reserved for marking padded rows. Give the view another.")
    transforms, counts = zip(*kinds.values(), strict=True)
    return Views(tuple(kinds), transforms, counts)
