"""A new transform is a subclass of one of the base classes in `input_pipeline.transforms.base`.

These base classes are not public, so they may change between releases. For a transform in your own project,
`map_examples`, `map_batch` and `map_numpy` are the stable way.

| Base class | Implement | The step may change |
|---|---|---|
| `ImageStep` | `change(images, rng)` | Only `"image"` |
| `BatchStep` | `apply(batch, rng)` | Any field |
| `GeometricStep` | `move(geometry, rng)` | Where pixels go. Label maps, boxes and keypoints follow |
| `MenuStep`, in `transforms/policies.py` | `menu(height, width)` | The image, as a policy does |

```python
import jax.numpy as jnp

import input_pipeline as ip
from input_pipeline.transforms.base import GeometricStep, ImageStep


class random_invert(ImageStep):
    p: float = 0.5
    keeps_range = True  # Without this, later steps would not know the scale of the pixels.
    takes_bytes = True  # Images with a pixel_range are converted to 0 to 255 for this step, and back.

    def check(self):  # This is called when the step is made.
        if not 0 <= self.p <= 1:
            raise ValueError(f"p must be from 0 to 1, not {self.p}.")

    def check_input(self, batch, state):  # This is called when a loader is made.
        state.require_unscaled(self, "Put it before normalize.")

    def change(self, images, rng):
        return jnp.where(rng.uniform("invert")[:, None, None, None] < self.p, 255 - images, images)


class random_upside_down(GeometricStep):  # This works on arrays, encoded images and boxes alike.
    mirrors = True  # Keypoints must then have names that say which ones to swap.

    def move(self, geometry, rng):
        return geometry.flipped(down=rng.integers("flip", 2) == 1)


augment = ip.chain(random_upside_down(), random_invert(0.2), ip.normalize())
batch = ip.Loader(ip.load("mnist"), 8, transform=augment)[0]
```

**Arguments.** The fields of the class are its arguments. The base class makes it a frozen dataclass that
compares, prints and pickles. A list argument is kept as a tuple, and an array as a read-only copy.

**Names are permanent.** The draws are keyed by the name of the class and by the string that each draw is
given, such as `"invert"`. Workdirs store the names of the class and of its arguments. Never rename any of
these.

**Dtypes.** `change` should return uint8 when it is given uint8, as the built-in steps do.

**Checks.** `check` raises `ValueError` for invalid arguments. `check_input` may read only shapes and dtypes,
and has three ways to object to a batch:

- Raise `ChainError`, from `transforms/state.py`, if the step cannot take the batch.
- Call `state.refuse_in_loader(message)` if the step can take the batch, but the result is probably a mistake.
  Say in the message how to get that result on purpose. This raises only while a loader is being made, so
  finished runs can still predict.
- Append to `state.warnings` only if the batches are still correct, as on a slow path.

**Geometric steps.** A `Geometry` has the methods `cropped`, `flipped`, `resized` and `rotated`, which are
documented in `transforms/warp.py`. They keep a crop or a box inside the image, so to shift an image, give
`cropped` a `pad`.

**Policies.** A `MenuStep` lists edits, which are rows of numbers that `transforms/edits.py` defines. It then
runs both on the host and under `jit`, with no kernel of its own. A new kind of edit needs a number in `Edit`
in `native/binding.py`, the same number and a kernel in `native/edits.c`, and a JAX implementation in
`transforms/edits.py`.

**Adding it to the library.** Put a geometric step in `transforms/geometry.py`, and a colour operation in
`transforms/color.py`. Export it from `input_pipeline/__init__.py`, and add its reference implementation to
`tests/reference.py`.
"""

import abc
import collections
import itertools
import numbers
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
    """The type of every transform and chain: a pure function of a batch and its random draws.

    Do not construct it directly. Call a transform such as `random_flip()`, or join several with `chain`. A
    loader applies its transform itself. To apply it inside your own `jit` instead, call it on the pair that
    `Loader.raw` returns.

    Args:
        steps: The steps to apply, in order.

    Example:
        batch, draws = loader.raw(0)
        batch = jax.jit(loader.transform)(batch, draws)
    """

    def __init__(self, steps: Iterable["Step"]) -> None:
        self._steps = tuple(steps)

    @property
    def steps(self) -> tuple["Step", ...]:
        """The steps of the transform, in order. Nested chains are flattened."""
        return self._steps

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.steps == other.steps

    def __hash__(self) -> int:
        return hash(self.steps)

    def __repr__(self) -> str:
        return f"chain({', '.join(map(repr, self.steps))})"

    def __call__(self, batch: Batch, draws: Draws) -> Batch:
        """Applies the steps that the host has not already applied.

        Args:
            batch: A raw batch, from `Loader.raw` or from an iterator with `raw=True`.
            draws: The random draws that came with that batch. A `jax.random` key is rejected.

        Returns:
            The transformed batch.

        Raises:
            ValueError: If a step cannot take the batch, or if the host has already applied another chain's
                steps to it.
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
        takes_bytes: Whether it is written for pixels from 0 to 255. Other ranges are converted for it.
        moves_pixels: Whether it may move pixels although it is not geometric, as a policy does.
    """

    is_geometric: ClassVar[bool] = False
    takes_bytes: ClassVar[bool] = False
    moves_pixels: ClassVar[bool] = False

    @property
    def keeps_range(self) -> bool:
        """Whether the step leaves the range of "image" unchanged."""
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
        takes_numpy: Whether `apply` also works on NumPy arrays, and treats each row independently, so that
            the host can run it.
        picked_fields: The fields that the step consumes, and that `apply` can read from a store without a
            copy. The host passes each as a `Picked` or as a list of rows.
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


def check_probability(name: str, value: Any) -> None:
    """Raises ValueError unless the argument called `name` is a number from 0 to 1."""
    if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
        raise ValueError(f"{name} must be a probability from 0 to 1, not {value!r}.")


def chain(*transforms: Transform) -> Transform:
    """Joins transforms into one that applies them in order.

    Args:
        *transforms: The transforms, which may themselves be chains. With none, the result changes nothing.

    Returns:
        A `Transform`.

    Raises:
        ValueError: If an argument is not a transform.

    Example:
        augment = ip.chain(ip.random_crop(32, pad=4), ip.random_flip(), ip.normalize())
    """
    for transform in transforms:
        if not isinstance(transform, Transform):
            raise ValueError(
                f"{transform!r} is not a transform. Call ours, as in random_flip(); join several with "
                "chain(a, b); wrap a function of your own in map_examples or map_batch."
            )
    return Transform(step for transform in transforms for step in transform.steps)


def steps_within(*transforms: Transform) -> Iterator[Step]:
    """Yields every step of the transforms, including those inside `maybe`, `one_of` and `views`.

    Args:
        *transforms: The transforms to search. A step is yielded before the steps that it holds.
    """
    for step in chain(*transforms).steps:
        yield step
        yield from steps_within(*step.inner)


class Link(NamedTuple):
    """A step with its position in a chain, which keys the step's random draws.

    Attributes:
        step: The step.
        occurrence: How many steps of its kind come before it in its chain.
        scope: The name of the branch or view that the chain belongs to, if any.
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
    """Returns a `Link` for each of the transform's steps."""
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
    """Maps boxes from a transform's output back to its input images.

    This undoes the geometric steps, and clips the boxes to the part of each image that the output shows. For
    the batches of `eval_batches`, its method `original_boxes` is simpler.

    Args:
        transform: The transform that the images went through.
        boxes: The left, top, right and bottom edges, in an array of shape `(B, N, 4)`.
        heights: The height of each input image, or one height for all of them.
        widths: The widths, in the same form.
        keys: The `keys` of the batch's draws. They are needed only if a geometric step is random.

    Returns:
        The boxes in the pixels of the input images, with the shape `(B, N, 4)`.

    Raises:
        ValueError: If the transform has a policy, a function of yours, or a geometric step inside `maybe`,
            `one_of` or `views`.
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
