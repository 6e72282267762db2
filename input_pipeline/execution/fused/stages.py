"""Recognising a chain that can be fused, and its stages."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.execution.stage import Runs, Stage
from input_pipeline.io.resources import Buffers, usable_cores
from input_pipeline.native.binding import Loop
from input_pipeline.schema import Field, Kind, Picked, Rows
from input_pipeline.transforms.color import Scaling, as_tokens, normalize
from input_pipeline.transforms.labels import mixup, one_hot
from input_pipeline.transforms.links import Link, split_geometric, warp_of
from input_pipeline.transforms.rng import blank_keys
from input_pipeline.transforms.warp import Axis, Resampling, Warp

AXIS = np.dtype([(name, np.int32) for name in Axis._fields])

WARP_AXES = "image/axes"  # the rows' warp, from planning until the loops use it
_MOST_THREADS = 4  # more would wait on memory and on the interpreter
_LOOP_NAMES = {Resampling.NONE: "crop", Resampling.BILINEAR: "resize", Resampling.EXACT: "resize"}
LOOPS = {name: Loop(f"arrays.{name}") for name in ("normalize", "crop", "resize", "blend_with_reverse")}
_SPARE_BYTES = 1024
PIXELS_SCALED_AT_ONCE = 256  # a small image's row is too short for vectors


class Fused(NamedTuple):
    planning: list[Stage]
    picks: list[str]  # the fields that `host` can read where they lie
    host: list[Stage]


def fuse(
    links: Sequence[Link],
    fields: Mapping[str, Field],
    roles: Mapping[str, Kind],
    batch_size: int,
    padded: bool,
    num_threads: int | None,
) -> Fused | None:
    """Takes one pass of a warp, then a scaling, then `mixup`, with steps that NumPy can run in between."""
    geometric, links = split_geometric(links)
    loops = [link.step for link in links if not getattr(link.step, "takes_numpy", False)]
    if not loops:
        return None if geometric else Fused([], [], list(map(InNumpy, links)))
    (scaling, *mixing), image = loops, fields.get("image")
    if not (image and image.dtype == np.uint8 and type(scaling) in (normalize, as_tokens)):
        return None
    if len(image.shape) != 3 or (geometric and len(roles) > 1):
        return None
    if len(mixing) > 1:
        return None
    if mixing and (padded or not _can_mix(links, fields)):
        return None
    warp = warp_of(geometric, image.shape[0], image.shape[1], blank_keys())
    if len(warp.passes) > 1 or warp.last_pass.resampling not in _LOOP_NAMES:
        return None

    def stage(link: Link) -> Stage:
        if isinstance(link.step, Scaling):
            return Pixels(link.step, warp, image.shape[2], num_threads)
        return Mixup(link, batch_size) if mixing and link is links[-1] else InNumpy(link)

    planning: list[Stage] = [PlanWarp(geometric, image.shape)] if geometric else []
    return Fused(planning, ["image"] if isinstance(links[0].step, Scaling) else [], list(map(stage, links)))


def _can_mix(links: Sequence[Link], fields: Mapping[str, Field]) -> bool:
    """The loop blends in place, at the end, so the labels must be `one_hot`'s own rows."""
    are_numbers = "label" in fields and fields["label"].shape in ((), (1,))
    kinds = [type(link.step) for link in links]
    return are_numbers and one_hot in kinds and kinds[-1] is mixup


class InNumpy(Stage):
    def __init__(self, link: Link) -> None:
        self._link, self.name = link, link.step.kind

    def __call__(self, rows: Rows, keys: np.ndarray) -> Rows:
        return self._link.apply(rows, keys)


class PlanWarp(Stage):
    name, runs = "warp", Runs.PLANNING

    def __init__(self, links: Sequence[Link], shape: tuple[int, ...]) -> None:
        self._links, self._shape = links, shape

    def __call__(self, rows: Rows, keys: np.ndarray) -> Rows:
        warp = warp_of(self._links, self._shape[0], self._shape[1], keys)
        return {**rows, WARP_AXES: warp.last_pass.table(len(keys))}


class Pixels(Stage):
    """Warps and scales "image". `warp` is one image's, and only says what kind of work there is."""

    name = "transform"
    advice = "It is one compiled loop already. Use smaller images, or more cores."

    def __init__(self, scaling: Scaling, warp: Warp, channels: int, num_threads: int | None) -> None:
        self._shape, self._dtype = (warp.height, warp.width, channels), scaling.dtype
        self._buffers = Buffers()
        self._loop = _LOOP_NAMES[warp.last_pass.resampling] if warp.passes else None
        pixels = -(-warp.width // PIXELS_SCALED_AT_ONCE) * PIXELS_SCALED_AT_ONCE
        self._centre_and_scale = scaling.repeated(channels, pixels)
        self.threads = num_threads or min(usable_cores(), _MOST_THREADS)
        self.row_bytes = math.prod(self._shape) * np.dtype(self._dtype).itemsize

    def __call__(self, rows: dict[str, Any], keys: np.ndarray) -> Rows:
        images = rows["image"]
        if not isinstance(images, Picked):
            images = Picked(np.ascontiguousarray(images), np.arange(len(images)))
        flat, picks = images.array.reshape(*images.array.shape[:2], -1), images.rows.astype(np.int64)
        height, width, channels = self._shape
        out = self._buffers.take((len(picks), height, width * channels), self._dtype)
        if self._loop:
            axes = rows[WARP_AXES].view(AXIS).reshape(len(picks), 2)
            # Words for each old row and the taps of a resize, or bytes for a crop.
            size = max(4 * (flat.shape[1] + 4) * (out.shape[2] + 2), height * out.shape[2])
            space = np.empty(size + _SPARE_BYTES, np.uint8)
            LOOPS[self._loop](flat, picks, axes, channels, *self._centre_and_scale, out, space)
        else:
            LOOPS["normalize"](flat, picks, *self._centre_and_scale, out)
        others = {name: values for name, values in rows.items() if name != WARP_AXES}
        return {**others, "image": out.reshape(-1, *self._shape)}


class Mixup(Stage):
    name = "mixup"

    def __init__(self, link: Link, batch_size: int) -> None:
        self._link, self._batch_size = link, batch_size

    def __call__(self, rows: Rows, keys: np.ndarray) -> Rows:
        kept = self._link.step.shares_kept(self._link.rng(keys)).reshape(-1, self._batch_size)
        for name in ("image", "label"):
            LOOPS["blend_with_reverse"](rows[name].reshape(*kept.shape, -1), kept)
        return rows
