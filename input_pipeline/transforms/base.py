"""What a transform is, and how transforms combine."""

import abc
import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from input_pipeline.base.schema import BYTES, Range, Role, looks_channels_first
from input_pipeline.base.values import Value
from input_pipeline.transforms.flow import Flow, MisfitError, has_bytes
from input_pipeline.transforms.resample import FOLLOWERS
from input_pipeline.transforms.rng import Draws, Rng
from input_pipeline.transforms.warp import PerImage, Warp

Batch = dict[str, jax.Array]


class Transform:
    """A pure function of `(batch, draws)`, the pair that `Loader.raw` gives.

    It is a value: it compares by its arguments, pickles, and prints as the call that made it.
    """

    def __init__(self, steps: Iterable["Step"]) -> None:
        self._steps = tuple(steps)

    @property
    def steps(self) -> tuple["Step", ...]:
        return self._steps

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.steps == other.steps

    def __hash__(self) -> int:
        return hash(self.steps)

    def __repr__(self) -> str:
        return f"chain({', '.join(map(repr, self.steps))})"

    def __call__(self, batch: Batch, draws: Draws) -> Batch:
        if not isinstance(draws, Draws):
            raise ValueError("A transform takes the batch and draws that loader.raw(step) gives, not a key.")
        sharding = jax.typeof(draws.keys).sharding
        if not sharding.mesh.explicit_axes:
            return self._apply(batch, draws)
        # Gathers and reversals have no sharding rule on explicit axes, so the compiler decides.
        by_rows = NamedSharding(sharding.mesh, PartitionSpec(sharding.spec[0]))
        return jax.jit(lambda *args: self._apply_on_auto_axes(by_rows, *args))(batch, draws)

    def _apply_on_auto_axes(self, by_rows: NamedSharding, batch: Batch, draws: Draws) -> Batch:
        with jax.sharding.use_abstract_mesh(by_rows.mesh.abstract_mesh):
            return jax.sharding.auto_axes(self._apply, out_sharding=by_rows.spec)(batch, draws)

    def _apply(self, batch: Batch, draws: Draws) -> Batch:
        batch, keys = {name: jnp.asarray(value) for name, value in batch.items()}, jnp.asarray(draws.keys)
        links, done = links_of(self), draws.steps_done
        if self.steps[: len(done)] == done:
            links = links[len(done) :]
        elif any(map(_is_geometric, links)):
            raise MisfitError(
                f"This batch's photos went through {Transform(done)} as they were decoded, so {self} cannot "
                "start from the originals. Make a loader with that transform, and use its raw batches."
            )
        return run_links(links, batch, keys, draws.roles, Flow.into(batch, draws.full_range))


class Step(Value, Transform):
    """A transform that is no chain. Its fields are its arguments."""

    keeps_range: ClassVar[bool] = False  # whether "image" leaves it on the scale that it came on
    takes_bytes: ClassVar[bool] = False  # whether it is written for 0 to 255, to which others are brought

    @property
    def steps(self) -> tuple["Step", ...]:
        return (self,)

    @property
    def kind(self) -> str:
        """It keys the step's draws, so renaming one changes what a seed gives."""
        return type(self).__name__

    def field(self, batch: Batch, name: str) -> jax.Array:
        if name not in batch:
            raise MisfitError(
                f"{self.kind} needs the field {name!r}, but the batch has only {', '.join(batch)}."
            )
        return batch[name]

    def need_images(self, batch: Batch, flow: Flow, *, exactly: bool = True) -> jax.Array:
        """For a step that takes axes 1 and 2 of "image" for its sides; with `exactly`, of four axes."""
        shape = (images := self.field(batch, "image")).shape
        has_views = len(shape) > 4 and shape[1] < shape[3]  # a short axis before long ones is seldom a side
        if len(shape) != 4 and (exactly or len(shape) < 3 or has_views):
            raise MisfitError(self._needs_plain_images(images))
        if len(shape) > 4 or (looks_channels_first(shape[1:]) and flow.is_reshaped):
            flow.doubts.append(self._needs_plain_images(images))
        return images

    def _needs_plain_images(self, images: jax.Array) -> str:
        return (
            f"{self.kind} takes images of shape (B, H, W, C), not {images.shape}. "
            "Put it before the step that reshapes them."
        )

    def admit(self, batch: Batch, flow: Flow) -> None:
        """Raises MisfitError unless it can take this. It is called as the chain is traced."""

    def record(self, before: Batch, after: Batch, flow: Flow) -> None:
        """Says what it has done to the batch. What is not the same array is unknown from here on."""
        if after.get("label") is not before.get("label"):
            flow.has_own_labels = False
        if after.get("image") is before.get("image"):
            return
        for name, maker in flow.twins.items():
            if name in after and after[name] is before.get(name):
                flow.doubts.append(f"{self.kind} changes 'image' but not {name!r}. Put {maker} after it.")
        if not self.keeps_range:
            flow.is_reshaped |= (
                len({getattr(each.get("image"), "shape", None) for each in (before, after)}) > 1
            )
            flow.full = BYTES if has_bytes(after) and not has_bytes(before) else flow.full
            flow.pixels, flow.scaled_by = flow.full if has_bytes(after) else None, repr(self)


class GeometricStep(Step, abc.ABC):
    """It only says where pixels go. Every field with a role then follows."""

    keeps_range = True

    @abc.abstractmethod
    def move(self, warp: Warp, rng: Rng) -> Warp: ...

    def admit(self, batch: Batch, flow: Flow) -> None:
        self.need_images(batch, flow, exactly=False)


class BatchStep(Step, abc.ABC):
    # Whether `apply` gives NumPy for NumPy and treats each row by itself, so that it can run on the host.
    takes_numpy: ClassVar[bool] = False

    @abc.abstractmethod
    def apply(self, batch: Batch, rng: Rng) -> Batch: ...


class ImageStep(BatchStep):
    """It changes "image", of shape (B, H, W, C), and nothing else."""

    @abc.abstractmethod
    def change(self, images: jax.Array, rng: Rng) -> jax.Array: ...

    def apply(self, batch: Batch, rng: Rng) -> Batch:
        return {**batch, "image": self.change(self.field(batch, "image"), rng)}


class Link(NamedTuple):
    """A step in its chain. How many of its kind come before it keys its draws too."""

    step: Any
    occurrence: int

    def rng(self, keys: Any) -> Rng:
        return Rng(keys, f"{self.step.kind}/{self.occurrence}")

    def apply(self, batch: Any, keys: Any) -> Any:
        return self.step.apply(batch, self.rng(keys))


def chain(*transforms: Transform) -> Transform:
    """Applies `transforms` in order. Inserting one leaves the draws of other kinds as they were."""
    for each in transforms:
        if not isinstance(each, Transform):
            raise ValueError(
                f"{each!r} is not a transform. Call ours, as in random_flip(); join several with "
                "chain(a, b); wrap a function of your own in map_examples or map_batch."
            )
    return Transform(step for each in transforms for step in each.steps)


def links_of(transform: Transform) -> Sequence[Link]:
    occurrences: dict[str, Any] = collections.defaultdict(itertools.count)
    return [Link(step, next(occurrences[step.kind])) for step in transform.steps]


def run_links(
    links: Sequence[Link], batch: Batch, keys: Any, roles: Iterable[tuple[str, Role]], flow: Flow
) -> Batch:
    """Under `jit`. Neighbouring geometric steps make one warp."""
    for geometric, group in itertools.groupby(links, _is_geometric):
        for some in [list(group)] if geometric else ([link] for link in group):
            step, before = some[0].step, batch
            for link in some:
                link.step.admit(batch, flow)
            if geometric:
                warp = warp_of(some, batch["image"].shape[1], batch["image"].shape[2], keys)
                batch = {**batch, **{name: FOLLOWERS[role](batch[name], warp) for name, role in roles}}
            elif step.takes_bytes and flow.full and flow.full != BYTES:
                batch = some[0].apply(_rescaled(batch, flow.full, BYTES), keys)
                batch = _rescaled(batch, BYTES, flow.full) if step.keeps_range else batch
            else:
                batch = some[0].apply(batch, keys)
            step.record(before, batch, flow)
    return batch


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
    return warp


def _is_geometric(link: Link) -> bool:
    return isinstance(link.step, GeometricStep)
