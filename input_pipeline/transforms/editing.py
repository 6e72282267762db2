"""Carrying out edits under `jit`, for images that the host does not take. native/color.py is its twin."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from input_pipeline.schema import UNLABELLED, ImageField, Kind
from input_pipeline.transforms.color import box_mask
from input_pipeline.transforms.edits import MOVES, Edit

Over = Callable[[Callable[..., jax.Array], jax.Array, jax.Array], jax.Array]

_ONE = 1 << 16  # Pillow finds the nearest pixel in these units
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_SLACK = 1e-3  # keeps a whole level from being cut down to the one below


def one_by_one(edit: Callable[..., jax.Array], images: jax.Array, rows: jax.Array) -> jax.Array:
    """Each image runs only the branch that it drew."""
    return jax.lax.map(lambda pair: edit(*pair), (images, rows))


def all_at_once(edit: Callable[..., jax.Array], images: jax.Array, rows: jax.Array) -> jax.Array:
    """Each image runs every branch."""
    return jax.vmap(edit)(images, rows)


def as_suits_the_device(edit: Callable[..., jax.Array], images: jax.Array, rows: jax.Array) -> jax.Array:
    """An accelerator would launch kernels for each image, and gather the rows from all its devices."""
    cpu, others = (functools.partial(way, edit) for way in (one_by_one, all_at_once))
    return jax.lax.platform_dependent(images, rows, cpu=cpu, default=others)


def edited(
    images: jax.Array, table: jax.Array, kinds: Collection[Edit], over: Over = as_suits_the_device
) -> jax.Array:
    """`table` is (B, edits, LENGTH). Those of other `kinds` are skipped. Blending gives uint8 or float32."""
    if not (kinds := sorted({*kinds} - {Edit.NOTHING})):
        return images
    if images.dtype != np.uint8 and kinds != [Edit.MOVE_NEAREST]:
        images = images.astype(jnp.float32)
    branches: list[Any] = [
        lambda image, _: image,
        *(functools.partial(_in_its_dtype, kind) for kind in kinds),
    ]
    numbers = np.array([kinds.index(kind) + 1 if kind in kinds else 0 for kind in Edit])

    def edit(image: jax.Array, rows: jax.Array) -> jax.Array:
        def once(image: jax.Array, row: jax.Array) -> tuple[jax.Array, None]:
            return jax.lax.switch(jnp.asarray(numbers)[row[0].astype(int)], branches, image, row[1:]), None

        return jax.lax.scan(once, image, rows)[0]

    return (over if len(kinds) > 1 else all_at_once)(edit, images, table)


def followed(values: jax.Array, role: Kind, table: jax.Array, kinds: Collection[Edit]) -> jax.Array:
    """Another field than "image", which only the moves reach."""
    if values.dtype != np.uint8:  # a policy's gray would be no gap's mark in a depth map
        table = table.at[..., 7].set(0)
    if role is ImageField or not {*kinds} & {*MOVES}:
        return edited(values, table, {*kinds} & {*MOVES})
    for rows in table.swapaxes(0, 1):
        moved = jax.vmap(_nearest)(values, rows[:, 1:].at[:, 6].set(UNLABELLED))
        does_move = jnp.isin(rows[:, 0], np.array(MOVES)).reshape(-1, *[1] * (values.ndim - 1))
        values = jnp.where(does_move, moved, values)
    return values


def _in_its_dtype(kind: Edit, image: jax.Array, amounts: jax.Array) -> jax.Array:
    if kind is Edit.MOVE_NEAREST:
        return _nearest(image, amounts)
    new = _EDITS[kind](image.astype(jnp.float32), amounts)
    if image.dtype == np.uint8:
        return (new + (0.5 if kind is Edit.BLUR else _SLACK)).clip(0, 255).astype(np.uint8)
    return new if kind in (*MOVES, Edit.BLUR) else new.clip(0, 255)


def _nearest(image: jax.Array, amounts: jax.Array) -> jax.Array:
    (y, x), (a, b, c, d, e, f, fill) = jnp.indices(image.shape[:2]), amounts

    def place(across: jax.Array, down: jax.Array, start: jax.Array) -> jax.Array:
        steps = jnp.floor(jnp.stack([across, down, start + (across + down) / 2]) * _ONE + 0.5).astype(int)
        return (steps[0] * x + steps[1] * y + steps[2]) // _ONE

    row, column = place(d, e, f), place(a, b, c)
    return _filled(image.at[row, column].get(mode="clip"), row, column, fill)


def _filled(new: jax.Array, row: jax.Array, column: jax.Array, fill: jax.Array) -> jax.Array:
    inside = (row >= 0) & (row < new.shape[0]) & (column >= 0) & (column < new.shape[1])
    return jnp.where(inside.reshape(inside.shape + (1,) * (new.ndim - 2)), new, fill.astype(new.dtype))


def _blended(taps: Callable[[Any], dict[int, Any]], image: jax.Array, amounts: jax.Array) -> jax.Array:
    (y, x), (a, b, c, d, e, f, fill) = jnp.indices(image.shape[:2]) + 0.5, amounts
    row, column = d * x + e * y + f, a * x + b * y + c

    def weighed(place: jax.Array, side: int) -> list[tuple[jax.Array, jax.Array]]:
        before, share = jnp.divmod(place - 0.5, 1)
        return [((before.astype(int) + n).clip(0, side - 1), w[..., None]) for n, w in taps(share).items()]

    down, across = weighed(row, image.shape[0]), weighed(column, image.shape[1])
    return _filled(sum(v * w * image[i, j] for i, v in down for j, w in across), row, column, fill)  # type: ignore[arg-type]


def _cubic(t: jax.Array) -> dict[int, jax.Array]:
    return {-1: -t * (1 - t) ** 2, 0: 1 - t * t * (2 - t), 1: t * (1 + t - t * t), 2: t * t * (t - 1)}


def _auto_contrast(image: jax.Array, _: jax.Array) -> jax.Array:
    low, high = image.min(axis=(0, 1)), image.max(axis=(0, 1))
    return jnp.where(high > low, (image - low) * 255 / (high - low), image)


def _equalize(image: jax.Array, _: jax.Array) -> jax.Array:
    def one_channel(values: jax.Array) -> jax.Array:
        levels = values.round().clip(0, 255).astype(int)
        counts = jnp.bincount(levels.ravel(), length=256)
        step = (levels.size - counts[levels.max()]) // 255
        return jnp.where(step > 0, ((counts.cumsum() - counts + step // 2) // step)[levels], values)

    return jax.vmap(one_channel, 2, 2)(image)


def _gray(image: jax.Array) -> jax.Array:
    return (image * _LUMA).sum(axis=2, keepdims=True).round() if image.shape[2] == 3 else image


def _away_from(base: jax.Array, image: jax.Array, amounts: jax.Array) -> jax.Array:
    return base + amounts[0] * (image - base)


def _smooth(image: jax.Array) -> jax.Array:
    rows = image[:-2] + image[1:-1] + image[2:]
    inner = rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:] + 4 * image[1:-1, 1:-1]
    return image.at[1:-1, 1:-1].set((inner / 13).round())


def _fill(image: jax.Array, amounts: jax.Array) -> jax.Array:
    row, column, height, width = amounts[:4].astype(int)
    return jnp.where(
        box_mask((1, *image.shape), row[None], column[None], height, width)[0], amounts[4], image
    )


def _blur(image: jax.Array, amounts: jax.Array) -> jax.Array:
    def thrice(side: int) -> jax.Array:
        """The share of the box that each pixel covers. The first and last reach on for ever."""
        edges = np.concatenate([[-np.inf], np.arange(side - 1) + 0.5, [np.inf]]).astype(np.float32)
        once = jnp.diff(((edges - jnp.arange(side)[:, None]) / (2 * amounts[0] + 1)).clip(-0.5, 0.5))
        return jnp.einsum("ij,jk,kl->il", once, once, once, precision="highest")

    return jnp.einsum(
        "yh,hwc,xw->yxc", thrice(len(image)), image, thrice(image.shape[1]), precision="highest"
    )


_EDITS: dict[Edit, Callable[[jax.Array, jax.Array], jax.Array]] = {
    Edit.MOVE_BILINEAR: functools.partial(_blended, lambda t: {0: 1 - t, 1: t}),
    Edit.MOVE_BICUBIC: functools.partial(_blended, _cubic),
    Edit.AUTO_CONTRAST: _auto_contrast,
    Edit.EQUALIZE: _equalize,
    Edit.POSTERIZE: lambda image, amounts: image // amounts[0] * amounts[0],
    Edit.SOLARIZE: lambda image, amounts: jnp.where(image < amounts[0], image, 255 - image),
    Edit.SOLARIZE_ADD: lambda image, amounts: jnp.where(image < 128, image + amounts[0], image),
    Edit.SCALE_ABOUT: lambda image, amounts: _away_from(amounts[1], image, amounts),
    Edit.CONTRAST: lambda image, amounts: _away_from(_gray(image).mean().round(), image, amounts),
    Edit.COLOR: lambda image, amounts: _away_from(_gray(image), image, amounts),
    Edit.SHARPNESS: lambda image, amounts: _away_from(_smooth(image), image, amounts),
    Edit.FILL: _fill,
    Edit.BLUR: _blur,
}
