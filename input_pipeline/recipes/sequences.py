"""The Long Range Arena's image tasks: classifying a sequence of gray pixels."""

import dataclasses

import numpy as np
from jax.sharding import Sharding

from input_pipeline.formats.load import is_path
from input_pipeline.formats.named.pathfinder_generator import LOOKS, check_level
from input_pipeline.io.files import StrPath
from input_pipeline.orders.order import Order
from input_pipeline.recipes.base import Recipe, sizing
from input_pipeline.recipes.splits import THREE_WAY_SLICES, Data, class_info, split_sources
from input_pipeline.schema import Field, fields_of, unknown_name
from input_pipeline.sources.arrays import ArraySource
from input_pipeline.sources.source import Source
from input_pipeline.transforms import color as pixels
from input_pipeline.transforms.base import Batch, BatchStep, chain
from input_pipeline.transforms.color import to_gray
from input_pipeline.transforms.geometry import Size
from input_pipeline.transforms.rng import Rng

_PATHFINDERS = [f"pathfinder{side}" for side in LOOKS]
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
    batch_size: int = 256,
    seed: int = 0,
    data_dir: StrPath | None = None,
    sharding: Sharding | None = None,
    order: Order | None = None,
) -> Recipe:
    """Batches of "inputs", int32 pixels of shape (B, H, W, 1), and "targets", in the benchmark's splits.

    Args:
        name: "mnist", "cifar10", or "pathfinder32", "64", "128" or "256" for the release, to which
            "_s5" adds S4's and S5's splits of the hard level. Or a path; one source, such as
            `pathfinder()` gives, cut 80/10/10; or a dict with a source for each split.
        level: The release's "easy", "intermediate" or "hard". Published results use "hard".
        normalize: Whether to give float32 pixels divided by 255 instead of tokens.
        flatten: Whether to give "inputs" the shape (B, H * W).
        image_size: As for `denoising`.
        crop: As for `denoising`.
        batch_size: Rows in a batch, over all devices.
        seed: Sets the training order.
        data_dir: As for `load`.
        sharding: As for `Loader`.
        order: As for `Loader`.
    """
    check_level(level)
    if isinstance(name, str) and name not in _NAMES and not is_path(name):
        raise unknown_name("Long Range Arena data set", name, _NAMES)
    splits = {k: level + part for k, part in THREE_WAY_SLICES.items()} if name in _PATHFINDERS else None
    if name in _S5_PATHFINDERS:
        if level != "hard":
            raise ValueError(f"S5's splits are of the hard level alone. For {level}, leave out the _s5.")
        splits = {split: split for split in THREE_WAY_SLICES}
    sources = split_sources(name, splits, data_dir=data_dir)
    if image_size is None and None in sources.image_shape:
        raise ValueError("The images differ in size, so their sequences would too. Give image_size.")
    sized = sizing(sources.image_shape, image_size, crop)
    if sized.steps:
        sized = chain(sized, pixels.grayscale())
    elif sources.image_shape[-1] != 1:
        sources.update({split: _gray(source) for split, source in sources.items()})
    values = pixels.normalize(mean=0, std=1) if normalize else pixels.as_tokens()
    transform = chain(sized, values, as_sequence(flatten=flatten))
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
    """Gives "image" and "label" the benchmark's names, "inputs" and "targets"."""

    _: dataclasses.KW_ONLY
    flatten: bool = False
    takes_numpy = True

    def apply(self, batch: Batch, rng: Rng) -> Batch:
        inputs = batch["image"].reshape(len(batch["id"]), -1) if self.flatten else batch["image"]
        others = {key: value for key, value in batch.items() if key not in ("image", "label")}
        return {**others, "inputs": inputs, "targets": batch["label"]}


def _gray(source: Source) -> Source:
    """Converts once and keeps the result in memory, so a batch is only a gather."""
    starts = range(0, len(source), _IMAGES_PER_CHUNK)
    images = np.concatenate([to_gray(source[start : start + _IMAGES_PER_CHUNK]["image"]) for start in starts])
    columns = {name: images if name == "image" else source.column(name) for name in source.info.fields}
    fields = {
        name: field.as_kind(source.info.kinds.get(name, Field)) for name, field in fields_of(columns).items()
    }
    info = dataclasses.replace(source.info, fields=fields, is_user_object=False, store=None)
    return ArraySource(columns, info)
