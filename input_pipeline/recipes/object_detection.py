"""Object detection: a box and a class for each object."""

import dataclasses
import math
from collections.abc import Mapping

from jax.sharding import Sharding

from input_pipeline.io.files import StrPath
from input_pipeline.orders.order import Order
from input_pipeline.recipes.base import Recipe, with_normalization
from input_pipeline.recipes.splits import Data, split_sources
from input_pipeline.schema import BOX_LABELS, BOXES
from input_pipeline.sources.classes import widest
from input_pipeline.sources.roles import Roles
from input_pipeline.transforms.base import Transform, chain
from input_pipeline.transforms.geometry import (
    Size,
    height_and_width,
    large_scale_jitter,
    random_flip,
    resize_with_pad,
)

_SIDE_MULTIPLE = 32


def detection(
    name: Data,
    *,
    image_size: Size = 1024,
    scale: tuple[float, float] = (0.1, 2.0),
    flip: bool = True,
    augment: Transform | None = None,
    antialias: bool | None = None,
    box_format: str | None = None,
    batch_size: int = 16,
    seed: int = 0,
    data_dir: StrPath | None = None,
    roles: Roles | None = None,
    sharding: Sharding | None = None,
    order: Order | None = None,
    splits: Mapping[str, str] | None = None,
) -> Recipe:
    """Makes a pipeline for object detection.

    Training flips each image and applies `large_scale_jitter`. Evaluation applies `resize_with_pad` with
    `centered=False`. To map predicted boxes back to the original images, call
    `recipe.eval(split).original_boxes`.

    Args:
        name: The data, in any form that `split_sources` takes: a name, a path, one source, or a dict with a
            source for each split. Every split must have boxes.
        image_size: The size that each image is fitted into: the side of a square, or `(height, width)`. If it
            is one number and all the images have the same shape, the square is narrowed to their aspect
            ratio, rounded up to a multiple of 32.
        scale: The range of the factor by which training resizes, relative to evaluation.
        flip: Whether training flips each image left to right with probability 0.5.
        augment: A transform to apply after the crop in training, such as `color_jitter(brightness=0.4)`.
        antialias: Whether resizing antialiases when it shrinks, in both training and evaluation.
        box_format: The format of the boxes in the data, as in `load`.
        batch_size: The number of examples in a batch, over all devices.
        seed: The seed of the training order and of the random draws in training.
        data_dir: Where to look for a named data set, as in `load`.
        roles: The roles of the fields, as in `load`.
        sharding: How batches are placed on the devices, as in `Loader`.
        order: The order of the training examples, as in `Loader`.
        splits: Replaces the default splits, as in `split_sources`.

    Returns:
        A `Recipe` whose batches have `"image"`, as float32 from -1 to 1, with `"boxes"`, `"box_labels"` and
        any other per-box fields. Its `info.num_classes` and `info.class_names` describe the classes of the
        boxes.

    Raises:
        ValueError: If a split has no boxes.
    """
    sources = split_sources(name, splits, data_dir=data_dir, roles=roles, box_format=box_format)
    for split, source in sources.items():
        if not {BOXES, BOX_LABELS} <= source.info.roles.keys():
            raise ValueError(
                f"This recipe needs boxes, but the {split} split of {source.info.name} has none. Load "
                "COCO's, Pascal VOC's or YOLO's files. For a table, or a folder that also has masks or "
                "class folders, give box_format, such as 'xyxy', 'voc' or 'yolo'."
            )
    size, shape = height_and_width(image_size), sources.image_shape[:2]
    if None not in shape and not isinstance(image_size, tuple | list):
        fitted = (math.ceil(side * size[0] / max(shape) / _SIDE_MULTIPLE) * _SIDE_MULTIPLE for side in shape)
        size = height_and_width(tuple(min(side, size[0]) for side in fitted))  # type: ignore[arg-type]
    jitter = large_scale_jitter(size, scale=scale, antialias=antialias)
    flips = [random_flip()] if flip else []
    train_transform, scaling = with_normalization(chain(*flips, jitter, augment or chain()))
    info = widest([sources["train"].info, *(source.info for source in sources.values())])
    names = info.label_names[BOX_LABELS]
    return Recipe(
        sources,
        info=dataclasses.replace(
            info, num_classes=len(names), label_names={**info.label_names, "label": names}
        ),
        train_transform=train_transform,
        eval_transform=chain(resize_with_pad(size, centered=False, antialias=antialias), scaling),
        batch_size=batch_size,
        seed=seed,
        sharding=sharding,
        order=order,
    )
