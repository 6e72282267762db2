"""SimCLR's pipeline (Chen et al. 2020)."""

from collections.abc import Mapping
from typing import Any

from jax.sharding import Sharding

from input_pipeline.io.files import StrPath
from input_pipeline.loading.loader import EvalBatches
from input_pipeline.orders.order import Order
from input_pipeline.recipes.base import Recipe, normalizing
from input_pipeline.recipes.image_classification import PHOTO_SIZE, usual_geometry
from input_pipeline.recipes.splits import Data, is_small, split_sources
from input_pipeline.transforms.base import Transform, chain
from input_pipeline.transforms.choices import maybe
from input_pipeline.transforms.color import color_jitter, grayscale, normalize
from input_pipeline.transforms.geometry import random_flip, random_resized_crop
from input_pipeline.transforms.policies import gaussian_blur
from input_pipeline.transforms.views import views

_MOST_STRENGTH = 1.25  # at which a factor can reach 0


class ContrastiveRecipe(Recipe):
    """Its `eval` has views too, the same ones every time."""

    def __init__(self, sources: Data, views: Transform, plain: Transform, **options: Any) -> None:
        super().__init__(sources, train_transform=views, eval_transform=views, **options)
        options["order"] = None  # it is only evaluated
        self._plain = Recipe(sources, info=self.info, train_transform=plain, eval_transform=plain, **options)

    def plain(self, split: str = "test") -> EvalBatches:
        """One exact pass with "image" as `classification` evaluates it, for a probe."""
        return self._plain.eval(split)


def contrastive(
    name: Data,
    *,
    image_size: int | None = None,
    color_strength: float | None = None,
    least_area: float = 0.08,
    augment: Transform | None = None,
    batch_size: int = 256,
    seed: int = 0,
    data_dir: StrPath | None = None,
    sharding: Sharding | None = None,
    order: Order | None = None,
    splits: Mapping[str, str] | None = None,
) -> ContrastiveRecipe:
    """Batches of "views", float32 (B, 2, H, W, C) on -1 to 1. It needs no labels, and passes on any.

    A view is a random resized crop and a flip, jittered at odds of 0.8 and gray at 0.2. From 96 pixels
    on, half of them are blurred.

    Args:
        name: As for `classification`.
        image_size: The views' side. By default photos get 224, and other images keep their size.
        color_strength: The jitter's: by default 1, or 0.5 below 96 pixels.
        least_area: The smallest share of an image that a crop covers.
        augment: Replaces what makes a view.
        batch_size: Rows in a batch, over all devices.
        seed: Sets the training order and augmentation.
        data_dir: As for `load`.
        sharding: As for `Loader`.
        order: As for `Loader`.
        splits: As for `classification`.
    """
    sources = split_sources(name, splits, data_dir=data_dir)
    side = image_size or (PHOTO_SIZE if sources.are_photos else None)
    size = (side, side) if side else sources.image_shape[:2]
    strength = (0.5 if is_small(size) else 1.0) if color_strength is None else color_strength
    if not 0 <= strength <= _MOST_STRENGTH:
        raise ValueError(f"color_strength must be on 0 to {_MOST_STRENGTH}, not {strength}.")
    most = 0.8 * strength
    view = augment or chain(
        random_resized_crop(size, scale=(least_area, 1.0)),
        random_flip(),
        maybe(color_jitter(brightness=most, contrast=most, saturation=most, hue=most / 4), p=0.8),
        maybe(grayscale(), p=0.2),
        chain() if is_small(size) else maybe(gaussian_blur(), p=0.5),
    )
    scaled, scaling = normalizing(view)
    both = chain(views(views=(view, 2)), chain() if scaled is view else normalize())
    plain = chain(usual_geometry(sources, image_size)[1], scaling)
    return ContrastiveRecipe(
        sources, both, plain, batch_size=batch_size, seed=seed, sharding=sharding, order=order
    )
