"""ColorMNIST: digits in seven colours, for learning representations."""

from jax.sharding import Sharding

from input_pipeline.base.folders import StrPath
from input_pipeline.recipes.base import Recipe
from input_pipeline.recipes.splitting import Data, class_info, split_sources
from input_pipeline.transforms.base import chain
from input_pipeline.transforms.pixels import colorize, normalize


def color_mnist(
    name: Data = "mnist",
    *,
    batch_size: int = 256,
    seed: int = 0,
    data_dir: StrPath | None = None,
    sharding: Sharding | None = None,
) -> Recipe:
    """Batches of "image", float32 RGB on 0 to 1, "label", and "color" as `colorize` gives it.

    Colours are drawn afresh each epoch in training, and are fixed in evaluation. The arguments
    are `classification`'s; any gray images will do.
    """
    sources = split_sources(name, data_dir=data_dir)
    transform = chain(normalize(mean=0, std=1), colorize())
    return Recipe(
        sources,
        info=class_info(sources),
        train_transform=transform,
        eval_transform=transform,
        batch_size=batch_size,
        seed=seed,
        sharding=sharding,
    )
