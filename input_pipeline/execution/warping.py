"""The host's operations that make pixels: decoding, warping and normalizing."""

import copy
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from input_pipeline.execution.host import (
    Fields,
    Operation,
    as_byte_rows,
    bytes_in,
    fill_bytes,
    run_on_one_example,
)
from input_pipeline.images.decode import bytes_to_decode, decode
from input_pipeline.images.photo import Photo
from input_pipeline.io.resources import Buffers, room_to_decode
from input_pipeline.native.binding import AXIS, ROTATION_BITS, Filter, Kernel, Workers, find_libjpeg
from input_pipeline.schema import DataError, Field, ImageField, Picked, Rows
from input_pipeline.sources.source import Source
from input_pipeline.transforms.base import Link, geometry_of, links_of
from input_pipeline.transforms.color import Scaling, normalize
from input_pipeline.transforms.geometry import TooSmallError, center_crop
from input_pipeline.transforms.rng import blank_keys
from input_pipeline.transforms.state import ChainError, SpatialField
from input_pipeline.transforms.warp import Axis, Geometry, Size, Warp, warped_dtype

SIZES_DIFFER = (
    "The photos differ in size, so the transform must start by bringing them to one: with "
    "resize(n), random_resized_crop(n), or resize(short_side=n) and then a crop."
)

_MOST_PIXELS_BETWEEN_WARPS = 1 << 28
_MOST_JPEG_REDUCTION = 8
_PHOTOS_LOOKED_AT = 1000
_PIXELS_SCALED_AT_ONCE = 256  # A small image's row is too short for vectors.
_LEAST_BYTES_TO_SHARE = 1 << 15  # Only copying a smaller image is quicker than handing it to another thread.
_BYTES_FOR_A_BUFFER, _SPARE_BYTES = 256, 1 << 16
_NO_SCALING = np.empty((2, 0), np.float32)
_FIRST_ROW = np.zeros(1, np.int64)

_warp_arrays, _warp_runs = Kernel("warp.warp_arrays"), Kernel("warp.warp_runs")
_warp_jpeg, _find_bytes = Kernel("photos.warp_jpeg"), Kernel("photos.find_bytes", holds_gil=True)
_normalize = Kernel("normalize.normalize")


class Target(NamedTuple):
    """One thing to make of each image: the batch's own, or one view.

    Attributes:
        prefix: Comes before the name of each field that is made.
        links: The geometric steps.
        geometry: What those do with any draws. It gives the output's size and the filters.
    """

    prefix: str
    links: Sequence[Link]
    geometry: Geometry

    @classmethod
    def plan(cls, prefix: str, links: Sequence[Link], heights: Any, widths: Any) -> "Target":
        """Raises ChainError unless the links bring images of all these sizes to one size."""
        geometry = geometry_of(links, heights, widths, blank_keys(np.size(heights)))
        if np.ptp(geometry.height) or np.ptp(geometry.width):
            raise ChainError(SIZES_DIFFER)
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
    """Takes the images and every other spatial field through their warps, and decodes photos on the way.

    A kernel decodes the JPEGs that it can, and only the part of them that is needed. Python decodes the other
    photos, which then take the same warp. Each photo is decoded once for all the targets.

    Args:
        targets: What to make of each image. Arrays take only one.
        spatial: The fields to warp.
        fields: All the fields that the operation is given.
        photo_sizes: Returns the (height, width) of photos by id, if those are known without reading them.

    Attributes:
        made: The fields that it makes.
        is_normalized: Whether it also scales them.
    """

    def __init__(
        self,
        targets: Sequence[Target],
        spatial: Sequence[SpatialField],
        fields: Fields,
        photo_sizes: Callable[[np.ndarray], Any] | None = None,
    ) -> None:
        self._targets, self._spatial, self._fields, self._photo_sizes = targets, spatial, fields, photo_sizes
        self._multiples = {each.multiple for each in spatial}
        self._is_encoded = fields["image"].is_encoded
        self.name = "decode and crop" if self._is_encoded else "crop and resize"
        if self._is_encoded:
            self.advice = "Store the photos smaller with store_size=256, or use more cores."
        self.is_slow, self.takes_picked = self._is_encoded, not self._is_encoded
        self.made = {
            target.prefix + each.name: target.warped(fields[each.name], each)
            for target in targets
            for each in spatial
        }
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
        self._max_reduction = 1 if any(own[0].is_cropped for own in warps) else _MOST_JPEG_REDUCTION
        # An exact resize always writes floats, so without `normalize` it scales by 1.
        self._scalings = {
            each.name: _scaling_table((np.zeros(1), np.ones(1)), self.made[targets[0].prefix + each.name])
            for each in spatial
            if each.kind.is_interpolated and Filter.EXACT in filters
        }
        self.is_normalized = False
        self._num_photos = self._num_in_python = 0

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
        if _table_name(1) not in after:
            after |= (
                self._photo_tables(rows["image"], keys)
                if self._is_encoded
                else self.precompute(rows["id"], keys)
            )
        tables = {multiple: after.pop(_table_name(multiple)) for multiple in self._multiples}
        for name, kind, multiple in self._spatial:
            values, axes = after.pop(name), tables[multiple].view(AXIS)[..., 0]
            made = {
                target.prefix + name: self._empty(target.prefix + name, len(keys)) for target in self._targets
            }
            outs = [out.reshape(len(keys), -1).view(np.uint8) for out in made.values()]
            if self._is_encoded:
                _check_sizes(name, values, rows["image"], multiple)
                warp = self._warp_photos if kind.is_interpolated else self._warp_label_maps
                warp(name, np.ascontiguousarray(values), axes, outs, workers)
            else:
                self._warp_arrays(name, values, axes, outs[0], workers)
            after |= made
        return after

    def remark(self) -> str:
        if not self._is_encoded:
            return ""
        if not self._num_in_python:
            return "Photos are decoded without the GIL."
        reason = "docs/loading.md lists the kinds, such as PNGs, CMYK and very large photos"
        library = find_libjpeg()
        if isinstance(library, str):
            reason = f"{library}. Install Pillow's own wheel on Linux or macOS"
        return (
            f"{self._num_in_python:,} of {self._num_photos:,} photos were decoded through Python, which "
            f"scales less well with cores: {reason}."
        )

    def _empty(self, name: str, count: int) -> np.ndarray:
        shape, dtype = self.made[name]
        return self._buffers[name].take((count, *shape), dtype)

    def _photo_tables(self, photos: np.ndarray, keys: np.ndarray) -> Rows:
        try:
            return self._tables(photos["height"].astype(np.int64), photos["width"].astype(np.int64), keys)
        except TooSmallError as error:
            raise ValueError(f"{_path_of(photos, error.row)}: {error}") from None

    def _tables(self, heights: Any, widths: Any, keys: np.ndarray) -> Rows:
        """Draws each example's warps, in the kernels' layout: (examples, warps, 2, fields of AXIS)."""
        geometries = [geometry_of(target.links, heights, widths, keys) for target in self._targets]
        for geometry, target in zip(geometries, self._targets, strict=True):
            if np.any(geometry.height != target.geometry.height) or np.any(
                geometry.width != target.geometry.width
            ):
                raise ChainError(SIZES_DIFFER)
        return {
            _table_name(multiple): _table(
                [x for each in geometries for x in self._kernel_warps(each, multiple)], len(keys)
            )
            for multiple in self._multiples
        }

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
        fill, filters = fill_bytes(self._fields[name]), self._filters[name]
        scaling = self._scalings.get(name, _NO_SCALING)
        # No box is larger than the image that it lies in, which saves looking at every example's.
        sizes = axes[0]["length"].tolist() if len(filters) == 1 else axes["length"].max(axis=0).tolist()
        scratch_bytes = _scratch_bytes([images.shape[1:3], *sizes[:-1]], sizes, filters, len(fill))
        arguments = as_byte_rows(images), picks, fill, axes, filters, scaling, out
        _run_on_rows(_warp_arrays, arguments, scratch_bytes, workers, is_cheap=self._only_copies)

    def _warp_label_maps(
        self, name: str, maps: np.ndarray, axes: np.ndarray, outs: Sequence[np.ndarray], workers: Workers
    ) -> None:
        spans, fill = _spans_of(maps)[0], fill_bytes(self._fields[name])
        for own, out in zip(self._slices, outs, strict=True):
            own_axes, filters = np.ascontiguousarray(axes[:, own]), self._filters[name][own]
            arguments = maps, spans, fill, own_axes, filters, out
            for row in workers.try_kernel(_warp_runs, len(maps), *arguments):
                scratch_bytes = _scratch_for(own_axes[row], filters, len(fill)) + 4 * int(maps["width"][row])
                try:
                    _warp_runs(np.empty(scratch_bytes, np.uint8), row, *arguments)
                except ValueError:
                    raise DataError(
                        f"The stored label map of {_path_of(maps, row)} is damaged. Prepare the store again."
                    ) from None

    def _warp_photos(
        self, name: str, photos: np.ndarray, axes: np.ndarray, outs: Sequence[np.ndarray], workers: Workers
    ) -> None:
        filters, scaling = self._filters[name], self._scalings.get(name, _NO_SCALING)
        library, (spans, num_jpegs), left = find_libjpeg(), _spans_of(photos), list(range(len(photos)))
        if num_jpegs and not isinstance(library, str):
            views = np.array(
                [
                    (own.start, own.stop, out.ctypes.data, out.shape[1])
                    for own, out in zip(self._slices, outs, strict=True)
                ]
            )
            arguments = library, photos, spans, axes, filters, views, self._max_reduction, scaling
            left = workers.try_kernel(_warp_jpeg, len(photos), *arguments)
        self._num_photos += len(photos)
        self._num_in_python += len(left)

        def decode_and_warp(row: int) -> None:
            own_outs = [out[row : row + 1] for out in outs]
            self._decode_in_python(Photo(*photos[row].item()), axes[row].copy(), filters, scaling, own_outs)

        workers.run_python(decode_and_warp, left)

    def _decode_in_python(
        self,
        photo: Photo,
        axes: np.ndarray,
        filters: np.ndarray,
        scaling: np.ndarray,
        outs: Sequence[np.ndarray],
    ) -> None:
        """Does for any photo what the kernel `photos.warp_jpeg` does for a JPEG, within the memory budget."""
        firsts = [own.start for own in self._slices]
        starts = axes["box_start"][firsts].astype(np.int64)
        stops = starts + axes["box_length"][firsts]
        corner, far_corner = starts.min(axis=0), stops.max(axis=0)
        box: Any = (*corner.tolist(), *far_corner.tolist())
        shrink = min(self._max_reduction, *(_reduction(axes[first], filters[first]) for first in firsts))
        fill = np.zeros(3, np.uint8)
        scratch_bytes = max(_scratch_for(axes[own], filters[own], len(fill)) for own in self._slices)
        scratch_bytes += len(fill) * photo.width
        with room_to_decode(bytes_to_decode(photo, box, shrink=shrink) + scratch_bytes):
            pixels = np.ascontiguousarray(decode(photo, box, shrink=shrink))[None]
            starts, stops = (
                (edges - corner) * pixels.shape[1:3] // (far_corner - corner) for edges in (starts, stops)
            )
            axes["box_start"][firsts], axes["box_length"][firsts] = starts, stops - starts
            scratch, images = np.empty(scratch_bytes, np.uint8), as_byte_rows(pixels)
            for own, out in zip(self._slices, outs, strict=True):
                _warp_arrays(
                    scratch, 0, 1, images, _FIRST_ROW, fill, axes[None, own], filters[own], scaling, out
                )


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
            arguments = as_byte_rows(images), picks, self._scalings[name], after[name].reshape(len(picks), -1)
            _run_on_rows(_normalize, arguments, 0, workers, is_cheap=True)
        return after


def precompile(source: Source) -> None:
    """Compiles the kernels that a source's first batch is likely to need. It starts no JAX backend."""
    image = source.info.fields.get("image")
    if image is None or image.dtype != np.uint8:
        return
    ids = np.arange(min(len(source), _PHOTOS_LOOKED_AT) if image.is_encoded else 1)
    images = source.read(ids, ["image"])["image"]
    if image.is_encoded:  # It takes a JPEG, if there is one.
        images = images[[images["kind"].argmax()]]
    target = Target.plan("", links_of(center_crop(1)), 1, 1)
    warp = WarpImages([target], [SpatialField("image", ImageField, 1)], {"image": image})
    scale = Normalize(normalize(), {"image": warp.made["image"]._replace(dtype=np.dtype(np.float32))})
    run_on_one_example([warp, scale], {"id": ids[:1], "image": images})


def _table_name(multiple: int) -> str:
    """Returns the name under which the sampler's rows carry the warps of fields of one size."""
    return f"<warps at {multiple}x>"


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


def _check_sizes(name: str, photos: np.ndarray, images: np.ndarray, multiple: int) -> None:
    """Raises DataError unless each of a field's photos is `multiple` times the size of its image."""
    if photos is images:
        return
    differs = (photos["height"] != multiple * images["height"]) | (
        photos["width"] != multiple * images["width"]
    )
    if differs.any():
        row = int(differs.argmax())
        own, image = (f"{each['height'][row]} x {each['width'][row]}" for each in (photos, images))
        raise DataError(
            f"{name!r} of {_path_of(images, row)} is {own}, but its image is {image}. Give them one size, or "
            "make it the same whole multiple of its image in every example."
        )


def _path_of(photos: np.ndarray, row: int) -> str:
    return os.fsdecode(bytes(photos["path"][row]))


def _reduction(first_warp: np.ndarray, filter_: int) -> int:
    """Returns how many times smaller a JPEG may be decoded. native/photos.py has the same rule."""
    shrink = int((first_warp["box_length"] // first_warp["resized_length"]).min())
    if filter_ == Filter.ANTIALIASED:  # The filter is left a factor of at least two to work on.
        return shrink // 2
    return shrink if filter_ == Filter.BILINEAR else 1


def _spans_of(photos: np.ndarray) -> tuple[np.ndarray, int]:
    """Returns the address and length of each JPEG's or label map's bytes, and how many of those there are."""
    spans = np.zeros((len(photos), 2), np.int64)
    return spans, _find_bytes(photos, spans, np.empty(_BYTES_FOR_A_BUFFER, np.uint8))


def _picked(values: Any) -> Picked:
    if isinstance(values, Picked):
        return Picked(values.array, values.rows.astype(np.int64))
    return Picked(np.ascontiguousarray(values), np.arange(len(values)))


def _scaling_table(centre_and_scale: Sequence[np.ndarray], field: Field) -> np.ndarray:
    """Repeats the centres and scales for at least one row of pixels, as the kernels take them."""
    width, channels = (1, *field.shape)[-2:]
    pixels = math.ceil(width / _PIXELS_SCALED_AT_ONCE) * _PIXELS_SCALED_AT_ONCE
    return np.array([np.resize(each, pixels * channels) for each in centre_and_scale], np.float32)


def _scratch_for(axes: np.ndarray, filters: np.ndarray, pixel_bytes: int) -> int:
    """Returns the scratch memory that one example's warps need, beside one row of the input."""
    return _scratch_bytes(axes["box_length"].tolist(), axes["length"].tolist(), filters, pixel_bytes)


def _scratch_bytes(
    boxes: Sequence[Size], sizes: Sequence[Size], filters: np.ndarray, pixel_bytes: int
) -> int:
    """Returns the scratch memory that is enough to warp boxes of these sizes to outputs of these sizes."""
    total = _SPARE_BYTES
    for (box_height, box_width), (height, width), filter_ in zip(boxes, sizes, filters.tolist(), strict=True):
        total += pixel_bytes * (height + box_height) * width  # These are the output, and one axis resized.
        # The weights and single rows take this much along each side.
        total += (64 + 24 * pixel_bytes) * (height + width) + (48 + 6 * pixel_bytes) * (
            box_height + box_width
        )
        if filter_ == Filter.ROTATED_BILINEAR:
            total += 4 * box_height * box_width
    return total


def _run_on_rows(
    kernel: Kernel, arguments: Sequence[Any], scratch_bytes: int, workers: Workers, *, is_cheap: bool
) -> None:
    """Runs a kernel that takes a block of rows: all on this thread if each is little work, or else shared."""
    out = arguments[-1]
    if is_cheap and out[0].nbytes < _LEAST_BYTES_TO_SHARE:
        kernel(np.empty(scratch_bytes, np.uint8), 0, len(out), *arguments)
    else:
        workers.run_kernel(kernel, len(out), scratch_bytes, 1, *arguments)
