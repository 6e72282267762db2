"""Describes where geometric steps move each pixel, without touching any pixels.

Consecutive geometric steps compose into one `Warp`: for each example, an affine matrix from output pixels to
positions in the input, and the window of the output that is not padding. Images and label maps follow the
same warp, on the host and under `jit`, so a new geometric step needs nothing new in either place.

The matrix is kept as integers, so that every device picks the same pixels. In full, an output pixel's centre
lies at `box_start + (matrix @ (row, column, 1)) / unit * box_length / resized_length` in the input.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from input_pipeline.native.binding import ROTATION_BITS, Filter
from input_pipeline.transforms.state import ChainError

PerImage = Any  # One number for the whole batch, or a NumPy or JAX array with a number for each image.
Size = tuple[PerImage, PerImage]  # A height and a width.
Box = tuple[PerImage, PerImage, PerImage, PerImage]  # A top, left, height and width.

COSINE_UNIT = 1 << (ROTATION_BITS - 1)  # `Geometry.rotated` takes a cosine and a sine times this.


class Axis(NamedTuple):
    """One row of a warp's matrix, with the warp's windows along that axis.

    Attributes:
        box_start: Where the box of input pixels that the warp reads starts.
        box_length: The length of that box.
        resized_length: The length that the box is resized to. The matrix gives positions in that.
        length: The length of the output.
        first: The first output pixel that is not padding.
        stop: Where those pixels stop.
        is_mirrored: Whether a flip came before the resampling. A position just between two input pixels then
            belongs to the earlier one, as that was the later one in the flipped image.
        per_row: How far the position moves from one output row to the next.
        per_column: How far it moves from one output column to the next.
        origin: The position of the first output pixel's centre.
    """

    box_start: PerImage
    box_length: PerImage
    resized_length: PerImage
    length: PerImage
    first: PerImage
    stop: PerImage
    is_mirrored: PerImage
    per_row: PerImage
    per_column: PerImage
    origin: PerImage

    @property
    def offset(self) -> PerImage:
        """Without rotation, output pixel i is the resized box's pixel `offset + sign * i`."""
        return self.origin >> 1

    @property
    def sign(self) -> PerImage:
        return (self.per_row + self.per_column) >> 1


class Warp(NamedTuple):
    """One resampling, or none, with all the crops and flips around it.

    Attributes:
        down: The row of the matrix that gives vertical positions.
        across: The row that gives horizontal positions.
        filter: How output pixels are computed.
        margin: The most by which its crops reach outside the image. It is above 0 if any might.
        is_cropped: Whether a crop is part of it. After a resampling, whether a crop came before that.
    """

    down: Axis
    across: Axis
    filter: Filter = Filter.NONE
    margin: int = 0
    is_cropped: bool = False

    @classmethod
    def resizing(cls, box: Box, size: Size, filter_: Filter) -> "Warp":
        """Returns the warp that stretches a box to a size."""
        (top, left, box_height, box_width), (height, width) = box, size
        down = Axis(top, box_height, height, height, 0, height, False, per_row=2, per_column=0, origin=1)
        across = Axis(left, box_width, width, width, 0, width, False, per_row=0, per_column=2, origin=1)
        return cls(down, across, filter_)

    @property
    def unit(self) -> int:
        """The number that stands for one pixel in the matrix."""
        return 1 << ROTATION_BITS if self.filter.is_rotated else 2

    @property
    def axes(self) -> tuple[Axis, Axis]:
        return self.down, self.across

    def cropped(self, box: Box) -> "Warp":
        """Returns the warp that gives only this box of the output. The box may reach outside it."""
        top, left, height, width = box

        def crop(axis: Axis, start: PerImage, length: PerImage) -> Axis:
            return axis._replace(
                length=length,
                first=_clip(axis.first - start, 0, length),
                stop=_clip(axis.stop - start, 0, length),
                origin=axis.origin + _times(axis.per_row, top) + _times(axis.per_column, left),
            )

        return self._replace(down=crop(self.down, top, height), across=crop(self.across, left, width))

    def flipped(self, is_vertical: bool, which: PerImage) -> "Warp":
        """Returns the warp that also reverses the output's rows or columns, in the images `which`."""
        step_name = "per_row" if is_vertical else "per_column"
        own = self.down if is_vertical else self.across
        length, xp, axes = own.length, array_module(which, *own), []
        for axis in self.axes:
            step = getattr(axis, step_name)
            if axis is own:
                first = xp.where(which, length - own.stop, own.first)
                axis = axis._replace(first=first, stop=xp.where(which, length - own.first, own.stop))
            if not _is_zero(step):
                origin = axis.origin + which * step * (length - 1)
                axis = axis._replace(origin=origin, **{step_name: step - 2 * which * step})
            axes.append(axis)
        return self._replace(down=axes[0], across=axes[1])

    def after(self, earlier: "Warp") -> "Warp":
        """Composes this resampling with an earlier warp that only flips, and crops without padding."""

        def compose(axis: Axis, before: Axis) -> Axis:
            is_mirrored = before.sign < 0
            xp = array_module(is_mirrored, *axis)
            last = axis.box_start + axis.box_length - 1
            return axis._replace(
                box_start=before.offset + xp.where(is_mirrored, -last, axis.box_start),
                is_mirrored=is_mirrored,
                per_row=_times(axis.per_row, before.sign),
                per_column=_times(axis.per_column, before.sign),
                origin=xp.where(is_mirrored, self.unit * axis.resized_length - axis.origin, axis.origin),
            )

        down, across = map(compose, self.axes, earlier.axes)
        return self._replace(down=down, across=across, is_cropped=earlier.is_cropped)

    def enlarged(self, multiple: int) -> "Warp":
        """Returns the same warp for a field that is `multiple` times as high and as wide as the image."""

        def enlarge(axis: Axis) -> Axis:
            names = ("box_start", "box_length", "resized_length", "length", "first", "stop")
            # The first pixel's centre is no longer at the centre of the image's first pixel.
            shift = (axis.per_row + axis.per_column) // 2 * (1 - multiple)
            lengths = {name: multiple * getattr(axis, name) for name in names}
            return axis._replace(origin=multiple * axis.origin + shift, **lengths)

        return self._replace(
            down=enlarge(self.down), across=enlarge(self.across), margin=multiple * self.margin
        )


class Geometry(NamedTuple):
    """What some consecutive geometric steps do to a batch. It starts as just the images' size.

    It is usually one warp. A new warp starts where composing would change the result: when a step resamples
    pixels that have already been resampled or padded.

    Attributes:
        height: The images' height after the warps.
        width: Their width.
        warps: The warps, in order.
        least_size: Where the size was drawn at random, the smallest that it could have been.
    """

    height: PerImage
    width: PerImage
    warps: tuple[Warp, ...] = ()
    least_size: Size | None = None

    @property
    def filters(self) -> list[Filter]:
        return [warp.filter for warp in self.warps]

    @property
    def last_warp(self) -> Warp:
        """The last warp, or where there is none, one that changes nothing."""
        if self.warps:
            return self.warps[-1]
        return Warp.resizing((0, 0, self.height, self.width), (self.height, self.width), Filter.NONE)

    def require_fixed_size(self) -> None:
        """Raises ChainError if each image has a size that was drawn at random."""
        if self.least_size is not None:
            raise ChainError(
                "random_scale gives each image a size of its own. Follow it, after any flips, with "
                "random_crop(size, pad_if_needed=True)."
            )

    def cropped(
        self,
        top: PerImage,
        left: PerImage,
        size: tuple[int, int],
        pad: int = 0,
        *,
        may_overhang: bool = False,
    ) -> "Geometry":
        """Returns the geometry with a crop added.

        The crop is moved, if necessary, to lie inside the padded image.

        Args:
            top: The first row of the crop, in the padded image.
            left: The first column of the crop, in the padded image.
            size: The height and width of the crop.
            pad: The number of pixels of padding to add on every side first.
            may_overhang: Whether the crop may be larger than the padded image. It is then moved to contain
                the whole image.
        """
        spare_rows, spare_columns = self.height + 2 * pad - size[0], self.width + 2 * pad - size[1]
        top, left = _between_zero_and(top, spare_rows) - pad, _between_zero_and(left, spare_columns) - pad
        warp = self.last_warp.cropped((top, left, *size))
        if warp.filter is Filter.NONE:
            overhang = -min(int(np.min(spare, initial=0)) for spare in (spare_rows, spare_columns))
            warp = warp._replace(margin=warp.margin + pad + max(overhang, may_overhang), is_cropped=True)
        else:  # The sizes may have been drawn, so only whether there is a margin is known.
            warp = warp._replace(margin=warp.margin + pad + may_overhang)
        return Geometry(*size, (*self.warps[:-1], warp))

    def flipped(self, *, down: PerImage = False, across: PerImage = False) -> "Geometry":
        """Returns the geometry with a flip added.

        Args:
            down: Whether to flip each image top to bottom.
            across: Whether to flip each image left to right.
        """
        warp = self.last_warp
        if down is not False:
            warp = warp.flipped(True, down)
        if across is not False:
            warp = warp.flipped(False, across)
        return self._replace(warps=(*self.warps[:-1], warp))

    def resized(self, size: Size, filter_: Filter, box: Box | None = None) -> "Geometry":
        """Returns the geometry with a resize added.

        Args:
            size: The new height and width.
            filter_: How the new pixels are computed.
            box: The top, left, height and width of the part to resize, which is clipped to the image. The
                default is the whole image.
        """
        self.require_fixed_size()
        top, left, height, width = box or (0, 0, self.height, self.width)
        top, left = _clip(top, 0, self.height - 1), _clip(left, 0, self.width - 1)
        height, width = _clip(height, 1, self.height - top), _clip(width, 1, self.width - left)
        return self._resampled(Warp.resizing((top, left, height, width), size, filter_))

    def rotated(self, cos: PerImage, sin: PerImage, filter_: Filter) -> "Geometry":
        """Returns the geometry with an anticlockwise rotation about the centre added.

        Args:
            cos: The cosine of each angle, times `COSINE_UNIT`, as an integer.
            sin: The sine, in the same form.
            filter_: `Filter.ROTATED_BILINEAR` or `Filter.ROTATED_NEAREST`.
        """
        self.require_fixed_size()
        height, width = self.height, self.width
        whole = Warp.resizing((0, 0, height, width), (height, width), filter_)
        # The first pixel's centre lies (1 - height, 1 - width) half pixels from the middle.
        down = whole.down._replace(
            per_row=2 * cos,
            per_column=2 * sin,
            origin=COSINE_UNIT * height + cos * (1 - height) + sin * (1 - width),
        )
        across = whole.across._replace(
            per_row=-2 * sin,
            per_column=2 * cos,
            origin=COSINE_UNIT * width - sin * (1 - height) + cos * (1 - width),
        )
        return self._resampled(Warp(down, across, filter_))

    def warps_for(self, multiple: int, interpolates: bool) -> Sequence[Warp]:
        """Returns the warps for a field that is `multiple` times the image's size, and may not be blended."""
        warps = self.warps or (self.last_warp,)
        if multiple > 1:
            warps = tuple(warp.enlarged(multiple) for warp in warps)
        return warps if interpolates else [warp._replace(filter=warp.filter.nearest) for warp in warps]

    def _resampled(self, warp: Warp) -> "Geometry":
        earlier = self.warps
        if earlier and earlier[-1].filter is Filter.NONE and not earlier[-1].margin:
            warp, earlier = warp.after(earlier[-1]), earlier[:-1]
        return Geometry(warp.down.length, warp.across.length, (*earlier, warp))


def warped_dtype(dtype: np.dtype, filters: Sequence[Filter]) -> np.dtype:
    """Returns the dtype of a warped field. uint8 is rounded, and any other becomes float32 if blended."""
    is_blended = any(each.interpolates for each in filters)
    if any(each.is_exact for each in filters) or (is_blended and dtype != np.uint8):
        return np.dtype(np.float32)
    return dtype


def _is_zero(value: PerImage) -> bool:
    return isinstance(value, int) and value == 0


def _times(entry: PerImage, factor: PerImage) -> PerImage:
    """Multiplies an entry of a matrix. A zero stays a plain zero, which costs nothing later."""
    return 0 if _is_zero(entry) else entry * factor


def _between_zero_and(values: PerImage, end: PerImage) -> PerImage:
    """Clips the values to lie between 0 and `end`, which may be negative."""
    xp = array_module(end)
    return _clip(values, xp.minimum(end, 0), xp.maximum(end, 0))


def _clip(values: PerImage, least: PerImage, most: PerImage) -> PerImage:
    xp = array_module(values, most)
    return xp.maximum(xp.minimum(values, most), least)


def array_module(*values: PerImage) -> Any:
    """Returns `jnp` if any value is a JAX array, and otherwise `np`, so constants stay constant in `jit`."""
    return jnp if any(isinstance(value, jax.Array) for value in values) else np
