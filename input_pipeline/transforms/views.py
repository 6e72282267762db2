"""Gives each example several views, as contrastive learning needs.

In a batch, a kind of view has its images under its own name, and its other fields under "name/field". Each
has the shape (B, count, ...).
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from input_pipeline.schema import whole_number
from input_pipeline.transforms.base import (
    Batch,
    CompositeStep,
    Link,
    Step,
    Transform,
    links_of,
    open_view,
    run_links,
    shared_fields,
    stack_views,
    steps_within,
)
from input_pipeline.transforms.labels import cutmix, mixup, one_hot
from input_pipeline.transforms.rng import Rng
from input_pipeline.transforms.state import ChainError, ChainState


class Views(CompositeStep):
    """The step that `views` returns.

    Attributes:
        names: The name of each kind of view.
        transforms: Each kind's transform.
        counts: How many views of each kind an example gets.
        steps_done: Where the host has begun the views, how many steps of each transform it has applied.
    """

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

    def chains(self, name: str, identity: str) -> dict[str, Sequence[Link]]:
        """Returns the scope and links of each view of one kind. `identity` is that of this step's link."""
        index = self.names.index(name)
        scopes = [f"{identity}/{name}/{number}/" for number in range(self.counts[index])]
        return {scope: links_of(self.transforms[index], scope) for scope in scopes}

    def begun(self, steps_done: Sequence[int]) -> "Views":
        """Returns the step that finishes the views, after the host has applied so many steps of each."""
        return Views(self.names, self.transforms, self.counts, tuple(steps_done))

    @property
    def is_finished(self) -> bool:
        return self.steps_done == tuple(len(transform.steps) for transform in self.transforms)

    def remainder_after(self, done: Step) -> list[Step] | None:
        if isinstance(done, Views) and done.steps_done is not None and done == self.begun(done.steps_done):
            return [done]
        return super().remainder_after(done)

    def check_input(self, batch: Batch, state: ChainState) -> None:
        if self.steps_done is None:
            self.require_field(batch, "image")
            if state.views:
                raise ChainError("A view cannot have views of its own. Name each kind in one views(...).")
            taken = batch.keys() & {*self.names} - {"image"}
            if taken:
                raise ChainError(f"The batch has a field {min(taken)!r} already. Give the view another name.")

    def run(self, batch: Batch, rng: Rng, state: ChainState) -> Batch:
        shared = (
            without_spatial_fields(batch, state)
            if self.steps_done is None
            else shared_fields(batch, self.names)
        )
        after, states = dict(shared), {}
        for index, name in enumerate(self.names):
            results = []
            for number, links in enumerate(self.chains(name, rng.identity).values()):
                view, states[name] = batch, state.fork()
                if self.steps_done is not None:
                    view, links = open_view(batch, name, number, self.names), links[self.steps_done[index] :]
                    states[name] = state.views[name].fork()
                results.append(run_links(links, view, rng.keys, states[name]))
            after |= stack_views(name, results, shared, jnp.stack)
        state.views = states
        return after


def without_spatial_fields(batch: Mapping[str, Any], state: ChainState) -> dict[str, Any]:
    """Returns the fields that all the views of an example share."""
    return {
        name: values
        for name, values in batch.items()
        if not (name in state.kinds and state.kinds[name].follows_image)
    }


def views(**kinds: tuple[Transform, int]) -> Transform:
    """Makes several differently augmented views of each example, as contrastive learning needs.

    Each keyword names a kind of view, and becomes a field of shape `(B, count, H, W, C)`. The field `"image"`
    is removed. Each view has its own label maps, paired images and boxes, in fields such as
    `"large/segmentation"`. Other fields, such as `"label"`, are shared by all the views.

    Every view has its own random draws. For views that need different transforms, as DINO's two large views
    do, name two kinds. Later steps that change only images, such as `normalize`, are applied to every view.
    An encoded image is read and decoded once for all its views, at the scale that the most detailed view
    needs.

    Args:
        **kinds: For each name, a pair of a transform and the number of views to make with it. The transform
            cannot contain `views`, `one_hot`, `mixup`, `cutmix` or `tokenize`.

    Returns:
        A `Transform`.

    Raises:
        ValueError: If a value is not such a pair, or a name is `"mask"`.

    Example:
        large = ip.random_resized_crop(224, scale=(0.4, 1.0))
        small = ip.random_resized_crop(96, scale=(0.05, 0.4))
        multi_crop = ip.chain(ip.views(large=(large, 2), small=(small, 8)), ip.normalize())
    """
    if not kinds or not all(isinstance(each, tuple | list) and len(each) == 2 for each in kinds.values()):
        raise ValueError("Give views a transform and a count under each name: views(large=(transform, 2)).")
    if "mask" in kinds:
        raise ValueError("The name 'mask' is reserved for marking padded rows. Give the view another.")
    transforms, counts = zip(*kinds.values(), strict=True)
    return Views(tuple(kinds), transforms, counts)
