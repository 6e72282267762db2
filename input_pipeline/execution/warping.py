"""Encoded images are decoded and cropped on the loader's threads, by the fastest decoder that can read them.

| Images | Decoder | Holds the GIL |
|---|---|---|
| Baseline JPEGs | The built-in decoder | No |
| JPEGs that are progressive, or have restart markers within a row | libjpeg-turbo | No |
| PNGs of 8-bit gray, RGB or RGBA, and still WebPs | imagecodecs | No |
| All others, such as CMYK JPEGs and damaged JPEGs | Pillow | For part of the work |

The built-in decoder reads only the part of an image that the crop needs, and runs no Python. So decoding
and your train loop's Python code hardly wait for each other. The libraries decode the whole image, which is
slower. The same resize is applied after every decoder.

`python -m input_pipeline bench` reports how many images went to a library. Images that `store_size` shrinks
are stored as baseline JPEGs.
"""

# This module holds the host's operations that make pixels: decoding, warping and normalizing.

import copy
import itertools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from input_pipeline.execution.host import Fields, Operation, bytes_in, fill_bytes, stack_name
from input_pipeline.images.decode import bytes_to_decode, decode
from input_pipeline.images.photo import Encoding, LocatedPhotos, Photo, forms_of
from input_pipeline.io.resources import Buffers, room_to_decode
from input_pipeline.native.binding import (
    AXIS,
    ROTATION_BITS,
    Argument,
    Filter,
    Job,
    Workers,
    find_bytes,
    words_of,
)
from input_pipeline.schema import DataError, Field, Picked, Rows
from input_pipeline.transforms.base import Link, geometry_of
from input_pipeline.transforms.boxes import follow, moves_of_warps
from input_pipeline.transforms.color import Scaling
from input_pipeline.transforms.geometry import TooSmallError
from input_pipeline.transforms.rng import blank_keys
from input_pipeline.transforms.state import BoxFields, ChainError, SpatialField
from input_pipeline.transforms.warp import Axis, Geometry, Warp, warped_dtype

_SIZES_DIFFER = (
    "The photos differ in size, so the transform must start by bringing them to one: with "
    "resize(n), random_resized_crop(n), or resize(short_side=n) and then a crop."
)

_MOST_PIXELS_BETWEEN_WARPS = 1 << 28
_PIXELS_SCALED_AT_ONCE = 256  # A small image's row is too short for vectors.
_LEAST_BYTES_TO_SHARE = 1 << 15  # Copying a smaller image takes less time than handing it to a thread.
_NO_SCALING = np.empty((2, 0), np.float32)
_PLAN_LENGTH = 6  # The numbers in `DecodePlan`, in native/photos.c.


class Target(NamedTuple):
    """One thing to make of each image: the batch's own, or one view.

    Attributes:
        prefix: Comes before the name of each field that is made.
        links: The geometric steps.
        geometry: What those do with any draws. It gives the output's size and the filters.
        stack: The name of the views that it is one of, if any. Their images are made in one array.
    """

    prefix: str
    links: Sequence[Link]
    geometry: Geometry
    stack: str = ""

    @classmethod
    def plan(cls, prefix: str, links: Sequence[Link], heights: Any, widths: Any) -> "Target":
        """Raises ChainError unless the links bring images of all these sizes to one size."""
        geometry = geometry_of(links, heights, widths, blank_keys(np.size(heights)))
        if np.ptp(geometry.height) or np.ptp(geometry.width):
            raise ChainError(_SIZES_DIFFER)
        size: dict[str, Any] = {"height": int(np.max(geometry.height)), "width": int(np.max(geometry.width))}
        return cls(prefix, links, geometry._replace(warps=geometry.warps or (geometry.last_warp,), **size))

    def warped(self, field: Field, spatial: SpatialField) -> Field:
        """Returns the field that this target makes of another."""
        shape = spatial.multiple * self.geometry.height, spatial.multiple * self.geometry.width
        dtype = (
            warped_dtype(field.dtype, self.geometry.filters) if spatial.kind.is_interpolated else field.dtype
        )
        return spatial.kind((*shape, *field.shape[2:]), dtype)


class WarpImages(Operation):
    """Takes the images and every other spatial field through their warps, and decodes them on the way.

    The pool's threads take a batch's JPEGs one by one from the mapped store. For each, one kernel decodes the
    needed part, resizes, flips and perhaps normalizes it into reused memory, without the GIL. A library
    decodes the other images, which then take the same warp.

    Each image is decoded once for all the targets, and blocks that none of them needs are skipped. Label maps
    are run-length encoded, so only their rows under the crop are read.

    Args:
        targets: What to make of each image. Arrays take only one.
        spatial: The fields to warp.
        boxes: The per-box fields that follow them, if there are any.
        fields: All the fields that the operation is given.
        photo_sizes: Returns the (height, width) of encoded images by id, if that needs no reading.

    Attributes:
        made: The fields that it makes.
        is_normalized: Whether it also scales them.
    """

    takes_picked = True

    def __init__(
        self,
        targets: Sequence[Target],
        spatial: Sequence[SpatialField],
        boxes: BoxFields | None,
        fields: Fields,
        photo_sizes: Callable[[np.ndarray], Any] | None = None,
    ) -> None:
        self._targets, self._spatial, self._fields, self._photo_sizes = targets, spatial, fields, photo_sizes
        self._multiples = {each.multiple for each in spatial}
        self._is_encoded = fields["image"].is_encoded
        self.name = "decode and crop" if self._is_encoded else "crop and resize"
        if self._is_encoded:
            self.advice = "Store the images smaller with store_size=256, or use more cores."
        self.is_slow = self._is_encoded
        self.made = {
            target.prefix + each.name: target.warped(fields[each.name], each)
            for target in targets
            for each in spatial
        }
        self._boxes = boxes
        if boxes:
            self.made |= {target.prefix + name: fields[name] for target in targets for name in boxes.padding}
        self.row_bytes = bytes_in(self.made)
        self._buffers = {name: Buffers() for name in self.made}

        warps = [self._kernel_warps(target.geometry, 1) for target in targets]
        stops = np.cumsum([len(own) for own in warps]).tolist()
        self._slices = list(map(slice, [0, *stops], stops))
        filters = [warp.filter for own in warps for warp in own]
        self._filters = {
            each.name: np.array([x if each.kind.is_interpolated else x.nearest for x in filters], np.int64)
            for each in spatial
        }
        self._only_copies = set(filters) == {Filter.NONE}
        # Decoding at a reduced size averages pixels, which would blur the edges of an earlier crop.
        self._may_reduce = not any(own[0].is_cropped for own in warps)
        # An exact resize always writes floats, so without `normalize` it scales by 1.
        self._scalings = {
            each.name: _scaling_table((np.zeros(1), np.ones(1)), self.made[targets[0].prefix + each.name])
            for each in spatial
            if each.kind.is_interpolated and any(x.is_exact for x in filters)
        }
        self.is_normalized = False
        self._num_photos = self._num_by_library = 0

    def with_scaling(self, step: Scaling, names: Sequence[str]) -> Self:
        """Returns an operation that also scales these fields, while each is in the processor's cache."""
        both = copy.copy(self)
        both.name, both.is_normalized = f"{self.name}, and normalize", True
        both.made = self.made | {name: self.made[name]._replace(dtype=np.dtype(np.float32)) for name in names}
        both.row_bytes = bytes_in(both.made)
        both._buffers = {name: Buffers() for name in self.made}  # noqa: SLF001
        scalings = {name: _scaling_table(step.centre_and_scale(), self.made[name]) for name in names}
        both._scalings = self._scalings | scalings  # noqa: SLF001
        return both

    def precompute(self, ids: np.ndarray, keys: np.ndarray) -> Rows:
        if not self._is_encoded:
            height, width, _ = self._fields["image"].shape
            return self._tables(height, width, keys)
        if self._photo_sizes is None:
            return {}
        heights, widths = self._photo_sizes(np.maximum(ids, 0)).astype(np.int64).T  # Padding takes any size.
        return self._tables(heights, widths, keys)

    def __call__(self, rows: Rows, keys: np.ndarray, workers: Workers) -> Rows:
        after = dict(rows)
        photos = {each.name: located(rows[each.name]) for each in self._spatial if self._is_encoded}
        if _table_name(1) not in after:
            after |= (
                self._photo_tables(photos["image"], keys) if photos else self.precompute(rows["id"], keys)
            )
        tables = {multiple: after.pop(_table_name(multiple)) for multiple in self._multiples}
        for name, kind, multiple in self._spatial:
            values, axes = after.pop(name), np.ascontiguousarray(tables[multiple])
            made = self._outputs(name, len(keys))
            outs = [made[target.prefix + name] for target in self._targets]
            if photos:
                _check_sizes(name, photos[name], photos["image"], multiple)
                warp = self._warp_photos if kind.is_interpolated else self._warp_label_maps
                warp(name, photos[name], axes, outs, workers)
            else:
                self._warp_arrays(name, values, axes, outs[0], workers)
            after |= made
        if self._boxes:
            for target in self._targets:
                moves = after.pop(_moves_name(target))
                moved = follow(rows, self._boxes, moves) if target.links else rows
                after |= {target.prefix + name: moved[name] for name in self._boxes.padding}
        return after

    def remark(self) -> str:
        if not self._is_encoded:
            return ""
        if not self._num_by_library:
            return "Images are decoded without the GIL."
        return (
            f"{self._num_by_library:,} of {self._num_photos:,} images were decoded whole by a library, which "
            "is slower. docs/reference/loaders.md lists the kinds, such as PNGs and progressive JPEGs."
        )

    def _outputs(self, name: str, count: int) -> Rows:
        """Returns uninitialized arrays for what the targets make of a field."""
        made = {}
        for stack, targets in itertools.groupby(self._targets, lambda target: target.stack):
            names = [target.prefix + name for target in targets]
            shape, dtype = self.made[names[0]]
            if stack and name == "image":
                made[stack_name(stack)] = self._buffers[names[0]].take((count, len(names), *shape), dtype)
                made |= zip(names, made[stack_name(stack)].swapaxes(0, 1), strict=True)
            else:
                made |= {each: self._buffers[each].take((count, *shape), dtype) for each in names}
        return made

    def _photo_tables(self, photos: LocatedPhotos, keys: np.ndarray) -> Rows:
        heights, widths = photos.forms[:, :2].astype(np.int64).T
        try:
            return self._tables(heights, widths, keys)
        except TooSmallError as error:
            raise ValueError(f"{_path_of(photos, error.row)}: {error}") from None

    def _tables(self, heights: Any, widths: Any, keys: np.ndarray) -> Rows:
        """Draws each example's warps, in the kernels' layout: (examples, warps, 2, fields of AXIS)."""
        geometries = [geometry_of(target.links, heights, widths, keys) for target in self._targets]
        tables = {}
        for geometry, target in zip(geometries, self._targets, strict=True):
            planned = target.geometry
            if np.any(geometry.height != planned.height) or np.any(geometry.width != planned.width):
                raise ChainError(_SIZES_DIFFER)
            if self._boxes:
                tables[_moves_name(target)] = moves_of_warps(geometry, len(keys))
        for multiple in self._multiples:
            warps = [warp for geometry in geometries for warp in self._kernel_warps(geometry, multiple)]
            tables[_table_name(multiple)] = _table(warps, len(keys))
        return tables

    def _kernel_warps(self, geometry: Geometry, multiple: int) -> list[Warp]:
        """Returns the warps, each cut down to the pixels that the next one reads."""
        warps = list(geometry.warps_for(multiple, interpolates=True))
        if self._is_encoded and warps[0].filter.is_rotated:  # Decoding cannot rotate, so it only copies.
            down, across = warps[0].axes
            warps.insert(
                0, Geometry(down.box_start + down.box_length, across.box_start + across.box_length).last_warp
            )
        for number in reversed(range(len(warps) - 1)):
            down, across = warps[number + 1].axes
            warps[number] = warps[number].cropped(
                (down.box_start, across.box_start, down.box_length, across.box_length)
            )
            warps[number + 1] = warps[number + 1]._replace(
                down=down._replace(box_start=0), across=across._replace(box_start=0)
            )
            _check_size_between(down.box_length, across.box_length)
        if self._is_encoded and warps[0].filter is Filter.NONE:
            warps[0] = _reading_only_what_is_shown(warps[0])
        return warps

    def _warp_arrays(
        self, name: str, values: Any, axes: np.ndarray, out: np.ndarray, workers: Workers
    ) -> None:
        images, picks = _picked(values)
        warps = fill_bytes(self._fields[name]), axes, self._filters[name], self._scaling_of(name), out
        arguments = images, picks, *images.shape[1:3], *warps
        _run_on_rows("warp_arrays", arguments, workers, is_cheap=self._only_copies)

    def _warp_label_maps(
        self, name: str, maps: LocatedPhotos, axes: np.ndarray, outs: Sequence[np.ndarray], workers: Workers
    ) -> None:
        fill = fill_bytes(self._fields[name])
        for own, out in zip(self._slices, outs, strict=True):
            warps = fill, np.ascontiguousarray(axes[:, own]), self._filters[name][own], _NO_SCALING, out
            refused = workers.attempt(Job("warp_runs", maps.files, maps.forms, *warps, owners=maps), len(out))
            if refused:
                raise DataError(
                    f"The stored label map of {_path_of(maps, refused[0])} is damaged. "
                    "Prepare the store again."
                )

    def _warp_photos(
        self, name: str, photos: LocatedPhotos, axes: np.ndarray, outs: Sequence[np.ndarray], workers: Workers
    ) -> None:
        views = np.array(
            [(own.start, own.stop, *words_of(out)) for own, out in zip(self._slices, outs, strict=True)]
        )
        warps = axes, self._filters[name], views, self._scaling_of(name)
        job = Job("warp_jpeg", photos.files, photos.forms, *warps, self._may_reduce, owners=(photos, outs))
        has_jpegs = photos.forms[:, -1].max() >= Encoding.JPEG
        refused = workers.attempt(job, len(axes)) if has_jpegs else range(len(axes))
        self._num_photos += len(axes)
        self._num_by_library += len(refused)
        if not refused:
            return
        plans = np.empty((len(axes), _PLAN_LENGTH), np.int64)
        job.extended("plan_photos", plans).run()

        def decode_and_warp(row: int) -> None:
            photo, (top, left, bottom, right, shrink, warp_bytes) = photos.read(row), plans[row].tolist()
            with room_to_decode(bytes_to_decode(photo, shrink=shrink) + warp_bytes):
                pixels = np.ascontiguousarray(decode(photo, (top, left, bottom, right), shrink=shrink))
                job.extended("warp_decoded", pixels).run(row, warp_bytes)

        workers.run_python(decode_and_warp, refused)

    def _scaling_of(self, name: str) -> np.ndarray:
        return self._scalings.get(name, _NO_SCALING)


class Normalize(Operation):
    """Scales uint8 images that have no warp, or their stacked views. `made` are the scaled fields."""

    name = "normalize"

    def __init__(self, step: Scaling, made: Fields) -> None:
        self._made, self.row_bytes, self.takes_picked = made, bytes_in(made), "image" in made
        self._scalings = {
            name: _scaling_table(step.centre_and_scale(), field) for name, field in made.items()
        }
        self._buffers = {name: Buffers() for name in made}

    def __call__(self, rows: Rows, keys: np.ndarray, workers: Workers) -> Rows:
        after = dict(rows)
        for name, field in self._made.items():
            images, picks = _picked(rows[name])
            after[name] = self._buffers[name].take((len(picks), *field.shape), field.dtype)
            arguments = images, picks, self._scalings[name], field.dtype.kind == "i", after[name]
            _run_on_rows("normalize", arguments, workers, is_cheap=True)
        return after


def _table_name(multiple: int) -> str:
    """Returns the name under which the sampler's rows carry the warps of fields of one size."""
    return f"<warps at {multiple}x>"


def _moves_name(target: Target) -> str:
    """Returns the name under which the sampler's rows carry the moves of a target's boxes."""
    return f"<moves of {target.prefix}boxes>"


def _table(warps: Sequence[Warp], count: int) -> np.ndarray:
    table = np.empty((count, len(warps), 2, AXIS.itemsize // 4), np.int32)
    records = table.view(AXIS)[..., 0]
    for number, warp in enumerate(warps):
        for side, axis in enumerate(warp.axes):
            values = axis._asdict()
            origin = values.pop("origin")
            if warp.filter.is_rotated:
                values |= {"offset": origin >> ROTATION_BITS, "fraction": origin & (warp.unit - 1)}
            else:
                del values["per_row"], values["per_column"]
                values |= {"offset": axis.offset, "sign": axis.sign}
            for name, column in values.items():
                records[name][:, number, side] = column
    return table


def _reading_only_what_is_shown(warp: Warp) -> Warp:
    """Shrinks the box of a warp that only crops and flips, so that no more of a photo is decoded."""

    def shrink(axis: Axis) -> Axis:
        first_shown = axis.offset + np.where(axis.sign > 0, axis.first, 1 - axis.stop)
        start = np.clip(first_shown, 0, axis.box_length - 1)  # All of the output may be padding.
        length = np.maximum(axis.stop - axis.first, 1)
        return axis._replace(
            box_start=start, box_length=length, resized_length=length, origin=axis.origin - 2 * start
        )

    return warp._replace(down=shrink(warp.down), across=shrink(warp.across))


def _check_size_between(heights: Any, widths: Any) -> None:
    pixels = np.max(np.asarray(heights, np.int64) * widths)
    if pixels > _MOST_PIXELS_BETWEEN_WARPS:
        raise ChainError(
            f"Between two resampling steps an image would have {pixels:,} pixels, over the limit of "
            f"{_MOST_PIXELS_BETWEEN_WARPS:,}. Crop it before the second step, or resize it only once."
        )


def _check_sizes(name: str, photos: LocatedPhotos, images: LocatedPhotos, multiple: int) -> None:
    """Raises DataError unless each of a field's photos is `multiple` times the size of its image."""
    if photos is images:
        return
    differs = (photos.forms[:, :2] != multiple * images.forms[:, :2]).any(axis=1)
    if differs.any():
        row = int(differs.argmax())
        own, image = (f"{each.forms[row, 0]} x {each.forms[row, 1]}" for each in (photos, images))
        raise DataError(
            f"{name!r} of {_path_of(images, row)} is {own}, but its image is {image}. Give them one size, or "
            "make it the same whole multiple of its image in every example."
        )


def _path_of(photos: LocatedPhotos, row: int) -> str:
    return os.fsdecode(bytes(photos.read(row).path))


def located(photos: np.ndarray | LocatedPhotos) -> LocatedPhotos:
    """Returns photos as the kernels take them. Those that are pixels already get no bytes."""
    if isinstance(photos, LocatedPhotos):
        return photos
    files = find_bytes(np.where(photos["kind"] == Encoding.PIXELS, np.array(None), photos["data"]))
    return LocatedPhotos(files, forms_of(photos), lambda row: Photo(*photos[row].item()))


def _picked(values: Any) -> Picked:
    if isinstance(values, Picked):
        return Picked(values.array, values.rows.astype(np.int64))
    return Picked(np.ascontiguousarray(values), np.arange(len(values)))


def _scaling_table(centre_and_scale: Sequence[np.ndarray], field: Field) -> np.ndarray:
    """Repeats the centres and scales for at least one row of pixels, as the kernels take them."""
    width, channels = (1, *field.shape)[-2:]
    pixels = math.ceil(width / _PIXELS_SCALED_AT_ONCE) * _PIXELS_SCALED_AT_ONCE
    return np.array([np.resize(each, pixels * channels) for each in centre_and_scale], np.float32)


def _run_on_rows(kernel: str, arguments: Sequence[Argument], workers: Workers, *, is_cheap: bool) -> None:
    """Runs a kernel on every row of a batch. Small, cheap rows all run on this thread, as one item."""
    out = np.asarray(arguments[-1])
    if is_cheap and out[0].nbytes < _LEAST_BYTES_TO_SHARE:
        Job(kernel, len(out), *arguments).run()
    else:
        workers.run(Job(kernel, 1, *arguments), len(out))
