"""What a transform is, and how transforms combine."""

import abc
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from input_pipeline.hashing import Value
from input_pipeline.schema import BYTES, looks_channels_first
from input_pipeline.transforms.flow import (
    APPLY_IT_YOURSELF,
    Flow,
    MisfitError,
    has_bytes,
    may_have_moved_sides,
)
from input_pipeline.transforms.links import Batch, links_left, links_of, run_links
from input_pipeline.transforms.rng import Draws, Rng
from input_pipeline.transforms.warp import Warp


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
            if any(step.is_geometric or step.prefers_host for step in steps_within(self)):
                raise MisfitError(
                    f"This batch's images went through {Transform(draws.steps_done)} on the host, so {self} "
                    "cannot start from the originals. Use the raw batches of a loader with that transform."
                )
            links = links_of(self)
        return run_links(links, batch, keys, Flow.into(batch, draws.full_range, dict(draws.roles)))


class Step(Value, Transform):
    """A transform that is no chain. Its fields are its arguments."""

    is_geometric: ClassVar[bool] = False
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
        if flow.is_reshaped and (len(shape) > 4 or looks_channels_first(shape[1:])):
            flow.refuse_in_loader(
                f"{self._needs_plain_images(images)} If axes 1 and 2 are their height and width, "
                f"{APPLY_IT_YOURSELF}."
            )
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
                flow.refuse_in_loader(
                    f"{self.kind} changes 'image' but not {name!r}, so they would no longer match. Put "
                    f"{maker} after it. To change only 'image', first rename {name!r} with map_batch."
                )
        if not self.keeps_range:
            old, new = (getattr(each.get("image"), "shape", ())[1:] for each in (before, after))
            flow.is_reshaped |= old != new and may_have_moved_sides(old, new)
            flow.trusting = None
            flow.full = BYTES if has_bytes(after) and not has_bytes(before) else flow.full
            flow.pixels, flow.scaled_by = flow.full if has_bytes(after) else None, repr(self)


class GeometricStep(Step, abc.ABC):
    """It only says where pixels go. Every field with a role then follows."""

    is_geometric = keeps_range = changes_only_images = True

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


def chain(*transforms: Transform) -> Transform:
    """Applies `transforms` in order. Inserting one leaves the draws of other kinds as they were."""
    for each in transforms:
        if not isinstance(each, Transform):
            raise ValueError(
                f"{each!r} is not a transform. Call ours, as in random_flip(); join several with "
                "chain(a, b); wrap a function of your own in map_examples or map_batch."
            )
    return Transform(step for each in transforms for step in each.steps)


def steps_within(*transforms: Transform) -> Iterator[Step]:
    """Their steps, and those that these hold."""
    for step in chain(*transforms).steps:
        yield from (step, *steps_within(*step.inner))
