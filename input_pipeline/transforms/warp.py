"""What the geometric transforms do to each image, apart from the pixels themselves.

They compose into one `Warp`. Arrays follow it under `jit` or in the fused loops, and photos while
they are decoded, so a new geometric transform needs nothing new in any of the three.
"""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from input_pipeline.transforms.flow import MisfitError

PerImage = Any  # one number for the whole batch, or an array with one for each image, from NumPy or JAX


class Resampling(enum.Enum):
    NONE = enum.auto()
    BILINEAR = enum.auto()
    ANTIALIASED = enum.auto()  # shrinking averages, as Pillow's does
    EXACT = enum.auto()  # bilinear; a photo is decoded at full size, and its pixels are not rounded
    BICUBIC = enum.auto()  # as Pillow's, which averages when it shrinks
    AREA = enum.auto()  # old pixels count by how much of a new one they cover
    NEAREST = enum.auto()

    @property
    def blends(self) -> bool:
        return self not in (Resampling.NONE, Resampling.NEAREST)


class Axis(NamedTuple):
    """A box of the old pixels is resized. New pixel i is then its pixel `offset + sign * i`."""

    box_start: PerImage
    box_length: PerImage
    resized_length: PerImage
    length: PerImage
    offset: PerImage
    sign: PerImage
    first: PerImage  # new pixels outside first to stop are padding
    stop: PerImage

    @classmethod
    def stretched(cls, box_start: PerImage, box_length: PerImage, length: PerImage) -> "Axis":
        return cls(box_start, box_length, length, length, offset=0, sign=1, first=0, stop=length)

    def cropped(self, start: PerImage, length: int) -> "Axis":
        first, stop = _within(self.first - start, 0, length), _within(self.stop - start, 0, length)
        return self._replace(length=length, offset=self.offset + self.sign * start, first=first, stop=stop)

    def resized(self, start: PerImage, length: PerImage, new_length: PerImage) -> "Axis":
        """For an axis that is at most flipped. Resizing the mirrored box, and then flipping, is the same."""
        is_flipped = self.sign < 0
        start = _library(is_flipped, start, length).where(is_flipped, self.length - start - length, start)
        return Axis.stretched(start, length, new_length).flipped(is_flipped)

    def flipped(self, where: PerImage) -> "Axis":
        if where is False:
            return self
        xp = _library(where, *self)
        return self._replace(
            offset=xp.where(where, self.offset + self.sign * (self.length - 1), self.offset),
            sign=xp.where(where, -self.sign, self.sign),
            first=xp.where(where, self.length - self.stop, self.first),
            stop=xp.where(where, self.length - self.first, self.stop),
        )


class Pass(NamedTuple):
    """One resampling, or none, with the crops and flips after it."""

    down: Axis
    across: Axis
    resampling: Resampling = Resampling.NONE
    pad: int = 0  # the most by which its crops reach outside the resized box
    is_cropped: bool = False

    def table(self, count: int, dtype: type = np.int32) -> np.ndarray:
        """(count, 2, fields of an Axis): each image's `down` and `across`."""
        table: np.ndarray = np.empty((count, 2 * len(Axis._fields)), dtype)
        for column, values in enumerate((*self.down, *self.across)):
            table[:, column] = values
        return table.reshape(count, 2, len(Axis._fields))


class Warp(NamedTuple):
    """It starts as the images' size. Only a resize that follows a crop or a resize takes a second pass."""

    height: PerImage  # after the passes
    width: PerImage
    passes: tuple[Pass, ...] = ()
    least: tuple[PerImage, PerImage] | None = None  # where the size was drawn, the smallest that it could be

    def need_one_size(self) -> None:
        if self.least is not None:
            raise MisfitError(
                "random_scale gives each image a size of its own. Follow it, after any flips, with "
                "random_crop(size, pad_if_needed=True)."
            )

    @property
    def last_pass(self) -> Pass:
        if self.passes:
            return self.passes[-1]
        return Pass(Axis.stretched(0, self.height, self.height), Axis.stretched(0, self.width, self.width))

    def table(self, count: int) -> np.ndarray:
        """int64 (count, passes, 2, fields of an Axis). With no passes, it has one that changes nothing."""
        return np.stack([each.table(count, np.int64) for each in self.passes or [self.last_pass]], axis=1)

    def cropped(self, top: PerImage, left: PerImage, size: tuple[int, int], pad: int = 0) -> "Warp":
        """`top` and `left` count from the corner of the image padded with `pad` zeros.

        The crop stays in that, or where it is the larger holds all of it.
        """
        last, rows, columns = self.last_pass, self.height + 2 * pad - size[0], self.width + 2 * pad - size[1]
        down = last.down.cropped(_between(top, rows) - pad, size[0])
        across = last.across.cropped(_between(left, columns) - pad, size[1])
        if last.resampling is Resampling.NONE:
            pad += max(-int(np.min(rows, initial=0)), -int(np.min(columns, initial=0)))
        cropped = last._replace(down=down, across=across, pad=last.pad + pad, is_cropped=True)
        return self._ending_with(cropped)._replace(least=None)

    def flipped(self, *, down: PerImage = False, across: PerImage = False) -> "Warp":
        """Each argument says which images to reverse along that axis."""
        last = self.last_pass
        down, across = last.down.flipped(down), last.across.flipped(across)
        return self._ending_with(last._replace(down=down, across=across))

    def resized(
        self, size: tuple[PerImage, PerImage], resampling: Resampling, box: tuple[PerImage, ...] | None = None
    ) -> "Warp":
        """Stretches the whole image, or what of it lies in `box`: a top, left, height and width."""
        self.need_one_size()
        top, left, height, width = box or (0, 0, self.height, self.width)
        top, left = _within(top, 0, self.height - 1), _within(left, 0, self.width - 1)
        height, width = _within(height, 1, self.height - top), _within(width, 1, self.width - left)
        if self.passes and (last := self.last_pass).resampling is Resampling.NONE and not last.is_cropped:
            down, across = last.down.resized(top, height, size[0]), last.across.resized(left, width, size[1])
            return Warp(*size, (Pass(down, across, resampling),))
        new = Pass(Axis.stretched(top, height, size[0]), Axis.stretched(left, width, size[1]), resampling)
        return Warp(*size, (*self.passes, new))

    def _ending_with(self, last: Pass) -> "Warp":
        return Warp(last.down.length, last.across.length, (*self.passes[:-1], last), self.least)


def _between(values: PerImage, end: PerImage) -> PerImage:
    """Within 0 and `end`, which may be negative."""
    xp = _library(end)
    return _within(values, xp.minimum(end, 0), xp.maximum(end, 0))


def _within(values: PerImage, least: PerImage, most: PerImage) -> PerImage:
    xp = _library(values, most)
    return xp.maximum(xp.minimum(values, most), least)


def _library(*values: PerImage) -> Any:
    """NumPy where it will do, so that under `jit` what is fixed stays known."""
    return jnp if any(isinstance(each, jax.Array) for each in values) else np
