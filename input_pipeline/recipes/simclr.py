"""SimCLR's pipeline (Chen et al. 2020)."""

from collections.abc import Mapping
from typing import Any

from jax.sharding import Sharding

from input_pipeline.io.files import StrPath
from input_pipeline.loading.loader import EvalBatches
from input_pipeline.orders.order import Order
from input_pipeline.recipes.base import Recipe, with_normalization
from input_pipeline.recipes.image_classification import PHOTO_SIZE, usual_geometry
from input_pipeline.recipes.splits import Data, is_small, split_sources
from input_pipeline.sources.roles import Roles
from input_pipeline.transforms.base import Transform, chain
from input_pipeline.transforms.choices import maybe
from input_pipeline.transforms.color import color_jitter, grayscale, normalize
from input_pipeline.transforms.geometry import random_flip, random_resized_crop
from input_pipeline.transforms.policies import gaussian_blur
from input_pipeline.transforms.views import views

_MAX_STRENGTH = 1.25  # At this strength, a jitter's factor can reach 0.


class ContrastiveRecipe(Recipe):
    """The recipe that `contrastive` returns. Its `eval` has views too, the same ones every time."""

    def __init__(self, sources: Data, views: Transform, plain: Transform, **options: Any) -> None:
        super().__init__(sources, train_transform=views, eval_transform=views, **options)
        options["order"] = None  # The plain recipe is only evaluated.
        self._plain = Recipe(sources, info=self.info, train_transform=plain, eval_transform=plain, **options)

    def plain(self, split: str = "test") -> EvalBatches:
        """Returns one pass over a split with `"image"` as `classification` evaluates it, for a probe.

        Args:
            split: `"train"`, or one of `eval_splits`.
        """
        return self._plain.eval(split)


def contrastive(
    name: Data,
    *,
    image_size: int | None = None,
    color_strength: float | None = None,
    least_area: float = 0.08,
    augment: Transform | None = None,
    antialias: bool | None = None,
    batch_size: int = 256,
    seed: int = 0,
    data_dir: StrPath | None = None,
    roles: Roles | None = None,
    sharding: Sharding | None = None,
    order: Order | None = None,
    splits: Mapping[str, str] | None = None,
) -> ContrastiveRecipe:
    """Makes SimCLR's two augmented views of each image (Chen et al. 2020).

    Each view is a random resized crop with a random flip. It then gets `color_jitter` with probability 0.8,
    and `grayscale` with probability 0.2. Views with an area of at least 96 x 96 also get `gaussian_blur` with
    probability 0.5. The operations of the colour jitter always come in the same order.

    Args:
        name: The data, in any form that `split_sources` takes: a name, a path, one source, or a dict with a
            source for each split. Labels are not needed, but batches have them if the data does.
        image_size: The side of the views. By default it is 224 for the images that `classification` crops to
            that size, and other images keep their size.
        color_strength: The strength of the colour jitter, from 0 to 1.25. Brightness, contrast and saturation
            vary by 0.8 times this, and hue by 0.2 times this. The default is 1, or 0.5 for views that are
            smaller than 96 x 96.
        least_area: The smallest fraction of an image's area that a crop covers.
        augment: A transform that replaces the whole chain for one view.
        antialias: Whether the random resized crop antialiases when it shrinks. The resize in `plain` always
            does.
        batch_size: The number of examples in a batch, over all devices.
        seed: The seed of the training order and of the random draws in training.
        data_dir: Where to look for a named data set, as in `load`.
        roles: The roles of the fields, as in `load`.
        sharding: How batches are placed on the devices, as in `Loader`.
        order: The order of the training examples, as in `Loader`.
        splits: Replaces the default splits, as in `split_sources`.

    Returns:
        A `Recipe` whose batches have `"views"`, as float32 from -1 to 1, of shape `(B, 2, H, W, C)`. Its
        `eval(split)` gives views too, and the same ones every time.

        Its method `plain(split="test")` returns an evaluation pass with `"image"` as `classification`
        evaluates it, for training or scoring a probe.

    Raises:
        ValueError: If `color_strength` is out of range, or if the splits are arrays of different sizes and
            there is no `image_size`.
    """
    sources = split_sources(name, splits, data_dir=data_dir, roles=roles, box_format="")
    _, eval_geometry = usual_geometry(sources, image_size, antialias=antialias)
    side = image_size or (PHOTO_SIZE if sources.are_photos else None)
    size = (side, side) if side else sources.image_shape[:2]
    if color_strength is None:
        color_strength = 0.5 if is_small(size) else 1.0
    if not 0 <= color_strength <= _MAX_STRENGTH:
        raise ValueError(f"color_strength must be from 0 to {_MAX_STRENGTH}, not {color_strength}.")
    jitter = 0.8 * color_strength
    view = augment or chain(
        random_resized_crop(size, scale=(least_area, 1.0), antialias=antialias),
        random_flip(),
        maybe(color_jitter(brightness=jitter, contrast=jitter, saturation=jitter, hue=jitter / 4), p=0.8),
        maybe(grayscale(), p=0.2),
        chain() if is_small(size) else maybe(gaussian_blur(), p=0.5),
    )
    normalized_view, scaling = with_normalization(view)
    two_views = chain(views(views=(view, 2)), chain() if normalized_view is view else normalize())
    plain = chain(eval_geometry, scaling)
    return ContrastiveRecipe(
        sources, two_views, plain, batch_size=batch_size, seed=seed, sharding=sharding, order=order
    )
