"""Transforms that choose at random among other transforms."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from input_pipeline.native.binding import Edit
from input_pipeline.transforms.base import (
    Batch,
    CompositeStep,
    Link,
    Transform,
    chain,
    check_probability,
    links_of,
    run_links,
)
from input_pipeline.transforms.color import grayscale
from input_pipeline.transforms.rng import Rng
from input_pipeline.transforms.state import ChainError, ChainState

_RESOLUTION = 1 << 23  # Probabilities are rounded to multiples of one over this.


class Choice(CompositeStep, abc.ABC):
    """A step that takes each example through one of its `inner` transforms, which are its branches."""

    @property
    @abc.abstractmethod
    def branch_weights(self) -> Sequence[float]: ...

    @property
    def is_edit(self) -> bool:
        # The kernel keeps three channels after `grayscale`. That is right only at the end of a branch, and
        # only if another branch has colour.
        is_gray = [[isinstance(step, grayscale) for step in branch.steps] for branch in self.inner]
        if all(map(any, is_gray)) or any(any(branch[:-1]) for branch in is_gray):
            return False
        return all(step.is_edit for step in self.inner_steps)

    @property
    def prefers_host(self) -> bool:
        return self.is_edit or any(step.prefers_host for step in self.inner_steps)

    def branches(self, identity: str) -> list[Sequence[Link]]:
        """Returns each branch's links, for the choice whose own draws have this identity."""
        return [links_of(branch, f"{identity}/{number}/") for number, branch in enumerate(self.inner)]

    def draw_branch(self, rng: Rng) -> Any:
        """Draws the number of each example's branch."""
        ends = np.round(np.cumsum(self.branch_weights) / sum(self.branch_weights) * _RESOLUTION)
        drawn = rng.integers("branch", _RESOLUTION, whole_batch=self.draws_once)
        return (drawn[:, None] >= ends.astype(np.int32)).sum(axis=1)

    def edits(self, shape: tuple[int, ...], rng: Rng) -> Any:
        drawn = self.draw_branch(rng)
        tables = [
            link.step.edits(shape, link.rng(rng.keys)) * (drawn == number)[:, None, None]
            for number, links in enumerate(self.branches(rng.identity))
            for link in links
        ]
        return np.concatenate(tables, axis=1) if tables else Edit.NOTHING.rows(len(drawn))

    def run(self, batch: Batch, rng: Rng, state: ChainState) -> Batch:
        forks = [state.fork() for _ in self.inner]
        results = [
            run_links(links, batch, rng.keys, fork)
            for links, fork in zip(self.branches(rng.identity), forks, strict=True)
        ]
        state.join(self, forks)
        drawn = self.draw_branch(rng)
        return {
            name: _select([result[name] for result in results], drawn) for name in self.common_shapes(results)
        }

    def common_shapes(self, results: Sequence[Mapping[str, Any]]) -> dict[str, tuple[int, ...]]:
        """Returns each field's shape after the choice, or raises ChainError if the branches disagree."""
        uneven = {name for result in results for name in result.keys() ^ results[0].keys()}
        if uneven:
            raise ChainError(f"In {self}, only some examples would have {min(uneven)!r}. Apply that to all.")
        common = {}
        for name in results[0]:
            shapes = {result[name].shape for result in results}
            common[name] = max(shapes)
            allowed = {common[name]}
            if name == "image":  # A gray image fills every channel of one that has colours.
                allowed.add((*common[name][:-1], 1))
            if shapes - allowed:
                raise ChainError(
                    f"In {self}, {name!r} would have the shapes {' and '.join(map(str, sorted(shapes)))}. "
                    "Make every choice give one."
                )
        return common


def _select(options: list[jax.Array], drawn: jax.Array) -> jax.Array:
    selected = options[0]
    if all(option is selected for option in options):
        return selected
    drawn = drawn.reshape(-1, *[1] * (selected.ndim - 1))
    for number, option in enumerate(options[1:], start=1):
        selected = jnp.where(drawn == number, option, selected)
    return selected


class maybe(Choice):
    """Applies a transform to each example with probability `p`.

    If the transform draws once for the whole batch, as `mixup` does, the choice is also made once for the
    whole batch.

    Args:
        transform: The transform. It must keep the batch's fields, and the size and range of its images.
            `grayscale` is allowed, and puts the gray value in every channel.
        p: The probability of applying it.

    Example:
        ip.maybe(ip.gaussian_blur(), p=0.5)
    """

    transform: Transform
    p: float = 0.5

    def check(self) -> None:
        super().check()
        check_probability("p", self.p)

    @property
    def inner(self) -> tuple[Transform, ...]:
        return self.transform, chain()

    @property
    def branch_weights(self) -> Sequence[float]:
        return self.p, 1 - self.p


class OneOf(Choice):
    """The step that `one_of` returns."""

    transforms: tuple[Transform, ...]
    weights: tuple[float, ...] | None = None

    def check(self) -> None:
        super().check()
        if not self.transforms:
            raise ValueError("one_of needs transforms to choose from, as in one_of(mixup(0.8), cutmix(1.0)).")
        weights = np.asarray(self.branch_weights)
        if not (
            weights.shape == (len(self.transforms),) and weights.min() >= 0 and 0 < weights.sum() < np.inf
        ):
            raise ValueError(
                f"weights must be a number of at least 0 for each transform, not {self.weights}."
            )

    def __repr__(self) -> str:
        weights = [] if self.weights is None else [f"weights={self.weights}"]
        return f"one_of({', '.join([*map(repr, self.transforms), *weights])})"

    @property
    def inner(self) -> tuple[Transform, ...]:
        return self.transforms

    @property
    def branch_weights(self) -> Sequence[float]:
        return [1] * len(self.transforms) if self.weights is None else self.weights


def one_of(*transforms: Transform, weights: Sequence[float] | None = None) -> Transform:
    """Applies one of several transforms, chosen at random, to each example.

    If any of them draws once for the whole batch, as `mixup` and `cutmix` do, the choice is also made once
    for the whole batch.

    Args:
        *transforms: The transforms to choose from. All must give the same fields, and images of the same size
            and range.
        weights: The relative probability of each transform. By default they are equal.

    Returns:
        A `Transform`.

    Example:
        ip.one_of(ip.mixup(0.8), ip.cutmix(1.0))
    """
    return OneOf(transforms, None if weights is None else tuple(weights))
