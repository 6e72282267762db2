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
from input_pipeline.sources.roles import Roles
from input_pipeline.sources.split import few_shot
from input_pipeline.transforms.base import Transform, chain
from input_pipeline.transforms.color import normalize
from input_pipeline.transforms.geometry import random_crop, random_flip, resize
from input_pipeline.transforms.labels import mixup, one_hot

_SMALL_BENCHMARKS = ("cifar10", "cifar100", "mnist", "fashion_mnist")
_SPLITS = {"train": "train[:98%]", "validation": "train[98%:]", "test": "test"}


class TransferRule(NamedTuple):
    """The settings that Big Transfer prescribes, for SGD with momentum 0.9 at batch 512."""

    resize_size: int
    crop_size: int
    mixup_alpha: float
    warmup_steps: int
    drop_steps: tuple[int, int, int]  # The learning rate falls tenfold at each.
    num_steps: int

    def learning_rate(self, step: int | jax.Array, peak: float = 0.003) -> jax.Array:
        """Returns the learning rate at a step. Optax takes this method as a schedule."""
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
    """The recipe that `transfer` returns.

    Attributes:
        rule: Big Transfer's settings for this data, even where arguments have replaced them.
    """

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
    antialias: bool | None = None,
    batch_size: int = 512,
    seed: int = 0,
    data_dir: StrPath | None = None,
    roles: Roles | None = None,
    sharding: Sharding | None = None,
    order: Order | None = None,
    splits: Mapping[str, str] | None = None,
) -> TransferRecipe:
    """Makes Big Transfer's pipeline for fine-tuning.

    Training resizes to a square, crops and flips. Evaluation squashes the whole image to the crop's size.
    The sizes and mixup follow the recipe's `rule` unless they are given, and one size alone sets the other.

    Args:
        name: As for `classification`. Named data sets keep 2% for "validation", and ImageNet 1%.
        per_class: Trains on only this many examples of each class, as `few_shot` picks them.
        subset_seed: Chooses those examples.
        resize_size: The side before cropping.
        crop_size: The side that the model sees.
        method: As for `resize`. "bicubic" suits a ViT on enlarged images.
        mixup_alpha: The strength of mixup. 0 switches mixup off.
        mixup_per_example: Whether each example has its own mixup weight.
        policy: Follows the crop and the flip in training, such as `rand_augment()`.
        antialias: Whether "bilinear" averages when it shrinks, in training and evaluation alike. Big
            Transfer's published results used TensorFlow's resize, which does not.
        batch_size: Rows in a batch, over all devices.
        seed: Sets the training order and augmentation.
        data_dir: As for `load`.
        roles: As for `load`.
        sharding: As for `Loader`.
        order: As for `Loader`.
        splits: As for `classification`.

    Returns:
        A recipe whose batches have "image", float32 on -1 to 1, and "label". Classes become one-hot rows,
        and labels that are floats or rows stay as they are.

    Raises:
        ValueError: If the data has no images or no labels.
    """
    sources = split_sources(
        name, splits or transfer_splits(name), data_dir=data_dir, roles=roles, box_format=""
    )
    info = class_info(sources)
    if per_class is not None:
        sources["train"] = few_shot(sources["train"], per_class, seed=subset_seed)
    rule = _rule(len(sources["train"]), sources.image_shape)
    if crop_size is None:
        crop_size = rule.crop_size * (resize_size or rule.resize_size) // rule.resize_size
    if resize_size is None:
        resize_size = crop_size * rule.resize_size // rule.crop_size
    if mixup_alpha is None:
        can_be_mixed = has_classes(info) or info.fields["label"].shape
        mixup_alpha = rule.mixup_alpha if can_be_mixed else 0
    finish = chain(normalize(), one_hot(info.num_classes or 0)) if has_classes(info) else normalize()
    train_transform = chain(
        resize(resize_size, method=method, antialias=antialias),
        random_crop(crop_size),
        random_flip(),
        policy or chain(),
        finish,
        mixup(mixup_alpha, per_example=mixup_per_example) if mixup_alpha else chain(),
    )
    recipe = TransferRecipe(
        sources,
        info=info,
        train_transform=train_transform,
        eval_transform=chain(resize(crop_size, method=method, antialias=antialias), finish),
        batch_size=batch_size,
        seed=seed,
        sharding=sharding,
        order=order,
    )
    recipe.rule = rule
    return recipe


def transfer_splits(name: Data) -> Mapping[str, str] | None:
    """Returns the split strings that `transfer` gives CIFAR and MNIST, or None for any other data."""
    return _SPLITS if name in _SMALL_BENCHMARKS else None
