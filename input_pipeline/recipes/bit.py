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
    """The settings that Big Transfer prescribes, for SGD with momentum 0.9 and a batch size of 512."""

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
    """Makes Big Transfer's pipeline for fine-tuning (Kolesnikov et al. 2020).

    Training resizes each image to a square, takes a random crop, flips, and may apply mixup. Evaluation
    resizes the whole image to the size of the crop. The defaults follow Big Transfer's rule. Images with a
    smaller area than 96 x 96 are resized to 160 and cropped to 128, and others are resized to 512 and cropped
    to 480. The rest of the rule depends on the number of training examples:

    | Training examples | Steps | `mixup_alpha` |
    |---|--:|--:|
    | Under 20,000 | 500 | 0 |
    | Under 500,000 | 10,000 | 0.1 |
    | 500,000 or more | 20,000 | 0.1 |

    Args:
        name: The data, in any form that `split_sources` takes: a name, a path, one source, or a dict with a
            source for each split. For CIFAR and MNIST, `"validation"` is the last 2% of the train split.
        per_class: If given, training uses only this many examples of each class, as `few_shot` picks them.
        subset_seed: The seed that picks those examples.
        resize_size: The side of the square before cropping. If only one of the two sizes is given, the other
            keeps the rule's ratio to it.
        crop_size: The side of the images that the model sees.
        method: The resize method, as in `resize`. `"bicubic"` suits a ViT on enlarged images.
        mixup_alpha: The `alpha` of `mixup`, or 0 for no mixup. If each label is a single regression target,
            the default is 0.
        mixup_per_example: Whether each example has its own mixup weight.
        policy: A transform to apply after the crop and the flip in training, such as `rand_augment()`.
        antialias: Whether bilinear resizing antialiases when it shrinks, in both training and evaluation. Big
            Transfer's published results used TensorFlow's resize, which is `antialias=False`.
        batch_size: The number of examples in a batch, over all devices.
        seed: The seed of the training order and of the random draws in training.
        data_dir: Where to look for a named data set, as in `load`.
        roles: The roles of the fields, as in `load`.
        sharding: How batches are placed on the devices, as in `Loader`.
        order: The order of the training examples, as in `Loader`.
        splits: Replaces the default splits, as in `split_sources`.

    Returns:
        A `Recipe` whose batches have `"image"`, as float32 from -1 to 1, and `"label"`. Class labels become
        one-hot rows, and labels that are floats or rows are not changed.

        Its attribute `rule` holds Big Transfer's settings for this data, even if arguments replaced them:
        `resize_size`, `crop_size`, `mixup_alpha`, `warmup_steps`, `drop_steps` and `num_steps`.
        `rule.learning_rate(step, peak=0.003)` is an Optax schedule, which warms up linearly and then falls
        tenfold at each of `drop_steps`. It is meant for SGD with momentum 0.9 and a batch size of 512.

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
    """Returns the split strings that `transfer` uses by default.

    Args:
        name: The first argument of `transfer`.

    Returns:
        A split string for each split if `name` is `"cifar10"`, `"cifar100"`, `"mnist"` or `"fashion_mnist"`.
        Otherwise None, which means the defaults of `split_sources`.
    """
    return _SPLITS if name in _SMALL_BENCHMARKS else None
