"""Image classification with the usual augmentation."""

import itertools
from collections.abc import Mapping

from jax.sharding import Sharding

from input_pipeline.io.files import StrPath
from input_pipeline.orders.order import Order
from input_pipeline.recipes.base import Recipe, with_normalization
from input_pipeline.recipes.splits import Data, SplitSources, class_info, split_sources
from input_pipeline.sources.classes import has_classes
from input_pipeline.sources.roles import Roles
from input_pipeline.transforms.base import Transform, chain
from input_pipeline.transforms.color import Scaling
from input_pipeline.transforms.geometry import (
    center_crop,
    random_crop,
    random_flip,
    random_resized_crop,
    resize,
)
from input_pipeline.transforms.labels import one_hot

PHOTO_SIZE = 224
_SHORT_SIDE = 256  # Evaluation resizes to this before it crops to PHOTO_SIZE.


def classification(
    name: Data,
    *,
    batch_size: int = 256,
    seed: int = 0,
    data_dir: StrPath | None = None,
    roles: Roles | None = None,
    sharding: Sharding | None = None,
    order: Order | None = None,
    splits: Mapping[str, str] | None = None,
    augment: Transform | None = None,
    image_size: int | None = None,
    policy: Transform | None = None,
    mixing: Transform | None = None,
    antialias: bool | None = None,
) -> Recipe:
    """Makes a pipeline for image classification.

    Photos get ImageNet's crops: a random resized crop and a flip in training, and in evaluation
    the centre 224 of a short side of 256. Other images are shifted by up to an eighth of their
    side, and mirrored unless they are MNIST's.

    Args:
        name: A data set's name, whose train split gives its end to "validation"; a folder's path;
            one source, which gives a tenth each to "validation" and "test"; or a dict with a source for
            each split.
        batch_size: Rows in a batch, over all devices.
        seed: Sets the training order and augmentation.
        data_dir: As for `load`.
        roles: As for `load`.
        sharding: As for `Loader`.
        order: As for `Loader`.
        splits: Other split strings, such as `{"train": "train", "test": "test"}`; or what `load` takes
            as `splits`.
        augment: Replaces the training augmentation. `chain()` switches it off. If it ends in a
            `normalize`, that one is used in evaluation too, in place of the recipe's.
        image_size: Gives any images ImageNet's crops, at this size.
        policy: Follows the training augmentation, ahead of any `normalize`, such as `rand_augment()`.
        mixing: Ends training's chain, such as `mixup(0.2)`. Labels are then one-hot, in evaluation too.
        antialias: Whether training's random resized crop averages when it shrinks. Evaluation's resize
            always does.

    Returns:
        A recipe whose batches have "image", float32 on -1 to 1, and "label".

    Raises:
        ValueError: If the data has no images or no labels.
    """
    sources = split_sources(name, splits, data_dir=data_dir, roles=roles, box_format="")
    info = class_info(sources)
    usual, eval_geometry = usual_geometry(sources, image_size, antialias=antialias)
    if augment is None:
        augment = usual
    elif not chain(augment).steps:
        augment = eval_geometry
    if policy:
        steps = chain(augment).steps
        unscaled = list(itertools.takewhile(lambda step: not isinstance(step, Scaling), steps))
        augment = chain(*unscaled, policy, *steps[len(unscaled) :])
    train_transform, scaling = with_normalization(augment)
    if mixing:
        to_rows = one_hot(info.num_classes or 0) if has_classes(info) else chain()
        train_transform = chain(train_transform, to_rows, mixing)
        scaling = chain(scaling, to_rows)
    return Recipe(
        sources,
        info=info,
        train_transform=train_transform,
        eval_transform=chain(eval_geometry, scaling),
        batch_size=batch_size,
        seed=seed,
        sharding=sharding,
        order=order,
    )


def usual_geometry(
    sources: SplitSources, image_size: int | None = None, *, antialias: bool | None = None
) -> tuple[Transform, Transform]:
    """Returns the geometric steps of `classification`: those for training, and those for evaluation."""
    if image_size is not None or sources.are_photos:
        size = PHOTO_SIZE if image_size is None else image_size
        short_side = size * _SHORT_SIDE // PHOTO_SIZE
        training = chain(random_resized_crop(size, antialias=antialias), random_flip())
        return training, chain(resize(short_side=short_side, antialias=True), center_crop(size))
    height, width, _ = sources.image_shape
    shift = random_crop((height, width), pad=min(height, width) // 8)
    if sources["train"].info.name == "mnist":
        return shift, chain()
    return chain(shift, random_flip()), chain()
