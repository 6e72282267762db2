"""What a transform is, and how transforms combine."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from input_pipeline.transforms.moves import Move, PerImage
from input_pipeline.transforms.resample import move_images
from input_pipeline.transforms.rng import Draws, Rng

Batch = dict[str, jax.Array]


class Step(NamedTuple):
    name: str  # keys the step's draws, so renaming one changes what a seed gives
    run: Callable[..., Any]  # (batch, rng) to the new batch; or if geometric, (height, width, rng) to a move
    geometric: bool = False
    takes_numpy: bool = False  # whether `run` gives NumPy for NumPy, and treats each row by itself
    fused: Any = None  # its settings, where `fused` has a loop for it


@dataclasses.dataclass(frozen=True, eq=False)
class Transform:
    """A pure function of `(batch, draws)`, the pair that `Loader.raw` gives."""

    steps: tuple[Step, ...]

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
        batch = {name: jnp.asarray(value) for name, value in batch.items()}
        remaining = self.with_rngs(jnp.asarray(draws.keys))[draws.steps_done :]
        for geometric, group in itertools.groupby(remaining, lambda pair: pair[0].geometric):
            pairs = list(group)
            if geometric:
                images = field(batch, "image", pairs[0][0].name)
                batch = {
                    **batch,
                    "image": move_images(images, _plan(pairs, images.shape[1], images.shape[2])),
                }
            else:
                for step, rng in pairs:
                    batch = step.run(batch, rng)
        return batch

    def leading_moves(self, heights: PerImage, widths: PerImage, keys: Any) -> list[Move]:
        """What the geometric transforms at the start of the chain do to images of these sizes."""
        return _plan(
            itertools.takewhile(lambda pair: pair[0].geometric, self.with_rngs(keys)), heights, widths
        )

    def with_rngs(self, keys: Any) -> list[tuple[Step, Rng]]:
        occurrences: Mapping[str, Any] = collections.defaultdict(itertools.count)
        return [(step, Rng(keys, f"{step.name}/{next(occurrences[step.name])}")) for step in self.steps]

    def __repr__(self) -> str:
        return f"chain({', '.join(step.name for step in self.steps)})"


def _plan(steps: Iterable[tuple[Step, Rng]], height: PerImage, width: PerImage) -> list[Move]:
    moves = []
    for step, rng in steps:
        moves.append(step.run(height, width, rng))
        height, width = moves[-1][:2]
    return moves


def chain(*transforms: Transform) -> Transform:
    """Applies `transforms` in order. Inserting one leaves the draws of other kinds as they were."""
    for each in transforms:
        if not isinstance(each, Transform):
            raise ValueError(
                f"{each!r} is not a transform. Call ours, as in random_flip(); join several with "
                "chain(a, b); wrap a function of your own in map_examples or map_batch."
            )
    return Transform(tuple(step for each in transforms for step in each.steps))


def batch_transform(name: str, apply: Callable[[Batch, Rng], Batch], **about: Any) -> Transform:
    return Transform((Step(name, apply, **about),))


def geometric_transform(name: str, plan: Callable[[PerImage, PerImage, Rng], Move]) -> Transform:
    return Transform((Step(name, plan, geometric=True),))


def image_transform(name: str, apply: Callable[[jax.Array, Rng], jax.Array], **about: Any) -> Transform:
    """A transform that changes "image", of shape (B, H, W, C), and nothing else."""
    return batch_transform(
        name, lambda batch, rng: {**batch, "image": apply(field(batch, "image", name), rng)}, **about
    )


def field(batch: Batch, name: str, user: str) -> jax.Array:
    if name not in batch:
        raise ValueError(f"{user} needs the field {name!r}, but the batch has only {', '.join(batch)}.")
    return batch[name]


def map_examples(fn: Callable[[Batch, jax.Array], Batch], *, name: str | None = None) -> Transform:
    """Applies your JAX function `fn(example, key) -> example` to each example.

    `key` is the example's own `jax.random` key. It depends on `name`, by default the function's.
    """
    return _user_transform(fn, name, lambda batch, rng: jax.vmap(fn)(batch, rng.example_keys()))


def map_batch(fn: Callable[[Batch, jax.Array], Batch], *, name: str | None = None) -> Transform:
    """Applies your JAX function `fn(batch, key) -> batch`, with one `jax.random` key a step."""
    return _user_transform(fn, name, lambda batch, rng: fn(dict(batch), rng.batch_key()))


def _user_transform(fn: Any, name: str | None, run: Callable[[Batch, Rng], Any]) -> Transform:
    if not callable(fn):
        raise ValueError(f"Expected a function of (fields, key), not {fn!r}.")
    name = name or getattr(fn, "__name__", type(fn).__name__)

    def apply(batch: Batch, rng: Rng) -> Batch:
        result = run(batch, rng)
        if not isinstance(result, Mapping):
            raise ValueError(f"{name} must return a dict of fields, as in {{**example, 'image': image}}.")
        # Dropping the mask would make evaluation count its padding.
        return {**{key: batch[key] for key in ("id", "mask") if key in batch}, **result}

    return batch_transform(f"user:{name}", apply)
