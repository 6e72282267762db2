"""Draws a batch's examples as the transform has left them, for notebooks and the `show` command."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from input_pipeline.display import examples, notebook
from input_pipeline.display.examples import Example
from input_pipeline.display.summary import describe_fields
from input_pipeline.execution.device import on_host_cpu
from input_pipeline.execution.host import Read
from input_pipeline.execution.plan import ChainPlan
from input_pipeline.io.resources import usable_cores
from input_pipeline.native.binding import Workers
from input_pipeline.orders.order import Plan
from input_pipeline.schema import BOXES, BYTES, ImageField, Info, Rows, fields_of, looks_channels_first
from input_pipeline.sources.classes import has_classes
from input_pipeline.sources.source import Source
from input_pipeline.transforms.base import Step, Transform, open_view, steps_within
from input_pipeline.transforms.color import Scaling
from input_pipeline.transforms.functions import map_batch, map_examples, map_numpy
from input_pipeline.transforms.labels import cutmix, mixup
from input_pipeline.transforms.rng import Draws
from input_pipeline.transforms.views import Views

_INPUT_FIELDS = ("noisy", "image", "inputs")  # The first of these that a batch has is what its model sees.


def draw_first_rows(plan: ChainPlan, planned: Plan, title: str) -> tuple[str, list[Example]]:
    """Returns a sentence about a batch, and as many of its first examples as a notebook shows.

    Args:
        plan: The loader's checked chain.
        planned: The ids and random keys of the whole batch.
        title: What the sentence calls the batch.
    """
    source, transform = plan.source, plan.transform
    if "image" not in source.info.fields:
        return "", []
    views = sum(sum(step.counts) for step in steps_within(transform) if isinstance(step, Views))
    count = notebook.examples_that_fit(max(views, 1) * len(examples.spatial_names(source.info)))
    real_rows = int(np.count_nonzero(planned.rows["id"] >= 0))  # The others are padding.
    rows = first_rows(plan, planned, min(count, real_rows))
    drawn = batch_examples(source, transform, rows, notebook.TILE_SIDE)
    return f"The first {len(drawn)} rows of {title}, each with {describe_fields(fields_of(rows))}", drawn


def first_rows(plan: ChainPlan, planned: Plan, count: int) -> Rows:
    """Makes the first rows of a batch, and reads no more examples than those depend on.

    It uses only this process's CPU, so it never waits for another process or takes an accelerator's memory.
    """
    mixing = [step for step in steps_within(plan.transform) if step.mixes_rows and not step.inner]
    host = plan.host_executor(may_finish=not mixing)
    needed = np.arange(len(planned.keys))
    if not mixing:
        needed = needed[:count]
    elif all(isinstance(x, mixup | cutmix) for x in mixing) and not any(x.mixes_rows for x in host.head):
        needed = np.union1d(needed[:count], needed[-count:])  # They pair each row with the reversed batch's.
    keys = planned.keys[needed]
    threads = 1 if plan.source.info.is_user_object else min(usable_cores(), count)
    with contextlib.closing(Workers(threads)) as workers:
        rows = host(host.precompute({"id": planned.rows["id"][needed]}, keys), keys, workers)
    if not host.is_whole_chain:
        with on_host_cpu():
            draws = Draws(keys, plan.steps_done, plan.meaning)
            rows = jax.device_get(jax.jit(plan.transform.__call__)(rows, draws))
    return {name: values[:count] for name, values in rows.items()}


def batch_examples(source: Source, transform: Transform, rows: Rows, side: int) -> list[Example]:
    """Draws the rows that a transform made from a source, at most `side` pixels across.

    Raises:
        ValueError: If the rows hold nothing that has the shape of an image.
    """
    info = source.info
    tiles = []
    for title, view, steps in _views(rows, transform):
        inputs = [name for name in _INPUT_FIELDS if name in view]
        if not inputs:
            raise ValueError(f"There is no image to draw: the batch has only {', '.join(view)}.")
        fields: dict[str, Any] = {name: view[name] for name in examples.spatial_names(info) if name in view}
        fields["image"] = view[inputs[0]]
        for name, values in fields.items():
            if name == "image" or info.fields[name].is_interpolated:
                images: Any = _as_images(values, info)
                fields[name] = examples.rescaled(images, _range_after(steps, images, name, info))
        tiles.append(examples.draw_tiles(title, fields, info, side))
        if BOXES in info.roles and BOXES in view:
            examples.draw_boxes(tiles[-1], view, [image.shape[1] for image in fields["image"]], info)
    label_name = examples.label_field(rows, info)
    labels: Any = rows[label_name] if label_name else ()
    names = info.label_names.get("label")
    if names and label_name and _has_relabelled(source, transform, rows["id"], labels):
        names = None
    return [
        Example(caption, [tile for view in views for tile in view])
        for caption, *views in zip(examples.captions(rows["id"], labels, names), *tiles, strict=True)
    ]


def _views(rows: Rows, transform: Transform) -> list[tuple[str, Rows, list[Step]]]:
    """Returns the title, the rows and the steps of each view. A batch without views counts as one view."""
    found = []
    for views in (step for step in steps_within(transform) if isinstance(step, Views)):
        for name, own, count in zip(views.names, views.transforms, views.counts, strict=True):
            if name in rows:
                steps = list(steps_within(*(own if step is views else step for step in transform.steps)))
                found += [(f"{name} {n}", open_view(rows, name, n), steps) for n in range(count)]
    return found or [("", rows, list(steps_within(transform)))]


def _as_images(values: np.ndarray, info: Info) -> np.ndarray:
    """Returns images of shape (B, H, W, C), from those, from (B, C, H, W) or from sequences of pixels."""
    count, *shape = values.shape
    stored = info.fields["image"].shape if "image" in info.fields else (None, None)
    if len(shape) == 3:
        is_moved = looks_channels_first(tuple(shape)) and shape[2:] != list(stored[2:])
        return np.moveaxis(values, 1, -1) if is_moved else values
    if len(shape) == 2 and shape[1] > 4:  # They are gray, and have lost their axis of channels.
        return values[..., None]
    if len(shape) in (1, 2):
        sizes = [] if None in stored else [stored[:2]]
        sizes += [(math.isqrt(shape[0] // channels),) * 2 for channels in (1, 3)]
        for height, width in sizes:
            if math.prod(shape) in (height * width, 3 * height * width):
                return values.reshape(count, height, width, -1)
    raise ValueError(f"There is no image to draw: each example has the shape {tuple(shape)}.")


def _range_after(steps: Sequence[Step], images: np.ndarray, name: str, info: Info) -> tuple[Any, Any]:
    """Returns the values of black and white in a field's images after the steps, so undoing `normalize`.

    A user's function may have scaled them in any way. The range from before it is then kept only if the
    images still fit it well.
    """
    known: Any = examples.stored_range(name, info)
    is_certain = True
    for step in steps:
        if isinstance(step, Scaling) and (name == "image" or isinstance(info.fields[name], ImageField)):
            centre, scale = step.centre_and_scale()
            known, is_certain = tuple((end - centre) * scale for end in BYTES), True
        elif not (step.keeps_range or step.inner):
            is_certain = False
    if known and is_certain:
        return known
    if images.dtype == np.uint8:
        return BYTES
    if known and np.size(known[0]) in (1, images.shape[-1]):
        shares = (images.astype(np.float32) - known[0]) / (known[1] - known[0])
        if shares.min() > -0.01 and shares.max() < 1.01 and np.ptp(shares) > 0.5:
            return known
    return examples.fitting_range(list(images))


def _has_relabelled(source: Source, transform: Transform, ids: np.ndarray, labels: np.ndarray) -> bool:
    """Returns whether a user's function has changed the labels, so that the class names would be wrong."""
    if not any(isinstance(step, map_examples | map_batch | map_numpy) for step in steps_within(transform)):
        return False
    field = source.info.fields["label"].in_batch("label")
    before = Read(source, {"label": field}).fields_of(ids)["label"].reshape(len(ids), -1)
    after = labels.reshape(len(ids), -1)
    if not has_classes(source.info) or after.shape[1] == 1:
        return not np.array_equal(before, after)
    # A row that is one-hot, smoothed or mixed still gives the example's own class some weight.
    is_own = before == np.arange(after.shape[1])
    has_weight = (is_own & (after > after.min())).any(axis=1)
    return not has_weight[before[:, 0] >= 0].all()
