"""Transforms that choose among others."""

import abc
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from input_pipeline.transforms.base import Batch, Holder, Transform, chain
from input_pipeline.transforms.edits import Edit
from input_pipeline.transforms.flow import Flow, MisfitError
from input_pipeline.transforms.links import Link, links_of, run_links
from input_pipeline.transforms.rng import Rng

_TICKETS = 1 << 23


class _Choice(Holder, abc.ABC):
    """`inner` are its branches."""

    @property
    @abc.abstractmethod
    def odds(self) -> Sequence[float]: ...

    def _drawn(self, rng: Rng) -> Any:
        ends = np.round(np.cumsum(self.odds) / sum(self.odds) * _TICKETS).astype(np.int32)
        return (rng.integers("branch", _TICKETS, whole_batch=self.is_by_batch)[:, None] >= ends).sum(axis=1)

    def _branches(self, rng: Rng) -> list[Sequence[Link]]:
        return [links_of(branch, f"{rng.identity}/{number}/") for number, branch in enumerate(self.inner)]

    @property
    def is_edit(self) -> bool:
        return all(step.is_edit for step in chain(*self.inner).steps)

    @property
    def prefers_host(self) -> bool:
        return self.is_edit

    def edits(self, shape: tuple[int, ...], rng: Rng) -> Any:
        drawn = self._drawn(rng)
        tables = [
            link.step.edits(shape, link.rng(rng.keys)) * (drawn == number)[:, None, None]
            for number, links in enumerate(self._branches(rng))
            for link in links
        ]
        return np.concatenate(tables, axis=1) if tables else Edit.NOTHING.rows(len(drawn))

    def run(self, batch: Batch, rng: Rng, flow: Flow) -> Batch:
        flows, drawn = [flow.forked() for _ in self.inner], self._drawn(rng)
        results = [
            run_links(links, batch, rng.keys, own)
            for links, own in zip(self._branches(rng), flows, strict=True)
        ]
        flow.join(self, flows)
        if odd := [name for each in results for name in each.keys() ^ results[0].keys()]:
            raise MisfitError(f"In {self}, only some examples would have {min(odd)!r}. Apply that to all.")
        return {name: self._picked(name, [each[name] for each in results], drawn) for name in results[0]}

    def _picked(self, name: str, options: list[jax.Array], drawn: jax.Array) -> jax.Array:
        if all(each is options[0] for each in options):
            return options[0]
        shapes = {each.shape for each in options}
        # A gray image fills every channel of one that has colours.
        if shapes - {max(shapes), *([(*max(shapes)[:-1], 1)] if name == "image" else [])}:
            raise MisfitError(
                f"In {self}, {name!r} would have the shapes {' and '.join(map(str, sorted(shapes)))}. "
                "Make every choice give one."
            )
        picked, drawn = options[0], drawn.reshape(-1, *[1] * (options[0].ndim - 1))
        for number, option in enumerate(options[1:], 1):
            picked = jnp.where(drawn == number, option, picked)
        return picked


class maybe(_Choice):
    """Applies `transform` to each example with odds `p`; or to the whole batch, if it draws once a batch.

    It must keep the images' size and range. After `grayscale`, every channel holds the gray.
    """

    transform: Transform
    p: float = 0.5

    def check(self) -> None:
        super().check()
        if not (isinstance(self.p, numbers.Real) and 0 <= self.p <= 1):
            raise ValueError(f"p must be odds on 0 to 1, not {self.p!r}.")

    @property
    def inner(self) -> tuple[Transform, ...]:
        return self.transform, chain()

    @property
    def odds(self) -> Sequence[float]:
        return self.p, 1 - self.p


class OneOf(_Choice):
    """What `one_of` gives."""

    transforms: tuple[Transform, ...]
    weights: tuple[float, ...] | None = None

    def check(self) -> None:
        super().check()
        if not self.transforms:
            raise ValueError("one_of needs transforms to choose from, as in one_of(mixup(0.8), cutmix(1.0)).")
        odds = np.asarray(self.odds)
        if not (odds.shape == (len(self.transforms),) and odds.min() >= 0 and 0 < odds.sum() < np.inf):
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
    def odds(self) -> Sequence[float]:
        return [1] * len(self.transforms) if self.weights is None else self.weights


def one_of(*transforms: Transform, weights: Sequence[float] | None = None) -> Transform:
    """Applies one of `transforms` to each example, at even odds or by `weights`.

    If any of them draws once a batch, as `mixup` and `cutmix` do, so does the choice. All must give one size
    and range.
    """
    return OneOf(transforms, None if weights is None else tuple(weights))
