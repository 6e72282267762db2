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
    """Makes one of the Long Range Arena's image tasks, which classify a sequence of gray pixels.

    The named data sets have the benchmark's splits. For Pathfinder, those are the first 80%, the next 10% and
    the last 10% of a level. RGB images are converted as by `grayscale`. Unless they are resized, that is done
    once, and the gray images are kept in memory.

    Args:
        name: `"mnist"`, `"cifar10"`, `"pathfinder32"`, `"pathfinder64"`, `"pathfinder128"` or
            `"pathfinder256"`. A name such as `"pathfinder32_s5"` gives the splits that S4 and S5 use, of the
            hard level. It may also be a path, one source such as `pathfinder(32)`, or a dict with a source
            for each split.
        level: The level of a named Pathfinder data set: `"easy"`, `"intermediate"` or `"hard"`. Published
            results use `"hard"`.
        normalize: Whether to give float32 pixels from 0 to 1 instead of int32 tokens from 0 to 255.
        flatten: Whether to give `"inputs"` the shape `(B, H * W)`.
        image_size: If given, the images are resized to this size, as in `denoising`.
        crop: Whether to crop to the aspect ratio of `image_size`, as in `denoising`.
        antialias: Whether resizing antialiases when it shrinks, as in `denoising`.
        batch_size: The number of examples in a batch, over all devices.
        seed: The seed of the training order and of the random draws in training.
        data_dir: Where to look for a named data set, as in `load`.
        roles: The roles of the fields, as in `load`.
        sharding: How batches are placed on the devices, as in `Loader`.
        order: The order of the training examples, as in `Loader`.

    Returns:
        A `Recipe` whose batches have the pixels as `"inputs"`, of shape `(B, H, W, 1)`, and the labels as
        `"targets"`.

    Raises:
        ValueError: If the name or level is unknown, or if the images differ in size and there is no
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
