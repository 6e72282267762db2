"""Applies edits in JAX. This defines the pixels that native/edits.c computes on the host.

An edit is one operation on one image, written as a row of numbers: its `Edit`, and then its amounts. Policies
and their like only draw a table of edits, so a new policy needs nothing new on the host or under `jit`.
"""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from input_pipeline.native.binding import BLUR_BITS, EDIT_LENGTH, Edit
from input_pipeline.transforms.boxes import moves_of_matrices
from input_pipeline.transforms.color import box_mask
from input_pipeline.transforms.resample import (
    Taps,
    cubic_taps,
    interpolate,
    linear_taps,
    truncate_to_bytes,
)
from input_pipeline.transforms.state import SpatialField
from input_pipeline.transforms.warp import array_module

Row = tuple[float, ...]
# Pillow's affine matrix. It takes an output pixel's (x, y, 1) to its input x, and then y. Pixel centres lie
# at halves.
Matrix = tuple[float, float, float, float, float, float]
MapOverImages = Callable[[Callable[..., jax.Array], jax.Array, jax.Array], jax.Array]

MOVES = (Edit.MOVE_NEAREST, Edit.MOVE_BILINEAR, Edit.MOVE_BICUBIC)

_PILLOW_ONE = 1 << 16  # Pillow finds the nearest pixel in units of one over this.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_SHIFT_COLUMNS, _FILL_COLUMN = (3, 6), 7  # These are places in a move's row.


def rotation(degrees: float, height: int, width: int) -> Matrix:
    """Returns the matrix that turns an image anticlockwise about its middle."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    x, y = width / 2, height / 2
    return cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y


def blur_row(sigma: float) -> Row:
    """Returns the edit whose three passes of a box filter have a Gaussian's variance (Gwosdek et al. 2011).

    Its amounts are the whole part of the box's radius, the integer weight of each pixel within that, and the
    weight of the next pixel on each side. Integers make every pass round alike on the host and under `jit`.
    """
    variance = sigma**2 / 3
    whole = math.floor((math.sqrt(12 * variance + 1) - 1) / 2)
    spare = (2 * whole + 1) * (3 * variance - whole * (whole + 1))
    radius = whole + spare / (6 * ((whole + 1) ** 2 - variance))
    inner = int(np.float32(1 << BLUR_BITS) / np.float32(2 * radius + 1))  # Pillow divides in float32.
    return Edit.BLUR.row(whole, inner, ((1 << BLUR_BITS) - (2 * whole + 1) * inner) // 2)


def moves_for(field: SpatialField, dtype: np.dtype, table: Any) -> Any:
    """Returns the table for a field other than "image", which follows only the edits that move pixels."""
    xp = array_module(table)
    columns, kinds = np.arange(EDIT_LENGTH), table[..., :1]
    table = xp.where(np.isin(columns, _SHIFT_COLUMNS), table * field.multiple, table)
    if not field.kind.is_interpolated:
        table = xp.where(columns == 0, int(Edit.MOVE_NEAREST), table)
    # Only a uint8 image takes the policy's fill value. In a depth map, that gray would be read as a depth.
    if not field.kind.is_interpolated or dtype != np.uint8:
        table = xp.where(columns == _FILL_COLUMN, field.fill_for(dtype), table)
    return xp.where(xp.isin(kinds, np.array(MOVES)), table, 0)


def box_moves(table: Any, height: int, width: int) -> Any:
    """Returns the moves that boxes follow, given the edits of images of this size."""
    return moves_of_matrices(table[..., 1:7], (table[..., :1] == np.array(MOVES)).any(axis=-1), height, width)


def one_by_one(edit: Callable[..., jax.Array], images: jax.Array, rows: jax.Array) -> jax.Array:
    """Loops over the images, so that each runs only the branch that it drew."""
    return jax.lax.map(lambda pair: edit(*pair), (images, rows))


def all_at_once(edit: Callable[..., jax.Array], images: jax.Array, rows: jax.Array) -> jax.Array:
    """Vectorizes over the images, so that each runs every branch."""
    return jax.vmap(edit)(images, rows)


def _map_for_platform(edit: Callable[..., jax.Array], images: jax.Array, rows: jax.Array) -> jax.Array:
    """Loops only on a CPU. An accelerator would launch kernels for each image, and gather all the rows."""
    cpu, others = (functools.partial(way, edit) for way in (one_by_one, all_at_once))
    return jax.lax.platform_dependent(images, rows, cpu=cpu, default=others)


def apply_edits(
    images: jax.Array, table: jax.Array, kinds: Collection[Edit], over: MapOverImages = _map_for_platform
) -> jax.Array:
    """Applies each image's edits. uint8 stays uint8, and other dtypes become float32 unless only copied.

    Args:
        images: A batch of shape (B, H, W, C).
        table: The edits, of shape (B, edits, EDIT_LENGTH).
        kinds: The kinds of edit that the table may hold. Only these are compiled.
        over: How to map over the images.
    """
    kinds = sorted({*kinds} - {Edit.NOTHING})
    if not kinds:
        return images
    if images.dtype != np.uint8 and kinds != [Edit.MOVE_NEAREST]:
        images = images.astype(jnp.float32)
    branches: list[Any] = [lambda image, _: image, *(functools.partial(_apply_edit, kind) for kind in kinds)]
    branch_numbers = np.array([kinds.index(kind) + 1 if kind in kinds else 0 for kind in Edit])

    def apply_row(image: jax.Array, row: jax.Array) -> tuple[jax.Array, None]:
        number = jnp.asarray(branch_numbers)[row[0].astype(int)]
        return jax.lax.switch(number, branches, image, row[1:]), None

    def apply_rows(image: jax.Array, rows: jax.Array) -> jax.Array:
        return jax.lax.scan(apply_row, image, rows)[0]

    return (over if len(kinds) > 1 else all_at_once)(apply_rows, images, table)


def _apply_edit(kind: Edit, image: jax.Array, amounts: jax.Array) -> jax.Array:
    if kind is Edit.MOVE_NEAREST:
        return _move_nearest(image, amounts)
    if kind is Edit.BLUR:
        return _blur(image, amounts)
    new = _EDITS[kind](image.astype(jnp.float32), amounts)
    if image.dtype == np.uint8:
        return truncate_to_bytes(new)
    return new if kind in MOVES else new.clip(0, 255)


def _move_nearest(image: jax.Array, amounts: jax.Array) -> jax.Array:
    y, x = jnp.indices(image.shape[:2])
    a, b, c, d, e, f, fill = amounts

    def pixels(across: jax.Array, down: jax.Array, start: jax.Array) -> jax.Array:
        entries = jnp.stack([across, down, start + (across + down) / 2])
        per_column, per_row, origin = jnp.floor(entries * _PILLOW_ONE + 0.5).astype(int)
        return (per_column * x + per_row * y + origin) // _PILLOW_ONE

    rows, columns = pixels(d, e, f), pixels(a, b, c)
    return _fill_outside(image.at[rows, columns].get(mode="clip"), rows, columns, fill)


def _move_blended(taps: Taps, image: jax.Array, amounts: jax.Array) -> jax.Array:
    y, x = jnp.indices(image.shape[:2]) + 0.5
    a, b, c, d, e, f, fill = amounts
    rows, columns = d * x + e * y + f, a * x + b * y + c
    return _fill_outside(
        interpolate(image, rows, columns, (0, 0, *image.shape[:2]), taps), rows, columns, fill
    )


def _fill_outside(new: jax.Array, rows: jax.Array, columns: jax.Array, fill: jax.Array) -> jax.Array:
    is_inside = (rows >= 0) & (rows < new.shape[0]) & (columns >= 0) & (columns < new.shape[1])
    return jnp.where(is_inside.reshape(is_inside.shape + (1,) * (new.ndim - 2)), new, fill.astype(new.dtype))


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


def _scale_about(base: jax.Array, image: jax.Array, amounts: jax.Array) -> jax.Array:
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
    """Applies a box filter three times along each axis. Bytes are rounded each time, as in Pillow."""
    whole, inner, outer = amounts[:3]

    def box_sums(values: jax.Array, axis: int, reach: jax.Array) -> jax.Array:
        # The pixels at the edges repeat without end.
        side = values.shape[axis]
        edges = np.concatenate([[-np.inf], np.arange(side - 1) + 0.5, [np.inf]]).astype(np.float32)
        counts = jnp.diff((edges - jnp.arange(side)[:, None]).clip(-reach, reach)).astype(np.float32)
        formula = "xw,hwc->hxc" if axis else "yh,hwc->ywc"
        return jnp.einsum(formula, counts, values.astype(np.float32), precision="highest")

    for axis in (1, 1, 1, 0, 0, 0):
        within = box_sums(image, axis, whole + 0.5)
        beside = box_sums(image, axis, whole + 1.5) - within
        if image.dtype == np.uint8:
            total = within.astype(np.uint32) * inner.astype(np.uint32)
            total += beside.astype(np.uint32) * outer.astype(np.uint32)
            image = ((total + (1 << BLUR_BITS - 1)) >> BLUR_BITS).astype(np.uint8)
        else:
            image = (within * inner + beside * outer) / (1 << BLUR_BITS)
    return image


_EDITS: dict[Edit, Callable[[jax.Array, jax.Array], jax.Array]] = {
    Edit.MOVE_BILINEAR: functools.partial(_move_blended, linear_taps),
    Edit.MOVE_BICUBIC: functools.partial(_move_blended, cubic_taps),
    Edit.AUTO_CONTRAST: _auto_contrast,
    Edit.EQUALIZE: _equalize,
    Edit.POSTERIZE: lambda image, amounts: image // amounts[0] * amounts[0],
    Edit.SOLARIZE: lambda image, amounts: jnp.where(image < amounts[0], image, 255 - image),
    Edit.SOLARIZE_ADD: lambda image, amounts: jnp.where(image < 128, image + amounts[0], image),
    Edit.SCALE_ABOUT: lambda image, amounts: _scale_about(amounts[1], image, amounts),
    Edit.CONTRAST: lambda image, amounts: _scale_about(_gray(image).mean().round(), image, amounts),
    Edit.COLOR: lambda image, amounts: _scale_about(_gray(image), image, amounts),
    Edit.SHARPNESS: lambda image, amounts: _scale_about(_smooth(image), image, amounts),
    Edit.FILL: _fill,
}
