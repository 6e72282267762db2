"""Big Transfer's pipeline for fine-tuning, and its rule for a new data set (Kolesnikov et al. 2020)."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Sharding

from input_pipeline.io.files import StrPath
from input_pipeline.orders.order import Order
from input_pipeline.recipes.base import Recipe
from input_pipeline.recipes.splits import Data, class_info, is_small, split_sources
from input_pipeline.sources.classes import has_classes
from input_pipeline.sources.split import few_shot
from input_pipeline.transforms.base import Transform, chain
from input_pipeline.transforms.color import normalize
from input_pipeline.transforms.geometry import random_crop, random_flip, resize
from input_pipeline.transforms.labels import mixup, one_hot

_SPLITS = {"train": "train[:98%]", "validation": "train[98%:]", "test": "test"}


class TransferRule(NamedTuple):
    """What Big Transfer prescribes, for SGD with momentum 0.9 at batch 512."""

    resize_size: int
    crop_size: int
    mixup_alpha: float
    warmup_steps: int
    drop_steps: tuple[int, int, int]  # the learning rate falls tenfold at each
    num_steps: int

    def learning_rate(self, step: int | jax.Array, peak: float = 0.003) -> jax.Array:
        """A schedule that Optax takes."""
        drops = (step >= jnp.array(self.drop_steps)).sum()
        return peak * jnp.minimum(step / self.warmup_steps, 1) * 0.1**drops


def _rule(num_examples: int, shape: tuple[Any, ...]) -> TransferRule:
    sizes = (160, 128) if is_small(shape) else (512, 480)
    if num_examples < 20_000:
        return TransferRule(*sizes, 0.0, 100, (200, 300, 400), 500)
    if num_examples < 500_000:
        return TransferRule(*sizes, 0.1, 500, (3000, 6000, 9000), 10_000)
    return TransferRule(*sizes, 0.1, 500, (6000, 12_000, 18_000), 20_000)


class TransferRecipe(Recipe):
    """Also has `rule`: Big Transfer's settings for this data, whatever was asked for in their place."""

    rule: TransferRule


def transfer(
    name: Data,
    *,
    per_class: int | None = None,
    subset_seed: int = 0,
    resize_size: int | None = None,
    crop_size: int | None = None,
    method: str = "bilinear",
    mixup_alpha: float | None = None,
    mixup_per_example: bool = False,
    policy: Transform | None = None,
    batch_size: int = 512,
    seed: int = 0,
    data_dir: StrPath | None = None,
    sharding: Sharding | None = None,
    order: Order | None = None,
    splits: Mapping[str, str] | None = None,
) -> TransferRecipe:
    """Batches of "image", float32 on -1 to 1, and one-hot "label". Floats and rows stay as they are.

    Training resizes to a square, crops and flips; evaluation squashes the whole image to the
    crop's size. Sizes and mixup follow `rule` unless given; one size alone sets the other.

    Args:
        name: As for `classification`. Named data sets keep 2% for "validation", and ImageNet 1%.
        per_class: Trains on only this many examples of each class, as `few_shot` picks them.
        subset_seed: Which examples those are.
        resize_size: The side before cropping.
        crop_size: The side that the model sees.
        method: As for `resize`. "bicubic" suits a ViT on enlarged images.
        mixup_alpha: 0 switches mixup off.
        mixup_per_example: Whether each example has its own mixup weight.
        policy: Follows the crop and the flip in training, such as `rand_augment()`.
        batch_size: Rows in a batch, over all devices.
        seed: Sets the training order and augmentation.
        data_dir: As for `load`.
        sharding: As for `Loader`.
        order: As for `Loader`.
        splits: As for `classification`.
    """
    sources = split_sources(name, splits or transfer_splits(name), data_dir=data_dir)
    info = class_info(sources)
    if per_class is not None:
        sources["train"] = few_shot(sources["train"], per_class, seed=subset_seed)
    rule = _rule(len(sources["train"]), sources.image_shape)
    if crop_size is None:
        crop_size = rule.crop_size * (resize_size or rule.resize_size) // rule.resize_size
    if resize_size is None:
        resize_size = crop_size * rule.resize_size // rule.crop_size
    can_be_mixed = has_classes(info) or info.fields["label"].shape
    alpha = (rule.mixup_alpha if can_be_mixed else 0) if mixup_alpha is None else mixup_alpha
    finish = chain(normalize(), *([one_hot(info.num_classes or 0)] if has_classes(info) else []))
    recipe = TransferRecipe(
        sources,
        info=info,
        train_transform=training_transform(
            resize_size, crop_size, chain(policy or chain(), finish), alpha, mixup_per_example, method
        ),
        eval_transform=chain(resize(crop_size, method=method), finish),
        batch_size=batch_size,
        seed=seed,
        sharding=sharding,
        order=order,
    )
    recipe.rule = rule
    return recipe


def training_transform(
    resize_size: int,
    crop_size: int,
    finish: Transform,
    alpha: float,
    per_example: bool = False,
    method: str = "bilinear",
) -> Transform:
    mixing = mixup(alpha, per_example=per_example) if alpha else chain()
    return chain(resize(resize_size, method=method), random_crop(crop_size), random_flip(), finish, mixing)


def transfer_splits(name: Data) -> Mapping[str, str] | None:
    """The split strings that `transfer` gives a small benchmark, or None for any other data."""
    return _SPLITS if name in ("cifar10", "cifar100", "mnist", "fashion_mnist") else None
