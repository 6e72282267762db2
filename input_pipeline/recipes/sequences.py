"""The Long Range Arena's image tasks: classifying a sequence of gray pixels."""

import dataclasses

import numpy as np
from jax.sharding import Sharding

from input_pipeline.formats.load import is_path
from input_pipeline.formats.named.pathfinder_generator import STYLES, check_level
from input_pipeline.io.files import StrPath
from input_pipeline.orders.order import Order
from input_pipeline.recipes.base import Recipe, resize_if_needed
from input_pipeline.recipes.splits import THREE_WAY_SLICES, Data, class_info, split_sources
from input_pipeline.schema import Field, fields_of, unknown_name
from input_pipeline.sources.arrays import ArraySource
from input_pipeline.sources.roles import Roles
from input_pipeline.sources.source import Source
from input_pipeline.transforms import color
from input_pipeline.transforms.base import Batch, BatchStep, chain
from input_pipeline.transforms.geometry import Size
from input_pipeline.transforms.rng import Rng

_PATHFINDERS = [f"pathfinder{side}" for side in STYLES]
_S5_PATHFINDERS = [f"{name}_s5" for name in _PATHFINDERS]
_NAMES = ["mnist", "cifar10", *_PATHFINDERS, *_S5_PATHFINDERS]
_IMAGES_PER_CHUNK = 1024


def lra(
    name: Data,
    *,
    level: str = "hard",
    normalize: bool = False,
    flatten: bool = False,
    image_size: Size | None = None,
    crop: bool = False,
    antialias: bool | None = None,
    batch_size: int = 256,
    seed: int = 0,
    data_dir: StrPath | None = None,
    roles: Roles | None = None,
    sharding: Sharding | None = None,
    order: Order | None = None,
) -> Recipe:
    """Makes one of the Long Range Arena's image tasks, with the benchmark's splits.

    Args:
        name: "mnist", "cifar10", or the published "pathfinder32", "64", "128" or "256". A name such as
            "pathfinder32_s5" gives S4's and S5's splits of the hard level. It may also be a path; one source,
            such as `pathfinder()` gives, which is cut 80/10/10; or a dict with a source for each split.
        level: Pathfinder's "easy", "intermediate" or "hard". Published results use "hard".
        normalize: Whether to give float32 pixels divided by 255 instead of tokens.
        flatten: Whether to give "inputs" the shape (B, H * W).
        image_size: As for `denoising`.
        crop: As for `denoising`.
        antialias: As for `denoising`.
        batch_size: Rows in a batch, over all devices.
        seed: Sets the training order.
        data_dir: As for `load`.
        roles: As for `load`.
        sharding: As for `Loader`.
        order: As for `Loader`.

    Returns:
        A recipe whose batches have "inputs", int32 gray pixels of shape (B, H, W, 1), and "targets".

    Raises:
        ValueError: If the name or level is unknown, or the images differ in size and there is no
            `image_size`.
    """
    check_level(level)
    if isinstance(name, str) and name not in _NAMES and not is_path(name):
        raise unknown_name("Long Range Arena data set", name, _NAMES)
    splits = None
    if name in _PATHFINDERS:
        splits = {split: level + part for split, part in THREE_WAY_SLICES.items()}
    elif name in _S5_PATHFINDERS:
        if level != "hard":
            raise ValueError(f"S5's splits are of the hard level alone. For {level}, leave out the _s5.")
        splits = {split: split for split in THREE_WAY_SLICES}
    sources = split_sources(name, splits, data_dir=data_dir, roles=roles, box_format="")
    if image_size is None and None in sources.image_shape:
        raise ValueError("The images differ in size, so their sequences would too. Give image_size.")
    resizing = resize_if_needed(sources.image_shape, image_size, crop=crop, antialias=antialias)
    if resizing.steps:
        resizing = chain(resizing, color.grayscale())
    elif sources.image_shape[-1] != 1:
        sources.update({split: _gray_copy(source) for split, source in sources.items()})
    values = color.normalize(mean=0, std=1) if normalize else color.as_tokens()
    transform = chain(resizing, values, as_sequence(flatten=flatten))
    return Recipe(
        sources,
        info=class_info(sources),
        train_transform=transform,
        eval_transform=transform,
        batch_size=batch_size,
        seed=seed,
        sharding=sharding,
        order=order,
    )


class as_sequence(BatchStep):
    """Renames "image" and "label" to the benchmark's "inputs" and "targets".

    With `flatten`, each example's pixels become one axis.
    """

    _: dataclasses.KW_ONLY
    flatten: bool = False
    takes_numpy = True

    def apply(self, batch: Batch, rng: Rng) -> Batch:
        inputs = batch["image"].reshape(len(batch["id"]), -1) if self.flatten else batch["image"]
        others = {key: value for key, value in batch.items() if key not in ("image", "label")}
        return {**others, "inputs": inputs, "targets": batch["label"]}


def _gray_copy(source: Source) -> Source:
    """Converts the images to gray once, and keeps them in memory, so that a batch is only a gather."""
    starts = range(0, len(source), _IMAGES_PER_CHUNK)
    chunks = (source[start : start + _IMAGES_PER_CHUNK]["image"] for start in starts)
    images = np.concatenate([color.to_gray(chunk) for chunk in chunks])
    columns = {name: images if name == "image" else source.column(name) for name in source.info.fields}
    kinds = source.info.kinds
    fields = {name: field.as_kind(kinds.get(name, Field)) for name, field in fields_of(columns).items()}
    info = dataclasses.replace(source.info, fields=fields, is_user_object=False, store=None)
    return ArraySource(columns, info)
