"""What a transform is, and how transforms combine."""

import abc
import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from input_pipeline.base.schema import BYTES, Range, looks_channels_first
from input_pipeline.base.values import Value
from input_pipeline.transforms.flow import Flow, MisfitError, has_bytes
from input_pipeline.transforms.resample import FOLLOWERS
from input_pipeline.transforms.rng import Draws, Rng
from input_pipeline.transforms.view_fields import gathered, opened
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
        if (links := links_left(self, draws.steps_done)) is None:
            if any(isinstance(step, GeometricStep) or step.prefers_host for step in steps_within(self)):
                raise MisfitError(
                    f"This batch's images went through {Transform(draws.steps_done)} on the host, so {self} "
                    "cannot start from the originals. Make a loader with that transform, and use its raw batches."
                )
            links = links_of(self)
        return run_links(links, batch, keys, Flow.into(batch, draws.full_range, dict(draws.roles)))


class Step(Value, Transform):
    """A transform that is no chain. Its fields are its arguments."""

    takes_bytes: ClassVar[bool] = False  # whether it is written for 0 to 255, to which others are brought

    @property
    def keeps_range(self) -> bool:
        """Whether "image" leaves it on the scale that it came on."""
        return False

    @property
    def changes_only_images(self) -> bool:
        """And what moves with them. After `views`, such a step is applied to each view."""
        return False

    @property
    def is_by_batch(self) -> bool:
        """Whether it draws once for the whole batch."""
        return False

    @property
    def is_edit(self) -> bool:
        """Whether it has `edits`, so that the host's loops can do it."""
        return False

    @property
    def prefers_host(self) -> bool:
        """Whether it is worth running there, along with all that comes before it."""
        return False

    @property
    def inner(self) -> tuple[Transform, ...]:
        """The transforms that it holds."""
        return ()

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

    def run(self, batch: Batch, rng: Rng, flow: Flow) -> Batch:
        """Under `jit`. Geometric steps have no need of it."""
        raise NotImplementedError

    def edits(self, shape: tuple[int, ...], rng: Rng) -> Any:
        """What it draws for a batch of uint8 images of this shape: (B, edits, LENGTH), as in edits.py."""
        raise NotImplementedError

    def left_after(self, done: "Step") -> list["Step"] | None:
        """What remains of it once the host has done that; or None if that is another step."""
        return [] if done == self else None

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

    keeps_range = changes_only_images = True

    @abc.abstractmethod
    def move(self, warp: Warp, rng: Rng) -> Warp: ...

    def admit(self, batch: Batch, flow: Flow) -> None:
        self.need_images(batch, flow, exactly=False)


class BatchStep(Step, abc.ABC):
    # Whether `apply` gives NumPy for NumPy and treats each row by itself, so that it can run on the host.
    takes_numpy: ClassVar[bool] = False

    @abc.abstractmethod
    def apply(self, batch: Batch, rng: Rng) -> Batch: ...

    def run(self, batch: Batch, rng: Rng, flow: Flow) -> Batch:
        return self.apply(batch, rng)


class ImageStep(BatchStep):
    """It changes "image", of shape (B, H, W, C), and nothing else."""

    changes_only_images = True

    @abc.abstractmethod
    def change(self, images: jax.Array, rng: Rng) -> jax.Array: ...

    def apply(self, batch: Batch, rng: Rng) -> Batch:
        return {**batch, "image": self.change(self.field(batch, "image"), rng)}


class Holder(Step):
    """It runs its `inner` transforms, whose steps say for themselves what they have done."""

    def check(self) -> None:
        chain(*self.inner)  # refuses what is no transform

    @property
    def keeps_range(self) -> bool:
        return all(step.keeps_range for step in chain(*self.inner).steps)

    @property
    def changes_only_images(self) -> bool:
        return all(step.changes_only_images for step in chain(*self.inner).steps)

    @property
    def is_by_batch(self) -> bool:
        return any(step.is_by_batch for step in chain(*self.inner).steps)

    def record(self, before: Batch, after: Batch, flow: Flow) -> None:
        pass


class Link(NamedTuple):
    """A step in its chain. How many of its kind come before it keys its draws too."""

    step: Any
    occurrence: int
    scope: str = ""  # and so does the branch or the view that it is in

    def rng(self, keys: Any) -> Rng:
        return Rng(keys, f"{self.scope}{self.step.kind}/{self.occurrence}")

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


def links_of(transform: Transform, scope: str = "") -> Sequence[Link]:
    occurrences: dict[str, Any] = collections.defaultdict(itertools.count)
    return [Link(step, next(occurrences[step.kind]), scope) for step in transform.steps]


def links_left(transform: Transform, done: Sequence[Step]) -> Sequence[Link] | None:
    """Those that are still to be run, or None if the transform does not start with `done`."""
    links, last = links_of(transform), len(done) - 1
    if not done:
        return links
    if len(links) <= last or transform.steps[:last] != tuple(done[:last]):
        return None
    rest = links[last].step.left_after(done[last])
    return None if rest is None else [*(links[last]._replace(step=step) for step in rest), *links[last + 1 :]]


def steps_within(*transforms: Transform) -> Iterator[Step]:
    """Their steps, and those that these hold."""
    for step in chain(*transforms).steps:
        yield from (step, *steps_within(*step.inner))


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
    return isinstance(link.step, GeometricStep)
