"""Image classification with the usual augmentation."""

from collections.abc import Mapping

from jax.sharding import Sharding

from input_pipeline.io.files import StrPath
from input_pipeline.orders.order import Order
from input_pipeline.recipes.base import Recipe, normalizing
from input_pipeline.recipes.splits import Data, SplitSources, class_info, split_sources
from input_pipeline.sources.classes import has_classes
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

PHOTO_SIZE, _SHORT_SIDE = 224, 256


def classification(
    name: Data,
    *,
    batch_size: int = 256,
    seed: int = 0,
    data_dir: StrPath | None = None,
    sharding: Sharding | None = None,
    order: Order | None = None,
    splits: Mapping[str, str] | None = None,
    augment: Transform | None = None,
    image_size: int | None = None,
    policy: Transform | None = None,
    mixing: Transform | None = None,
) -> Recipe:
    """Batches of "image", float32 on -1 to 1, and "label".

    Photos get ImageNet's crops: a random resized crop and a flip in training, and in evaluation
    the centre 224 of a short side of 256. Other images are shifted by up to an eighth of their
    side, and mirrored unless they are MNIST's.

    Args:
        name: A data set's name, whose train split gives its end to "validation"; a folder's path;
            one source, of which a tenth is held out twice; or a dict with a source for each split.
        batch_size: Rows in a batch, over all devices.
        seed: Sets the training order and augmentation.
        data_dir: As for `load`.
        sharding: As for `Loader`.
        order: As for `Loader`.
        splits: Other split strings, such as `{"train": "train", "test": "test"}`; or `load`'s lists.
        augment: Replaces the training augmentation. `chain()` switches it off. If it ends in a
            `normalize`, that one is used in evaluation too, in place of the recipe's.
        image_size: Gives any images ImageNet's crops, at this size.
        policy: Follows the training augmentation, ahead of any `normalize`, such as `rand_augment()`.
        mixing: Ends training's chain, such as `mixup(0.2)`. Labels are then one-hot, in evaluation too.
    """
    sources = split_sources(name, splits, data_dir=data_dir)
    info = class_info(sources)
    usual, framing = usual_geometry(sources, image_size)
    if augment is not None and not chain(augment).steps:
        augment = framing
    augment = usual if augment is None else augment
    if policy:
        steps = chain(augment).steps
        count = [*(isinstance(step, Scaling) for step in steps), True].index(True)
        augment = chain(*steps[:count], policy, *steps[count:])
    train_transform, scaling = normalizing(augment)
    if mixing:
        rows = one_hot(info.num_classes or 0) if has_classes(info) else chain()
        train_transform, scaling = chain(train_transform, rows, mixing), chain(scaling, rows)
    return Recipe(
        sources,
        info=info,
        train_transform=train_transform,
        eval_transform=chain(framing, scaling),
        batch_size=batch_size,
        seed=seed,
        sharding=sharding,
        order=order,
    )


def usual_geometry(sources: SplitSources, image_size: int | None = None) -> tuple[Transform, Transform]:
    """For training, and for evaluation."""
    if image_size is not None or sources.are_photos:
        size = PHOTO_SIZE if image_size is None else image_size
        augment = chain(random_resized_crop(size), random_flip())
        framing = chain(
            resize(short_side=size * _SHORT_SIDE // PHOTO_SIZE, antialias=True), center_crop(size)
        )
    else:
        height, width, _ = sources.image_shape
        shift = random_crop((height, width), pad=min(height, width) // 8)
        augment, framing = (
            shift if sources["train"].info.name == "mnist" else chain(shift, random_flip()),
            chain(),
        )
    return augment, framing
