"""Image classification with the usual augmentation."""

from collections.abc import Mapping

from jax.sharding import Sharding

from input_pipeline.folders import StrPath
from input_pipeline.recipes.base import Data, Recipe, class_info, image_shape, split_sources
from input_pipeline.transforms.base import Transform, chain
from input_pipeline.transforms.geometry import random_crop, random_flip
from input_pipeline.transforms.pixels import normalize


def classification(
    name: Data,
    *,
    batch_size: int = 256,
    seed: int = 0,
    data_dir: StrPath | None = None,
    sharding: Sharding | None = None,
    splits: Mapping[str, str] | None = None,
    augment: Transform | None = None,
) -> Recipe:
    """Batches of "image", float32 on -1 to 1, and "label".

    Args:
        name: A data set's name, whose train split gives its last 10% to "validation"; one source,
            cut 80/10/10 in order; or a dict with a source for each split.
        batch_size: Rows in a batch, over all devices.
        seed: Sets the training order and augmentation.
        data_dir: As for `load`.
        sharding: As for `Loader`.
        splits: Other split strings, such as `{"train": "train", "test": "test"}`.
        augment: Applied in training, before normalizing. The default shifts by up to an eighth of
            the side, and mirrors unless the data set is MNIST. `chain()` switches it off.
    """
    sources = split_sources(name, data_dir, splits)
    height, width, _ = image_shape(sources)
    info = class_info(sources)
    if augment is None:
        shift = random_crop((height, width), pad=min(height, width) // 8)
        augment = shift if info.name == "mnist" else chain(shift, random_flip())
    return Recipe(
        sources,
        info=info,
        train_transform=chain(augment, normalize()),
        eval_transform=normalize(),
        batch_size=batch_size,
        seed=seed,
        sharding=sharding,
    )
