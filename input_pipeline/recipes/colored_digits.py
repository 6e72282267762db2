"""ColorMNIST: digits in seven colours, for learning representations."""

from jax.sharding import Sharding

from input_pipeline.base.folders import StrPath
from input_pipeline.orders.order import Order
from input_pipeline.recipes.base import Recipe, sizing
from input_pipeline.recipes.splitting import Data, class_info, split_sources
from input_pipeline.transforms.base import chain
from input_pipeline.transforms.geometry import Size
from input_pipeline.transforms.pixels import colorize, normalize


def color_mnist(
    name: Data = "mnist",
    *,
    image_size: Size | None = None,
    crop: bool = False,
    batch_size: int = 256,
    seed: int = 0,
    data_dir: StrPath | None = None,
    sharding: Sharding | None = None,
    order: Order | None = None,
) -> Recipe:
    """Batches of "image", float32 on 0 to 1, with "label" where the source has one.

    Gray images are painted, and get "color" as `colorize` gives it: afresh each epoch in training, and
    fixed in evaluation. Others keep their own colours. The arguments are `denoising`'s.
    """
    sources = split_sources(name, data_dir=data_dir)
    shape, info = sources.image_shape, sources["train"].info
    painting = colorize() if shape[-1] == 1 else chain()
    transform = chain(sizing(shape, image_size, crop), normalize(mean=0, std=1), painting)
    return Recipe(
        sources,
        info=class_info(sources) if "label" in info.fields else info,
        train_transform=transform,
        eval_transform=transform,
        batch_size=batch_size,
        seed=seed,
        sharding=sharding,
        order=order,
    )
