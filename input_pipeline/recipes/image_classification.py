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

    Encoded images, such as a folder of photos, get ImageNet's preprocessing. Training takes a random resized
    crop of 224 x 224 pixels, and flips it. Evaluation resizes the short side to 256, and crops the central
    224 x 224.

    Arrays keep their size, and so do encoded images of one size with a smaller area than 96 x 96. Training
    shifts them by up to an eighth of their shorter side, and flips them unless the data set is MNIST.

    Args:
        name: The data, in any form that `split_sources` takes: a name, a path, one source, or a dict with a
            source for each split.
        batch_size: The number of examples in a batch, over all devices.
        seed: The seed of the training order and of the random draws in training.
        data_dir: Where to look for a named data set, as in `load`.
        roles: The roles of the fields, as in `load`.
        sharding: How batches are placed on the devices, as in `Loader`.
        order: The order of the training examples, as in `Loader`.
        splits: Replaces the default splits, as in `split_sources`.
        augment: A transform that replaces the training crop and flip. With `chain()`, training preprocesses
            images as evaluation does.
        image_size: If given, images of any kind get ImageNet's preprocessing, with crops of this size.
        policy: A transform to apply after the training augmentation and before any `normalize`, such as
            `rand_augment()`.
        mixing: A transform to apply last in training, such as `mixup(0.2)`. Class labels are then one-hot, in
            evaluation too.
        antialias: Whether the random resized crop antialiases when it shrinks. The resize in evaluation
            always does.

    Returns:
        A `Recipe` whose batches have `"image"`, as float32 from -1 to 1, and `"label"`.

    Raises:
        ValueError: If the data has no images or no labels, or if its splits are arrays of different sizes and
            there is no `image_size`.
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
    if height is None:
        raise ValueError("The splits' images differ in size. Give image_size, to resize them all to it.")
    shift = random_crop((height, width), pad=min(height, width) // 8)
    if sources["train"].info.name == "mnist":
        return shift, chain()
    return chain(shift, random_flip()), chain()
