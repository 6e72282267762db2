"""Defines what a transform is, how transforms combine into chains, and how a chain runs in JAX."""

import abc
import collections
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from input_pipeline.hashing import Value
from input_pipeline.schema import BYTES, Range, looks_channels_first
from input_pipeline.transforms.boxes import follow, moves_of_warps, undo
from input_pipeline.transforms.resample import apply_warps
from input_pipeline.transforms.rng import Draws, Rng, blank_keys
from input_pipeline.transforms.state import (
    APPLY_IT_YOURSELF,
    ChainError,
    ChainState,
    has_bytes,
    may_have_moved_sides,
)
from input_pipeline.transforms.warp import Geometry, PerImage

Batch = dict[str, jax.Array]


class Transform:
    """A pure function of `(batch, draws)`, the pair that `Loader.raw` returns.

    A transform is a value: it compares by its arguments, pickles, and prints as the call that made it.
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
        """Applies the steps that the host has not applied already.

        Raises:
            ValueError: A step cannot take the batch, or the host has applied another chain's steps.
        """
        if not isinstance(draws, Draws):
            raise ValueError("A transform takes the batch and draws that loader.raw(step) gives, not a key.")
        sharding = jax.typeof(draws.keys).sharding
        by_rows = NamedSharding(sharding.mesh, PartitionSpec(sharding.spec[0]))
        return call_on_auto_axes(self._apply, by_rows, batch, draws)

    def _apply(self, batch: Batch, draws: Draws) -> Batch:
        links = links_after(self, draws.steps_done)
        if links is None:
            if any(step.is_geometric or step.prefers_host for step in steps_within(self)):
                raise ChainError(
                    f"This batch's images went through {Transform(draws.steps_done)} on the host, so {self} "
                    "cannot start from the originals. Use the raw batches of a loader with that transform."
                )
            links = links_of(self)
        batch = {name: jnp.asarray(values) for name, values in batch.items()}
        return run_links(links, batch, jnp.asarray(draws.keys), ChainState.start(batch, draws.meaning))


def call_on_auto_axes(function: Callable[..., Any], out_sharding: Sharding, *arguments: Any) -> Any:
    """Calls a function so that the compiler chooses its shardings, even on a mesh with explicit axes.

    Gathers and reversals have no sharding rule on such axes. There, the results get `out_sharding`.
    """
    if not (isinstance(out_sharding, NamedSharding) and out_sharding.mesh.explicit_axes):
        return function(*arguments)

    def call(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(out_sharding.mesh.abstract_mesh):
            return jax.sharding.auto_axes(function, out_sharding=out_sharding.spec)(*arguments)

    return jax.jit(call)(*arguments)


class Step(Value, Transform):
    """A transform that is not a chain. Its dataclass fields are its arguments.

    Attributes:
        is_geometric: Whether it only moves pixels. See `GeometricStep`.
        takes_bytes: Whether it is written for pixels on 0 to 255. Other ranges are converted for it.
        moves_pixels: Whether it may move pixels although it is not geometric, as a policy does.
    """

    is_geometric: ClassVar[bool] = False
    takes_bytes: ClassVar[bool] = False
    moves_pixels: ClassVar[bool] = False

    @property
    def keeps_range(self) -> bool:
        """Whether "image" leaves the step on the scale that it came on."""
        return False

    @property
    def changes_only_images(self) -> bool:
        """Whether it changes only "image" and what moves with it. After `views`, it applies to each view."""
        return False

    @property
    def draws_once(self) -> bool:
        """Whether it draws once for the whole batch."""
        return False

    @property
    def mixes_rows(self) -> bool:
        """Whether one example's result may depend on the batch's other examples."""
        return False

    @property
    def is_edit(self) -> bool:
        """Whether it implements `edits`, so that the host's kernel can apply it."""
        return False

    @property
    def prefers_host(self) -> bool:
        """Whether it is worth running on the host on every platform, with all the steps before it."""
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
        """The name that keys the step's draws. Renaming a step changes what a seed gives."""
        return type(self).__name__

    def check_input(self, batch: Batch, state: ChainState) -> None:
        """Raises ChainError unless the step can take this batch. Only shapes and dtypes may be read."""

    def check_source(self, read_first: Callable[[], Mapping[str, Any]]) -> None:
        """Raises ChainError if the source's values do not suit the step. `read_first` reads one row."""

    def run(self, batch: Batch, rng: Rng, state: ChainState) -> Batch:
        """Applies the step in JAX. Geometric steps implement `move` instead."""
        raise NotImplementedError

    def edits(self, shape: tuple[int, ...], rng: Rng) -> Any:
        """Draws a table of shape (B, edits, EDIT_LENGTH) for uint8 images of this shape. See edits.py."""
        raise NotImplementedError

    def remainder_after(self, done: "Step") -> list["Step"] | None:
        """Returns what remains of this step once the host has applied `done`, or None if that is another."""
        return [] if done == self else None

    def update_state(self, before: Batch, after: Batch, state: ChainState) -> None:
        """Records what the step has done. A field that is no longer the same array counts as changed."""
        if after.get("label") is not before.get("label"):
            state.has_source_labels = False
        if after.get("image") is before.get("image"):
            return
        for name, maker in state.derived_fields.items():
            if name in after and after[name] is before.get(name):
                state.refuse_in_loader(
                    f"{self.kind} changes 'image' but not {name!r}, so they would no longer match. Put "
                    f"{maker} after it. To change only 'image', {APPLY_IT_YOURSELF}."
                )
        if self.keeps_range:
            return
        old_shape, new_shape = (getattr(batch.get("image"), "shape", ())[1:] for batch in (before, after))
        if old_shape != new_shape and may_have_moved_sides(old_shape, new_shape):
            state.is_reshaped = True
        if has_bytes(after) or old_shape[-1:] != new_shape[-1:]:  # A function may have decoded latents.
            state.is_latent = False
        if has_bytes(after) and not has_bytes(before):
            state.full_range = BYTES
        state.pixel_range = state.full_range if has_bytes(after) else None
        state.scaled_by, state.scaled_peak, state.first_to_assume = repr(self), None, None

    def require_field(self, batch: Batch, name: str) -> jax.Array:
        """Returns a field of the batch, or raises ChainError if it has none of that name."""
        if name not in batch:
            raise ChainError(
                f"{self.kind} needs the field {name!r}, but the batch has only {', '.join(batch)}."
            )
        return batch[name]

    def require_images(self, batch: Batch, state: ChainState, *, any_rank: bool = False) -> jax.Array:
        """Returns "image", or raises ChainError unless its shape is (B, H, W, C).

        With `any_rank`, any axes or none may follow the height and width.
        """
        images = self.require_field(batch, "image")
        shape = images.shape
        message = (
            f"{self.kind} takes images of shape (B, H, W, C), not {shape}. "
            "Put it before the step that reshapes them."
        )
        has_views = len(shape) > 4 and shape[1] < shape[3]  # A short axis before long ones is seldom a side.
        if len(shape) != 4 and (not any_rank or len(shape) < 3 or has_views):
            raise ChainError(message)
        if state.is_reshaped and (len(shape) > 4 or looks_channels_first(shape[1:])):
            state.refuse_in_loader(
                f"{message} If axes 1 and 2 are their height and width, {APPLY_IT_YOURSELF}."
            )
        return images


class GeometricStep(Step, abc.ABC):
    """A step that only says where pixels go. The image and its label maps and boxes then follow.

    Attributes:
        resamples: Whether it resizes or rotates, and so needs images of shape (B, H, W, C).
        mirrors: Whether it may flip an image, so that left and right keypoints change places.
    """

    is_geometric = keeps_range = changes_only_images = True
    resamples: ClassVar[bool] = False
    mirrors: ClassVar[bool] = False

    @abc.abstractmethod
    def move(self, geometry: Geometry, rng: Rng) -> Geometry:
        """Returns the geometry with this step added."""

    def check_input(self, batch: Batch, state: ChainState) -> None:
        self.require_images(batch, state, any_rank=not self.resamples)
        state.refuse_fields_left_behind(self.kind, batch)
        if self.mirrors:
            state.refuse_unpaired_keypoints(self.kind, batch)


class BatchStep(Step, abc.ABC):
    """A step that may change any field.

    Attributes:
        takes_numpy: Whether `apply` also works on NumPy arrays, a row at a time, so that the host can run it.
        picked_fields: The fields that it uses up, and that `apply` can read where they lie in a store: as
            `Picked`, or as a list of rows.
    """

    takes_numpy: ClassVar[bool] = False
    picked_fields: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def apply(self, batch: Batch, rng: Rng) -> Batch: ...

    def run(self, batch: Batch, rng: Rng, state: ChainState) -> Batch:
        return self.apply(batch, rng)


class ImageStep(BatchStep):
    """A step that changes "image", of shape (B, H, W, C), and nothing else."""

    changes_only_images = True

    @abc.abstractmethod
    def change(self, images: jax.Array, rng: Rng) -> jax.Array: ...

    def apply(self, batch: Batch, rng: Rng) -> Batch:
        return {**batch, "image": self.change(self.require_field(batch, "image"), rng)}


class CompositeStep(Step):
    """A step that runs its `inner` transforms, whose steps update the state themselves."""

    def check(self) -> None:
        chain(*self.inner)  # This refuses what is not a transform.

    @property
    def inner_steps(self) -> tuple[Step, ...]:
        return chain(*self.inner).steps

    @property
    def keeps_range(self) -> bool:
        return all(step.keeps_range for step in self.inner_steps)

    @property
    def changes_only_images(self) -> bool:
        return all(step.changes_only_images for step in self.inner_steps)

    @property
    def draws_once(self) -> bool:
        return any(step.draws_once for step in self.inner_steps)

    @property
    def mixes_rows(self) -> bool:
        return any(step.mixes_rows for step in self.inner_steps)

    def update_state(self, before: Batch, after: Batch, state: ChainState) -> None:
        pass


def chain(*transforms: Transform) -> Transform:
    """Returns a transform that applies `transforms` in order.

    Inserting a transform into a chain leaves the random draws of other kinds of transform as they were.

    Raises:
        ValueError: An argument is not a transform.
    """
    for transform in transforms:
        if not isinstance(transform, Transform):
            raise ValueError(
                f"{transform!r} is not a transform. Call ours, as in random_flip(); join several with "
                "chain(a, b); wrap a function of your own in map_examples or map_batch."
            )
    return Transform(step for transform in transforms for step in transform.steps)


def steps_within(*transforms: Transform) -> Iterator[Step]:
    """Yields the transforms' steps, and the steps that those hold, at any depth."""
    for step in chain(*transforms).steps:
        yield step
        yield from steps_within(*step.inner)


class Link(NamedTuple):
    """A step at its place in a chain. The place keys the step's random draws.

    Attributes:
        step: The step.
        occurrence: How many steps of its kind come before it in its chain.
        scope: Names the branch or the view that the chain is, if any.
    """

    step: Any
    occurrence: int
    scope: str = ""

    @property
    def identity(self) -> str:
        return f"{self.scope}{self.step.kind}/{self.occurrence}"

    def rng(self, keys: Any) -> Rng:
        return Rng(keys, self.identity)


def links_of(transform: Transform, scope: str = "") -> Sequence[Link]:
    """Returns the transform's steps at their places."""
    occurrences: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
    return [Link(step, next(occurrences[step.kind]), scope) for step in transform.steps]


def links_after(transform: Transform, done: Sequence[Step]) -> Sequence[Link] | None:
    """Returns the links that are still to be run, or None if the transform does not start with `done`."""
    links, last = links_of(transform), len(done) - 1
    if not done:
        return links
    if len(links) <= last or transform.steps[:last] != tuple(done[:last]):
        return None
    remainder = links[last].step.remainder_after(done[last])
    if remainder is None:
        return None
    return [*(links[last]._replace(step=step) for step in remainder), *links[last + 1 :]]


def leading_geometry(links: Sequence[Link]) -> list[Link]:
    """Returns the geometric links at the start."""
    return list(itertools.takewhile(lambda link: link.step.is_geometric, links))


def geometry_of(links: Iterable[Link], height: PerImage, width: PerImage, keys: Any) -> Geometry:
    """Returns what geometric links do to images of these sizes."""
    geometry = Geometry(height, width)
    for link in links:
        geometry = link.step.move(geometry, link.rng(keys))
    geometry.require_fixed_size()
    return geometry


def boxes_before(
    transform: Transform, boxes: Any, heights: PerImage, widths: PerImage, keys: Any = None
) -> Any:
    """Maps boxes of shape (B, N, 4) from a transform's output back to images of these sizes.

    Only random steps need the `keys`.

    Raises:
        ValueError: If a step may move pixels in a way that cannot be undone, as a policy or a user's may.
    """
    for step in transform.steps:
        is_unknown = any(x.moves_pixels or x.kind.startswith("user:") for x in steps_within(step))
        if is_unknown or any(inner.is_geometric for inner in steps_within(*step.inner)):
            raise ValueError(
                f"Boxes cannot be mapped back through {step}. If it moves no pixels, map them back with "
                "another eval_batches that lacks it."
            )
    links = [link for link in links_of(transform) if link.step.is_geometric]
    geometry = geometry_of(links, heights, widths, blank_keys() if keys is None else keys)
    return undo(boxes, moves_of_warps(geometry, 1 if np.ndim(heights) == 0 and keys is None else len(boxes)))


def run_links(links: Sequence[Link], batch: Batch, keys: Any, state: ChainState) -> Batch:
    """Applies the links in JAX, and updates `state`. Consecutive geometric links run as one."""
    while links:
        group = leading_geometry(links) or links[:1]
        if group[0].step.changes_only_images and state.views.keys() & batch.keys():
            batch = _run_on_each_view(group, batch, keys, state)
        else:
            batch = _run_group(group, batch, keys, state)
        links = links[len(group) :]
    return batch


def _run_group(links: Sequence[Link], before: Batch, keys: Any, state: ChainState) -> Batch:
    step, rng = links[0].step, links[0].rng(keys)
    for link in links:
        if link.step.changes_only_images and not link.step.inner:
            state.refuse_latents(link.step)
        link.step.check_input(before, state)
    if state.first_to_assume is step:
        state.assumed.append((step, before["image"]))
    if step.is_geometric:
        _, height, width, *_ = before["image"].shape
        geometry, after = geometry_of(links, height, width, keys), dict(before)
        for field in state.spatial_fields(before):
            warps = geometry.warps_for(field.multiple, field.kind.is_interpolated)
            has_gaps = any(warp.margin or warp.filter.is_rotated for warp in warps)
            fill = field.fill_for(before[field.name].dtype) if has_gaps else 0
            after[field.name] = apply_warps(before[field.name], warps, fill)
        if boxes := state.box_fields(before):
            after |= follow(before, boxes, moves_of_warps(geometry, len(keys)))
    elif step.takes_bytes and state.full_range not in (None, BYTES):
        full_range: Any = state.full_range
        after = step.run({**before, "image": rescale(before["image"], full_range, BYTES)}, rng, state)
        if step.keeps_range:
            after["image"] = rescale(after["image"], BYTES, full_range)
    else:
        after = step.run(before, rng, state)
    step.update_state(before, after, state)
    return after


def _run_on_each_view(links: Sequence[Link], batch: Batch, keys: Any, state: ChainState) -> Batch:
    after = dict(batch)
    for name, start in dict(state.views).items():
        if name not in batch:
            continue
        results = []
        for number in range(batch[name].shape[1]):
            own_links = [link._replace(scope=f"{link.scope}{name}/{number}/") for link in links]
            state.views[name] = start.fork()
            view = open_view(batch, name, number, state.views)
            results.append(_run_group(own_links, view, keys, state.views[name]))
        after |= stack_views(name, results, shared_fields(batch, state.views), jnp.stack)
    return after


def rescale(images: jax.Array, old: Range, new: Range) -> jax.Array:
    """Converts pixels from one range to another in float32, which has room for 16 bits on any range."""
    stretch = (new[1] - new[0]) / (old[1] - old[0])
    return (images.astype(jnp.float32) - old[0]) * stretch + new[0]


def view_field_name(view: str, field: str) -> str:
    """Returns the name of a view's field in a batch: the view's own name for its images."""
    return view if field == "image" else f"{view}/{field}"


def shared_fields(batch: Mapping[str, Any], views: Collection[str]) -> dict[str, Any]:
    """Returns the fields of the batch that belong to none of these kinds of view."""
    prefixes = tuple(f"{view}/" for view in views)
    return {k: v for k, v in batch.items() if k not in views and not k.startswith(prefixes)}


def open_view(
    batch: Mapping[str, Any], name: str, number: int, views: Collection[str] = ()
) -> dict[str, Any]:
    """Returns one view as an ordinary batch, without the fields of the other `views`."""
    prefix = f"{name}/"
    own = {k.removeprefix(prefix): v[:, number] for k, v in batch.items() if k.startswith(prefix)}
    return {**shared_fields(batch, [name, *views]), **own, "image": batch[name][:, number]}


def stack_views(name: str, views: Sequence[Mapping[str, Any]], shared: Collection[str], stack: Any) -> Any:
    """Stacks each field of the views that is not `shared` along axis 1, under its name in a batch."""
    own = [field for field in views[0] if field not in shared]
    return {view_field_name(name, field): stack([view[field] for view in views], axis=1) for field in own}
